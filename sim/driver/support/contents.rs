//! The bytes in simulated memory, and the copies and memsets that change them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::host::HostMemory;

/// What new device memory holds. The driver does not promise zeros, so a test must not see them.
pub const JUNK: u8 = 0xa5;
const CHUNK: u64 = 64 << 10;

enum Chunk {
    Uniform(u8),
    Bytes(Vec<u8>),
}

enum Store {
    /// Chunks that were never written are absent, so a card can be far larger than the host.
    Sparse(BTreeMap<u64, Chunk>),
    Host(HostMemory),
}

/// The bytes of one physical allocation. Queued work keeps them alive.
#[derive(Clone)]
pub struct Contents(Arc<Mutex<Store>>);

impl Contents {
    pub fn sparse() -> Self {
        Self(Arc::new(Mutex::new(Store::Sparse(BTreeMap::new()))))
    }

    pub fn host(memory: HostMemory) -> Self {
        Self(Arc::new(Mutex::new(Store::Host(memory))))
    }

    fn lock(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self, offset: u64, into: &mut [u8]) {
        match &*self.lock() {
            Store::Host(memory) => memory.read(offset, into),
            Store::Sparse(chunks) => {
                for (index, inside, outside) in split(offset, into.len() as u64) {
                    match chunks.get(&index).unwrap_or(&Chunk::Uniform(JUNK)) {
                        Chunk::Uniform(value) => into[outside].fill(*value),
                        Chunk::Bytes(bytes) => into[outside].copy_from_slice(&bytes[inside]),
                    }
                }
            }
        }
    }

    fn write(&self, offset: u64, from: &[u8]) {
        // Copies of junk or zeros are common and large, and must not fill the host's memory.
        if from[1..] == from[..from.len() - 1] {
            return self.fill(offset, from.len() as u64, from[0]);
        }
        match &mut *self.lock() {
            Store::Host(memory) => memory.write(offset, from),
            Store::Sparse(chunks) => {
                for (index, inside, outside) in split(offset, from.len() as u64) {
                    let chunk = chunks.entry(index).or_insert(Chunk::Uniform(JUNK));
                    chunk.bytes()[inside].copy_from_slice(&from[outside]);
                }
            }
        }
    }

    fn fill(&self, offset: u64, bytes: u64, value: u8) {
        match &mut *self.lock() {
            Store::Host(memory) => memory.fill(offset, bytes, value),
            Store::Sparse(chunks) if value == JUNK => {
                let end = offset + bytes;
                let is_covered = |&index: &u64, chunk: &mut Chunk| {
                    let base = index * CHUNK;
                    let inside = offset.saturating_sub(base)..(end - base).min(CHUNK);
                    let is_whole = inside == (0..CHUNK);
                    if !is_whole {
                        chunk.bytes()[inside.start as usize..inside.end as usize].fill(JUNK);
                    }
                    is_whole
                };
                let met = offset / CHUNK..end.div_ceil(CHUNK);
                chunks.extract_if(met, is_covered).for_each(drop);
            }
            Store::Sparse(chunks) => {
                for (index, inside, _) in split(offset, bytes) {
                    match chunks.entry(index).or_insert(Chunk::Uniform(JUNK)) {
                        Chunk::Uniform(old) if *old == value => {}
                        chunk if inside.len() as u64 == CHUNK => *chunk = Chunk::Uniform(value),
                        chunk => chunk.bytes()[inside].fill(value),
                    }
                }
            }
        }
    }
}

impl Chunk {
    fn bytes(&mut self) -> &mut [u8] {
        match *self {
            Self::Bytes(ref mut bytes) => bytes,
            Self::Uniform(value) => {
                *self = Self::Bytes(vec![value; CHUNK as usize]);
                self.bytes()
            }
        }
    }
}

/// Each chunk that a range meets, with the part met, counted from the chunk and from the range.
fn split(offset: u64, bytes: u64) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    (offset / CHUNK..(offset + bytes).div_ceil(CHUNK)).map(move |index| {
        let base = index * CHUNK;
        let (start, end) = (offset.max(base), (offset + bytes).min(base + CHUNK));
        let from = |origin| (start - origin) as usize..(end - origin) as usize;
        (index, from(base), from(offset))
    })
}

/// A range of addresses, resolved to the bytes that were behind it when work was queued.
#[derive(Clone, Default)]
pub struct Span {
    /// Where each piece lies in the span, its contents, and where it starts in them.
    pieces: Vec<(Range<u64>, Contents, u64)>,
}

impl Span {
    pub fn whole(contents: Contents, bytes: u64) -> Self {
        Self {
            pieces: vec![(0..bytes, contents, 0)],
        }
    }

    /// Adds a piece after all others. Gaps read as zeros and ignore writes.
    pub fn push(&mut self, within: Range<u64>, contents: Contents, offset: u64) {
        self.pieces.push((within, contents, offset));
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Each piece that a range meets, with the offset in its contents and the part of the range.
    fn parts(&self, at: u64, bytes: u64) -> impl Iterator<Item = (&Contents, u64, Range<usize>)> {
        let first = self.pieces.partition_point(|(piece, ..)| piece.end <= at);
        self.pieces[first..]
            .iter()
            .take_while(move |(piece, ..)| piece.start < at + bytes)
            .map(move |(piece, contents, offset)| {
                let (start, end) = (piece.start.max(at), piece.end.min(at + bytes));
                let part = (start - at) as usize..(end - at) as usize;
                (contents, offset + start - piece.start, part)
            })
    }

    fn write(&self, at: u64, from: &[u8]) {
        for (contents, offset, part) in self.parts(at, from.len() as u64) {
            contents.write(offset, &from[part]);
        }
    }

    fn fill(&self, at: u64, bytes: u64, value: u8) {
        for (contents, offset, part) in self.parts(at, bytes) {
            contents.fill(offset, part.len() as u64, value);
        }
    }
}

/// The shape of a copy: `rows` rows of `width` bytes, a pitch apart on either side.
#[derive(Clone, Copy)]
pub struct Rows {
    pub width: u64,
    pub rows: u64,
    pub to_pitch: u64,
    pub from_pitch: u64,
}

impl Rows {
    pub fn one(width: u64) -> Self {
        Self {
            width,
            rows: 1,
            to_pitch: width,
            from_pitch: width,
        }
    }

    /// The bytes from the start of the first row to the end of the last.
    pub fn extent(self, pitch: u64) -> u64 {
        let before_last = self.rows.saturating_sub(1).saturating_mul(pitch);
        before_last.saturating_add(self.width)
    }
}

/// What a piece of work does to memory when it runs. `S` is how it names memory.
#[derive(Clone)]
pub enum Effect<S = Span> {
    Fill {
        to: S,
        bytes: u64,
        pattern: [u8; 4],
    },
    Copy {
        to: S,
        from: S,
        shape: Rows,
    },
    /// A copy that turns junk into harmless values.
    ReadBack {
        to: S,
        from: S,
        shape: Rows,
    },
}

impl Effect {
    pub fn apply(&self) {
        match *self {
            Self::Fill {
                ref to,
                bytes,
                pattern,
            } if pattern == [pattern[0]; 4] => {
                to.fill(0, bytes, pattern[0]);
            }
            Self::Fill {
                ref to,
                bytes,
                pattern,
            } => {
                let buffer = pattern.repeat(bytes.min(CHUNK).div_ceil(4) as usize);
                for (_, _, part) in split(0, bytes) {
                    to.write(part.start as u64, &buffer[..part.len()]);
                }
            }
            Self::Copy {
                ref to,
                ref from,
                shape,
            } if from.is_empty() => {
                (0..shape.rows).for_each(|row| to.fill(row * shape.to_pitch, shape.width, 0));
            }
            Self::Copy {
                ref to,
                ref from,
                shape,
            }
            | Self::ReadBack {
                ref to,
                ref from,
                shape,
            } => {
                let is_read_back = matches!(self, Self::ReadBack { .. });
                let mut buffer = vec![0; shape.width.min(CHUNK) as usize];
                for row in 0..shape.rows {
                    for (_, _, step) in split(0, shape.width) {
                        let (at, buffer) = (step.start as u64, &mut buffer[..step.len()]);
                        let source = row * shape.from_pitch + at;
                        if is_read_back {
                            buffer.fill(JUNK);
                        }
                        for (contents, offset, part) in from.parts(source, step.len() as u64) {
                            contents.read(offset, &mut buffer[part]);
                        }
                        if is_read_back {
                            make_harmless(buffer);
                        }
                        to.write(row * shape.to_pitch + at, buffer);
                    }
                }
            }
        }
    }
}

/// Turns junk into 64-bit ones. Those are valid as an index of any width, and as floats they are
/// weights that are not negative and not all zero.
fn make_harmless(bytes: &mut [u8]) {
    for (index, word) in bytes.chunks_mut(4).enumerate() {
        if word.iter().all(|&byte| byte == JUNK) {
            word.fill(0);
            word[0] = u8::from(index % 2 == 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_copied_across_chunks_and_pieces() {
        let bytes = 2 * CHUNK + 8;
        let from = Span::whole(Contents::sparse(), bytes);
        let (first, second) = (Contents::sparse(), Contents::sparse());
        let mut to = Span::default();
        to.push(0..6, first.clone(), CHUNK - 3);
        to.push(6..bytes, second.clone(), 1);
        let pattern = [1, 2, 3, 4];
        Effect::Fill {
            to: from.clone(),
            bytes,
            pattern,
        }
        .apply();
        Effect::Copy {
            to,
            from,
            shape: Rows::one(bytes),
        }
        .apply();

        let mut seen = [0; 8];
        first.read(CHUNK - 4, &mut seen);
        assert_eq!(seen, [JUNK, 1, 2, 3, 4, 1, 2, JUNK]);
        second.read(bytes - 12, &mut seen);
        assert_eq!(seen, [2, 3, 4, 1, 2, 3, 4, JUNK]);
    }
}
