//! The disk tier: blocks end to end in a file, which passes through one buffer a chunk at a time.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::planner::STAGING_BYTES;
use crate::SleepError;
use crate::backend::cuda::{Link, Piece, Pinned};
use crate::card::Store;

pub(super) struct SpillFile {
    link: Link,
    folder: PathBuf,
    file: File,
    chunks: Vec<Chunk>,
}

/// One buffer's worth of the file. All but the last are full.
#[derive(Debug, Default, PartialEq, Eq)]
struct Chunk {
    /// Each with the address of the block that it is part of.
    pieces: Vec<(u64, Piece)>,
    length: usize,
    checksum: u32,
}

impl SpillFile {
    /// # Safety
    ///
    /// `blocks` must be mapped and unused, now and whenever they are loaded.
    pub(super) unsafe fn save(
        link: Link,
        blocks: &[Range<u64>],
        folder: &Path,
        budget: u64,
    ) -> Result<Self, SleepError> {
        let failure = |source| file_error(folder, source);
        if blocks
            .iter()
            .map(|block| block.end - block.start)
            .sum::<u64>()
            > budget
        {
            let why = "the disk budget is used up";
            return Err(failure(io::Error::new(io::ErrorKind::QuotaExceeded, why)));
        }
        let mut file = create_nameless(folder).map_err(failure)?;
        let mut chunks = cut(blocks, STAGING_BYTES as usize);
        let mut buffer = staging(link, &chunks)?;
        for chunk in &mut chunks {
            // SAFETY: the caller vouches for the blocks.
            unsafe { link.download(&chunk.pieces_of(|_| true), &mut buffer) }?;
            chunk.checksum = crc32fast::hash(&buffer[..chunk.length]);
            file.write_all(&buffer[..chunk.length]).map_err(failure)?;
        }
        // Some file systems find out only now that they are full.
        file.sync_data().map_err(failure)?;
        Ok(Self {
            link,
            folder: folder.to_owned(),
            file,
            chunks,
        })
    }

    fn read(&self, chunk: &Chunk, offset: u64, buffer: &mut [u8]) -> Result<(), SleepError> {
        let (mut file, buffer) = (&self.file, &mut buffer[..chunk.length]);
        let sought = file.seek(SeekFrom::Start(offset));
        match sought.and_then(|_| file.read_exact(buffer)) {
            Ok(()) if crc32fast::hash(buffer) == chunk.checksum => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                Err(file_error(&self.folder, error))
            }
            _ => {
                let folder = self.folder.clone();
                Err(SleepError::Damaged { folder, offset })
            }
        }
    }
}

impl Store for SpillFile {
    fn load(&mut self, wanted: &[u64]) -> Result<(), SleepError> {
        let mut buffer = staging(self.link, &self.chunks)?;
        for (chunk, index) in self.chunks.iter().zip(0..) {
            let pieces = chunk.pieces_of(|block| wanted.binary_search(&block).is_ok());
            if !pieces.is_empty() {
                self.read(chunk, index * STAGING_BYTES, &mut buffer)?;
                // SAFETY: whoever saved the blocks vouched for them.
                unsafe { self.link.upload(&pieces, &buffer) }?;
            }
        }
        Ok(())
    }
}

impl Chunk {
    fn pieces_of(&self, is_wanted: impl Fn(u64) -> bool) -> Vec<Piece> {
        let wanted = self.pieces.iter().filter(|(block, _)| is_wanted(*block));
        wanted.map(|(_, piece)| piece.clone()).collect()
    }
}

fn cut(blocks: &[Range<u64>], chunk_length: usize) -> Vec<Chunk> {
    let (mut chunks, mut open) = (Vec::new(), Chunk::default());
    for block in blocks {
        let mut address = block.start;
        while address < block.end {
            if open.length == chunk_length {
                chunks.push(std::mem::take(&mut open));
            }
            let length = (block.end - address).min((chunk_length - open.length) as u64);
            let on_host = open.length..open.length + length as usize;
            open.length = on_host.end;
            open.pieces.push((block.start, Piece { address, on_host }));
            address += length;
        }
    }
    chunks.push(open);
    chunks
}

fn staging(link: Link, chunks: &[Chunk]) -> Result<Pinned, SleepError> {
    let (needed, available) = (chunks[0].length as u64, 0);
    let buffer = link.pinned(needed);
    buffer.ok_or(SleepError::HostFull { needed, available })
}

fn file_error(folder: &Path, source: io::Error) -> SleepError {
    let folder = folder.to_owned();
    SleepError::File { folder, source }
}

/// A file that only its owner can read, and that the system removes with its last descriptor.
fn create_nameless(folder: &Path) -> io::Result<File> {
    // An empty path means the working directory.
    let folder = Path::new(".").join(folder);
    fs::create_dir_all(&folder)?;
    let file = tempfile::tempfile_in(folder)?;
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    Ok(file)
}
