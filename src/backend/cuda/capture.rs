//! Keeps tallow's own calls from spoiling a graph capture.
//!
//! Most calls are harmless once the thread's capture mode is relaxed. Some are never: recording on
//! a capturing stream, and any use of the legacy stream or the whole context. Those are made only
//! under a lock that a capture needs to begin or end.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{
    CUstreamCaptureMode, CUstreamCaptureStatus, CUuserObject_flags, CUuserObjectRetain_flags,
};

use super::driver::undo;
use super::{Driver, output};
use crate::backend::{Fence, Outcome, Status};
use crate::sync::{Rank, RwLock};

const NOT_CAPTURING: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
/// How long the driver is given to run a destructor on its own thread.
const DESTRUCTOR_DELAY: Duration = Duration::from_millis(100);

/// How many captures are known to be under way.
static CAPTURES: RwLock<usize> = RwLock::new(Rank::CaptureCount, 0);
static EXPECTS_UNSEEN: AtomicBool = AtomicBool::new(false);
/// How many graphs have a fence that has not passed.
static FENCED_GRAPHS: AtomicUsize = AtomicUsize::new(0);

/// Whether any stream of the process is capturing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capturing {
    No,
    /// None is known to be, but captures can begin out of sight.
    Perhaps,
    Yes,
}

/// From now on, captures may begin and end without a call of [`change`].
pub(crate) fn expect_unseen() {
    EXPECTS_UNSEEN.store(true, Ordering::Release);
}

/// Runs `call`, which begins or ends captures and updates their number.
pub(crate) fn change<T>(call: impl FnOnce(&mut usize) -> T) -> T {
    call(&mut CAPTURES.write())
}

pub(crate) fn while_none_begins_or_ends<T>(calls: impl FnOnce(Capturing) -> T) -> T {
    let captures = CAPTURES.read();
    calls(match *captures {
        0 if EXPECTS_UNSEEN.load(Ordering::Acquire) => Capturing::Perhaps,
        0 => Capturing::No,
        _ => Capturing::Yes,
    })
}

/// Whether a graph lives that tallow has met, and whose capture may so go on out of sight.
pub(super) fn is_any_graph_known() -> bool {
    FENCED_GRAPHS.load(Ordering::Acquire) > 0
}

pub(crate) fn state() -> Capturing {
    while_none_begins_or_ends(|capturing| capturing)
}

pub(crate) fn may_be_under_way() -> bool {
    state() != Capturing::No
}

/// In doubt, yes. The legacy stream counts as capturing whenever it must not be used.
///
/// # Safety
///
/// `stream` must be valid.
#[inline]
pub(crate) unsafe fn is_capturing(driver: &Driver, stream: usize) -> bool {
    // SAFETY: the caller vouches for the stream.
    output(|out| unsafe { driver.cuStreamIsCapturing(stream, out) }) != Ok(NOT_CAPTURING)
}

/// Lets this thread make any call beside a capture, until dropped.
pub(crate) struct Relaxed {
    driver: &'static Driver,
    earlier_mode: u32,
}

impl Relaxed {
    pub(crate) fn new(driver: &'static Driver) -> Outcome<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the call swaps `mode` with the thread's.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&raw mut mode) }?;
        Ok(Self {
            driver,
            earlier_mode: mode,
        })
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        undo(|| {
            let mut mode = self.earlier_mode;
            // SAFETY: the call swaps `mode` with the thread's.
            unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&raw mut mode) }
        });
    }
}

/// A capture that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capture {
    /// Never repeats.
    pub(crate) id: u64,
    /// Zero once the capture has been spoilt.
    graph: usize,
}

impl Capture {
    /// The capture that `stream` takes part in.
    ///
    /// # Safety
    ///
    /// `stream` must be valid.
    pub(crate) unsafe fn of(driver: &Driver, stream: usize) -> Outcome<Option<Self>> {
        let (mut id, mut graph) = (0, 0);
        let unwanted = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and the last two outputs are optional.
        let status = output(|out| unsafe {
            driver.cuStreamGetCaptureInfo_v2(
                stream,
                out,
                &raw mut id,
                &raw mut graph,
                unwanted,
                unwanted,
            )
        })?;
        Ok((status != NOT_CAPTURING).then_some(Self { id, graph }))
    }

    /// A fence that passes when the graph, its copies and their launches are all gone.
    ///
    /// # Safety
    ///
    /// The capture must not have ended.
    pub(crate) unsafe fn fence(self, driver: &Driver) -> Arc<dyn Fence> {
        // A spoilt capture yields no graph.
        let end = Arc::new(GraphEnd(AtomicBool::new(self.graph == 0)));
        if self.graph != 0 {
            // SAFETY: the graph lives as long as the capture.
            let attach = || unsafe { end.attach(driver, self.graph) };
            if let Err(status) = attach().or_else(|_| attach()) {
                log::warn!("memory freed during a graph capture stays out of use: {status}");
            }
        }
        end
    }
}

/// Set by the destructor of a user object that the graph owns.
struct GraphEnd(AtomicBool);

impl GraphEnd {
    /// # Safety
    ///
    /// `graph` must be valid.
    unsafe fn attach(self: &Arc<Self>, driver: &Driver, graph: usize) -> Outcome {
        /// Runs on a thread of the driver, where no CUDA call is allowed.
        unsafe extern "C" fn destroy(data: *mut c_void) {
            // SAFETY: `data` is the box made below, and the driver calls this once.
            if let Some(end) = *unsafe { Box::from_raw(data.cast::<Option<Arc<GraphEnd>>>()) } {
                FENCED_GRAPHS.fetch_sub(1, Ordering::Release);
                end.0.store(true, Ordering::Release);
            }
        }

        let data = Box::into_raw(Box::new(Some(Arc::clone(self))));
        let no_sync = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let give_away = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: `data` belongs to the object once there is one, and `destroy` cannot run while
        // we hold the object's only reference.
        unsafe {
            let object =
                output(|out| driver.cuUserObjectCreate(out, data.cast(), destroy, 1, no_sync))
                    .inspect_err(|_| drop(Box::from_raw(data)))?;
            driver
                .cuGraphRetainUserObject(graph, object, 1, give_away)
                .map(|()| _ = FENCED_GRAPHS.fetch_add(1, Ordering::Release))
                .inspect_err(|_| {
                    // The object's end no longer means the graph's.
                    *data = None;
                    let _ = driver.cuUserObjectRelease(object, 1);
                })
        }
    }
}

impl Fence for GraphEnd {
    fn has_passed(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Only the program can end a graph, so waiting could last for ever.
    fn wait(&self) -> Outcome {
        self.has_passed().then_some(()).ok_or(Status::NOT_READY)
    }

    /// The program may have ended it already, while the driver has yet to run the destructor.
    fn wait_within(self: Arc<Self>, limit: Duration) -> Outcome {
        let deadline = Instant::now() + limit.min(DESTRUCTOR_DELAY);
        while !self.has_passed() && Instant::now() < deadline {
            std::thread::sleep(DESTRUCTOR_DELAY / 100);
        }
        self.wait()
    }
}
