//! Where memory is.

use std::fmt;

/// Where a device's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Location {
    /// In the host's memory.
    Host,
    /// On the CUDA GPU with this ordinal.
    Cuda(usize),
    /// Somewhere that tallow does not reach.
    Other,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the CPU"),
            Self::Cuda(ordinal) => write!(f, "GPU {ordinal}"),
            Self::Other => f.write_str("a device that is neither the CPU nor a CUDA GPU"),
        }
    }
}
