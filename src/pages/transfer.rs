//! Carries out a plan: gives its pages to a lane, wholly or not at all.

use std::ops::Range;
use std::sync::Arc;

use super::Mapper;
use super::idle::{Claim, IdlePages};
use super::mapper::Row;
use super::table::Addresses;
use crate::backend::Outcome;
use crate::books::Entry;
use crate::heap::Zone;
use crate::lanes::{Lane, LaneGuard};
use crate::order::Work;
use crate::policy::PagePlan;
use crate::safeguard::Safeguard;

/// A [`PagePlan`] whose idle pages have been taken out of their lanes.
pub(crate) struct Transfer {
    /// In address order, each with its new home.
    reused: Vec<(Claim, u64)>,
    traded: Vec<Claim>,
    /// The old homes of the last of `reused`, which are not mapped at their new ones yet.
    moved: Vec<Range<u64>>,
    start: u64,
    created: Vec<u64>,
}

impl Transfer {
    pub(crate) fn new(idle: IdlePages<'_>, plan: PagePlan) -> Self {
        let (mut chosen, mut homes): (Vec<_>, Vec<_>) = plan.in_place.into_iter().unzip();
        let (mut moved, mut end) = (Vec::new(), plan.start);
        for index in plan.moved {
            let page = &idle.list()[index];
            moved.push(page.home.clone());
            chosen.push(index);
            homes.push(end);
            end += page.size();
        }
        chosen.extend(plan.traded);
        let mut claims = idle.claim(&chosen);
        Self {
            traded: claims.split_off(homes.len()),
            reused: claims.into_iter().zip(homes).collect(),
            moved,
            start: plan.start,
            created: plan.created,
        }
    }

    pub(crate) fn changes_homes(&self) -> bool {
        (self.reused.iter()).any(|(claim, home)| claim.home.start != *home)
    }

    pub(crate) fn creates_pages(&self) -> bool {
        !self.created.is_empty()
    }

    pub(crate) fn calls_the_driver(&self) -> bool {
        self.creates_pages() || !self.moved.is_empty()
    }
}

impl Mapper<'_> {
    /// Returns the lane still locked, so that no other thread can have the pages first.
    pub(crate) fn carry_out<'l>(
        &mut self,
        transfer: Transfer,
        lane: &'l Arc<Lane>,
        zone: Zone,
    ) -> Outcome<LaneGuard<'l>> {
        let (lanes, can_map) = (self.lanes, self.can_map());
        if !transfer.traded.is_empty() {
            (transfer.traded.into_iter()).for_each(|claim| self.discard(claim));
            // First, so that the pool does not grow. If it fails, the card may still have room.
            let _ = self.collect_garbage();
        }

        let stream = lane.stream();
        let mut users = Work::merge(transfer.reused.iter().map(|(claim, _)| &claim.last_use));
        users.retain(|work| !work.is_finished());
        let order_behind_users = || {
            let mut others = users.iter().filter(|work| !work.is_on(&stream));
            others.try_for_each(|work| {
                if Safeguard::WaitBeforeReuse.is_on() {
                    work.wait_on_device(&stream)?;
                    lanes.record(lane.pool(), [Entry::StreamWait]);
                }
                Ok(())
            })
        };
        let row = Row {
            start: transfer.start,
            addresses: Addresses::Common,
            moved: &transfer.moved,
            created: &transfer.created,
        };
        let created = match self.map(lane.pool(), &row, order_behind_users) {
            Ok(created) => created,
            Err(status) => {
                for (claim, _) in transfer.reused {
                    let mut state = claim.lane.lock();
                    let epoch = state.epoch_of(&claim.last_use);
                    state.add_pages(claim.zone, claim.home, epoch, can_map);
                }
                return Err(status);
            }
        };

        let mut homes = self.adopt(transfer.reused, lane);
        (created.iter()).for_each(|home| lanes.set_owner(home.clone(), lane));
        homes.extend(created);
        lanes.record(
            lane.pool(),
            [Entry::PagesMoved(transfer.moved.len() as u64)],
        );
        // A wait that has just been queued is in the stream's current epoch.
        let last_use = |work: &Work| match work.is_on(&stream) {
            true => work.epoch(),
            false => stream.epoch(),
        };
        let epoch = users.iter().map(last_use).max().unwrap_or(0);
        let mut state = lane.lock();
        if let (Some(first), Some(last)) = (homes.first(), homes.last()) {
            state.add_pages(zone, first.start..last.end, epoch, can_map);
        }
        Ok(state)
    }

    /// Returns the idle pages of `lane` that a loop has moved to where they came from. Each round
    /// then starts from the same layout, makes the same moves, and finds them mapped already.
    pub(crate) fn return_to_origins(&mut self, lane: &Arc<Lane>) {
        let idle = IdlePages::all_of(self, lane);
        let pages = idle.list().iter().enumerate();
        let (chosen, origins): (Vec<_>, Vec<_>) = pages
            .filter_map(|(index, page)| Some((index, self.table.origin(page.number)?)))
            .unzip();
        let pages = Vec::from_iter(idle.claim(&chosen).into_iter().zip(origins));
        let is_continued = |(low, start): &(Claim, u64), (high, next): &(Claim, u64)| {
            start + low.size() == *next
                && (low.zone, low.last_use.epoch()) == (high.zone, high.last_use.epoch())
        };
        let rows = pages.chunk_by(is_continued).map(|row| {
            let (first, start) = &row[0];
            let end = start + row.iter().map(|(page, _)| page.size()).sum::<u64>();
            (first.zone, *start..end, first.last_use.clone())
        });
        let rows = Vec::from_iter(rows);
        self.adopt(pages, lane);
        let mut state = lane.lock();
        for (zone, range, last_use) in rows {
            let epoch = state.epoch_of(&last_use);
            state.add_pages(zone, range, epoch, true);
        }
    }

    /// Records that `lane` now has each page at an address where it is mapped. Returns their new homes.
    fn adopt(&mut self, pages: Vec<(Claim, u64)>, lane: &Arc<Lane>) -> Vec<Range<u64>> {
        let changes = (pages.iter())
            .filter(|(page, address)| *address != page.home.start || !Arc::ptr_eq(&page.lane, lane))
            .map(|(page, address)| (page.lane.pool(), page.home.clone(), *address));
        self.lanes.change_owner(changes, lane);
        let adopt = |(page, address): (Claim, u64)| {
            let (size, pool) = (page.size(), lane.pool());
            if !page.lane.is_in(pool) {
                (self.lanes).with_ledger(|ledger, _| ledger.transfer(page.lane.pool(), pool, size));
            }
            if address != page.home.start {
                self.table.rehome(page.number, address, page.last_use, pool);
            }
            address..address + size
        };
        pages.into_iter().map(adopt).collect()
    }
}
