//! Keeps contexts from ending in the middle of tallow's own use of them.
//!
//! This is no `RwLock`, where a waiting writer holds up new readers: a thread takes a reprieve
//! inside another, and under locks that the holder of one may be waiting for.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

static REPRIEVES: Mutex<usize> = Mutex::new(0);
static NONE_LEFT: Condvar = Condvar::new();

/// No context ends through the hook while one of these exists.
pub(super) struct Reprieve(());

impl Reprieve {
    pub(super) fn new() -> Self {
        *count() += 1;
        Self(())
    }
}

impl Drop for Reprieve {
    fn drop(&mut self) {
        let mut count = count();
        *count -= 1;
        if *count == 0 {
            NONE_LEFT.notify_all();
        }
    }
}

/// Runs `end` once there is no reprieve, and grants none meanwhile.
pub(super) fn without_any(end: impl FnOnce()) {
    let _none = NONE_LEFT.wait_while(count(), |count| *count > 0);
    end();
}

fn count() -> MutexGuard<'static, usize> {
    REPRIEVES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_end_waits_for_reprieves_without_holding_up_new_ones() {
        let outer = Reprieve::new();
        let end = thread::spawn(|| without_any(|| ()));
        thread::sleep(Duration::from_millis(50));
        let inner = Reprieve::new();
        drop(outer);
        assert!(!end.is_finished());
        drop(inner);
        end.join().unwrap();
    }
}
