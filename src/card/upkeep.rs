//! What a card does besides serving requests. But for the release of idle memory it has no thread,
//! so it uses the moments at which the program frees, waits or calls the driver anyway.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Card;
use crate::backend::Outcome;
use crate::books::Pool;
use crate::lanes::{Chores, Lane};
use crate::order::{Timeline, Wait, Work};
use crate::policy::sizes;
use crate::policy::tuning::{BUSY_POOL_SHARE, MIN_SLACK, SHARE_OF_MACHINE};

impl Card {
    /// To be called after a free.
    #[cold]
    pub(super) fn do_chores(&self, lane: &Arc<Lane>, chores: Chores) {
        if chores == Chores::NotDue {
            return;
        }
        let (pool, headroom) = (lane.pool(), &self.headroom);
        let mut next_after = u64::MAX;
        if chores == Chores::Due {
            // First, so that a call for chores that comes meanwhile is not lost.
            let stream = {
                let mut state = lane.lock();
                state.begin_chores();
                Arc::clone(state.stream())
            };
            if stream.is_real() {
                stream.fence_after_free();
                headroom.query_at_free(&self.supply);
                let room = headroom.last_room().min(pool.limit());
                let is_hard_to_fence = stream.is_default() && self.lanes().all().len() > 1;
                next_after =
                    sizes::bytes_per_fence(room, is_hard_to_fence, self.properties().granule);
            }
        }
        let has_pages_to_return = lane.lock().take_pages_to_return();
        // A free does not wait for a miss. The pages then return with the next such block.
        if has_pages_to_return && let Some(mut mapper) = self.supply.pages().try_lock(self.lanes())
        {
            mapper.return_to_origins(lane);
        }
        if let Some(bytes) = headroom.restore(&self.supply, Wait::Briefly) {
            next_after = next_after.min(bytes);
        }
        if pool.is_retired() {
            self.trim_retired(pool);
            next_after = 0;
        }
        lane.lock().request_chores(next_after);
    }

    /// Ends allocation from `pool`. Its pages go back as they become idle and finished.
    pub(crate) fn retire(&self, pool: &Pool) {
        pool.retire();
        self.lanes().request_chores();
        self.trim_retired(pool);
    }

    fn trim_retired(&self, pool: &Pool) {
        let is_empty = self.lanes().figures(Some(pool)).levels().allocated == 0;
        let wait = if is_empty { Wait::Briefly } else { Wait::Never };
        // What stays is tried again when the host next waits for a stream.
        let _ = self.supply.trim(Some(pool), 0, wait);
    }

    /// The work that keeps memory from being reused, on the streams of the context with this id.
    /// To be called before the host waits for that context.
    pub(crate) fn work_in(&self, context: u64) -> Vec<Work> {
        let mut all = self.lanes().pending_work();
        all.retain(|work| work.stream().context() == Some(context));
        all.iter()
            .map(|work| Work::end_epoch(work.stream()))
            .collect()
    }

    /// To be called before a call on `stream` that may or may not wait for it.
    pub(crate) fn before_possible_wait(&self, stream: &Arc<Timeline>) {
        let lacks_fence = |lane: &Arc<Lane>| {
            let work = lane.work_on_free_blocks();
            work.is_on(stream) && !work.is_finished() && !work.is_fenced()
        };
        if self.lanes().all().iter().any(lacks_fence) {
            stream.fence();
        }
    }

    /// To be called after the host has waited for a stream: the moment to give memory back.
    pub(crate) fn after_wait(&self) {
        self.keep_headroom();
        if self.properties().shares_host_memory {
            self.leave_room_for_the_machine();
        }
        for pool in self.lanes().all().iter().map(|lane| lane.pool()) {
            if let Some(threshold) = pool.threshold_in_force() {
                let _ = self.supply.trim(Some(pool), threshold, Wait::Never);
            }
        }
    }

    /// Refills the headroom with finished pages, if others have used it.
    pub(crate) fn keep_headroom(&self) {
        self.headroom.query_at_wait(&self.supply);
        self.headroom.restore(&self.supply, Wait::Never);
    }

    /// Releases idle pages until the driver has `bytes` and the headroom.
    pub(crate) fn make_way(&self, bytes: u64, wait: Wait) -> Outcome {
        let wanted = bytes.saturating_add(self.headroom.bytes());
        let lacking = wanted.saturating_sub(self.supply.free_bytes()?);
        let keep = self.lanes().reserved(None).saturating_sub(lacking);
        self.supply.give_way(keep, wait);
        Ok(())
    }

    fn leave_room_for_the_machine(&self) {
        let levels = self.lanes().figures(None).levels();
        let unused = self.headroom.last_free() + levels.cached;
        let keep = levels.allocated + unused / SHARE_OF_MACHINE;
        if self.supply.trim(None, keep, Wait::Never).unwrap_or(0) > 0 {
            self.headroom.query(&self.supply);
        }
    }

    /// Releases from each pool as much as has stayed cached all the time since the last call.
    pub(crate) fn release_unneeded(&self) {
        for (pool, bytes) in self.take_unneeded() {
            self.release_from(&pool, bytes);
        }
    }

    /// The same for a program that has not asked for it, and so must not notice. `threshold` gives
    /// what it has told the driver's pool to keep.
    pub(crate) fn release_long_idle(&self, threshold: impl Fn() -> u64) {
        let lanes = self.lanes();
        for (pool, bytes) in self.take_unneeded() {
            let (stats, parts) = (self.stats(Some(&pool)), lanes.breakdown(Some(&pool)));
            // Stranded bytes count as cached, but the pages that would go for them are those in use.
            let mut bytes = bytes.saturating_sub(parts.stranded);
            if pool.note_operations(stats.allocations + stats.frees) {
                let needed = parts.reserved.saturating_sub(bytes);
                bytes = bytes.saturating_sub(needed / BUSY_POOL_SHARE + 2 * MIN_SLACK);
            }
            let kept = pool.threshold_in_force().unwrap_or(0);
            bytes = bytes.min(parts.reserved.saturating_sub(kept));
            if bytes > 0 {
                self.release_from(
                    &pool,
                    bytes.min(lanes.reserved(None).saturating_sub(threshold())),
                );
            }
        }
    }

    /// What has stayed cached in each pool all the time since the last call.
    ///
    /// It goes by amount, not by page: a busy lane reuses whichever free block fits best, so all of
    /// its pages may look fresh although it never needs half of them at once.
    fn take_unneeded(&self) -> impl Iterator<Item = (Arc<Pool>, u64)> {
        let mut unneeded = BTreeMap::new();
        for lane in self.lanes().all().iter() {
            let pool = Arc::clone(lane.pool());
            let (_, bytes) = unneeded.entry(pool.id()).or_insert((pool, 0));
            *bytes += lane.lock().counters().take_least_cached();
        }
        unneeded.into_values()
    }

    fn release_from(&self, pool: &Pool, bytes: u64) {
        if bytes < self.properties().granule {
            return;
        }
        let keep = self.lanes().reserved(Some(pool)).saturating_sub(bytes);
        // What stays is tried again next time.
        let released = self.supply.trim_leaving(Some(pool), keep, Wait::Briefly);
        if released.is_ok_and(|bytes| bytes > 0) {
            self.lanes().forget_high_water(Some(pool));
        }
    }
}
