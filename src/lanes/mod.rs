//! The hit and the free. A lane is one pool's heap for one stream.
//!
//! A free block is safe for its lane's stream at once, and for every other stream when the epoch of
//! its free has finished. Whatever brings memory into a lane first makes that true.
//!
//! Unless it may set a peak, a hit or a free takes only its lane's lock.

mod allocate;
mod figures;
mod free;
mod lane;
mod observers;
mod state;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use free::Chores;
pub(crate) use lane::{Lane, LaneGuard};
use observers::Observers;
pub(crate) use observers::{Event, Observer};
pub(crate) use state::{LaneState, LiveBlock};

use crate::books::{Ledger, Pool};
use crate::order::{Timeline, Work};
use crate::policy::tuning::MANY_LANES;
use crate::range_map::RangeMap;
use crate::sync::{Mutex, Rank, RwLock};

/// The lanes of one card.
pub(crate) struct Lanes {
    /// Every lane that has pages, and some that have none. Replaced whole, so that a copy costs one count.
    list: RwLock<Arc<[Arc<Lane>]>>,
    ledger: Mutex<Ledger>,
    /// Each page's home and lane. A free looks here, since it must not wait for the page table.
    owners: RwLock<RangeMap<Arc<Lane>>>,
    observers: Observers,
    granule: u64,
}

impl Lanes {
    /// For the card with this ordinal, whose pages are multiples of `granule`.
    pub(crate) fn new(device: usize, granule: u64) -> Self {
        Self {
            list: RwLock::new(Rank::LaneList, Arc::default()),
            ledger: Mutex::new(Rank::Ledger, Ledger::default()),
            owners: RwLock::new(Rank::Owners, RangeMap::default()),
            observers: Observers::new(device),
            granule,
        }
    }

    pub(crate) fn all(&self) -> Arc<[Arc<Lane>]> {
        Arc::clone(&self.list.read())
    }

    /// Those of `pool`, or all.
    pub(crate) fn of(&self, pool: Option<&Pool>) -> Vec<Arc<Lane>> {
        let in_pool = |lane: &&Arc<Lane>| pool.is_none_or(|pool| lane.is_in(pool));
        self.list.read().iter().filter(in_pool).cloned().collect()
    }

    /// The lane of `pool` for `stream`. It serves until the stream is closed or the pool retired.
    pub(crate) fn open(&self, pool: &Arc<Pool>, stream: &Arc<Timeline>) -> Arc<Lane> {
        for lane in self.of(Some(pool)) {
            let own = lane.stream();
            if Arc::ptr_eq(&own, stream) {
                return lane;
            } else if own.is_closed() {
                own.poll(u64::MAX);
            }
        }

        let mut list = self.list.write();
        let in_pool = || list.iter().filter(|lane| lane.is_in(pool));
        let raced = in_pool().find(|lane| lane.lock().is_for(stream));
        // Otherwise each short-lived thread would strand the rest of its last block's page.
        let inherited = || in_pool().find(|lane| lane.lock().pass_on_to(stream));
        if let Some(lane) = raced.or_else(inherited) {
            return Arc::clone(lane);
        }
        let lane = Arc::new(Lane::new(pool, stream));
        *list = list.iter().chain([&lane]).cloned().collect();
        drop(list);
        self.request_chores();
        lane
    }

    /// The unfinished work that keeps free and waiting blocks from other streams, by stream.
    pub(crate) fn pending_work(&self) -> Vec<Work> {
        let all = Vec::from_iter(self.all().iter().flat_map(|lane| lane.pending_work()));
        Work::merge(&all)
    }

    /// The part of that which keeps blocks of its pool from `asker`.
    pub(crate) fn work_in_the_way_of(&self, asker: &Arc<Lane>) -> Vec<Work> {
        let (mut all, own) = (asker.pending_work(), asker.stream());
        all.retain(|work| !work.is_on(&own));
        let is_other = |lane: &&Arc<Lane>| lane.is_in(asker.pool()) && !Arc::ptr_eq(lane, asker);
        all.extend(
            self.all()
                .iter()
                .filter(is_other)
                .flat_map(|lane| lane.pending_work()),
        );
        Work::merge(&all)
    }

    /// Takes lanes that have no pages off the list: those that nobody can use again, and where there
    /// are many, all but one of each pool. A lane is listed again with its next page. No page may be
    /// on its way in or out.
    pub(crate) fn prune(&self) {
        let is_spent = |lane: &Arc<Lane>, list: &[Arc<Lane>]| {
            let first = || list.iter().find(|first| first.is_in(lane.pool()));
            let is_one_of_many =
                || list.len() > MANY_LANES && first().is_some_and(|one| !Arc::ptr_eq(one, lane));
            let state = lane.lock();
            state.heap().bytes() == 0
                && (state.stream().is_closed() || lane.pool().is_retired() || is_one_of_many())
        };
        let all = self.all();
        if !all.iter().any(|lane| is_spent(lane, &all)) {
            return;
        }
        let mut list = self.list.write();
        let (spent, kept): (Vec<_>, Vec<_>) =
            (list.iter().cloned()).partition(|lane| is_spent(lane, &list));
        let mut ledger = self.ledger.lock();
        for lane in spent {
            ledger.absorb(&*lane);
            if lane.pool().is_retired() && !kept.iter().any(|kept| kept.is_in(lane.pool())) {
                ledger.forget(lane.pool());
            }
        }
        *list = kept.into();
    }

    /// The lane that has the page at `address`.
    pub(crate) fn lane_at(&self, address: u64) -> Option<Arc<Lane>> {
        self.owners.read().get(address).cloned()
    }

    pub(crate) fn set_owner(&self, page: Range<u64>, lane: &Arc<Lane>) {
        self.list_again(lane);
        self.owners.write().insert(page.clone(), Arc::clone(lane));
        self.notify(lane.pool(), || Event::PageAdded(page));
    }

    /// Gives `pages` to `lane`. Each comes with its pool, its home and the address of its new home.
    pub(crate) fn change_owner<'p>(
        &self,
        pages: impl Iterator<Item = (&'p Arc<Pool>, Range<u64>, u64)> + Clone,
        lane: &Arc<Lane>,
    ) {
        let pages = pages.map(|(pool, old, new)| (pool, new..new + (old.end - old.start), old));
        if pages.clone().next().is_none() {
            return;
        }
        self.list_again(lane);
        let mut owners = self.owners.write();
        for (_, new, old) in pages.clone() {
            if new != old {
                owners.remove(old.start);
            }
            owners.insert(new, Arc::clone(lane));
        }
        drop(owners);
        for (pool, new, old) in pages {
            self.notify(pool, || Event::PageRemoved(old));
            self.notify(lane.pool(), || Event::PageAdded(new));
        }
    }

    /// For a lane that is about to get pages, and may have been [pruned](Self::prune).
    fn list_again(&self, lane: &Arc<Lane>) {
        let is_listed = |list: &[Arc<Lane>]| list.iter().any(|one| Arc::ptr_eq(one, lane));
        // One thread at a time brings pages, so nobody else lists the lane meanwhile.
        if !is_listed(&self.list.read()) {
            let mut list = self.list.write();
            *list = list.iter().chain([lane]).cloned().collect();
            lane.lock().request_chores(0);
        }
    }

    pub(crate) fn clear_owner(&self, page: Range<u64>) {
        let entry = self.owners.write().remove(page.start);
        if let Some((_, lane)) = entry {
            self.notify(lane.pool(), || Event::PageRemoved(page));
        }
    }

    /// The home of every page, in address order, with its lane.
    pub(crate) fn pages(&self) -> Vec<(Range<u64>, Arc<Lane>)> {
        self.owners.read().iter().cloned().collect()
    }

    /// Forgets all blocks and pages, which have died with their context.
    pub(crate) fn forget_everything(&self) {
        for (page, _) in self.pages() {
            self.clear_owner(page);
        }
        for lane in self.all().iter() {
            lane.lock().forget_everything();
        }
        self.ledger.lock().forget_pages();
    }

    #[inline]
    pub(crate) fn notify(&self, pool: &Pool, event: impl FnOnce() -> Event) {
        self.observers.notify(pool, event);
    }

    pub(crate) fn observers(&self) -> &Observers {
        &self.observers
    }

    /// Adds an observer, after telling it of the pages and blocks that there are already. No page
    /// may be on its way in or out.
    pub(crate) fn add_late_observer(&self, observer: Arc<dyn Observer>) {
        let (lanes, device) = (self.all(), self.observers.device());
        let states: Vec<_> = lanes.iter().map(|lane| lane.lock()).collect();
        for (page, lane) in self.pages() {
            observer.observe(device, lane.pool(), &Event::PageAdded(page));
        }
        for (lane, state) in lanes.iter().zip(&states) {
            for LiveBlock { block, .. } in state.live_blocks() {
                let stream = state.stream().id();
                observer.observe(device, lane.pool(), &Event::Allocated { block, stream });
            }
        }
        self.observers.add(observer);
    }

    /// Takes every lock of a card whose only lane is `lane`.
    pub(crate) fn freeze<'a>(&'a self, lane: &'a Lane) -> impl Sized {
        let (list, ledger) = (self.list.write(), self.ledger.lock());
        let (lane, owners) = (lane.lock(), self.owners.write());
        (list, ledger, lane, owners, self.observers.freeze())
    }
}
