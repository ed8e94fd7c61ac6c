//! The errors that the crate's functions return.

use crate::CubeMode;

/// Why a [`Device`](crate::Device) could not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// tallow's own error.
    #[error(transparent)]
    Tallow(#[from] tallow::Error),
    /// The back end was not built in. Holds the name of its feature.
    #[error("tallow-burn was built without its `{0}` feature")]
    MissingFeature(&'static str),
    /// Burn set up this GPU before tallow could choose how it allocates.
    #[error("Burn has used GPU {0} already: make the tallow device before any tensor")]
    UsedAlready(usize),
    /// An earlier device has settled on another mode, which this holds.
    #[error("the mode is `{0:?}` already: one holds for all devices, and the first one sets it")]
    ModeSettled(CubeMode),
    /// Burn failed. Holds its message.
    #[error("Burn failed: {0}")]
    Burn(String),
}
