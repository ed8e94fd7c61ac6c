//! State that threads keep conclusions from, and that voids those whenever it changes.

use std::sync::Arc;

use crate::sync::atomic::{AtomicU64, Ordering};
use crate::sync::{Rank, RwLock, RwLockReadGuard};

/// A conclusion holds as long as this has the value that was read *before* it was drawn.
#[derive(Default)]
pub(super) struct Generation(AtomicU64);

impl Generation {
    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub(super) fn advance(&self) {
        self.0.fetch_add(1, Ordering::AcqRel);
    }
}

/// A lock whose contents cannot be changed without advancing a [`Generation`].
pub(super) struct Watched<T> {
    value: RwLock<T>,
    generation: Arc<Generation>,
}

impl<T: Default> Watched<T> {
    pub(super) fn new(rank: Rank, generation: &Arc<Generation>) -> Self {
        Self {
            value: RwLock::new(rank, T::default()),
            generation: Arc::clone(generation),
        }
    }

    pub(super) fn read(&self) -> RwLockReadGuard<'_, T> {
        self.value.read()
    }

    /// Every thread's next call then takes the slow path, so this is for what happens rarely.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.write());
        self.generation.advance();
        result
    }
}
