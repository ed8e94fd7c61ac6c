//! A block that grows in place, because the addresses after it are kept unmapped for it.
//!
//! It consists of whole pages, or a neighbour could take the rest of its last one. In every other
//! way it is an ordinary block, and it is freed like one. Growing counts as a free and an
//! allocation.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::Card;
use super::gather::Gatherer;
use crate::backend::{Outcome, Status};
use crate::heap::Request;
use crate::lanes::Lane;
use crate::order::Wait;
use crate::stacks;

/// Dropping it gives up the addresses that the block has not grown into, but not the block.
pub(crate) struct GrowableBlock {
    card: &'static Card,
    block: Range<u64>,
    /// The addresses after the block.
    kept: Range<u64>,
    max_size: u64,
    label: u32,
}

impl GrowableBlock {
    /// A block of at least `bytes` in `lane` that can grow to `max_bytes`. The card must be able to
    /// map pages.
    pub(crate) fn new(
        card: &'static Card,
        lane: &Arc<Lane>,
        bytes: u64,
        max_bytes: u64,
        label: u32,
    ) -> Outcome<Self> {
        // It can never have more than the card has, however generous the bound.
        let max_bytes = max_bytes.min(card.properties().capacity);
        let mut growable = Self {
            card,
            block: 0..0,
            kept: 0..0,
            max_size: max_bytes.next_multiple_of(card.properties().granule),
            label,
        };
        growable.grow_in(lane, bytes.max(1))?;
        Ok(growable)
    }

    pub(crate) fn address(&self) -> u64 {
        self.block.start
    }

    /// Makes the block at least `bytes` long. Any stream can use the new bytes at once.
    pub(crate) fn grow(&mut self, bytes: u64) -> Outcome {
        if bytes <= self.size() {
            return Ok(());
        }
        let lane = self.card.lanes().lane_at(self.block.start);
        self.grow_in(&lane.ok_or(Status::NOT_READY)?, bytes)
    }

    fn size(&self) -> u64 {
        self.block.end - self.block.start
    }

    fn grow_in(&mut self, lane: &Arc<Lane>, bytes: u64) -> Outcome {
        let (card, pool) = (self.card, lane.pool());
        let size = bytes.checked_next_multiple_of(card.properties().granule);
        let lacking = size.ok_or(Status::OUT_OF_MEMORY)? - self.size();
        let attempt = || {
            let mut outcome = self.extend(lane, lacking);
            if outcome == Err(Status::OUT_OF_MEMORY) && card.supply.could_ever_fit(pool, lacking) {
                card.supply.start_afresh(pool, Wait::WhileProgressing);
                outcome = self.extend(lane, lacking);
            }
            (outcome != Err(Status::OUT_OF_MEMORY)).then_some(outcome)
        };
        card.retry(pool, lacking, attempt).unwrap_or_else(|| {
            card.report_failure(pool, lacking);
            Err(Status::OUT_OF_MEMORY)
        })
    }

    fn extend(&mut self, lane: &Arc<Lane>, bytes: u64) -> Outcome {
        if bytes > self.max_size - self.size() {
            return Err(Status::OUT_OF_MEMORY);
        }
        let mut gatherer = Gatherer::new(self.card, lane);
        gatherer.mapper().stop_keeping(slice::from_ref(&self.kept));
        let outcome = self.map_pages(&mut gatherer, lane, bytes);
        // All of them, unless a failure has left mappings there that could not be undone.
        self.kept = (gatherer.mapper()).keep_addresses(self.block.end, self.max_size - self.size());
        outcome
    }

    fn map_pages(&mut self, gatherer: &mut Gatherer<'_>, lane: &Arc<Lane>, bytes: u64) -> Outcome {
        let start = if self.block.is_empty() {
            gatherer.prepare(self.max_size)?;
            gatherer.mapper().find_addresses(self.max_size)
        } else {
            // Its pool may have been put to sleep meanwhile.
            let owner = self.card.lanes().lane_at(self.block.start);
            (owner.filter(|owner| Arc::ptr_eq(owner, lane))).ok_or(Status::NOT_READY)?;
            let _ = gatherer.mapper().collect_garbage();
            let unmapped = gatherer.mapper().view(&[], &[]).holes.after(self.block.end);
            (unmapped >= bytes).then_some(self.block.end)
        };
        let start = start.ok_or(Status::OUT_OF_MEMORY)?;
        let size = self.size() + bytes;
        let request =
            Request::new(size, stacks::tag(self.label, size)).ok_or(Status::OUT_OF_MEMORY)?;
        gatherer.fill(start..start + bytes, request)?;
        self.block = start - self.size()..start + bytes;
        Ok(())
    }
}

impl Drop for GrowableBlock {
    fn drop(&mut self) {
        (self.card.supply.mapper()).stop_keeping(slice::from_ref(&self.kept));
    }
}
