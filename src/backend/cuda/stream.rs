//! Fences on CUDA streams, including streams that the caller cannot name.
//!
//! Another thread's per-thread stream, and a stream that was destroyed, have no handle to record
//! an event on. There are two ways round that, and each has a price. A fence on the whole context
//! (CUDA 12.5) spoils every capture that is under way. One on the legacy stream waits for all
//! blocking streams, and makes them all wait for it.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::capture::Capturing;
use super::{Context, LEGACY_STREAM, PER_THREAD_STREAM, capture};
use crate::backend::{Fence, FenceMode, Ordering, Outcome, Passed, Status, Stream};

pub(crate) struct CudaStream {
    context: Arc<Context>,
    handle: usize,
    /// The thread whose per-thread stream this is.
    thread: Option<u64>,
    ordering: Ordering,
    closed: AtomicBool,
}

impl CudaStream {
    /// The stream that `handle` means to the calling thread in `context`. A created one that is not
    /// known to be blocking counts as apart.
    ///
    /// # Safety
    ///
    /// `handle` must be a stream of `context` until [`Stream::close`] or the context's end.
    pub(crate) unsafe fn new(context: Arc<Context>, handle: usize, is_blocking: bool) -> Self {
        Self {
            ordering: match handle {
                LEGACY_STREAM => Ordering::Legacy,
                _ if is_blocking || handle == PER_THREAD_STREAM => Ordering::Blocking,
                _ => Ordering::Apart,
            },
            context,
            handle,
            thread: (handle == PER_THREAD_STREAM).then(this_thread),
            closed: AtomicBool::new(false),
        }
    }

    fn can_be_named(&self) -> bool {
        !self.closed.load(Acquire) && self.thread.is_none_or(|thread| thread == this_thread())
    }

    /// Fails if `stream` is capturing.
    fn record_on(&self, stream: usize, capturing: Capturing) -> Outcome<Arc<dyn Fence>> {
        let driver = self.context.driver;
        // SAFETY: callers name only streams that are valid.
        let is_free =
            || capturing == Capturing::No || unsafe { !capture::is_capturing(driver, stream) };
        if !is_free() {
            return Err(Status::NOT_READY);
        }
        // SAFETY: likewise, and the event is ours.
        let fence = (self.context).fence(|event| unsafe { driver.cuEventRecord(event, stream) })?;
        // Its own thread may have joined it to a capture meanwhile.
        is_free().then_some(fence).ok_or(Status::NOT_READY)
    }

    fn record_on_context(&self) -> Outcome<Arc<dyn Fence>> {
        let context = &self.context;
        // SAFETY: the event is ours, and the context is alive.
        context.fence(|event| unsafe { context.driver.cuCtxRecordEvent(context.handle(), event) })
    }

    fn record(&self, mode: FenceMode, capturing: Capturing) -> Outcome<Arc<dyn Fence>> {
        let is_legacy = self.handle == LEGACY_STREAM;
        if self.can_be_named()
            && (!is_legacy || matches!(mode, FenceMode::InCall | FenceMode::Last))
        {
            return self.record_on(self.handle, capturing);
        }
        let is_blocking = is_legacy || self.thread.is_some();
        let on_legacy = || self.record_on(LEGACY_STREAM, capturing);
        match (capturing, mode) {
            (Capturing::No, FenceMode::MayStall) if is_legacy => on_legacy(),
            (Capturing::No, FenceMode::MayStall) if is_blocking => {
                self.record_on_context().or_else(|_| on_legacy())
            }
            (Capturing::No, _) => self.record_on_context(),
            (_, FenceMode::MayStall) if is_blocking => on_legacy(),
            // Its last fence has failed, so nothing else would ever free its memory.
            (Capturing::Perhaps, FenceMode::MayStall) if !capture::is_any_graph_known() => {
                self.record_on_context()
            }
            _ => Err(Status::NOT_READY),
        }
    }
}

impl Stream for CudaStream {
    fn fence(&self, mode: FenceMode) -> Option<Arc<dyn Fence>> {
        let fence = capture::while_none_begins_or_ends(|capturing| {
            // The program's own call keeps the context alive, and no capture forbids a record.
            if mode == FenceMode::InCall && self.can_be_named() && self.context.is_current() {
                return self.record_on(self.handle, capturing);
            }
            self.context.run(|| self.record(mode, capturing))
        });
        if self.context.has_ended() {
            return Some(Arc::new(Passed));
        }
        fence.ok()
    }

    fn wait_for(&self, fence: &dyn Fence) -> Outcome {
        if !self.can_be_named() {
            return fence.has_passed().then_some(()).ok_or(Status::NOT_READY);
        }
        let driver = self.context.driver;
        capture::while_none_begins_or_ends(|capturing| {
            // SAFETY: the handle can be named, and the fence keeps its event.
            let order = |event| unsafe {
                if capturing != Capturing::No && capture::is_capturing(driver, self.handle) {
                    return Err(Status::NOT_READY);
                }
                driver.cuStreamWaitEvent(self.handle, event, 0)
            };
            fence.with_event(&|event| self.context.run(|| order(event)))
        })
    }

    fn is_default(&self) -> bool {
        self.handle <= PER_THREAD_STREAM
    }

    fn can_be_fenced(&self) -> bool {
        self.can_be_named() && self.handle != LEGACY_STREAM
    }

    fn callers_own(&self) -> Option<Box<dyn Stream>> {
        let context = Arc::clone(&self.context);
        // SAFETY: a per-thread stream lives as long as its thread, which alone names it.
        Some(Box::new(unsafe {
            Self::new(context, PER_THREAD_STREAM, true)
        }))
    }

    fn ordering(&self) -> Ordering {
        self.ordering
    }

    fn context(&self) -> Option<u64> {
        Some(self.context.id())
    }

    fn handle(&self) -> Option<usize> {
        Some(self.handle)
    }

    fn close(&self) {
        self.closed.store(true, Release);
    }
}

/// A number that no other thread ever has. Unlike the standard one it outlasts all destructors.
pub(crate) fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local! {
        static NUMBER: Cell<u64> = const { Cell::new(0) };
    }
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Relaxed));
    }
    NUMBER.get()
}
