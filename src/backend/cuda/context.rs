//! One life of a CUDA context, and the events that tallow has made in it.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUevent_flags;

use super::capture::{self, Capturing, Relaxed};
use super::driver::undo;
use super::gate::{Gate, Purpose};
use super::primary::Primary;
use super::{Driver, output};
use crate::backend::{Fence, Outcome, Status};
use crate::safeguard::Safeguard;
use crate::shim;
use crate::sync::{Mutex, Rank, assert_no_lock_is_held};

/// How often a wait with a limit looks for itself, in case its thread could not start.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// After a reset the driver reuses the handle; that is another `Context`.
pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    handle: usize,
    /// Never repeats.
    id: u64,
    device: i32,
    /// `None` unless it is the primary context.
    gate_of_primary: Option<&'static Gate>,
    own_gate: Gate,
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
        let is_primary = (primary.as_ref()).is_some_and(|primary| primary.context == handle);
        Ok(Self {
            driver,
            handle,
            // SAFETY: the call writes only to its output.
            id: output(|out| unsafe { driver.cuCtxGetId(handle, out) })?,
            device,
            gate_of_primary: is_primary.then(|| Gate::of_primary(device)).transpose()?,
            own_gate: Gate::new(),
            ended: AtomicBool::new(false),
            spare_events: Mutex::new(Rank::Leaf, Vec::new()),
        })
    }

    pub(crate) fn handle(&self) -> usize {
        self.handle
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn device(&self) -> i32 {
        self.device
    }

    pub(crate) fn is_primary(&self) -> bool {
        self.gate_of_primary.is_some()
    }

    pub(crate) fn gate(&self) -> &Gate {
        self.gate_of_primary.unwrap_or(&self.own_gate)
    }

    pub(super) fn is_current(&self) -> bool {
        self.driver.current_context_id() == Ok(self.id)
    }

    /// Goes by what is known, without asking the driver.
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    pub(crate) fn note_end(&self) {
        self.ended.store(true, Ordering::Release);
    }

    /// Asks the driver whether it is still alive, since a library can end it out of sight.
    pub(crate) fn check(&self) -> Outcome {
        if !self.has_ended() {
            // SAFETY: the handle came from the driver, and the call writes only to its output.
            let id = || output(|out| unsafe { self.driver.cuCtxGetId(self.handle, out) });
            match id().or_else(|_| id()) {
                Ok(id) if id == self.id => return Ok(()),
                Ok(_) | Err(Status::CONTEXT_IS_DESTROYED | Status::INVALID_CONTEXT) => {
                    self.note_end();
                }
                Err(status) => return Err(status),
            }
        }
        Err(Status::CONTEXT_IS_DESTROYED)
    }

    /// Runs `calls`, which must not wait, with this context current and captures relaxed.
    pub(crate) fn run<T>(&self, calls: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let _pass = self.gate().pass(Purpose::Calls)?;
        self.check()?;
        // SAFETY: the pass keeps the context alive.
        unsafe { self.enter(calls) }
    }

    /// Like [`Self::run`], for a call that waits for the device. It holds up only a last release,
    /// and that not for long.
    fn wait(&self, call: impl FnOnce() -> Outcome) -> Outcome {
        assert_no_lock_is_held();
        let _hold = self.run(|| {
            let retained = (self.is_primary()).then(|| Primary::retain(self.driver, self.device));
            let retained = retained.transpose()?.map(Primary::without_pass);
            Ok((retained, self.gate().pass(Purpose::Wait)?))
        })?;
        // SAFETY: the hold keeps the context alive.
        unsafe { self.enter(call) }
    }

    /// # Safety
    ///
    /// The context must stay alive meanwhile.
    unsafe fn enter<T>(&self, calls: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the caller vouches for the context.
        let _current = unsafe { Current::new(self.driver, self.handle) }?;
        let _relaxed = Relaxed::new(self.driver)?;
        calls()
    }

    /// Blocks until all of its work has ended, unless a capture is known to be under way.
    pub(crate) fn synchronize(&self) -> Outcome {
        match capture::state() {
            Capturing::Yes => Err(Status::NOT_READY),
            // SAFETY: the call has no arguments.
            _ => self.wait(|| unsafe { self.driver.cuCtxSynchronize() }),
        }
    }

    /// Blocks until the work on `stream` has ended, unless that would spoil a capture.
    ///
    /// # Safety
    ///
    /// `stream` must be a valid stream of this context.
    pub(crate) unsafe fn synchronize_stream(&self, stream: usize) -> Outcome {
        // SAFETY: the caller vouches for the stream.
        self.wait(|| unsafe {
            match capture::is_capturing(self.driver, stream) {
                true => Err(Status::NOT_READY),
                false => self.driver.cuStreamSynchronize(stream),
            }
        })
    }

    /// A fence made by `record`, which is given an event. The context must be current.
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

/// A recorded event.
struct Event {
    context: Arc<Context>,
    handle: usize,
}

impl Event {
    /// No work outlives its context.
    fn or_ended(&self, answer: Outcome) -> Outcome {
        answer.or_else(|status| self.context.has_ended().then_some(()).ok_or(status))
    }
}

impl Fence for Event {
    fn has_passed(&self) -> bool {
        // SAFETY: the event lives as long as its context, which `run` keeps alive.
        let query = || unsafe { self.context.driver.cuEventQuery(self.handle) };
        self.or_ended(self.context.run(query)).is_ok()
    }

    fn wait(&self) -> Outcome {
        // SAFETY: the event lives as long as its context, which `wait` keeps alive.
        let wait = || unsafe { self.context.driver.cuEventSynchronize(self.handle) };
        self.or_ended(self.context.wait(wait))
    }

    /// The driver's wait has no limit, so a thread makes it that can be left behind. Polling alone
    /// would not do: a driver may put off submitting work until somebody waits for it.
    fn wait_within(self: Arc<Self>, limit: Duration) -> Outcome {
        if self.has_passed() {
            return Ok(());
        }
        let deadline = Instant::now() + limit;
        let (sender, answer) = mpsc::channel();
        let (event, reply) = (Arc::clone(&self), sender.clone());
        let waiter = thread::Builder::new().name("tallow-wait".to_owned());
        // The program's signals are for its own threads.
        let _ = shim::without_signals(|| waiter.spawn(move || reply.send(Fence::wait(&*event))));
        while Instant::now() < deadline {
            match answer.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => return outcome,
                Err(_) if self.has_passed() => return Ok(()),
                Err(_) => {}
            }
        }
        Err(Status::NOT_READY)
    }

    fn with_event(&self, order: &dyn Fn(usize) -> Outcome) -> Outcome {
        self.or_ended(self.context.run(|| order(self.handle)))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // A wait binds to the record in force when it was made, so a pending event can be reused.
        self.context.spare_events.lock().push(self.handle);
    }
}
