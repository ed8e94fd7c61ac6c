//! Chooses between new pages and moved ones, and how large new ones are. Pure arithmetic.
//!
//! The driver charges by the page, hardly by the byte, which speaks for large pages. But one live
//! block pins its whole page, which speaks for small ones. So a page is never larger than the
//! block that it is made for, and the page that two blocks will share is as small as can be.

use std::collections::HashMap;

use crate::Size;

const MAX_PAGE: u64 = 64 << 20;
/// A page is at most this share of its pool, so that pinning one costs little.
const PAGES_PER_POOL: u64 = 64;
/// And this share of the room that is left, so that a full card is made of small pages.
const PAGES_PER_ROOM: u64 = 64;
/// Below this, moving pages is not worth its calls.
const MIN_SLACK: u64 = 16 << 20;
/// A miss that has moved pages this often in the same situation grows the pool instead.
const MAX_REPEATS: u8 = 3;
const MAX_SITUATIONS: usize = 4096;
/// Skipping part of a granule wastes under 1% of this.
const LONG_RUN: u64 = 256 << 20;

/// How far a miss may grow its pool.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    /// Bytes that may be created although idle pages could be moved instead.
    pub(super) slack: u64,
    /// Bytes that can be created at all.
    pub(super) room: u64,
    pub(super) max_page: u64,
    pub(super) granule: u64,
}

impl Budget {
    /// For a pool that has `reserved` bytes, and needs or has needed `high_water` at once.
    pub(super) fn new(
        slack: Size,
        high_water: u64,
        reserved: u64,
        room: u64,
        granule: u64,
    ) -> Self {
        let allowed = high_water.saturating_add(slack.of(high_water).max(MIN_SLACK));
        let max_page = MAX_PAGE
            .min(high_water / PAGES_PER_POOL)
            .min(room / PAGES_PER_ROOM);
        Self {
            slack: allowed.saturating_sub(reserved).min(room),
            room,
            max_page: (max_page / granule).max(1) * granule,
            granule,
        }
    }
}

/// What to map after a window, in this order.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Filling {
    /// Indices of idle pages.
    pub(super) moved: Vec<usize>,
    /// Sizes of new pages.
    pub(super) created: Vec<u64>,
}

/// Covers `lacking` bytes with new pages and with the `spare` idle ones, given as size and index.
pub(super) fn fill(lacking: u64, mut spare: Vec<(u64, usize)>, budget: Budget) -> Option<Filling> {
    let in_pages = |bytes: u64| bytes.next_multiple_of(budget.granule);
    let mut filling = Filling::default();
    let mut lacking = lacking;
    spare.sort_unstable();
    while in_pages(lacking) > budget.slack && !spare.is_empty() {
        let (size, index) = take_nearest(&mut spare, in_pages(lacking));
        filling.moved.push(index);
        lacking = lacking.saturating_sub(size);
    }
    if in_pages(lacking) > budget.room {
        return None;
    }
    filling.created = cut(lacking, budget);
    Some(filling)
}

/// Takes from `pages`, which are in order of size, the largest of at most `bytes`, which makes for
/// few calls, or else the smallest, which overshoots least.
pub(super) fn take_nearest(pages: &mut Vec<(u64, usize)>, bytes: u64) -> (u64, usize) {
    let fitting = pages.partition_point(|&(size, _)| size <= bytes);
    pages.remove(fitting.saturating_sub(1))
}

/// Pages for `bytes`: equal ones that the block fills, and a granule for what is left over.
fn cut(
    bytes: u64,
    Budget {
        max_page, granule, ..
    }: Budget,
) -> Vec<u64> {
    let granules = bytes / granule;
    let count = granules.div_ceil(max_page / granule);
    let filled = (0..count).map(|page| (granules + page) / count * granule);
    filled
        .chain((!bytes.is_multiple_of(granule)).then_some(granule))
        .collect()
}

/// What the latest misses have in common.
#[derive(Default)]
pub(super) struct Repeats {
    /// How often pages were moved for a size, with so many bytes allocated.
    moves: HashMap<(u64, u64), u8>,
    /// The size that pages were last mapped for, and how many times in a row.
    run: (u64, u64),
}

impl Repeats {
    /// Whether this is a loop that would move the same pages to and fro for ever.
    pub(super) fn is_thrashing(&self, size: u64, allocated: u64) -> bool {
        self.moves
            .get(&(size, allocated))
            .is_some_and(|&count| count >= MAX_REPEATS)
    }

    /// Whether to skip a page's last few bytes, so that a long run of blocks that are whole pages
    /// do not each share a page with both neighbours.
    pub(super) fn is_worth_aligning(&self, size: u64, granule: u64) -> bool {
        let (last, count) = self.run;
        size == last && size.is_multiple_of(granule) && count * size >= LONG_RUN
    }

    pub(super) fn note(&mut self, size: u64, allocated: u64, filling: &Filling) {
        if *filling == Filling::default() {
            return;
        }
        self.run = (
            size,
            if self.run.0 == size {
                self.run.1 + 1
            } else {
                1
            },
        );
        if !filling.moved.is_empty() {
            if self.moves.len() == MAX_SITUATIONS {
                self.moves.clear();
            }
            let count = self.moves.entry((size, allocated)).or_default();
            *count = count.saturating_add(1);
        }
    }
}
