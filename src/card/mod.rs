//! One device's memory, over any back end.
//!
//! # Words
//!
//! - A **block** is what one allocation returns. Small and large ones have a **zone** each.
//! - A **page** is one piece of physical memory: some **granules** of 2 MiB. It cannot be split.
//! - A **card** is the pages and addresses of one GPU, or of the host.
//! - A **pool** is a share of a card with its own limit and figures.
//! - A **lane** is one pool's heap for one stream. Every page belongs to one lane.
//! - A **timeline** stands for a stream, whose work it cuts into **epochs** with **fences**.
//! - A page is **idle** if no block uses any of it, and **finished** if no queued work does either.
//!   Free bytes on any other page are **stranded**.
//! - A freed block is **waiting** while another stream may still use it.
//! - A page's **home** is its address in its lane. An **alias** is an old home that is still mapped.
//! - The **slack** is how far a pool may grow past its peak before it moves pages instead.
//! - The **headroom** is what stays free on the card for libraries that allocate by themselves.
//!
//! # Where to start
//!
//! A hit is [`Lanes::try_allocate`], and a free is [`Card::try_free`]. A miss is [`Card::allocate`],
//! which climbs the ladder in [`miss`]. The statistics count one only if it calls the driver.

mod gather;
mod growable;
mod headroom;
mod last_resort;
mod miss;
#[cfg(all(test, shuttle))]
pub(crate) mod model;
mod probing;
mod sharing;
mod sleep;
mod supply;
mod upkeep;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use gather::Gatherer;
pub(crate) use growable::GrowableBlock;
use headroom::Headroom;
use last_resort::LastResort;
pub(crate) use miss::Failure;
pub(crate) use probing::Probing;
pub(crate) use sharing::Neighbours;
use sharing::Sharing;
use sleep::Sleep;
pub use sleep::SleepError;
pub(crate) use sleep::Store;
pub(crate) use supply::Supply;

use crate::backend::{Backend, Outcome, Properties};
use crate::books::{Entry, MemoryInfo, Pool, Shortage, Stats};
use crate::config::CardSettings;
use crate::heap::{Block, Request};
use crate::lanes::{Chores, Event, Lane, Lanes};
use crate::order::{Timeline, Wait};
use crate::{Bytes, Size};

pub(crate) struct Card {
    ordinal: usize,
    slack: Size,
    /// Each block then ends a page of its own, between addresses that lead nowhere, and nothing is
    /// cached.
    has_guard_pages: bool,
    default_pool: Arc<Pool>,
    supply: Supply,
    headroom: Headroom,
    last_resort: LastResort,
    sharing: Sharing,
    sleep: Sleep,
    /// Serves what this card cannot. It has pages of host memory, and figures of its own.
    overflow: OnceLock<Box<Card>>,
}

impl Card {
    /// The ordinal of the host's card, which no GPU has. Traces show it.
    pub(crate) const HOST: usize = 255;

    pub(crate) fn new(
        ordinal: usize,
        backend: impl Backend + 'static,
        settings: CardSettings,
    ) -> Self {
        let capacity = backend.properties().capacity;
        let limit = settings.limit.map_or(u64::MAX, |limit| limit.of(capacity));
        Self {
            ordinal,
            slack: settings.slack,
            has_guard_pages: settings.guard_pages && backend.properties().can_map(),
            default_pool: Pool::new_default(),
            supply: Supply::new(ordinal, backend, limit),
            headroom: Headroom::new(settings.headroom, capacity),
            last_resort: LastResort::new(),
            sharing: Sharing::new(),
            sleep: Sleep::new(),
            overflow: OnceLock::new(),
        }
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub(crate) fn properties(&self) -> &Properties {
        self.supply.properties()
    }

    pub(crate) fn default_pool(&self) -> &Arc<Pool> {
        &self.default_pool
    }

    #[inline]
    pub(crate) fn lanes(&self) -> &Lanes {
        self.supply.lanes()
    }

    pub(crate) fn supply(&self) -> &Supply {
        &self.supply
    }

    pub(crate) fn last_resort(&self) -> &LastResort {
        &self.last_resort
    }

    pub(crate) fn overflow(&self) -> Option<&Card> {
        self.overflow.get().map(|host| &**host)
    }

    /// Only the first call counts.
    pub(crate) fn overflow_to(&self, host: Card) -> &Card {
        self.overflow.get_or_init(|| Box::new(host))
    }

    /// This card, and the one that it overflows to.
    pub(crate) fn with_overflow(&self) -> impl Iterator<Item = &Card> {
        std::iter::once(self).chain(self.overflow())
    }

    /// The bytes that a block of `size` keeps from others.
    pub(crate) fn footprint(&self, size: u64) -> u64 {
        match self.has_guard_pages {
            true => size.next_multiple_of(self.properties().granule),
            false => size,
        }
    }

    /// A block for the lane's stream, which must be the caller's.
    pub(crate) fn allocate(&self, lane: &Arc<Lane>, request: Request) -> Result<u64, Failure> {
        let (pool, bytes) = (lane.pool(), request.requested());
        let result = self.hit_or(lane, request, || {
            let climb = || match miss::climb(self, lane, request) {
                Err(Failure::OutOfMemory) => None,
                result => Some(result),
            };
            let result = match pool.excess() {
                Some(_) => climb(),
                None => self.retry(pool, bytes, climb),
            };
            let result = result.inspect(|_| self.refill_headroom_from_neighbours());
            result.unwrap_or_else(|| self.allocate_overflow(lane, request))
        });
        if result == Err(Failure::OutOfMemory) {
            self.report_failure(pool, bytes);
        }
        result
    }

    /// Like [`Self::allocate`], but a failure is only counted: no callback, logger or observer
    /// hears of it, since any of them may be what is allocating.
    pub(crate) fn allocate_quietly(&self, lane: &Arc<Lane>, request: Request) -> Option<u64> {
        let result = self.hit_or(lane, request, || miss::climb(self, lane, request));
        let count = |_: &Failure| self.lanes().record(lane.pool(), [Entry::Failure]);
        result.inspect_err(count).ok()
    }

    fn hit_or(
        &self,
        lane: &Lane,
        request: Request,
        miss: impl FnOnce() -> Result<u64, Failure>,
    ) -> Result<u64, Failure> {
        if !self.has_guard_pages
            && let Some(address) = self.lanes().try_allocate(lane, request)
        {
            return Ok(address);
        }
        let start = Instant::now();
        let result = miss();
        (self.lanes()).record(lane.pool(), [Entry::Search(start.elapsed())]);
        result
    }

    /// Repeats `attempt` while it gives `None`, for want of `bytes`, and other processes or the
    /// [`LastResort`] help.
    pub(crate) fn retry<T>(
        &self,
        pool: &Pool,
        bytes: u64,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let also_asking_neighbours =
            || attempt().or_else(|| self.retry_beside_neighbours(pool, bytes, &mut attempt));
        let shortage = || self.shortage(pool, bytes);
        self.last_resort
            .retry(&self.supply, shortage, also_asking_neighbours)
    }

    /// A block of host pages for the lane's stream. A pool's own limit still binds, unless the pool
    /// has a place for its excess.
    fn allocate_overflow(&self, lane: &Lane, request: Request) -> Result<u64, Failure> {
        let host = self.overflow().filter(|_| !self.last_resort.is_probing());
        let host = host.ok_or(Failure::OutOfMemory)?;
        let (excess, common) = (lane.pool().excess(), host.default_pool());
        if excess.is_none() {
            if request.size() > self.supply.left_in(lane.pool()).min(common.limit()) {
                return Err(Failure::OutOfMemory);
            } else if host.stats(Some(common)).allocations == 0 {
                let gpu = self.ordinal;
                log::warn!("GPU {gpu} is full: new blocks overflow to host memory, which is slow");
            }
        }
        let lane = host.lanes().open(excess.unwrap_or(common), &lane.stream());
        host.allocate(&lane, request).or(Err(Failure::OutOfMemory))
    }

    /// Counts a request that has run out of memory, and tells the observers.
    pub(crate) fn report_failure(&self, pool: &Pool, bytes: u64) {
        self.lanes().record(pool, [Entry::Failure]);
        if !self.last_resort.is_probing() {
            log::debug!("GPU {} cannot spare {}", self.ordinal, Bytes(bytes));
            let event = Event::OutOfMemory(self.shortage(pool, bytes));
            self.lanes().observers().notify_all(pool, &event);
        }
    }

    fn shortage(&self, pool: &Pool, requested: u64) -> Shortage {
        Shortage {
            device: self.ordinal,
            pool: pool.lasting_name(),
            requested,
            available: self.supply.available_to(pool),
        }
    }

    /// Makes the lane's block at `address` serve `request`, if the addresses after it allow that.
    pub(crate) fn resize(&self, lane: &Arc<Lane>, address: u64, request: Request) -> bool {
        let resized = self.lanes().resize(lane, lane.lock(), address, request);
        (resized.or_else(|| Gatherer::new(self, lane).lengthen(address, request))).is_some()
    }

    /// Frees a block of `lane` on the lane's own stream. Returns `false` if it has no such block.
    #[inline(always)]
    pub(crate) fn try_free(&self, lane: &Arc<Lane>, address: u64) -> bool {
        let chores = self.lanes().try_free(lane, address);
        if chores == Some(Chores::Due) {
            self.do_chores(lane, Chores::Due);
        }
        chores.is_some()
    }

    /// Frees any block of the card, even one that is asleep. See [`Lanes::free`]. Returns `false` if
    /// no live block starts there.
    pub(crate) fn free(
        &self,
        address: u64,
        users: &[Arc<Timeline>],
        guessed: &[Arc<Timeline>],
    ) -> bool {
        let free_awake = || {
            let lane = self.lanes().lane_at(address)?;
            let chores = self.lanes().free(&lane, address, users, guessed)?;
            self.do_chores(&lane, chores);
            Some(())
        };
        self.sleep.free(&self.supply, address, free_awake)
    }

    /// The live block that `address` lies in, and an id that no other block ever has.
    pub(crate) fn identify(&self, address: u64) -> Option<(Block, u64)> {
        self.lanes().lane_at(address)?.lock().identify(address)
    }

    /// Whether `address` is tallow's to free, be there a block or not.
    pub(crate) fn covers(&self, address: u64) -> bool {
        match self.properties().can_map() {
            true => self.supply.pages().has_reserved(address),
            false => self.lanes().lane_at(address).is_some(),
        }
    }

    /// Releases the idle pages of `pool`, or of any, down to `keep` reserved bytes, after waiting
    /// for their work. The pool then grows as if it were new. Returns the bytes released.
    pub(crate) fn empty(&self, pool: Option<&Pool>, keep: u64) -> Outcome<u64> {
        self.empty_waiting(pool, keep, Wait::UntilDone)
    }

    /// Like [`Self::empty`], but work gets only as long as `wait` allows.
    pub(crate) fn empty_waiting(&self, pool: Option<&Pool>, keep: u64, wait: Wait) -> Outcome<u64> {
        let released = self.supply.trim(pool, keep, wait);
        self.lanes().forget_high_water(pool);
        let host = self.overflow().filter(|_| pool.is_none());
        (host.map_or(Ok(0), |host| host.empty_waiting(None, 0, wait))).and(released)
    }

    /// The same, for a program that is done with the card, and hears of no failure.
    pub(crate) fn clear(&self, wait: Wait) {
        if let Err(status) = self.empty_waiting(None, 0, wait) {
            log::debug!("GPU {} keeps some of its cache: {status}", self.ordinal);
        }
    }

    /// Sets or lifts the limit, and releases the idle pages above it. Returns their bytes.
    pub(crate) fn set_limit(&self, limit: Option<Size>, wait: Wait) -> Outcome<u64> {
        let bytes = limit.map_or(u64::MAX, |limit| limit.of(self.properties().capacity));
        self.supply.limit().set(bytes);
        let keep = bytes.saturating_sub(self.supply.limit().external());
        self.supply.trim(None, keep, wait)
    }

    /// Of `pool`, or of the whole card.
    pub(crate) fn stats(&self, pool: Option<&Pool>) -> Stats {
        let host = self.overflow().filter(|_| pool.is_none());
        Stats {
            asleep: self.asleep(pool),
            overflow: host
                .map(|host| host.stats(None).allocated)
                .unwrap_or_default(),
            ..self.lanes().figures(pool).stats()
        }
    }

    pub(crate) fn reset_peaks(&self, pool: Option<&Pool>) {
        self.reset_block_peaks(pool);
        self.reset_reserved_peak(pool);
    }

    pub(crate) fn reset_reserved_peak(&self, pool: Option<&Pool>) {
        (self.lanes()).with_ledger(|ledger, _| ledger.reset_reserved_peak(pool));
    }

    /// All but the peak of the reserved bytes.
    pub(crate) fn reset_block_peaks(&self, pool: Option<&Pool>) {
        if let Some(host) = self.overflow().filter(|_| pool.is_none()) {
            host.reset_peaks(None);
        }
        (self.lanes()).with_ledger(|ledger, lanes| ledger.reset_block_peaks(lanes, pool));
    }

    pub(crate) fn memory_info(&self) -> Outcome<MemoryInfo> {
        Ok(self.memory_info_given(self.supply.free_bytes()?))
    }

    /// For a card that has `free` bytes which no process has taken.
    pub(crate) fn memory_info_given(&self, free: u64) -> MemoryInfo {
        let stats = self.stats(None);
        MemoryInfo {
            total: self.properties().capacity,
            free,
            available: self.supply.available(free),
            requested: stats.requested,
            allocated: stats.allocated,
            reserved: stats.reserved,
            cached: stats.cached,
        }
    }

    /// Takes every lock of a card whose only lane is `lane` and whose stream needs no fences, so
    /// that a fork finds no other thread halfway through changing it.
    pub(crate) fn freeze<'a>(&'a self, lane: &'a Lane) -> Frozen<'a> {
        let (mapper, sleep) = (self.supply.mapper(), self.sleep.freeze());
        let (lanes, callback) = (self.lanes().freeze(lane), self.last_resort.freeze());
        Box::new((mapper, sleep, lanes, callback, self.headroom.freeze()))
    }
}

pub(crate) type Frozen<'a> = Box<dyn Guards + 'a>;

pub(crate) trait Guards {}

impl<T> Guards for T {}
