//! How much more a card can give, and what the process takes from the driver directly.

use std::sync::atomic::Ordering::Relaxed;

use super::survey::{IdlePage, Survey};
use super::{Account, Card, Patience};
use crate::backend::{Memory, Outcome};

impl Card {
    /// What no process has taken; on a card that cannot tell, what this one has not.
    pub(super) fn free_bytes(&self, memory: &dyn Memory) -> Outcome<u64> {
        let own_guess = || self.abilities().capacity.saturating_sub(self.taken());
        Ok(memory.free_bytes()?.unwrap_or_else(own_guess))
    }

    /// How much `pool` can grow if the driver has `free` bytes.
    pub(super) fn room(&self, pool: &Account, free: u64) -> u64 {
        let in_pool = pool
            .limit()
            .saturating_sub(self.ledger.lock().pool(pool).reserved);
        free.min(in_pool)
            .min(self.limit().saturating_sub(self.taken()))
    }

    /// What the process can get if the driver has `free` bytes, once idle pages have gone back.
    pub(crate) fn available(&self, free: u64) -> u64 {
        self.available_with(free, self.census(None).idle)
    }

    /// The same, once `idle` bytes have gone back.
    pub(crate) fn available_with(&self, free: u64, idle: u64) -> u64 {
        let in_limit = self
            .limit()
            .saturating_sub(self.taken().saturating_sub(idle));
        (free + idle).min(in_limit)
    }

    pub(super) fn available_to(&self, pool: &Account) -> u64 {
        let free = self
            .backend
            .enter()
            .and_then(|memory| self.free_bytes(&*memory));
        let own = self.census(Some(pool));
        let in_pool = pool.limit().saturating_sub(own.reserved - own.idle);
        self.available(free.unwrap_or(0)).min(in_pool)
    }

    /// Whether `size` bytes might fit once all queued work has ended.
    pub(super) fn could_ever_fit(&self, pool: &Account, size: u64) -> bool {
        let census = self.census(None);
        // A waiting block may be all that keeps stranded bytes from being an idle page.
        let unsettled = if census.waiting > 0 {
            census.waiting + census.stranded
        } else {
            0
        };
        size <= self.available_to(pool).saturating_add(unsettled)
    }

    /// Counts `bytes` that are about to be asked of the driver, if the limit allows them.
    pub(crate) fn admit_outside(&self, bytes: u64) -> bool {
        if self.limit() == u64::MAX {
            self.outside.fetch_add(bytes, Relaxed);
            return true;
        }
        let admit = || {
            // Keeps a miss from taking the same room.
            let _table = self.table.lock();
            let fits = self.taken().saturating_add(bytes) <= self.limit();
            self.outside
                .fetch_add(if fits { bytes } else { 0 }, Relaxed);
            fits
        };
        let keep = self
            .limit()
            .checked_sub(self.outside.load(Relaxed).saturating_add(bytes));
        let can_fit = |keep: &u64| self.book(None).levels.allocated <= *keep;
        let admit_after = |keep, patience| {
            self.give_way(keep, patience);
            admit()
        };
        admit()
            || keep.filter(can_fit).is_some_and(|keep| {
                (Patience::BEFORE_FAILING.into_iter()).any(|patience| admit_after(keep, patience))
            })
    }

    pub(crate) fn dismiss_outside(&self, bytes: u64) {
        self.outside.fetch_sub(bytes, Relaxed);
    }

    /// Releases idle pages until the driver has `bytes` and the headroom.
    pub(crate) fn make_way(&self, bytes: u64, patience: Patience) -> Outcome {
        let free = self.free_bytes(&*self.backend.enter()?)?;
        let wanted = bytes
            .saturating_add(self.headroom.bytes())
            .saturating_sub(free);
        let keep = self.ledger.lock().card.reserved.saturating_sub(wanted);
        self.give_way(keep, patience);
        Ok(())
    }

    /// Releases idle pages, down to `keep` bytes, for a call that would otherwise fail. Whatever
    /// cannot be released, that call goes without.
    pub(crate) fn give_way(&self, keep: u64, patience: Patience) {
        let lanes = self.lanes();
        let so_far: Vec<_> =
            (lanes.iter().map(|lane| lane.ticket().timeline.end_epoch())).collect();
        let has_waited = self.trim(None, keep, patience).is_ok() && patience == Patience::Bounded;
        if has_waited && self.ledger.lock().card.reserved > keep {
            for (lane, work) in lanes.iter().zip(so_far) {
                lane.stop_waiting_for(&work);
            }
            let _ = self.trim(None, keep, Patience::None);
        }
    }

    /// The bytes of the idle pages that could go back to the driver at once.
    pub(crate) fn finished_bytes(&self) -> u64 {
        let lanes = self.lanes();
        for lane in lanes.iter() {
            lane.settle();
            lane.ticket().poll();
        }
        let table = self.table.lock();
        let mut survey = Survey::new(self.abilities().granule);
        for lane in lanes.iter() {
            let cache = lane.lock();
            let finished = cache.timeline.finished();
            survey.include(&table, lane, cache, finished);
        }
        survey.idle.iter().map(IdlePage::size).sum()
    }

    /// What counts against the limit.
    pub(crate) fn taken(&self) -> u64 {
        self.ledger
            .lock()
            .card
            .reserved
            .saturating_add(self.outside.load(Relaxed))
    }
}
