//! Keeps idle pages from starving what allocates behind tallow's back: cuBLAS, modules, NCCL.
//!
//! Nothing tells tallow when a library has used the headroom, so it keeps asking the driver.
//! [`Refill`] decides what to do about the answers.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::supply::Supply;
use crate::Size;
use crate::backend::Outcome;
use crate::order::Wait;
use crate::policy::tuning::{
    HEADROOM_SHARE, MAX_HEADROOM, NEAR_HEADROOM, QUERIES_AT_FREES, QUERIES_AT_WAITS,
};
use crate::policy::{QueryRate, Refill};
use crate::sync::{Mutex, Rank};

pub(super) struct Headroom {
    bytes: u64,
    /// Less than `bytes` was free at the last query.
    is_crowded: AtomicBool,
    /// What the driver had free then, and how much of that the limit allowed.
    last_free: AtomicU64,
    last_room: AtomicU64,
    policy: Mutex<(Refill, QueryRate)>,
}

impl Headroom {
    pub(super) fn new(size: Option<Size>, capacity: u64) -> Self {
        let default = MAX_HEADROOM.min(capacity / HEADROOM_SHARE);
        let bytes = size.map_or(default, |size| size.of(capacity));
        Self {
            bytes,
            is_crowded: AtomicBool::new(false),
            last_free: AtomicU64::new(capacity),
            last_room: AtomicU64::new(capacity),
            policy: Mutex::new(Rank::Headroom, (Refill::new(bytes), QueryRate::default())),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn last_free(&self) -> u64 {
        self.last_free.load(Relaxed)
    }

    pub(super) fn last_room(&self) -> u64 {
        self.last_room.load(Relaxed)
    }

    /// To be called after pages were created, with what the driver then has `free`.
    pub(super) fn note_growth(&self, supply: &Supply, free: Outcome<u64>) {
        if self.note(supply, free, Refill::note_growth) {
            supply.lanes().request_chores();
        }
    }

    /// Finds out whether others have taken memory.
    pub(super) fn query(&self, supply: &Supply) {
        self.note(supply, supply.free_bytes(), Refill::note_query);
    }

    /// Like [`Self::query`], unless that has been done too often. For the program's waits.
    pub(super) fn query_at_wait(&self, supply: &Supply) {
        if self.bytes > 0 && self.policy.lock().1.allow(Instant::now(), QUERIES_AT_WAITS) {
            self.query(supply);
        }
    }

    /// The same for frees, which ask only while the card is nearly full.
    pub(super) fn query_at_free(&self, supply: &Supply) {
        let is_near = self.last_free() / NEAR_HEADROOM < self.bytes;
        if is_near && self.policy.lock().1.allow(Instant::now(), QUERIES_AT_FREES) {
            self.query(supply);
        }
    }

    /// Gives idle pages back if the card is crowded. If it still is, returns after how many freed
    /// bytes to try again.
    pub(super) fn restore(&self, supply: &Supply, wait: Wait) -> Option<u64> {
        if !self.is_crowded.load(Relaxed) {
            return None;
        }
        let figures = supply.lanes().figures(None);
        let cached = figures.levels().cached;
        let (target, retry_after, wait) = {
            let (refill, _) = &*self.policy.lock();
            let wait = if refill.may_wait() { wait } else { Wait::Never };
            let wait = refill.is_due(figures.reserved(), cached).then_some(wait);
            (refill.target(), refill.retry_after(cached), wait)
        };
        if let Some(wait) = wait {
            let released = supply.trim(None, target, wait).unwrap_or(0);
            (self.policy.lock().0).note_attempt(released, wait == Wait::Briefly);
        }
        let is_crowded = supply.lanes().reserved(None) > target;
        self.is_crowded.store(is_crowded, Relaxed);
        is_crowded.then_some(retry_after)
    }

    pub(super) fn freeze(&self) -> impl Sized {
        self.policy.lock()
    }

    /// Tells the policy what is `free`, and says whether the card is crowded.
    fn note(
        &self,
        supply: &Supply,
        free: Outcome<u64>,
        tell: fn(&mut Refill, u64, u64, u64) -> bool,
    ) -> bool {
        let Ok(free) = free else {
            return false;
        };
        let reserved = supply.lanes().reserved(None);
        let others = supply.properties().capacity.saturating_sub(free + reserved);
        self.last_free.store(free, Relaxed);
        self.last_room
            .store(supply.available_with(free, 0), Relaxed);
        let (refill, _) = &mut *self.policy.lock();
        let is_crowded = tell(refill, free, reserved, others);
        self.is_crowded.store(is_crowded, Relaxed);
        is_crowded
    }
}
