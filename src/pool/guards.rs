//! Guard pages: each block at the end of a page of its own, between addresses that lead nowhere.
//!
//! ```text
//!   unmapped | free ........ block | unmapped
//! ```
//!
//! Nothing is cached: a page goes back as soon as its block is free and finished.

use std::ops::Range;
use std::sync::Arc;

use super::pages::PageTable;
use super::{Card, Lane, Patience};
use crate::backend::{Memory, Outcome};
use crate::heap::Request;

impl Card {
    /// The bytes that a block of `size` keeps from others.
    pub(crate) fn footprint(&self, size: u64) -> u64 {
        if self.has_guards {
            size.next_multiple_of(self.abilities().granule)
        } else {
            size
        }
    }

    pub(super) fn allocate_guarded(
        &self,
        lane: &Arc<Lane>,
        request: Request,
    ) -> Outcome<Option<u64>> {
        // What stays is tried again next time.
        let _ = self.trim(None, 0, Patience::Passing);
        let table = &mut *self.table.lock();
        let memory = &*self.backend.enter()?;
        let (size, guard) = (self.footprint(request.size()), self.abilities().granule);
        let room = self.room(&lane.pool, self.free_bytes(memory)?);
        self.reserve_addresses(table, memory, size + 2 * guard);
        let Some(start) = table.holes.find(size + 2 * guard).filter(|_| size <= room) else {
            return Ok(None);
        };
        let home = start + guard..start + guard + size;
        self.add_lone_page(table, memory, lane, home.clone())?;
        self.ledger.lock().enter(&lane.pool, |book| {
            book.misses += 1;
            book.bytes_missed = book.bytes_missed.wrapping_add(request.size());
        });

        let block = request.at(home.end - request.size());
        let mut cache = lane.lock();
        cache.heap.add_live(request.zone(), &block);
        if home.start < block.address {
            cache.heap.add(request.zone(), home.start..block.address, 0);
        }
        let stream = cache.timeline.id();
        Ok(Some(self.hand_over(lane, cache, block, stream)))
    }

    fn add_lone_page(
        &self,
        table: &mut PageTable,
        memory: &dyn Memory,
        lane: &Arc<Lane>,
        home: Range<u64>,
    ) -> Outcome {
        let size = home.end - home.start;
        let handle = memory.create(size)?;
        self.ledger.lock().enter(&lane.pool, |book| {
            book.driver_calls += 3;
            book.pages_created += 1;
            book.add_reserved(size);
        });
        table.insert(home.start, handle, size);
        let mapped = memory.map(handle, home.clone());
        if mapped.is_ok() {
            table.holes.take(home.clone());
        }
        if let Err(status) = mapped.and_then(|()| memory.grant(home.clone())) {
            table.discard(home.start, mapped.is_ok(), None, &lane.pool);
            let _ = self.clear_litter(table, memory);
            return Err(status);
        }
        self.set_owner(home, lane);
        Ok(())
    }
}
