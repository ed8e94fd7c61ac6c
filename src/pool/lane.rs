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
    /// The first free that takes `totals.bytes_freed` to this also does the lane's chores.
    pub(super) chores_due: u64,
    /// The latest epoch of any free block.
    pub(super) latest_free: u64,
    /// Freed, but other streams may still be using them.
    pub(super) waiting: Vec<Waiting>,
    /// Live, but allocated by other streams.
    pub(super) loans: BTreeMap<u64, Loan>,
    pub(super) heap: Heap,
}

pub(super) struct Waiting {
    pub(super) block: Held,
    pub(super) tickets: Vec<Ticket>,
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
                chores_due: 0,
                latest_free: 0,
                waiting: Vec::new(),
                loans: BTreeMap::new(),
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

    /// The work that its waiting blocks wait for.
    pub(super) fn awaited(&self) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        for ticket in self.lock().waiting.iter().flat_map(|block| &block.tickets) {
            merge_ticket(&mut tickets, ticket);
        }
        tickets
    }

    /// Frees the waiting blocks whose other users have finished.
    pub(super) fn settle(&self) {
        let awaited = self.awaited();
        if !awaited.is_empty() {
            for ticket in awaited {
                ticket.poll();
            }
            self.lock().free_waiting(Ticket::is_finished);
        }
    }

    /// Frees waiting blocks by making the lane's stream, which is the caller's, wait instead.
    pub(super) fn settle_on_device(&self) {
        let own = Arc::clone(&self.lock().timeline);
        let mut ordered = self.awaited();
        ordered.retain(|ticket| ticket.wait_on_device(&own).is_ok());
        self.lock().free_waiting(|ticket| {
            let covers = |done: &Ticket| {
                Arc::ptr_eq(&done.timeline, &ticket.timeline) && done.epoch >= ticket.epoch
            };
            ticket.is_finished() || ordered.iter().any(covers)
        });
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

    fn free_waiting(&mut self, is_over: impl Fn(&Ticket) -> bool) {
        let ready: Vec<_> = self
            .waiting
            .extract_if(.., |waiting| waiting.tickets.iter().all(&is_over))
            .collect();
        for waiting in ready {
            self.release(waiting.block);
        }
    }
}
