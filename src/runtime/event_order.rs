//! What the program's own events say about the order of its streams.
//!
//! A stream that has waited for an event is behind every fence that came before the event's record,
//! so a wait for one of those stalls nothing. That wait is still made: an event can be recorded
//! again out of tallow's sight, so no memory is reused on its word alone.

use std::collections::HashMap;

use crate::order::Work;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{Mutex, Rank};

pub(super) struct EventOrder {
    /// The fenced work that each event's latest record is behind, by the event's handle.
    behind: Mutex<HashMap<usize, Work>>,
    /// Keeps the events of a program that records none away from the lock.
    has_any: AtomicBool,
}

impl EventOrder {
    pub(super) fn new() -> Self {
        Self {
            behind: Mutex::new(Rank::Registry, HashMap::new()),
            has_any: AtomicBool::new(false),
        }
    }

    pub(super) fn get(&self, event: usize) -> Option<Work> {
        self.has_any.load(Relaxed).then_some(())?;
        self.behind.lock().get(&event).cloned()
    }

    /// `None` for an event that says nothing, or is destroyed.
    pub(super) fn set(&self, event: usize, work: Option<Work>) {
        if work.is_none() && !self.has_any.load(Relaxed) {
            return;
        }
        let mut behind = self.behind.lock();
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
        self.has_any.store(!behind.is_empty(), Relaxed);
    }
}
