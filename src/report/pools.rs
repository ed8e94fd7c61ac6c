//! A card's figures, pool by pool.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Stats;
use crate::books::Pool;
use crate::card::Card;

/// The pools that hold memory on `card`, largest first.
pub(crate) fn on(card: &Card) -> Vec<(Arc<Pool>, Stats)> {
    let lanes = card.lanes().all();
    let by_id = BTreeMap::from_iter(lanes.iter().map(|lane| (lane.pool().id(), lane.pool())));
    let with_stats = |pool: &Arc<Pool>| (Arc::clone(pool), card.stats(Some(pool)));
    let mut pools = Vec::from_iter(by_id.into_values().map(with_stats));
    pools.retain(|(_, stats)| stats.reserved.current > 0);
    pools.sort_by_key(|(_, stats)| Reverse(stats.reserved.current));
    pools
}
