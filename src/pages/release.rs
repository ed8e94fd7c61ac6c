//! Gives pages and mappings back to the driver.
//!
//! Neither call waits for queued work. So each first becomes *garbage*, and is made when the work
//! that may still use the memory has finished.

use std::ops::Range;
use std::sync::Arc;

use super::Mapper;
use super::idle::{Claim, IdlePages};
use super::table::{Addresses, Call};
use crate::backend::{Outcome, Status};
use crate::books::{Entry, Pool};
use crate::lanes::Lane;
use crate::order::{Timeline, Work};
use crate::safeguard::Safeguard;

impl Mapper<'_> {
    /// Releases the pages with the `chosen` indices, which no work may use.
    pub(crate) fn release(&mut self, idle: IdlePages<'_>, chosen: &[usize]) -> Outcome {
        for page in idle.claim(chosen) {
            self.lanes.clear_owner(page.home.clone());
            (self.table).discard(page.home.start, Addresses::Common, None, page.lane.pool());
        }
        if !self.table.garbage().is_empty() {
            self.collect_garbage()?;
            self.return_reservations();
        }
        self.lanes.prune();
        Ok(())
    }

    /// Releases the idle pages of `lane` behind the work of its stream, which is the caller's. The
    /// backend must be able to.
    pub(crate) fn release_in_order(&mut self, lane: &Arc<Lane>) -> Outcome {
        let idle = IdlePages::all_of(self, lane);
        let all = Vec::from_iter(0..idle.list().len());
        (idle.claim(&all).into_iter()).for_each(|page| self.discard(page));
        self.collect_garbage_behind(Some(&lane.stream()))
    }

    /// Releases pages that are in no lane and that no work uses, and keeps their addresses.
    pub(crate) fn release_and_keep<'r>(
        &mut self,
        pool: &Arc<Pool>,
        homes: impl Iterator<Item = &'r Range<u64>>,
    ) -> Outcome {
        homes.for_each(|home| self.table.discard(home.start, Addresses::Kept, None, pool));
        self.collect_garbage()
    }

    /// Makes garbage of a page that is traded for others.
    pub(super) fn discard(&mut self, page: Claim) {
        self.lanes.clear_owner(page.home.clone());
        let (home, pool) = (page.home.start, page.lane.pool());
        (self.table).discard(home, Addresses::Common, Some(page.last_use), pool);
    }

    /// Makes garbage of every alias, to win back addresses. The calls are counted in `pool`.
    pub(crate) fn discard_aliases(&mut self, pool: &Arc<Pool>) {
        self.table.discard_aliases(pool);
    }

    /// Clears the way for a miss that will call the driver for `size` bytes of `pool`.
    pub(crate) fn prepare(&mut self, pool: &Arc<Pool>, size: u64) -> Outcome {
        self.memory()?;
        if self.table.holes().are_scarce() {
            self.discard_aliases(pool);
        }
        // What cannot be collected now is tried again at the next miss.
        let _ = self.collect_garbage();
        self.lanes.prune();
        self.reserve_addresses(size);
        Ok(())
    }

    /// The work that keeps garbage from being collected.
    pub(crate) fn garbage_users(&self) -> Vec<Work> {
        let garbage = self.table.garbage().iter();
        Work::merge(garbage.filter_map(|garbage| garbage.last_use.as_ref()))
    }

    pub(crate) fn has_pages_leaving(&self) -> bool {
        let mut garbage = self.table.garbage().iter();
        garbage.any(|garbage| matches!(garbage.call, Call::Release(..)))
    }

    /// Unmaps and releases what no work can use any more. What fails stays for next time.
    pub(crate) fn collect_garbage(&mut self) -> Outcome {
        self.collect_garbage_behind(None)
    }

    /// The same, and the pages that only `stream` may still use are released in its order.
    fn collect_garbage_behind(&mut self, stream: Option<&Arc<Timeline>>) -> Outcome {
        self.garbage_users().iter().for_each(|work| _ = work.poll());
        let (memory, mut result) = (self.memory.get()?, Ok(()));
        self.table.clear_garbage(|garbage| {
            let user = garbage.last_use.as_ref().filter(|work| !work.is_finished());
            let user = user.filter(|_| Safeguard::FenceBeforeUnmappingAlias.is_on());
            let released = |bytes| move |()| Some(Entry::PageReleased { bytes });
            let outcome = match (&garbage.call, user, stream) {
                (Call::Unmap(range, _), None, _) => memory.unmap(range.clone()).map(|()| None),
                (&Call::Release(page, bytes), None, _) => {
                    memory.release(page, bytes).map(released(bytes))
                }
                (&Call::Release(page, bytes), Some(user), Some(stream)) if user.is_on(stream) => {
                    let handle = stream.handle().ok_or(Status::NOT_SUPPORTED);
                    let outcome = handle.and_then(|handle| memory.release_behind(page, handle));
                    outcome.map(released(bytes))
                }
                _ => return false,
            };
            let entries = [Some(Entry::DriverCalls(1)), outcome.unwrap_or(None)];
            (self.lanes).record(&garbage.pool, entries.into_iter().flatten());
            result = result.and(outcome.map(drop));
            outcome.is_ok()
        });
        result
    }
}
