//! The room that work needs beside its blocks, if it is to be repeated.
//!
//! A run on an empty cache gets pages that were cut for its own blocks. Later runs get those pages
//! in another order, and strand more bytes on some of them, by an amount that differs each time.
//! No number of trials finds the worst, so a margin stands for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::books::Pool;
use crate::card::Card;
use crate::heap::Request;
use crate::order::Timeline;

/// A lane's last page of small blocks and its last page of large ones are both partly empty.
pub(super) const PARTLY_USED_PAGES: u64 = 2;
/// The margin is this many times the most bytes that a run has reserved and not used.
const WASTE_FACTOR: u64 = 4;
/// But that is mostly slack, which a full card does without. So it is at most this share of
/// what the work allocates,
const SHARE_OF_WORK: u64 = 32;
/// and this many pages, since small work strands a larger share.
const EXTRA_PAGES: u64 = 16;

/// The margin of each pool, by its id.
#[derive(Default)]
pub(super) struct Margin(BTreeMap<u64, Usage>);

/// The most that any run has shown of a pool.
struct Usage {
    pool: Arc<Pool>,
    work: u64,
    /// Reserved and not allocated, at the peak, beyond mere rounding.
    waste: u64,
}

impl Margin {
    /// Takes in a run that began with the peaks reset.
    pub(super) fn learn(&mut self, card: &Card, pools: Vec<Arc<Pool>>) {
        let rounding = PARTLY_USED_PAGES * card.properties().granule;
        for pool in pools {
            let stats = card.stats(Some(&pool));
            let (allocated, reserved) = (stats.allocated, stats.reserved);
            if allocated.peak == allocated.current {
                continue;
            }
            let usage = self.0.entry(pool.id()).or_insert(Usage {
                pool,
                work: 0,
                waste: 0,
            });
            let waste = reserved.peak.saturating_sub(allocated.peak + rounding);
            usage.work = usage.work.max(allocated.peak - allocated.current);
            usage.waste = usage.waste.max(waste);
        }
    }

    pub(super) fn bytes(&self, card: &Card) -> u64 {
        self.0.values().map(|usage| usage.margin(card)).sum()
    }

    /// Takes the margin from the card, and from each pool's limit. `None` if there is no room for it.
    pub(super) fn reserve<'a>(&self, card: &'a Card) -> Option<Reserve<'a>> {
        let mut reserve = Reserve {
            card,
            pool: Pool::new("probe's margin"),
            block: None,
            limits: Vec::new(),
        };
        if let Some(request) = Request::new(self.bytes(card), 0) {
            // No kernel ever uses the block.
            let lane = card.lanes().open(&reserve.pool, &Timeline::immediate());
            reserve.block = Some(card.allocate_quietly(&lane, request)?);
        }
        for usage in self
            .0
            .values()
            .filter(|usage| usage.pool.limit() < u64::MAX)
        {
            let limit = usage.pool.limit();
            reserve.limits.push((Arc::clone(&usage.pool), limit));
            usage
                .pool
                .set_limit(limit.saturating_sub(usage.margin(card)));
        }
        Some(reserve)
    }
}

impl Usage {
    fn margin(&self, card: &Card) -> u64 {
        let page = card.properties().granule;
        let most = self.work / SHARE_OF_WORK + EXTRA_PAGES * page;
        (WASTE_FACTOR * self.waste).min(most).next_multiple_of(page)
    }
}

/// A margin that the work cannot have until this is dropped.
pub(super) struct Reserve<'a> {
    card: &'a Card,
    pool: Arc<Pool>,
    block: Option<u64>,
    /// The limits that were lowered, as they were.
    limits: Vec<(Arc<Pool>, u64)>,
}

impl Drop for Reserve<'_> {
    fn drop(&mut self) {
        for (pool, limit) in &self.limits {
            pool.set_limit(*limit);
        }
        if let Some(block) = self.block {
            self.card.free(block, &[], &[]);
        }
        self.card.retire(&self.pool);
    }
}
