//! Lets the processes of one run share its cards.
//!
//! Each has a file in one folder, with the bytes that it holds on each card. It keeps that file
//! locked, so the others can tell when it has ended, however that came about.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process;
use std::time::{SystemTime, UNIX_EPOCH};

use super::MAX_CARDS;

/// Whoever has locked this file in the folder may read and write the others.
const TURN: &str = "turn";

/// One process's view of the folder.
pub struct Sharing {
    folder: PathBuf,
    own: Option<(PathBuf, File)>,
}

/// No other process takes or returns memory while this lasts.
pub struct Turn<'a> {
    sharing: &'a mut Sharing,
    lock: File,
}

impl Sharing {
    /// For the run with this journal.
    pub fn beside(journal: &Path) -> Self {
        let (folder, own) = (journal.with_extension("cards"), None);
        Self { folder, own }
    }

    /// Waits for the other processes.
    pub fn turn(&mut self) -> io::Result<Turn<'_>> {
        if self.own.is_none() {
            fs::create_dir_all(&self.folder)?;
        }
        let lock = File::create(self.folder.join(TURN))?;
        lock.lock()?;
        Ok(Turn {
            sharing: self,
            lock,
        })
    }
}

impl Turn<'_> {
    /// What the other processes hold on `card`.
    pub fn held_by_others(&self, card: usize) -> io::Result<u64> {
        let (Sharing { folder, own }, mut sum) = (&*self.sharing, 0);
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.ends_with(TURN) || own.as_ref().is_some_and(|(own, _)| *own == path) {
                continue;
            }
            match File::open(&path)?.try_lock() {
                Ok(()) => fs::remove_file(path)?,
                Err(TryLockError::WouldBlock) => {
                    let bytes = fs::read(path)?;
                    let held = bytes.as_chunks().0.get(card);
                    sum += held.map_or(0, |&held| u64::from_ne_bytes(held));
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(sum)
    }

    /// Says what this process holds on each card, by its number.
    #[allow(dead_code, reason = "only the driver holds memory")]
    pub fn publish(&mut self, held: impl Iterator<Item = (usize, u64)>) -> io::Result<()> {
        let Sharing { folder, own } = &mut *self.sharing;
        let (_, file) = match own {
            Some(own) => own,
            None => {
                // Processes in different containers can have one id.
                let now = SystemTime::now().duration_since(UNIX_EPOCH);
                let name = format!("{}-{}", process::id(), now.unwrap_or_default().as_nanos());
                let file = File::create_new(folder.join(&name))?;
                file.lock()?;
                own.insert((folder.join(name), file))
            }
        };
        let mut all = [[0; 8]; MAX_CARDS];
        held.for_each(|(card, bytes)| all[card] = bytes.to_ne_bytes());
        file.rewind()?;
        file.write_all(all.as_flattened())
    }
}

impl Drop for Turn<'_> {
    /// Closing the file would not do, if another thread has just forked.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}
