//! A caching, defragmenting GPU memory allocator for candle, Burn and cudarc.

// Only Linux has the host's allocator, and some of the pool serves nothing else.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod adapter;
mod arena;
mod backend;
mod books;
mod buffer;
mod card;
mod channel;
mod config;
mod device;
mod error;
mod heap;
mod hook;
mod host;
mod inspect;
mod install;
mod lanes;
mod location;
mod machine;
mod order;
mod pages;
pub mod plan;
mod policy;
mod range_map;
mod report;
mod runtime;
mod safeguard;
mod shim;
mod size;
mod stacks;
mod sync;
mod weights;

pub use adapter::{Adapter, ByOrdinal, StreamAdapter};
pub use arena::{FixedArena, Region};
pub use backend::Status;
pub use books::{Breakdown, Gauge, MemoryInfo, Reuse, Shortage, Stats};
pub use buffer::{Buffer, Element, PinnedBuffer};
pub use card::SleepError;
pub use config::{Backtraces, Captures, Config, ConfigError};
/// The version of cudarc that buffers and arenas work with.
pub use cudarc;
pub use device::{
    Device, Mode, Pool, Scope, ScopeReport, Scoped, ScopedGuard, Survivor, device, device_count,
};
pub use error::Error;
pub use host::HostAllocator;
pub use install::{check, install};
pub use location::Location;
pub use report::{
    Cause, Diff, Neighbour, OutOfMemory, Owner, Site, Snapshot, Usage, with_label, write_trace,
};
pub use size::{Bytes, Size, SizeError, parse_size};
pub use weights::{Layers, Loader, Turn};

/// What tallow's macros, its other packages and its tests need. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::channel::{Address, Call, CallError, Request};
    pub use crate::config::parse_backtraces;
    pub use crate::hook::entries::{self, entry_points};
    pub use crate::install::{check_settings, install_preloaded};
    pub use crate::report::{OwnerTable, RUN_VARIABLE, diff_of_owners, printable};
    pub use crate::stacks::is_own_code;

    /// Opens the driver, and stands in front of it.
    pub mod shim {
        pub use crate::shim::*;
    }

    /// Does now what tallow's thread does once in each period of `release_idle_after`.
    #[cfg(feature = "test-switches")]
    pub fn sweep() {
        crate::runtime::serving().inspect(|gpus| gpus.release_unneeded());
    }

    /// Panics unless the tables of every card agree. No other thread may be using tallow.
    #[cfg(feature = "test-switches")]
    pub fn check_cards() {
        let cards = crate::runtime::serving()
            .into_iter()
            .flat_map(|gpus| gpus.cards());
        cards.for_each(|card| card.supply().mapper().check());
    }
}
