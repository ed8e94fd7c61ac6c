//! What can go wrong in setting the simulated driver up.

use std::io;
use std::path::{Path, PathBuf};

/// A failure to write, load or read back the simulated driver.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder could not be used.
    #[error("cannot use {}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The dynamic loader refused a library.
    #[error("cannot load the CUDA driver: {0}")]
    Load(String),
    /// A process has one driver, and its settings are fixed at its first use.
    #[error("this process already uses a CUDA driver")]
    AlreadyLoaded,
    /// The settings describe no machine that can be simulated.
    #[error("{0}")]
    Settings(String),
    /// The driver is an ELF shared object.
    #[error("the simulated driver runs only on Linux")]
    Unsupported,
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        move |cause| Self::File { path, cause }
    }
}
