//! Takes a pool's blocks off the card, and brings them back at the same addresses.
//!
//! A sleeping pool is in no lane, so hits and misses know nothing of sleep. Its blocks become
//! **sleepers**, which can only be freed, and its **bed** holds their contents and keeps their
//! addresses from being reused. In the books they count as freed, and as `asleep`.
//!
//! ```text
//!            detach              save, evict
//!   lanes  ---------->  pages  -------------->  store
//!          <----------         <--------------
//!            attach             bring in, load
//! ```
//!
//! A failure to save or load goes back the way that it came. Locks, in order: the beds, which are
//! held for a whole sleep or wake; the page table; the sleepers; lanes.

mod bed;
mod error;
mod lanes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bed::Bed;
pub use error::SleepError;

use super::ledger::Totals;
use super::{Account, Card, Event, Timeline};
use crate::heap::Block;
use crate::sync::Mutex;

/// The contents of some blocks, off the card.
pub(crate) trait Store: Send {
    /// Copies back those that start at an address in `wanted`, which is in ascending order.
    fn load(&mut self, wanted: &[u64]) -> Result<(), SleepError>;
}

#[derive(Default)]
pub(super) struct Dormitory {
    /// By pool id.
    beds: Mutex<BTreeMap<u64, Bed>>,
    sleepers: Mutex<Sleepers>,
}

impl Dormitory {
    /// Keeps other threads from counting sleepers until the result is dropped.
    pub(super) fn freeze(&self) -> impl Sized {
        self.sleepers.lock()
    }
}

#[derive(Default)]
struct Sleepers {
    by_address: BTreeMap<u64, Sleeper>,
    /// By pool id, for the pools that have any.
    bytes: BTreeMap<u64, u64>,
    /// Rises whenever blocks pass between here and the lanes.
    moves: u64,
}

#[derive(Clone)]
struct Sleeper {
    block: Block,
    pool: Arc<Account>,
    /// That of its lane.
    stream: Arc<Timeline>,
    borrower: Option<Arc<Timeline>>,
}

impl Sleeper {
    fn range(&self) -> Range<u64> {
        self.block.address..self.block.address + self.block.size
    }
}

impl Sleepers {
    fn of(&self, pool: &Account) -> Vec<Sleeper> {
        let in_pool = |sleeper: &&Sleeper| sleeper.pool.id() == pool.id();
        self.by_address.values().filter(in_pool).cloned().collect()
    }

    fn insert(&mut self, sleeper: Sleeper) {
        *self.bytes.entry(sleeper.pool.id()).or_default() += sleeper.block.size;
        self.by_address.insert(sleeper.block.address, sleeper);
    }

    fn remove(&mut self, address: u64) -> Option<Sleeper> {
        let sleeper = self.by_address.remove(&address)?;
        let pool = sleeper.pool.id();
        match self.bytes[&pool] - sleeper.block.size {
            0 => self.bytes.remove(&pool),
            left => self.bytes.insert(pool, left),
        };
        Some(sleeper)
    }
}

impl Card {
    /// Hands the ranges of the pool's blocks to `save`, and then gives up their pages. No work may
    /// be queued on the pool's memory.
    pub(crate) fn sleep(
        &self,
        pool: &Arc<Account>,
        save: impl FnOnce(&[Range<u64>]) -> Result<Box<dyn Store>, SleepError>,
    ) -> Result<(), SleepError> {
        if self.abilities().addresses.is_none() {
            return Err(SleepError::Unsupported);
        }
        let frees = || self.book(Some(pool)).totals.frees;
        let (mut beds, memory, (mut bed, sleepers)) = loop {
            let frees_before = frees();
            self.empty(Some(pool), 0)?;
            let mut beds = self.dormitory.beds.lock();
            self.clear_empty_beds(&mut beds);
            if beds.contains_key(&pool.id()) {
                return Err(SleepError::AlreadyAsleep);
            }
            let memory = self.backend.enter()?;
            match self.detach(pool) {
                // A block that another thread has just freed is only waiting for a fence.
                Err(SleepError::InUse) if frees() != frees_before => {}
                outcome => break (beds, memory, outcome?),
            }
        };
        let saved = save(&sleepers.iter().map(Sleeper::range).collect::<Vec<_>>());
        // Only now, because observers take work on a freed block for a fault.
        for Sleeper { block, stream, .. } in sleepers {
            let stream = stream.id();
            self.tell(pool, || Event::Freed { block, stream });
        }
        match saved {
            Ok(store) => bed.store = Some(store),
            Err(error) => {
                self.attach(bed);
                return Err(error);
            }
        }
        if let Err(status) = self.evict(&mut bed, &*memory) {
            log::warn!("a sleeping pool keeps some of its pages: {status}");
        }
        beds.insert(pool.id(), bed);
        self.clear_empty_beds(&mut beds);
        Ok(())
    }

    /// Does nothing if the pool is awake.
    pub(crate) fn wake(&self, pool: &Account) -> Result<(), SleepError> {
        let mut outcome = Ok(());
        let bytes = self.asleep(Some(pool));
        // The user's callback runs between attempts, so it may put another pool to sleep.
        self.with_relief(pool, bytes, || {
            outcome = self.try_to_wake(pool);
            (!matches!(outcome, Err(SleepError::CardFull { .. }))).then_some(())
        });
        outcome
    }

    /// The bytes of the sleeping blocks of `pool`, or of all.
    pub(crate) fn asleep(&self, pool: Option<&Account>) -> u64 {
        let bytes = &self.dormitory.sleepers.lock().bytes;
        match pool {
            Some(pool) => bytes.get(&pool.id()).copied().unwrap_or(0),
            None => bytes.values().sum(),
        }
    }

    /// Like [`Self::free`], also for a block that is asleep or on its way.
    pub(crate) fn free_awake_or_asleep(&self, address: u64, users: &[Arc<Timeline>]) -> bool {
        let mut moves_seen = None;
        let sleeper = loop {
            if self.free(address, users) {
                return true;
            }
            let mut sleepers = self.dormitory.sleepers.lock();
            if let Some(sleeper) = sleepers.remove(address) {
                break sleeper;
            } else if moves_seen.replace(sleepers.moves) == Some(sleepers.moves) {
                return false;
            }
        };
        let freed = Totals {
            frees: 1,
            ..Totals::default()
        };
        self.ledger.lock().absorb(&sleeper.pool, &freed);
        // If somebody has the beds, they clear them when they have finished.
        if self.asleep(Some(&sleeper.pool)) == 0
            && let Some(mut beds) = self.dormitory.beds.try_lock()
        {
            self.clear_empty_beds(&mut beds);
        }
        true
    }

    /// Like [`Self::wake`], with no relief if the card is full.
    pub(crate) fn try_to_wake(&self, pool: &Account) -> Result<(), SleepError> {
        if self.asleep(Some(pool)) == 0 {
            return Ok(());
        }
        let sleepers = self.dormitory.sleepers.lock().of(pool);
        self.make_room_for(pool, &sleepers)?;
        let memory = self.backend.enter()?;
        let mut beds = self.dormitory.beds.lock();
        let Some(mut bed) = beds.remove(&pool.id()) else {
            return Ok(());
        };
        let sleepers = self.dormitory.sleepers.lock().of(pool);
        let wanted: Vec<_> = sleepers.iter().map(|one| one.block.address).collect();
        let loaded = self.bring_in(&mut bed, &*memory, &sleepers).and_then(|()| {
            let store = bed.store.as_mut();
            store.map_or(Ok(()), |store| store.load(&wanted))
        });
        // Unpinning a store may wait for the device, so that comes after the locks.
        let _spent_store = if loaded.is_ok() {
            self.attach(bed)
        } else {
            // What stays is tried again at the next wake.
            let _ = self.evict(&mut bed, &*memory);
            beds.insert(pool.id(), bed);
            None
        };
        self.clear_empty_beds(&mut beds);
        drop(beds);
        loaded
    }

    /// Drops the contents and addresses of pools whose last sleeper has been freed.
    fn clear_empty_beds(&self, beds: &mut BTreeMap<u64, Bed>) {
        let sleepers = self.dormitory.sleepers.lock();
        let is_empty = |pool: &u64, _: &mut Bed| !sleepers.bytes.contains_key(pool);
        let empty: Vec<_> = beds.extract_if(.., is_empty).collect();
        drop(sleepers);
        for (_, mut bed) in empty {
            // Before the page table is locked, since unpinning may wait for the device.
            bed.store = None;
            if bed.pool.is_retired() && self.lanes_of(Some(&bed.pool)).is_empty() {
                self.ledger.lock().forget(&bed.pool);
            }
            bed.discard(&mut self.table.lock());
        }
    }
}
