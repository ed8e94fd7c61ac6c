//! Brings pages into a lane: from its own free blocks, from other lanes, and from the driver.

use std::sync::Arc;

use super::growth::{Budget, Filling};
use super::lane::Cache;
use super::layout::{lay_out, lay_out_unmapped};
use super::pages::PageTable;
use super::placement::{self, Window};
use super::survey::{IdlePage, Survey};
use super::transfer::Transfer;
use super::{Card, Lane, Ticket, Timeline};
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
    /// The finished pages of any pool, and all that the card has.
    Pressed(&'a dyn Memory),
    /// Also as few as will do of the pages that the stream can safely wait for.
    Waiting(&'a dyn Memory),
}

impl<'a> Reach<'a> {
    fn memory(self) -> Option<&'a dyn Memory> {
        match self {
            Self::InPlace => None,
            Self::Roomy(memory) | Self::Pressed(memory) | Self::Waiting(memory) => Some(memory),
        }
    }

    fn is_pressed(self) -> bool {
        matches!(self, Self::Pressed(_) | Self::Waiting(_))
    }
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
            let memory = reach.memory();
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
        let (budget, allocated) = match reach.memory() {
            None => (None, 0),
            Some(memory) => {
                let is_pressed = reach.is_pressed();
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
        let (stream, cached) = (Arc::clone(&cache.timeline), cache.levels().cached);
        let mut spots = placement::own_spots(table, &cache.heap, request.zone(), granule);
        let mut survey = Survey::new(granule);
        survey.include(table, lane, cache, u64::MAX);
        for (donor, usable) in donors {
            let cache = donor.lock();
            if Arc::ptr_eq(&cache.timeline, &usable.timeline) {
                survey.include(table, donor, cache, usable.epoch);
            }
        }
        if request.zone() == Zone::Small && !reach.is_pressed() {
            // Small blocks would pin a large page for a long time.
            survey.idle.retain(|page| page.size() == granule);
        }

        if budget.is_none_or(|budget| budget.slack >= request.size().next_multiple_of(granule)) {
            // Zones that took each other's pages in turn would keep a loop from settling.
            survey.idle.retain(|page| page.zone == request.zone());
        }

        if table.repeats.is_worth_aligning(request.size(), granule) && survey.idle.is_empty() {
            spots.retain(|spot| spot.range.start.is_multiple_of(granule));
        }
        let lay_out = |idle: &[IdlePage]| {
            if self.abilities().addresses.is_none() {
                return lay_out_unmapped(idle, request.size(), budget);
            }
            let spots = placement::all_spots(spots.clone(), table, idle);
            lay_out(table, &spots, idle, request.size(), budget)
        };
        let layout = if matches!(reach, Reach::Waiting(_)) {
            let lacking = request
                .size()
                .saturating_sub(cached + budget.map_or(0, |budget| budget.room));
            let counts = order_by_wait(&mut survey, &stream, lacking);
            (counts.into_iter()).find_map(|count| lay_out(&survey.idle[..count]))
        } else {
            lay_out(&survey.idle)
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
        let is_pressed = reach.is_pressed();
        // Which pages come is not known yet, so only a limit that they cannot break will do.
        let may_cross_pools = lane.pool.limit() >= self.abilities().capacity;
        let may_wait = matches!(reach, Reach::Waiting(_)) && lane.is_queue();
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
pub(super) fn usable(donor: &Lane, lane: &Lane, may_wait: bool) -> Ticket {
    let mut ticket = donor.ticket();
    ticket.epoch = if Arc::ptr_eq(&ticket.timeline, &lane.lock().timeline) {
        u64::MAX
    } else if !ticket.poll() && may_wait {
        ticket.timeline.promptly_fenced()
    } else {
        ticket.timeline.finished()
    };
    ticket
}

/// Puts the pages that `stream` must wait for last, the earliest freed first: a later free may be
/// behind work that waits for `stream`. Returns, in ascending order, the numbers of pages that end
/// with a whole epoch and hold `bytes`.
fn order_by_wait(survey: &mut Survey<'_>, stream: &Arc<Timeline>, bytes: u64) -> Vec<usize> {
    let mut pages = std::mem::take(&mut survey.idle);
    let wait = |page: &IdlePage| {
        if survey.must_wait(page, stream) {
            page.epoch
        } else {
            0
        }
    };
    pages.sort_by_key(wait);
    let (mut counts, mut count, mut found) = (Vec::new(), 0, 0);
    for epoch in pages.chunk_by(|one, other| wait(one) == wait(other)) {
        count += epoch.len();
        found += epoch.iter().map(IdlePage::size).sum::<u64>();
        if found >= bytes {
            counts.push(count);
        }
    }
    survey.idle = pages;
    counts
}
