//! What the program has done with the driver's own pools.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::watched::{Generation, Watched};
use crate::backend::cuda::MAX_DEVICES;
use crate::card::Card;
use crate::sync::Rank;

pub(super) struct DriverPools {
    /// The devices for which the program has made a pool of its own current, each with that pool.
    /// tallow stands in only for a device's default pool.
    current: Watched<BTreeMap<i32, usize>>,
    /// For each device, the bytes that its default pool would have kept at the last wait.
    kept: [AtomicU64; MAX_DEVICES],
}

impl DriverPools {
    pub(super) fn new(generation: &Arc<Generation>) -> Self {
        Self {
            current: Watched::new(Rank::Registry, generation),
            kept: [const { AtomicU64::new(0) }; MAX_DEVICES],
        }
    }

    pub(super) fn uses_default(&self, device: i32) -> bool {
        !self.current.read().contains_key(&device)
    }

    /// `None` for the default pool.
    pub(super) fn set_current(&self, device: i32, pool: Option<usize>) {
        self.current.update(|current| match pool {
            Some(pool) => current.insert(device, pool),
            None => current.remove(&device),
        });
    }

    /// To be called when `pool` has been destroyed. Its device goes back to the default pool.
    pub(super) fn forget(&self, pool: usize) {
        (self.current).update(|current| current.retain(|_, own| *own != pool));
    }

    /// What the default pool would hold by now, had it served the program in place of `card`.
    pub(super) fn would_hold(&self, card: &Card) -> u64 {
        (card.lanes().recent_peak()).max(self.kept[card.ordinal()].load(Relaxed))
    }

    /// To be called where the default pool would have given back all but `bytes`.
    pub(super) fn would_keep(&self, card: &Card, bytes: u64) {
        let kept = &self.kept[card.ordinal()];
        let held = card.lanes().take_recent_peak().max(kept.load(Relaxed));
        kept.store(held.min(bytes), Relaxed);
    }
}
