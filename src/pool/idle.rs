//! Gives back memory that has not been needed for a while.
//!
//! It goes by amount, not by page: a busy lane reuses whichever free block fits best, so all of
//! its pages may look fresh although it never needs half of them at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::release::Rounding;
use super::{Card, Patience};

impl Card {
    /// Releases from each pool as much as has stayed cached all the time since the last call.
    pub(crate) fn release_unneeded(&self) {
        let mut unneeded = BTreeMap::new();
        for lane in self.lanes().iter() {
            let mut cache = lane.lock();
            let cached = cache.levels().cached;
            let bytes = std::mem::replace(&mut cache.least_cached, cached).min(cached);
            let entry = unneeded.entry(lane.pool.id());
            entry.or_insert((Arc::clone(&lane.pool), 0)).1 += bytes;
        }
        for (pool, bytes) in unneeded.into_values() {
            if bytes < self.abilities().granule {
                continue;
            }
            let keep = self.book(Some(&pool)).reserved.saturating_sub(bytes);
            // What stays is tried again next time.
            let released = self.release(Some(&pool), keep, Patience::Brief, Rounding::Down);
            if released.is_ok_and(|bytes| bytes > 0) {
                self.forget_high_water(Some(&pool));
            }
        }
    }
}
