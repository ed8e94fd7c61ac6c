//! What the library and the driver must agree on. Both compile these files.

mod code;
pub mod layout;
mod model;
mod rule;
mod settings;
pub mod sharing;

pub use code::Code;
pub use model::Model;
pub use rule::Rule;
pub use settings::{Quirk, Settings, Work};

const MAX_CARDS: usize = 64;

/// One mebibyte, in bytes.
pub const MIB: u64 = 1 << 20;
/// One gibibyte, in bytes.
pub const GIB: u64 = 1 << 30;

/// A request to `tallow_sim_control`, which takes two integers and returns one. Programs in C go by
/// the numbers, so new ones come last.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Request {
    UsedBytes,
    PeakBytes,
    ResetPeaks,
    SetForeignBytes,
    Mappings,
    Handles,
    ReservedAddresses,
    Events,
    IsMapped,
    BlockedThreads,
    LaunchesAreOver,
    DriverNanoseconds,
    InjectedFailures,
    ClearFailures,
    ClearViolations,
    Release,
    Finish,
    Fault,
    ShutDown,
    HostWaits,
    BytesUploaded,
}

/// A function's name without its version and per-thread suffixes.
pub fn base_name(name: &str) -> &str {
    let name = ["_ptsz", "_ptds"]
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
        .unwrap_or(name);
    ["_v2", "_v3", "_v4"]
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
        .unwrap_or(name)
}
