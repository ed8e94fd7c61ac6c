//! The figures of requests that come to no lane: the driver serves them, or nobody does.

use super::{Account, Card, Event};
use crate::heap::Block;

impl Card {
    /// Counts a block while tallow only observes. It is a miss, since it is not from the cache.
    pub(crate) fn note_allocation(&self, block: Block, stream: u64) {
        self.ledger.lock().enter(self.default_pool(), |book| {
            book.observe_allocation(&block);
            book.misses += 1;
            book.bytes_missed = book.bytes_missed.wrapping_add(block.size);
        });
        self.tell(self.default_pool(), || Event::Allocated { block, stream });
    }

    pub(crate) fn note_free(&self, block: Block, stream: u64) {
        self.tell(self.default_pool(), || Event::Freed { block, stream });
        self.ledger
            .lock()
            .enter(self.default_pool(), |book| book.observe_free(&block));
    }

    /// Counts and reports a request that failed without coming to a lane.
    pub(crate) fn note_refusal(&self, pool: &Account, requested: u64) {
        self.ledger.lock().enter(pool, |book| book.failures += 1);
        if !self.is_on_trial() {
            self.tell_all(pool, &Event::OutOfMemory(self.shortage(pool, requested)));
        }
    }
}
