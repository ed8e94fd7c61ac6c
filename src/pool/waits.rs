//! What a card learns, and gives back, when the program waits for the device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Card, Patience, Ticket, Timeline};

/// Where the card's memory is the machine's, a cache keeps at most this share of what is unused.
const SHARE_OF_MACHINE: u64 = 4;

impl Card {
    /// Ends the epoch of each stream of the context with this id, which the host is to wait for.
    pub(crate) fn end_epochs_in(&self, context: u64) -> Vec<Ticket> {
        let lanes = self.lanes();
        let work = lanes.iter().flat_map(|lane| {
            let mut tickets = lane.awaited();
            tickets.push(lane.ticket());
            tickets
        });
        work.filter(|work| !work.is_finished() && work.timeline.context() == Some(context))
            .map(|work| work.timeline.end_epoch())
            .collect()
    }

    /// To be called before a call on `stream` that may or may not wait for it.
    pub(crate) fn before_possible_wait(&self, stream: &Arc<Timeline>) {
        let mut tickets = self
            .lanes()
            .iter()
            .map(|lane| lane.ticket())
            .collect::<Vec<_>>();
        tickets.retain(|ticket| Arc::ptr_eq(&ticket.timeline, stream) && !ticket.is_finished());
        if tickets.iter().any(|ticket| !ticket.is_fenced()) {
            stream.fence();
        }
    }

    /// To be called after the host has waited for a stream: the moment to give memory back.
    pub(crate) fn after_wait(&self) {
        self.keep_headroom();
        if self.abilities().shares_host_memory {
            self.leave_room_for_the_machine();
        }
        if self.has_thresholds.load(Relaxed) {
            for lane in self.lanes().iter() {
                let threshold = lane.pool.release_threshold();
                let _ = self.trim(Some(&lane.pool), threshold, Patience::Passing);
            }
        }
    }

    /// The most bytes allocated since [`Self::take_recent_peak`], if all lanes were high at once.
    pub(crate) fn recent_peak(&self) -> u64 {
        self.lanes()
            .iter()
            .map(|lane| lane.lock().recent_peak)
            .sum()
    }

    /// Like [`Self::recent_peak`], which then starts again from the present.
    pub(crate) fn take_recent_peak(&self) -> u64 {
        let lanes = self.lanes();
        let peaks = lanes.iter().map(|lane| {
            let cache = &mut *lane.lock();
            let allocated = cache.levels().allocated;
            std::mem::replace(&mut cache.recent_peak, allocated)
        });
        peaks.sum()
    }

    fn leave_room_for_the_machine(&self) {
        let levels = self.book(None).levels;
        let unused = self.headroom.last_free() + levels.cached;
        let keep = levels.allocated + unused / SHARE_OF_MACHINE;
        if self
            .trim(None, keep, Patience::Passing)
            .is_ok_and(|bytes| bytes > 0)
        {
            self.look_at_headroom();
        }
    }
}
