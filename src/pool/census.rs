//! Accounts for every reserved byte. Slow: it visits each block.

use std::ops::Range;
use std::sync::Arc;

use super::{Account, Card, Lane};
use crate::heap::Block;

/// `reserved` is exactly the sum of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Census {
    pub(crate) reserved: u64,
    pub(crate) requested: u64,
    /// In live blocks, beyond what was asked for.
    pub(crate) rounding: u64,
    /// Free, on pages that are partly in use.
    pub(crate) stranded: u64,
    /// Freed, but another stream or a graph may still use it.
    pub(crate) waiting: u64,
    /// In pages that no block uses.
    pub(crate) idle: u64,
}

impl Card {
    /// Of `pool`, or of the whole card.
    pub(crate) fn census(&self, pool: Option<&Account>) -> Census {
        let mut census = Census::default();
        for lane in self.lanes_of(pool) {
            lane.settle();
            // No wait would free the pages that graphs may still use.
            let is_pinned = !lane.is_queue() && !lane.ticket().poll();
            let cache = lane.lock();
            let levels = cache.levels();
            let waiting = cache
                .waiting
                .iter()
                .map(|w| cache.heap.block(&w.block).size)
                .sum::<u64>();
            let free = cache.heap.free_blocks(self.abilities().granule);
            let idle = free
                .map(|block| self.page_bytes_within(block.range))
                .sum::<u64>();
            let (waiting, idle) = if is_pinned {
                (levels.cached, 0)
            } else {
                (waiting, idle)
            };
            census.reserved += cache.heap.bytes();
            census.requested += levels.requested;
            census.rounding += levels.allocated - levels.requested;
            census.stranded += levels.cached - waiting - idle;
            census.waiting += waiting;
            census.idle += idle;
        }
        census
    }

    /// Every live block, with its pool and the stream of its lane.
    pub(crate) fn live_blocks(&self) -> Vec<(Arc<Account>, u64, Block)> {
        let mut blocks = Vec::new();
        for lane in self.lanes_of(None) {
            let cache = lane.lock();
            let lent = cache
                .loans
                .values()
                .map(|loan| cache.heap.block(&loan.block));
            let entry = |block| (Arc::clone(&lane.pool), cache.timeline.id(), block);
            blocks.extend(cache.heap.live_blocks().chain(lent).map(entry));
        }
        blocks
    }

    /// The home of every page, with its pool.
    pub(crate) fn pages(&self) -> Vec<(Arc<Account>, Range<u64>)> {
        let owners = self.owners.read();
        owners
            .iter()
            .map(|(&start, (end, lane))| (Arc::clone(&lane.pool), start..*end))
            .collect()
    }

    pub(super) fn lanes_of(&self, pool: Option<&Account>) -> Vec<Arc<Lane>> {
        let in_pool = |lane: &&Arc<Lane>| pool.is_none_or(|pool| pool.id() == lane.pool.id());
        self.lanes().iter().filter(in_pool).cloned().collect()
    }

    fn page_bytes_within(&self, range: Range<u64>) -> u64 {
        let owners = self.owners.read();
        let pages = owners
            .range(range.clone())
            .filter(|(_, (end, _))| *end <= range.end);
        pages.map(|(start, (end, _))| end - start).sum()
    }
}
