//! Gives a forked child a pool that no vanished thread has locked or left half changed.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;

use super::large::host;
use crate::pool::Frozen;
use crate::sync::Inside;

thread_local! {
    /// The card's locks, while this thread forks. It needs no destructor, being empty otherwise.
    static FROZEN: Cell<Option<ManuallyDrop<Frozen<'static>>>> = const { Cell::new(None) };
}

/// Says whether the handlers could be registered.
///
/// Later handlers run earlier before a fork. So these must come after the inner allocator's, which
/// would otherwise keep its locks from a thread that needs them to leave the pool.
pub(super) fn guard() -> bool {
    // SAFETY: the handlers may run at any fork, and the C library drops them if we are unloaded.
    unsafe { libc::pthread_atfork(Some(freeze), Some(thaw), Some(thaw_in_child)) == 0 }
}

extern "C" fn freeze() {
    // A thread that is inside, as in a signal handler, would wait for itself.
    if let (Some(host), Some(_inside)) = (host(), Inside::enter_first()) {
        FROZEN.set(Some(ManuallyDrop::new(host.card.freeze(&host.lane))));
    }
}

extern "C" fn thaw() {
    drop(FROZEN.take().map(ManuallyDrop::into_inner));
}

extern "C" fn thaw_in_child() {
    thaw();
    if let (Some(host), Some(_inside)) = (host(), Inside::enter_first()) {
        host.card.forget_observers();
    }
}
