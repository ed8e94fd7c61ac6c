//! Which pool and label new blocks get.
//!
//! A thread's own choice comes first. Else the device's counts: frameworks such as Burn allocate on
//! a thread of their own, so their scopes must hold for all threads.

use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::is_forked;
use super::watched::{Generation, Watched};
use crate::books::Pool;
use crate::card::Card;
use crate::sync::Rank;

thread_local! {
    static LABEL: Cell<u32> = const { Cell::new(0) };
}

/// What this thread has chosen to label its new blocks with; 0 for nothing.
#[inline]
pub(crate) fn thread_label() -> u32 {
    LABEL.get()
}

pub(crate) fn swap_thread_label(label: u32) -> u32 {
    LABEL.replace(label)
}

/// The thread's own label, or else `device_label`.
#[inline]
pub(super) fn label_or(device_label: u32) -> u32 {
    match thread_label() {
        0 => device_label,
        own => own,
    }
}

/// Keeps a pool open for allocation. Without one it lives on only for its blocks.
///
/// Dropping it can release pages, so that must happen under no lock.
pub(crate) struct OpenPool {
    card: &'static Card,
    pool: Arc<Pool>,
}

impl OpenPool {
    pub(crate) fn new(card: &'static Card, pool: &Arc<Pool>) -> Arc<Self> {
        let pool = Arc::clone(pool);
        Arc::new(Self { card, pool })
    }

    pub(crate) fn card(&self) -> &'static Card {
        self.card
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }
}

impl Drop for OpenPool {
    fn drop(&mut self) {
        if !self.pool.is_default() && !is_forked() {
            self.card.retire(&self.pool);
        }
    }
}

/// What a scope sets for the blocks that are allocated inside it.
pub(crate) enum Choice {
    Pool(Option<Arc<OpenPool>>),
    /// 0 for none.
    Label(u32),
}

/// The choices that hold for every thread of one device.
pub(crate) struct DeviceScopes(Watched<State>);

#[derive(Default)]
struct State {
    current_pool: Option<Arc<OpenPool>>,
    /// The thread that is in device-wide scopes, and in how many.
    holder: Option<(ThreadId, usize)>,
    scope_pool: Option<Arc<OpenPool>>,
    scope_label: u32,
}

/// A thread's right to make device-wide choices.
pub(crate) struct DeviceScope<'a>(&'a DeviceScopes);

impl DeviceScopes {
    pub(super) fn new(generation: &Arc<Generation>) -> Self {
        Self(Watched::new(Rank::Registry, generation))
    }

    /// The pool, unless it is the default, and the label.
    pub(super) fn in_force(&self) -> (Option<Arc<OpenPool>>, u32) {
        let state = self.0.read();
        let pool = state.scope_pool.as_ref().or(state.current_pool.as_ref());
        (pool.cloned(), state.scope_label)
    }

    /// What this thread's new blocks on the device are labelled with.
    pub(super) fn label(&self) -> u32 {
        label_or(self.0.read().scope_label)
    }

    /// The pool in force, leaving out the scopes of other threads.
    pub(crate) fn pool_of_this_thread(&self) -> Option<Arc<OpenPool>> {
        let (this, state) = (thread::current().id(), self.0.read());
        let is_holder = state.holder.is_some_and(|(holder, _)| holder == this);
        let scoped = state.scope_pool.as_ref().filter(|_| is_holder);
        scoped.or(state.current_pool.as_ref()).cloned()
    }

    /// Whether this thread is in a device-wide scope.
    pub(crate) fn is_held_by_this_thread(&self) -> bool {
        let this = thread::current().id();
        (self.0.read().holder).is_some_and(|(holder, _)| holder == this)
    }

    pub(crate) fn set_current_pool(&self, pool: Option<Arc<OpenPool>>) {
        let _earlier = (self.0).update(|state| std::mem::replace(&mut state.current_pool, pool));
    }

    /// `None` while another thread is in a scope. One thread's scopes may nest.
    pub(crate) fn enter(&self) -> Option<DeviceScope<'_>> {
        let this = thread::current().id();
        self.0.update(|state| {
            let (holder, depth) = state.holder.get_or_insert((this, 0));
            (*holder == this).then(|| {
                *depth += 1;
                DeviceScope(self)
            })
        })
    }
}

impl DeviceScope<'_> {
    /// Puts `choice` in force, and returns what it replaces.
    pub(crate) fn swap(&self, choice: Choice) -> Choice {
        self.0.0.update(|state| match choice {
            Choice::Pool(pool) => Choice::Pool(std::mem::replace(&mut state.scope_pool, pool)),
            Choice::Label(label) => Choice::Label(std::mem::replace(&mut state.scope_label, label)),
        })
    }
}

impl Drop for DeviceScope<'_> {
    fn drop(&mut self) {
        self.0.0.update(|State { holder, .. }| {
            *holder = holder.and_then(|(thread, depth)| (depth > 1).then_some((thread, depth - 1)));
        });
    }
}
