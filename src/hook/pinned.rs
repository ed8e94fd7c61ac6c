//! A GPU's cache of pinned host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::route;
use super::runtime::Runtime;
use crate::backend::cuda::PinnedBackend;
use crate::backend::{Outcome, Status};
use crate::config::Policy;
use crate::heap::{MAX_BYTES, Request};
use crate::pool::{Card, Failure, Lane, Timeline};
use crate::{Size, machine};

pub(crate) struct PinnedCard {
    pub(crate) card: Card,
    /// One for all streams: a block is freed only once its copies have ended.
    lane: Arc<Lane>,
    resets: AtomicU64,
}

impl Runtime {
    /// Opens the cache when it is first asked for.
    pub(crate) fn pinned(&self, device: i32) -> Outcome<&PinnedCard> {
        Ok(self.gpu(device)?.pinned.get_or_init(|| {
            let capacity = machine::host_total().unwrap_or(MAX_BYTES);
            let backend = PinnedBackend::new(self.driver, device, capacity);
            let policy = Policy {
                headroom: Some(Size::bytes(0)),
                limit: None,
                ..self.config.policy
            };
            let card = Card::new(device as usize, backend, policy);
            let lane = card.lane(card.default_pool(), &Timeline::immediate());
            PinnedCard {
                card,
                lane,
                resets: AtomicU64::new(0),
            }
        }))
    }
}

impl PinnedCard {
    /// Changes when all blocks have died.
    pub(crate) fn life(&self) -> u64 {
        self.resets.load(SeqCst)
    }

    /// To be called when the primary context has ended, and the pages with it.
    pub(super) fn forget_pages(&self) {
        self.resets.fetch_add(1, SeqCst);
        self.card.forget_unmapped_pages();
    }

    pub(crate) fn allocate(&self, bytes: u64) -> Outcome<u64> {
        let request = Request::new(bytes, route::label()).ok_or(Status::OUT_OF_MEMORY)?;
        let block = self.card.allocate(&self.lane, request);
        block.map_err(|failure| match failure {
            Failure::OutOfMemory => Status::OUT_OF_MEMORY,
            Failure::Unserved(status) => status,
        })
    }

    /// The block is used again once the work that is queued on `users` has ended.
    pub(crate) fn free(&self, address: u64, users: &[Arc<Timeline>]) {
        let was_live = match users {
            [] => self.card.try_free(&self.lane, address),
            _ => self.card.free(address, users),
        };
        debug_assert!(was_live, "no live block starts at {address:#x}");
        self.card.after_wait();
    }
}
