//! Moves blocks and mapped pages between a pool's lanes and its bed.

use std::ops::Range;
use std::sync::Arc;

use super::bed::{Bed, Resident};
use super::{SleepError, Sleeper, Store};
use crate::heap::{Heap, MAX_SMALL, Zone};
use crate::pool::lane::{Cache, Loan};
use crate::pool::{Account, Card, Event};

impl Card {
    /// Takes the pool's blocks and pages out of its lanes. The pages stay mapped.
    pub(super) fn detach(&self, pool: &Arc<Account>) -> Result<(Bed, Vec<Sleeper>), SleepError> {
        let table = &mut *self.table.lock();
        let lanes = self.lanes_of(Some(pool));
        lanes.iter().for_each(|lane| lane.settle());
        let mut sleepers = self.dormitory.sleepers.lock();
        let mut caches: Vec<_> = lanes.iter().map(|lane| lane.lock()).collect();
        if !caches
            .iter()
            .all(|cache| has_only_live_and_free_blocks(cache))
        {
            return Err(SleepError::InUse);
        }

        let mut bed = Bed::new(pool);
        for (lane, cache) in lanes.iter().zip(&mut caches) {
            take_blocks(cache, pool).for_each(|sleeper| sleepers.insert(sleeper));
            let owners = self.owners.read();
            let pages = owners.iter().filter(|(_, (_, own))| Arc::ptr_eq(own, lane));
            let homes: Vec<_> = pages.map(|(&start, &(end, _))| start..end).collect();
            drop(owners);
            for home in homes {
                self.clear_owner(home.start);
                bed.addresses.push(home.clone());
                bed.pages.push(Resident {
                    handle: table.take_out(home.start, pool),
                    home,
                    stream: Arc::clone(&cache.timeline),
                });
            }
        }
        sleepers.moves += 1;
        Ok((bed, sleepers.of(pool)))
    }

    /// Puts the bed's pages, and the blocks that are still live, into the pool's lanes.
    pub(super) fn attach(&self, bed: Bed) -> Option<Box<dyn Store>> {
        let table = &mut *self.table.lock();
        for range in bed.addresses {
            table.holes.give_back(range);
        }
        let stretches = bed.pages.chunk_by(|below, above| {
            below.home.end == above.home.start && Arc::ptr_eq(&below.stream, &above.stream)
        });
        let stretches: Vec<_> = stretches
            .map(|pages| (pages, self.lane(&bed.pool, &pages[0].stream)))
            .collect();

        let mut sleepers = self.dormitory.sleepers.lock();
        let mut woken_bytes = 0;
        for (pages, lane) in stretches {
            for page in pages {
                table.put_in(page);
                self.set_owner(page.home.clone(), &lane);
            }
            let range = pages[0].home.start..pages[pages.len() - 1].home.end;
            let within = sleepers.by_address.range(range.clone());
            let addresses: Vec<_> = within.map(|(&address, _)| address).collect();
            let woken = addresses.into_iter().filter_map(|at| sleepers.remove(at));
            let woken: Vec<_> = woken.collect();
            let mut cache = lane.lock();
            put_blocks(&mut cache, range, &woken);
            for Sleeper { block, .. } in woken {
                let stream = cache.timeline.id();
                self.tell(&bed.pool, || Event::Allocated { block, stream });
                woken_bytes += block.size;
            }
        }
        sleepers.moves += 1;
        drop(sleepers);

        let lanes = self.lanes.read();
        let mut ledger = self.ledger.lock();
        // They count as allocated anew, but were not reused.
        ledger.enter(&bed.pool, |book| {
            book.bytes_missed = book.bytes_missed.wrapping_add(woken_bytes);
        });
        ledger.balance(&lanes, None);
        bed.store
    }
}

/// Any other block is held for work that only the program can end.
fn has_only_live_and_free_blocks(cache: &Cache) -> bool {
    let free = cache.heap.free_blocks(0);
    let free: u64 = free.map(|free| free.range.end - free.range.start).sum();
    let lent = cache.loans.values().map(|l| cache.heap.block(&l.block));
    let live: u64 = cache.heap.live_blocks().chain(lent).map(|b| b.size).sum();
    free + live == cache.heap.bytes()
}

/// Leaves the lane with no memory at all.
fn take_blocks(cache: &mut Cache, pool: &Arc<Account>) -> impl Iterator<Item = Sleeper> {
    let levels = cache.levels();
    let totals = &mut cache.totals;
    totals.bytes_freed = totals.bytes_freed.wrapping_add(levels.allocated);
    totals.requested_freed = totals.requested_freed.wrapping_add(levels.requested);

    cache.block_ids.clear();
    let heap = std::mem::replace(&mut cache.heap, Heap::new());
    let loans = std::mem::take(&mut cache.loans).into_values();
    let lent = loans.map(|loan| (heap.block(&loan.block), Some(loan.borrower)));
    let blocks = heap.live_blocks().map(|block| (block, None)).chain(lent);
    let blocks: Vec<_> = blocks.collect();
    blocks.into_iter().map(|(block, borrower)| Sleeper {
        block,
        pool: Arc::clone(pool),
        stream: Arc::clone(&cache.timeline),
        borrower,
    })
}

/// Gives the lane `range`, which no work uses, with `woken` live in it.
fn put_blocks(cache: &mut Cache, range: Range<u64>, woken: &[Sleeper]) {
    let is_small = woken.iter().all(|one| one.block.size <= MAX_SMALL);
    let zone = if is_small { Zone::Small } else { Zone::Large };
    cache.heap.add(zone, range, 0);
    let ranges: Vec<_> = woken.iter().map(Sleeper::range).collect();
    cache.heap.withdraw(&ranges);
    for Sleeper {
        block, borrower, ..
    } in woken
    {
        cache.heap.add_live(zone, block);
        let totals = &mut cache.totals;
        totals.bytes_allocated = totals.bytes_allocated.wrapping_add(block.size);
        totals.requested_allocated = totals.requested_allocated.wrapping_add(block.requested);
        if let Some(borrower) = borrower.clone()
            && let Some(held) = cache.heap.hold(block.address)
        {
            let loan = Loan {
                block: held,
                borrower,
            };
            cache.loans.insert(block.address, loan);
        }
    }
}
