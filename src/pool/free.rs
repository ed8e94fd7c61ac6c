//! Frees, and the chores that fall to whoever frees.

use std::sync::Arc;

use super::lane::{Cache, Waiting};
use super::{Card, Event, Lane, Patience, Ticket, Timeline};
use crate::heap::Held;
use crate::safeguard::Safeguard;
use crate::sync::MutexGuard;

/// A stream is fenced whenever it has freed this share of the room that is left. That bounds the
/// memory which others cannot safely wait for, and a fence costs as much as 30 hits.
const FENCES_PER_ROOM: u64 = 256;
const MAX_UNFENCED: u64 = 256 << 20;
/// The same for a stream that others cannot fence at all, once they may want its memory.
const MAX_UNFENCED_PRIVATE: u64 = 64 << 20;

impl Card {
    /// Frees a block of `lane` on the lane's own stream, in constant time and, but for an
    /// occasional fence, with no driver call. Returns `false` if the lane has no such block.
    #[inline]
    pub(crate) fn try_free(&self, lane: &Lane, address: u64) -> bool {
        let mut cache = lane.lock();
        let Some(block) = cache.heap.hold(address) else {
            return false;
        };
        let stream = cache.timeline.id();
        if self.take_back(lane, cache, block, stream, Cache::release) {
            self.do_chores(lane);
        }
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
        let own = cache.timeline.ticket();
        let is_own = |ticket: &Ticket| Arc::ptr_eq(&ticket.timeline, &own.timeline);
        let is_on_own_stream = tickets[..users.len()].iter().any(is_own);
        tickets.retain(|ticket| !is_own(ticket));
        let must_wait =
            !(tickets.is_empty() && is_on_own_stream) && Safeguard::FreeingStream.is_on();
        let (awaited, epoch) = (tickets.clone(), own.epoch);
        let has_chores = self.take_back(&lane, cache, block, stream, |cache, block| {
            if must_wait {
                cache.waiting.push(Waiting {
                    block,
                    tickets,
                    epoch,
                });
            } else {
                cache.release(block);
            }
        });
        // Fences made now cover nothing that the block need not wait for.
        if must_wait {
            users.iter().for_each(|user| user.fence());
            for ticket in awaited.iter().chain([&own]) {
                ticket.poll();
            }
        }
        if has_chores && is_on_own_stream {
            self.do_chores(&lane);
        } else if has_chores {
            self.restore_headroom(Patience::Brief);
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

    /// Books a freed block, and has `dispose` put it away. Says whether chores are due.
    #[inline(always)]
    fn take_back(
        &self,
        lane: &Lane,
        mut cache: MutexGuard<'_, Cache>,
        held: Held,
        stream: u64,
        dispose: impl FnOnce(&mut Cache, Held),
    ) -> bool {
        let block = cache.heap.block(&held);
        if !cache.block_ids.is_empty() {
            cache.block_ids.remove(&block.address);
        }
        self.tell(&lane.pool, || Event::Freed { block, stream });
        dispose(&mut cache, held);
        let may_be_peak = cache.count_free(&block);
        let has_chores = cache.totals.bytes_freed >= cache.chores_due;
        drop(cache);
        if may_be_peak {
            self.balance(lane);
        }
        has_chores
    }

    /// Makes each lane's next free look at what there is to do.
    pub(super) fn call_for_chores(&self) {
        for lane in self.lanes().iter() {
            lane.lock().chores_due = 0;
        }
    }

    /// The caller has just freed on the lane's stream.
    #[cold]
    fn do_chores(&self, lane: &Lane) {
        // First, so that a call for chores that comes meanwhile is not lost.
        let stream = {
            let mut cache = lane.lock();
            cache.chores_due = u64::MAX;
            Arc::clone(&cache.timeline)
        };
        let mut interval = u64::MAX;
        if stream.is_queue() {
            stream.fence();
            self.look_at_headroom_if_near();
            interval = self.bytes_per_fence(lane, &stream);
        }
        if let Some(soon) = self.restore_headroom(Patience::Brief) {
            interval = interval.min(soon);
        }
        let mut cache = lane.lock();
        cache.chores_due = cache
            .chores_due
            .min(cache.totals.bytes_freed.saturating_add(interval));
    }

    fn bytes_per_fence(&self, lane: &Lane, stream: &Timeline) -> u64 {
        let most = if stream.is_private() && self.lanes.read().len() > 1 {
            MAX_UNFENCED_PRIVATE
        } else {
            MAX_UNFENCED
        };
        let room = self.headroom.last_room().min(lane.pool.limit());
        (room / FENCES_PER_ROOM)
            .min(most)
            .max(self.abilities().granule)
    }
}
