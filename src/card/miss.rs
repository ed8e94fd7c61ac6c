//! What happens when a lane has no free block for a request: a ladder, cheapest rung first.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use super::Card;
use super::gather::{Gatherer, Reach};
use super::supply::Supply;
use crate::backend::{Outcome, Properties, Status};
use crate::heap::{Request, Zone};
use crate::lanes::Lane;
use crate::order::{Wait, Work};
use crate::policy::sizes;
use crate::policy::tuning::BRIEF_WAIT;

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    OutOfMemory,
    /// There may be memory, but tallow cannot use it. The driver's own allocator may do better.
    LeftToDriver(Status),
}

/// What a rung comes to: it ends the climb with a block or a failure, or the next rung is tried.
/// So here `?` returns on success too.
type Rung = ControlFlow<Result<u64, Failure>>;

const LEFT_TO_DRIVER: Rung = Break(Err(Failure::LeftToDriver(Status::OUT_OF_MEMORY)));

/// A block for the lane's stream, which must be the caller's.
pub(super) fn climb(card: &Card, lane: &Arc<Lane>, request: Request) -> Result<u64, Failure> {
    let limit = card.supply.limit().bytes().min(lane.pool().limit());
    if request.size() > card.properties().capacity.min(limit) {
        return Err(Failure::OutOfMemory);
    }
    let miss = Miss {
        card,
        lane,
        request,
    };
    let mut waits = Wait::BEFORE_FAILING.into_iter();
    loop {
        if let Break(result) = miss.ladder(waits.next()) {
            return result;
        }
    }
}

struct Miss<'a> {
    card: &'a Card,
    lane: &'a Arc<Lane>,
    request: Request,
}

impl Miss<'_> {
    /// Whatever needs no wait comes first, since the work that is waited for may itself be waiting
    /// for this stream. Without a `wait` to try on the last rung, the climb ends there.
    fn ladder(&self, wait: Option<Wait>) -> Rung {
        let (lanes, lane, request) = (self.card.lanes(), self.lane, self.request);
        if self.card.has_guard_pages {
            self.guarded_page()?;
            self.drivers_pools(wait, Supply::idle_bytes)?;
            return self.trim_or_give_up(wait);
        }

        // 1. The lane's own blocks, with those whose other users have finished.
        self.own_blocks()?;
        self.shared_page()?;

        // 2. Finished idle pages that lie in a row already.
        let mut gatherer = Gatherer::new(self.card, lane);
        tried(gatherer.gather(request, Reach::InPlace))?;

        // 3. New pages and moved ones, leaving the headroom free.
        tried(gatherer.prepare(request.size()).map(|()| None))?;
        drop(gatherer);
        self.new_and_moved_pages()?;

        // 4. The finished pages of any pool, the rest of the card, and other lanes' free blocks.
        self.card.supply.spare_the_headroom(request.size());
        self.without_waiting(&mut Gatherer::new(self.card, lane))?;

        // 5. What the driver would call free, some of it behind a wait on the host.
        self.drivers_pools(wait, Supply::finished_bytes)?;
        self.card.supply.settle_possible_users(Some(lane));
        self.streams_that_progress()?;
        let mut gatherer = Gatherer::new(self.card, lane);
        self.without_waiting(&mut gatherer)?;

        if self.card.supply.pages().backend().may_stall_streams() {
            // 6. The lane's own blocks that other streams have freed, behind a wait on the device.
            while self.is_worth_waiting_for_own() && lane.reclaim_by_waiting(request.size()) {
                self.without_waiting(&mut gatherer)?;
            }

            // 7. Other lanes' pages and blocks, behind a wait on the device.
            tried(gatherer.gather(request, Reach::Unfinished))?;
            found(lanes.borrow(lane, request, true))?;
        }
        drop(gatherer);

        // 8. Release idle pages: for the driver to use if it can, or else to climb again.
        self.drivers_pools(wait, Supply::idle_bytes)?;
        self.own_pages_through_the_driver(wait)?;
        self.trim_or_give_up(wait)
    }

    fn own_blocks(&self) -> Rung {
        let (lanes, lane, request) = (self.card.lanes(), self.lane, self.request);
        lane.reclaim_for_own_use(request.size());
        found(lanes.search(lane, lane.lock(), request, request.zone()))
    }

    /// A page for each of very many streams would fill the card, however little they keep on them.
    fn shared_page(&self) -> Rung {
        let (lanes, lane, request) = (self.card.lanes(), self.lane, self.request);
        let Properties {
            capacity, granule, ..
        } = *self.card.properties();
        let must_share = request.zone() == Zone::Small
            && lanes.all().len() > sizes::lanes_with_small_pages(capacity, granule)
            && lane.lock().heap().bytes() == 0;
        let borrow = || lanes.borrow_from_others(lane, request, &[Zone::Small], false);
        found(must_share.then(borrow).flatten())
    }

    /// A thread that is far ahead of its streams lets them catch up, or each would need a cache of
    /// its own. The host waits, and only briefly, since a stream may be waiting for the thread.
    fn new_and_moved_pages(&self) -> Rung {
        self.lane.stream().note_thread();
        let mut pending = self.card.lanes().work_in_the_way_of(self.lane);
        loop {
            let next = Work::next_to_finish(&pending);
            let reach = (next.as_ref()).map_or(Reach::AboveHeadroom, |_| Reach::NearPeak);
            let outcome = Gatherer::new(self.card, self.lane).gather(self.request, reach);
            let is_worth_waiting = |_: &Work| match outcome {
                Ok(None) => self.would_take_headroom(),
                _ => outcome == Err(Status::NOT_READY),
            };
            let Some(work) = next.filter(is_worth_waiting) else {
                return tried(outcome);
            };
            if work.wait_while_progressing(BRIEF_WAIT).is_err() {
                // The others may be behind the same thing.
                pending.drain(..).for_each(|work| work.note_stuck());
            }
            self.own_blocks()?;
        }
    }

    /// Whether the next rung could do with the rest of the card, which libraries are counting on.
    fn would_take_headroom(&self) -> bool {
        let (supply, size) = (&self.card.supply, self.request.size());
        let room = supply.room(self.lane.pool(), supply.free_bytes().unwrap_or(0));
        size <= room.saturating_add(self.lane.cached())
    }

    fn without_waiting(&self, gatherer: &mut Gatherer<'_>) -> Rung {
        let (lanes, lane, request) = (self.card.lanes(), self.lane, self.request);
        if self.card.properties().can_map() {
            // Pages that were freed on other streams go to their lanes, where later rungs look.
            lanes.pass_waiting_pages_on(lane);
        }
        self.own_blocks()?;
        tried(gatherer.gather(request, Reach::WholeCard))?;
        found(lanes.borrow(lane, request, false))
    }

    /// Without tallow, what is idle in the driver's pools would have served the request. The driver
    /// can count on the pages that `can_go_back`, beside its own.
    fn drivers_pools(&self, wait: Option<Wait>, can_go_back: fn(&Supply) -> u64) -> Rung {
        let (supply, pool, size) = (&self.card.supply, self.lane.pool(), self.request.size());
        let queued = supply.empty_drivers_pools().unwrap_or(0);
        // Only the driver can order a stream behind the frees that are queued in its own pool.
        let may_help =
            wait.is_some() && self.card.properties().can_map() && pool.limit() == u64::MAX;
        let room = || supply.available_with(supply.free_bytes().unwrap_or(0), can_go_back(supply));
        if may_help && queued > 0 && size <= queued + room() {
            self.without_waiting(&mut Gatherer::new(self.card, self.lane))?;
            return LEFT_TO_DRIVER;
        }
        Continue(())
    }

    /// Pages that cannot be moved can be joined only by the driver, which needs no wait for that.
    fn own_pages_through_the_driver(&self, wait: Option<Wait>) -> Rung {
        let (supply, lane) = (&self.card.supply, self.lane);
        let may_help = wait.is_some_and(Wait::is_long)
            && supply.pages().backend().can_release_behind()
            && lane.pool().limit() == u64::MAX
            && lane.stream().is_real();
        let would_fit = || {
            let idle = self.card.lanes().idle_bytes(&mut lane.lock());
            let room = || supply.available_with(supply.free_bytes().unwrap_or(0), idle);
            idle > 0 && self.request.size() <= room()
        };
        if may_help && would_fit() && supply.mapper().release_in_order(lane).is_ok() {
            return LEFT_TO_DRIVER;
        }
        Continue(())
    }

    /// Of several streams that could be waited for, one may be waiting for this one. So the host
    /// first gives each a moment to finish.
    fn streams_that_progress(&self) -> Rung {
        let (own, mut pending) = (self.lane.stream(), self.card.lanes().pending_work());
        pending.retain(|work| !work.is_on(&own) && work.stream().is_real() && work.is_fenced());
        for work in pending.iter().filter(|_| pending.len() > 1) {
            if work
                .wait_while_progressing(BRIEF_WAIT / pending.len() as u32)
                .is_ok()
            {
                self.without_waiting(&mut Gatherer::new(self.card, self.lane))?;
            }
        }
        Continue(())
    }

    fn guarded_page(&self) -> Rung {
        // What stays is tried again next time.
        let _ = self.card.supply.trim(None, 0, Wait::Never);
        tried(Gatherer::new(self.card, self.lane).guarded_page(self.request))
    }

    /// Whether the lane's waiting blocks may be enough, or nothing else can be.
    fn is_worth_waiting_for_own(&self) -> bool {
        let (supply, size) = (&self.card.supply, self.request.size());
        let free = supply.free_bytes().unwrap_or(0);
        size <= self.lane.cached().saturating_add(free)
            || size > supply.available_to(self.lane.pool())
    }

    /// Idle pages can be of the wrong size, in the wrong pool, or behind a fence that only the host
    /// can wait for. Once they are released, they can be made anew as they are needed.
    fn trim_or_give_up(&self, wait: Option<Wait>) -> Rung {
        let (supply, pool, size) = (&self.card.supply, self.lane.pool(), self.request.size());
        let can_map = self.card.properties().can_map();
        match (supply.could_ever_fit(pool, size), wait) {
            (true, Some(wait)) => {
                supply.start_afresh(pool, wait);
                Continue(())
            }
            (true, None) if can_map && supply.mapper().find_addresses(size).is_none() => {
                LEFT_TO_DRIVER
            }
            _ => Break(Err(Failure::OutOfMemory)),
        }
    }
}

fn found(block: Option<u64>) -> Rung {
    block.map_or(Continue(()), |address| Break(Ok(address)))
}

/// If the driver has run out of memory, a later rung may still succeed.
fn tried(outcome: Outcome<Option<u64>>) -> Rung {
    match outcome {
        Ok(block) => found(block),
        Err(Status::OUT_OF_MEMORY) => Continue(()),
        Err(status) => Break(Err(Failure::LeftToDriver(status))),
    }
}
