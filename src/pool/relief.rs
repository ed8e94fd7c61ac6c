//! What stands between a full card and a failed allocation, in order: a limit that may stretch,
//! the user's callback, and host pages. A trial gets none of them, since it is out to fail.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::ledger::Book;
use super::{Account, Card, Failure, Lane, Patience};
use crate::heap::Request;

/// A callback that keeps claiming success must not hang the program.
const MAX_RESCUES: usize = 64;

#[derive(Default)]
pub(super) struct Relief {
    /// Has pages of host memory, and addresses and books of its own.
    overflow: OnceLock<Box<Card>>,
    trials: AtomicUsize,
    /// Allocations that have failed in trials.
    refusals: AtomicU64,
}

impl Card {
    /// Repeats `attempt` while it gives `None`, for want of `bytes`, and something can be done.
    pub(crate) fn with_relief<T>(
        &self,
        pool: &Account,
        bytes: u64,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let relief = &self.relief;
        for round in 0..MAX_RESCUES {
            if let Some(outcome) = attempt() {
                return Some(outcome);
            } else if self.is_on_trial() {
                relief.refusals.fetch_add(1, Relaxed);
                return None;
            } else if round == 0 && self.can_stretch_limit() {
                // Stretching is for good, and a prefetch may only have had pages in hand.
                self.give_way(0, Patience::Bounded);
            } else if !self.stretch_limit() && !self.call_rescue(pool, bytes) {
                return None;
            }
        }
        attempt()
    }

    /// Has `host` serve what this card cannot. Only the first call counts.
    pub(crate) fn overflow_to(&self, host: Card) {
        self.relief.overflow.get_or_init(|| Box::new(host));
    }

    pub(crate) fn overflow(&self) -> Option<&Card> {
        self.relief.overflow.get().map(|host| &**host)
    }

    /// A block of host pages for the lane's stream. A pool's own limit still binds.
    pub(super) fn allocate_overflow(&self, lane: &Lane, request: Request) -> Result<u64, Failure> {
        let is_in_limit = || {
            let own = self.census(Some(&lane.pool));
            own.reserved - own.idle + request.size() <= lane.pool.limit()
        };
        let host = self
            .overflow()
            .filter(|_| !self.is_on_trial() && is_in_limit());
        let host = host.ok_or(Failure::OutOfMemory)?;
        if host.book(None).totals.allocations == 0 {
            let ordinal = self.ordinal();
            log::warn!("GPU {ordinal} is full: new blocks overflow to host memory, which is slow");
        }
        let stream = Arc::clone(&lane.lock().timeline);
        let block = host.allocate(&host.lane(host.default_pool(), &stream), request);
        block.map_err(|_| Failure::OutOfMemory)
    }

    pub(super) fn is_on_trial(&self) -> bool {
        self.relief.trials.load(Relaxed) > 0
    }

    pub(crate) fn begin_trial(&self) -> Trial<'_> {
        self.relief.trials.fetch_add(1, Relaxed);
        let mut pools: Vec<_> = self.lanes().iter().map(|l| Arc::clone(&l.pool)).collect();
        pools.push(Arc::clone(self.default_pool()));
        pools.sort_unstable_by_key(|pool| pool.id());
        pools.dedup_by_key(|pool| pool.id());
        let with_book = |pool: Arc<Account>| (self.book(Some(&pool)), pool);
        Trial {
            card: self,
            before: self.book(None),
            pools: pools.into_iter().map(with_book).collect(),
        }
    }
}

/// Allocations that are made only to see what fits. They leave no mark on peaks or failures.
pub(crate) struct Trial<'a> {
    card: &'a Card,
    before: Book,
    pools: Vec<(Book, Arc<Account>)>,
}

impl Trial<'_> {
    /// A count that rises whenever an allocation fails.
    pub(crate) fn refusals(&self) -> u64 {
        self.card.relief.refusals.load(Relaxed)
    }

    /// Each pool, and the bytes that it had reserved when the trial began.
    pub(crate) fn reserved_before(&self) -> impl Iterator<Item = (&Arc<Account>, u64)> {
        self.pools.iter().map(|(book, pool)| (pool, book.reserved))
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let lanes = self.card.lanes.read();
        let mut ledger = self.card.ledger.lock();
        let pools = self.pools.iter().filter(|(_, pool)| !pool.is_retired());
        let books = pools.map(|(before, pool)| (before, Some(&**pool)));
        for (before, pool) in books.chain([(&self.before, None)]) {
            ledger.reset_peaks(&lanes, pool);
            let book = ledger.book(pool);
            book.peaks = before.peaks;
            book.peak_reserved = before.peak_reserved.max(book.reserved);
            book.high_water = before.high_water;
            book.longest_miss = before.longest_miss;
            book.failures = before.failures;
        }
        ledger.balance(&lanes, None);
        self.card.relief.trials.fetch_sub(1, Relaxed);
    }
}
