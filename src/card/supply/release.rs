//! Gives idle pages back, because the program has asked or because somebody else needs the room.
//!
//! Wherever a method takes an optional pool, `None` means any.

use std::sync::Arc;

use super::Supply;
use crate::backend::Outcome;
use crate::books::Pool;
use crate::lanes::Lane;
use crate::order::{Wait, Waiter, Work};
use crate::pages::IdlePages;
use crate::policy::sizes::{self, Rounding};
use crate::policy::tuning::BRIEF_WAIT;
use crate::policy::{IdlePage, Offer};
use crate::safeguard::Safeguard;

impl Supply {
    /// Releases idle pages until at most `keep` bytes are reserved. Returns the bytes released.
    pub(crate) fn trim(&self, pool: Option<&Pool>, keep: u64, wait: Wait) -> Outcome<u64> {
        self.release(pool, keep, wait, Rounding::Up)
    }

    /// Like [`Self::trim`] by the driver's rule, which leaves at least `keep` bytes.
    pub(crate) fn trim_leaving(&self, pool: Option<&Pool>, keep: u64, wait: Wait) -> Outcome<u64> {
        self.release(pool, keep, wait, Rounding::Down)
    }

    /// Trims for a call that would otherwise fail. Whatever cannot be released, it goes without.
    pub(crate) fn give_way(&self, keep: u64, wait: Wait) {
        if wait == Wait::WhileProgressing && self.lanes.reserved(None) > keep {
            self.settle_possible_users(None);
        }
        let _ = self.trim(None, keep, wait);
    }

    /// Without tallow, what is idle in the driver's pools would have served the blocks that tallow
    /// has, and left room for others. Returns the bytes that must stay there for queued work.
    pub(crate) fn empty_drivers_pools(&self) -> Outcome<u64> {
        self.pages.backend().empty_other_caches()
    }

    /// Gives possible users a moment to finish, if their blocks could serve a request of `size`
    /// that would otherwise take the headroom.
    pub(in crate::card) fn spare_the_headroom(&self, size: u64) {
        let all = self.lanes.breakdown(None);
        if all.idle < size && size <= all.idle + all.waiting {
            let users = self.lanes.possible_users(None);
            for work in users.into_iter().filter(is_worth_waiting_for) {
                if !work.stream().is_stuck() && work.wait_while_progressing(BRIEF_WAIT).is_err() {
                    work.note_stuck();
                }
            }
        }
    }

    /// Waits for the possible users of waiting blocks, or gives them up, so that there is all the
    /// memory that the driver's pool would have. The `asker` need not wait for its own stream.
    pub(in crate::card) fn settle_possible_users(&self, asker: Option<&Arc<Lane>>) {
        let mut all = self.lanes.possible_users(asker);
        let mut waiter = Waiter::new(Wait::WhileProgressing);
        // So that later frees are not given up with these.
        all.iter()
            .for_each(|work| _ = Work::end_epoch(work.stream()));
        // All are given up but those whose wait has met an error of the driver's.
        all.retain(|work| {
            !is_worth_waiting_for(work) || waiter.wait_through_captures(work).is_ok()
        });
        (self.lanes.all().iter()).for_each(|lane| lane.lock().give_up_on(&all));
    }

    /// Gives up all idle pages and all aliases, so that they can be made anew as `pool` needs them.
    pub(in crate::card) fn start_afresh(&self, pool: &Arc<Pool>, wait: Wait) {
        self.mapper().discard_aliases(pool);
        self.give_way(0, wait);
    }

    /// Counts `bytes` that are about to be asked of the driver, if the limit can be made to allow
    /// them. [`Limit::remove_external`](crate::books::Limit::remove_external) undoes that.
    pub(crate) fn admit_external(&self, bytes: u64) -> bool {
        let limit = self.limit.bytes();
        let admit = || {
            // Keeps a miss from taking the same room.
            let _mapper = (limit != u64::MAX).then(|| self.mapper());
            let fits = self.taken().saturating_add(bytes) <= limit;
            self.limit.add_external(if fits { bytes } else { 0 });
            fits
        };
        if admit() {
            return true;
        }
        let keep = limit.checked_sub(self.limit.external().saturating_add(bytes));
        let allocated = self.lanes.figures(None).levels().allocated;
        let Some(keep) = keep.filter(|&keep| allocated <= keep) else {
            return false;
        };
        Wait::BEFORE_FAILING.into_iter().any(|wait| {
            self.give_way(keep, wait);
            admit()
        })
    }

    fn release(
        &self,
        pool: Option<&Pool>,
        keep: u64,
        wait: Wait,
        rounding: Rounding,
    ) -> Outcome<u64> {
        let excess = || self.lanes.reserved(pool).saturating_sub(keep);
        if excess() == 0 && !wait.may_block() {
            return Ok(0);
        }
        let (lanes, is_safe) = (self.lanes.of(pool), Safeguard::FenceBeforeUnmap.is_on());
        let waited = match excess() > 0 && is_safe {
            true => self.let_finish(&lanes, wait),
            false => Ok(()),
        };
        let mapper = match wait.may_block() {
            true => Some(self.mapper()),
            false => self.pages.try_lock(&self.lanes),
        };
        let Some(mut mapper) = mapper else {
            return Ok(0);
        };
        let (bytes, mut idle) = (excess(), IdlePages::new(Offer::ALL));
        for lane in &lanes {
            let state = lane.lock();
            let finished = if is_safe {
                state.stream().finished()
            } else {
                u64::MAX
            };
            idle.include(&mapper, lane, state, finished);
        }
        let chosen = sizes::pages_to_release(idle.list(), bytes, rounding);
        let pages = chosen.iter().map(|&index| &idle.list()[index]);
        let released = pages.map(IdlePage::size).sum();
        mapper.release(idle, &chosen)?;
        waited.map(|()| released)
    }

    /// Gives the work that uses the lanes' free and waiting blocks its time to end.
    fn let_finish(&self, lanes: &[Arc<Lane>], wait: Wait) -> Outcome {
        let mut waiter = Waiter::new(wait);
        let mut wait_for = |all: Vec<Work>| all.iter().try_for_each(|work| waiter.wait_for(work));
        let mut result = Ok(());
        for lane in lanes {
            let awaited = lane.lock().awaited();
            result = result.and(wait_for(awaited));
            lane.reclaim();
            let state = lane.lock();
            let may_have_pages = state.heap().free_blocks(self.properties().granule).next();
            let own = may_have_pages.map(|_| state.work_on_free_blocks());
            drop(state);
            result = result.and(wait_for(own.into_iter().collect()));
        }
        if wait.is_long() {
            let users = self.mapper().garbage_users();
            result = result.and(wait_for(users));
        }
        result
    }
}

/// A possible user is not, if it needs a late fence on the legacy stream for itself: that would put
/// all blocking streams behind each other.
fn is_worth_waiting_for(work: &Work) -> bool {
    work.is_fenced() || !work.stream().is_legacy()
}
