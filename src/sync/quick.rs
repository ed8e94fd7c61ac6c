//! The lock of a hit and a free.
//!
//! An ordinary mutex must find out whether to wake anybody when it is released, which takes a second
//! atomic exchange: an eighth of a hit. This one is released by a plain store, and waiters poll.

use std::ops::{Deref, DerefMut};
use std::thread;
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::{Guard, POISONED, Rank};

/// Enough for another core to finish a hit.
const SPINS: u32 = 64;
/// Enough for a miss to make its plan. After that, the holder is probably not running.
const YIELDS: u32 = 64;
/// Sleeping lets even a holder of lower priority run.
const NAP: Duration = Duration::from_micros(50);

pub(crate) struct QuickMutex<T>(Rank, SpinMutex<Guarded<T>>);

struct Guarded<T> {
    is_poisoned: bool,
    value: T,
}

pub(crate) type QuickGuard<'a, T> = Guard<Locked<'a, T>>;

pub(crate) struct Locked<'a, T> {
    guarded: SpinMutexGuard<'a, Guarded<T>>,
    /// A destructor may take the lock during a panic that began elsewhere.
    was_panicking: bool,
}

impl<T> QuickMutex<T> {
    pub(crate) fn new(rank: Rank, value: T) -> Self {
        let is_poisoned = false;
        Self(rank, SpinMutex::new(Guarded { is_poisoned, value }))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> QuickGuard<'_, T> {
        Guard::new(self.0, || {
            let guarded = self.1.try_lock().unwrap_or_else(|| self.wait());
            assert!(!guarded.is_poisoned, "{POISONED}");
            let was_panicking = thread::panicking();
            Locked {
                guarded,
                was_panicking,
            }
        })
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, Guarded<T>> {
        loop {
            for attempt in 0..SPINS + YIELDS {
                // Reading first leaves the cache line with the holder.
                if let Some(guarded) = (!self.1.is_locked()).then(|| self.1.try_lock()).flatten() {
                    return guarded;
                } else if attempt < SPINS {
                    std::hint::spin_loop();
                } else {
                    thread::yield_now();
                }
            }
            thread::sleep(NAP);
        }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guarded.value
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guarded.value
    }
}

impl<T> Drop for Locked<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if thread::panicking() && !self.was_panicking {
            self.guarded.is_poisoned = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn threads_take_turns_even_if_the_holder_sleeps() {
        let count = QuickMutex::new(Rank::Lane, 0);
        let add = |step| {
            let mut count = count.lock();
            let before = *count;
            if step % 1000 == 0 {
                thread::sleep(4 * NAP);
            }
            *count = before + 1;
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..10_000).for_each(add))));
        assert_eq!(*count.lock(), 80_000);
    }

    #[test]
    fn a_panic_under_the_lock_makes_every_later_use_panic() {
        let lock = QuickMutex::new(Rank::Lane, ());
        let panics = |call: &dyn Fn()| catch_unwind(AssertUnwindSafe(call)).is_err();
        assert!(!panics(&|| drop(lock.lock())));
        assert!(panics(&|| {
            let _guard = lock.lock();
            panic!("halfway");
        }));
        assert!(panics(&|| drop(lock.lock())));
    }
}
