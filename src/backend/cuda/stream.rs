//! Fences on CUDA streams, including streams that the caller cannot name.
//!
//! Another thread's per-thread stream, and a stream that was destroyed, have no handle to record
//! an event on. They get a fence on the whole context instead, which stalls nothing. Drivers
//! before CUDA 12.5 lack that, and leave only the legacy stream, which waits for every blocking
//! stream and makes them all wait for it.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::capture::Capturing;
use super::reprieve::Reprieve;
use super::{Context, LEGACY_STREAM, PER_THREAD_STREAM, capture};
use crate::backend::{Fence, Outcome, Passed, Status, Stream, Urgency};

pub(crate) struct CudaStream {
    context: Arc<Context>,
    handle: usize,
    /// The thread whose per-thread stream this is.
    thread: Option<u64>,
    closed: AtomicBool,
}

impl CudaStream {
    /// The stream that `handle` means to the calling thread in `context`.
    ///
    /// # Safety
    ///
    /// `handle` must be a stream of `context` until [`Stream::close`] or the context's end.
    pub(crate) unsafe fn new(context: Arc<Context>, handle: usize) -> Self {
        Self {
            context,
            handle,
            thread: (handle == PER_THREAD_STREAM).then(this_thread),
            closed: AtomicBool::new(false),
        }
    }

    fn can_be_named(&self) -> bool {
        !self.closed.load(Ordering::Acquire)
            && self.thread.is_none_or(|thread| thread == this_thread())
    }

    fn record_on(&self, stream: usize) -> Outcome<Arc<dyn Fence>> {
        // SAFETY: the event is ours, and callers name only streams that are valid.
        let record = |event| unsafe { self.context.driver.cuEventRecord(event, stream) };
        self.context.fence(record)
    }

    fn record_on_context(&self) -> Outcome<Arc<dyn Fence>> {
        let context = &self.context;
        // SAFETY: the event is ours, and the context is alive.
        context.fence(|event| unsafe { context.driver.cuCtxRecordEvent(context.handle(), event) })
    }

    /// Only this stream can be touched, and only if it is not capturing.
    fn fence_beside_captures(&self) -> Outcome<Arc<dyn Fence>> {
        // SAFETY: the handle is valid, as it can be named.
        let is_free = || unsafe { !capture::is_capturing(self.context.driver, self.handle) };
        if !self.can_be_named() || self.handle == LEGACY_STREAM || !is_free() {
            return Err(Status::NOT_READY);
        }
        let fence = self.record_on(self.handle)?;
        // Its own thread may have joined it to a capture meanwhile; it cannot have left one.
        is_free().then_some(fence).ok_or(Status::NOT_READY)
    }

    /// Nothing can be asked about the whole context. The legacy stream does say whether it can be
    /// used, although a capture on a blocking stream could begin just after.
    fn fence_beside_unseen_captures(&self, urgency: Urgency) -> Outcome<Arc<dyn Fence>> {
        self.fence_beside_captures().or_else(|status| {
            // SAFETY: the legacy stream is always valid.
            let is_free = || unsafe { !capture::is_capturing(self.context.driver, LEGACY_STREAM) };
            if self.legacy_will_do(urgency) && is_free() {
                self.record_on(LEGACY_STREAM)
            } else {
                Err(status)
            }
        })
    }

    /// A program that uses the legacy stream is used to its stalls.
    fn legacy_will_do(&self, urgency: Urgency) -> bool {
        self.handle == LEGACY_STREAM || (self.thread.is_some() && urgency == Urgency::Pressing)
    }

    fn fence_freely(&self, urgency: Urgency) -> Outcome<Arc<dyn Fence>> {
        let is_legacy = self.handle == LEGACY_STREAM;
        if self.can_be_named() && (!is_legacy || urgency == Urgency::Pressing) {
            return self.record_on(self.handle);
        }
        match self.record_on_context() {
            Err(_) if self.legacy_will_do(urgency) => self.record_on(LEGACY_STREAM),
            fence => fence,
        }
    }
}

impl Stream for CudaStream {
    fn fence(&self, urgency: Urgency) -> Option<Arc<dyn Fence>> {
        let fence = capture::while_none_begins_or_ends(|capturing| {
            self.context.run(|| match capturing {
                Capturing::No => self.fence_freely(urgency),
                Capturing::Perhaps => self.fence_beside_unseen_captures(urgency),
                Capturing::Yes => self.fence_beside_captures(),
            })
        });
        if self.context.has_ended() {
            return Some(Arc::new(Passed));
        }
        fence.ok()
    }

    fn wait_for(&self, fence: &dyn Fence) -> Outcome {
        // The event may be of another context, and would go with that.
        let _reprieve = Reprieve::new();
        let Some(event) = fence.event().filter(|_| self.can_be_named()) else {
            return fence.has_passed().then_some(()).ok_or(Status::NOT_READY);
        };
        let driver = self.context.driver;
        capture::while_none_begins_or_ends(|capturing| {
            // SAFETY: the handle can be named, and the fence keeps its event.
            self.context.run(|| unsafe {
                if capturing != Capturing::No && capture::is_capturing(driver, self.handle) {
                    return Err(Status::NOT_READY);
                }
                driver.cuStreamWaitEvent(self.handle, event, 0)
            })
        })
    }

    fn is_private(&self) -> bool {
        self.thread.is_some()
    }

    fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }
}

/// A number that no other thread ever has. Unlike the standard one it outlasts all destructors.
fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local! {
        static NUMBER: Cell<u64> = const { Cell::new(0) };
    }
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}
