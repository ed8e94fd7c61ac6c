//! Measures that a busy machine disturbs little or not at all.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const STEPS_VARIABLE: &str = "HIT_PATH_STEPS";

pub fn thread_nanoseconds() -> f64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call writes only to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

/// The steps to make, in a process that [`instructions`] has started.
pub fn steps_to_count() -> Option<usize> {
    std::env::var(STEPS_VARIABLE).ok()?.parse().ok()
}

/// For one operation, the workload's own few included: a run of `steps` less a run of none.
pub fn instructions(steps: usize) -> Option<f64> {
    let count = |steps: usize| {
        let output = Command::new("valgrind")
            .args([
                "--tool=cachegrind",
                "--cache-sim=no",
                "--cachegrind-out-file=/dev/null",
            ])
            .arg(std::env::current_exe().ok()?)
            .env(STEPS_VARIABLE, steps.to_string())
            .output()
            .ok()
            .filter(|output| output.status.success())?;
        let report = String::from_utf8(output.stderr).ok()?;
        let total = report.split_once("refs:")?.1.lines().next()?;
        total.trim().replace(',', "").parse::<f64>().ok()
    };
    Some((count(steps)? - count(0)?) / (2 * steps) as f64)
}

/// The system's allocator, with counts of its calls and its live bytes.
pub struct Counting {
    calls: AtomicUsize,
    bytes: AtomicUsize,
}

impl Counting {
    pub const fn new() -> Self {
        Self {
            calls: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
        }
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

// SAFETY: both calls are passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.calls.fetch_add(1, Relaxed);
        self.bytes.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's own call.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's own call.
        unsafe { System.dealloc(pointer, layout) }
    }
}
