//! What a card must do besides, to serve as a program's global allocator.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{Card, Event, Lane, Observer};
use crate::heap::Request;

/// Every lock of a card, so that no other thread is halfway through changing it.
pub(crate) struct Frozen<'a> {
    _guards: Box<dyn Guards + 'a>,
}

trait Guards {}

impl<T> Guards for T {}

impl Card {
    /// Like [`Self::allocate`], but a failure is only counted: no callback, logger or observer
    /// hears of it, since any of them may be what is allocating.
    pub(crate) fn allocate_quietly(&self, lane: &Arc<Lane>, request: Request) -> Option<u64> {
        self.try_allocate(lane, request).or_else(|| {
            let start = Instant::now();
            let address = self.climb(lane, request).ok();
            let elapsed = start.elapsed();
            self.ledger.lock().enter(&lane.pool, |book| {
                book.longest_miss = book.longest_miss.max(elapsed);
                book.failures += u64::from(address.is_none());
            });
            address
        })
    }

    /// Stops a card whose only lane is `lane` and whose timeline needs no fences, for a fork.
    pub(crate) fn freeze<'a>(&'a self, lane: &'a Lane) -> Frozen<'a> {
        let guards = (
            self.table.lock(),
            self.lanes.write(),
            self.ledger.lock(),
            lane.lock(),
            self.owners.write(),
            self.rescue.write(),
            self.observers.write(),
            self.headroom.freeze(),
            self.dormitory.freeze(),
        );
        Frozen {
            _guards: Box::new(guards),
        }
    }

    /// Like [`Self::add_observer`], after telling it of the pages and blocks that there are already.
    pub(crate) fn add_late_observer(&self, observer: Arc<dyn Observer>) {
        let _table = self.table.lock();
        let lanes = self.lanes();
        let caches: Vec<_> = lanes.iter().map(|lane| lane.lock()).collect();
        for (pool, home) in self.pages() {
            observer.observe(self, &pool, &Event::PageAdded(home));
        }
        for (lane, cache) in lanes.iter().zip(&caches) {
            let stream = cache.timeline.id();
            for block in cache.heap.live_blocks() {
                observer.observe(self, &lane.pool, &Event::Allocated { block, stream });
            }
        }
        self.add_observer(observer);
    }

    /// For a forked child: the observers' files and locks are the parent's.
    pub(crate) fn forget_observers(&self) {
        self.observed.store(false, Relaxed);
        std::mem::forget(std::mem::take(&mut *self.observers.write()));
    }
}
