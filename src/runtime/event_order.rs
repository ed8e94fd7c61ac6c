//! What the program's own events say about the order of its streams.
//!
//! A stream that has waited for an event is behind every fence that came before the event's record,
//! so a wait for one of those stalls nothing. That wait is still made: an event can be recorded
//! again out of tallow's sight, so no memory is reused on its word alone.

use std::collections::HashMap;

use super::events::index_among;
use crate::order::Work;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{Mutex, Rank};

/// Enough that threads seldom meet in one.
const SHARDS: usize = 64;

pub(super) struct EventOrder([Shard; SHARDS]);

#[repr(align(64))]
struct Shard {
    /// The fenced work that each event's latest record is behind, by the event's handle.
    behind: Mutex<HashMap<usize, Work>>,
    /// Keeps the events that a program never records away from the lock.
    has_any: AtomicBool,
}

impl EventOrder {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| Shard {
            behind: Mutex::new(Rank::Registry, HashMap::new()),
            has_any: AtomicBool::new(false),
        }))
    }

    pub(super) fn get(&self, event: usize) -> Option<Work> {
        let shard = &self.0[index_among(SHARDS, event)];
        shard.has_any.load(Relaxed).then_some(())?;
        shard.behind.lock().get(&event).cloned()
    }

    /// `None` for an event that says nothing, or is destroyed.
    pub(super) fn set(&self, event: usize, work: Option<Work>) {
        let shard = &self.0[index_among(SHARDS, event)];
        if work.is_none() && !shard.has_any.load(Relaxed) {
            return;
        }
        let mut behind = shard.behind.lock();
        // Events that die with their context are never destroyed.
        if work.is_some() && behind.len() == behind.capacity() {
            behind.retain(|_, work| !work.is_finished());
            let count = behind.len();
            behind.reserve(count);
        }
        match work {
            Some(work) => behind.insert(event, work),
            None => behind.remove(&event),
        };
        shard.has_any.store(!behind.is_empty(), Relaxed);
    }
}
