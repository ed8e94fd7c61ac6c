//! The one lock around the model, and what ties the driver to threads and to the process.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::{mem, process, ptr};

use crate::model::Driver;
use crate::model::calls::{CONTROL, QUICK, Site};
use crate::model::memo;
use crate::model::thread::THREAD;
use crate::protocol::{Code, Rule, Settings};
use crate::support::clock::Clock;
use crate::support::table::Handle;
use crate::{Result, require};

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
    safe fn pthread_atfork(
        prepare: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
    ) -> i32;
    safe fn pthread_key_create(key: &mut u32, destructor: extern "C" fn(*const c_void)) -> i32;
    fn pthread_setspecific(key: u32, value: *const c_void) -> i32;
}

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();
/// Signalled when held work is released, a callback ends or the card faults.
static PROGRESS: Condvar = Condvar::new();
static FORKED: AtomicBool = AtomicBool::new(false);
static SHUT_DOWN: AtomicBool = AtomicBool::new(false);
/// Threads that wait for held work. The lock guards it.
static BLOCKED: AtomicU64 = AtomicU64::new(0);

/// Sets the driver up without the environment. Fails if it has been used already.
pub fn configure(settings: Settings) -> bool {
    DRIVER.set(Mutex::new(Driver::new(settings))).is_ok()
}

fn lock() -> MutexGuard<'static, Driver> {
    let driver = DRIVER.get_or_init(|| {
        let settings = Settings::from_env().unwrap_or_else(|error| {
            eprintln!("simulated driver: {error}");
            process::exit(2)
        });
        Mutex::new(Driver::new(settings))
    });
    driver.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a function needs before it can run.
#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// An earlier `cuInit`.
    Init,
    /// That, and a driver of at least this version.
    Version(u32),
    /// Nothing, because it calls `cuInit` itself, as the runtime and the libraries do.
    ImplicitInit,
}

/// A call in progress, which holds the driver's lock except while it waits.
pub struct Call(Option<MutexGuard<'static, Driver>>);

impl Call {
    /// Begins a call of an exported function: counts it, and fails it if it must fail.
    pub fn enter(site: &'static Site, needs: Needs) -> Result<Self> {
        // In a child of fork the lock may belong to a thread that is not there.
        require(!FORKED.load(Relaxed), Code::NOT_INITIALIZED)?;
        let mut call = Self::control();
        call.calls.current = site;
        call.calls.count(site, 1);
        require(!SHUT_DOWN.load(Relaxed), Code::DEINITIALIZED)?;
        if THREAD.with(|thread| thread.in_callback.get()) {
            call.violation(
                Rule::CallFromCallback,
                "called from a host function or destructor",
            );
            return Err(Code::NOT_PERMITTED);
        }
        call.calls.inject()?;
        match needs {
            Needs::Nothing => {}
            Needs::ImplicitInit => call.initialise()?,
            Needs::Init => require(call.initialised, Code::NOT_INITIALIZED)?,
            Needs::Version(version) => {
                require(call.version() >= version, Code::NOT_SUPPORTED)?;
                require(call.initialised, Code::NOT_INITIALIZED)?;
            }
        }
        Ok(call)
    }

    /// Takes the lock for something that is not a call of the driver.
    pub fn control() -> Self {
        let mut driver = lock();
        driver.calls.current = &CONTROL;
        THREAD.with(|thread| {
            if thread.id.get() == 0 {
                static THREADS: AtomicU64 = AtomicU64::new(0);
                thread.id.set(THREADS.fetch_add(1, Relaxed) + 1);
                watch_thread(1);
            }
            for (site, calls) in QUICK.iter().zip(&thread.uncounted) {
                if calls.get() > 0 {
                    driver.calls.count(site, calls.take());
                }
            }
        });
        Self(Some(driver))
    }

    /// As [`Self::control`], except in a child of fork.
    pub fn unless_forked() -> Option<Self> {
        (!FORKED.load(Relaxed)).then(Self::control)
    }

    pub fn initialise(&mut self) -> Result {
        if !self.initialised {
            static HANDLERS: Once = Once::new();
            HANDLERS.call_once(|| {
                atexit(at_exit);
                pthread_atfork(None, None, Some(in_forked_child));
            });
            require(!self.cards.is_empty(), Code::NO_DEVICE)?;
            self.initialised = true;
        }
        Ok(())
    }

    pub fn shut_down(&mut self) {
        SHUT_DOWN.store(true, Relaxed);
        memo::void_all();
    }

    pub fn fault(&mut self) {
        self.faulted = true;
        self.timelines.cancel_effects();
        PROGRESS.notify_all();
    }

    pub fn release(&mut self, tick: u64) {
        self.timelines.release(tick);
        PROGRESS.notify_all();
    }

    pub fn blocked_threads(&self) -> u64 {
        BLOCKED.load(Relaxed)
    }

    /// Waits until `work` has finished, which the host then knows.
    pub fn wait(&mut self, work: &Clock) -> Result {
        self.stall(work)?;
        self.timelines.learn(work);
        Ok(())
    }

    /// Waits for `work` and lets the driver's pools release what they may.
    pub fn synchronize(&mut self, work: &Clock) -> Result {
        self.wait(work)?;
        self.release_pools();
        Ok(())
    }

    /// Waits for `work` in a call that does not promise to, so the host learns nothing.
    pub fn stall(&mut self, work: &Clock) -> Result {
        self.calls.host_waits += 1;
        if let Some(time) = self.pace.remaining(work) {
            self.unlocked(|| std::thread::sleep(time));
        }
        loop {
            self.check_fault()?;
            if self.timelines.finish(work) {
                return Ok(());
            }
            BLOCKED.fetch_add(1, Relaxed);
            self.sleep();
            BLOCKED.fetch_sub(1, Relaxed);
        }
    }

    /// Runs all work that is not held, and waits for the callbacks that this lets run.
    pub fn finish(&mut self) {
        loop {
            self.timelines.finish_all();
            let mut callbacks = self.callbacks.iter();
            if !callbacks.any(|(_, callback)| self.timelines.is_finished(&callback.after)) {
                return;
            }
            drop(callbacks);
            self.sleep();
        }
    }

    /// Lets other threads into the driver while `action` runs.
    pub fn unlocked(&mut self, action: impl FnOnce()) {
        self.start_callbacks();
        let site = self.calls.current;
        self.0 = None;
        action();
        self.0 = Some(lock());
        self.calls.current = site;
    }

    /// Lets other threads into the driver until something changes.
    fn sleep(&mut self) {
        self.start_callbacks();
        let site = self.calls.current;
        let guard = self.0.take().expect("a call holds the lock");
        self.0 = Some(PROGRESS.wait(guard).unwrap_or_else(PoisonError::into_inner));
        self.calls.current = site;
    }

    fn start_callbacks(&mut self) {
        for callback in mem::take(&mut self.new_callbacks) {
            std::thread::spawn(move || run_callback(callback));
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.new_callbacks.is_empty() {
            self.start_callbacks();
        }
    }
}

impl Deref for Call {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.0.as_ref().expect("a call holds the lock")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        self.0.as_mut().expect("a call holds the lock")
    }
}

/// The body of a callback's thread.
fn run_callback(handle: Handle) {
    let mut call = Call::control();
    let callback = call.callbacks[handle].clone();
    while !call.faulted && !call.timelines.finish(&callback.after) {
        call.sleep();
    }
    if !call.faulted && !SHUT_DOWN.load(Relaxed) {
        call.timelines.learn(&callback.after);
        THREAD.with(|thread| thread.in_callback.set(true));
        call.unlocked(|| (callback.call.function)(callback.call.data as *mut c_void));
    }
    call.callbacks.remove(handle);
    // No work has tick zero, so that only wakes the waiters.
    call.release(callback.holds.unwrap_or(0));
}

/// Asks for [`at_thread_exit`] to be called with `round`.
fn watch_thread(round: usize) {
    static KEY: OnceLock<u32> = OnceLock::new();
    let key = *KEY.get_or_init(|| {
        let mut key = 0;
        assert_eq!(pthread_key_create(&mut key, at_thread_exit), 0);
        key
    });
    // SAFETY: the key was created above, and the value is never read as a pointer.
    unsafe { pthread_setspecific(key, ptr::without_provenance(round)) };
}

/// Waits for a late round of destructors, so that the program's own can still use their stream.
extern "C" fn at_thread_exit(round: *const c_void) {
    if round.addr() < 3 {
        watch_thread(round.addr() + 1);
    } else if let Some(mut call) = Call::unless_forked() {
        call.end_thread();
    }
}

extern "C" fn at_exit() {
    if let Some(mut call) = Call::unless_forked() {
        call.shut_down();
        call.journal.append(&call.figures());
    }
}

extern "C" fn in_forked_child() {
    FORKED.store(true, Relaxed);
    memo::void_all();
}
