//! The order of all locks, which debug builds check.

#[cfg(debug_assertions)]
use std::cell::Cell;

/// A thread may take a lock only if it comes later here than every lock that the thread holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rank {
    /// A card's sleeping pools. Only a sleep or a wake waits for it, so it alone may be held while
    /// the host waits for the device.
    Sleep,
    /// Held while the state of ended contexts is dropped.
    EndedContexts,
    Captures,
    Arena,
    DriverBlocks,
    /// Held for the whole of a miss, driver calls included.
    PageTable,
    /// A timeline's fences. Held while one is recorded.
    Fences,
    /// The number of captures. Held so that none begins or ends during a call.
    CaptureCount,
    SleepingBlocks,
    LaneList,
    Ledger,
    /// The only lock of a hit or a free. The page table's holder may take several.
    Lane,
    Owners,
    Observers,
    Recorder,
    /// A table of the runtime's. Dropping an entry may take a leaf.
    Registry,
    Callback,
    Headroom,
    /// No other lock is taken under it.
    Leaf,
}

#[cfg(debug_assertions)]
const RANKS: usize = Rank::Leaf as usize + 1;

#[cfg(all(debug_assertions, not(all(test, shuttle))))]
thread_local! {
    /// How many locks of each rank the thread holds. It has no destructor, so it is always there.
    static HELD: Cell<[u32; RANKS]> = const { Cell::new([0; RANKS]) };
}

#[cfg(all(debug_assertions, test, shuttle))]
shuttle::thread_local! {
    static HELD: Cell<[u32; RANKS]> = Cell::new([0; RANKS]);
}

/// Counts a lock as held by this thread.
pub(super) struct Held(#[cfg(debug_assertions)] Rank);

#[cfg(debug_assertions)]
impl Held {
    /// For a lock that the thread is about to wait for.
    pub(super) fn in_order(rank: Rank) -> Self {
        let held = HELD.with(Cell::get);
        let may_repeat = rank == Rank::Lane && held[Rank::PageTable as usize] > 0;
        let later = &held[rank as usize + usize::from(may_repeat)..];
        assert!(
            later.iter().all(|&count| count == 0),
            "a lock of rank {rank:?} is taken out of order; held, by rank: {held:?}"
        );
        Self::in_any_order(rank)
    }

    /// For a lock that was free, which cannot deadlock.
    pub(super) fn in_any_order(rank: Rank) -> Self {
        count(rank, 1);
        Self(rank)
    }
}

#[cfg(debug_assertions)]
impl Drop for Held {
    fn drop(&mut self) {
        count(self.0, -1);
    }
}

#[cfg(debug_assertions)]
fn count(rank: Rank, change: i32) {
    HELD.with(|held| {
        let mut counts = held.get();
        counts[rank as usize] = counts[rank as usize].wrapping_add_signed(change);
        held.set(counts);
    });
}

#[cfg(not(debug_assertions))]
impl Held {
    #[inline]
    pub(super) fn in_order(_: Rank) -> Self {
        Self()
    }

    pub(super) fn in_any_order(_: Rank) -> Self {
        Self()
    }
}

/// To be called before the host waits for the device: that work may wait for any other thread.
pub(crate) fn assert_no_lock_is_held() {
    #[cfg(debug_assertions)]
    {
        let held = HELD.with(Cell::get);
        assert!(
            held[Rank::Sleep as usize + 1..]
                .iter()
                .all(|&count| count == 0),
            "a lock is held across a wait; held, by rank: {held:?}"
        );
    }
}

#[cfg(all(test, debug_assertions, not(shuttle)))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "out of order")]
    fn an_earlier_lock_cannot_be_taken_under_a_later_one() {
        let _lane = Held::in_order(Rank::Lane);
        Held::in_order(Rank::Ledger);
    }

    #[test]
    fn several_lanes_can_be_locked_only_under_the_page_table() {
        drop([Rank::PageTable, Rank::Lane, Rank::Lane].map(Held::in_order));
        let _lane = Held::in_order(Rank::Lane);
        assert!(std::panic::catch_unwind(|| Held::in_order(Rank::Lane)).is_err());
    }

    #[test]
    fn only_the_sleep_lock_may_be_held_across_a_wait() {
        let _sleep = Held::in_order(Rank::Sleep);
        assert_no_lock_is_held();
        let _table = Held::in_order(Rank::PageTable);
        assert!(std::panic::catch_unwind(assert_no_lock_is_held).is_err());
    }
}
