//! Allocations that are made only to see what fits. They leave no mark on peaks or failures.

use std::sync::Arc;

use super::Card;
use crate::books::{Figures, Pool};

/// Every allocation on the card is such a one until this is dropped.
pub(crate) struct Probing<'a> {
    card: &'a Card,
    card_before: Figures,
    pools_before: Vec<(Arc<Pool>, Figures)>,
}

impl<'a> Probing<'a> {
    pub(crate) fn begin(card: &'a Card) -> Self {
        card.last_resort.begin_probe();
        let with_figures = |pool: &Arc<Pool>| (Arc::clone(pool), card.lanes().figures(Some(pool)));
        Self {
            card,
            card_before: card.lanes().figures(None),
            pools_before: pools(card).iter().map(with_figures).collect(),
        }
    }

    /// The pools that the work may have used.
    pub(crate) fn pools(&self) -> Vec<Arc<Pool>> {
        pools(self.card)
    }

    /// Those of the card, and of each pool.
    pub(crate) fn reset_peaks(&self) {
        self.card.reset_peaks(None);
        (pools(self.card).iter()).for_each(|pool| self.card.reset_peaks(Some(pool)));
    }

    /// Each pool, and the bytes that it had reserved at the start.
    pub(crate) fn reserved_before(&self) -> impl Iterator<Item = (&Arc<Pool>, u64)> {
        (self.pools_before.iter()).map(|(pool, figures)| (pool, figures.reserved()))
    }
}

impl Drop for Probing<'_> {
    fn drop(&mut self) {
        self.card.lanes().with_ledger(|ledger, lanes| {
            for (pool, before) in self.pools_before.iter().filter(|(p, _)| !p.is_retired()) {
                ledger.restore_peaks(lanes, Some(pool), before);
            }
            ledger.restore_peaks(lanes, None, &self.card_before);
        });
        self.card.last_resort.end_probe();
    }
}

/// Those that have lanes, and the default one.
fn pools(card: &Card) -> Vec<Arc<Pool>> {
    let lanes = card.lanes().all();
    let pools = lanes.iter().map(|lane| lane.pool());
    let mut pools: Vec<_> = pools.chain([card.default_pool()]).cloned().collect();
    pools.sort_unstable_by_key(|pool| pool.id());
    pools.dedup_by_key(|pool| pool.id());
    pools
}
