//! A block that grows in place, because the addresses after it are kept unmapped for it.
//!
//! It consists of whole pages, or a neighbour could take the rest of its last one. In every other
//! way it is an ordinary block, and it is freed like one. In the books, growing frees it and
//! allocates a larger one.

use std::cmp::Reverse;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::growth::{self, Filling};
use super::lane::Cache;
use super::pages::PageTable;
use super::placement::Window;
use super::survey::Survey;
use super::transfer::Transfer;
use super::{Card, Lane, Patience};
use crate::backend::{Memory, Outcome, Status};
use crate::heap::Request;
use crate::sync::MutexGuard;

/// Dropping it gives up the addresses that the block has not grown into, but not the block.
pub(crate) struct Stretch {
    card: &'static Card,
    block: Range<u64>,
    /// The most bytes that the block may have.
    span: u64,
    /// How many addresses after the block are taken out of the holes.
    kept: u64,
    label: u32,
}

impl Stretch {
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
        let span = max_bytes.min(card.abilities().capacity);
        let mut stretch = Self {
            card,
            block: 0..0,
            span: span.next_multiple_of(card.abilities().granule),
            kept: 0,
            label,
        };
        stretch.grow_in(lane, bytes.max(1))?;
        Ok(stretch)
    }

    pub(crate) fn address(&self) -> u64 {
        self.block.start
    }

    /// Makes the block at least `bytes` long. Any stream can use the new bytes at once.
    pub(crate) fn grow(&mut self, bytes: u64) -> Outcome {
        if bytes <= self.size() {
            return Ok(());
        }
        let lane = self.card.owner(self.block.start);
        self.grow_in(&lane.ok_or(Status::NOT_READY)?, bytes)
    }

    fn size(&self) -> u64 {
        self.block.end - self.block.start
    }

    fn grow_in(&mut self, lane: &Arc<Lane>, bytes: u64) -> Outcome {
        let card = self.card;
        let size = bytes.checked_next_multiple_of(card.abilities().granule);
        let lacking = size.ok_or(Status::OUT_OF_MEMORY)? - self.size();
        let mut attempt = || match self.extend(lane, lacking) {
            // Idle pages that are of another size or pool, or unfinished, can still make way.
            Err(Status::OUT_OF_MEMORY) if card.could_ever_fit(&lane.pool, lacking) => {
                card.table.lock().discard_aliases(&lane.pool);
                card.give_way(0, Patience::Bounded);
                self.extend(lane, lacking)
            }
            outcome => outcome,
        };
        let attempt = || Some(attempt()).filter(|&outcome| outcome != Err(Status::OUT_OF_MEMORY));
        let outcome = card.with_relief(&lane.pool, lacking, attempt);
        outcome.unwrap_or_else(|| {
            card.note_refusal(&lane.pool, lacking);
            Err(Status::OUT_OF_MEMORY)
        })
    }

    fn extend(&mut self, lane: &Arc<Lane>, bytes: u64) -> Outcome {
        if bytes > self.span - self.size() {
            return Err(Status::OUT_OF_MEMORY);
        }
        let memory = &*self.card.backend.enter()?;
        let table = &mut *self.card.table.lock();
        self.give_up_addresses(table);
        let outcome = self.map_pages(table, memory, lane, bytes);
        // All of them, unless a failure has left mappings there that could not be undone.
        self.kept = (table.holes.after(self.block.end)).min(self.span - self.size());
        if self.kept > 0 {
            table.holes.take(self.block.end..self.block.end + self.kept);
        }
        outcome
    }

    fn give_up_addresses(&mut self, table: &mut PageTable) {
        let kept = std::mem::take(&mut self.kept);
        if kept > 0 {
            table.holes.give_back(self.block.end..self.block.end + kept);
        }
    }

    fn map_pages(
        &mut self,
        table: &mut PageTable,
        memory: &dyn Memory,
        lane: &Arc<Lane>,
        bytes: u64,
    ) -> Outcome {
        let card = self.card;
        let _ = card.clear_litter(table, memory);
        let end = if self.block.is_empty() {
            card.reserve_addresses(table, memory, self.span);
            table.holes.find(self.span)
        } else {
            let is_in_lane = |owner| Arc::ptr_eq(&owner, lane);
            if !card.owner(self.block.start).is_some_and(is_in_lane) {
                return Err(Status::NOT_READY);
            }
            (table.holes.after(self.block.end) >= bytes).then_some(self.block.end)
        };
        let end = end.ok_or(Status::OUT_OF_MEMORY)?;
        let (start, size) = (end - self.size(), self.size() + bytes);
        let request = Request::new(size, self.label).ok_or(Status::OUT_OF_MEMORY)?;
        let plan = card.plan_exactly(table, memory, lane, end..end + bytes)?;
        let serve = |mut cache: MutexGuard<'_, Cache>| {
            if start < end {
                return card.resize_within(lane, cache, start, request);
            }
            // Exactly there, although a free block elsewhere may fit as well.
            let block = request.at(start);
            cache.heap.withdraw(slice::from_ref(&(start..start + size)));
            cache.heap.add_live(request.zone(), &block);
            let stream = cache.timeline.id();
            Some(card.hand_over(lane, cache, block, stream))
        };
        card.carry_out(table, Some(memory), lane, request, plan, serve)?
            .ok_or(Status::NOT_READY)?;
        self.block = start..end + bytes;
        Ok(())
    }
}

impl Drop for Stretch {
    fn drop(&mut self) {
        self.give_up_addresses(&mut self.card.table.lock());
    }
}

impl Card {
    /// Fills `range` and no more: with the pool's finished pages that fit, and then with new ones.
    fn plan_exactly(
        &self,
        table: &PageTable,
        memory: &dyn Memory,
        lane: &Lane,
        range: Range<u64>,
    ) -> Outcome<Transfer> {
        let (granule, lacking) = (self.abilities().granule, range.end - range.start);
        let request = Request::new(lacking, 0).ok_or(Status::OUT_OF_MEMORY)?;
        let (budget, _) = self.budget(table, memory, lane, request, true)?;
        let donors = self.lanes_of(Some(&lane.pool));
        for donor in &donors {
            donor.settle();
            donor.ticket().poll();
        }

        let mut survey = Survey::new(granule);
        for donor in &donors {
            let cache = donor.lock();
            let finished = cache.timeline.finished();
            survey.include(table, donor, cache, finished);
        }
        let mut moved: Vec<_> = (0..survey.idle.len()).collect();
        moved.sort_by_key(|&index| Reverse(survey.idle[index].size()));
        let mut rest = lacking;
        moved.retain(|&index| {
            let left = rest.checked_sub(survey.idle[index].size());
            left.map(|left| rest = left).is_some()
        });
        let created = growth::fill(rest, &[], 0..0, budget).ok_or(Status::OUT_OF_MEMORY)?;
        let window = Window {
            end: range.start,
            lacking,
            ..Window::default()
        };
        Ok(Transfer::new(survey, window, Filling { moved, ..created }))
    }
}
