//! A caching, defragmenting GPU memory allocator for candle, Burn and cudarc.

// Only Linux has the host's allocator, and some of the pool serves nothing else.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod adapter;
mod arena;
mod backend;
mod buffer;
mod config;
mod device;
mod error;
mod heap;
mod hook;
mod host;
mod install;
mod location;
mod machine;
pub mod plan;
mod pool;
mod report;
mod safeguard;
#[doc(hidden)]
pub mod shim;
mod size;
mod sync;

pub use adapter::{Adapter, ByOrdinal, StreamAdapter};
pub use arena::{FixedArena, Region};
pub use backend::Status;
pub use buffer::{Buffer, Element, PinnedBuffer};
pub use config::{Captures, Config, ConfigError};
/// The version of cudarc that buffers and arenas work with.
pub use cudarc;
pub use device::{
    Device, Mode, Pool, Scope, ScopeReport, Scoped, ScopedGuard, Survivor, device, device_count,
};
pub use error::Error;
#[doc(hidden)]
pub use hook::{entries, entries::entry_points};
pub use host::HostAllocator;
pub use install::{check, install};
#[doc(hidden)]
pub use install::{check_settings, install_preloaded};
pub use location::Location;
pub use pool::{Gauge, MemoryInfo, Reuse, Shortage, SleepError, Stats};
pub use report::{
    Breakdown, Cause, Diff, OutOfMemory, Owner, Site, Snapshot, Usage, with_label, write_trace,
};
pub use size::{Bytes, Size, SizeError, parse_size};
