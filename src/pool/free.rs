//! Frees, and the chores that fall to whoever frees.

use std::sync::Arc;

use super::lane::{Cache, Waiting};
use super::{Card, Event, Lane, Patience, Ticket, Timeline};
use crate::heap::Held;
use crate::safeguard::Safeguard;
use crate::sync::MutexGuard;

/// A thread fences its private stream after freeing this much, since nobody else can do it as
/// exactly. A fence costs as much as eight hits.
const BYTES_PER_FENCE: u64 = 64 << 20;

impl Card {
    /// Frees a block of `lane` on the lane's own stream, in constant time and with no driver call.
    /// Returns `false` if the lane has no such block.
    #[inline]
    pub(crate) fn try_free(&self, lane: &Lane, address: u64) -> bool {
        let mut cache = lane.lock();
        let Some(block) = cache.heap.hold(address) else {
            return false;
        };
        let stream = cache.timeline.id();
        self.take_back(lane, cache, block, stream, Cache::release);
        true
    }

    /// Frees any block of the card. It is reused only behind the work of `users` and of the stream
    /// that allocated it. Returns `false`, and changes nothing, if no live block starts there.
    pub(crate) fn free(&self, address: u64, users: &[Arc<Timeline>]) -> bool {
        let Some(lane) = self.owner(address) else {
            return false;
        };
        let mut tickets: Vec<Ticket> = users.iter().map(Timeline::ticket).collect();
        let mut cache = lane.lock();
        let block = if let Some(block) = cache.heap.hold(address) {
            block
        } else if let Some(loan) = cache.loans.remove(&address) {
            tickets.push(loan.borrower.ticket());
            loan.block
        } else {
            return false;
        };
        let stream = users.first().unwrap_or(&cache.timeline).id();
        tickets.retain(|ticket| !Arc::ptr_eq(&ticket.timeline, &cache.timeline));
        let awaited = tickets.clone();
        self.take_back(&lane, cache, block, stream, |cache, block| {
            if tickets.is_empty() || !Safeguard::FreeingStream.is_on() {
                cache.release(block);
            } else {
                cache.waiting.push(Waiting { block, tickets });
            }
        });
        // A fence made now covers nothing that the block need not wait for.
        for ticket in awaited {
            ticket.poll();
        }
        if lane.pool.is_retired() {
            self.tidy_retired(&lane.pool);
        }
        true
    }

    /// The stream that allocated the block at `address`, unless it borrowed the block.
    pub(crate) fn stream_of(&self, address: u64) -> Option<Arc<Timeline>> {
        Some(Arc::clone(&self.owner(address)?.lock().timeline))
    }

    /// Books a freed block, and has `dispose` put it away.
    #[inline(always)]
    fn take_back(
        &self,
        lane: &Lane,
        mut cache: MutexGuard<'_, Cache>,
        held: Held,
        stream: u64,
        dispose: impl FnOnce(&mut Cache, Held),
    ) {
        let block = cache.heap.block(&held);
        self.tell(&lane.pool, || Event::Freed { block, stream });
        dispose(&mut cache, held);
        let may_be_peak = cache.count_free(&block);
        let has_chores = cache.totals.bytes_freed >= cache.chores_due;
        drop(cache);
        if may_be_peak {
            self.balance(lane);
        }
        if has_chores {
            self.do_chores(lane);
        }
    }

    /// Makes each lane's next free look at what there is to do.
    pub(super) fn call_for_chores(&self) {
        for lane in self.lanes().iter() {
            lane.lock().chores_due = 0;
        }
    }

    #[cold]
    fn do_chores(&self, lane: &Lane) {
        // First, so that a call for chores that comes meanwhile is not lost.
        let ticket = {
            let mut cache = lane.lock();
            cache.chores_due = u64::MAX;
            cache.ticket(cache.latest_free)
        };
        let mut interval = u64::MAX;
        if self.must_fence_itself(&ticket.timeline) {
            ticket.timeline.fence();
            interval = BYTES_PER_FENCE;
        }
        if let Some(soon) = self.restore_headroom(Patience::Brief) {
            interval = interval.min(soon);
        }
        let mut cache = lane.lock();
        cache.chores_due = cache
            .chores_due
            .min(cache.totals.bytes_freed.saturating_add(interval));
    }

    /// To be called before the host waits for `stream`, so that the wait finishes its free blocks.
    pub(crate) fn before_wait(&self, stream: &Timeline) {
        if self.must_fence_itself(stream) {
            stream.fence();
        }
    }

    /// Whether another stream may want its memory, and could not fence it as exactly. Its own lanes
    /// in other pools need no fence.
    fn must_fence_itself(&self, stream: &Timeline) -> bool {
        let is_of_another = |lane: &Arc<Lane>| lane.lock().timeline.id() != stream.id();
        stream.is_private() && self.lanes.read().iter().any(is_of_another)
    }
}
