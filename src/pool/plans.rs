//! The limit that running plans set, beside the program's own.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Card;
use crate::Bytes;
use crate::sync::{Mutex, MutexGuard};

#[derive(Default)]
pub(super) struct Plans {
    /// Changes under the lock. The host's card has none, so a fork never meets that lock.
    running: AtomicUsize,
    allowance: Mutex<Allowance>,
}

/// What they allow together.
#[derive(Default)]
struct Allowance {
    limit: u64,
    /// What the limit becomes at the next shortage.
    cap: u64,
}

impl Plans {
    pub(super) fn limit(&self) -> u64 {
        self.in_force().map_or(u64::MAX, |allowed| allowed.limit)
    }

    fn in_force(&self) -> Option<MutexGuard<'_, Allowance>> {
        let is_running = || self.running.load(Relaxed) > 0;
        (is_running().then(|| self.allowance.lock())).filter(|_| is_running())
    }
}

impl Card {
    /// Holds the card to `peak` more bytes until [`Self::end_plan`], or to `cap` after a shortage.
    #[cfg(feature = "spill")]
    pub(crate) fn begin_plan(&self, peak: u64, cap: u64) {
        let taken = self.taken();
        let mut allowed = self.plans.allowance.lock();
        self.plans.running.fetch_add(1, Relaxed);
        allowed.limit = allowed.limit.max(taken).saturating_add(peak);
        allowed.cap = allowed.cap.max(taken).saturating_add(cap);
    }

    #[cfg(feature = "spill")]
    pub(crate) fn end_plan(&self) {
        let mut allowed = self.plans.allowance.lock();
        if self.plans.running.fetch_sub(1, Relaxed) == 1 {
            *allowed = Allowance::default();
        }
    }

    pub(super) fn can_stretch_limit(&self) -> bool {
        let own = self.limit.load(Relaxed);
        (self.plans.in_force()).is_some_and(|allowed| allowed.limit < allowed.cap.min(own))
    }

    /// Raises the limit to the cap, and says whether that is more.
    pub(super) fn stretch_limit(&self) -> bool {
        if !self.can_stretch_limit() {
            return false;
        }
        let (ordinal, limit) = (self.ordinal(), Bytes(self.limit()));
        log::warn!("GPU {ordinal} needs more than the {limit} that were planned");
        let mut allowed = self.plans.allowance.lock();
        allowed.limit = allowed.cap;
        true
    }
}
