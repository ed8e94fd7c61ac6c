//! Buffers in pinned host memory.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError, HostSlice, SyncOnDrop};

use super::copies::Copies;
use super::{Element, bytes_of};
use crate::Error;
use crate::backend::{Outcome, Status};
use crate::install::installed;
use crate::runtime::{PinnedCard, Runtime};
use crate::sync::{Mutex, Rank};

/// Elements in pinned host memory, from the [pinned pool](crate::Device::pinned_pool) of a GPU.
///
/// It goes wherever cudarc takes a host slice. A copy on its own stream returns at once, and
/// whatever next touches the elements from the host waits for that stream. A copy on any other
/// stream returns when it is done. Dropping it returns its memory and its address for reuse.
///
/// ```no_run
/// use tallow::{Buffer, PinnedBuffer, cudarc::driver::CudaContext};
///
/// tallow::install()?;
/// let stream = CudaContext::new(0)?.default_stream();
/// let logits = Buffer::<f32>::zeros(&stream, 32_000)?;
/// let mut staged = PinnedBuffer::<f32>::zeros(&stream, 32_000)?;
/// stream.memcpy_dtoh(&logits, &mut staged)?;
/// println!("{}", staged.as_slice()?[0]);
/// # Ok::<(), tallow::Error>(())
/// ```
pub struct PinnedBuffer<T> {
    card: &'static PinnedCard,
    /// The card's, when it was allocated.
    life: u64,
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    /// Copies that may be reading it. A shared borrow may be about to queue one, so only an
    /// exclusive borrow can clear this.
    readers: Mutex<Copies>,
    /// Copies that may be writing to it.
    writers: Mutex<Copies>,
    elements: PhantomData<[T]>,
}

impl<T: Element> PinnedBuffer<T> {
    /// `len` zeros, for copies on `stream`.
    ///
    /// # Errors
    ///
    /// If there is no memory for it, the driver fails, or tallow cannot be installed.
    pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self, Error> {
        let bytes = bytes_of::<T>(len)?;
        let gpus = installed()?;
        // Only a context that is known is followed to its end.
        let card = gpus.open_pinned(Runtime::context_of(stream.context())?.device())?;
        let buffer = Self {
            card,
            life: card.life(),
            // Even an empty slice needs an aligned address.
            address: card.allocate(bytes.max(1) as u64)?,
            len,
            stream: Arc::clone(stream),
            readers: Mutex::new(Rank::Leaf, Copies::None),
            writers: Mutex::new(Rank::Leaf, Copies::None),
            elements: PhantomData,
        };
        // SAFETY: the block is this buffer's, and has room for the elements.
        unsafe { buffer.elements().cast::<T>().write_bytes(0, len) };
        Ok(buffer)
    }

    /// The elements, once the copies into them have ended.
    ///
    /// # Errors
    ///
    /// If the wait fails, or would spoil a graph capture.
    pub fn as_slice(&self) -> Result<&[T], Error> {
        self.finish_writers()?;
        // SAFETY: nothing is writing to them, and nothing can start to during this borrow.
        Ok(unsafe { &*self.elements() })
    }

    /// The elements, once all copies have ended.
    ///
    /// # Errors
    ///
    /// If the wait fails, or would spoil a graph capture.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T], Error> {
        self.finish_copies()?;
        // SAFETY: nothing is using them, and nothing can start to during this borrow.
        Ok(unsafe { &mut *self.elements() })
    }
}

impl<T> PinnedBuffer<T> {
    /// Where it starts, for as long as it lives.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn elements(&self) -> *mut [T] {
        let start = ptr::with_exposed_provenance_mut(self.address as usize);
        ptr::slice_from_raw_parts_mut(start, self.len)
    }

    fn finish_writers(&self) -> Outcome {
        if self.life != self.card.life() {
            return Err(Status::CONTEXT_IS_DESTROYED);
        }
        self.finish(&self.writers)
    }

    fn finish_copies(&mut self) -> Outcome {
        self.finish_writers()?;
        self.finish(&self.readers)
    }

    /// Waits for `copies`. No new one can join them: that takes `&mut self`, or the caller has that.
    fn finish(&self, copies: &Mutex<Copies>) -> Outcome {
        let pending = *copies.lock();
        pending.finish(&self.stream)?;
        let mut copies = copies.lock();
        if *copies == pending {
            *copies = Copies::None;
        }
        Ok(())
    }

    /// Makes sure that a copy on `stream` comes after `earlier`. cudarc cannot be kept from making
    /// it, so a failure is reported by its next call and by every later use of the elements.
    fn order_behind(&self, earlier: &Mutex<Copies>, stream: &CudaStream) {
        let is_on_it = *stream == *self.stream && earlier.lock().are_on(stream);
        if !is_on_it && self.finish(earlier).is_err() {
            *self.writers.lock() = Copies::Lost;
            let unordered = DriverError(CUresult::CUDA_ERROR_NOT_READY);
            stream.context().record_err(Err::<(), _>(unordered));
        }
    }

    /// Notes a copy that is about to be queued on `stream`, or has it waited for.
    fn follow<'a>(&self, copies: &Mutex<Copies>, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        if *stream == *self.stream {
            copies.lock().add_this_thread();
            return SyncOnDrop::Sync(None);
        }
        SyncOnDrop::sync_stream(stream)
    }
}

impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        self.order_behind(&self.writers, stream);
        let guard = self.follow(&self.readers, stream);
        // SAFETY: the caller uses the slice only in the order of `stream`.
        (unsafe { &*self.elements() }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        self.order_behind(&self.writers, stream);
        self.order_behind(&self.readers, stream);
        let guard = self.follow(&self.writers, stream);
        // SAFETY: the caller uses the slice only in the order of `stream`.
        (unsafe { &mut *self.elements() }, guard)
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        let pending = match self.finish_copies().or_else(|_| self.finish_copies()) {
            Ok(()) => Ok(Vec::new()),
            // Its page has died with its context.
            Err(_) if self.life != self.card.life() => return,
            Err(_) => [&self.readers, &self.writers]
                .map(|copies| *copies.lock())
                .into_iter()
                .filter_map(|copies| copies.timeline(&self.stream).transpose())
                .collect(),
        };
        match pending {
            Ok(streams) => self.card.free(self.address, &streams),
            Err(error) => log::warn!("a pinned buffer's memory is not used again: {error}"),
        }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, element) = (self.len, std::any::type_name::<T>());
        write!(f, "PinnedBuffer([{element}; {len}] at {:#x})", self.address)
    }
}
