//! What a card's latest misses have in common.

use std::collections::HashMap;

use super::planner::PagePlan;
use super::tuning::{
    LONG_RUN, LOOP_MEMORY, MAX_REPEATS, MAX_SHARED_REPEATS, REMEMBERED_MISSES, UNSETTLED_REPEATS,
};

#[derive(Default)]
pub(crate) struct History {
    /// How often pages were moved, by the size asked for and the bytes allocated at the time.
    moves: HashMap<(u64, u64), u8>,
    /// The size that pages were last mapped for, and how many times in a row.
    run: (u64, u64),
    /// For how many more moves the pool counts as looping.
    looping: u32,
    /// The loop has gone on moving pages although it was allowed to grow.
    is_unsettled: bool,
    /// The largest block that pages have moved for. Weights, which never move, do not count.
    largest_moved: u64,
}

impl History {
    /// Whether this is a loop that would move the same pages to and fro for ever.
    pub(crate) fn is_thrashing(&self, size: u64, allocated: u64, is_shared: bool) -> bool {
        let most = if is_shared {
            MAX_SHARED_REPEATS
        } else {
            MAX_REPEATS
        };
        let count = self.moves.get(&(size, allocated));
        count.is_some_and(|&count| count >= most)
    }

    /// Whether any of the latest misses was part of a loop.
    pub(crate) fn is_looping(&self) -> bool {
        self.looping > 0
    }

    /// Whether moved pages should return to their origins, since growing has not ended the loop.
    pub(crate) fn is_unsettled(&self) -> bool {
        self.is_unsettled
    }

    pub(crate) fn largest_moved(&self) -> u64 {
        self.largest_moved
    }

    /// Whether to skip a page's last few bytes, so that a long run of blocks that are whole pages
    /// do not each share a page with both neighbours.
    pub(crate) fn is_worth_aligning(&self, size: u64, granule: u64) -> bool {
        let (last, count) = self.run;
        size == last && size.is_multiple_of(granule) && count * size >= LONG_RUN
    }

    pub(crate) fn note(&mut self, size: u64, allocated: u64, plan: &PagePlan) {
        let has_moved = !plan.moved.is_empty() || !plan.traded.is_empty();
        if has_moved || !plan.created.is_empty() {
            let earlier = if self.run.0 == size { self.run.1 } else { 0 };
            self.run = (size, earlier + 1);
        }
        if has_moved {
            self.largest_moved = self.largest_moved.max(size);
            if self.moves.len() == REMEMBERED_MISSES {
                self.moves.clear();
            }
            let count = self.moves.entry((size, allocated)).or_default();
            *count = count.saturating_add(1);
            self.looping = match *count >= MAX_REPEATS {
                true => LOOP_MEMORY,
                false => self.looping.saturating_sub(1),
            };
            self.is_unsettled =
                self.looping > 0 && (self.is_unsettled || *count >= UNSETTLED_REPEATS);
        }
    }
}
