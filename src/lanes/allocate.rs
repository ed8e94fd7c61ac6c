//! Blocks from the pages that the lanes have already.

use std::sync::Arc;

use super::Lanes;
use super::lane::{Lane, LaneGuard};
use super::observers::Event;
use crate::books::Entry;
use crate::heap::{Block, Request, Zone};
use crate::order::Work;

impl Lanes {
    /// A hit: a block from the lane's own free ones, in constant time and with no driver call.
    #[inline]
    pub(crate) fn try_allocate(&self, lane: &Lane, request: Request) -> Option<u64> {
        let mut state = lane.lock();
        let block = state.allocate(request)?;
        Some(self.record_allocation(lane, state, block, None))
    }

    /// Looks through all of the lane's own free blocks in `zone`.
    pub(crate) fn search(
        &self,
        lane: &Lane,
        mut state: LaneGuard<'_>,
        request: Request,
        zone: Zone,
    ) -> Option<u64> {
        let block = state.search(request, zone)?;
        Some(self.record_allocation(lane, state, block, None))
    }

    /// Counts a new block of `lane`, for its own stream or for the one with the id `borrower`.
    #[inline(always)]
    pub(crate) fn record_allocation(
        &self,
        lane: &Lane,
        mut state: LaneGuard<'_>,
        block: Block,
        borrower: Option<u64>,
    ) -> u64 {
        let may_be_peak = state.counters().count_allocation(&block);
        self.notify(lane.pool(), || Event::Allocated {
            block,
            stream: borrower.unwrap_or_else(|| state.stream().id()),
        });
        drop(state);
        if may_be_peak {
            self.balance(lane);
        }
        block.address
    }

    /// Makes the block at `address` serve `request`, if the lane has the bytes after it free. That
    /// counts as a free and an allocation.
    pub(crate) fn resize(
        &self,
        lane: &Lane,
        mut state: LaneGuard<'_>,
        address: u64,
        request: Request,
    ) -> Option<u64> {
        let (old, new) = state.resize(address, request)?;
        let stream = state.stream().id();
        self.notify(lane.pool(), || Event::Freed { block: old, stream });
        state.counters().count_free(&old);
        self.record_allocation(lane, state, new, None);
        if new.size < old.size {
            // The cached bytes may have a new peak.
            self.balance(lane);
        }
        Some(address)
    }

    /// Any free block of the pool, in whichever lane and zone. If it `may_wait`, the lane's stream
    /// can be made to wait for the block's last user.
    pub(crate) fn borrow(&self, lane: &Arc<Lane>, request: Request, may_wait: bool) -> Option<u64> {
        let own = |zone| self.search(lane, lane.lock(), request, zone);
        let own = Zone::ALL.into_iter().find_map(own);
        own.or_else(|| self.borrow_from_others(lane, request, &Zone::ALL, may_wait))
    }

    /// The same in the `zones` of the other lanes.
    pub(crate) fn borrow_from_others(
        &self,
        lane: &Arc<Lane>,
        request: Request,
        zones: &[Zone],
        may_wait: bool,
    ) -> Option<u64> {
        let lanes = self.of(Some(lane.pool()));
        let mut others = lanes.iter().filter(|other| !Arc::ptr_eq(other, lane));
        others.find_map(|lender| self.borrow_from(lender, lane, request, zones, may_wait))
    }

    fn borrow_from(
        &self,
        lender: &Lane,
        lane: &Lane,
        request: Request,
        zones: &[Zone],
        may_wait: bool,
    ) -> Option<u64> {
        let earliest_fit = || {
            let state = lender.lock();
            let fitting = state.heap().free_blocks(request.size());
            let fitting = fitting.filter(|block| zones.contains(&block.zone));
            fitting.map(|block| block.epoch).min()
        };
        // Before the next step, which may cost a fence.
        earliest_fit()?;
        let borrower = lane.stream();
        let usable = lender.usable_by(&borrower, may_wait);
        let epoch = earliest_fit().filter(|&epoch| epoch <= usable.epoch())?;
        let last_use = Work::new(usable.stream(), epoch);
        if !last_use.is_finished() {
            last_use.wait_on_device(&borrower).ok()?;
            self.record(lane.pool(), [Entry::StreamWait]);
        }
        let mut state = lender.lock();
        if !state.is_for(last_use.stream()) {
            return None;
        }
        let block = state.lend(request, zones, epoch, &borrower)?;
        Some(self.record_allocation(lender, state, block, Some(borrower.id())))
    }
}
