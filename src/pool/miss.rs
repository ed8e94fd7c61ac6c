//! What happens when a lane has no free block for a request: a ladder, cheapest rung first.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use super::gather::{Reach, usable};
use super::lane::{Cache, Loan};
use super::{Account, Card, Event, Lane, Patience};
use crate::Bytes;
use crate::backend::{Outcome, Status};
use crate::heap::{Request, Zone};
use crate::sync::MutexGuard;

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    OutOfMemory,
    /// There is memory, but tallow could not map it. The driver's own allocator may do better.
    Unserved(Status),
}

/// An allocation that cannot be served as things stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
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

impl Card {
    /// A block for the lane's stream, which must be the caller's.
    pub(crate) fn allocate(&self, lane: &Arc<Lane>, request: Request) -> Result<u64, Failure> {
        if !self.has_guards
            && let Some(address) = self.try_allocate(lane, request)
        {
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
            self.tell_all(&lane.pool, &Event::OutOfMemory(shortage));
        }
        result
    }

    pub(crate) fn set_rescue(&self, rescue: Option<Rescue>) {
        // The old one may own tensors, so it is dropped after the lock.
        let _old = std::mem::replace(&mut *self.rescue.write(), rescue);
    }

    pub(super) fn climb(&self, lane: &Arc<Lane>, request: Request) -> Result<u64, Failure> {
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
        for patience in Patience::BEFORE_FAILING {
            if !matches!(result, Ok(None) | Err(Status::OUT_OF_MEMORY)) {
                break;
            }
            // Without tallow, what is idle in the driver's pool would have served the request.
            let kept = self.backend.empty_other_caches().unwrap_or(0);
            let fits_with_those = request.size() <= kept + self.available_to(&lane.pool);
            // Pages that cannot be mapped come from that pool, so its bytes count as available.
            let is_apart = self.abilities().addresses.is_some();
            if is_apart && kept > 0 && fits_with_those && lane.pool.limit() == u64::MAX {
                // Only the driver's pool can order a stream behind its own queued frees.
                return Err(Failure::Unserved(Status::OUT_OF_MEMORY));
            }
            if !self.could_ever_fit(&lane.pool, request.size()) {
                break;
            }
            self.table.lock().discard_aliases(&lane.pool);
            self.give_way(0, patience);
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
        if self.has_guards {
            return self.allocate_guarded(lane, request);
        }
        lane.settle_for_own_use();
        if let Some(address) = self.search(lane, request, request.zone()) {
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
        self.reserve_addresses(table, memory, request.size());

        let gather = |table: &mut _, reach| match self.gather(table, lane, request, reach) {
            Err(Status::OUT_OF_MEMORY) => Ok(None),
            result => result,
        };
        if let Some(address) = gather(table, Reach::Roomy(memory))? {
            return Ok(Some(address));
        }
        self.adopt_waiting_pages(table, lane);
        // All that needs no wait comes first: the work waited for may be waiting for this stream.
        loop {
            let found = match self.search(lane, request, request.zone()) {
                None => gather(table, Reach::Pressed(memory))?,
                found => found,
            };
            if let Some(address) = found.or_else(|| self.borrow(lane, request, false)) {
                return Ok(Some(address));
            }
            // The lane's waiting blocks are worth a wait if they may suffice, or nothing else can.
            let cached = lane.lock().levels().cached;
            let may_suffice = request.size() <= cached.saturating_add(self.free_bytes(memory)?);
            let is_worth_it = may_suffice || request.size() > self.available_to(&lane.pool);
            if !(is_worth_it && lane.settle_on_device(request.size())) {
                break;
            }
        }
        Ok(gather(table, Reach::Waiting(memory))?.or_else(|| self.borrow(lane, request, true)))
    }

    /// Looks through all of the lane's own free blocks in `zone`.
    pub(super) fn search(&self, lane: &Lane, request: Request, zone: Zone) -> Option<u64> {
        self.search_in(lane, lane.lock(), request, zone)
    }

    pub(super) fn search_in(
        &self,
        lane: &Lane,
        mut cache: MutexGuard<'_, Cache>,
        request: Request,
        zone: Zone,
    ) -> Option<u64> {
        let block = cache.heap.allocate_thoroughly(request, zone, u64::MAX)?;
        let stream = cache.timeline.id();
        Some(self.hand_over(lane, cache, block, stream))
    }

    /// The last resort of a full card: any free block of the pool, in whichever lane and zone.
    fn borrow(&self, lane: &Arc<Lane>, request: Request, may_wait: bool) -> Option<u64> {
        let own = Zone::ALL
            .into_iter()
            .find_map(|zone| self.search(lane, request, zone));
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
            let mut ticket = usable(lender, lane, may_wait);
            let fitting = {
                let cache = lender.lock();
                let blocks = cache.heap.free_blocks(request.size());
                blocks.map(|block| block.epoch).min()
            };
            ticket.epoch = fitting.filter(|&epoch| epoch <= ticket.epoch)?;
            if !ticket.is_finished() {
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
            let block = Zone::ALL
                .into_iter()
                .find_map(|zone| cache.heap.allocate_thoroughly(request, zone, ticket.epoch))?;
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

    pub(super) fn shortage(&self, pool: &Account, requested: u64) -> Shortage {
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
