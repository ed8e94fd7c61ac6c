//! What happens when a lane has no free block for a request: a ladder, cheapest rung first.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use super::growth::{self, Budget, Filling};
use super::lane::Loan;
use super::pages::PageTable;
use super::placement::{self, Need, Window};
use super::survey::{IdlePage, Survey};
use super::transfer::Plan;
use super::{Account, Card, Event, Lane, Patience, Ticket};
use crate::Bytes;
use crate::backend::{Memory, Outcome, Status};
use crate::heap::{Arena, Request};

/// A smaller block would waste too much of its last page in a place of its own.
const OWN_PLACE: u64 = 8 << 20;

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    OutOfMemory,
    /// There is memory, but tallow could not map it. The driver's own allocator may do better.
    Unserved(Status),
}

/// An allocation that cannot be served as things stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The device's ordinal.
    pub device: usize,
    /// The bytes asked for.
    pub requested: u64,
    /// The bytes that could be had.
    pub available: u64,
}

/// Frees memory for a [`Shortage`], and says whether to try again.
pub(crate) type Rescue = Arc<dyn Fn(&Shortage) -> bool + Send + Sync>;

/// Whose idle pages a miss may take, and how far it may grow.
#[derive(Clone, Copy)]
enum Reach<'a> {
    /// The pool's finished pages, where they are mapped already.
    InPlace,
    /// The pool's finished pages, and new ones that leave the headroom alone.
    Roomy(&'a dyn Memory),
    /// Any idle page that the stream can wait for, and then all that the card has.
    Pressed(&'a dyn Memory),
}

impl Card {
    /// A block for the lane's stream, which must be the caller's.
    pub(crate) fn allocate(&self, lane: &Arc<Lane>, request: Request) -> Result<u64, Failure> {
        if let Some(address) = self.try_allocate(lane, request) {
            return Ok(address);
        }
        let start = Instant::now();
        let attempt =
            || Some(self.climb(lane, request)).filter(|r| *r != Err(Failure::OutOfMemory));
        let result = self
            .with_relief(&lane.pool, request.bytes(), attempt)
            .unwrap_or_else(|| self.allocate_overflow(lane, request));
        let (elapsed, failed) = (start.elapsed(), result == Err(Failure::OutOfMemory));
        self.ledger.lock().enter(&lane.pool, |book| {
            book.longest_miss = book.longest_miss.max(elapsed);
            book.failures += u64::from(failed);
        });
        if failed && !self.is_on_trial() {
            let shortage = self.shortage(&lane.pool, request.bytes());
            log::debug!(
                "GPU {} cannot spare {}",
                self.ordinal(),
                Bytes(shortage.requested)
            );
            self.tell(&lane.pool, || Event::OutOfMemory(shortage));
        }
        result
    }

    pub(crate) fn set_rescue(&self, rescue: Option<Rescue>) {
        // The old one may own tensors, so it is dropped after the lock.
        let _old = std::mem::replace(&mut *self.rescue.write(), rescue);
    }

    fn climb(&self, lane: &Arc<Lane>, request: Request) -> Result<u64, Failure> {
        if request.size()
            > self
                .abilities()
                .capacity
                .min(self.limit())
                .min(lane.pool.limit())
        {
            return Err(Failure::OutOfMemory);
        }
        let mut result = self.climb_without_blocking(lane, request);
        // Pages can also be of the wrong size, in the wrong pool, or behind a fence that only the
        // host can wait for. Giving them back makes them whatever is needed.
        let is_worth_waiting = match result {
            Ok(Some(_)) => false,
            Ok(None) | Err(Status::OUT_OF_MEMORY) => {
                // Without tallow, what is idle in the driver's pool would have served the request.
                let _ = self.backend.empty_other_caches();
                self.could_ever_fit(&lane.pool, request.size())
            }
            Err(_) => false,
        };
        if is_worth_waiting {
            self.table.lock().discard_aliases(&lane.pool);
            // Whatever it could not release, the next attempt goes without.
            let _ = self.trim(None, 0, Patience::Full);
            result = self.climb_without_blocking(lane, request);
        }
        match result {
            Ok(Some(address)) => Ok(address),
            Ok(None)
                if self.lacks_addresses(request)
                    && self.could_ever_fit(&lane.pool, request.size()) =>
            {
                Err(Failure::Unserved(Status::OUT_OF_MEMORY))
            }
            Ok(None) | Err(Status::OUT_OF_MEMORY) => Err(Failure::OutOfMemory),
            Err(status) => Err(Failure::Unserved(status)),
        }
    }

    fn climb_without_blocking(&self, lane: &Arc<Lane>, request: Request) -> Outcome<Option<u64>> {
        lane.settle();
        if let Some(address) = self.search(lane, request, request.arena()) {
            return Ok(Some(address));
        }
        let table = &mut *self.table.lock();
        if let Some(address) = self.gather(table, lane, request, Reach::InPlace)? {
            return Ok(Some(address));
        }
        let memory = &*self.backend.enter()?;
        if table.holes.are_scarce() {
            table.discard_aliases(&lane.pool);
        }
        // Litter that cannot be cleared now is tried again at the next miss.
        let _ = self.clear_litter(table, memory);
        self.prune_lanes(table);
        match self.gather(table, lane, request, Reach::Roomy(memory)) {
            Ok(None) | Err(Status::OUT_OF_MEMORY) => {}
            result => return result,
        }

        lane.settle_on_device();
        if let Some(address) = self.search(lane, request, request.arena()) {
            return Ok(Some(address));
        }
        match self.gather(table, lane, request, Reach::Pressed(memory)) {
            Ok(None) | Err(Status::OUT_OF_MEMORY) => Ok(self.borrow(lane, request)),
            result => result,
        }
    }

    /// Looks through all of the lane's own free blocks in `arena`.
    pub(super) fn search(&self, lane: &Lane, request: Request, arena: Arena) -> Option<u64> {
        let mut cache = lane.lock();
        let block = cache.heap.allocate_thoroughly(request, arena, u64::MAX)?;
        let stream = cache.timeline.id();
        Some(self.hand_over(lane, cache, block, stream))
    }

    /// Brings pages into the lane, and allocates from them.
    fn gather(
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
            if let Some(address) = self.carry_out(table, memory, lane, request, plan)? {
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
    ) -> Outcome<Option<Plan>> {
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

        let cache = lane.lock();
        let mut spots = placement::own_spots(table, &cache.heap, request.arena(), granule);
        let mut survey = Survey::new(granule);
        survey.include(table, lane, cache, u64::MAX);
        for (donor, usable) in donors {
            let cache = donor.lock();
            if Arc::ptr_eq(&cache.timeline, &usable.timeline) {
                survey.include(table, donor, cache, usable.epoch);
            }
        }
        if request.arena() == Arena::Small && !matches!(reach, Reach::Pressed(_)) {
            // Small blocks would pin a large page for a long time.
            survey.idle.retain(|page| page.size() == granule);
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
            Plan::new(survey, window, filling)
        }))
    }

    /// The budget for `request`, and the bytes that its pool has allocated.
    fn budget(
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
        let mut budget = Budget::new(self.slack, high_water, book.reserved, room, granule);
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
        let mut donors = Vec::new();
        for donor in lanes.iter().filter(|donor| !Arc::ptr_eq(donor, lane)) {
            let same_pool = Arc::ptr_eq(&donor.pool, &lane.pool);
            if same_pool || (may_cross_pools && (is_pressed || donor.pool.is_retired())) {
                donor.settle();
                if donor.lock().levels().cached >= self.abilities().granule.min(request.size()) {
                    donors.push((donor, usable(donor, lane, is_pressed)));
                }
            }
        }
        donors
    }

    /// The last resort of a full card: any free block of the pool, in whichever lane and arena.
    fn borrow(&self, lane: &Arc<Lane>, request: Request) -> Option<u64> {
        let own = Arena::ALL
            .into_iter()
            .find_map(|arena| self.search(lane, request, arena));
        if own.is_some() {
            return own;
        }
        let borrower = Arc::clone(&lane.lock().timeline);
        let is_lender = |other: &&Arc<Lane>| {
            Arc::ptr_eq(&other.pool, &lane.pool)
                && !Arc::ptr_eq(other, lane)
                && other
                    .lock()
                    .heap
                    .free_blocks(request.size())
                    .next()
                    .is_some()
        };
        self.lanes().iter().filter(is_lender).find_map(|lender| {
            let ticket = lender.ticket();
            if !ticket.poll() {
                ticket.wait_on_device(&borrower).ok()?;
                self.ledger
                    .lock()
                    .enter(&lane.pool, |book| book.stream_waits += 1);
            }
            let mut cache = lender.lock();
            if !Arc::ptr_eq(&cache.timeline, &ticket.timeline) {
                return None;
            }
            // Blocks freed since the fence have a later epoch.
            let block = Arena::ALL
                .into_iter()
                .find_map(|arena| cache.heap.allocate_thoroughly(request, arena, ticket.epoch))?;
            let loan = Loan {
                block: cache.heap.hold(block.address)?,
                borrower: Arc::clone(&borrower),
            };
            cache.loans.insert(block.address, loan);
            Some(self.hand_over(lender, cache, block, borrower.id()))
        })
    }

    fn lacks_addresses(&self, request: Request) -> bool {
        let size = request.size().next_multiple_of(self.abilities().granule);
        self.abilities().addresses.is_some() && self.table.lock().holes.find(size).is_none()
    }

    fn shortage(&self, pool: &Account, requested: u64) -> Shortage {
        Shortage {
            device: self.ordinal(),
            requested,
            available: self.available_to(pool),
        }
    }

    /// Runs the user's callback, under no lock, unless it is what asked for the memory.
    pub(super) fn call_rescue(&self, pool: &Account, bytes: u64) -> bool {
        thread_local! {
            static IS_RESCUING: Cell<bool> = const { Cell::new(false) };
        }
        let rescue = self.rescue.read().clone();
        let Some(rescue) = rescue.filter(|_| !IS_RESCUING.get()) else {
            return false;
        };
        let shortage = self.shortage(pool, bytes);
        IS_RESCUING.set(true);
        let retry = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rescue(&shortage)));
        IS_RESCUING.set(false);
        retry.unwrap_or(false)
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

/// Without a budget, only a window that needs no driver call will do.
fn lay_out(
    table: &PageTable,
    spots: &[placement::Spot],
    idle: &[IdlePage],
    size: u64,
    budget: Option<Budget>,
) -> Option<(Window, Filling)> {
    // The last page may reach past the block's end by nearly its whole size.
    let largest = idle.iter().map(IdlePage::size).max().unwrap_or(0);
    let margin = budget.map_or(0, |budget| largest.max(budget.granule));
    // A block that is made of moved pages is likely to come back a little larger, as a KV cache
    // does. At a place of its own it can then be lengthened instead of being moved again.
    let will_move = budget.is_some_and(|budget| size > budget.slack.max(OWN_PLACE))
        && idle.iter().map(IdlePage::size).sum::<u64>() >= size / 2;
    let least = if will_move { size / 5 } else { 0 };
    let choose = |margin| {
        placement::choose_window(
            spots,
            idle.len(),
            &table.holes,
            Need {
                size,
                least,
                margin,
            },
        )
    };
    let window = choose(margin).or_else(|| choose(0).filter(|_| idle.is_empty()))?;
    if window.lacking == 0 {
        return Some((window, Filling::default()));
    }
    let budget = budget?;
    let mut is_spare = vec![true; idle.len()];
    for &(index, _) in &window.pages {
        is_spare[index] = false;
    }
    let spare = (0..idle.len()).filter(|&index| is_spare[index]);
    let filling = growth::fill(window.lacking, idle, spare, budget)?;
    Some((window, filling))
}

/// Where pages cannot be mapped, a block needs one page that holds all of it.
fn lay_out_unmapped(
    idle: &[IdlePage],
    size: u64,
    budget: Option<Budget>,
) -> Option<(Window, Filling)> {
    let fitting = idle
        .iter()
        .enumerate()
        .filter(|(_, page)| page.size() >= size);
    if let Some((index, page)) = fitting.min_by_key(|(_, page)| page.size()) {
        let pages = vec![(index, page.home.start)];
        return Some((
            Window {
                pages,
                ..Window::default()
            },
            Filling::default(),
        ));
    }
    let budget = budget?;
    let size = size.next_multiple_of(budget.granule);
    let created = vec![size];
    (size <= budget.room).then(|| {
        (
            Window::default(),
            Filling {
                created,
                ..Filling::default()
            },
        )
    })
}
