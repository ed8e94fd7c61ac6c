//! Changes the size of a block without moving it. In the books that is a free and an allocation.

use std::sync::Arc;

use super::lane::Cache;
use super::placement::Window;
use super::survey::{IdlePage, Survey};
use super::transfer::Transfer;
use super::{Card, Event, Lane, growth};
use crate::heap::{Request, Zone};
use crate::sync::MutexGuard;

impl Card {
    /// Makes the lane's block at `address` serve `request`, if the addresses after it allow that.
    pub(crate) fn resize(&self, lane: &Arc<Lane>, address: u64, request: Request) -> bool {
        let resized = self.resize_within(lane, lane.lock(), address, request);
        resized
            .or_else(|| self.lengthen(lane, address, request))
            .is_some()
    }

    /// On the pages that the lane has.
    pub(super) fn resize_within(
        &self,
        lane: &Lane,
        mut cache: MutexGuard<'_, Cache>,
        address: u64,
        request: Request,
    ) -> Option<u64> {
        let (epoch, stream) = (cache.timeline.epoch(), cache.timeline.id());
        let (old, new) = cache.heap.resize(address, request, epoch)?;
        cache.latest_free = epoch;
        self.tell(&lane.pool, || Event::Freed { block: old, stream });
        cache.count_free(&old);
        self.hand_over(lane, cache, new, stream);
        if new.size < old.size {
            // The cached bytes may have a new peak.
            self.balance(lane);
        }
        Some(address)
    }

    /// Maps moved or new pages after a large block that has no neighbour there.
    fn lengthen(&self, lane: &Arc<Lane>, address: u64, request: Request) -> Option<u64> {
        if request.zone() != Zone::Large {
            return None;
        }
        let table = &mut *self.table.lock();
        let end = lane.lock().heap.open_end(address, Zone::Large)?;
        let lacking = (address + request.size()).checked_sub(end)?;
        let memory = &*self.backend.enter().ok()?;
        // Litter may be in the way. What cannot be cleared is tried again at the next miss.
        let _ = self.clear_litter(table, memory);
        let rest = Request::new(lacking, 0)?;
        let (budget, _) = self.budget(table, memory, lane, rest, false).ok()?;

        let mut survey = Survey::new(budget.granule);
        survey.include(table, lane, lane.lock(), u64::MAX);
        survey
            .idle
            .retain(|page| !(address..end).contains(&page.home.start));
        // The last page may reach past the block's end by nearly its whole size.
        let margin = survey
            .idle
            .iter()
            .map(IdlePage::size)
            .fold(budget.granule, u64::max);
        if table.holes.after(end) < lacking + margin {
            return None;
        }
        let filling = growth::fill(lacking, &survey.idle, 0..survey.idle.len(), budget)?;
        let window = Window {
            end,
            lacking,
            ..Window::default()
        };
        let transfer = Transfer::new(survey, window, filling);
        self.carry_out(table, Some(memory), lane, request, transfer, |cache| {
            self.resize_within(lane, cache, address, request)
        })
        .ok()?
    }
}
