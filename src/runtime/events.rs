//! Recycles events that were never recorded.
//!
//! cudarc makes two events for each tensor and, unless the program has several streams, destroys
//! them unused: four of a tensor's six costly driver calls. An event that was never recorded cannot
//! be told from a new one, so handing it out again changes no ordering. A recorded one would make
//! its next owner wait for old work, so it goes to the driver. Since an event can be recorded
//! behind tallow's back, this is done only where the settings ask for it.

use std::collections::{BTreeMap, HashMap};

use crate::sync::{Mutex, Rank};

/// For each context. A training step drops tens of thousands at once.
const MAX_SPARES: usize = 1 << 16;

/// Contexts are given by their ids.
pub(super) struct Events(Mutex<State>);

#[derive(Default)]
struct State {
    /// The context of each event that the program holds and has not recorded.
    unrecorded: HashMap<usize, u64>,
    /// By context.
    spares: BTreeMap<u64, Vec<usize>>,
}

impl Events {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Registry, State::default()))
    }

    pub(super) fn take_spare(&self, context: u64) -> Option<usize> {
        let mut state = self.0.lock();
        let spare = state.spares.get_mut(&context)?.pop()?;
        state.unrecorded.insert(spare, context);
        Some(spare)
    }

    pub(super) fn note_created(&self, event: usize, context: u64) {
        self.0.lock().unrecorded.insert(event, context);
    }

    pub(super) fn note_recorded(&self, event: usize) {
        self.0.lock().unrecorded.remove(&event);
    }

    /// Keeps an event that the program is done with, if it can serve again.
    pub(super) fn keep(&self, event: usize) -> bool {
        let mut state = self.0.lock();
        let Some(context) = state.unrecorded.remove(&event) else {
            return false;
        };
        let spares = state.spares.entry(context).or_default();
        (spares.len() < MAX_SPARES)
            .then(|| spares.push(event))
            .is_some()
    }

    /// To be called after `context` has ended.
    pub(super) fn forget(&self, context: u64) {
        let mut state = self.0.lock();
        state.spares.remove(&context);
        state.unrecorded.retain(|_, owner| *owner != context);
    }
}
