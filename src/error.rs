//! The errors that the crate's functions return.

use crate::{ConfigError, Location, Status, shim};

/// Why tallow could not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting was not understood.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The driver could not be opened. Holds the loader's message.
    #[error("{}", shim::Error::NoDriver(.0.clone()))]
    NoDriver(String),
    /// The program opened the driver before tallow could get in front of it.
    #[error("{}", shim::Error::TooLate)]
    TooLate,
    /// tallow cannot serve a GPU on this system. The program can carry on without it.
    #[error("{}", shim::Error::Unsupported)]
    Unsupported,
    /// The system would not let tallow in front of the driver. Holds its message.
    #[error("{}", shim::Error::Refused(.0.clone()))]
    Refused(String),
    /// tallow is installed already, with other settings.
    #[error("tallow is installed already, with other settings: install it before making a device")]
    AlreadyInstalled,
    /// There is no GPU with this ordinal.
    #[error("there is no GPU {ordinal}: the driver sees {count}")]
    #[non_exhaustive]
    NoDevice {
        /// The ordinal asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// The framework's calls do not come to tallow.
    #[error(
        "the framework's {missed} did not come to tallow: put `tallow::link!();` at the root of \
         the program, and call `tallow::install()` before any use of CUDA"
    )]
    #[non_exhaustive]
    NotHooked {
        /// Which calls: `allocations`, `frees`, both, or the creation of its stream.
        missed: &'static str,
    },
    /// A pool was used with a device that is not its own.
    #[error("pool {pool:?} belongs to {owner}, not to {device}")]
    #[non_exhaustive]
    ForeignPool {
        /// The pool's name.
        pool: String,
        /// The pool's device.
        owner: Location,
        /// The device that it was used with.
        device: Location,
    },
    /// The framework's scopes are device-wide, and another thread is in one.
    #[error(
        "another thread is in a pool or label scope on {device}: this framework's scopes hold for \
         the whole device, so they cannot overlap"
    )]
    #[non_exhaustive]
    ScopeInUse {
        /// The device.
        device: Location,
    },
    /// A handle was used after its [`Scope`](crate::Scope) had ended.
    #[error("the value was dropped when its scope ended")]
    ScopeEnded,
    /// A buffer or a region was asked to hold more than it was made for.
    #[error("a length of {len} is more than the {max_len} that it was made for")]
    #[non_exhaustive]
    TooLong {
        /// The length asked for.
        len: usize,
        /// The most that it can have.
        max_len: usize,
    },
    /// A list does not fit into a [`FixedArena`](crate::FixedArena).
    #[error(
        "the arena is out of memory: {requested} bytes were asked for, and {free} are free, at \
         most {largest_free} in one piece"
    )]
    #[non_exhaustive]
    ArenaFull {
        /// The bytes of the whole list.
        requested: usize,
        /// The arena's free bytes.
        free: usize,
        /// The largest region that it could give.
        largest_free: usize,
    },
    /// An arena cannot have this alignment.
    #[error("an arena's alignment must be a power of two from 8 bytes to 2 MiB, not {0}")]
    Alignment(usize),
    /// The host could not allocate this many bytes.
    #[error("the host cannot spare {}", crate::Bytes(*.0))]
    HostMemory(u64),
    /// A model does not fit, and its budget is too small for two layers to take turns.
    #[error(
        "the layers need at least {} of the card, and their budget is {}",
        crate::Bytes(*.needed),
        crate::Bytes(*.budget)
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The bytes of the two largest layers, in whole pages.
        needed: u64,
        /// What the layers may have.
        budget: u64,
    },
    /// The layers that do not fit the card do not fit the host either.
    #[error(
        "the layers that stream need about {} of host memory, and {} can be had",
        crate::Bytes(*.needed),
        crate::Bytes(*.available)
    )]
    #[non_exhaustive]
    HostTooSmall {
        /// Their bytes, if the layers that are not loaded yet are like those that are.
        needed: u64,
        /// What the host has for them.
        available: u64,
    },
    /// A layer has to stream, and cannot. Holds the reason.
    #[error("a layer cannot stream: {0}")]
    CannotStream(&'static str),
    /// A layer was entered during the turn of this one.
    #[error("layer {0} still has its turn: drop that before entering another layer")]
    LayerInUse(usize),
    /// There is no layer with this index.
    #[error("there is no layer {index}: the model has {count}")]
    #[non_exhaustive]
    NoLayer {
        /// The index asked for.
        index: usize,
        /// How many layers there are.
        count: usize,
    },
    /// The device's memory is not tallow's: it is disabled, or the device is not a CUDA one.
    #[error("tallow does not manage the memory of {0}")]
    NotManaged(Location),
    /// The trace file cannot be written.
    #[error("cannot write the trace {path:?}: {reason}")]
    #[non_exhaustive]
    Trace {
        /// The file.
        path: std::path::PathBuf,
        /// The system's message.
        reason: String,
    },
    /// The driver refused a call.
    #[error("the CUDA driver failed: {0}")]
    Driver(#[from] Status),
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        Self::Driver(Status::of_program(error.0 as u32).unwrap_or(Status::UNKNOWN))
    }
}

impl From<shim::Error> for Error {
    fn from(error: shim::Error) -> Self {
        match error {
            shim::Error::NoDriver(message) => Self::NoDriver(message),
            shim::Error::TooLate => Self::TooLate,
            shim::Error::Unsupported => Self::Unsupported,
            shim::Error::Refused(message) => Self::Refused(message),
        }
    }
}
