//! What is tried when a card is really full: the cap of a running [plan](crate::plan), and then the program's callback.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::supply::Supply;
use crate::Bytes;
use crate::books::Shortage;
use crate::order::Wait;
use crate::policy::tuning::MAX_RETRIES;
use crate::sync::{Rank, RwLock};

/// Frees memory for a [`Shortage`], and says whether to try again.
type Callback = Arc<dyn Fn(&Shortage) -> bool + Send + Sync>;

pub(crate) struct LastResort {
    callback: RwLock<Option<Callback>>,
    /// How many probes are under way. They are expected to fail, so nothing is tried for them.
    probes: AtomicUsize,
    failures_in_probes: AtomicU64,
}

impl LastResort {
    pub(super) fn new() -> Self {
        Self {
            callback: RwLock::new(Rank::Callback, None),
            probes: AtomicUsize::new(0),
            failures_in_probes: AtomicU64::new(0),
        }
    }

    pub(crate) fn set_callback(&self, callback: Callback) {
        // The old one may own tensors, so it is dropped after the lock.
        let _old = self.callback.write().replace(callback);
    }

    /// Repeats `attempt` while it gives `None` and something can be done about the `shortage`.
    pub(super) fn retry<T>(
        &self,
        supply: &Supply,
        shortage: impl Fn() -> Shortage,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let limit = supply.limit();
        for round in 0..MAX_RETRIES {
            if let Some(outcome) = attempt() {
                return Some(outcome);
            } else if self.is_probing() {
                self.failures_in_probes.fetch_add(1, Relaxed);
                return None;
            } else if limit.is_below_cap() && round == 0 {
                // Raising it is for good, and a prefetch may have held pages only briefly.
                supply.give_way(0, Wait::WhileProgressing);
            } else if limit.is_below_cap() {
                let (device, planned) = (shortage().device, Bytes(limit.bytes()));
                log::warn!("GPU {device} needs more than the {planned} that were planned");
                limit.raise_to_cap();
            } else if !self.call_back(&shortage) {
                return None;
            }
        }
        attempt()
    }

    /// Runs the callback, under no lock, unless it is what asked for the memory.
    fn call_back(&self, shortage: impl Fn() -> Shortage) -> bool {
        thread_local! {
            static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
        }
        let callback = self.callback.read().clone();
        let Some(callback) = callback.filter(|_| !IS_IN_CALLBACK.get()) else {
            return false;
        };
        let shortage = shortage();
        IS_IN_CALLBACK.set(true);
        let retry = catch_unwind(AssertUnwindSafe(|| callback(&shortage)));
        IS_IN_CALLBACK.set(false);
        retry.unwrap_or(false)
    }

    pub(crate) fn is_probing(&self) -> bool {
        self.probes.load(Relaxed) > 0
    }

    pub(super) fn begin_probe(&self) {
        self.probes.fetch_add(1, Relaxed);
    }

    pub(super) fn end_probe(&self) {
        self.probes.fetch_sub(1, Relaxed);
    }

    /// A count that rises whenever an allocation fails during a probe.
    pub(crate) fn failures_in_probes(&self) -> u64 {
        self.failures_in_probes.load(Relaxed)
    }

    pub(super) fn freeze(&self) -> impl Sized {
        self.callback.write()
    }
}
