//! Gives the pages of a block that was freed on another stream to that stream, when the card is
//! full. The driver's pool would let it use them at once.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::lane::{Cache, Waiting};
use super::pages::PageTable;
use super::{Card, Lane, Ticket};
use crate::heap::Zone;

impl Card {
    /// Moves the whole pages of waiting blocks, except those of `asker`, to the lanes of the
    /// streams that they wait for.
    pub(super) fn adopt_waiting_pages(&self, table: &PageTable, asker: &Arc<Lane>) {
        if self.abilities().addresses.is_none() {
            return;
        }
        for lane in self.lanes().iter().filter(|lane| !Arc::ptr_eq(lane, asker)) {
            lane.settle();
            let taken = take_waiting_pages(table, &mut lane.lock());
            for (range, user) in taken {
                let heir = self.lane(&lane.pool, &user.timeline);
                for page in table.within(range.clone()) {
                    self.clear_owner(page.range.start);
                    self.set_owner(page.range.clone(), &heir);
                }
                let mut cache = heir.lock();
                // A lane changes hands only when all its work has finished.
                let same_stream = Arc::ptr_eq(&cache.timeline, &user.timeline);
                let epoch = if same_stream { user.epoch } else { 0 };
                cache.latest_free = cache.latest_free.max(epoch);
                cache.heap.add(Zone::Large, range, epoch);
            }
        }
    }
}

/// Takes out of the lane the whole pages that wait for one other stream, and for nothing else.
fn take_waiting_pages(table: &PageTable, cache: &mut Cache) -> Vec<(Range<u64>, Ticket)> {
    let mut taken = Vec::new();
    for waiting in std::mem::take(&mut cache.waiting) {
        let block = cache.heap.block(&waiting.block);
        let end = block.address + block.size;
        let pages = table
            .within(block.address..end)
            .map(|page| page.range.clone());
        let pages = pages.reduce(|first, last| first.start..last.end);
        let (Some(pages), [user]) = (pages, &waiting.tickets[..]) else {
            cache.waiting.push(waiting);
            continue;
        };
        if !user.timeline.is_queue() || waiting.epoch > cache.timeline.finished() {
            cache.waiting.push(waiting);
            continue;
        }
        let (mut middle, mut edges) = (waiting.block, Vec::new());
        if block.address < pages.start {
            let (lower, rest) = cache.heap.split(middle, pages.start);
            edges.push(lower);
            middle = rest;
        }
        if pages.end < end {
            let (rest, upper) = cache.heap.split(middle, pages.end);
            edges.push(upper);
            middle = rest;
        }
        cache.heap.release(middle, 0);
        cache.heap.withdraw(slice::from_ref(&pages));
        cache.waiting.extend(edges.into_iter().map(|block| Waiting {
            block,
            tickets: vec![user.clone()],
            epoch: 0,
        }));
        taken.push((pages, user.clone()));
    }
    taken
}
