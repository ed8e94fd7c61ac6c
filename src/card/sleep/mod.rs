//! Takes a pool's blocks off the card, and brings them back at the same addresses.
//!
//! A sleeping pool is in no lane, so hits and misses know nothing of sleep. Its blocks can only be
//! freed, a [`Store`] has their contents, and their addresses are kept for them.
//!
//! ```text
//!            detach                     save, release
//!   lanes  ---------->  pages in no lane  ------------>  store
//!          <----------                   <------------
//!            attach                        map, load
//! ```
//!
//! A failure to save or load goes back the way that it came.

mod blocks;
mod error;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use blocks::{Blocks, Page, SleepingBlocks};
pub use error::SleepError;

use super::Card;
use super::supply::Supply;
use crate::backend::{Outcome, Status};
use crate::books::{Entry, Pool};
use crate::lanes::Event;
use crate::order::Wait;
use crate::sync::{Mutex, Rank};

/// The contents of some blocks, off the card.
pub(crate) trait Store: Send {
    /// Copies back those that start at an address in `wanted`, which is in ascending order.
    fn load(&mut self, wanted: &[u64]) -> Result<(), SleepError>;

    /// Whether it needs the blocks' addresses although they have all been freed.
    fn is_in_use(&self) -> bool {
        false
    }
}

pub(super) struct Sleep {
    /// By id. Held for a whole sleep or wake.
    pools: Mutex<BTreeMap<u64, SleepingPool>>,
    blocks: SleepingBlocks,
}

struct SleepingPool {
    pool: Arc<Pool>,
    /// The homes that its pages had.
    addresses: Vec<Range<u64>>,
    store: Box<dyn Store>,
}

impl Sleep {
    pub(super) fn new() -> Self {
        Self {
            pools: Mutex::new(Rank::Sleep, BTreeMap::new()),
            blocks: SleepingBlocks::new(),
        }
    }

    /// Frees the block at `address`: by `free_awake`, or here. It may be on its way between the two.
    pub(super) fn free(
        &self,
        supply: &Supply,
        address: u64,
        free_awake: impl Fn() -> Option<()>,
    ) -> bool {
        let mut moves_seen = None;
        let pool = loop {
            if free_awake().is_some() {
                return true;
            }
            match self.blocks.remove(address) {
                Ok(pool) => break pool,
                Err(moves) if moves_seen.replace(moves) == Some(moves) => return false,
                Err(_) => {}
            }
        };
        supply.lanes().record(&pool, [Entry::FreedAsleep]);
        // If somebody has the pools, they do this when they have finished.
        if let Some(mut pools) = self.pools.try_lock() {
            self.forget_empty(supply, &mut pools);
        }
        true
    }

    /// Drops the contents and addresses of the pools whose last block has been freed.
    fn forget_empty(&self, supply: &Supply, pools: &mut BTreeMap<u64, SleepingPool>) {
        let is_empty = |_: &u64, one: &mut SleepingPool| {
            self.blocks.bytes(Some(&one.pool)) == 0 && !one.store.is_in_use()
        };
        for (_, empty) in pools.extract_if(.., is_empty) {
            // First, since it may have something mapped at the addresses.
            drop(empty.store);
            if empty.pool.is_retired() && supply.lanes().of(Some(&empty.pool)).is_empty() {
                (supply.lanes()).with_ledger(|ledger, _| ledger.forget(&empty.pool));
            }
            supply.mapper().stop_keeping(&empty.addresses);
        }
    }

    pub(super) fn freeze(&self) -> impl Sized {
        self.blocks.freeze()
    }
}

impl Card {
    /// The bytes of the sleeping blocks of `pool`, or of all.
    pub(crate) fn asleep(&self, pool: Option<&Pool>) -> u64 {
        self.sleep.blocks.bytes(pool)
    }

    /// Hands the ranges of the pool's blocks to `save`, and then gives up their pages. No work may
    /// be queued on the pool's memory.
    pub(crate) fn sleep(
        &self,
        pool: &Arc<Pool>,
        save: impl FnOnce(&[Range<u64>]) -> Result<Box<dyn Store>, SleepError>,
    ) -> Result<(), SleepError> {
        if !self.properties().can_map() {
            return Err(SleepError::Unsupported);
        }
        let (sleep, supply) = (&self.sleep, &self.supply);
        let frees = || self.stats(Some(pool)).frees;
        let (mut pools, (pages, blocks)) = loop {
            let frees_before = frees();
            self.empty(Some(pool), 0)?;
            let mut pools = sleep.pools.lock();
            sleep.forget_empty(supply, &mut pools);
            if pools.contains_key(&pool.id()) {
                return Err(SleepError::AlreadyAsleep);
            }
            match sleep.blocks.detach(supply, pool) {
                Some(detached) => break (pools, detached),
                // A block that another thread has just freed is only waiting for a fence.
                None if frees() != frees_before => {}
                None => return Err(SleepError::InUse),
            }
        };
        let addresses: Vec<_> = pages.iter().map(|page| page.home.clone()).collect();
        let saved = save(
            &blocks
                .iter()
                .map(|(block, _)| block.range())
                .collect::<Vec<_>>(),
        );
        // Only now, because observers take work on a freed block for a fault.
        self.tell_of_departure(pool, blocks);
        let store = saved.inspect_err(|_| sleep.blocks.attach(supply, pool, &addresses, &pages))?;
        if let Err(status) = self.release_kept(pool, &pages) {
            log::warn!("a sleeping pool keeps some of its pages for now: {status}");
        }
        let sleeping = SleepingPool {
            pool: Arc::clone(pool),
            addresses,
            store,
        };
        pools.insert(pool.id(), sleeping);
        sleep.forget_empty(supply, &mut pools);
        Ok(())
    }

    /// To be called when a [`Store`] is no longer in use.
    pub(crate) fn forget_unused_stores(&self) {
        (self.sleep).forget_empty(&self.supply, &mut self.sleep.pools.lock());
    }

    /// Moves the blocks of `from`, with their pages, to `into`. No work may be queued on them.
    /// Nothing moves while a freed block is still waiting.
    pub(crate) fn merge(&self, from: &Arc<Pool>, into: &Arc<Pool>) -> Outcome {
        self.empty(Some(from), 0)?;
        let (sleep, lanes) = (&self.sleep, self.lanes());
        let _pools = sleep.pools.lock();
        if let Some((pages, blocks)) = sleep.blocks.detach(&self.supply, from) {
            self.tell_of_departure(from, blocks);
            lanes.with_ledger(|ledger, _| ledger.transfer(from, into, bytes_of(&pages)));
            sleep.blocks.attach(&self.supply, into, &[], &pages);
        }
        Ok(())
    }

    fn tell_of_departure(&self, pool: &Pool, blocks: Blocks) {
        for (block, stream) in blocks {
            let stream = stream.id();
            self.lanes().notify(pool, || Event::Freed { block, stream });
        }
    }

    /// Does nothing if the pool is awake.
    pub(crate) fn wake(&self, pool: &Arc<Pool>) -> Result<(), SleepError> {
        let mut outcome = Ok(());
        // The program's callback runs between attempts, so it may put another pool to sleep.
        self.retry(pool, self.asleep(Some(pool)), || {
            outcome = self.try_to_wake(pool);
            (!matches!(outcome, Err(SleepError::CardFull { .. }))).then_some(())
        });
        outcome
    }

    /// Like [`Self::wake`], with no last resort if the card is full.
    pub(crate) fn try_to_wake(&self, pool: &Arc<Pool>) -> Result<(), SleepError> {
        let (sleep, granule) = (&self.sleep, self.properties().granule);
        if self.asleep(Some(pool)) == 0 {
            return Ok(());
        }
        self.make_room_for(pool, bytes_of(&sleep.blocks.pages_for(pool, granule).0))?;
        let mut pools = sleep.pools.lock();
        let Some(sleeping) = pools.get_mut(&pool.id()) else {
            return Ok(());
        };
        let (pages, wanted) = sleep.blocks.pages_for(pool, granule);
        let woken = self.map_kept(pool, &pages).and_then(|()| {
            // What cannot be released is tried again at the next miss or wake.
            (sleeping.store.load(&wanted)).inspect_err(|_| _ = self.release_kept(pool, &pages))
        });
        if woken.is_ok() {
            (sleep.blocks).attach(&self.supply, pool, &sleeping.addresses, &pages);
            pools.remove(&pool.id());
        }
        sleep.forget_empty(&self.supply, &mut pools);
        woken
    }

    /// Releases idle pages, those of `pool` first, until it can grow by `bytes`.
    fn make_room_for(&self, pool: &Pool, bytes: u64) -> Outcome {
        let supply = &self.supply;
        let lacking = || {
            let free = supply.free_bytes();
            free.map(|free| bytes.saturating_sub(supply.room(pool, free)))
        };
        if lacking()? > 0 && supply.could_ever_fit(pool, bytes) {
            supply.trim(Some(pool), 0, Wait::WhileProgressing)?;
            let keep = self.lanes().reserved(None).saturating_sub(lacking()?);
            supply.trim(None, keep, Wait::WhileProgressing)?;
        }
        Ok(())
    }

    /// Maps all of `pages`, or none.
    fn map_kept(&self, pool: &Arc<Pool>, pages: &[Page]) -> Result<(), SleepError> {
        let (supply, needed) = (&self.supply, bytes_of(pages));
        let mut mapper = supply.mapper();
        // An earlier failure may have left mappings at these addresses.
        mapper.collect_garbage()?;
        let room = supply.room(pool, supply.free_bytes_in(mapper.memory()?)?);
        let mut count = 0;
        let outcome = match needed <= room {
            true => (pages.iter()).try_for_each(|page| {
                mapper
                    .map_kept(pool, page.home.clone())
                    .map(|()| count += 1)
            }),
            false => Err(Status::OUT_OF_MEMORY),
        };
        drop(mapper);
        let Err(status) = outcome else {
            self.headroom.note_growth(supply, supply.free_bytes());
            return Ok(());
        };
        self.release_kept(pool, &pages[..count])?;
        Err(match status {
            Status::OUT_OF_MEMORY => SleepError::CardFull {
                needed,
                available: supply.available_to(pool),
            },
            status => status.into(),
        })
    }

    fn release_kept(&self, pool: &Arc<Pool>, pages: &[Page]) -> Outcome {
        let homes = pages.iter().map(|page| &page.home);
        self.supply.mapper().release_and_keep(pool, homes)
    }
}

fn bytes_of(pages: &[Page]) -> u64 {
    pages
        .iter()
        .map(|page| page.home.end - page.home.start)
        .sum()
}
