//! Brings pages into a lane: finds the idle ones that it may have, asks the policy for a plan, and
//! has that carried out.

use std::ops::Range;
use std::sync::Arc;

use super::Card;
use crate::backend::{Outcome, Status};
use crate::books::Entry;
use crate::heap::{FreeBlock, Request, Zone};
use crate::lanes::{Lane, LaneGuard};
use crate::order::Work;
use crate::pages::{IdlePages, Mapper, Transfer};
use crate::policy::tuning::{MANY_LANES, SAMPLED_BLOCKS};
use crate::policy::{self, Budget, Goal, Offer, PagePlan, Situation};

/// Whose idle pages a miss may take, and how far it may grow. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    /// The pool's finished pages, where they are mapped already.
    InPlace,
    /// The same anywhere, and new pages that leave the pool near its peak. If more are needed, the
    /// answer is [`Status::NOT_READY`].
    NearPeak,
    /// New pages that leave the headroom free.
    AboveHeadroom,
    /// The finished pages of any pool, and all that the card has free.
    WholeCard,
    /// As few as will do of the pages that the stream can safely wait for.
    Unfinished,
}

/// Keeps other threads from changing the card's pages while it lasts.
pub(super) struct Gatherer<'a> {
    card: &'a Card,
    lane: &'a Arc<Lane>,
    mapper: Mapper<'a>,
}

impl<'a> Gatherer<'a> {
    pub(super) fn new(card: &'a Card, lane: &'a Arc<Lane>) -> Self {
        let mapper = card.supply.mapper();
        if card.lanes().all().len() > MANY_LANES {
            card.lanes().prune();
        }
        Self { card, lane, mapper }
    }

    pub(super) fn mapper(&mut self) -> &mut Mapper<'a> {
        &mut self.mapper
    }

    /// To be called before anything that calls the driver for `size` bytes.
    pub(super) fn prepare(&mut self, size: u64) -> Outcome {
        self.mapper.prepare(self.lane.pool(), size)
    }

    /// Brings in pages for `request`, and allocates from them.
    pub(super) fn gather(&mut self, request: Request, reach: Reach) -> Outcome<Option<u64>> {
        let (lanes, lane) = (self.card.lanes(), self.lane);
        // Another thread on the same stream may take the free bytes that a plan builds on.
        while let Some(transfer) = self.plan(request, reach)? {
            let serve = |state| lanes.search(lane, state, request, request.zone());
            if let Some(address) = self.carry_out(transfer, request, serve)? {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    /// A block at the end of a new page, between addresses that lead nowhere.
    pub(super) fn guarded_page(&mut self, request: Request) -> Outcome<Option<u64>> {
        let size = self.card.footprint(request.size());
        self.prepare(size + 2 * self.card.properties().granule)?;
        let (budget, _) = self.budget(size, Reach::WholeCard)?;
        let view = self.mapper.view(&[], &[]);
        let Some(plan) = policy::plan(&view, Goal::GuardedPage(size), Some(budget)) else {
            return Ok(None);
        };
        let address = plan.start + size - request.size();
        let transfer = Transfer::new(IdlePages::new(Offer::ALL), plan);
        self.carry_out(transfer, request, self.serve_at(request, address))
    }

    /// Makes the large block at `address` serve `request`, with pages after it where it has no
    /// neighbour.
    pub(super) fn lengthen(&mut self, address: u64, request: Request) -> Option<u64> {
        let (lanes, lane) = (self.card.lanes(), self.lane);
        let start = lane.lock().heap().open_end(address, Zone::Large)?;
        let bytes = (address + request.size()).checked_sub(start);
        let bytes = bytes.filter(|&bytes| bytes > 0 && request.zone() == Zone::Large)?;
        // Garbage may be in the way. What cannot be collected is tried again at the next miss.
        let _ = self.mapper.collect_garbage();
        let (budget, _) = self.budget(bytes, Reach::AboveHeadroom).ok()?;

        let (mut idle, _) =
            IdlePages::of_lane(&self.mapper, lane, lane.lock(), Zone::Large, Offer::ALL);
        idle.retain(|page| !(address..start).contains(&page.home.start));
        let view = self.mapper.view(idle.list(), &[]);
        let plan = policy::plan(&view, Goal::AtLeast { start, bytes }, Some(budget))?;
        let serve = |state| lanes.resize(lane, state, address, request);
        (self.carry_out(Transfer::new(idle, plan), request, serve)).ok()?
    }

    /// Fills the unmapped `range` with pages that any stream can use at once. `request` is for one
    /// block that ends there, and takes the place of the block at its start, if there is one.
    pub(super) fn fill(&mut self, range: Range<u64>, request: Request) -> Outcome {
        let (lanes, lane) = (self.card.lanes(), self.lane);
        let (start, bytes) = (range.start, range.end - range.start);
        let (budget, _) = self.budget(bytes, Reach::WholeCard)?;
        self.card.supply.poll(Some(lane.pool()));
        let donors = lanes.of(Some(lane.pool()));
        let idle = IdlePages::finished(&self.mapper, &donors);
        let view = self.mapper.view(idle.list(), &[]);
        let plan = policy::plan(&view, Goal::Exactly { start, bytes }, Some(budget));
        let transfer = Transfer::new(idle, plan.ok_or(Status::OUT_OF_MEMORY)?);

        let address = range.end - request.size();
        let serve_anew = self.serve_at(request, address);
        let serve = |state| match address < start {
            true => lanes.resize(lane, state, address, request),
            false => serve_anew(state),
        };
        let block = self.carry_out(transfer, request, serve)?;
        block.map(drop).ok_or(Status::NOT_READY)
    }

    fn serve_at(
        &self,
        request: Request,
        address: u64,
    ) -> impl FnOnce(LaneGuard<'a>) -> Option<u64> + use<'a> {
        let (lanes, lane) = (self.card.lanes(), self.lane);
        move |mut state| {
            let block = state.allocate_at(request, address);
            Some(lanes.record_allocation(lane, state, block, None))
        }
    }

    /// Gives the pages to the lane, and has `serve` find the block there.
    fn carry_out(
        &mut self,
        transfer: Transfer,
        request: Request,
        serve: impl FnOnce(LaneGuard<'a>) -> Option<u64>,
    ) -> Outcome<Option<u64>> {
        let (is_miss, has_grown) = (transfer.calls_the_driver(), transfer.creates_pages());
        let is_loop_block = transfer.changes_homes() && self.mapper.history().is_unsettled();
        let block = serve(self.mapper.carry_out(transfer, self.lane, request.zone())?);
        if let Some(address) = block.filter(|_| is_loop_block) {
            self.lane.lock().note_loop_block(address);
        }
        if is_miss && block.is_some() {
            let bytes = request.size();
            (self.card.lanes()).record(self.lane.pool(), [Entry::Miss { bytes }]);
        }
        if has_grown {
            (self.card.headroom).note_growth(&self.card.supply, self.free_bytes());
        }
        Ok(block)
    }

    fn plan(&mut self, request: Request, reach: Reach) -> Outcome<Option<Transfer>> {
        let (lane, size, zone) = (self.lane, request.size(), request.zone());
        let granule = self.card.properties().granule;
        let budget = (reach > Reach::InPlace).then(|| self.budget(size, reach));
        let (budget, allocated) = budget.transpose()?.unzip();
        let lanes = self.card.lanes().all();
        let donors = self.donors(&lanes, size, reach);
        if let (Reach::InPlace, Zone::Large) = (reach, zone)
            && let Some(transfer) = self.whole_free_block(&donors, size)
        {
            return Ok(Some(transfer));
        }

        let awaited = donors.iter().map(|(_, usable)| usable.stream());
        let awaited =
            awaited.filter(|&stream| reach == Reach::Unfinished && !lane.lock().is_for(stream));
        let awaited: Vec<_> = awaited
            .map(|one| (Arc::clone(one), one.fence_times()))
            .collect();
        let offer = Offer::new(request, granule, budget, reach >= Reach::WholeCard);
        let state = lane.lock();
        let cached = state.levels().cached;
        let (mut idle, mut free_edges) = IdlePages::of_lane(&self.mapper, lane, state, zone, offer);
        for (donor, usable) in donors {
            let state = donor.lock();
            if state.is_for(usable.stream()) {
                idle.include(&self.mapper, donor, state, usable.epoch());
            }
        }
        if idle.list().is_empty() && self.mapper.history().is_worth_aligning(size, granule) {
            free_edges.retain(|range| range.start.is_multiple_of(granule));
        }

        let goal = match self.card.properties().can_map() {
            true => Goal::Block(size),
            false => Goal::WholePage(size),
        };
        let prefixes = if reach == Reach::Unfinished {
            let room = budget.map_or(0, |budget| budget.room());
            idle.sort_by_wait(&awaited, size.saturating_sub(cached + room))
        } else {
            vec![idle.list().len()]
        };
        let plan = prefixes.into_iter().find_map(|count| {
            let view = self.mapper.view(&idle.list()[..count], &free_edges);
            policy::plan(&view, goal, budget)
        });
        if let (Reach::NearPeak, Some(plan), Some(budget)) = (reach, &plan, budget)
            && !plan.stays_near_peak(budget)
        {
            return Err(Status::NOT_READY);
        }
        Ok(plan.map(|plan| {
            (self.mapper.history()).note(size, allocated.unwrap_or(0), &plan);
            Transfer::new(idle, plan)
        }))
    }

    /// How far the pool may grow for `size` more bytes, and how many it has allocated.
    fn budget(&mut self, size: u64, reach: Reach) -> Outcome<(Budget, u64)> {
        let (card, pool) = (self.card, self.lane.pool());
        let may_use_headroom = reach >= Reach::WholeCard;
        let spared = if may_use_headroom {
            0
        } else {
            card.headroom.bytes()
        };
        let free = self.free_bytes()?.saturating_sub(spared);
        let figures = card.lanes().figures(Some(pool));
        let allocated = figures.levels().allocated;
        let is_shared = card.lanes().of(Some(pool)).len() > 1;
        let is_thrashing = (self.mapper.history()).is_thrashing(size, allocated, is_shared);
        // Pages that turn out to have finished can be traded without growing.
        let own_work = self.lane.work_on_free_blocks();
        own_work.poll();
        let situation = Situation {
            high_water: figures.high_water().max(allocated + size),
            reserved: figures.reserved(),
            largest_block: size.max(self.mapper.history().largest_moved()),
            merges_with: pool.merges_with(),
            stranded: card.lanes().breakdown(Some(pool)).stranded,
            room: card.supply.room(pool, free),
            may_trade: !card.properties().faults_pages_in && own_work.stream().is_real(),
            has_pages_leaving: self.mapper.has_pages_leaving(),
            can_move_pages: card.properties().can_map(),
            is_thrashing: is_thrashing && !may_use_headroom,
            is_looping: self.mapper.history().is_looping() && !may_use_headroom,
        };
        let budget = Budget::new(card.slack, card.properties().granule, situation);
        Ok((budget, allocated))
    }

    fn free_bytes(&self) -> Outcome<u64> {
        self.card.supply.free_bytes_in(self.mapper.memory()?)
    }

    /// The other lanes that may give pages, each with how far its free blocks can be used.
    fn donors<'l>(
        &self,
        lanes: &'l [Arc<Lane>],
        size: u64,
        reach: Reach,
    ) -> Vec<(&'l Arc<Lane>, Work)> {
        let (pool, properties) = (self.lane.pool(), self.card.properties());
        let may_use_headroom = reach >= Reach::WholeCard;
        // The pages are not chosen yet, so a pool with a limit could not be sure to keep it.
        let may_cross_pools = pool.limit() >= properties.capacity;
        let may_give = |donor: &&Arc<Lane>| {
            let is_open_to_all = may_use_headroom || donor.pool().is_retired();
            !Arc::ptr_eq(donor, self.lane)
                && (donor.is_in(pool) || (may_cross_pools && is_open_to_all))
        };
        let offer = |donor: &'l Arc<Lane>| {
            donor.reclaim();
            let operations = || donor.lock().counters().operations();
            let before = operations();
            if donor.cached() < properties.granule.min(size) {
                return None;
            }
            let stream = self.lane.stream();
            let may_wait = reach == Reach::Unfinished && stream.is_real();
            let usable = donor.usable_by(&stream, may_wait);
            // A lane that was used while it was polled is active, and would take its pages back.
            (may_use_headroom || operations() == before).then_some((donor, usable))
        };
        lanes.iter().filter(may_give).filter_map(offer).collect()
    }

    /// All idle pages of one free block of another lane, if they hold `size` bytes. When streams
    /// take turns, the next requests are then hits. The block must have finished, or others could
    /// have what is left of it only behind this lane's stream, which may be stuck.
    fn whole_free_block(&self, donors: &[(&Arc<Lane>, Work)], size: u64) -> Option<Transfer> {
        donors.iter().find_map(|(donor, usable)| {
            let state = Some(donor.lock()).filter(|state| state.is_for(usable.stream()))?;
            let is_enough = |block: &FreeBlock| {
                block.epoch <= usable.stream().finished()
                    && self.mapper.page_bytes_within(block.range.clone()) >= size
            };
            let enough = state
                .heap()
                .free_blocks(size)
                .take(SAMPLED_BLOCKS)
                .filter(is_enough);
            let block = enough.min_by_key(|block| block.range.end - block.range.start)?;
            let idle = IdlePages::of_block(&self.mapper, donor, state, block);
            let plan = PagePlan::at_homes(idle.list());
            Some(Transfer::new(idle, plan))
        })
    }
}
