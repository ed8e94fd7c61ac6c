//! The debug mode's quarantine: a freed block is not reused until more bytes have been freed.
//!
//! It poses as one more stream that uses each freed block, so the lanes need know nothing of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Size;
use crate::backend::{Fence, FenceMode, Outcome, Status, Stream};
use crate::card::Card;
use crate::order::Timeline;
use crate::sync::{Mutex, Rank};

/// By the card's ordinal.
pub(super) struct Quarantine(Mutex<BTreeMap<usize, (Clock, Arc<Timeline>)>>);

/// Its time is the number of bytes that have been freed.
#[derive(Clone)]
struct Clock {
    freed: Arc<AtomicU64>,
    length: u64,
}

struct Deadline {
    freed: Arc<AtomicU64>,
    end: u64,
}

impl Quarantine {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Registry, BTreeMap::new()))
    }

    /// Counts a block of `size` that is about to be freed. Returns a user for it whose work ends
    /// after `length` more bytes.
    pub(super) fn admit(&self, card: &Card, size: u64, length: Size) -> Arc<Timeline> {
        let mut cards = self.0.lock();
        let (clock, timeline) = cards.entry(card.ordinal()).or_insert_with(|| {
            let clock = Clock {
                freed: Arc::default(),
                length: length.of(card.properties().capacity),
            };
            (clock.clone(), Timeline::new(clock))
        });
        clock.freed.fetch_add(card.footprint(size), Relaxed);
        Arc::clone(timeline)
    }
}

impl Stream for Clock {
    fn fence(&self, _: FenceMode) -> Option<Arc<dyn Fence>> {
        Some(Arc::new(Deadline {
            freed: Arc::clone(&self.freed),
            end: self.freed.load(Relaxed).saturating_add(self.length),
        }))
    }

    fn wait_for(&self, _: &dyn Fence) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }

    fn is_real(&self) -> bool {
        false
    }
}

impl Fence for Deadline {
    fn has_passed(&self) -> bool {
        self.freed.load(Relaxed) >= self.end
    }

    /// Whoever would wait for memory, because the card is full or to trim it, ends the quarantine.
    fn wait(&self) -> Outcome {
        Ok(())
    }
}
