//! Blocks that were freed by a thread that could not enter the pool just then.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A stack that is linked through the blocks' first words, so it neither locks nor allocates.
#[derive(Default)]
pub(super) struct Deferred(AtomicPtr<u8>);

impl Deferred {
    /// # Safety
    ///
    /// `block` must be fit to hold a pointer, and nothing may use it until it has been taken.
    pub(super) unsafe fn push(&self, block: *mut u8) {
        self.0.update(Release, Relaxed, |next| {
            // SAFETY: the caller's promise.
            unsafe { block.cast::<*mut u8>().write(next) };
            block
        });
    }

    pub(super) fn take(&self) -> impl Iterator<Item = *mut u8> {
        let mut next = self.0.load(Relaxed);
        if !next.is_null() {
            next = self.0.swap(ptr::null_mut(), Acquire);
        }
        std::iter::from_fn(move || {
            let block = (!next.is_null()).then_some(next)?;
            // SAFETY: `push` wrote the link, and the block has not been handed on yet.
            next = unsafe { block.cast::<*mut u8>().read() };
            Some(block)
        })
    }
}
