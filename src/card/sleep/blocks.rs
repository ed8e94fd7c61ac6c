//! The blocks of sleeping pools, and how they leave their lanes and come back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::books::{Entry, Pool};
use crate::card::supply::Supply;
use crate::heap::Block;
use crate::lanes::{Event, LiveBlock};
use crate::order::Timeline;
use crate::policy::sizes;
use crate::sync::{Mutex, Rank};

pub(super) struct SleepingBlocks(Mutex<State>);

#[derive(Default)]
struct State {
    by_address: BTreeMap<u64, SleepingBlock>,
    /// By the pool's id, for those that have any.
    bytes: BTreeMap<u64, u64>,
    /// Rises whenever blocks pass between here and the lanes.
    moves: u64,
}

struct SleepingBlock {
    live: LiveBlock,
    pool: Arc<Pool>,
    /// That of its lane.
    stream: Arc<Timeline>,
}

/// A page that is in no lane.
pub(super) struct Page {
    pub(super) home: Range<u64>,
    /// That of the lane that it comes from or goes to.
    stream: Arc<Timeline>,
}

/// In address order, each with the stream of its lane.
pub(super) type Blocks = Vec<(Block, Arc<Timeline>)>;

impl SleepingBlocks {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::SleepingBlocks, State::default()))
    }

    /// Of `pool`, or of all.
    pub(super) fn bytes(&self, pool: Option<&Pool>) -> u64 {
        let bytes = &self.0.lock().bytes;
        match pool {
            Some(pool) => bytes.get(&pool.id()).copied().unwrap_or(0),
            None => bytes.values().sum(),
        }
    }

    /// Frees the block at `address`, and returns its pool. If there is none, returns a count that
    /// changes whenever blocks fall asleep or wake.
    pub(super) fn remove(&self, address: u64) -> Result<Arc<Pool>, u64> {
        let mut state = self.0.lock();
        state
            .remove(address)
            .map(|block| block.pool)
            .ok_or(state.moves)
    }

    /// The pages that the blocks of `pool` need to wake, and the addresses of those blocks.
    pub(super) fn pages_for(&self, pool: &Pool, granule: u64) -> (Vec<Page>, Vec<u64>) {
        let blocks = self.0.lock().of(pool);
        let ranges: Vec<_> = blocks.iter().map(|(block, _)| block.range()).collect();
        let pages = sizes::pages_under(&ranges, granule).into_iter();
        let pages = pages.map(|(home, first)| Page {
            home,
            stream: Arc::clone(&blocks[first].1),
        });
        (
            pages.collect(),
            ranges.iter().map(|block| block.start).collect(),
        )
    }

    /// Takes the pool's pages, which stay mapped, and its blocks out of its lanes. `None` if a
    /// freed block is still waiting for work.
    pub(super) fn detach(&self, supply: &Supply, pool: &Arc<Pool>) -> Option<(Vec<Page>, Blocks)> {
        let (_mapper, lanes) = (supply.mapper(), supply.lanes().of(Some(pool)));
        lanes.iter().for_each(|lane| lane.reclaim());
        let mut pages = supply.lanes().pages();
        pages.retain(|(_, lane)| lane.is_in(pool));
        let pages = pages.into_iter().map(|(home, lane)| Page {
            home,
            stream: lane.stream(),
        });
        let pages: Vec<_> = pages.collect();

        let mut sleeping = self.0.lock();
        let mut states: Vec<_> = lanes.iter().map(|lane| lane.lock()).collect();
        if states
            .iter()
            .any(|state| state.waiting_blocks().next().is_some())
        {
            return None;
        }
        for state in &mut states {
            for live in state.take_everything() {
                sleeping.insert(SleepingBlock {
                    live,
                    pool: Arc::clone(pool),
                    stream: Arc::clone(state.stream()),
                });
            }
        }
        (pages.iter()).for_each(|page| supply.lanes().clear_owner(page.home.clone()));
        sleeping.moves += 1;
        Some((pages, sleeping.of(pool)))
    }

    /// Puts `pages`, and the blocks that are still live on them, into the pool's lanes. The rest of
    /// its `addresses` are no longer kept.
    pub(super) fn attach(
        &self,
        supply: &Supply,
        pool: &Arc<Pool>,
        addresses: &[Range<u64>],
        pages: &[Page],
    ) {
        let (mut mapper, lanes) = (supply.mapper(), supply.lanes());
        mapper.stop_keeping(addresses);
        let rows = pages.chunk_by(|below, above| {
            below.home.end == above.home.start && Arc::ptr_eq(&below.stream, &above.stream)
        });
        let rows: Vec<_> = rows
            .map(|row| (row, lanes.open(pool, &row[0].stream)))
            .collect();

        let (mut sleeping, mut bytes) = (self.0.lock(), 0);
        for (row, lane) in rows {
            (row.iter()).for_each(|page| lanes.set_owner(page.home.clone(), &lane));
            let range = row[0].home.start..row[row.len() - 1].home.end;
            let woken = sleeping.take_within(range.clone());
            let mut state = lane.lock();
            state.add_live_pages(range, &woken);
            for LiveBlock { block, .. } in woken {
                let stream = state.stream().id();
                lanes.notify(pool, || Event::Allocated { block, stream });
                lanes.observers().note_filled(&block);
                bytes += block.size;
            }
        }
        sleeping.moves += 1;
        lanes.with_ledger(|ledger, all| {
            ledger.enter(pool, Entry::Woken { bytes });
            ledger.balance(all, None);
        });
    }

    pub(super) fn freeze(&self) -> impl Sized {
        self.0.lock()
    }
}

impl State {
    fn of(&self, pool: &Pool) -> Blocks {
        let own = self
            .by_address
            .values()
            .filter(|one| one.pool.id() == pool.id());
        own.map(|one| (one.live.block, Arc::clone(&one.stream)))
            .collect()
    }

    fn insert(&mut self, sleeping: SleepingBlock) {
        let block = sleeping.live.block;
        *self.bytes.entry(sleeping.pool.id()).or_default() += block.size;
        self.by_address.insert(block.address, sleeping);
    }

    fn remove(&mut self, address: u64) -> Option<SleepingBlock> {
        let sleeping = self.by_address.remove(&address)?;
        let pool = sleeping.pool.id();
        match self.bytes[&pool] - sleeping.live.block.size {
            0 => self.bytes.remove(&pool),
            left => self.bytes.insert(pool, left),
        };
        Some(sleeping)
    }

    fn take_within(&mut self, range: Range<u64>) -> Vec<LiveBlock> {
        let addresses: Vec<_> = self.by_address.range(range).map(|(&at, _)| at).collect();
        let blocks = addresses.into_iter().filter_map(|at| self.remove(at));
        blocks.map(|sleeping| sleeping.live).collect()
    }
}
