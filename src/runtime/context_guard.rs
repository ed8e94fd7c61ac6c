//! tallow as a user of its own calls, to learn what a program would get from them.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use super::Runtime;
use super::calls::{allocate, contexts};
use crate::backend::Outcome;
use crate::backend::cuda::{NamedStream, output};
use crate::books::Pool;
use crate::card::Card;
use crate::heap::Request;

/// Keeps one of a card's contexts current on this thread, until it is dropped.
pub(crate) struct ContextGuard {
    runtime: &'static Runtime,
    /// The device whose primary context had to be taken.
    retained: Option<i32>,
    is_pushed: bool,
    _on_this_thread: PhantomData<*const ()>,
}

impl ContextGuard {
    pub(crate) fn new(device: i32) -> Outcome<Self> {
        let runtime = Runtime::get()?;
        let driver = runtime.driver();
        let mut guard = Self {
            runtime,
            retained: None,
            is_pushed: false,
            _on_this_thread: PhantomData,
        };
        if driver.current_device() != Ok(device) {
            // SAFETY: the call writes only to its output.
            let retain = |out| unsafe { driver.cuDevicePrimaryCtxRetain(out, device) };
            let context = output(|out| contexts::retain(device, || retain(out)))?;
            guard.retained = Some(device);
            // SAFETY: the context is retained until it has been popped.
            unsafe { driver.cuCtxPushCurrent_v2(context) }?;
            guard.is_pushed = true;
        }
        Ok(guard)
    }

    /// Allocates `bytes` on the thread's own stream, and frees them unused.
    pub(crate) fn allocate_and_free(&self, bytes: u64) -> Outcome {
        let block = allocate::allocate(bytes as usize, NamedStream::PER_THREAD)?;
        // SAFETY: the block is ours.
        unsafe { allocate::free(block, NamedStream::PER_THREAD) }
    }

    /// Has `pool` cache `bytes`, if they can be had.
    pub(crate) fn warm(&self, card: &Card, pool: &Arc<Pool>, bytes: u64) {
        if let Ok(Some(stream)) = self.runtime.stream(NamedStream::PER_THREAD)
            && let Some(request) = Request::new(bytes, 0)
            && let Ok(block) = card.allocate(&card.lanes().open(pool, &stream.timeline), request)
        {
            card.free(block, &[stream.timeline], &[]);
        }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // Nobody can be told of a failure here.
        let driver = self.runtime.driver();
        if self.is_pushed {
            // SAFETY: this undoes our own push.
            let _ = output(|out| unsafe { driver.cuCtxPopCurrent_v2(out) });
        }
        if let Some(device) = self.retained {
            // SAFETY: this undoes our own retain.
            let release = || unsafe { driver.cuDevicePrimaryCtxRelease_v2(device) };
            let _ = contexts::release(device, release);
        }
    }
}
