//! The locks of the pool, in one place so that a model checker can stand in for them.
//!
//! A panic under one of them may have left the books half changed. Every later use panics too,
//! which the hook turns into an error: no memory is better than the wrong memory.
//!
//! Code under these locks may use `Vec` and `Box` freely, although the global allocator may be
//! tallow's own: each guard marks its thread as [`Inside`], which that allocator respects.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
#[cfg(not(all(test, shuttle)))]
use std::sync as locks;

pub(crate) use locks::atomic;
#[cfg(all(test, shuttle))]
use shuttle::sync as locks;

const POISONED: &str = "an earlier panic left the allocator unusable";

pub(crate) type MutexGuard<'a, T> = Guard<locks::MutexGuard<'a, T>>;
pub(crate) type RwLockReadGuard<'a, T> = Guard<locks::RwLockReadGuard<'a, T>>;
pub(crate) type RwLockWriteGuard<'a, T> = Guard<locks::RwLockWriteGuard<'a, T>>;

#[derive(Default)]
pub(crate) struct Mutex<T>(locks::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(locks::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        Guard::new(|| self.0.lock().expect(POISONED))
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let _inside = Inside::enter();
        let guard = self.0.try_lock().ok()?;
        Some(Guard { guard, _inside })
    }
}

#[derive(Default)]
pub(crate) struct RwLock<T>(locks::RwLock<T>);

impl<T> RwLock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(locks::RwLock::new(value))
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        Guard::new(|| self.0.read().expect(POISONED))
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        Guard::new(|| self.0.write().expect(POISONED))
    }
}

pub(crate) struct Guard<G> {
    guard: G,
    _inside: Inside,
}

impl<G> Guard<G> {
    #[inline]
    fn new(lock: impl FnOnce() -> G) -> Self {
        // First, so that a signal handler never finds the lock held and the thread outside.
        let _inside = Inside::enter();
        let guard = lock();
        Self { guard, _inside }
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
