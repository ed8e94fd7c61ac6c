//! Writes a ring wholly or not at all, since the copy before may be all that is left of a failure.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process;

use super::destination::{Destination, check_beside, create_own, lock};
use super::ring::Ring;

#[derive(Default)]
pub(super) struct RingFile(Option<Claim>);

struct Claim {
    /// A forked child needs a file of its own.
    process: u32,
    path: PathBuf,
    /// Kept open, since its lock keeps other processes away.
    file: File,
}

impl RingFile {
    /// Finds out whether a ring could be written, and leaves no mark.
    pub(super) fn check(destination: &Destination) -> io::Result<()> {
        destination.check()?;
        match destination.path().canonicalize() {
            Ok(path) if path.is_file() => check_beside(&path),
            _ => Ok(()),
        }
    }

    /// Returns where it went.
    pub(super) fn write(&mut self, ring: &Ring, destination: &Destination) -> io::Result<PathBuf> {
        let fill = |file: &File| {
            let mut writer = destination.writer(file.try_clone()?)?;
            ring.rows().try_for_each(|row| writer.row(&row).map(drop))?;
            writer.flush()
        };
        let process = process::id();
        let claim = match self.0.take().filter(|claim| claim.process == process) {
            Some(claim) => claim,
            None => {
                let (path, file) = destination.claim()?;
                if !file.metadata()?.is_file() {
                    return fill(&file).map(|()| path);
                }
                Claim {
                    process,
                    // A link must still lead to the trace afterwards.
                    path: path.canonicalize()?,
                    file,
                }
            }
        };
        let claim = self.0.insert(claim);
        claim.file = replace(&claim.path, |draft| {
            fill(draft)?;
            // Some file systems have no permissions to keep.
            let _ = draft.set_permissions(claim.file.metadata()?.permissions());
            Ok(())
        })?;
        Ok(claim.path.clone())
    }
}

/// Fills a new file, and only then gives it the name `path`. It is returned locked.
fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
    let (name, draft) = create_own(&path.with_added_extension("part"))?;
    lock(&draft);
    if let Err(error) = fill(&draft).and_then(|()| draft.sync_data()) {
        let _ = fs::remove_file(name);
        return Err(error);
    }
    fs::rename(&name, path)
        .map_err(|error| io::Error::new(error.kind(), format!("{error}; it is in {name:?}")))?;
    Ok(draft)
}
