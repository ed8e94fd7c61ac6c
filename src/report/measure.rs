//! The memory that one closure needs. It has counters of its own, so the device's peaks are left
//! alone and measurements can nest.

use std::fmt;
use std::sync::Arc;

use crate::Bytes;
use crate::books::Pool;
use crate::card::Card;
use crate::lanes::{Event, Observer};
use crate::sync::{Mutex, Rank};

/// What happened on a device while a closure ran, counted from where things stood before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// The most by which the allocated bytes rose.
    pub peak: u64,
    /// By how much they had risen at the end: what the closure returned, stored or leaked.
    pub retained: i64,
    /// Blocks handed out.
    pub allocations: u64,
}

/// Watches a card until it is dropped.
pub(crate) struct Meter {
    card: &'static Card,
    counter: Arc<Counter>,
}

struct Counter(Mutex<Usage>);

impl Meter {
    pub(crate) fn start(card: &'static Card) -> Self {
        let counter = Arc::new(Counter(Mutex::new(Rank::Leaf, Usage::default())));
        card.lanes().observers().add(counter.clone());
        Self { card, counter }
    }

    pub(crate) fn usage(&self) -> Usage {
        *self.counter.0.lock()
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.card.lanes().observers().remove(&*self.counter);
    }
}

impl Observer for Counter {
    fn observe(&self, _: usize, _: &Pool, event: &Event) {
        let mut usage = self.0.lock();
        match event {
            Event::Allocated { block, .. } => {
                usage.allocations += 1;
                usage.retained += block.size as i64;
                usage.peak = usage.peak.max(usage.retained.max(0) as u64);
            }
            Event::Freed { block, .. } => usage.retained -= block.size as i64,
            _ => {}
        }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (peak, retained) = (Bytes(self.peak), Bytes(self.retained.unsigned_abs()));
        let sign = if self.retained < 0 { "-" } else { "" };
        write!(
            f,
            "peak: {peak}, retained: {sign}{retained}, allocations: {}",
            self.allocations
        )
    }
}
