//! One lane, and what it asks of the driver while it is not locked.

use std::sync::Arc;

use super::state::LaneState;
use crate::books::{Counted, Counters, Pool};
use crate::order::{Timeline, Work};
use crate::sync::{QuickGuard, QuickMutex, Rank};

pub(crate) type LaneGuard<'a> = QuickGuard<'a, LaneState>;

/// Aligned so that two lanes never share a cache line.
#[repr(align(128))]
pub(crate) struct Lane {
    pool: Arc<Pool>,
    state: QuickMutex<LaneState>,
}

impl Lane {
    pub(super) fn new(pool: &Arc<Pool>, stream: &Arc<Timeline>) -> Self {
        Self {
            pool: Arc::clone(pool),
            state: QuickMutex::new(Rank::Lane, LaneState::new(stream)),
        }
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub(crate) fn is_in(&self, pool: &Pool) -> bool {
        self.pool.id() == pool.id()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> LaneGuard<'_> {
        self.state.lock()
    }

    pub(crate) fn stream(&self) -> Arc<Timeline> {
        Arc::clone(self.lock().stream())
    }

    pub(crate) fn cached(&self) -> u64 {
        self.lock().levels().cached
    }

    /// See [`LaneState::work_on_free_blocks`].
    pub(crate) fn work_on_free_blocks(&self) -> Work {
        self.lock().work_on_free_blocks()
    }

    /// The unfinished work that may use its free and waiting blocks.
    pub(super) fn pending_work(&self) -> Vec<Work> {
        let state = self.lock();
        let mut all = state.awaited();
        all.extend((state.levels().cached > 0).then(|| state.work_on_free_blocks()));
        all.retain(|work| !work.is_finished());
        all
    }

    /// How far its free blocks are safe for `taker`, or can be made so by a wait: one that stalls
    /// nothing, or any prompt one if the taker `may_wait`.
    pub(crate) fn usable_by(&self, taker: &Arc<Timeline>, may_wait: bool) -> Work {
        let work = self.work_on_free_blocks();
        let is_behind_anyway = work.stream().is_legacy() && taker.is_always_behind(work.stream());
        let epoch = if work.is_on(taker) {
            u64::MAX
        } else if !work.poll() && (may_wait || is_behind_anyway) {
            work.stream().promptly_fenced()
        } else {
            work.stream().finished()
        };
        Work::new(work.stream(), epoch.max(taker.followed_on(work.stream())))
    }

    /// Frees the waiting blocks that no work uses any more.
    pub(crate) fn reclaim(&self) {
        if let Some(mut state) = self.poll_awaited() {
            state.reclaim_finished();
        }
    }

    /// Frees the waiting blocks that only the lane's own stream, which is the caller's, may still
    /// use, and those whose users it follows, for a request of `bytes`.
    pub(crate) fn reclaim_for_own_use(&self, bytes: u64) {
        let Some(mut state) = self.poll_awaited() else {
            return;
        };
        state.reclaim_finished();
        let (own, followed) = (Arc::clone(state.stream()), state.awaited_and_followed());
        drop(state);
        self.reclaim_behind(&own, followed, bytes);
    }

    /// Frees about `bytes` of waiting blocks, by making the lane's stream, which is the caller's,
    /// wait for their other users. It waits for as few as it can. Says whether any block was freed.
    pub(crate) fn reclaim_by_waiting(&self, bytes: u64) -> bool {
        let (own, awaited) = {
            let state = self.lock();
            (Arc::clone(state.stream()), state.awaited_for(bytes))
        };
        self.reclaim_behind(&own, awaited, bytes)
    }

    fn reclaim_behind(&self, own: &Arc<Timeline>, mut awaited: Vec<Work>, bytes: u64) -> bool {
        awaited.retain(|work| work.wait_on_device(own).is_ok());
        self.lock().reclaim_ordered(awaited, bytes)
    }

    /// `None` if no block is waiting.
    fn poll_awaited(&self) -> Option<LaneGuard<'_>> {
        let awaited = self.lock().awaited();
        awaited.iter().for_each(|work| _ = work.poll());
        (!awaited.is_empty()).then(|| self.lock())
    }
}

impl Counted for Lane {
    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn with_counters<T>(&self, call: impl FnOnce(&mut Counters) -> T) -> T {
        call(self.lock().counters())
    }
}
