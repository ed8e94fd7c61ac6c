//! Lets recorders and checkers see what a card does. With none, a hit pays for one branch.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Account, Card, Shortage};
use crate::heap::Block;

/// Streams are given by [`super::Timeline::id`].
#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// Told before the caller has the block.
    Allocated { block: Block, stream: u64 },
    /// Told before anybody can have the block again.
    Freed { block: Block, stream: u64 },
    /// A page became part of the pool, with this home.
    PageAdded(Range<u64>),
    /// The page with this home left the pool. A move is this and then [`Event::PageAdded`].
    PageRemoved(Range<u64>),
    /// The host has waited for a stream.
    Synchronized { stream: u64 },
    /// An allocation is about to fail. Only here is no lock held, so the card can be examined.
    OutOfMemory(Shortage),
}

pub(crate) trait Observer: Send + Sync {
    /// Mostly runs under a lock, so it must be brief and must not call the card.
    fn observe(&self, card: &Card, pool: &Account, event: &Event);

    /// If not, it is only sure to be told of [`Event::OutOfMemory`], and hits do not pay for it.
    fn needs_every_event(&self) -> bool {
        true
    }
}

impl Card {
    pub(crate) fn add_observer(&self, observer: Arc<dyn Observer>) {
        let mut observers = self.observers.write();
        *observers = observers.iter().cloned().chain([observer]).collect();
        self.observed.store(
            observers.iter().any(|each| each.needs_every_event()),
            Relaxed,
        );
    }

    pub(crate) fn remove_observer(&self, observer: &dyn Observer) {
        let mut observers = self.observers.write();
        let is_other = |each: &&Arc<dyn Observer>| !std::ptr::addr_eq(&***each, observer);
        *observers = observers.iter().filter(is_other).cloned().collect();
        self.observed.store(
            observers.iter().any(|each| each.needs_every_event()),
            Relaxed,
        );
    }

    #[inline]
    pub(crate) fn tell(&self, pool: &Account, event: impl FnOnce() -> Event) {
        if self.observed.load(Relaxed) {
            self.tell_all(pool, &event());
        }
    }

    #[cold]
    pub(super) fn tell_all(&self, pool: &Account, event: &Event) {
        let observers = Arc::clone(&self.observers.read());
        for observer in observers.iter() {
            observer.observe(self, pool, event);
        }
    }
}
