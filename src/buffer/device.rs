//! Buffers on a GPU.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};

use super::{Element, bytes_of};
use crate::backend::cuda::NamedStream;
use crate::card::GrowableBlock;
use crate::hook::entries;
use crate::install::installed;
use crate::runtime::routes;
use crate::{Error, Status};

/// Elements on a GPU, from the pool that is current when it is made.
///
/// It goes wherever cudarc takes a `CudaSlice`: copies, cuBLAS and kernel arguments. Dropping it
/// returns its memory and its address for reuse.
///
/// ```no_run
/// use tallow::{Buffer, cudarc::driver::CudaContext};
///
/// tallow::install()?;
/// let stream = CudaContext::new(0)?.default_stream();
/// let mut keys = Buffer::<f32>::growable(&stream, 4096, 1 << 30)?;
/// stream.memcpy_htod(&[1.0, 2.0], &mut keys)?;
///
/// let address = keys.address();
/// keys.grow(1 << 24)?;
/// assert_eq!(keys.address(), address);
/// # Ok::<(), tallow::Error>(())
/// ```
pub struct Buffer<T> {
    /// Never handed out mutably: it could be swapped, and outlive the growable.
    slice: ManuallyDrop<CudaSlice<T>>,
    address: u64,
    max_len: usize,
    /// Without one, it has memory for `max_len` elements already.
    growable: Option<GrowableBlock>,
}

impl<T: Element> Buffer<T> {
    /// `len` zeros, in the order of `stream`.
    ///
    /// # Errors
    ///
    /// If there is no memory for it, the driver fails, or tallow cannot be installed.
    pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self, Error> {
        Self::growable(stream, len, len)
    }

    /// Like [`Self::zeros`], but it can [grow](Self::grow) to `max_len` elements.
    ///
    /// It takes addresses for all of them now, and memory in whole pages as it grows. Where tallow
    /// maps no pages for `stream`, it takes all of the memory now.
    ///
    /// # Errors
    ///
    /// As for [`Self::zeros`], and if `len` is above `max_len`.
    pub fn growable(stream: &Arc<CudaStream>, len: usize, max_len: usize) -> Result<Self, Error> {
        if len > max_len {
            return Err(Error::TooLong { len, max_len });
        }
        let (bytes, max_bytes) = (bytes_of::<T>(len)?, bytes_of::<T>(max_len)?);
        installed()?;
        stream.context().bind_to_thread()?;
        let handle = stream.cu_stream().addr();
        // SAFETY: the stream is borrowed.
        let named = unsafe { NamedStream::new(handle, NamedStream::LEGACY) };
        let route = (bytes < max_bytes).then(|| routes::find(named)).flatten();
        let route = route.filter(|(route, _)| route.card().properties().can_map());
        let growable = route.map(|(to, _open_pool)| {
            GrowableBlock::new(
                to.card(),
                to.lane(),
                bytes as u64,
                max_bytes as u64,
                to.label(),
            )
        });
        let growable = growable.transpose()?;
        let mut address = growable.as_ref().map_or(0, GrowableBlock::address);
        if growable.is_none() {
            // SAFETY: the stream is valid, and the call writes only to its output.
            let code = unsafe { entries::cuMemAllocAsync(&raw mut address, max_bytes, handle) };
            Status::check(code)?;
        }
        let mut buffer = Self {
            // SAFETY: the block has room for these elements, and they are cleared next.
            slice: ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) }),
            address,
            max_len,
            growable,
        };
        buffer.clear_from(0)?;
        Ok(buffer)
    }

    /// Adds zeros until it has `len` elements. Nothing is copied, and the address stays.
    ///
    /// # Errors
    ///
    /// If `len` is above [`Self::max_len`], or there is no memory. It has not grown then.
    pub fn grow(&mut self, len: usize) -> Result<(), Error> {
        let (old_len, max_len) = (self.slice.len(), self.max_len);
        if len > max_len {
            return Err(Error::TooLong { len, max_len });
        } else if len <= old_len {
            return Ok(());
        }
        self.slice.context().bind_to_thread()?;
        if let Some(growable) = &mut self.growable {
            growable.grow(bytes_of::<T>(len)? as u64)?;
        }
        // SAFETY: the block has room for `len` elements, and the new ones are cleared or given up.
        unsafe {
            self.set_len(len);
            self.clear_from(old_len)
                .inspect_err(|_| self.set_len(old_len))
        }
    }

    /// Where it starts, for as long as it lives.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The most elements that it can grow to.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// A view to write through, or to cut smaller ones from.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    /// # Safety
    ///
    /// The block must have room for `len` elements.
    unsafe fn set_len(&mut self, len: usize) {
        // SAFETY: the caller vouches for the length, and the old slice is leaked.
        let resized = unsafe { self.slice.stream().upgrade_device_ptr(self.address, len) };
        // This makes the buffer's stream wait for the other streams that used the old slice.
        std::mem::replace(&mut *self.slice, resized).leak();
        // And this makes later users wait for that stream.
        let stream = Arc::clone(self.slice.stream());
        drop(self.slice.device_ptr_mut(&stream));
    }

    fn clear_from(&mut self, start: usize) -> Result<(), Error> {
        let stream = Arc::clone(self.slice.stream());
        let mut rest = self.slice.slice_mut(start..);
        if rest.num_bytes() > 0 {
            stream.memset_zeros(&mut rest)?;
        }
        Ok(())
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let stream = Arc::clone(slice.stream());
        // cudarc's own free might go straight to the driver, which does not know the block.
        // SAFETY: the block is this buffer's, and the stream is behind all that used it.
        let code = unsafe { entries::cuMemFreeAsync(slice.leak(), stream.cu_stream().addr()) };
        if let Err(status) = Status::check(code) {
            log::debug!("could not free a buffer: {status}");
        }
    }
}

impl<T> Deref for Buffer<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> DeviceSlice<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for Buffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Buffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr_mut(stream)
    }
}

// SAFETY: the slice does the work.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Buffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Buffer<T>) -> &mut Self {
        self.arg(&*buffer.slice)
    }
}

// SAFETY: the slice does the work.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Buffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut Buffer<T>) -> &mut Self {
        self.arg(&mut *buffer.slice)
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, element) = (self.slice.len(), std::any::type_name::<T>());
        write!(f, "Buffer([{element}; {len}] at {:#x})", self.address)
    }
}
