//! A test's handle on the simulated driver in its own process.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::time::Duration;
use std::{ptr, slice};

use crate::cuda::{Cuda, Stream};
use crate::files::SONAME;
use crate::loader::{Library, functions};
use crate::protocol::Request;
use crate::{Code, Error, Report, Settings, Violation, libraries};

type Receiver = unsafe extern "C" fn(*mut c_void, *const u8, usize);

functions! {
    struct Controls {
        fn tallow_sim_configure(*const c_char, *const c_char) -> bool;
        fn tallow_sim_control(Request, u64, u64) -> u64;
        fn tallow_sim_kernel(Stream, *const u64, usize, *mut u64) -> Code;
        fn tallow_sim_fail(*const c_char, u64, Code);
        fn tallow_sim_snapshot(Receiver, *mut c_void);
        fn tallow_sim_block_begin(u64, u64);
        fn tallow_sim_block_end(u64);
    }
}

/// Controls and observes the simulated driver. None of its methods counts as a driver call.
///
/// Those that take a card's ordinal panic if there is no such card.
#[derive(Clone, Copy, Debug)]
pub struct Sim {
    controls: &'static Controls,
}

/// A kernel that stays pending, with all work behind it, until this is dropped.
#[derive(Debug)]
#[must_use = "dropping this releases the kernel"]
pub struct Held {
    sim: Sim,
    tick: u64,
}

impl Held {
    /// Lets the kernel finish, as any other work would. Threads that wait for it go on.
    pub fn release(self) {}
}

impl Drop for Held {
    fn drop(&mut self) {
        self.sim.ask(Request::Release, self.tick, 0);
    }
}

impl Sim {
    /// Loads the driver into this process, where a later `dlopen("libcuda.so.1")` finds it.
    ///
    /// # Errors
    /// If the process has loaded a real driver or used a simulated one, or the library cannot be
    /// written or loaded.
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        settings.check().map_err(Error::Settings)?;
        if Library::loaded(SONAME).is_none_or(|library| Self::of(library).is_none()) {
            let own = Library::open(libraries()?.join(SONAME))?;
            if Library::loaded(SONAME) != Some(own) {
                return Err(Error::AlreadyLoaded);
            }
        }
        let sim = Self::attach().ok_or(Error::AlreadyLoaded)?;
        let values = settings.env().into_iter();
        let values = values.map(|(_, value)| CString::new(value.into_vec()));
        let values: Result<Vec<_>, _> = values.collect();
        let values = values.map_err(|error| Error::Settings(error.to_string()))?;
        // SAFETY: both strings end in a zero.
        let is_new =
            unsafe { (sim.controls.tallow_sim_configure)(values[0].as_ptr(), values[1].as_ptr()) };
        is_new.then_some(sim).ok_or(Error::AlreadyLoaded)
    }

    /// The simulated driver, if that is what `libcuda.so.1` means in this process.
    pub fn attach() -> Option<Self> {
        Self::of(Library::open(SONAME).ok()?)
    }

    fn of(library: Library) -> Option<Self> {
        static CONTROLS: OnceLock<Controls> = OnceLock::new();
        // SAFETY: only the simulated driver exports these names.
        let controls = unsafe { Controls::load(|name| library.symbol(name)) }?;
        Some(Self {
            controls: CONTROLS.get_or_init(|| controls),
        })
    }

    /// The driver's own functions, with no hook in the way.
    pub fn cuda(self) -> Cuda {
        Cuda::open().expect("the driver is loaded")
    }

    fn ask(self, request: Request, first: u64, second: u64) -> u64 {
        // SAFETY: it takes only integers.
        unsafe { (self.controls.tallow_sim_control)(request, first, second) }
    }

    fn ask_card(self, request: Request, card: usize, value: u64) -> u64 {
        let answer = self.ask(request, card as u64, value);
        assert_ne!(answer, u64::MAX, "there is no card {card}");
        answer
    }

    /// Queues a kernel that touches the whole block behind each of `pointers`.
    ///
    /// # Errors
    /// As a launch on that stream would.
    pub fn kernel(self, stream: Stream, pointers: &[u64]) -> Result<(), Code> {
        self.launch(stream, pointers, None)
    }

    /// As [`Self::kernel`], but the kernel does not finish until it is released. A thread that
    /// waits for it blocks, and leaves the driver to the others. A captured kernel is not held.
    pub fn hold(self, stream: Stream, pointers: &[u64]) -> Result<Held, Code> {
        let mut tick = 0;
        self.launch(stream, pointers, Some(&mut tick))?;
        Ok(Held { sim: self, tick })
    }

    fn launch(self, stream: Stream, pointers: &[u64], tick: Option<&mut u64>) -> Result<(), Code> {
        let tick = tick.map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: the array has that length, and `tick` is null or writable.
        unsafe {
            (self.controls.tallow_sim_kernel)(stream, pointers.as_ptr(), pointers.len(), tick)
        }
        .result()
    }

    /// Runs all work that is not held, and the callbacks behind it. The program still has to query
    /// or synchronise to know that.
    pub fn finish(self) {
        self.ask(Request::Finish, 0, 0);
    }

    /// Tells the race detector that an allocator is about to hand out a block.
    pub fn block_begin(self, address: u64, bytes: u64) {
        // SAFETY: it takes only integers.
        unsafe { (self.controls.tallow_sim_block_begin)(address, bytes) }
    }

    /// Tells the race detector that a block has been freed.
    pub fn block_end(self, address: u64) {
        // SAFETY: it takes only an integer.
        unsafe { (self.controls.tallow_sim_block_end)(address) }
    }

    /// Fails the `nth` call from now, counted from 1, whichever function it is. It has no effect.
    pub fn fail_nth(self, nth: u64, code: Code) {
        assert!(nth > 0, "calls are counted from 1");
        self.fail(None, nth, code);
    }

    /// Fails the `nth` call from now of the function `name`, in any of its spellings.
    pub fn fail_nth_call(self, name: &str, nth: u64, code: Code) {
        assert!(nth > 0, "calls are counted from 1");
        self.fail(Some(name), nth, code);
    }

    /// Fails every call of the function `name` until [`Self::clear_failures`].
    pub fn fail_every(self, name: &str, code: Code) {
        self.fail(Some(name), 0, code);
    }

    fn fail(self, name: Option<&str>, nth: u64, code: Code) {
        let name = name.map(|name| CString::new(name).expect("a name has no zero"));
        let name = name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        // SAFETY: the name is null or ends in a zero.
        unsafe { (self.controls.tallow_sim_fail)(name, nth, code) }
    }

    /// Cancels the failures that have not happened yet.
    pub fn clear_failures(self) {
        self.ask(Request::ClearFailures, 0, 0);
    }

    /// The number of calls that have been failed on purpose.
    pub fn injected_failures(self) -> u64 {
        self.ask(Request::InjectedFailures, 0, 0)
    }

    /// Lets a kernel fault: all waits end, and all further work gives `CUDA_ERROR_ILLEGAL_ADDRESS`.
    pub fn fault(self) {
        self.ask(Request::Fault, 0, 0);
    }

    /// Makes every call give `CUDA_ERROR_DEINITIALIZED`, as after `main`.
    pub fn shut_down(self) {
        self.ask(Request::ShutDown, 0, 0);
    }

    /// Sets how much of a card other processes hold.
    pub fn set_foreign_bytes(self, card: usize, bytes: u64) {
        self.ask_card(Request::SetForeignBytes, card, bytes);
    }

    /// The memory that this process holds on a card.
    pub fn used_bytes(self, card: usize) -> u64 {
        self.ask_card(Request::UsedBytes, card, 0)
    }

    /// The most memory that this process has held on a card.
    pub fn peak_bytes(self, card: usize) -> u64 {
        self.ask_card(Request::PeakBytes, card, 0)
    }

    /// Restarts every card's peak from what is held now.
    pub fn reset_peaks(self) {
        self.ask(Request::ResetPeaks, 0, 0);
    }

    /// The number of mappings made by `cuMemMap` that still stand.
    pub fn mappings(self) -> u64 {
        self.ask(Request::Mappings, 0, 0)
    }

    /// The number of pages from `cuMemCreate` that still take memory.
    pub fn handles(self) -> u64 {
        self.ask(Request::Handles, 0, 0)
    }

    /// The bytes of addresses that `cuMemAddressReserve` holds.
    pub fn reserved_addresses(self) -> u64 {
        self.ask(Request::ReservedAddresses, 0, 0)
    }

    /// The number of live events.
    pub fn events(self) -> u64 {
        self.ask(Request::Events, 0, 0)
    }

    /// Whether there is memory behind an address.
    pub fn is_mapped(self, address: u64) -> bool {
        self.ask(Request::IsMapped, address, 0) == 1
    }

    /// The number of threads that are waiting for held work inside a driver call.
    pub fn blocked_threads(self) -> u64 {
        self.ask(Request::BlockedThreads, 0, 0)
    }

    /// Whether the host has waited for every `cuLaunchKernel`, or for work ordered behind it.
    pub fn launches_are_over(self) -> bool {
        self.ask(Request::LaunchesAreOver, 0, 0) == 1
    }

    /// How many calls have waited for work, whether or not any was pending.
    pub fn host_waits(self) -> u64 {
        self.ask(Request::HostWaits, 0, 0)
    }

    /// The bytes of all copies from the host to a card that have been queued.
    pub fn bytes_uploaded(self) -> u64 {
        self.ask(Request::BytesUploaded, 0, 0)
    }

    /// What the memory calls so far would cost by published H100 figures, page by page.
    pub fn driver_time(self) -> Duration {
        Duration::from_nanos(self.ask(Request::DriverNanoseconds, 0, 0))
    }

    /// What the driver has seen in this process so far.
    pub fn report(self) -> Report {
        unsafe extern "C" fn receive(report: *mut c_void, text: *const u8, len: usize) {
            // SAFETY: the driver passes back the report below, and text of that length.
            let (report, text) = unsafe { (&mut *report.cast(), slice::from_raw_parts(text, len)) };
            *report = Report::parse(&String::from_utf8_lossy(text));
        }
        let mut report = Report::default();
        // SAFETY: `receive` is called before this returns, and takes a `Report`.
        unsafe { (self.controls.tallow_sim_snapshot)(receive, (&raw mut report).cast()) };
        report
    }

    /// See [`Report::calls_of`].
    pub fn calls(self, name: &str) -> u64 {
        self.report().calls_of(name)
    }

    /// The calls of all functions together.
    pub fn total_calls(self) -> u64 {
        self.report().calls.values().sum()
    }

    /// See [`Report::memory_calls`].
    pub fn memory_calls(self) -> u64 {
        self.report().memory_calls()
    }

    /// The violations so far.
    pub fn violations(self) -> Vec<Violation> {
        self.report().violations
    }

    /// Withdraws and returns the violations so far, for a test that expects them.
    pub fn take_violations(self) -> Vec<Violation> {
        let violations = self.violations();
        self.ask(Request::ClearViolations, 0, 0);
        violations
    }
}
