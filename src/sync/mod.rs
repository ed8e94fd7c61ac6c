//! tallow's locks, in one place so that their order is checked and a model checker can stand in.
//!
//! A panic under one of them may have left the books half changed. Every later use panics too,
//! which the hook turns into an error: no memory is better than the wrong memory.
//!
//! Code under these locks may use `Vec` and `Box` freely, although the global allocator may be
//! tallow's own: each guard marks its thread as [`Inside`], which that allocator respects.

#[cfg(not(all(test, shuttle)))]
mod quick;
mod rank;

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
#[cfg(not(all(test, shuttle)))]
use std::sync as locks;

pub(crate) use locks::atomic;
#[cfg(not(all(test, shuttle)))]
pub(crate) use quick::{QuickGuard, QuickMutex};
use rank::Held;
pub(crate) use rank::{Rank, assert_no_lock_is_held};
#[cfg(all(test, shuttle))]
use shuttle::sync as locks;
#[cfg(all(test, shuttle))]
pub(crate) use {Mutex as QuickMutex, MutexGuard as QuickGuard};

const POISONED: &str = "an earlier panic left the allocator unusable";

pub(crate) type MutexGuard<'a, T> = Guard<locks::MutexGuard<'a, T>>;
pub(crate) type RwLockReadGuard<'a, T> = Guard<locks::RwLockReadGuard<'a, T>>;
pub(crate) type RwLockWriteGuard<'a, T> = Guard<locks::RwLockWriteGuard<'a, T>>;

pub(crate) struct Mutex<T>(Rank, locks::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(rank: Rank, value: T) -> Self {
        Self(rank, locks::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        Guard::new(self.0, || self.1.lock().expect(POISONED))
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let _inside = Inside::enter();
        Some(Guard {
            guard: self.1.try_lock().ok()?,
            _held: Held::in_any_order(self.0),
            _inside,
        })
    }
}

pub(crate) struct RwLock<T>(Rank, locks::RwLock<T>);

impl<T> RwLock<T> {
    pub(crate) const fn new(rank: Rank, value: T) -> Self {
        Self(rank, locks::RwLock::new(value))
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        Guard::new(self.0, || self.1.read().expect(POISONED))
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        Guard::new(self.0, || self.1.write().expect(POISONED))
    }
}

pub(crate) struct Guard<G> {
    guard: G,
    _held: Held,
    _inside: Inside,
}

impl<G> Guard<G> {
    #[inline(always)]
    fn new(rank: Rank, lock: impl FnOnce() -> G) -> Self {
        // First, so that a signal handler never finds the lock held and the thread outside.
        let _inside = Inside::enter();
        let _held = Held::in_order(rank);
        Self {
            guard: lock(),
            _held,
            _inside,
        }
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    #[inline]
    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    #[inline]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}

thread_local! {
    // It has no destructor, so it serves before `main` and while its thread exits.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// While a thread has one of these, its own allocations and frees keep out of the host's pool.
pub(crate) struct Inside(PhantomData<*const ()>);

impl Inside {
    #[inline]
    pub(crate) fn enter() -> Self {
        DEPTH.with(|depth| depth.update(|depth| depth + 1));
        Self(PhantomData)
    }

    /// `None` if the thread is inside already.
    #[inline]
    pub(crate) fn enter_first() -> Option<Self> {
        (DEPTH.get() == 0).then(Self::enter)
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        DEPTH.with(|depth| depth.update(|depth| depth - 1));
    }
}
