//! One device's memory: its lanes, and the hit path.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::headroom::Headroom;
use super::lane::Cache;
use super::ledger::Ledger;
use super::pages::PageTable;
use super::plans::Plans;
use super::relief::Relief;
use super::sleep::Dormitory;
use super::{Account, Event, Lane, Observer, Rescue, Timeline};
use crate::Size;
use crate::backend::{Abilities, Backend, Outcome};
use crate::config::Policy;
use crate::heap::{Block, Request};
use crate::sync::{Mutex, MutexGuard, RwLock};

pub(crate) struct Card {
    ordinal: usize,
    pub(super) backend: Box<dyn Backend>,
    pub(super) slack: Size,
    /// See [`super::guards`].
    pub(super) has_guards: bool,
    /// The program's own. A plan may set a lower one.
    pub(super) limit: AtomicU64,
    default_pool: Arc<Account>,
    /// Held for the whole of a miss.
    pub(super) table: Mutex<PageTable>,
    /// Replaced whole, so that a copy costs one count.
    pub(super) lanes: RwLock<Arc<[Arc<Lane>]>>,
    pub(super) ledger: Mutex<Ledger>,
    /// Each page's end and lane by its home, for frees, which must not wait for the page table.
    pub(super) owners: RwLock<BTreeMap<u64, (u64, Arc<Lane>)>>,
    /// The addresses that were reserved on demand, where they are rationed.
    pub(super) more_addresses: RwLock<Vec<Range<u64>>>,
    pub(super) headroom: Headroom,
    /// What this process has from the driver directly. It counts against the limit.
    pub(super) outside: AtomicU64,
    /// Some pool has a release threshold.
    pub(super) has_thresholds: AtomicBool,
    pub(super) rescue: RwLock<Option<Rescue>>,
    pub(super) relief: Relief,
    pub(super) plans: Plans,
    pub(super) dormitory: Dormitory,
    pub(super) observed: AtomicBool,
    pub(super) observers: RwLock<Arc<[Arc<dyn Observer>]>>,
}

impl Card {
    /// The ordinal of the host's card, which no GPU has. Traces show it.
    pub(crate) const HOST: usize = 255;

    pub(crate) fn new(ordinal: usize, backend: impl Backend + 'static, policy: Policy) -> Self {
        let capacity = backend.abilities().capacity;
        Self {
            ordinal,
            table: Mutex::new(PageTable::new(backend.abilities())),
            has_guards: policy.guard_pages && backend.abilities().addresses.is_some(),
            backend: Box::new(backend),
            slack: policy.slack,
            limit: AtomicU64::new(policy.limit.map_or(u64::MAX, |limit| limit.of(capacity))),
            default_pool: Account::new("default"),
            lanes: RwLock::default(),
            ledger: Mutex::default(),
            owners: RwLock::default(),
            more_addresses: RwLock::default(),
            headroom: Headroom::new(policy.headroom, capacity),
            outside: AtomicU64::new(0),
            has_thresholds: AtomicBool::new(false),
            rescue: RwLock::default(),
            relief: Relief::default(),
            plans: Plans::default(),
            dormitory: Dormitory::default(),
            observed: AtomicBool::new(false),
            observers: RwLock::default(),
        }
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub(crate) fn is_host(&self) -> bool {
        self.ordinal == Self::HOST
    }

    pub(crate) fn abilities(&self) -> &Abilities {
        self.backend.abilities()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn default_pool(&self) -> &Arc<Account> {
        &self.default_pool
    }

    /// The most bytes that the process may have on the card; `u64::MAX` if there is no limit.
    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed).min(self.plans.limit())
    }

    pub(crate) fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    /// The lane of `pool` for `stream`. It serves until the stream is closed or the pool retired.
    pub(crate) fn lane(&self, pool: &Arc<Account>, stream: &Arc<Timeline>) -> Arc<Lane> {
        let in_pool = |lane: &&Arc<Lane>| Arc::ptr_eq(&lane.pool, pool);
        for lane in self.lanes().iter().filter(in_pool) {
            let timeline = Arc::clone(&lane.lock().timeline);
            if Arc::ptr_eq(&timeline, stream) {
                return Arc::clone(lane);
            } else if timeline.is_closed() {
                timeline.poll(u64::MAX);
            }
        }

        let mut lanes = self.lanes.write();
        let find = |wanted: &dyn Fn(&Cache) -> bool| {
            lanes
                .iter()
                .filter(in_pool)
                .find(|lane| wanted(&lane.lock()))
                .cloned()
        };
        if let Some(lane) = find(&|cache| Arc::ptr_eq(&cache.timeline, stream)) {
            return lane;
        }
        // Otherwise each short-lived thread would strand the rest of its last block's page.
        if let Some(lane) = find(&Cache::is_abandoned) {
            let mut cache = lane.lock();
            cache.timeline = Arc::clone(stream);
            cache.latest_free = 0;
            cache.chores_due = 0;
            cache.heap.clear_epochs();
            cache
                .waiting
                .iter_mut()
                .for_each(|waiting| waiting.epoch = 0);
            return Arc::clone(&lane);
        }
        let lane = Lane::new(Arc::clone(pool), Arc::clone(stream));
        *lanes = lanes.iter().chain([&lane]).cloned().collect();
        drop(lanes);
        self.call_for_chores();
        lane
    }

    /// A block from the lane's own free blocks, in constant time and with no driver call.
    #[inline]
    pub(crate) fn try_allocate(&self, lane: &Lane, request: Request) -> Option<u64> {
        let mut cache = lane.lock();
        let block = cache.heap.allocate(request)?;
        let stream = cache.timeline.id();
        Some(self.hand_over(lane, cache, block, stream))
    }

    /// Books a block that has just left the lane's heap.
    #[inline(always)]
    pub(super) fn hand_over(
        &self,
        lane: &Lane,
        mut cache: MutexGuard<'_, Cache>,
        block: Block,
        stream: u64,
    ) -> u64 {
        let may_be_peak = cache.count_allocation(&block);
        self.tell(&lane.pool, || Event::Allocated { block, stream });
        drop(cache);
        if may_be_peak {
            self.balance(lane);
        }
        block.address
    }

    #[cold]
    pub(super) fn balance(&self, lane: &Lane) {
        let lanes = self.lanes.read();
        let mut ledger = self.ledger.try_lock().unwrap_or_else(|| {
            let mut ledger = self.ledger.lock();
            ledger.note_collision();
            ledger
        });
        ledger.balance(&lanes, Some(lane));
    }

    pub(super) fn lanes(&self) -> Arc<[Arc<Lane>]> {
        Arc::clone(&self.lanes.read())
    }

    /// Drops the lanes that nobody can use again. The page table keeps pages from being on their
    /// way in or out.
    pub(super) fn prune_lanes(&self, _table: &mut PageTable) {
        let is_spent = |lane: &Arc<Lane>| {
            let cache = lane.lock();
            cache.heap.bytes() == 0 && (cache.timeline.is_closed() || lane.pool.is_retired())
        };
        if !self.lanes().iter().any(is_spent) {
            return;
        }
        let mut lanes = self.lanes.write();
        let (spent, kept): (Vec<_>, Vec<_>) = lanes.iter().cloned().partition(is_spent);
        let mut ledger = self.ledger.lock();
        for lane in spent {
            ledger.absorb(&lane.pool, &lane.lock().totals);
            if lane.pool.is_retired() && !kept.iter().any(|k| Arc::ptr_eq(&k.pool, &lane.pool)) {
                ledger.forget(&lane.pool);
            }
        }
        *lanes = kept.into();
    }

    /// The lane that has the page at `address`.
    pub(super) fn owner(&self, address: u64) -> Option<Arc<Lane>> {
        let owners = self.owners.read();
        let (_, (end, lane)) = owners.range(..=address).next_back()?;
        (address < *end).then(|| Arc::clone(lane))
    }

    pub(super) fn set_owner(&self, page: Range<u64>, lane: &Arc<Lane>) {
        self.owners
            .write()
            .insert(page.start, (page.end, Arc::clone(lane)));
        self.tell(&lane.pool, || Event::PageAdded(page));
    }

    pub(super) fn clear_owner(&self, home: u64) {
        let removed = self.owners.write().remove(&home);
        if let Some((end, lane)) = removed {
            self.tell(&lane.pool, || Event::PageRemoved(home..end));
        }
    }

    /// Repeats [`Memory::grant`] for every mapping, after its meaning has changed.
    ///
    /// [`Memory::grant`]: crate::backend::Memory::grant
    pub(crate) fn grant_anew(&self) -> Outcome {
        if self.abilities().addresses.is_none() {
            return Ok(());
        }
        let table = self.table.lock();
        let memory = self.backend.enter()?;
        let mut mappings = table.mappings().iter();
        mappings.try_for_each(|mapping| memory.grant(mapping.range.clone()))
    }

    /// Whether `address` is tallow's to free, be there a block or not.
    pub(crate) fn covers(&self, address: u64) -> bool {
        match &self.abilities().addresses {
            Some(first) if first.contains(&address) => true,
            Some(_) if self.abilities().spare_addresses == 0 => false,
            Some(_) => (self.more_addresses.read().iter()).any(|more| more.contains(&address)),
            None => self.owner(address).is_some(),
        }
    }

    /// The live block that `address` lies in, and an id that no other block ever has.
    pub(crate) fn identify(&self, address: u64) -> Option<(Block, u64)> {
        // Far from the driver's own ids, which count up from 1.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 62);
        let lane = self.owner(address)?;
        let cache = &mut *lane.lock();
        let loan = cache.loans.range(..=address).next_back();
        let lent = loan.map(|(_, loan)| cache.heap.block(&loan.block));
        let block = (lent.filter(|block| block.contains(address)))
            .or_else(|| cache.heap.live_block_at(address))?;
        let new_id = || NEXT_ID.fetch_add(1, Relaxed);
        Some((
            block,
            *cache.block_ids.entry(block.address).or_insert_with(new_id),
        ))
    }
}
