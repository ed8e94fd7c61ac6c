//! The one allocation behind an arena.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaStream, result};

use crate::hook::entries;
use crate::install::installed;
use crate::runtime::Runtime;
use crate::{Error, Location, Status};

/// What the driver promises of a plain allocation's address.
const DRIVER_ALIGNMENT: usize = 256;

pub(super) struct Memory {
    /// The first byte that the arena uses.
    pub(super) start: u64,
    source: Source,
}

enum Source {
    Host(Layout),
    Device { base: u64, stream: Arc<CudaStream> },
}

impl Memory {
    pub(super) fn on_host(bytes: usize, alignment: usize) -> Result<Self, Error> {
        let too_much = Error::HostMemory(bytes as u64);
        let layout = Layout::from_size_align(bytes.max(1), alignment).or(Err(too_much.clone()))?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        if start.is_null() {
            return Err(too_much);
        }
        Ok(Self {
            start: start.expose_provenance() as u64,
            source: Source::Host(layout),
        })
    }

    /// A plain allocation, since pooled and mapped memory is closed to IPC and to some RDMA stacks.
    pub(super) fn on_device(
        stream: &Arc<CudaStream>,
        bytes: usize,
        alignment: usize,
    ) -> Result<Self, Error> {
        installed()?;
        stream.context().bind_to_thread()?;
        let padding = alignment.saturating_sub(DRIVER_ALIGNMENT);
        let padded = bytes.max(1).saturating_add(padding);
        let mut base = 0;
        // SAFETY: the call writes only to its output.
        Status::check(unsafe { entries::cuMemAlloc_v2(&raw mut base, padded) })?;
        let stream = Arc::clone(stream);
        Ok(Self {
            start: base.next_multiple_of(alignment as u64),
            source: Source::Device { base, stream },
        })
    }

    pub(super) fn stream(&self) -> Option<&Arc<CudaStream>> {
        match &self.source {
            Source::Host(_) => None,
            Source::Device { stream, .. } => Some(stream),
        }
    }

    pub(super) fn location(&self) -> Location {
        let gpu = |stream: &Arc<CudaStream>| Location::Cuda(stream.context().ordinal());
        self.stream().map_or(Location::Host, gpu)
    }

    /// Returns when the bytes have arrived.
    ///
    /// # Safety
    ///
    /// The bytes at `address` must be of this memory, and nobody else may be using them.
    pub(super) unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let Some(stream) = self.stream() else {
            // SAFETY: the caller vouches for the target, so `bytes` is not in it.
            unsafe { pointer(address).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            return Ok(());
        };
        stream.context().bind_to_thread()?;
        // SAFETY: the caller vouches for the target, and the copy ends within this call.
        unsafe { result::memcpy_htod_async(address, bytes, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    /// # Safety
    ///
    /// The bytes at `address` must be of this memory, and nobody may be writing to them.
    pub(super) unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let Some(stream) = self.stream() else {
            // SAFETY: the caller vouches for the source, so `bytes` is not in it.
            unsafe { pointer(address).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
            return Ok(());
        };
        stream.context().bind_to_thread()?;
        // SAFETY: the caller vouches for the source, and the copy ends within this call.
        unsafe { result::memcpy_dtoh_async(bytes, address, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match &self.source {
            // SAFETY: it was allocated so, and every region kept it alive.
            Source::Host(layout) => unsafe { alloc::dealloc(pointer(self.start), *layout) },
            Source::Device { base, stream } => {
                // SAFETY: it was allocated so, and every region kept it alive.
                let free = || Status::check(unsafe { entries::cuMemFree_v2(*base) });
                if let Err(status) =
                    Runtime::context_of(stream.context()).and_then(|own| own.run(free))
                {
                    log::debug!("could not free an arena: {status}");
                }
            }
        }
    }
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
