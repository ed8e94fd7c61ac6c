//! Memory that a framework frees as if it had allocated it, although it belongs to an arena.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::Outcome;
use crate::order::{Timeline, Work};
use crate::sync::{Mutex, Rank};

/// By address.
pub(super) struct ArenaBlocks(Mutex<BTreeMap<u64, ArenaBlock>>);

pub(super) struct ArenaBlock {
    pub(super) device: i32,
    /// The streams that use it, whichever one frees it.
    pub(super) users: Vec<Arc<Timeline>>,
    /// Is given the work that may still use the memory.
    pub(super) on_free: Box<dyn FnOnce(Vec<Work>) + Send>,
}

impl ArenaBlocks {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Registry, BTreeMap::new()))
    }

    pub(super) fn add(&self, address: u64, block: ArenaBlock) {
        // It would call its arena as it is dropped.
        let _earlier = self.0.lock().insert(address, block);
    }

    /// `None` if there is no such block. `freers` finds the freeing streams for the block's device.
    pub(super) fn free(
        &self,
        address: u64,
        freers: impl FnOnce(i32) -> Outcome<Vec<Arc<Timeline>>>,
    ) -> Option<Outcome> {
        let device = self.0.lock().get(&address)?.device;
        // If this fails, nothing would tell when the memory is safe to use again, so it stays.
        let freers = match freers(device) {
            Ok(freers) => freers,
            Err(status) => return Some(Err(status)),
        };
        let block = self.0.lock().remove(&address)?;
        let all: Vec<_> = block
            .users
            .iter()
            .chain(&freers)
            .map(Work::queued_on)
            .collect();
        let mut work = Work::merge(&all);
        // A fence made now covers nothing that the memory need not wait for.
        freers.first().inspect(|stream| stream.fence_after_free());
        work.retain(|work| !work.poll());
        (block.on_free)(work);
        Some(Ok(()))
    }
}
