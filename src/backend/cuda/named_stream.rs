//! A stream's handle, with the proof that it is valid.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;

use super::capture::{self, Capture};
use super::driver::{Driver, output};
use super::{LEGACY_STREAM, PER_THREAD_STREAM};
use crate::backend::Outcome;

/// A stream that this thread has named in the call that is under way, and so keeps valid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct NamedStream(usize, PhantomData<*const ()>);

impl NamedStream {
    pub(crate) const LEGACY: Self = Self(LEGACY_STREAM, PhantomData);
    pub(crate) const PER_THREAD: Self = Self(PER_THREAD_STREAM, PhantomData);

    /// What `handle` means to a function for which a null handle is `default`.
    ///
    /// # Safety
    ///
    /// The stream must stay valid as long as the result is used.
    #[inline]
    pub(crate) unsafe fn new(handle: usize, default: Self) -> Self {
        if handle == 0 {
            default
        } else {
            Self(handle, PhantomData)
        }
    }

    /// Never null.
    #[inline]
    pub(crate) fn handle(self) -> usize {
        self.0
    }

    /// Whether it is the legacy or the per-thread stream, which belong to the current context.
    #[inline]
    pub(crate) fn is_default(self) -> bool {
        self.0 <= PER_THREAD_STREAM
    }

    /// See [`capture::is_capturing`].
    #[inline]
    pub(crate) fn is_capturing(self, driver: &Driver) -> bool {
        // SAFETY: the stream is valid.
        unsafe { capture::is_capturing(driver, self.0) }
    }

    /// The capture that it takes part in.
    pub(crate) fn capture(self, driver: &Driver) -> Outcome<Option<Capture>> {
        // SAFETY: the stream is valid.
        unsafe { Capture::of(driver, self.0) }
    }

    /// A number that no other stream ever has. Asking spoils a capture that it takes part in.
    #[inline]
    pub(crate) fn id(self, driver: &Driver) -> Outcome<u64> {
        // SAFETY: the stream is valid, and the call writes only to its output.
        output(|out| unsafe { driver.cuStreamGetId(self.0, out) })
    }

    /// Whether the legacy stream is ordered with it. It must not be capturing.
    pub(crate) fn is_blocking(self, driver: &Driver) -> Outcome<bool> {
        // SAFETY: the stream is valid, and the call writes only to its output.
        let flags = output(|out| unsafe { driver.cuStreamGetFlags(self.0, out) })?;
        Ok(flags & CU_STREAM_NON_BLOCKING as u32 == 0)
    }

    /// The handle of its context. Asking spoils a capture that it takes part in.
    pub(crate) fn context(self, driver: &Driver) -> Outcome<usize> {
        // SAFETY: the stream is valid, and the call writes only to its output.
        output(|out| unsafe { driver.cuStreamGetCtx(self.0, out) })
    }

    /// A block from the driver's current pool.
    pub(crate) fn allocate(self, driver: &Driver, bytes: usize) -> Outcome<u64> {
        // SAFETY: the stream is valid, and the call writes only to its output.
        output(|out| unsafe { driver.cuMemAllocAsync(out, bytes, self.0) })
    }
}
