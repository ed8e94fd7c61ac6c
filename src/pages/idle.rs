//! Finds idle pages, and takes them out of their lanes.

use std::ops::Range;
use std::sync::Arc;

use super::Mapper;
use crate::heap::{FreeBlock, Zone};
use crate::lanes::{Lane, LaneGuard, LaneState};
use crate::order::{FenceTimes, Timeline, Work};
use crate::policy::{IdlePage, Offer};

/// Idle pages, which stay so because their lanes are locked. Make no driver call while it lasts.
pub(crate) struct IdlePages<'a> {
    /// No other pages are listed.
    offer: Offer,
    lanes: Vec<(&'a Arc<Lane>, LaneGuard<'a>)>,
    pages: Vec<IdlePage>,
}

/// An idle page that is in no lane's heap for the moment.
pub(super) struct Claim {
    pub(super) home: Range<u64>,
    pub(super) lane: Arc<Lane>,
    pub(super) zone: Zone,
    /// The work that may still use it.
    pub(super) last_use: Work,
}

impl<'a> IdlePages<'a> {
    pub(crate) fn new(offer: Offer) -> Self {
        let (lanes, pages) = Default::default();
        Self {
            offer,
            lanes,
            pages,
        }
    }

    pub(crate) fn list(&self) -> &[IdlePage] {
        &self.pages
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.pages.iter().map(IdlePage::size).sum()
    }

    pub(crate) fn retain(&mut self, keep: impl FnMut(&IdlePage) -> bool) {
        self.pages.retain(keep);
    }

    /// The pages of `lanes` that no work is known to use.
    pub(crate) fn finished(mapper: &Mapper<'_>, lanes: &'a [Arc<Lane>]) -> Self {
        let mut idle = Self::new(Offer::ALL);
        for lane in lanes {
            let state = lane.lock();
            let finished = state.stream().finished();
            idle.include(mapper, lane, state, finished);
        }
        idle
    }

    /// The pages of `lane`, and its [free edges](crate::policy::View::free_edges) in `zone`.
    pub(crate) fn of_lane(
        mapper: &Mapper<'_>,
        lane: &'a Arc<Lane>,
        state: LaneGuard<'a>,
        zone: Zone,
        offer: Offer,
    ) -> (Self, Vec<Range<u64>>) {
        let (heap, granule) = (state.heap(), mapper.pages.properties().granule);
        let (mut idle, finished) = (Self::new(offer), state.stream().finished());
        let ends = heap.ends(zone).map(|end| end.range);
        let mut edges: Vec<_> = ends.filter(|end| end.end - end.start < granule).collect();
        heap.free_blocks(granule).for_each(|block| {
            let Range { start, end } = block.range;
            let pages = idle.add(mapper, finished, &block).unwrap_or(end..end);
            let both = [start..pages.start, pages.end..end].into_iter();
            edges.extend(both.filter(|edge| block.zone == zone && !edge.is_empty()));
        });
        edges.sort_unstable_by_key(|edge| (edge.start, edge.end));
        idle.lanes.push((lane, state));
        (idle, edges)
    }

    /// The pages of one free block of `lane`, in address order.
    pub(crate) fn of_block(
        mapper: &Mapper<'_>,
        lane: &'a Arc<Lane>,
        state: LaneGuard<'a>,
        block: FreeBlock,
    ) -> Self {
        let mut idle = Self::new(Offer::ALL);
        idle.add(mapper, state.stream().finished(), &block);
        idle.lanes.push((lane, state));
        idle
    }

    /// Adds the pages of `lane` whose epochs are at most `epoch`.
    pub(crate) fn include(
        &mut self,
        mapper: &Mapper<'_>,
        lane: &'a Arc<Lane>,
        state: LaneGuard<'a>,
        epoch: u64,
    ) {
        let (earlier, finished) = (self.pages.len(), state.stream().finished());
        let blocks = state.heap().free_blocks(mapper.pages.properties().granule);
        blocks.for_each(|block| _ = self.add(mapper, finished, &block));
        if epoch != u64::MAX {
            refine_epochs(&mut self.pages[earlier..], &state);
            let too_late = self.pages.extract_if(earlier.., |page| page.epoch > epoch);
            too_late.for_each(drop);
        }
        if self.pages.len() > earlier {
            self.lanes.push((lane, state));
        }
    }

    /// `block` is of the lane that will be listed next. Returns the span of its pages.
    fn add(&mut self, mapper: &Mapper<'_>, finished: u64, block: &FreeBlock) -> Option<Range<u64>> {
        self.offer.has_zone(block.zone).then_some(())?;
        let (lane, offer) = (self.lanes.len() as u32, self.offer);
        let homes = mapper.table.within(block.range.clone());
        let offered =
            (homes.iter()).filter(|home| offer.has_size(home.range.end - home.range.start));
        self.pages.reserve(homes.len());
        self.pages.extend(offered.map(|home| IdlePage {
            home: home.range.clone(),
            number: home.page,
            zone: block.zone,
            epoch: block.epoch,
            is_finished: block.epoch <= finished,
            lane,
        }));
        Some(homes.first()?.range.start..homes.last()?.range.end)
    }

    /// Puts the unfinished pages of the `others` last, the earliest freed first: a later free may
    /// be behind work that waits for the asker. Returns, in ascending order, the numbers of pages
    /// that end with a whole epoch and hold `bytes`.
    pub(crate) fn sort_by_wait(
        &mut self,
        others: &[(Arc<Timeline>, FenceTimes)],
        bytes: u64,
    ) -> Vec<usize> {
        let times_of = |(_, state): &(_, LaneGuard<'_>)| {
            others.iter().find(|(stream, _)| state.is_for(stream))
        };
        let times: Vec<_> = self.lanes.iter().map(times_of).collect();
        let wait = |page: &IdlePage| {
            let (_, times) = times[page.lane as usize].filter(|_| !page.is_finished)?;
            times.of(page.epoch)
        };
        self.pages.sort_by_key(wait);
        let (mut counts, mut count, mut found) = (Vec::new(), 0, 0);
        for epoch in self.pages.chunk_by(|one, other| wait(one) == wait(other)) {
            count += epoch.len();
            found += epoch.iter().map(IdlePage::size).sum::<u64>();
            if found >= bytes {
                counts.push(count);
            }
        }
        counts
    }

    /// Takes the pages with these indices, in this order, and unlocks the lanes.
    pub(super) fn claim(mut self, chosen: &[usize]) -> Vec<Claim> {
        let pages = || chosen.iter().map(|&index| &self.pages[index]);
        for (index, (_, state)) in self.lanes.iter_mut().enumerate() {
            let own = pages().filter(|page| page.lane as usize == index);
            let mut homes: Vec<_> = own.map(|page| page.home.clone()).collect();
            homes.sort_unstable_by_key(|home| home.start);
            state.withdraw(&homes);
        }
        let claim = |page: &IdlePage| {
            let (lane, state) = &self.lanes[page.lane as usize];
            Claim {
                home: page.home.clone(),
                lane: Arc::clone(lane),
                zone: page.zone,
                last_use: Work::new(state.stream(), page.epoch),
            }
        };
        pages().map(claim).collect()
    }
}

/// Gives each page the epoch of its own last free, where it has that of a merged block.
fn refine_epochs(pages: &mut [IdlePage], state: &LaneState) {
    let is_in_doubt = |page: &&mut IdlePage| !page.is_finished && page.zone == Zone::Large;
    let mut pages: Vec<_> = pages.iter_mut().filter(is_in_doubt).collect();
    if pages.is_empty() {
        return;
    }
    pages.sort_unstable_by_key(|page| page.home.start);
    let homes: Vec<_> = pages.iter().map(|page| page.home.clone()).collect();
    for (page, epoch) in pages.into_iter().zip(state.heap().epochs_of(&homes)) {
        page.epoch = page.epoch.min(epoch);
        page.is_finished = page.epoch <= state.stream().finished();
    }
}

impl Claim {
    pub(super) fn size(&self) -> u64 {
        self.home.end - self.home.start
    }
}

impl Mapper<'_> {
    /// The bytes of the whole pages within `range`, which is a lane's.
    pub(crate) fn page_bytes_within(&self, range: Range<u64>) -> u64 {
        let pages = self.table.within(range).iter();
        pages.map(|page| page.range.end - page.range.start).sum()
    }
}
