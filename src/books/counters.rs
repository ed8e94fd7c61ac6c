//! What one lane counts on its hits and frees.

use crate::heap::Block;

/// The bytes that change on a hit or a free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Levels {
    pub(crate) requested: u64,
    pub(crate) allocated: u64,
    pub(crate) cached: u64,
}

impl Levels {
    pub(super) fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            requested: combine(self.requested, other.requested),
            allocated: combine(self.allocated, other.allocated),
            cached: combine(self.cached, other.cached),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub(super) allocations: u64,
    pub(super) frees: u64,
    /// It wraps round, and its differences stay right.
    pub(super) bytes_allocated: u64,
}

impl Totals {
    pub(super) fn add(&mut self, other: Self) {
        self.allocations += other.allocations;
        self.frees += other.frees;
        self.bytes_allocated = self.bytes_allocated.wrapping_add(other.bytes_allocated);
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    totals: Totals,
    requested: u64,
    allocated: u64,
    reserved: u64,
    /// While the levels stay below these, no peak can have moved. See [`super::Ledger`].
    ceilings: Levels,
    /// The highest levels that a tally has seen since the peaks were reset.
    tallied_max: Levels,
    /// The number of operations at the last tally, and how many tallies have seen that number.
    last_seen: (u64, usize),
    /// The most bytes allocated since the next two were brought up to date.
    max_allocated: u64,
    least_cached: u64,
    recent_peak: u64,
}

impl Counters {
    #[inline]
    pub(crate) fn levels(&self) -> Levels {
        Levels {
            requested: self.requested,
            allocated: self.allocated,
            cached: self.reserved - self.allocated,
        }
    }

    /// Allocations and frees so far.
    pub(crate) fn operations(&self) -> u64 {
        self.totals.allocations + self.totals.frees
    }

    /// Says whether a peak may have moved.
    #[inline]
    pub(crate) fn count_allocation(&mut self, block: &Block) -> bool {
        self.totals.allocations += 1;
        self.count_live_bytes(block);
        (self.requested > self.ceilings.requested) | (self.allocated > self.ceilings.allocated)
    }

    /// The part of that which a block that wakes needs too.
    #[inline]
    pub(crate) fn count_live_bytes(&mut self, block: &Block) {
        self.totals.bytes_allocated = self.totals.bytes_allocated.wrapping_add(block.size);
        self.requested += block.requested;
        self.allocated += block.size;
        self.max_allocated = self.max_allocated.max(self.allocated);
    }

    /// Says whether a peak may have moved.
    #[inline]
    pub(crate) fn count_free(&mut self, block: &Block) -> bool {
        self.totals.frees += 1;
        self.requested -= block.requested;
        self.allocated -= block.size;
        self.levels().cached > self.ceilings.cached
    }

    /// Counts blocks that have died with their pages.
    pub(crate) fn count_all_as_freed(&mut self) {
        self.totals.frees = self.totals.allocations;
    }

    /// To be called whenever the lane's pages have changed.
    pub(crate) fn set_reserved(&mut self, bytes: u64) {
        self.catch_up();
        self.reserved = bytes;
    }

    /// To be called when the lane has lost all of its blocks and pages.
    pub(crate) fn clear_levels(&mut self) {
        self.set_reserved(0);
        (self.requested, self.allocated, self.max_allocated) = (0, 0, 0);
    }

    /// The fewest bytes that were cached since the last call.
    pub(crate) fn take_least_cached(&mut self) -> u64 {
        self.catch_up();
        let cached = self.levels().cached;
        std::mem::replace(&mut self.least_cached, cached)
    }

    /// The most bytes that were allocated since [`Self::take_recent_peak`].
    pub(crate) fn recent_peak(&self) -> u64 {
        self.recent_peak.max(self.max_allocated)
    }

    pub(crate) fn take_recent_peak(&mut self) -> u64 {
        self.catch_up();
        std::mem::replace(&mut self.recent_peak, self.allocated)
    }

    fn catch_up(&mut self) {
        let high = std::mem::replace(&mut self.max_allocated, self.allocated);
        self.least_cached = self.least_cached.min(self.reserved.saturating_sub(high));
        self.recent_peak = self.recent_peak.max(high);
    }
}

/// The ledger's side.
impl Counters {
    pub(super) fn totals(&self) -> Totals {
        self.totals
    }

    /// Lowers the ceilings to the levels, and returns those.
    pub(super) fn tally(&mut self) -> Levels {
        let (operations, (seen, tallies)) = (self.operations(), self.last_seen);
        self.last_seen = (operations, if seen == operations { tallies + 1 } else { 0 });
        self.ceilings = self.levels();
        self.tallied_max = self.tallied_max.zip(self.ceilings, u64::max);
        self.ceilings
    }

    /// Whether it was used in the last `lane_count` tallies: a busy lane may queue for so many.
    pub(super) fn is_busy(&self, lane_count: usize) -> bool {
        self.last_seen.1 <= lane_count
    }

    /// Raises the ceilings by up to `most`, but no higher than they were needed. Returns the rise.
    pub(super) fn raise_ceilings(&mut self, most: Levels) -> Levels {
        let wanted = self.tallied_max.zip(self.ceilings, u64::saturating_sub);
        let rise = wanted.zip(most, u64::min);
        self.ceilings = self.ceilings.zip(rise, |ceiling, rise| ceiling + rise);
        rise
    }

    pub(super) fn raise_ceilings_to_max(&mut self) {
        self.ceilings = self.tallied_max;
    }

    pub(super) fn forget_max(&mut self) {
        self.tallied_max = Levels::default();
    }
}
