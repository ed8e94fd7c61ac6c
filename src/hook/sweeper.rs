//! The thread that releases idle memory, if the settings ask for one.

use std::sync::Once;
use std::thread;
use std::time::Duration;

use super::runtime;
use crate::shim;
use crate::sync::Mutex;

/// Held during a sweep, so that none is under way while the driver shuts down.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

/// To be called once the driver has started: exit handlers run in the reverse order of their
/// registration, and ours must come before the driver's.
pub(super) fn start(period: Duration) {
    static START: Once = Once::new();
    START.call_once(|| {
        shim::on_exit(stop);
        let sweeper = thread::Builder::new().name("tallow-sweeper".to_owned());
        if let Err(error) = sweeper.spawn(move || sweep(period)) {
            log::warn!("idle memory will not be released, for want of a thread: {error}");
        }
    });
}

fn sweep(period: Duration) {
    loop {
        thread::sleep(period);
        let is_exiting = IS_EXITING.lock();
        let Some(runtime) = runtime::active().filter(|_| !*is_exiting) else {
            return;
        };
        for gpu in runtime.opened_gpus() {
            gpu.card.release_unneeded();
            if let Some(pinned) = gpu.pinned.get() {
                pinned.card.release_unneeded();
            }
        }
    }
}

extern "C" fn stop() {
    // In a forked child the thread is gone, and may have held the lock.
    if runtime::active().is_some() {
        let _ = std::panic::catch_unwind(|| *IS_EXITING.lock() = true);
    }
}
