//! What the driver keeps for each thread.

use std::cell::Cell;

use super::calls::QUICK;
use super::capture::Mode;
use super::memo::Memo;
use crate::support::table::Handle;

/// It has no destructor, so it stays usable while a thread's other locals are dropped.
pub struct Thread {
    /// Zero until the thread's first call that takes the lock.
    pub id: Cell<u64>,
    pub context: Cell<Handle>,
    pub capture_mode: Cell<Mode>,
    pub in_callback: Cell<bool>,
    /// Calls of each of [`QUICK`] that took no lock and have not been counted yet.
    pub uncounted: [Cell<u64>; QUICK.len()],
    pub memo: Memo,
}

thread_local! {
    pub static THREAD: Thread = const {
        Thread {
            id: Cell::new(0),
            context: Cell::new(0),
            capture_mode: Cell::new(Mode::Global),
            in_callback: Cell::new(false),
            uncounted: [const { Cell::new(0) }; QUICK.len()],
            memo: Memo::new(),
        }
    };
}

pub fn id() -> u64 {
    THREAD.with(|thread| thread.id.get())
}

/// The current context, or zero.
pub fn context() -> Handle {
    THREAD.with(|thread| thread.context.get())
}

pub fn set_context(context: Handle) {
    THREAD.with(|thread| {
        if thread.context.replace(context) != context {
            thread.memo.leave_context();
        }
    });
}
