//! The file that a trace goes to.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::Error;

/// Stands for the process id in a file's name.
const PROCESS_ID: &str = "{pid}";

pub(super) struct Destination {
    /// Absolute, so that the program may change its directory.
    pattern: PathBuf,
}

impl Destination {
    pub(super) fn new(pattern: &Path) -> Self {
        Self {
            pattern: std::path::absolute(pattern).unwrap_or_else(|_| pattern.into()),
        }
    }

    fn path(&self) -> PathBuf {
        match self.pattern.to_str() {
            Some(pattern) => pattern
                .replace(PROCESS_ID, &std::process::id().to_string())
                .into(),
            None => self.pattern.clone(),
        }
    }

    /// Finds out whether the file could be written, and leaves no mark.
    pub(super) fn check(&self) -> io::Result<()> {
        let path = self.path();
        match path.metadata() {
            // Opening a pipe would wait for its reader, and closing it would send that away.
            Ok(file) if !file.is_file() && !file.is_dir() => Ok(()),
            Ok(_) => open(&path).map(drop),
            Err(_) => {
                // Under another name, or it might remove the file that a sibling has just begun.
                let mut probe = path.into_os_string();
                probe.push(".tallow-probe");
                open(probe.as_ref())?;
                // A sibling may have removed it already.
                let _ = std::fs::remove_file(probe);
                Ok(())
            }
        }
    }

    /// An empty file. If another process is recording to it, this one's id is added to the name.
    pub(super) fn create(&self) -> io::Result<File> {
        let path = self.path();
        let file = open(&path)?;
        if !file.metadata()?.is_file() {
            return Ok(file);
        }
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let own = path.with_extension(std::process::id().to_string());
            let own = own.with_added_extension(path.extension().unwrap_or_default());
            log::warn!("another process is recording to {path:?}, so this one records to {own:?}");
            return File::create(own);
        }
        file.set_len(0).map(|()| file)
    }

    pub(super) fn error(&self, error: &io::Error) -> Error {
        Error::Trace {
            path: self.path(),
            reason: error.to_string(),
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}
