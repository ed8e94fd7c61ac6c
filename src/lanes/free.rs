//! Frees, on a block's own stream and on others.

use std::sync::Arc;

use super::Lanes;
use super::lane::{Lane, LaneGuard};
use super::observers::Event;
use super::state::LaneState;
use crate::heap::{Held, Zone};
use crate::order::{Timeline, Work};
use crate::safeguard::Safeguard;

/// Every so many freed bytes, the freeing thread does the lane's chores: it fences the stream and
/// looks after the headroom. That is all the upkeep that a program gets which never waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Chores {
    NotDue,
    Due,
    /// But the free was on another stream, so the lane's own cannot be fenced promptly.
    DueElsewhere,
}

impl Lanes {
    /// Frees a block of `lane` on the lane's own stream, in constant time and with no driver call.
    /// `None` if the lane has no such block.
    #[inline]
    pub(crate) fn try_free(&self, lane: &Lane, address: u64) -> Option<Chores> {
        let mut state = lane.lock();
        let block = state.hold(address)?;
        let is_due = self.record_free(lane, state, block, None, LaneState::make_free);
        Some(if is_due { Chores::Due } else { Chores::NotDue })
    }

    /// Frees any block of `lane`. It is reused only behind the work of `users`. The `guessed` ones and
    /// the stream that allocated it are its possible users.
    /// `None`, with nothing changed, if no live block starts there.
    pub(crate) fn free(
        &self,
        lane: &Lane,
        address: u64,
        users: &[Arc<Timeline>],
        guessed: &[Arc<Timeline>],
    ) -> Option<Chores> {
        let uses: Vec<_> = users.iter().map(Work::queued_on).collect();
        let mut state = lane.lock();
        let own = Arc::clone(state.stream());
        let (block, allocator) = match state.hold(address) {
            Some(block) => (block, Arc::clone(&own)),
            None => state.end_loan(address)?,
        };
        let is_user = |stream| uses.iter().any(|work| work.is_on(stream));
        let is_ordered =
            |stream| is_user(stream) || users.iter().any(|user| user.is_always_behind(stream));
        // The program must wait before a plain free, so that is not worth a fence that may stall.
        let allocator = Some(&allocator).filter(|one| !users.is_empty() || one.can_be_fenced());
        let possible = guessed.iter().chain(allocator);
        let possible = possible.filter(|&stream| !is_ordered(stream));
        let possible: Vec<_> = possible.map(Work::queued_on).collect();
        let (is_on_own_stream, freer) = (is_user(&own), users.first().map(|user| user.id()));

        let all = || uses.iter().chain(&possible);
        let can_be_reused_now = is_on_own_stream && all().all(|work| work.is_on(&own));
        let is_due = if !can_be_reused_now && Safeguard::FreeingStream.is_on() {
            let is_due = self.record_free(lane, state, block, freer, |state, block| {
                state.make_free_after(block, &uses, &possible);
            });
            users.iter().for_each(|user| user.fence_after_free());
            all().for_each(|work| _ = work.poll());
            is_due
        } else {
            self.record_free(lane, state, block, freer, LaneState::make_free)
        };
        Some(match (is_due, is_on_own_stream) {
            (false, _) => Chores::NotDue,
            (true, true) => Chores::Due,
            (true, false) => Chores::DueElsewhere,
        })
    }

    /// Counts a block that the lane's stream, or the one with the id `freer`, has freed, and has
    /// `dispose` put it away. Says whether chores are due.
    #[inline(always)]
    fn record_free(
        &self,
        lane: &Lane,
        mut state: LaneGuard<'_>,
        held: Held,
        freer: Option<u64>,
        dispose: impl FnOnce(&mut LaneState, Held),
    ) -> bool {
        let block = state.heap().block(&held);
        self.notify(lane.pool(), || Event::Freed {
            block,
            stream: freer.unwrap_or_else(|| state.stream().id()),
        });
        let is_due = state.note_free(&block);
        let may_be_peak = state.counters().count_free(&block);
        dispose(&mut state, held);
        drop(state);
        if may_be_peak {
            self.balance(lane);
        }
        is_due
    }

    /// The possible users of freed blocks, but for the stream of `asker` in its own lane.
    pub(crate) fn possible_users(&self, asker: Option<&Arc<Lane>>) -> Vec<Work> {
        let mut all = Vec::new();
        for lane in self.all().iter() {
            let (state, is_asker) = (lane.lock(), asker.is_some_and(|one| Arc::ptr_eq(one, lane)));
            let possible = state.possible_users().into_iter();
            all.extend(possible.filter(|work| !(is_asker && state.is_for(work.stream()))));
        }
        Work::merge(&all)
    }

    /// Has each lane's next free do its chores.
    pub(crate) fn request_chores(&self) {
        for lane in self.all().iter() {
            lane.lock().request_chores(0);
        }
    }

    /// Moves the whole pages of waiting blocks, except those of `asker`, to the lanes of the streams
    /// that freed them. The driver's pool would let those streams use them at once. No other page
    /// may be on its way in or out, and the card must be able to map.
    pub(crate) fn pass_waiting_pages_on(&self, asker: &Arc<Lane>) {
        let pages_within = |block| self.owners.read().span_within(block);
        for lane in self.all().iter().filter(|lane| !Arc::ptr_eq(lane, asker)) {
            lane.reclaim();
            let taken = lane.lock().take_waiting_pages(pages_within);
            for (range, user) in taken {
                let heir = self.open(lane.pool(), user.stream());
                let pages =
                    Vec::from_iter(self.owners.read().within(range.clone()).flatten().cloned());
                let pages = pages
                    .iter()
                    .map(|(page, _)| (lane.pool(), page.clone(), page.start));
                self.change_owner(pages, &heir);
                let mut state = heir.lock();
                let epoch = state.epoch_of(&user);
                state.add_pages(Zone::Large, range, epoch, true);
            }
        }
    }
}
