//! Exact peaks for a card and its pools, with no shared counter on the hit path.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::counters::{Counters, Levels};
use super::figures::{Entry, Figures};
use super::pool::Pool;
use crate::policy::tuning::{COLLISION, CONTENDED, MAX_CONTENTION};

/// A lane, as far as the ledger knows it.
pub(crate) trait Counted {
    fn pool(&self) -> &Pool;

    /// Runs `call` under the lane's lock.
    fn with_counters<T>(&self, call: impl FnOnce(&mut Counters) -> T) -> T;
}

/// Wherever a method takes an optional pool, `None` means the whole card.
///
/// Each lane has ceilings, and their sums are at most the peaks. So no peak can move until a lane
/// passes a ceiling, and only then are the lanes added up and the ceilings dealt anew.
///
/// Many threads that run at once near the peak would do little else. When they keep colliding here,
/// each lane gets its own high as its ceiling, and a peak is the most that any tally has seen.
#[derive(Default)]
pub(crate) struct Ledger {
    card: Figures,
    /// By the pool's id.
    pools: BTreeMap<u64, Figures>,
    contention: u32,
}

impl Ledger {
    /// The levels and totals are those of the last [`Self::balance`].
    pub(crate) fn figures(&mut self, pool: Option<&Pool>) -> &mut Figures {
        match pool {
            Some(pool) => self.pools.entry(pool.id()).or_default(),
            None => &mut self.card,
        }
    }

    pub(crate) fn enter(&mut self, pool: &Pool, entry: Entry) {
        self.for_card_and(pool, |figures| figures.enter(entry));
    }

    /// Counts a page that has changed pools.
    pub(crate) fn transfer(&mut self, from: &Pool, to: &Pool, bytes: u64) {
        let from = self.figures(Some(from));
        from.set_reserved(from.reserved() - bytes);
        let to = self.figures(Some(to));
        to.set_reserved(to.reserved() + bytes);
    }

    /// Takes over the totals of a lane that has no pages, and will not be added up for now.
    pub(crate) fn absorb(&mut self, lane: &impl Counted) {
        let totals = lane.with_counters(|counters| std::mem::take(counters).totals());
        self.for_card_and(lane.pool(), |figures| figures.keep_totals(totals));
    }

    pub(crate) fn forget(&mut self, pool: &Pool) {
        self.pools.remove(&pool.id());
    }

    /// To be called when all pages have died.
    pub(crate) fn forget_pages(&mut self) {
        self.all().for_each(|figures| figures.set_reserved(0));
    }

    /// For `None`, that of every pool too.
    pub(crate) fn forget_high_water(&mut self, pool: Option<&Pool>) {
        match pool {
            Some(_) => self.figures(pool).forget_high_water(),
            None => self.all().for_each(Figures::forget_high_water),
        }
    }

    pub(crate) fn reset_reserved_peak(&mut self, pool: Option<&Pool>) {
        self.figures(pool).reset_reserved_peak();
    }

    /// Lowers all other peaks to the present.
    pub(crate) fn reset_block_peaks(&mut self, lanes: &[Arc<impl Counted>], pool: Option<&Pool>) {
        for lane in lanes {
            lane.with_counters(Counters::forget_max);
        }
        self.tally(lanes);
        self.figures(pool).reset_block_peaks();
    }

    /// Forgets the peaks and failures since `earlier`.
    pub(crate) fn restore_peaks(
        &mut self,
        lanes: &[Arc<impl Counted>],
        pool: Option<&Pool>,
        earlier: &Figures,
    ) {
        self.reset_block_peaks(lanes, pool);
        self.figures(pool).restore_peaks(earlier);
        self.balance(lanes, None);
    }

    /// To be called by a hit or a free that had to wait for the ledger.
    pub(crate) fn note_collision(&mut self) {
        self.contention = (self.contention + COLLISION).min(MAX_CONTENTION);
    }

    /// Brings all figures up to date, and deals the ceilings anew among the lanes that are in use.
    ///
    /// Each first gets an even share, or two busy lanes would keep taking it all from each other.
    /// What they do not want goes to `first`, and then to the rest.
    pub(crate) fn balance<L: Counted>(&mut self, lanes: &[Arc<L>], first: Option<&L>) {
        let busy = self.tally(lanes);
        self.contention = self.contention.saturating_sub(1);
        let all = || lanes.iter().map(|lane| &**lane);
        if self.contention > CONTENDED {
            return all().for_each(|lane| lane.with_counters(Counters::raise_ceilings_to_max));
        }
        if busy > 1 {
            let share = (self.card.spare()).zip(Levels::default(), |spare, _| spare / busy);
            all().for_each(|lane| self.raise_ceilings(lane, share, lanes.len()));
        }
        let others = all().filter(|&lane| first.is_none_or(|first| !std::ptr::eq(first, lane)));
        for lane in first.into_iter().chain(others) {
            self.raise_ceilings(lane, self.card.spare(), lanes.len());
        }
    }

    fn raise_ceilings(&mut self, lane: &impl Counted, most: Levels, lane_count: usize) {
        let in_pool = self.figures(Some(lane.pool())).spare();
        let most = most.zip(self.card.spare(), u64::min).zip(in_pool, u64::min);
        let rise = lane.with_counters(|counters| {
            (counters.is_busy(lane_count)).then(|| counters.raise_ceilings(most))
        });
        if let Some(rise) = rise {
            self.for_card_and(lane.pool(), |figures| figures.spend(rise));
        }
    }

    /// Adds up the lanes, and lowers each one's ceilings to its levels. Returns how many are busy.
    fn tally(&mut self, lanes: &[Arc<impl Counted>]) -> u64 {
        let mut busy = 0;
        self.all().for_each(Figures::begin_tally);
        for lane in lanes {
            let (levels, totals) = lane.with_counters(|counters| {
                let levels = counters.tally();
                busy += u64::from(counters.is_busy(lanes.len()));
                (levels, counters.totals())
            });
            self.for_card_and(lane.pool(), |figures| figures.add_to_tally(levels, totals));
        }
        self.all().for_each(Figures::end_tally);
        busy
    }

    fn for_card_and(&mut self, pool: &Pool, change: impl Fn(&mut Figures)) {
        change(&mut self.card);
        change(self.figures(Some(pool)));
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Figures> {
        std::iter::once(&mut self.card).chain(self.pools.values_mut())
    }
}
