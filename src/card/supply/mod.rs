//! What a card has, and how much more it can get.

mod release;

use std::slice;
use std::sync::Arc;

use crate::backend::{Backend, Memory, Outcome, Properties};
use crate::books::{Limit, Pool};
use crate::lanes::{Lane, Lanes};
use crate::pages::{IdlePages, Mapper, Pages};

pub(crate) struct Supply {
    lanes: Lanes,
    pages: Pages,
    limit: Limit,
}

impl Supply {
    pub(super) fn new(ordinal: usize, backend: impl Backend + 'static, limit: u64) -> Self {
        Self {
            lanes: Lanes::new(ordinal, backend.properties().granule),
            pages: Pages::new(backend),
            limit: Limit::new(limit),
        }
    }

    #[inline]
    pub(super) fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    pub(crate) fn pages(&self) -> &Pages {
        &self.pages
    }

    pub(crate) fn limit(&self) -> &Limit {
        &self.limit
    }

    pub(super) fn properties(&self) -> &Properties {
        self.pages.properties()
    }

    /// Waits until no other thread is changing the pages.
    pub(crate) fn mapper(&self) -> Mapper<'_> {
        self.pages.lock(&self.lanes)
    }

    /// What counts against the limit.
    pub(crate) fn taken(&self) -> u64 {
        (self.lanes.reserved(None)).saturating_add(self.limit.external())
    }

    /// What no process has taken; on a card that cannot tell, what this one has not.
    pub(super) fn free_bytes(&self) -> Outcome<u64> {
        self.free_bytes_in(&*self.pages.backend().enter()?)
    }

    /// The same, for a thread that is ready for the driver already.
    pub(super) fn free_bytes_in(&self, memory: &dyn Memory) -> Outcome<u64> {
        let own_guess = || self.properties().capacity.saturating_sub(self.taken());
        Ok(memory.free_bytes()?.unwrap_or_else(own_guess))
    }

    /// How much `pool` can grow, with no page going back, if the driver has `free` bytes.
    pub(super) fn room(&self, pool: &Pool, free: u64) -> u64 {
        let in_pool = pool.limit().saturating_sub(self.lanes.reserved(Some(pool)));
        self.available_with(free, 0).min(in_pool)
    }

    /// What the process can get if the driver has `free` bytes, once idle pages have gone back.
    pub(super) fn available(&self, free: u64) -> u64 {
        self.available_with(free, self.idle_bytes())
    }

    /// The same, once `idle` bytes have gone back.
    pub(crate) fn available_with(&self, free: u64, idle: u64) -> u64 {
        let in_limit = (self.limit.bytes()).saturating_sub(self.taken().saturating_sub(idle));
        (free + idle).min(in_limit)
    }

    /// What the limit of `pool` allows it beside the pages that are in use.
    pub(super) fn left_in(&self, pool: &Pool) -> u64 {
        let own = self.lanes.breakdown(Some(pool));
        pool.limit().saturating_sub(own.reserved - own.idle)
    }

    pub(crate) fn available_to(&self, pool: &Pool) -> u64 {
        let available = self.available(self.free_bytes().unwrap_or(0));
        available.min(self.left_in(pool))
    }

    /// Whether `size` bytes might fit once all queued work has ended.
    pub(super) fn could_ever_fit(&self, pool: &Pool, size: u64) -> bool {
        let all = self.lanes.breakdown(None);
        // A waiting block may be all that keeps stranded bytes from being an idle page.
        let stranded = if all.waiting > 0 { all.stranded } else { 0 };
        size <= (self.available_to(pool)).saturating_add(all.waiting + stranded)
    }

    pub(super) fn idle_bytes(&self) -> u64 {
        self.lanes.breakdown(None).idle
    }

    /// The bytes of the idle pages that could go back to the driver at once.
    pub(crate) fn finished_bytes(&self) -> u64 {
        self.poll(None);
        let in_lane = |lane: &Arc<Lane>| {
            let mut state = lane.lock();
            if state.work_on_free_blocks().is_finished() {
                return self.lanes.idle_bytes(&mut state);
            }
            drop(state);
            IdlePages::finished(&self.mapper(), slice::from_ref(lane)).bytes()
        };
        self.lanes.all().iter().map(in_lane).sum()
    }

    /// Finds out which memory of `pool`, or of any, has finished.
    pub(super) fn poll(&self, pool: Option<&Pool>) {
        for lane in self.lanes.of(pool) {
            lane.reclaim();
            lane.work_on_free_blocks().poll();
        }
    }
}
