//! Finds idle pages, and takes them out of their lanes.

use std::ops::Range;
use std::sync::Arc;

use super::Mapper;
use crate::heap::{FreeBlock, Zone};
use crate::lanes::{Lane, LaneGuard, LaneState};
use crate::order::{FenceTimes, Timeline, Work};
use crate::policy::tuning::SAMPLED_BLOCKS;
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
    pub(super) number: usize,
    pub(super) lane: Arc<Lane>,
    pub(super) zone: Zone,
    /// The work that may still use it.
    pub(super) last_use: Work,
}

impl<'a> IdlePages<'a> {
    pub(crate) fn new(offer: Offer) -> Self {
        let (lanes, pages) = (Vec::new(), Vec::with_capacity(SAMPLED_BLOCKS));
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

    /// The pages of `lane`, and its [free edges](crate::policy::View::free_edges) in `zone`, in address order.
    pub(crate) fn of_lane(
        mapper: &Mapper<'_>,
        lane: &'a Arc<Lane>,
        mut state: LaneGuard<'a>,
        zone: Zone,
        offer: Offer,
    ) -> (Self, Vec<Range<u64>>) {
        let (mut idle, granule) = (Self::new(offer), mapper.pages.properties().granule);
        let count = if offer.enough() == u64::MAX {
            usize::MAX
        } else {
            SAMPLED_BLOCKS
        };
        let ends = state.heap().ends(zone, count).map(|end| end.range);
        let mut edges: Vec<_> = ends.filter(|end| end.end - end.start < granule).collect();
        idle.search(mapper, &mut state, offer.enough(), |block, pages| {
            let Range { start, end } = block.range;
            let pages = pages.unwrap_or(end..end);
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

    /// Finished or not.
    pub(super) fn all_of(mapper: &Mapper<'_>, lane: &'a Arc<Lane>) -> Self {
        let mut idle = Self::new(Offer::ALL);
        idle.include(mapper, lane, lane.lock(), u64::MAX);
        idle
    }

    /// Adds the pages of `lane` whose epochs are at most `epoch`.
    pub(crate) fn include(
        &mut self,
        mapper: &Mapper<'_>,
        lane: &'a Arc<Lane>,
        mut state: LaneGuard<'a>,
        epoch: u64,
    ) {
        let earlier = self.pages.len();
        let are_all_usable = state.work_on_free_blocks().epoch() <= epoch;
        let enough = if are_all_usable {
            self.offer.enough()
        } else {
            u64::MAX
        };
        self.search(mapper, &mut state, enough, |_, _| {});
        if epoch != u64::MAX {
            refine_epochs(&mut self.pages[earlier..], &state);
            let too_late = self.pages.extract_if(earlier.., |page| page.epoch > epoch);
            too_late.for_each(drop);
        }
        if self.pages.len() > earlier {
            self.lanes.push((lane, state));
        }
    }

    /// Adds the pages of the lane that will be listed next, and shows `visit` each free block with
    /// the span of its pages. After [`SAMPLED_BLOCKS`], it stops once it has `enough` bytes.
    fn search(
        &mut self,
        mapper: &Mapper<'_>,
        state: &mut LaneState,
        enough: u64,
        mut visit: impl FnMut(&FreeBlock, Option<Range<u64>>),
    ) {
        let (granule, finished) = (mapper.pages.properties().granule, state.stream().finished());
        let has_many = enough < u64::MAX
            && state
                .heap()
                .free_blocks(granule)
                .nth(SAMPLED_BLOCKS)
                .is_some();
        let enough = match has_many {
            true => enough.min(mapper.lanes.idle_bytes(state)),
            false => u64::MAX,
        };
        let mut found = 0;
        for (visited, block) in state.heap().free_blocks(granule).enumerate() {
            if visited >= SAMPLED_BLOCKS && found >= enough {
                break;
            }
            let earlier = self.pages.len();
            visit(&block, self.add(mapper, finished, &block));
            if has_many {
                found += self.pages[earlier..]
                    .iter()
                    .map(IdlePage::size)
                    .sum::<u64>();
            }
        }
    }

    /// `block` is of the lane that will be listed next. Returns the span of its pages.
    fn add(&mut self, mapper: &Mapper<'_>, finished: u64, block: &FreeBlock) -> Option<Range<u64>> {
        self.offer.has_zone(block.zone).then_some(())?;
        let (lane, offer) = (self.lanes.len() as u32, self.offer);
        let mut span: Option<Range<u64>> = None;
        for homes in mapper.table.mappings().within(block.range.clone()) {
            span.get_or_insert(homes[0].0.clone()).end = homes[homes.len() - 1].0.end;
            let offered = (homes.iter()).filter(|(home, _)| offer.has_size(home.end - home.start));
            self.pages.reserve(homes.len());
            self.pages.extend(offered.map(|(home, number)| IdlePage {
                home: home.clone(),
                number: *number,
                zone: block.zone,
                epoch: block.epoch,
                is_finished: block.epoch <= finished,
                lane,
            }));
        }
        span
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
                number: page.number,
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
        let pages = self.table.mappings().span_within(range);
        pages.map_or(0, |pages| pages.end - pages.start)
    }
}
