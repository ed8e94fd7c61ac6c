//! Gives pages back to the driver.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::pages::{Litter, PageTable};
use super::survey::Survey;
use super::timeline::merge_ticket;
use super::{Account, Card, Lane, Ticket};
use crate::backend::{Memory, Outcome, Status};
use crate::heap::Heap;
use crate::safeguard::Safeguard;

const BRIEF_WAIT: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// Work that passes no fence for this long may be waiting for the caller.
const STALL: Duration = Duration::from_secs(5);

/// What to do about idle pages that queued work may still use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Patience {
    /// Keep them, and give up if another thread is in a miss.
    Passing,
    /// Like `Passing`, after polling for a moment.
    Brief,
    /// Keep them.
    None,
    /// Wait for that work while it makes progress.
    Bounded,
    /// Wait for that work. Only where the program has asked tallow itself for that.
    Full,
}

impl Patience {
    /// What a call that has run out of memory tries, in turn.
    pub(crate) const BEFORE_FAILING: [Self; 2] = [Self::None, Self::Bounded];
}

/// Whether a page goes that is larger than what is left to release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    Up,
    Down,
}

impl Card {
    /// Releases idle pages of `pool`, or of any, until at most `keep` bytes are reserved there.
    /// Returns the bytes released.
    pub(crate) fn trim(
        &self,
        pool: Option<&Account>,
        keep: u64,
        patience: Patience,
    ) -> Outcome<u64> {
        self.release(pool, keep, patience, Rounding::Up)
    }

    /// Like [`Self::trim`] by the driver's rule, which leaves at least `keep` bytes.
    pub(crate) fn trim_leaving(&self, keep: u64, patience: Patience) -> Outcome<u64> {
        self.release(None, keep, patience, Rounding::Down)
    }

    pub(super) fn release(
        &self,
        pool: Option<&Account>,
        keep: u64,
        patience: Patience,
        rounding: Rounding,
    ) -> Outcome<u64> {
        let excess = || self.ledger.lock().book(pool).reserved.saturating_sub(keep);
        if excess() == 0 && patience <= Patience::Brief {
            return Ok(0);
        }
        let lanes = self.lanes_of(pool);
        let waited = if excess() > 0 && Safeguard::FenceBeforeUnmap.is_on() {
            self.let_finish(&lanes, patience)
        } else {
            Ok(())
        };

        let table = if patience > Patience::Brief {
            Some(self.table.lock())
        } else {
            self.table.try_lock()
        };
        let Some(mut table) = table else {
            return Ok(0);
        };
        let released = self.discard_finished(&mut table, &lanes, excess(), rounding);
        if !table.litter.is_empty() {
            let memory = &*self.backend.enter()?;
            self.clear_litter(&mut table, memory)?;
            self.return_addresses(&mut table, memory);
        }
        self.prune_lanes(&mut table);
        waited.map(|()| released)
    }

    /// Like [`Self::trim`] with full patience. The pool then grows as if it were new.
    pub(crate) fn empty(&self, pool: Option<&Account>, keep: u64) -> Outcome<u64> {
        let released = self.trim(pool, keep, Patience::Full)?;
        if let Some(host) = self.overflow().filter(|_| pool.is_none()) {
            host.empty(None, 0)?;
        }
        self.forget_high_water(pool);
        Ok(released)
    }

    /// Like [`Self::empty`], for a program that is done with the card, and hears of no failure.
    pub(crate) fn clear(&self, patience: Patience) {
        for card in std::iter::once(self).chain(self.overflow()) {
            if let Err(status) = card.trim(None, 0, patience) {
                log::debug!("GPU {} keeps some of its cache: {status}", self.ordinal());
            }
            card.forget_high_water(None);
        }
    }

    pub(super) fn forget_high_water(&self, pool: Option<&Account>) {
        let lanes = self.lanes.read();
        let mut ledger = self.ledger.lock();
        ledger.balance(&lanes, None);
        match pool {
            Some(pool) => ledger.pool(pool).high_water = 0,
            None => ledger.books().for_each(|book| book.high_water = 0),
        }
    }

    pub(crate) fn set_release_threshold(&self, pool: &Account, bytes: u64) {
        pool.set_release_threshold(bytes);
        self.has_thresholds.fetch_or(bytes != u64::MAX, Relaxed);
    }

    /// Ends allocation from `pool`. Its pages go back as they become idle and finished.
    pub(crate) fn retire(&self, pool: &Account) {
        pool.retire();
        self.set_release_threshold(pool, 0);
        self.tidy_retired(pool);
    }

    pub(super) fn tidy_retired(&self, pool: &Account) {
        let is_empty = self.book(Some(pool)).levels.allocated == 0;
        let patience = if is_empty {
            Patience::Brief
        } else {
            Patience::Passing
        };
        // What stays is tried again when the host next waits for a stream.
        let _ = self.trim(Some(pool), 0, patience);
    }

    /// Forgets pages that cannot be mapped, because they have died with their context.
    pub(crate) fn forget_unmapped_pages(&self) {
        let mut table = self.table.lock();
        for home in std::mem::replace(&mut *table, PageTable::new(self.abilities()))
            .pages
            .into_keys()
        {
            self.clear_owner(home);
        }
        for lane in self.lanes().iter() {
            let cache = &mut *lane.lock();
            cache.totals.bytes_freed = cache.totals.bytes_allocated;
            cache.totals.requested_freed = cache.totals.requested_allocated;
            cache.totals.frees = cache.totals.allocations;
            cache.waiting.clear();
            cache.loans.clear();
            cache.block_ids.clear();
            cache.heap = Heap::new();
        }
        self.ledger
            .lock()
            .books()
            .for_each(|book| book.reserved = 0);
    }

    /// Gives the work that uses the lanes' free and waiting blocks its time to end.
    fn let_finish(&self, lanes: &[Arc<Lane>], patience: Patience) -> Outcome {
        let deadline = Instant::now() + BRIEF_WAIT;
        let stall = Cell::new(STALL);
        let finish = |ticket: &Ticket| {
            let waited = match patience {
                Patience::Full => ticket.wait_on_host(),
                Patience::Bounded => {
                    let start = Instant::now();
                    let waited = ticket.wait_while_it_moves(stall.get());
                    // Each of several streams that are stuck need not be given the whole time.
                    let left = stall.get().saturating_sub(start.elapsed());
                    waited.inspect_err(|_| stall.set(left.max(BRIEF_WAIT)))
                }
                Patience::Passing | Patience::Brief | Patience::None => {
                    let may_end = patience == Patience::Brief && ticket.timeline.is_queue();
                    while !ticket.poll()
                        && may_end
                        && ticket.is_fenced()
                        && Instant::now() < deadline
                    {
                        std::thread::sleep(POLL_INTERVAL);
                    }
                    Ok(())
                }
            };
            match waited {
                // A graph, a capture, or work that is stuck: only the program can end those.
                Err(Status::NOT_READY) => Ok(()),
                result => result,
            }
        };
        let mut result = Ok(());
        for lane in lanes {
            result = result.and(lane.awaited().iter().try_for_each(finish));
            lane.settle();
            if lane
                .lock()
                .heap
                .free_blocks(self.abilities().granule)
                .next()
                .is_some()
            {
                result = result.and(finish(&lane.ticket()));
            }
        }
        if patience >= Patience::Bounded {
            let mut users = Vec::new();
            self.table
                .lock()
                .litter_users()
                .for_each(|ticket| merge_ticket(&mut users, ticket));
            result = result.and(users.iter().try_for_each(finish));
        }
        result
    }

    /// Turns finished pages into litter: `bytes` of them, if there are so many.
    fn discard_finished(
        &self,
        table: &mut PageTable,
        lanes: &[Arc<Lane>],
        bytes: u64,
        rounding: Rounding,
    ) -> u64 {
        let mut survey = Survey::new(self.abilities().granule);
        for lane in lanes {
            let cache = lane.lock();
            let finished = match Safeguard::FenceBeforeUnmap.is_on() {
                true => cache.timeline.finished(),
                false => u64::MAX,
            };
            survey.include(table, lane, cache, finished);
        }
        let mut by_size: Vec<_> = survey
            .idle
            .iter()
            .map(|page| page.size())
            .zip(0..)
            .collect();
        by_size.sort_unstable();
        let (mut chosen, mut released) = (Vec::new(), 0);
        while released < bytes && !by_size.is_empty() {
            let (size, index) = super::growth::take_nearest(&mut by_size, bytes - released);
            if rounding == Rounding::Down && released + size > bytes {
                break;
            }
            chosen.push(index);
            released += size;
        }
        for claim in survey.claim(&chosen) {
            self.clear_owner(claim.home.start);
            let is_mapped = self.abilities().addresses.is_some();
            table.discard(claim.home.start, is_mapped, None, &claim.lane.pool);
        }
        released
    }

    /// Unmaps and releases what no work can use any more. What fails stays for next time.
    pub(super) fn clear_litter(&self, table: &mut PageTable, memory: &dyn Memory) -> Outcome {
        let mut users = Vec::new();
        table
            .litter_users()
            .for_each(|ticket| merge_ticket(&mut users, ticket));
        for ticket in users {
            ticket.poll();
        }
        let mut result = Ok(());
        let PageTable { litter, holes, .. } = table;
        litter.retain(|litter| {
            if litter.users().is_some_and(|users| !users.is_finished())
                && Safeguard::FenceBeforeUnmappingAlias.is_on()
            {
                return true;
            }
            let (call, pool, size) = match litter {
                Litter::Mapping { range, pool, .. } => {
                    let call = memory.unmap(range.clone());
                    (call.map(|()| holes.give_back(range.clone())), pool, None)
                }
                Litter::Page {
                    handle, size, pool, ..
                } => (memory.release(*handle, *size), pool, Some(*size)),
            };
            self.ledger.lock().enter(pool, |book| {
                book.driver_calls += 1;
                if let (Ok(()), Some(size)) = (call, size) {
                    book.pages_released += 1;
                    book.reserved = book.reserved.saturating_sub(size);
                }
            });
            result = result.and(call);
            call.is_err()
        });
        result
    }
}
