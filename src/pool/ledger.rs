//! Exact peaks for a card and its pools, with no shared counter on the hit path.
//!
//! Each lane has ceilings, and their sums are at most the peaks. So no peak can move until a lane
//! passes a ceiling, and only then are the lanes added up and the ceilings dealt anew.
//!
//! Many threads that run at once near the peak would do little else. When they keep colliding here,
//! each lane gets its own high as its ceiling, and a peak is the most that any tally has seen.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Account, Lane};
use crate::heap::Block;

/// What a collision at the ledger adds to the contention; a tally takes 1 off.
const COLLISION: u32 = 8;
const CONTENDED: u32 = 256;

/// The bytes that change on a hit or a free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Levels {
    pub(super) requested: u64,
    pub(super) allocated: u64,
    pub(super) cached: u64,
}

impl Levels {
    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            requested: combine(self.requested, other.requested),
            allocated: combine(self.allocated, other.allocated),
            cached: combine(self.cached, other.cached),
        }
    }
}

/// Running totals. Those of bytes wrap round, and their differences stay right.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub(super) allocations: u64,
    pub(super) frees: u64,
    pub(super) bytes_allocated: u64,
    pub(super) bytes_freed: u64,
    pub(super) requested_allocated: u64,
    pub(super) requested_freed: u64,
}

impl Totals {
    pub(super) fn operations(&self) -> u64 {
        self.allocations + self.frees
    }

    fn add(&mut self, other: &Self) {
        self.allocations += other.allocations;
        self.frees += other.frees;
        self.bytes_allocated = self.bytes_allocated.wrapping_add(other.bytes_allocated);
        self.bytes_freed = self.bytes_freed.wrapping_add(other.bytes_freed);
        self.requested_allocated = self
            .requested_allocated
            .wrapping_add(other.requested_allocated);
        self.requested_freed = self.requested_freed.wrapping_add(other.requested_freed);
    }
}

/// Whether a lane has been in use lately.
#[derive(Default)]
pub(super) struct Activity {
    operations: u64,
    idle_tallies: usize,
}

impl Activity {
    fn note(&mut self, operations: u64) {
        let is_idle = std::mem::replace(&mut self.operations, operations) == operations;
        self.idle_tallies = if is_idle { self.idle_tallies + 1 } else { 0 };
    }

    /// A busy lane may be waiting for the ledger behind all the others.
    fn is_busy(&self, lane_count: usize) -> bool {
        self.idle_tallies <= lane_count
    }
}

/// The figures of a card or of one pool.
#[derive(Clone, Default)]
pub(super) struct Book {
    /// As of the last tally.
    pub(super) levels: Levels,
    /// As of the last tally.
    pub(super) totals: Totals,
    pub(super) peaks: Levels,
    pub(super) reserved: u64,
    pub(super) peak_reserved: u64,
    /// The most that was allocated since the cache was last emptied. Growth is measured by it.
    pub(super) high_water: u64,
    pub(super) misses: u64,
    pub(super) bytes_missed: u64,
    pub(super) longest_miss: Duration,
    pub(super) driver_calls: u64,
    pub(super) pages_created: u64,
    pub(super) pages_moved: u64,
    pub(super) pages_released: u64,
    pub(super) stream_waits: u64,
    pub(super) failures: u64,
    /// The totals of lanes that are gone.
    past: Totals,
    /// The blocks that the driver serves while tallow only observes.
    observed: Levels,
    /// How far the ceilings can still be raised.
    spare: Levels,
}

impl Book {
    pub(super) fn add_reserved(&mut self, bytes: u64) {
        self.reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    pub(super) fn observe_allocation(&mut self, block: &Block) {
        self.past.allocations += 1;
        self.past.bytes_allocated = self.past.bytes_allocated.wrapping_add(block.size);
        self.observed.requested += block.requested;
        self.observed.allocated += block.size;
        self.peaks = self.peaks.zip(self.observed, u64::max);
    }

    pub(super) fn observe_free(&mut self, block: &Block) {
        self.past.frees += 1;
        self.observed.requested -= block.requested;
        self.observed.allocated -= block.size;
    }

    fn reset_peaks(&mut self) {
        self.peaks = self.levels;
        self.spare = Levels::default();
        self.longest_miss = Duration::ZERO;
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) card: Book,
    pools: BTreeMap<u64, Book>,
    contention: u32,
}

impl Ledger {
    pub(super) fn pool(&mut self, pool: &Account) -> &mut Book {
        self.pools.entry(pool.id()).or_default()
    }

    /// The book of `pool`, or the card's.
    pub(super) fn book(&mut self, pool: Option<&Account>) -> &mut Book {
        match pool {
            Some(pool) => self.pool(pool),
            None => &mut self.card,
        }
    }

    /// Makes the same entry in the books of the card and of `pool`.
    pub(super) fn enter(&mut self, pool: &Account, entry: impl Fn(&mut Book)) {
        entry(&mut self.card);
        entry(self.pool(pool));
    }

    /// Keeps the totals of a lane that is about to go.
    pub(super) fn absorb(&mut self, pool: &Account, totals: &Totals) {
        self.enter(pool, |book| book.past.add(totals));
    }

    pub(super) fn forget(&mut self, pool: &Account) {
        self.pools.remove(&pool.id());
    }

    /// Brings all books up to date, and deals the ceilings anew among the lanes that are in use.
    ///
    /// Each first gets an even share, or two busy lanes would keep taking it all from each other.
    /// What they do not want goes to `first`, and then to the rest.
    pub(super) fn balance(&mut self, lanes: &[Arc<Lane>], first: Option<&Lane>) {
        let busy = self.tally(lanes);
        self.contention = self.contention.saturating_sub(1);
        if self.contention > CONTENDED {
            for lane in lanes {
                let mut cache = lane.lock();
                cache.ceilings = cache.highs;
            }
            return;
        }
        if busy > 1 {
            let share = self
                .card
                .spare
                .zip(Levels::default(), |spare, _| spare / busy);
            lanes
                .iter()
                .for_each(|lane| self.raise_ceilings(lane, share, lanes.len()));
        }
        let others = lanes.iter().map(|lane| &**lane);
        let others = others.filter(|&lane| first.is_none_or(|first| !std::ptr::eq(first, lane)));
        for lane in first.into_iter().chain(others) {
            self.raise_ceilings(lane, self.card.spare, lanes.len());
        }
    }

    /// To be called by a hit or a free that had to wait for the ledger.
    pub(super) fn note_collision(&mut self) {
        self.contention = (self.contention + COLLISION).min(2 * CONTENDED);
    }

    /// By at most `most`, and no higher than the lane has needed them.
    fn raise_ceilings(&mut self, lane: &Lane, most: Levels, lane_count: usize) {
        let mut cache = lane.lock();
        if !cache.activity.is_busy(lane_count) {
            return;
        }
        let wanted = cache.highs.zip(cache.ceilings, u64::saturating_sub);
        let bounds = [most, self.card.spare, self.pool(&lane.pool).spare];
        let grant = bounds
            .into_iter()
            .fold(wanted, |grant, bound| grant.zip(bound, u64::min));
        cache.ceilings = cache.ceilings.zip(grant, |ceiling, grant| ceiling + grant);
        self.enter(&lane.pool, |book| {
            book.spare = book.spare.zip(grant, |spare, grant| spare - grant);
        });
    }

    /// Lowers the peaks of `pool`, or the card's, to the present.
    pub(super) fn reset_peaks(&mut self, lanes: &[Arc<Lane>], pool: Option<&Account>) {
        for lane in lanes {
            lane.lock().highs = Levels::default();
        }
        self.tally(lanes);
        self.book(pool).reset_peaks();
    }

    /// Adds up the lanes, and lowers each one's ceilings to its levels. Returns how many are busy.
    fn tally(&mut self, lanes: &[Arc<Lane>]) -> u64 {
        let mut busy = 0;
        for book in self.books() {
            book.levels = book.observed;
            book.totals = book.past;
        }
        for lane in lanes {
            let mut cache = lane.lock();
            let levels = cache.levels();
            let operations = cache.totals.operations();
            cache.activity.note(operations);
            busy += u64::from(cache.activity.is_busy(lanes.len()));
            cache.ceilings = levels;
            cache.highs = cache.highs.zip(levels, u64::max);
            self.enter(&lane.pool, |book| {
                book.levels = book.levels.zip(levels, |sum, level| sum + level);
                book.totals.add(&cache.totals);
            });
        }
        for book in self.books() {
            book.peaks = book.peaks.zip(book.levels, u64::max);
            book.spare = book.peaks.zip(book.levels, |peak, level| peak - level);
            book.high_water = book.high_water.max(book.levels.allocated);
        }
        busy
    }

    pub(super) fn books(&mut self) -> impl Iterator<Item = &mut Book> {
        std::iter::once(&mut self.card).chain(self.pools.values_mut())
    }
}
