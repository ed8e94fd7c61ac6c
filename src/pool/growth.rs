//! Chooses between new pages and moved ones, and how large new ones are. Pure arithmetic.
//!
//! The driver charges by the page, hardly by the byte, which speaks for large pages. But one live
//! block pins its whole page, which speaks for small ones. So a page is never larger than the
//! block that it is made for, and the page that two blocks will share is as small as can be.

use std::collections::HashMap;

use super::survey::IdlePage;
use crate::Size;

pub(super) const MAX_PAGE: u64 = 128 << 20;
/// A page is at most this share of its pool, so that pinning one costs little.
const PAGES_PER_POOL: u64 = 64;
/// And this share of the room that is left, so that a full card is made of small pages.
const PAGES_PER_ROOM: u64 = 256;
/// Pages halve for each percent of the pool that is stranded on them, up to this often.
const MAX_HALVINGS: u64 = 3;
/// Below this, moving pages is not worth its calls.
const MIN_SLACK: u64 = 16 << 20;
/// So many small pages are worth trading for one large one, which then moves with one call.
const WORTH_TRADING: u64 = 4;
/// A situation in which pages have been moved this often grows the pool instead.
const MAX_REPEATS: u8 = 6;
/// The same where streams share the pool. There growth tends towards a whole cache for each.
const MAX_SHARED_REPEATS: u8 = 48;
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
    /// Bytes that may be created for pages that cannot be released until their work has ended.
    pub(super) advance: u64,
    /// Whether a new page costs no more than a moved one.
    pub(super) may_trade: bool,
    pub(super) max_page: u64,
    pub(super) granule: u64,
}

impl Budget {
    /// For a pool that has `reserved` bytes, and needs or has needed `high_water` at once.
    pub(super) fn new(
        slack: Size,
        high_water: u64,
        reserved: u64,
        stranded: u64,
        room: u64,
        granule: u64,
    ) -> Self {
        let allowed = high_water.saturating_add(slack.of(high_water).max(MIN_SLACK));
        let max_page = MAX_PAGE
            .min(high_water / PAGES_PER_POOL)
            .min(room / PAGES_PER_ROOM);
        let percent_stranded = stranded.saturating_sub(MIN_SLACK) * 100 / high_water;
        let max_page = max_page >> percent_stranded.min(MAX_HALVINGS);
        let max_page = (max_page / granule).max(1) * granule;
        Self {
            slack: allowed.saturating_sub(reserved).min(room),
            room,
            advance: max_page,
            may_trade: true,
            max_page,
            granule,
        }
    }

    fn in_pages(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(self.granule)
    }
}

/// What to map after a window: the moved pages, then the new ones.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Filling {
    /// Indices of idle pages.
    pub(super) moved: Vec<usize>,
    /// Sizes of new pages.
    pub(super) created: Vec<u64>,
    /// Indices of idle pages that go back to the driver to pay for new ones.
    pub(super) traded: Vec<usize>,
}

/// Covers `lacking` bytes with new pages and with those of `idle` whose indices are `spare`.
pub(super) fn fill(
    lacking: u64,
    idle: &[IdlePage],
    spare: impl Iterator<Item = usize>,
    budget: Budget,
) -> Option<Filling> {
    let mut spare: Vec<_> = spare.map(|index| (idle[index].size(), index)).collect();
    spare.sort_unstable();
    let (mut moved, mut rest) = (Vec::new(), lacking);
    while budget.in_pages(rest) > budget.slack && !spare.is_empty() {
        let (size, index) = take_nearest(&mut spare, budget.in_pages(rest));
        moved.push(index);
        rest = rest.saturating_sub(size);
    }
    let room_left = budget.room.checked_sub(budget.in_pages(rest))?;

    let traded = take_misfits(
        &mut moved,
        idle,
        lacking,
        Budget {
            room: room_left,
            ..budget
        },
    );
    let moved_bytes = moved.iter().map(|&index| idle[index].size()).sum();
    // Large pages pay off by moving, and only those that replace others have shown that they will.
    let max_page = if traded.is_empty() {
        budget.max_page / 2
    } else {
        budget.max_page
    };
    let max_page = (max_page / budget.granule).max(1) * budget.granule;
    let created = cut(
        lacking.saturating_sub(moved_bytes),
        Budget { max_page, ..budget },
    );
    Some(Filling {
        moved,
        created,
        traded,
    })
}

/// Takes from `moved` the pages that are far too small or too large for the pool as it is now.
/// Releasing a page costs about as much as moving it, so this is the moment to cut them anew.
fn take_misfits(
    moved: &mut Vec<usize>,
    idle: &[IdlePage],
    lacking: u64,
    budget: Budget,
) -> Vec<usize> {
    let mut advance = budget.advance.min(budget.room);
    let is_too_large = |index: usize| idle[index].size() > 2 * budget.max_page;
    let misfits = moved.extract_if(.., |&mut index| {
        let page = &idle[index];
        let is_misfit =
            is_too_large(index) || page.size() * WORTH_TRADING <= budget.max_page.min(lacking);
        let cost = if page.is_finished { 0 } else { page.size() };
        let is_taken = budget.may_trade && is_misfit && cost <= advance;
        advance -= if is_taken { cost } else { 0 };
        is_taken
    });
    let mut misfits: Vec<_> = misfits.collect();
    if (misfits.len() as u64) < WORTH_TRADING && !misfits.iter().any(|&index| is_too_large(index)) {
        moved.append(&mut misfits);
    }
    misfits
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
    /// How often pages were moved, by the size asked for and the bytes allocated at the time.
    situations: HashMap<(u64, u64), u8>,
    /// The size that pages were last mapped for, and how many times in a row.
    run: (u64, u64),
}

impl Repeats {
    /// Whether this is a loop that would move the same pages to and fro for ever.
    pub(super) fn is_thrashing(&self, size: u64, allocated: u64, is_shared: bool) -> bool {
        let most = if is_shared {
            MAX_SHARED_REPEATS
        } else {
            MAX_REPEATS
        };
        self.situations
            .get(&(size, allocated))
            .is_some_and(|&count| count >= most)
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
        if filling.moved.is_empty() && filling.traded.is_empty() {
            return;
        }
        if self.situations.len() == MAX_SITUATIONS {
            self.situations.clear();
        }
        let count = self.situations.entry((size, allocated)).or_default();
        *count = count.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Budget = Budget {
        may_trade: true,
        slack: 0,
        room: 1000,
        advance: 0,
        max_page: 40,
        granule: 2,
    };

    fn fill_from(
        lacking: u64,
        sizes: &[u64],
        is_finished: bool,
        budget: Budget,
    ) -> Option<Filling> {
        let idle: Vec<_> = sizes
            .iter()
            .map(|&size| IdlePage::of_size(size, is_finished))
            .collect();
        fill(lacking, &idle, 0..idle.len(), budget)
    }

    #[test]
    fn new_pages_are_even_and_the_shared_one_is_a_granule() {
        assert_eq!(cut(87, BUDGET), [28, 28, 30, 2]);
        assert_eq!(cut(80, BUDGET), [40, 40]);
    }

    #[test]
    fn pages_move_only_for_what_the_slack_does_not_cover() {
        let filling = fill_from(
            70,
            &[20, 40, 20],
            true,
            Budget {
                slack: 10,
                ..BUDGET
            },
        )
        .unwrap();
        assert_eq!((filling.moved, filling.created), (vec![1, 2], vec![10]));
        assert_eq!(
            fill_from(70, &[20], true, Budget { room: 48, ..BUDGET }),
            None
        );
    }

    #[test]
    fn small_pages_are_traded_as_far_as_they_can_be_released_or_advanced() {
        let filling = fill_from(40, &[4; 10], true, BUDGET).unwrap();
        assert_eq!((filling.traded.len(), filling.created), (10, vec![40]));
        assert_eq!(
            fill_from(40, &[4; 10], false, BUDGET).unwrap().moved.len(),
            10
        );
        let filling = fill_from(
            40,
            &[4; 10],
            false,
            Budget {
                advance: 24,
                ..BUDGET
            },
        )
        .unwrap();
        assert_eq!((filling.moved.len(), filling.created), (4, vec![24]));
    }
}
