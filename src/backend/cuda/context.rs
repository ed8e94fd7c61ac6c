//! One life of a CUDA context, and the events that tallow has made in it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::CUevent_flags;

use super::capture::{self, Capturing, Relaxed};
use super::memory::Primary;
use super::{Driver, output, reprieve};
use crate::backend::{Fence, Outcome, Status};
use crate::safeguard::Safeguard;
use crate::sync::{Mutex, RwLock};

/// After a reset the driver reuses the handle; that is another `Context`.
pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    handle: usize,
    /// Never repeats.
    id: u64,
    device: i32,
    is_primary: bool,
    /// Read-locked around each use of the handle or an event, so that none outlasts a reset.
    alive: RwLock<bool>,
    /// Like `alive`, for those who cannot wait for the lock.
    ended: AtomicBool,
    spare_events: Mutex<Vec<usize>>,
}

impl Context {
    /// # Safety
    ///
    /// `handle` must come from the driver.
    pub(crate) unsafe fn new(driver: &'static Driver, handle: usize) -> Outcome<Self> {
        // SAFETY: the caller vouches for the handle.
        let _current = unsafe { Current::new(driver, handle) }?;
        let device = driver.current_device()?;
        let primary = Primary::if_active(driver, device)?;
        Ok(Self {
            driver,
            handle,
            // SAFETY: the call writes only to its output.
            id: output(|out| unsafe { driver.cuCtxGetId(handle, out) })?,
            device,
            is_primary: primary.is_some_and(|primary| primary.context == handle),
            alive: RwLock::new(true),
            ended: AtomicBool::new(false),
            spare_events: Mutex::default(),
        })
    }

    pub(crate) fn handle(&self) -> usize {
        self.handle
    }

    pub(crate) fn device(&self) -> i32 {
        self.device
    }

    pub(crate) fn is_primary(&self) -> bool {
        self.is_primary
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    /// Runs `calls` with this context current and the thread's capture mode relaxed.
    pub(crate) fn run<T>(&self, calls: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let alive = self.alive.read();
        if !*alive {
            return Err(Status::CONTEXT_IS_DESTROYED);
        }
        // SAFETY: the context is alive, and stays so while the lock is held.
        let _current = unsafe { Current::new(self.driver, self.handle) }?;
        let _relaxed = Relaxed::new(self.driver)?;
        calls()
    }

    /// Whether its handle has passed to another context, after an end that was not seen.
    pub(crate) fn has_been_replaced(&self) -> bool {
        // SAFETY: the handle came from the driver, and the call writes only to its output.
        let id = || output(|out| unsafe { self.driver.cuCtxGetId(self.handle, out) });
        id().or_else(|_| id()).is_ok_and(|id| id != self.id)
    }

    /// Blocks until all of its work has ended, unless a capture is known to be under way.
    pub(crate) fn synchronize(&self) -> Outcome {
        capture::while_none_begins_or_ends(|capturing| match capturing {
            Capturing::Yes => Err(Status::NOT_READY),
            // SAFETY: the call has no arguments.
            _ => self.run(|| unsafe { self.driver.cuCtxSynchronize() }),
        })
    }

    /// Blocks until the work on `stream` has ended, unless that would spoil a capture.
    ///
    /// # Safety
    ///
    /// `stream` must be a valid stream of this context.
    pub(crate) unsafe fn synchronize_stream(&self, stream: usize) -> Outcome {
        // SAFETY: the caller vouches for the stream.
        self.run(|| unsafe {
            match capture::is_capturing(self.driver, stream) {
                true => Err(Status::NOT_READY),
                false => self.driver.cuStreamSynchronize(stream),
            }
        })
    }

    /// Runs `call`, which may destroy the context and says whether it did.
    pub(crate) fn end_by(&self, call: impl FnOnce() -> bool) {
        let spare = std::mem::take(&mut *self.spare_events.lock());
        // SAFETY: the events are ours and unused.
        unsafe { self.destroy_events(spare) };
        self.end_if(call);
    }

    /// Like [`Self::end_by`], for a context whose events may have gone already.
    pub(crate) fn end_if(&self, has_ended: impl FnOnce() -> bool) {
        reprieve::without_any(|| {
            let mut alive = self.alive.write();
            if has_ended() {
                *alive = false;
                self.ended.store(true, Ordering::Release);
            }
        });
    }

    /// Those that cannot be destroyed go with the context.
    ///
    /// # Safety
    ///
    /// `events` must be of this context, and nobody may use them again.
    pub(crate) unsafe fn destroy_events(&self, events: Vec<usize>) {
        // SAFETY: the caller vouches for the events.
        let destroy = |event| unsafe { self.driver.cuEventDestroy_v2(event) };
        let _ = self.run(|| events.into_iter().try_for_each(destroy));
    }

    /// A fence made by `record`, which is given an event. Only for use inside [`Self::run`].
    pub(super) fn fence(
        self: &Arc<Self>,
        record: impl FnOnce(usize) -> Outcome,
    ) -> Outcome<Arc<dyn Fence>> {
        let spare = self.spare_events.lock().pop();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let handle = match spare {
            Some(handle) => handle,
            // SAFETY: the call writes only to its output.
            None => output(|out| unsafe { self.driver.cuEventCreate(out, flags) })?,
        };
        let event = Event {
            context: Arc::clone(self),
            handle,
        };
        // An event that was never recorded reads as passed, so it must not become a fence.
        if let Err(status) = record(handle)
            && Safeguard::UnrecordedEvent.is_on()
        {
            return Err(status);
        }
        Ok(Arc::new(event))
    }
}

/// Keeps a context current, and then puts back the one before it, or none.
pub(super) struct Current(Option<&'static Driver>);

impl Current {
    /// # Safety
    ///
    /// `context` must stay alive as long as the result.
    pub(super) unsafe fn new(driver: &'static Driver, context: usize) -> Outcome<Self> {
        if driver.current_context()? == context {
            return Ok(Self(None));
        }
        // SAFETY: the caller vouches for the context.
        unsafe { driver.cuCtxPushCurrent_v2(context) }?;
        Ok(Self(Some(driver)))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(driver) = self.0 {
            // SAFETY: this undoes our own push.
            undo(|| output(|out| unsafe { driver.cuCtxPopCurrent_v2(out) }).map(drop));
        }
    }
}

/// Restores something that belongs to the program. Nobody can be told of a failure, so it is
/// worth a second try.
pub(super) fn undo(call: impl Fn() -> Outcome) {
    if let Err(status) = call().or_else(|_| call()) {
        log::debug!("could not restore the thread's CUDA state: {status}");
    }
}

/// A recorded event.
struct Event {
    context: Arc<Context>,
    handle: usize,
}

impl Event {
    fn ask(&self, call: unsafe fn(&Driver, usize) -> Outcome) -> Outcome {
        // SAFETY: the event lives as long as its context, which `run` keeps alive.
        let answer = self
            .context
            .run(|| unsafe { call(self.context.driver, self.handle) });
        // No work outlives its context.
        if self.context.has_ended() {
            Ok(())
        } else {
            answer
        }
    }
}

impl Fence for Event {
    fn has_passed(&self) -> bool {
        self.ask(Driver::cuEventQuery).is_ok()
    }

    fn wait(&self) -> Outcome {
        self.ask(Driver::cuEventSynchronize)
    }

    fn event(&self) -> Option<usize> {
        (!self.context.has_ended()).then_some(self.handle)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // A wait binds to the record in force when it was made, so a pending event can be reused.
        self.context.spare_events.lock().push(self.handle);
    }
}
