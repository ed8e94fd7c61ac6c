//! Lets recorders and checkers see what a card does. With none, a hit pays for one branch.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::books::{Pool, Shortage};
use crate::heap::Block;
use crate::sync::{Rank, RwLock};

/// Streams are given by [`crate::order::Timeline::id`].
#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// Told before the caller has the block.
    Allocated { block: Block, stream: u64 },
    /// Told before anybody can have the block again.
    Freed { block: Block, stream: u64 },
    /// The driver has served a block that lies on no page. Told before the caller has it.
    AllocatedByDriver(Block),
    /// Told before the driver can give the address to anybody else.
    FreedByDriver(Block),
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
    fn observe(&self, device: usize, pool: &Pool, event: &Event);

    /// Follows [`Event::Allocated`] for a block that has its contents already.
    fn note_filled(&self, _block: &Block) {}

    /// If not, it is only sure to be told of [`Event::OutOfMemory`], and hits do not pay for it.
    fn needs_every_event(&self) -> bool {
        true
    }
}

pub(crate) struct Observers {
    device: usize,
    needs_every_event: AtomicBool,
    list: RwLock<Arc<[Arc<dyn Observer>]>>,
}

impl Observers {
    pub(super) fn new(device: usize) -> Self {
        Self {
            device,
            needs_every_event: AtomicBool::new(false),
            list: RwLock::new(Rank::Observers, Arc::default()),
        }
    }

    pub(super) fn device(&self) -> usize {
        self.device
    }

    pub(crate) fn add(&self, observer: Arc<dyn Observer>) {
        self.change(|list| list.push(observer));
    }

    pub(crate) fn remove(&self, observer: &dyn Observer) {
        self.change(|list| list.retain(|each| !std::ptr::addr_eq(&**each, observer)));
    }

    /// For a forked child: the observers' files and locks are the parent's.
    pub(crate) fn forget_all(&self) {
        self.change(|list| std::mem::forget(std::mem::take(list)));
    }

    #[inline]
    pub(super) fn notify(&self, pool: &Pool, event: impl FnOnce() -> Event) {
        if self.needs_every_event.load(Relaxed) {
            self.notify_all(pool, &event());
        }
    }

    #[cold]
    pub(crate) fn notify_all(&self, pool: &Pool, event: &Event) {
        let list = Arc::clone(&self.list.read());
        for observer in list.iter() {
            observer.observe(self.device, pool, event);
        }
    }

    pub(crate) fn note_filled(&self, block: &Block) {
        let list = Arc::clone(&self.list.read());
        list.iter().for_each(|observer| observer.note_filled(block));
    }

    pub(super) fn freeze(&self) -> impl Sized {
        self.list.write()
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Arc<dyn Observer>>)) {
        let mut list = self.list.write();
        let mut changed = list.to_vec();
        change(&mut changed);
        let needs_every_event = changed.iter().any(|each| each.needs_every_event());
        self.needs_every_event.store(needs_every_event, Relaxed);
        *list = changed.into();
    }
}
