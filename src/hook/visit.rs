//! tallow as a user of its own entry points, to learn what a program would get from them.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use super::{allocate, contexts, runtime, streams};
use crate::backend::Outcome;
use crate::backend::cuda::{Driver, PER_THREAD_STREAM, output};
use crate::heap::Request;
use crate::pool::{Account, Card};

/// Keeps one of a card's contexts current on this thread, until it is dropped.
pub(crate) struct Visit {
    driver: &'static Driver,
    /// The device whose primary context had to be taken.
    retained: Option<i32>,
    is_pushed: bool,
    _on_this_thread: PhantomData<*const ()>,
}

impl Visit {
    pub(crate) fn new(device: i32) -> Outcome<Self> {
        let driver = runtime::driver()?;
        let mut visit = Self {
            driver,
            retained: None,
            is_pushed: false,
            _on_this_thread: PhantomData,
        };
        if driver.current_device() != Ok(device) {
            // SAFETY: the call writes only to its output.
            let context = output(|out| unsafe { contexts::retain(out, device) })?;
            visit.retained = Some(device);
            // SAFETY: the context is retained until it has been popped.
            unsafe { driver.cuCtxPushCurrent_v2(context) }?;
            visit.is_pushed = true;
        }
        Ok(visit)
    }

    /// Allocates `bytes` on the thread's own stream, and frees them unused.
    pub(crate) fn allocate_and_free(&self, bytes: u64) -> Outcome {
        // SAFETY: the stream is valid while a context is current, and the block is ours.
        unsafe {
            let block = output(|out| allocate::allocate(out, bytes as usize, PER_THREAD_STREAM))?;
            allocate::free(block, PER_THREAD_STREAM)
        }
    }

    /// Has `pool` cache `bytes`, if they can be had.
    pub(crate) fn warm(&self, card: &Card, pool: &Arc<Account>, bytes: u64) {
        if let Ok(Some(stream)) = streams::find(self.driver, PER_THREAD_STREAM)
            && let Some(request) = Request::new(bytes, 0)
            && let Ok(block) = card.allocate(&card.lane(pool, &stream.timeline), request)
        {
            card.free(block, &[stream.timeline]);
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // Nobody can be told of a failure here.
        if self.is_pushed {
            // SAFETY: this undoes our own push.
            let _ = output(|out| unsafe { self.driver.cuCtxPopCurrent_v2(out) });
        }
        if let Some(device) = self.retained {
            // SAFETY: this undoes our own retain.
            let _ = unsafe { contexts::release(device) };
        }
    }
}
