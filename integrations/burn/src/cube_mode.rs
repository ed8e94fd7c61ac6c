//! What tallow is shown of Burn's memory.

use std::fmt;
use std::sync::OnceLock;

/// CubeCL has one configuration, so the process has one mode.
pub(crate) static IN_FORCE: OnceLock<CubeMode> = OnceLock::new();

/// How the work is shared between tallow and CubeCL, which runs Burn's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CubeMode {
    /// tallow serves each tensor, and all threads share one stream. It needs the least memory.
    Tensors,
    /// CubeCL keeps its own pools and a stream for each thread, and tallow serves their pages.
    Pages,
}

impl fmt::Display for CubeMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tensors => "each tensor, on one stream",
            Self::Pages => "CubeCL's pages, on CubeCL's streams",
        })
    }
}
