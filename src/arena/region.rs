//! A part of an arena that has one owner.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use cudarc::driver::{CudaSlice, DeviceRepr};

use super::FixedArena;
use crate::Error;
use crate::backend::cuda::NamedStream;
use crate::order::Work;
use crate::runtime::calls::allocate;

/// Bytes in an [`FixedArena`]. Their room returns when it is dropped.
pub struct Region {
    arena: FixedArena,
    /// With its padding.
    room: Range<usize>,
    len: usize,
    /// Work that outlasts it.
    users: Vec<Work>,
}

impl Region {
    pub(super) fn new(arena: FixedArena, room: Range<usize>, len: usize) -> Self {
        Self {
            arena,
            room,
            len,
            users: Vec::new(),
        }
    }

    /// How far it is from the start of its arena.
    pub fn offset(&self) -> usize {
        self.room.start
    }

    /// Where it starts. Keep the region until all that uses this address has finished.
    pub fn address(&self) -> u64 {
        self.arena.addresses().start + self.offset() as u64
    }

    /// The bytes that were asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies `bytes` to its start, and returns when they have arrived.
    ///
    /// # Errors
    ///
    /// If there are too many, or the driver fails.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (len, max_len) = (bytes.len(), self.len);
        if len > max_len {
            return Err(Error::TooLong { len, max_len });
        }
        // SAFETY: the room is this region's alone.
        unsafe { self.arena.0.memory.write(self.address(), bytes) }
    }

    /// A copy of its bytes.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.len];
        // SAFETY: the room is this region's alone, and writing needs `&mut self`.
        unsafe { self.arena.0.memory.read(self.address(), &mut bytes) }?;
        Ok(bytes)
    }

    /// Hands it over to cudarc, and so to a framework, as a slice on the arena's stream.
    ///
    /// When that is dropped, its free comes to tallow and the room returns. It is used again only
    /// behind the work of this thread's and the dropping thread's stream.
    ///
    /// # Errors
    ///
    /// If the arena is on the host, or the driver fails.
    ///
    /// # Safety
    ///
    /// cudarc's frees must come to tallow, as [`check`](crate::check) proves while tallow is
    /// enabled. `T` must need no more alignment than the arena has, and each element must be
    /// written before it is read unless any bytes make a valid `T`.
    pub unsafe fn into_slice<T: DeviceRepr>(mut self) -> Result<CudaSlice<T>, Error> {
        let memory = &self.arena.0.memory;
        let stream = memory.stream().cloned();
        let stream = stream.ok_or(Error::NotManaged(memory.location()))?;
        let Some(len) = self.len.checked_div(size_of::<T>()).filter(|&len| len > 0) else {
            return Ok(stream.null()?);
        };
        stream.context().bind_to_thread()?;
        let (address, device) = (self.address(), stream.context().ordinal());
        let on_free = move |users| {
            self.users = users;
            drop(self);
        };
        // SAFETY: the stream is valid. `on_free` keeps the room until the slice is freed.
        unsafe {
            let named = NamedStream::new(stream.cu_stream().addr(), NamedStream::LEGACY);
            allocate::expect_free(address, device as i32, named, on_free)?;
            Ok(stream.upgrade_device_ptr(address, len))
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let users = std::mem::take(&mut self.users);
        self.arena.give_back(self.room.clone(), users);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:#x})", self.len, self.address())
    }
}
