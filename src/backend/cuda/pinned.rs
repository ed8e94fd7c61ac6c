//! Pages of pinned host memory. They cannot be mapped, so each stays where the driver put it.
//!
//! Each holds the primary context, or it could die with that while a buffer still points into it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;

use super::capture::Relaxed;
use super::context::Current;
use super::driver::undo;
use super::primary::Primary;
use super::{Driver, output};
use crate::backend::{Backend, Handle, Memory, Outcome, Properties, Status};

/// The host's large page.
const GRANULE: u64 = 2 << 20;

pub(crate) struct PinnedBackend {
    driver: &'static Driver,
    device: i32,
    properties: Properties,
}

impl PinnedBackend {
    /// Pins at most `capacity` bytes, in the primary context of `device`.
    pub(crate) fn new(driver: &'static Driver, device: i32, capacity: u64) -> Self {
        Self {
            driver,
            device,
            properties: Properties {
                capacity,
                granule: GRANULE,
                addresses: None,
                spare_addresses: 0,
                shares_host_memory: false,
                has_aliases: false,
                faults_pages_in: false,
            },
        }
    }

    fn in_context<T>(&self, calls: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let primary = Primary::retain(self.driver, self.device)?;
        // SAFETY: the hold outlasts the guard.
        let _current = unsafe { Current::new(self.driver, primary.context) }?;
        let _relaxed = Relaxed::new(self.driver)?;
        calls()
    }

    /// # Safety
    ///
    /// A page's hold must be left over.
    unsafe fn drop_hold(&self) {
        // SAFETY: the caller vouches for the hold.
        undo(|| unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) });
    }
}

impl Backend for PinnedBackend {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Outcome<Box<dyn Memory + '_>> {
        Ok(Box::new(self))
    }
}

impl Memory for &PinnedBackend {
    fn free_bytes(&self) -> Outcome<Option<u64>> {
        Ok(None)
    }

    fn create(&self, size: u64) -> Outcome<Handle> {
        let (driver, flags) = (self.driver, CU_MEMHOSTALLOC_PORTABLE);
        // SAFETY: the calls write only to their outputs, and the hold is ours.
        let start: *mut c_void = self.in_context(|| unsafe {
            output(|out| driver.cuDevicePrimaryCtxRetain(out, self.device))?;
            output(|out| driver.cuMemHostAlloc(out, size as usize, flags))
                .inspect_err(|_| self.drop_hold())
        })?;
        Ok(Handle(start.expose_provenance() as u64))
    }

    fn release(&self, Handle(page): Handle, _size: u64) -> Outcome {
        let start = ptr::with_exposed_provenance_mut(page as usize);
        // SAFETY: the page and its hold are ours and, by the trait's contract, unused.
        self.in_context(|| unsafe { (self.driver.cuMemFreeHost(start)).map(|()| self.drop_hold()) })
    }

    fn map(&self, _: Handle, _: Range<u64>) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }

    fn grant(&self, _: Range<u64>) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }

    fn unmap(&self, _: Range<u64>) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }
}
