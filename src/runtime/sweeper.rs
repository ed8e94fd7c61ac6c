//! The thread that releases idle memory, if the settings ask for one.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::is_forked;
use crate::shim;
use crate::sync::Inside;

/// How long the exit waits for a sweep. It may be stuck behind the exiting thread, if a signal has
/// interrupted that in the driver.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

// No sweep may be under way while the driver shuts down. Each side sets its own flag before it
// reads the other's, so at least one of them sees both.
static IS_SWEEPING: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// To be called once the driver has started: exit handlers run in the reverse order of their
/// registration, and ours must come before the driver's. Starting a thread takes the loader's
/// lock, so the caller must hold none.
pub(super) fn start(period: Duration, sweep: impl Fn() + Send + 'static) {
    static IS_STARTED: AtomicBool = AtomicBool::new(false);
    if IS_STARTED.swap(true, SeqCst) {
        return;
    }
    shim::on_exit(stop);
    let sweeper = thread::Builder::new().name("tallow-sweeper".to_owned());
    // The program's signals are for its own threads.
    if let Err(error) = shim::without_signals(|| sweeper.spawn(move || run(period, sweep))) {
        log::warn!("idle memory will not be released, for want of a thread: {error}");
    }
}

fn run(period: Duration, sweep: impl Fn()) {
    while !IS_EXITING.load(SeqCst) {
        thread::sleep(period);
        IS_SWEEPING.store(true, SeqCst);
        if !IS_EXITING.load(SeqCst) {
            sweep();
        }
        IS_SWEEPING.store(false, SeqCst);
    }
}

extern "C" fn stop() {
    IS_EXITING.store(true, SeqCst);
    // In a forked child the sweeper is gone. And it may need a lock that this thread holds.
    if is_forked() || Inside::enter_first().is_none() {
        return;
    }
    let start = Instant::now();
    while IS_SWEEPING.load(SeqCst) && start.elapsed() < LONGEST_WAIT {
        thread::sleep(Duration::from_millis(1));
    }
}
