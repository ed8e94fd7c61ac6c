//! Which pool and label a device's new blocks get, where the allocating thread has chosen none.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::{route, runtime};
use crate::pool::{Account, Card};
use crate::sync::Mutex;

/// Keeps a pool open for allocation. Without one it lives on only for its blocks.
///
/// Dropping it can release pages, so that must happen under no lock.
pub(crate) struct Lease {
    pub(crate) card: &'static Card,
    pub(crate) account: Arc<Account>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !Arc::ptr_eq(&self.account, self.card.default_pool()) && !runtime::is_forked() {
            route::invalidate();
            self.card.retire(&self.account);
        }
    }
}

/// What a scope sets for the blocks that are allocated inside it.
pub(crate) enum Choice {
    Pool(Option<Arc<Lease>>),
    /// 0 for none.
    Label(u32),
}

/// The choices that hold for every thread of one device.
#[derive(Default)]
pub(crate) struct Choices(Mutex<State>);

#[derive(Default)]
struct State {
    current_pool: Option<Arc<Lease>>,
    /// The thread that is in device-wide scopes, and in how many.
    holder: Option<(ThreadId, usize)>,
    scope_pool: Option<Arc<Lease>>,
    scope_label: u32,
}

/// A thread's right to make device-wide choices.
pub(crate) struct Turn<'a>(&'a Choices);

/// The label of what this thread allocates on `card`: its own, else the device's.
pub(crate) fn label_on(card: &Card) -> u32 {
    let of_device = || runtime::watching()?.opened_gpu(card.ordinal() as i32);
    match route::label() {
        0 => of_device().map_or(0, |gpu| gpu.choices.0.lock().scope_label),
        own => own,
    }
}

impl Choices {
    /// The pool, unless it is the default, and the label.
    pub(super) fn in_force(&self) -> (Option<Arc<Lease>>, u32) {
        let state = self.0.lock();
        let pool = state.scope_pool.as_ref().or(state.current_pool.as_ref());
        (pool.cloned(), state.scope_label)
    }

    /// The pool in force, leaving out the scopes of other threads.
    pub(crate) fn pool_of_this_thread(&self) -> Option<Arc<Lease>> {
        let this = thread::current().id();
        let state = self.0.lock();
        let is_holder = state.holder.is_some_and(|(holder, _)| holder == this);
        let scoped = state.scope_pool.as_ref().filter(|_| is_holder);
        scoped.or(state.current_pool.as_ref()).cloned()
    }

    pub(crate) fn set_current_pool(&self, pool: Option<Arc<Lease>>) {
        let _earlier = std::mem::replace(&mut self.0.lock().current_pool, pool);
        route::invalidate();
    }

    /// `None` while it is another thread's turn. One thread's turns may nest.
    pub(crate) fn take_turn(&self) -> Option<Turn<'_>> {
        let this = thread::current().id();
        let mut state = self.0.lock();
        let (holder, depth) = state.holder.get_or_insert((this, 0));
        (*holder == this).then(|| {
            *depth += 1;
            Turn(self)
        })
    }
}

impl Turn<'_> {
    /// Puts `choice` in force, and returns what it replaces.
    pub(crate) fn swap(&self, choice: Choice) -> Choice {
        let mut state = self.0.0.lock();
        let earlier = match choice {
            Choice::Pool(pool) => Choice::Pool(std::mem::replace(&mut state.scope_pool, pool)),
            Choice::Label(label) => Choice::Label(std::mem::replace(&mut state.scope_label, label)),
        };
        route::invalidate();
        earlier
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let holder = &mut self.0.0.lock().holder;
        *holder = holder.and_then(|(thread, depth)| (depth > 1).then_some((thread, depth - 1)));
    }
}
