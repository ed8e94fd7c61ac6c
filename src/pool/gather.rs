//! Brings pages into a lane: from its own free blocks, from other lanes, and from the driver.

use std::sync::Arc;

use super::growth::{Budget, Filling};
use super::lane::Cache;
use super::layout::{lay_out, lay_out_unmapped};
use super::pages::PageTable;
use super::placement::{self, Window};
use super::survey::Survey;
use super::transfer::Transfer;
use super::{Card, Lane, Ticket};
use crate::backend::{Memory, Outcome};
use crate::heap::{FreeBlock, Request, Zone};
use crate::sync::MutexGuard;

/// Whose idle pages a miss may take, and how far it may grow.
#[derive(Clone, Copy)]
pub(super) enum Reach<'a> {
    /// The pool's finished pages, where they are mapped already.
    InPlace,
    /// The pool's finished pages, and new ones that leave the headroom alone.
    Roomy(&'a dyn Memory),
    /// Any idle page that the stream can wait for, and then all that the card has.
    Pressed(&'a dyn Memory),
}

impl Card {
    /// Brings pages into the lane, and allocates from them.
    pub(super) fn gather(
        &self,
        table: &mut PageTable,
        lane: &Arc<Lane>,
        request: Request,
        reach: Reach<'_>,
    ) -> Outcome<Option<u64>> {
        // Another thread on the same stream may take the free bytes that a plan builds on.
        loop {
            let Some(plan) = self.plan(table, lane, request, reach)? else {
                return Ok(None);
            };
            let memory = match reach {
                Reach::InPlace => None,
                Reach::Roomy(memory) | Reach::Pressed(memory) => Some(memory),
            };
            let serve =
                |cache: MutexGuard<'_, Cache>| self.search_in(lane, cache, request, request.zone());
            if let Some(address) = self.carry_out(table, memory, lane, request, plan, serve)? {
                return Ok(Some(address));
            }
        }
    }

    fn plan(
        &self,
        table: &mut PageTable,
        lane: &Arc<Lane>,
        request: Request,
        reach: Reach<'_>,
    ) -> Outcome<Option<Transfer>> {
        let granule = self.abilities().granule;
        let (budget, allocated) = match reach {
            Reach::InPlace => (None, 0),
            Reach::Roomy(memory) | Reach::Pressed(memory) => {
                let is_pressed = matches!(reach, Reach::Pressed(_));
                let (budget, allocated) = self.budget(table, memory, lane, request, is_pressed)?;
                (Some(budget), allocated)
            }
        };
        let lanes = self.lanes();
        let donors = self.donors(&lanes, lane, request, reach);

        if matches!(reach, Reach::InPlace)
            && request.zone() == Zone::Large
            && let Some(transfer) = self.hand_over_block(table, &donors, request.size())
        {
            return Ok(Some(transfer));
        }

        let cache = lane.lock();
        let mut spots = placement::own_spots(table, &cache.heap, request.zone(), granule);
        let mut survey = Survey::new(granule);
        survey.include(table, lane, cache, u64::MAX);
        for (donor, usable) in donors {
            let cache = donor.lock();
            if Arc::ptr_eq(&cache.timeline, &usable.timeline) {
                survey.include(table, donor, cache, usable.epoch);
            }
        }
        if request.zone() == Zone::Small && !matches!(reach, Reach::Pressed(_)) {
            // Small blocks would pin a large page for a long time.
            survey.idle.retain(|page| page.size() == granule);
        }

        if budget.is_none_or(|budget| budget.slack >= request.size().next_multiple_of(granule)) {
            // Zones that took each other's pages in turn would keep a loop from settling.
            survey.idle.retain(|page| page.zone == request.zone());
        }

        let layout = if self.abilities().addresses.is_some() {
            if table.repeats.is_worth_aligning(request.size(), granule) && survey.idle.is_empty() {
                spots.retain(|spot| spot.range.start.is_multiple_of(granule));
            }
            let spots = placement::all_spots(spots, table, &survey.idle);
            lay_out(table, &spots, &survey.idle, request.size(), budget)
        } else {
            lay_out_unmapped(&survey.idle, request.size(), budget)
        };
        Ok(layout.map(|(window, filling)| {
            table.repeats.note(request.size(), allocated, &filling);
            Transfer::new(survey, window, filling)
        }))
    }

    /// The budget for `request`, and the bytes that its pool has allocated.
    pub(super) fn budget(
        &self,
        table: &PageTable,
        memory: &dyn Memory,
        lane: &Lane,
        request: Request,
        is_pressed: bool,
    ) -> Outcome<(Budget, u64)> {
        let free = self.free_bytes(memory)?;
        let spared = if is_pressed { 0 } else { self.headroom.bytes() };
        let room = self.room(&lane.pool, free.saturating_sub(spared));
        let book = self.book(Some(&lane.pool));
        let allocated = book.levels.allocated;
        let high_water = book.high_water.max(allocated + request.size());
        let granule = self.abilities().granule;
        let stranded = self.census(Some(&lane.pool)).stranded;
        let mut budget = Budget::new(
            self.slack,
            high_water,
            book.reserved,
            stranded,
            room,
            granule,
        );
        budget.may_trade = !self.abilities().faults_pages_in && lane.is_queue();
        if table.leaving() > 0 {
            budget.advance = 0;
        }
        // Finished pages can be traded without growing.
        lane.ticket().poll();
        let is_shared = self.lanes_of(Some(&lane.pool)).len() > 1;
        if !is_pressed
            && table
                .repeats
                .is_thrashing(request.size(), allocated, is_shared)
        {
            budget.slack = room;
        }
        Ok((budget, allocated))
    }

    /// The other lanes that may give pages, each with the last epoch that can be used.
    fn donors<'a>(
        &self,
        lanes: &'a [Arc<Lane>],
        lane: &Arc<Lane>,
        request: Request,
        reach: Reach<'_>,
    ) -> Vec<(&'a Arc<Lane>, Ticket)> {
        let is_pressed = matches!(reach, Reach::Pressed(_));
        // Which pages come is not known yet, so only a limit that they cannot break will do.
        let may_cross_pools = lane.pool.limit() >= self.abilities().capacity;
        let may_wait = is_pressed && lane.is_queue();
        let mut donors = Vec::new();
        for donor in lanes.iter().filter(|donor| !Arc::ptr_eq(donor, lane)) {
            let same_pool = Arc::ptr_eq(&donor.pool, &lane.pool);
            if same_pool || (may_cross_pools && (is_pressed || donor.pool.is_retired())) {
                donor.settle();
                let (cached, operations) = {
                    let cache = donor.lock();
                    (cache.levels().cached, cache.totals.operations())
                };
                if cached < self.abilities().granule.min(request.size()) {
                    continue;
                }
                let usable = usable(donor, lane, may_wait);
                // A lane that is running this very moment would only have to take its pages back.
                if is_pressed || donor.lock().totals.operations() == operations {
                    donors.push((donor, usable));
                }
            }
        }
        donors
    }

    /// All idle pages of one free block of another lane, if they hold the request. When streams
    /// take turns, the next requests are then hits.
    fn hand_over_block(
        &self,
        table: &PageTable,
        donors: &[(&Arc<Lane>, Ticket)],
        size: u64,
    ) -> Option<Transfer> {
        donors.iter().find_map(|(donor, usable)| {
            let cache = donor.lock();
            let is_enough = |block: &FreeBlock| {
                let pages = table.within(block.range.clone());
                block.epoch <= usable.epoch
                    && pages
                        .map(|page| page.range.end - page.range.start)
                        .sum::<u64>()
                        >= size
            };
            let block = cache.heap.free_blocks(size).find(is_enough)?;
            if !Arc::ptr_eq(&cache.timeline, &usable.timeline) {
                return None;
            }
            let survey = Survey::of_block(table, donor, cache, block);
            let pages = survey
                .idle
                .iter()
                .map(|page| page.home.start)
                .enumerate()
                .collect();
            let window = Window {
                pages,
                ..Window::default()
            };
            Some(Transfer::new(survey, window, Filling::default()))
        })
    }
}

/// How far the free blocks of `donor` are safe for `lane`, or can be made so by a wait.
fn usable(donor: &Lane, lane: &Lane, may_wait: bool) -> Ticket {
    let mut ticket = donor.ticket();
    ticket.epoch = if Arc::ptr_eq(&ticket.timeline, &lane.lock().timeline) {
        u64::MAX
    } else if may_wait && !ticket.poll() {
        let mark = ticket.timeline.cover(ticket.epoch);
        mark.map_or(ticket.timeline.finished(), |mark| mark.epoch)
    } else {
        ticket.timeline.poll(ticket.epoch)
    };
    ticket
}
