//! Gives a forked child a pool that no vanished thread has locked or left half changed.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use crate::card::{Card, Frozen};
use crate::lanes::Lane;
use crate::sync::Inside;

/// Gives the host's card and its one lane, once they exist.
type Find = fn() -> Option<(&'static Card, &'static Lane)>;

static FIND: OnceLock<Find> = OnceLock::new();

thread_local! {
    /// The card's locks, while this thread forks. It needs no destructor, being empty otherwise.
    static FROZEN: Cell<Option<ManuallyDrop<Frozen<'static>>>> = const { Cell::new(None) };
}

/// Says whether the handlers could be registered.
///
/// Later handlers run earlier before a fork. So these must come after the inner allocator's, which
/// would otherwise keep its locks from a thread that needs them to leave the pool.
pub(super) fn guard(find: Find) -> bool {
    FIND.get_or_init(|| find);
    // SAFETY: the handlers may run at any fork, and the C library drops them if we are unloaded.
    unsafe { libc::pthread_atfork(Some(freeze), Some(thaw), Some(thaw_in_child)) == 0 }
}

fn host() -> Option<(&'static Card, &'static Lane)> {
    FIND.get()?()
}

extern "C" fn freeze() {
    // A thread that is inside, as in a signal handler, would wait for itself.
    if let (Some((card, lane)), Some(_inside)) = (host(), Inside::enter_first()) {
        FROZEN.set(Some(ManuallyDrop::new(card.freeze(lane))));
    }
}

extern "C" fn thaw() {
    drop(FROZEN.take().map(ManuallyDrop::into_inner));
}

extern "C" fn thaw_in_child() {
    thaw();
    if let (Some((card, _)), Some(_inside)) = (host(), Inside::enter_first()) {
        card.lanes().observers().forget_all();
    }
}
