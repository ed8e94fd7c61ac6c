//! One pool's heap for one stream. Threads on different streams share nothing on a hit.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ledger::{Activity, Levels, Totals};
use super::timeline::merge_ticket;
use super::{Account, Ticket, Timeline};
use crate::heap::{Block, Heap, Held};
use crate::sync::{Mutex, MutexGuard};

/// Aligned so that two lanes never share a cache line.
#[repr(align(128))]
pub(crate) struct Lane {
    pub(crate) pool: Arc<Account>,
    cache: Mutex<Cache>,
}

/// What a lane's lock guards.
pub(super) struct Cache {
    /// Replaced when a new stream takes over the lane of one that has ended.
    pub(super) timeline: Arc<Timeline>,
    pub(super) totals: Totals,
    /// While the levels stay below these, no peak can have moved. See [`super::ledger`].
    pub(super) ceilings: Levels,
    /// The highest levels since the peaks were reset.
    pub(super) highs: Levels,
    pub(super) activity: Activity,
    /// The fewest cached bytes since [`Card::release_unneeded`](super::Card::release_unneeded).
    pub(super) least_cached: u64,
    /// The most allocated bytes since [`Card::take_recent_peak`](super::Card::take_recent_peak).
    pub(super) recent_peak: u64,
    /// The first free that takes `totals.bytes_freed` to this also does the lane's chores.
    pub(super) chores_due: u64,
    /// The latest epoch of any free block.
    pub(super) latest_free: u64,
    /// Freed, but other streams may still be using them.
    pub(super) waiting: Vec<Waiting>,
    /// Live, but allocated by other streams.
    pub(super) loans: BTreeMap<u64, Loan>,
    /// The ids of the live blocks that have been asked for theirs.
    pub(super) block_ids: BTreeMap<u64, u64>,
    pub(super) heap: Heap,
}

pub(super) struct Waiting {
    pub(super) block: Held,
    /// The work of the other streams.
    pub(super) tickets: Vec<Ticket>,
    /// The lane's own epoch at the free. The driver would not wait for that, but candle frees on
    /// whichever thread drops a tensor, and orders nothing.
    pub(super) epoch: u64,
}

pub(super) struct Loan {
    pub(super) block: Held,
    pub(super) borrower: Arc<Timeline>,
}

impl Lane {
    pub(super) fn new(pool: Arc<Account>, timeline: Arc<Timeline>) -> Arc<Self> {
        Arc::new(Self {
            pool,
            cache: Mutex::new(Cache {
                timeline,
                totals: Totals::default(),
                ceilings: Levels::default(),
                highs: Levels::default(),
                activity: Activity::default(),
                least_cached: 0,
                recent_peak: 0,
                chores_due: 0,
                latest_free: 0,
                waiting: Vec::new(),
                loans: BTreeMap::new(),
                block_ids: BTreeMap::new(),
                heap: Heap::new(),
            }),
        })
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock()
    }

    /// See [`Timeline::is_queue`].
    pub(super) fn is_queue(&self) -> bool {
        self.lock().timeline.is_queue()
    }

    /// Stands for the work that may still use its free blocks.
    pub(super) fn ticket(&self) -> Ticket {
        let cache = self.lock();
        cache.ticket(cache.latest_free)
    }

    /// The work that its waiting blocks wait for, that of its own stream included.
    pub(super) fn awaited(&self) -> Vec<Ticket> {
        let (cache, mut tickets) = (self.lock(), Vec::new());
        for waiting in &cache.waiting {
            let own = cache.ticket(waiting.epoch);
            for ticket in waiting.tickets.iter().chain([&own]) {
                merge_ticket(&mut tickets, ticket);
            }
        }
        tickets
    }

    /// Frees the waiting blocks that no work uses any more.
    pub(super) fn settle(&self) {
        self.settle_up_to(|cache| cache.timeline.finished());
    }

    /// Frees the waiting blocks that only the lane's own stream may still use.
    pub(super) fn settle_for_own_use(&self) {
        self.settle_up_to(|_| u64::MAX);
    }

    fn settle_up_to(&self, own_epoch: impl FnOnce(&Cache) -> u64) {
        let awaited = self.awaited();
        if awaited.is_empty() {
            return;
        }
        for ticket in awaited {
            ticket.poll();
        }
        let cache = &mut *self.lock();
        let own_epoch = own_epoch(cache);
        let is_ready = |waiting: &mut Waiting| {
            waiting.epoch <= own_epoch && waiting.tickets.iter().all(Ticket::is_finished)
        };
        for waiting in cache.waiting.extract_if(.., is_ready).collect::<Vec<_>>() {
            cache.release_as_of(waiting.block, waiting.epoch);
        }
    }

    /// Has the blocks that wait for this `work` of the lane's own stream, which is stuck, wait only
    /// for the streams that freed them, as the driver's would.
    pub(super) fn stop_waiting_for(&self, work: &Ticket) {
        let cache = &mut *self.lock();
        if Arc::ptr_eq(&cache.timeline, &work.timeline) {
            let stuck = cache
                .waiting
                .iter_mut()
                .filter(|waiting| waiting.epoch <= work.epoch);
            stuck.for_each(|waiting| waiting.epoch = 0);
        }
    }

    /// Frees about `bytes` of waiting blocks, by making the lane's stream, which is the caller's,
    /// wait instead. It waits for as few frees as it can. Says whether any block went.
    pub(super) fn settle_on_device(&self, bytes: u64) -> bool {
        let (own, mut ordered) = {
            let cache = self.lock();
            (Arc::clone(&cache.timeline), cache.tickets_for(bytes))
        };
        ordered.retain(|ticket| ticket.wait_on_device(&own).is_ok());
        let is_over = |ticket: &Ticket| {
            let covers = |done: &Ticket| {
                Arc::ptr_eq(&done.timeline, &ticket.timeline) && done.epoch >= ticket.epoch
            };
            ticket.is_finished() || ordered.iter().any(covers)
        };
        let cache = &mut *self.lock();
        let ready = (cache.waiting).extract_if(.., |waiting| waiting.tickets.iter().all(is_over));
        let ready: Vec<_> = ready.collect();
        let has_any = !ready.is_empty();
        for waiting in ready {
            cache.release(waiting.block);
        }
        has_any
    }
}

impl Cache {
    #[inline]
    pub(super) fn levels(&self) -> Levels {
        let allocated = self
            .totals
            .bytes_allocated
            .wrapping_sub(self.totals.bytes_freed);
        Levels {
            requested: self
                .totals
                .requested_allocated
                .wrapping_sub(self.totals.requested_freed),
            allocated,
            cached: self.heap.bytes() - allocated,
        }
    }

    /// Counts `block`, and says whether a peak may have moved.
    #[inline]
    pub(super) fn count_allocation(&mut self, block: &Block) -> bool {
        self.totals.allocations += 1;
        self.totals.bytes_allocated = self.totals.bytes_allocated.wrapping_add(block.size);
        self.totals.requested_allocated = self
            .totals
            .requested_allocated
            .wrapping_add(block.requested);
        let levels = self.levels();
        self.least_cached = self.least_cached.min(levels.cached);
        self.recent_peak = self.recent_peak.max(levels.allocated);
        (levels.requested > self.ceilings.requested) | (levels.allocated > self.ceilings.allocated)
    }

    /// Counts `block`, and says whether a peak may have moved.
    #[inline]
    pub(super) fn count_free(&mut self, block: &Block) -> bool {
        self.totals.frees += 1;
        self.totals.bytes_freed = self.totals.bytes_freed.wrapping_add(block.size);
        self.totals.requested_freed = self.totals.requested_freed.wrapping_add(block.requested);
        self.levels().cached > self.ceilings.cached
    }

    /// Makes `block` free. No stream but the lane's own may still be using it.
    #[inline]
    pub(super) fn release(&mut self, block: Held) {
        self.latest_free = self.timeline.epoch();
        self.heap.release(block, self.latest_free);
    }

    /// Like [`Self::release`], for a block that the lane's stream last used in `epoch`.
    pub(super) fn release_as_of(&mut self, block: Held, epoch: u64) {
        self.latest_free = self.latest_free.max(epoch);
        self.heap.release(block, epoch);
    }

    pub(super) fn ticket(&self, epoch: u64) -> Ticket {
        Ticket {
            timeline: Arc::clone(&self.timeline),
            epoch,
        }
    }

    /// Its stream has ended and so has that stream's work.
    pub(super) fn is_abandoned(&self) -> bool {
        self.timeline.finished() == u64::MAX
    }

    /// What the oldest waiting block of `bytes` waits for; else what the oldest few together do.
    fn tickets_for(&self, bytes: u64) -> Vec<Ticket> {
        let size = |waiting: &Waiting| self.heap.block(&waiting.block).size;
        let can_be_awaited = |ticket: &Ticket| ticket.is_finished() || ticket.timeline.is_queue();
        let candidates = || (self.waiting.iter()).filter(|w| w.tickets.iter().all(can_be_awaited));
        let whole = candidates().find(|waiting| size(waiting) >= bytes);
        let (mut tickets, mut found) = (Vec::new(), 0);
        for waiting in whole.into_iter().chain(candidates()) {
            if found >= bytes {
                break;
            }
            found += size(waiting);
            for ticket in &waiting.tickets {
                merge_ticket(&mut tickets, ticket);
            }
        }
        tickets
    }
}
