//! A GPU's cache of pinned host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::scopes;
use crate::backend::cuda::{Driver, PinnedBackend};
use crate::backend::{Outcome, Status};
use crate::card::{Card, Failure};
use crate::config::CardSettings;
use crate::heap::{MAX_BYTES, Request};
use crate::lanes::Lane;
use crate::machine;
use crate::order::Timeline;

pub(crate) struct PinnedCard {
    card: Card,
    /// One for all streams: a block is freed only once its copies have ended.
    lane: Arc<Lane>,
    resets: AtomicU64,
}

impl PinnedCard {
    pub(super) fn new(driver: &'static Driver, device: i32, settings: CardSettings) -> Self {
        let capacity = machine::host_total().unwrap_or(MAX_BYTES);
        let backend = PinnedBackend::new(driver, device, capacity);
        let card = Card::new(device as usize, backend, settings);
        Self {
            lane: (card.lanes()).open(card.default_pool(), &Timeline::immediate()),
            card,
            resets: AtomicU64::new(0),
        }
    }

    pub(crate) fn card(&self) -> &Card {
        &self.card
    }

    /// Changes when all blocks have died.
    pub(crate) fn life(&self) -> u64 {
        self.resets.load(SeqCst)
    }

    /// To be called when the primary context has ended, and the pages with it.
    pub(super) fn forget_pages(&self) {
        self.resets.fetch_add(1, SeqCst);
        self.card.supply().mapper().forget_everything();
    }

    pub(crate) fn allocate(&self, bytes: u64) -> Outcome<u64> {
        let request = Request::new(bytes, scopes::thread_label()).ok_or(Status::OUT_OF_MEMORY)?;
        let block = self.card.allocate(&self.lane, request);
        block.map_err(|failure| match failure {
            Failure::OutOfMemory => Status::OUT_OF_MEMORY,
            Failure::LeftToDriver(status) => status,
        })
    }

    /// The block is used again once the work that is queued on `users` has ended.
    pub(crate) fn free(&self, address: u64, users: &[Arc<Timeline>]) {
        let was_live = match users {
            [] => self.card.try_free(&self.lane, address),
            _ => self.card.free(address, users, &[]),
        };
        debug_assert!(was_live, "no live block starts at {address:#x}");
        self.card.after_wait();
    }
}
