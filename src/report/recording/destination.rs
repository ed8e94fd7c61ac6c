//! The file that a trace goes to. It may replace an earlier run's trace, but never a sibling's.

use std::fs::{File, Metadata, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::format::{Writer, header};
use crate::Error;

/// Stands for the process id in a file's name.
const PROCESS_ID: &str = "{pid}";

/// A number that `tallow run` gives to all of its processes, so that they keep each other's traces.
pub const RUN_VARIABLE: &str = "TALLOW_RUN_ID";

pub(super) struct Destination {
    /// Absolute, so that the program may change its directory.
    pattern: PathBuf,
    run: Option<u64>,
    /// The file that an earlier run had left when this process began.
    leftover: Option<Version>,
}

/// Tells a file's contents from those that it has at another time.
#[derive(PartialEq)]
struct Version(u64, Option<SystemTime>);

impl Version {
    fn of(file: &Metadata) -> Self {
        Self(file.len(), file.modified().ok())
    }
}

impl Destination {
    pub(super) fn new(pattern: &Path) -> Self {
        let run = (std::env::var(RUN_VARIABLE).ok()).and_then(|run| run.parse().ok());
        Self::in_run(pattern, run)
    }

    /// Of no run, so that it replaces any trace that is no longer being written.
    pub(super) fn on_request(pattern: &Path) -> Self {
        Self::in_run(pattern, None)
    }

    fn in_run(pattern: &Path, run: Option<u64>) -> Self {
        let mut destination = Self {
            pattern: std::path::absolute(pattern).unwrap_or_else(|_| pattern.into()),
            run,
            leftover: None,
        };
        destination.leftover = destination.find_leftover();
        destination
    }

    pub(super) fn path(&self) -> PathBuf {
        match self.pattern.to_str() {
            Some(pattern) => pattern
                .replace(PROCESS_ID, &std::process::id().to_string())
                .into(),
            None => self.pattern.clone(),
        }
    }

    fn find_leftover(&self) -> Option<Version> {
        let path = self.path();
        let version = Version::of(&path.metadata().ok().filter(Metadata::is_file)?);
        let file = File::open(path).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
            return None;
        }
        let is_of_this_run = self.run.is_some() && {
            let own = header(self.run);
            let mut start = vec![0; own.len()];
            (&file).read_exact(&mut start).is_ok() && start == own.as_bytes()
        };
        (!is_of_this_run).then_some(version)
    }

    /// Finds out whether the file could be written, and leaves no mark.
    pub(super) fn check(&self) -> io::Result<()> {
        let path = self.path();
        match path.metadata() {
            // Opening a pipe would wait for its reader, and closing it would send that away.
            Ok(file) if !file.is_file() && !file.is_dir() => Ok(()),
            Ok(_) => open(&path).map(drop),
            Err(_) => check_beside(&path),
        }
    }

    pub(super) fn start_stream(&self) -> io::Result<(PathBuf, Writer)> {
        let (path, file) = self.claim()?;
        if file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        Ok((path, self.writer(file)?))
    }

    pub(super) fn writer(&self, file: File) -> io::Result<Writer> {
        Writer::new(file, self.run)
    }

    /// A file whose contents this process may replace, and which is its own while it stays open.
    pub(super) fn claim(&self) -> io::Result<(PathBuf, File)> {
        let path = self.path();
        let file = open(&path)?;
        if !file.metadata()?.is_file() || (lock(&file) && self.may_replace(&path)?) {
            return Ok((path, file));
        }
        let (own, file) = create_own(&path)?;
        log::warn!("{path:?} is another process's trace, so this one records to {own:?}");
        Ok((own, file))
    }

    /// Goes by the name, since a sibling's ring may have taken it from the file that was opened.
    fn may_replace(&self, path: &Path) -> io::Result<bool> {
        let file = path.metadata()?;
        let has_no_events = file.len() <= header(self.run).len() as u64;
        Ok(has_no_events || self.leftover == Some(Version::of(&file)))
    }

    pub(super) fn error(&self, error: &io::Error) -> Error {
        Error::Trace {
            path: self.path(),
            reason: error.to_string(),
        }
    }
}

/// Finds out whether a file could be made in the folder of `path`.
pub(super) fn check_beside(path: &Path) -> io::Result<()> {
    // Under another name, or it might remove the file that a sibling has just begun.
    let probe = path.with_added_extension("tallow-probe");
    open(&probe)?;
    // A sibling may have removed it already.
    let _ = std::fs::remove_file(probe);
    Ok(())
}

/// False if another process has the file. A file system without locks cannot tell.
pub(super) fn lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// A new file named like `path`, with the process id added. Containers share ids, so a count may follow.
pub(super) fn create_own(path: &Path) -> io::Result<(PathBuf, File)> {
    let id = std::process::id();
    let (mut tag, mut count) = (id.to_string(), 1);
    loop {
        let own = path.with_extension(tag);
        let own = own.with_added_extension(path.extension().unwrap_or_default());
        match File::create_new(&own) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => count += 1,
            outcome => return outcome.map(|file| (own, file)),
        }
        tag = format!("{id}-{count}");
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}
