//! Finds idle pages, and takes them out of their lanes.

use std::ops::Range;
use std::sync::Arc;

use super::lane::Cache;
use super::pages::PageTable;
use super::{Lane, Ticket, Timeline};
use crate::heap::{FreeBlock, Zone};
use crate::sync::MutexGuard;

#[derive(Clone, Debug)]
pub(super) struct IdlePage {
    pub(super) home: Range<u64>,
    pub(super) is_finished: bool,
    /// Its number in the page table.
    pub(super) number: usize,
    pub(super) zone: Zone,
    /// The last epoch in which its lane used it.
    pub(super) epoch: u64,
    donor: usize,
}

impl IdlePage {
    #[cfg(test)]
    pub(super) fn of_size(size: u64, is_finished: bool) -> Self {
        Self {
            home: 0..size,
            is_finished,
            number: 0,
            zone: Zone::Large,
            epoch: 0,
            donor: 0,
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.home.end - self.home.start
    }
}

/// Idle pages, which stay so because their lanes are locked. Make no driver call while it lasts.
pub(super) struct Survey<'a> {
    donors: Vec<(&'a Arc<Lane>, MutexGuard<'a, Cache>)>,
    pub(super) idle: Vec<IdlePage>,
    granule: u64,
}

/// An idle page that is in no lane's heap for the moment.
pub(super) struct Claim {
    pub(super) home: Range<u64>,
    pub(super) lane: Arc<Lane>,
    /// The work that may still use it.
    pub(super) users: Ticket,
    zone: Zone,
}

impl<'a> Survey<'a> {
    pub(super) fn new(granule: u64) -> Self {
        Self {
            donors: Vec::new(),
            idle: Vec::new(),
            granule,
        }
    }

    /// Adds the idle pages of `lane` whose epochs are at most `epoch`.
    pub(super) fn include(
        &mut self,
        table: &PageTable,
        lane: &'a Arc<Lane>,
        cache: MutexGuard<'a, Cache>,
        epoch: u64,
    ) {
        let found = self.idle.len();
        for block in cache.heap.free_blocks(self.granule) {
            self.add(table, &cache, block);
        }
        if epoch != u64::MAX {
            refine_epochs(&mut self.idle[found..], &cache);
            self.idle
                .extract_if(found.., |page| page.epoch > epoch)
                .for_each(drop);
        }
        if self.idle.len() > found {
            self.donors.push((lane, cache));
        }
    }

    /// The idle pages of one free block of `lane`, in address order.
    pub(super) fn of_block(
        table: &PageTable,
        lane: &'a Arc<Lane>,
        cache: MutexGuard<'a, Cache>,
        block: FreeBlock,
    ) -> Self {
        let mut survey = Self::new(0);
        survey.add(table, &cache, block);
        survey.donors.push((lane, cache));
        survey
    }

    /// `block` is of the lane that will be the next donor.
    fn add(&mut self, table: &PageTable, cache: &Cache, block: FreeBlock) {
        let is_finished = block.epoch <= cache.timeline.finished();
        self.idle
            .extend(table.within(block.range).map(|mapping| IdlePage {
                home: mapping.range.clone(),
                is_finished,
                number: mapping.page,
                zone: block.zone,
                epoch: block.epoch,
                donor: self.donors.len(),
            }));
    }

    /// Whether `stream` would have to wait before it used `page`.
    pub(super) fn must_wait(&self, page: &IdlePage, stream: &Arc<Timeline>) -> bool {
        !page.is_finished && !Arc::ptr_eq(&self.donors[page.donor].1.timeline, stream)
    }

    /// Takes the pages with these indices, in this order, and unlocks the lanes.
    pub(super) fn claim(mut self, chosen: &[usize]) -> Vec<Claim> {
        let pages = || chosen.iter().map(|&index| &self.idle[index]);
        let mut homes = Vec::with_capacity(chosen.len());
        for (donor, (_, cache)) in self.donors.iter_mut().enumerate() {
            homes.clear();
            homes.extend(
                pages()
                    .filter(|page| page.donor == donor)
                    .map(|page| page.home.clone()),
            );
            homes.sort_unstable_by_key(|home| home.start);
            cache.heap.withdraw(&homes);
        }
        pages()
            .map(|page| {
                let (lane, cache) = &self.donors[page.donor];
                Claim {
                    home: page.home.clone(),
                    lane: Arc::clone(lane),
                    users: cache.ticket(page.epoch),
                    zone: page.zone,
                }
            })
            .collect()
    }
}

/// Gives each page the epoch of its own last free, where it has that of a merged block.
fn refine_epochs(pages: &mut [IdlePage], cache: &Cache) {
    let is_in_doubt = |page: &&mut IdlePage| !page.is_finished && page.zone == Zone::Large;
    let mut pages: Vec<_> = pages.iter_mut().filter(is_in_doubt).collect();
    if pages.is_empty() {
        return;
    }
    pages.sort_unstable_by_key(|page| page.home.start);
    let homes: Vec<_> = pages.iter().map(|page| page.home.clone()).collect();
    for (page, epoch) in pages.into_iter().zip(cache.heap.epochs_of(&homes)) {
        page.epoch = page.epoch.min(epoch);
        page.is_finished = page.epoch <= cache.timeline.finished();
    }
}

impl Claim {
    pub(super) fn size(&self) -> u64 {
        self.home.end - self.home.start
    }

    /// Returns the page to its lane.
    pub(super) fn undo(self, can_map: bool) {
        let mut cache = self.lane.lock();
        // A lane changes hands only when all its work has finished.
        let same_stream = Arc::ptr_eq(&cache.timeline, &self.users.timeline);
        let epoch = if same_stream { self.users.epoch } else { 0 };
        if can_map {
            cache.heap.add(self.zone, self.home, epoch);
        } else {
            cache.heap.add_apart(self.zone, self.home, epoch);
        }
    }
}
