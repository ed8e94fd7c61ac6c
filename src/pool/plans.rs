//! The limit that running plans set, beside the program's own.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Card;
use crate::Bytes;
use crate::sync::Mutex;

#[derive(Default)]
pub(super) struct Plans {
    /// Never set on the host's card, so that a fork cannot meet the lock.
    has_had_any: AtomicBool,
    running: Mutex<BTreeMap<u64, Allowance>>,
}

struct Allowance {
    limit: u64,
    /// What the limit becomes at the next shortage, if that is more.
    cap: u64,
}

impl Plans {
    pub(super) fn limit(&self) -> u64 {
        self.highest(|allowed| allowed.limit).unwrap_or(u64::MAX)
    }

    fn highest(&self, figure: fn(&Allowance) -> u64) -> Option<u64> {
        (self.has_had_any.load(Relaxed)).then(|| self.running.lock().values().map(figure).max())?
    }
}

impl Card {
    /// Holds the card to `peak` more bytes, or to `cap` more after a shortage, until
    /// [`Self::end_plan`] is given the result.
    #[cfg(feature = "spill")]
    pub(crate) fn begin_plan(&self, peak: u64, cap: u64) -> u64 {
        let [limit, cap] = [peak, cap].map(|bytes| self.taken().saturating_add(bytes));
        self.plans.has_had_any.store(true, Relaxed);
        let mut running = self.plans.running.lock();
        let key = running.last_key_value().map_or(0, |(last, _)| last + 1);
        running.insert(key, Allowance { limit, cap });
        key
    }

    #[cfg(feature = "spill")]
    pub(crate) fn end_plan(&self, key: u64) {
        self.plans.running.lock().remove(&key);
    }

    pub(super) fn can_stretch_limit(&self) -> bool {
        let cap = self.plans.highest(|allowed| allowed.cap);
        cap.is_some_and(|cap| self.limit() < cap.min(self.limit.load(Relaxed)))
    }

    /// Raises the limit to the cap, and says whether that is more.
    pub(super) fn stretch_limit(&self) -> bool {
        if !self.can_stretch_limit() {
            return false;
        }
        let (ordinal, limit) = (self.ordinal(), Bytes(self.limit()));
        log::warn!("GPU {ordinal} needs more than the {limit} that were planned");
        for allowed in self.plans.running.lock().values_mut() {
            allowed.limit = allowed.limit.max(allowed.cap);
        }
        true
    }
}
