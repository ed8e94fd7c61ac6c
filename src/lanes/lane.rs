//! One lane, and what it asks of the driver while it is not locked.

use std::sync::Arc;

use super::state::LaneState;
use crate::books::{Counted, Counters, Pool};
use crate::order::{Timeline, Work};
use crate::sync::{Mutex, MutexGuard, Rank};

pub(crate) type LaneGuard<'a> = MutexGuard<'a, LaneState>;

/// Aligned so that two lanes never share a cache line.
#[repr(align(128))]
pub(crate) struct Lane {
    pool: Arc<Pool>,
    state: Mutex<LaneState>,
}

impl Lane {
    pub(super) fn new(pool: &Arc<Pool>, stream: &Arc<Timeline>) -> Self {
        Self {
            pool: Arc::clone(pool),
            state: Mutex::new(Rank::Lane, LaneState::new(stream)),
        }
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub(crate) fn is_in(&self, pool: &Pool) -> bool {
        self.pool.id() == pool.id()
    }

    #[inline]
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

    /// How far its free blocks are safe for `taker`, or can be made so if that `may_wait`.
    pub(crate) fn usable_by(&self, taker: &Arc<Timeline>, may_wait: bool) -> Work {
        let work = self.work_on_free_blocks();
        let epoch = if work.is_on(taker) {
            u64::MAX
        } else if !work.poll() && may_wait {
            work.stream().promptly_fenced()
        } else {
            work.stream().finished()
        };
        Work::new(work.stream(), epoch)
    }

    /// Frees the waiting blocks that no work uses any more.
    pub(crate) fn reclaim(&self) {
        if let Some(mut state) = self.poll_awaited() {
            let finished = state.stream().finished();
            state.reclaim_finished(finished);
        }
    }

    /// Frees the waiting blocks that only the lane's own stream may still use.
    pub(crate) fn reclaim_for_own_use(&self) {
        if let Some(mut state) = self.poll_awaited() {
            state.reclaim_finished(u64::MAX);
        }
    }

    /// Frees about `bytes` of waiting blocks, by making the lane's stream, which is the caller's,
    /// wait for their other users. It waits for as few as it can. Says whether any block was freed.
    pub(crate) fn reclaim_by_waiting(&self, bytes: u64) -> bool {
        let (own, mut ordered) = {
            let state = self.lock();
            (Arc::clone(state.stream()), state.awaited_for(bytes))
        };
        ordered.retain(|work| work.wait_on_device(&own).is_ok());
        self.lock().reclaim_ordered(ordered)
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
