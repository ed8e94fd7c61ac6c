//! The live blocks that the driver has served, and that a card only counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::{Outcome, Status};
use crate::books::Entry;
use crate::card::Card;
use crate::heap::Block;
use crate::lanes::{Event, Observer};
use crate::order::Wait;
use crate::sync::{Mutex, Rank};

pub(crate) struct DriverBlocks {
    /// Each with its card, by address.
    blocks: Mutex<BTreeMap<u64, (&'static Card, Block)>>,
    allocations: AtomicU64,
    frees: AtomicU64,
}

impl DriverBlocks {
    pub(super) fn new() -> Self {
        Self {
            blocks: Mutex::new(Rank::DriverBlocks, BTreeMap::new()),
            allocations: AtomicU64::new(0),
            frees: AtomicU64::new(0),
        }
    }

    pub(crate) fn on(&self, card: &Card) -> Vec<Block> {
        let blocks = self.blocks.lock();
        let own = (blocks.values()).filter(|(owner, _)| std::ptr::eq(*owner, card));
        own.map(|&(_, block)| block).collect()
    }

    /// Adds an observer to `card`, after telling it of all pages and blocks, the driver's included.
    pub(crate) fn add_late_observer(
        &self,
        card: &Card,
        observer: Arc<dyn Observer>,
        is_observing: bool,
    ) {
        let blocks = self.blocks.lock();
        for &(_, block) in blocks
            .values()
            .filter(|(owner, _)| std::ptr::eq(*owner, card))
        {
            let event = match is_observing {
                true => Event::Allocated { block, stream: 0 },
                false => Event::AllocatedByDriver(block),
            };
            observer.observe(card.ordinal(), card.default_pool(), &event);
        }
        let _mapper = card.supply().mapper();
        card.lanes().add_late_observer(observer);
    }

    /// The allocations and frees that have reached tallow but no lane.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.allocations.load(Relaxed), self.frees.load(Relaxed))
    }

    pub(super) fn count_allocation(&self) {
        self.allocations.fetch_add(1, Relaxed);
    }

    /// Makes `call`, which allocates `bytes` on `card`, within its limit. Idle pages make way for it.
    /// If it `is_pooled`, the driver may have a part of the bytes in hand already.
    pub(super) fn allocate(
        &self,
        card: &'static Card,
        (bytes, label): (u64, u32),
        is_pooled: bool,
        call: impl Fn() -> Outcome<u64>,
    ) -> Outcome<u64> {
        let limit = card.supply().limit();
        if !card.supply().admit_external(bytes) {
            return Err(Status::OUT_OF_MEMORY);
        }
        let could_fit = || {
            let info = card.memory_info();
            is_pooled || info.is_ok_and(|info| bytes <= info.free + info.cached.current)
        };
        let mut outcome = call();
        if outcome == Err(Status::OUT_OF_MEMORY) && card.supply().empty_drivers_pools().is_ok() {
            outcome = call();
        }
        for wait in Wait::BEFORE_FAILING {
            if outcome == Err(Status::OUT_OF_MEMORY) && could_fit() {
                match wait {
                    Wait::LockOnly => drop(card.make_way(bytes, wait)),
                    // It may be addresses that are lacking, which only whole reservations give back.
                    _ => card.supply().give_way(0, wait),
                }
                // Even if nothing has gone: another thread may just have released it.
                outcome = call();
            }
        }
        let address = outcome.inspect_err(|_| limit.remove_external(bytes))?;
        let block = Block {
            address,
            size: bytes,
            requested: bytes,
            label,
        };
        self.add(card, block);
        card.keep_headroom();
        Ok(address)
    }

    fn add(&self, card: &'static Card, block: Block) {
        // Held while the card is told, or an observer that comes meanwhile would hear of it twice.
        let mut blocks = self.blocks.lock();
        // An earlier block there was freed behind tallow's back.
        let earlier = blocks.insert(block.address, (card, block));
        earlier.inspect(tell_gone).inspect(stop_counting);
        (card.lanes()).notify(card.default_pool(), || Event::AllocatedByDriver(block));
    }

    /// Makes `call`, which frees `address`.
    pub(super) fn free(&self, address: u64, call: impl FnOnce() -> Outcome) -> Outcome {
        self.frees.fetch_add(1, Relaxed);
        // Removed first: the driver may give the address to another thread at once.
        let entry = self.blocks.lock().remove(&address);
        entry.inspect(tell_gone);
        let outcome = call();
        match (entry, outcome) {
            (Some(entry), Ok(())) => stop_counting(&entry),
            (Some((card, block)), Err(_)) => self.add(card, block),
            (None, _) => {}
        }
        outcome
    }

    /// Forgets the blocks on `card`, which have died with their context.
    pub(super) fn forget(&self, card: &Card) {
        let mut blocks = self.blocks.lock();
        let dead = blocks.extract_if(.., |_, (owner, _)| std::ptr::eq(*owner, card));
        for (_, entry) in dead {
            tell_gone(&entry);
            stop_counting(&entry);
        }
    }

    /// Notes a block while tallow only observes.
    pub(super) fn observe_allocation(&self, card: &'static Card, block: Block, stream: u64) {
        // Held while the card is told, so that observers see an address's events in order.
        let mut blocks = self.blocks.lock();
        // A block that was there before has been freed behind tallow's back.
        let earlier = blocks.insert(block.address, (card, block));
        earlier.inspect(|earlier| tell_free(earlier, stream));
        let (lanes, pool) = (card.lanes(), card.default_pool());
        lanes.record(pool, [Entry::ObservedAllocation(block)]);
        lanes.notify(pool, || Event::Allocated { block, stream });
    }

    /// To be called before the driver frees `address`, and can give it to another thread.
    pub(super) fn observe_free(&self, address: u64, stream: u64) {
        self.frees.fetch_add(1, Relaxed);
        let mut blocks = self.blocks.lock();
        (blocks.remove(&address)).inspect(|entry| tell_free(entry, stream));
    }
}

fn stop_counting((card, block): &(&Card, Block)) {
    card.supply().limit().remove_external(block.size);
}

fn tell_gone(&(card, block): &(&Card, Block)) {
    (card.lanes()).notify(card.default_pool(), || Event::FreedByDriver(block));
}

fn tell_free(&(card, block): &(&Card, Block), stream: u64) {
    let (lanes, pool) = (card.lanes(), card.default_pool());
    lanes.notify(pool, || Event::Freed { block, stream });
    lanes.record(pool, [Entry::ObservedFree(block)]);
}
