//! Copies between a card and pinned host memory, beside the program's own work.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CUstream_flags};

use super::driver::undo;
use super::{Driver, LEGACY_STREAM, capture, output};
use crate::backend::{Backend, Memory, Outcome, Status};

const HOST_PAGE: usize = 4096;

/// The way to one card.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) driver: &'static Driver,
    pub(crate) backend: &'static dyn Backend,
}

impl Link {
    /// Waits for all work in the current or else the primary context. It would spoil a capture.
    pub(crate) fn synchronize(self) -> Outcome {
        let _entered = self.backend.enter()?;
        // SAFETY: the call has no arguments.
        unsafe { self.driver.cuCtxSynchronize() }
    }

    /// `None` if the host has no such memory. It stays pageable if the driver will not pin it.
    pub(crate) fn pinned(self, bytes: u64) -> Option<Pinned> {
        let len = usize::try_from(bytes.max(1))
            .ok()?
            .checked_next_multiple_of(HOST_PAGE)?;
        // Aligned by hand, or the allocator would write zeros to pages that are zero already.
        let layout = Layout::array::<u8>(len.checked_add(HOST_PAGE)?).ok()?;
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        // SAFETY: the allocation has a page to spare.
        let start = unsafe { base.add(HOST_PAGE - base.addr().get() % HOST_PAGE) };
        let pinned = self.backend.enter().and_then(|_entered| {
            let (start, flags) = (start.as_ptr().cast(), CU_MEMHOSTREGISTER_PORTABLE);
            // SAFETY: the memory is ours, and is unregistered before it is freed.
            unsafe { self.driver.cuMemHostRegister_v2(start, len, flags) }
        });
        if let Err(status) = pinned {
            log::warn!("could not pin host memory ({status}): copies will be slower");
        }
        Some(Pinned {
            link: pinned.is_ok().then_some(self),
            start,
            len,
            allocation: (base, layout),
        })
    }

    /// Copies each range of the card to its place in `host`.
    ///
    /// # Safety
    ///
    /// The ranges must be mapped, and no work may be writing to them.
    pub(crate) unsafe fn download(self, pieces: &[Piece], host: &mut [u8]) -> Outcome {
        let queue = Queue::new(self)?;
        let queued = pieces.iter().try_for_each(|piece| {
            let (driver, from) = (self.driver, piece.address);
            let to = &mut host[piece.on_host.clone()];
            // SAFETY: the caller vouches for the source, and `host` outlives the queue.
            unsafe {
                driver.cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), queue.stream)
            }
        });
        queued.and(queue.finish())
    }

    /// Copies to each range of the card from its place in `host`.
    ///
    /// # Safety
    ///
    /// The ranges must be mapped, and no work may be using them.
    pub(crate) unsafe fn upload(self, pieces: &[Piece], host: &[u8]) -> Outcome {
        let queue = Queue::new(self)?;
        // SAFETY: the caller vouches for the ranges, and `host` outlives the queue.
        let queued = unsafe { self.queue_upload(pieces.iter().cloned(), host, queue.stream) };
        queued.and(queue.finish())
    }

    /// Like [`Self::upload`], but only queues the copies on `stream`.
    ///
    /// # Safety
    ///
    /// The stream must be valid. The ranges must stay mapped and `host` alive until the copies have
    /// ended, and other work on the ranges must be ordered before or behind them.
    pub(crate) unsafe fn queue_upload(
        self,
        mut pieces: impl Iterator<Item = Piece>,
        host: &[u8],
        stream: usize,
    ) -> Outcome {
        pieces.try_for_each(|Piece { address, on_host }| {
            let (driver, from) = (self.driver, &host[on_host]);
            // SAFETY: the caller vouches for all three.
            unsafe {
                driver.cuMemcpyHtoDAsync_v2(address, from.as_ptr().cast(), from.len(), stream)
            }
        })
    }
}

/// Bytes of the card, and their place in a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) address: u64,
    pub(crate) on_host: Range<usize>,
}

/// A stream that neither waits for the program's nor holds them up.
struct Queue {
    driver: &'static Driver,
    stream: usize,
    _entered: Box<dyn Memory>,
}

impl Queue {
    fn new(Link { driver, backend }: Link) -> Outcome<Self> {
        let _entered = backend.enter()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the legacy stream is always valid.
        let legacy_is_free = || unsafe { !capture::is_capturing(driver, LEGACY_STREAM) };
        // SAFETY: the call writes only to its output.
        let stream = match output(|out| unsafe { driver.cuStreamCreate(out, flags) }) {
            // A stream takes memory of the card, and a full card is when pools sleep.
            Err(Status::OUT_OF_MEMORY) if legacy_is_free() => LEGACY_STREAM,
            stream => stream?,
        };
        Ok(Self {
            driver,
            stream,
            _entered,
        })
    }

    /// No copy may outlive its buffer, so a wait that fails is worth a second try.
    fn finish(self) -> Outcome {
        // SAFETY: the stream is ours.
        let wait = || unsafe { self.driver.cuStreamSynchronize(self.stream) };
        wait().or_else(|_| wait())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.stream != LEGACY_STREAM {
            // SAFETY: the stream is ours, and is not used again.
            undo(|| unsafe { self.driver.cuStreamDestroy_v2(self.stream) });
        }
    }
}

/// Host memory that the card can reach directly.
///
/// It is the process's own, and only registered with the driver. Memory from `cuMemHostAlloc` would
/// vanish with its context, and the contents of a sleeping pool with it.
pub(crate) struct Pinned {
    /// `None` if it could not be pinned.
    link: Option<Link>,
    start: NonNull<u8>,
    len: usize,
    allocation: (NonNull<u8>, Layout),
}

// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Send for Pinned {}
// SAFETY: likewise.
unsafe impl Sync for Pinned {}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours and initialised.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = self.start.as_ptr();
        if let Some(Link { driver, backend }) = self.link {
            // This fails harmlessly if the context, and the registration with it, has ended.
            undo(|| {
                let _entered = backend.enter()?;
                // SAFETY: we registered it, and no copy is queued.
                unsafe { driver.cuMemHostUnregister(start.cast()) }
            });
        }
        let (base, layout) = self.allocation;
        // SAFETY: it came from `alloc_zeroed` with this layout.
        unsafe { alloc::dealloc(base.as_ptr(), layout) };
    }
}
