//! Chooses between new pages and moved ones, and how large new ones are.
//!
//! The driver charges by the page, hardly by the byte, which speaks for large pages. But one live
//! block pins its whole page, which speaks for small ones. So a page is never larger than the
//! block that it is made for, and the page that two blocks will share is as small as can be.

use super::tuning::{
    LOOP_PAGE_FACTOR, LOOP_PERCENT_PER_HALVING, LOOP_SLACK_SHARE, MAX_HALVINGS, MAX_PAGE,
    MAX_PAGE_BY_BLOCK, MIN_SLACK, OVERSIZED, PAGES_BY_BLOCK_PER_ROOM, PAGES_PER_BLOCK,
    PAGES_PER_POOL, PAGES_PER_ROOM, RUN_AHEAD_SHARE, UNMOVABLE_SLACK_SHARE, UNPROVEN_PAGE_SHARE,
    WORTH_TRADING,
};
use super::view::IdlePage;
use crate::Size;

/// How far a miss may grow its pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// Bytes that may be created although idle pages could be moved instead.
    slack: u64,
    /// Bytes that may be created although other streams will soon have finished with theirs.
    near_peak: u64,
    /// Bytes that can be created at all.
    room: u64,
    /// Bytes that may be created to replace pages whose release must wait for queued work.
    overdraft: u64,
    may_trade: bool,
    /// The size of a page that replaces others, and of one that only grows the pool.
    max_page: u64,
    max_unproven_page: u64,
    granule: u64,
}

/// The state of a pool at a miss.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Situation {
    /// The most bytes that it has needed at once, with this request.
    pub(crate) high_water: u64,
    pub(crate) reserved: u64,
    /// This request, or a larger one that pages have moved for.
    pub(crate) largest_block: u64,
    /// The bytes of the pool that it is going to be merged with. Its pages are made to suit both.
    pub(crate) merges_with: u64,
    /// Free, on pages that are partly in use.
    pub(crate) stranded: u64,
    /// What the card and the limits allow it to grow by.
    pub(crate) room: u64,
    /// Whether a new page costs no more than a moved one.
    pub(crate) may_trade: bool,
    /// Whether pages that were traded earlier have yet to be released.
    pub(crate) has_pages_leaving: bool,
    /// Whether pages can be mapped at other addresses.
    pub(crate) can_move_pages: bool,
    /// Whether this miss is part of a loop that keeps moving the same pages to and fro.
    pub(crate) is_thrashing: bool,
    /// Whether any recent one was.
    pub(crate) is_looping: bool,
}

impl Situation {
    /// How large a new page may be, if it gets this `share` of what the pool and the room allow.
    fn page_size(self, share: u64, granule: u64) -> u64 {
        let by_pool = (self.high_water + self.merges_with) * self.page_factor() / PAGES_PER_POOL;
        let by_block = self.largest_block.min(self.high_water) / PAGES_PER_BLOCK;
        let by_block = by_block.min(self.room / PAGES_BY_BLOCK_PER_ROOM);
        let size = (by_pool.min(MAX_PAGE) / share)
            .max(by_block.min(MAX_PAGE_BY_BLOCK))
            .min(self.room / PAGES_PER_ROOM / share);
        let percent_stranded = self.stranded.saturating_sub(MIN_SLACK) * 100 / self.high_water;
        let halvings = match self.is_looping {
            true => percent_stranded / LOOP_PERCENT_PER_HALVING,
            false => percent_stranded,
        };
        ((size >> halvings.min(MAX_HALVINGS)) / granule).max(1) * granule
    }

    fn page_factor(self) -> u64 {
        if self.is_looping { LOOP_PAGE_FACTOR } else { 1 }
    }
}

impl Budget {
    pub(crate) fn new(slack: Size, granule: u64, situation: Situation) -> Self {
        let Situation {
            high_water, room, ..
        } = situation;
        let extra = match situation {
            Situation {
                can_move_pages: false,
                ..
            } => high_water / UNMOVABLE_SLACK_SHARE,
            Situation {
                is_thrashing: true, ..
            } => high_water / LOOP_SLACK_SHARE,
            _ => 0,
        };
        let allowed = high_water.saturating_add(slack.of(high_water).max(extra).max(MIN_SLACK));
        let max_page = situation.page_size(1, granule);
        let near_peak = allowed.max(high_water + high_water / RUN_AHEAD_SHARE);
        Self {
            near_peak: near_peak.saturating_sub(situation.reserved),
            slack: allowed.saturating_sub(situation.reserved).min(room),
            room,
            overdraft: if situation.has_pages_leaving {
                0
            } else {
                (max_page / situation.page_factor()).min(high_water / PAGES_PER_POOL)
            },
            may_trade: situation.may_trade,
            max_page,
            max_unproven_page: situation.page_size(UNPROVEN_PAGE_SHARE, granule),
            granule,
        }
    }

    pub(crate) fn room(&self) -> u64 {
        self.room
    }

    pub(super) fn near_peak(&self) -> u64 {
        self.near_peak
    }

    pub(super) fn slack(&self) -> u64 {
        self.slack
    }

    /// How many idle bytes should go back to the driver to pay for a new page of `size`.
    pub(super) fn bytes_to_trade(&self, size: u64) -> u64 {
        size.saturating_sub(self.slack) * u64::from(self.may_trade)
    }

    fn in_pages(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(self.granule)
    }
}

/// Pages for unmapped addresses: the moved ones, then the new ones.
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
    let max_page = if traded.is_empty() {
        budget.max_unproven_page
    } else {
        budget.max_page
    };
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
    let mut overdraft = budget.overdraft.min(budget.room);
    let is_too_large = |index: usize| idle[index].size() > OVERSIZED * budget.max_page;
    let misfits = moved.extract_if(.., |&mut index| {
        let page = &idle[index];
        let is_misfit =
            is_too_large(index) || page.size() * WORTH_TRADING <= budget.max_page.min(lacking);
        let cost = if page.is_finished { 0 } else { page.size() };
        let is_taken = budget.may_trade && is_misfit && cost <= overdraft;
        overdraft -= if is_taken { cost } else { 0 };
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

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Budget = Budget {
        may_trade: true,
        slack: 0,
        near_peak: 0,
        room: 1000,
        overdraft: 0,
        max_page: 40,
        max_unproven_page: 20,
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
    fn a_pool_of_few_large_blocks_has_large_pages_unless_its_card_is_full() {
        const MIB: u64 = 1 << 20;
        let size = |largest_block: u64, room: u64| {
            let pool = Situation {
                high_water: 512 * MIB,
                largest_block: largest_block * MIB,
                room: room * MIB,
                ..Situation::default()
            };
            pool.page_size(1, 2 * MIB) / MIB
        };
        let roomy = [16, 128, 512].map(|block| size(block, 1 << 16));
        assert_eq!((roomy, size(512, 1024)), ([8, 16, 32], 4));
    }

    #[test]
    fn new_pages_are_equal_and_the_remainder_gets_one_granule() {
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
    fn unfinished_small_pages_are_traded_only_within_the_overdraft() {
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
                overdraft: 24,
                ..BUDGET
            },
        )
        .unwrap();
        assert_eq!((filling.moved.len(), filling.created), (4, vec![24]));
    }
}
