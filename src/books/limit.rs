//! The most that the process may have of a card.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::sync::{Mutex, Rank};

pub(crate) struct Limit {
    /// The program's own; `u64::MAX` for none.
    own: AtomicU64,
    /// The bytes of the blocks that the driver serves. They count against the limit too.
    external: AtomicU64,
    /// Never set on the host's card, so that a fork cannot meet the next lock.
    has_had_plans: AtomicBool,
    /// A running [plan](crate::plan) holds the card to what was planned.
    plans: Mutex<BTreeMap<u64, Allowance>>,
}

struct Allowance {
    limit: u64,
    /// What the limit becomes at the next shortage, if that is more.
    cap: u64,
}

impl Limit {
    pub(crate) fn new(bytes: u64) -> Self {
        Self {
            own: AtomicU64::new(bytes),
            external: AtomicU64::new(0),
            has_had_plans: AtomicBool::new(false),
            plans: Mutex::new(Rank::Leaf, BTreeMap::new()),
        }
    }

    /// `u64::MAX` if there is none.
    pub(crate) fn bytes(&self) -> u64 {
        let planned = self.highest(|plan| plan.limit).unwrap_or(u64::MAX);
        self.own.load(Relaxed).min(planned)
    }

    pub(crate) fn set(&self, bytes: u64) {
        self.own.store(bytes, Relaxed);
    }

    pub(crate) fn external(&self) -> u64 {
        self.external.load(Relaxed)
    }

    pub(crate) fn add_external(&self, bytes: u64) {
        self.external.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn remove_external(&self, bytes: u64) {
        self.external.fetch_sub(bytes, Relaxed);
    }

    /// Holds the card to `limit`, or to `cap` after a shortage, until [`Self::end_plan`] is given
    /// the result.
    #[cfg(feature = "spill")]
    pub(crate) fn begin_plan(&self, limit: u64, cap: u64) -> u64 {
        self.has_had_plans.store(true, Relaxed);
        let mut plans = self.plans.lock();
        let key = plans.last_key_value().map_or(0, |(last, _)| last + 1);
        plans.insert(key, Allowance { limit, cap });
        key
    }

    #[cfg(feature = "spill")]
    pub(crate) fn end_plan(&self, key: u64) {
        self.plans.lock().remove(&key);
    }

    pub(crate) fn is_below_cap(&self) -> bool {
        let cap = self.highest(|plan| plan.cap);
        cap.is_some_and(|cap| self.bytes() < cap.min(self.own.load(Relaxed)))
    }

    pub(crate) fn raise_to_cap(&self) {
        for plan in self.plans.lock().values_mut() {
            plan.limit = plan.limit.max(plan.cap);
        }
    }

    fn highest(&self, figure: fn(&Allowance) -> u64) -> Option<u64> {
        (self.has_had_plans.load(Relaxed)).then(|| self.plans.lock().values().map(figure).max())?
    }
}
