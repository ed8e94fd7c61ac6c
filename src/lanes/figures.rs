//! Adds the lanes up. Wherever a method takes an optional pool, `None` means the whole card.

use std::sync::Arc;

use super::Lanes;
use super::lane::Lane;
use super::state::LaneState;
use crate::books::{Breakdown, Entry, Figures, Ledger, Pool};
use crate::heap::Block;

impl Lanes {
    pub(crate) fn figures(&self, pool: Option<&Pool>) -> Figures {
        self.with_ledger(|ledger, lanes| {
            ledger.balance(lanes, None);
            ledger.figures(pool).clone()
        })
    }

    /// Cheaper than [`Self::figures`], since it locks no lane.
    pub(crate) fn reserved(&self, pool: Option<&Pool>) -> u64 {
        self.ledger.lock().figures(pool).reserved()
    }

    pub(crate) fn record(&self, pool: &Pool, entries: impl IntoIterator<Item = Entry>) {
        let mut ledger = self.ledger.lock();
        (entries.into_iter()).for_each(|entry| ledger.enter(pool, entry));
    }

    /// Gives `call` the ledger, and the lanes that it adds up.
    pub(crate) fn with_ledger<T>(&self, call: impl FnOnce(&mut Ledger, &[Arc<Lane>]) -> T) -> T {
        let lanes = self.list.read();
        call(&mut self.ledger.lock(), &lanes)
    }

    /// The pool then grows as if it were new.
    pub(crate) fn forget_high_water(&self, pool: Option<&Pool>) {
        self.with_ledger(|ledger, lanes| {
            ledger.balance(lanes, None);
            ledger.forget_high_water(pool);
        });
    }

    /// To be called when `lane` has passed a ceiling.
    #[cold]
    pub(super) fn balance(&self, lane: &Lane) {
        let lanes = self.list.read();
        let mut ledger = self.ledger.try_lock().unwrap_or_else(|| {
            let mut ledger = self.ledger.lock();
            ledger.note_collision();
            ledger
        });
        ledger.balance(&lanes, Some(lane));
    }

    /// Accounts for every reserved byte.
    pub(crate) fn breakdown(&self, pool: Option<&Pool>) -> Breakdown {
        let mut sum = Breakdown::default();
        for lane in self.of(pool) {
            lane.reclaim();
            let work = lane.work_on_free_blocks();
            // No wait would free the pages that graphs may still use.
            let is_held_by_graph = !work.stream().is_real() && !work.poll();
            let mut state = lane.lock();
            let levels = state.levels();
            let (waiting, idle) = if is_held_by_graph {
                (levels.cached, 0)
            } else {
                let waiting = state.waiting_blocks().map(|block| block.size);
                (waiting.sum(), self.idle_bytes(&mut state))
            };
            sum.reserved += state.heap().bytes();
            sum.live += levels.requested;
            sum.rounding += levels.allocated - levels.requested;
            sum.stranded += levels.cached - waiting - idle;
            sum.waiting += waiting;
            sum.idle += idle;
        }
        sum
    }

    /// The bytes of a lane's idle pages.
    pub(crate) fn idle_bytes(&self, state: &mut LaneState) -> u64 {
        let owners = self.owners.read();
        state.idle_bytes(self.granule, |block| owners.span_within(block))
    }

    /// Every live block, with its pool.
    pub(crate) fn live_blocks(&self, pool: Option<&Pool>) -> Vec<(Arc<Pool>, Block)> {
        let mut blocks = Vec::new();
        for lane in self.of(pool) {
            let state = lane.lock();
            let live = state.live_blocks();
            blocks.extend(live.map(|live| (Arc::clone(lane.pool()), live.block)));
        }
        blocks
    }

    /// The most bytes allocated since [`Self::take_recent_peak`], if all lanes were high at once.
    pub(crate) fn recent_peak(&self) -> u64 {
        let peak = |lane: &Arc<Lane>| lane.lock().counters().recent_peak();
        self.all().iter().map(peak).sum()
    }

    /// Like [`Self::recent_peak`], which then starts again from the present.
    pub(crate) fn take_recent_peak(&self) -> u64 {
        let peak = |lane: &Arc<Lane>| lane.lock().counters().take_recent_peak();
        self.all().iter().map(peak).sum()
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::heap::{Request, Zone};
    use crate::order::Timeline;
    use crate::policy::tuning::MAX_CONTENTION;

    const THREADS: u64 = 8;
    const BLOCKS: u64 = 64;
    const SIZE: u64 = 1024;

    fn lane_with_room(lanes: &Lanes, number: u64) -> Arc<Lane> {
        // Lanes of one pool would take over from each other, since the host's work is always over.
        let lane = lanes.open(&Pool::new("test"), &Timeline::immediate());
        let pages = (number + 1) << 30..(number + 2) << 30;
        lane.lock().add_pages(Zone::Small, pages, 0, true);
        lane
    }

    fn rise_and_fall(lanes: &Lanes, lane: &Lane, blocks: u64, at_the_top: impl FnOnce()) {
        let request = Request::new(SIZE, 0).unwrap();
        let allocate = |_| lanes.try_allocate(lane, request).unwrap();
        let addresses: Vec<_> = (0..blocks).map(allocate).collect();
        at_the_top();
        for address in addresses {
            lanes.try_free(lane, address).unwrap();
        }
    }

    fn peak(lanes: &Lanes) -> u64 {
        lanes.figures(None).stats().allocated.peak
    }

    #[test]
    fn under_contention_totals_are_exact_and_a_reading_catches_the_peak() {
        let (lanes, top) = (Lanes::new(0, SIZE), Barrier::new(THREADS as usize));
        thread::scope(|scope| {
            for number in 0..THREADS {
                let (lanes, top) = (&lanes, &top);
                scope.spawn(move || {
                    let lane = lane_with_room(lanes, number);
                    for _ in 0..200 {
                        // However few cores there are.
                        lanes.with_ledger(|ledger, _| ledger.note_collision());
                        rise_and_fall(lanes, &lane, BLOCKS, || ());
                    }
                    // A reading tallies, so it sees what all threads hold at that moment.
                    rise_and_fall(lanes, &lane, BLOCKS, || {
                        top.wait();
                        peak(lanes);
                        top.wait();
                    });
                });
            }
        });
        let stats = lanes.figures(None).stats();
        assert_eq!(stats.allocations, THREADS * 201 * BLOCKS);
        assert_eq!(
            (stats.frees, stats.allocated.current),
            (stats.allocations, 0)
        );
        assert_eq!(stats.allocated.peak, THREADS * BLOCKS * SIZE);
    }

    #[test]
    fn peaks_are_exact_again_when_contention_has_passed() {
        let lanes = Lanes::new(0, SIZE);
        let [first, second] = [0, 1].map(|number| lane_with_room(&lanes, number));
        let both = || {
            rise_and_fall(&lanes, &first, 4, || {
                rise_and_fall(&lanes, &second, 4, || ())
            })
        };
        rise_and_fall(&lanes, &first, 4, || ());
        rise_and_fall(&lanes, &second, 4, || ());
        lanes.with_ledger(|ledger, _| (0..MAX_CONTENTION).for_each(|_| ledger.note_collision()));
        assert_eq!(peak(&lanes), 4 * SIZE);

        // Neither lane passes its own high, so nobody sees that they were high together.
        both();
        assert_eq!(peak(&lanes), 4 * SIZE);
        (0..MAX_CONTENTION).for_each(|_| _ = peak(&lanes));
        both();
        assert_eq!(peak(&lanes), 8 * SIZE);
    }
}
