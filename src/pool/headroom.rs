//! Keeps idle pages from starving what allocates behind tallow's back: cuBLAS, modules, NCCL.
//!
//! Live blocks may fill the whole card. When enough of them have been freed, some idle pages go
//! back. A loop that needs the whole card would take them again each time round, so each time that
//! happens, far more must be idle before the next attempt.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Card, Patience};
use crate::Size;
use crate::backend::Memory;
use crate::sync::Mutex;

const MAX_DEFAULT: u64 = 512 << 20;
const DEFAULT_SHARE: u64 = 16;
const BACK_OFF: u64 = 8;

pub(super) struct Headroom {
    bytes: u64,
    /// Less than `bytes` was free when last looked.
    is_crowded: AtomicBool,
    episode: Mutex<Episode>,
}

#[derive(Default)]
struct Episode {
    /// The reserved bytes that leave the headroom free.
    target: u64,
    /// How much must be cached before any is given back.
    min_cached: u64,
    /// The most that was reserved on a crowded card.
    fullest: u64,
    has_given_back: bool,
    has_waited: bool,
}

impl Headroom {
    pub(super) fn new(size: Option<Size>, capacity: u64) -> Self {
        let default = MAX_DEFAULT.min(capacity / DEFAULT_SHARE);
        Self {
            bytes: size.map_or(default, |size| size.of(capacity)),
            is_crowded: AtomicBool::new(false),
            episode: Mutex::default(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Keeps other threads out until the result is dropped.
    pub(super) fn freeze(&self) -> impl Sized {
        self.episode.lock()
    }
}

impl Card {
    /// To be called after pages were created.
    pub(super) fn note_growth(&self, memory: &dyn Memory) {
        let headroom = &self.headroom;
        let free = self.free_bytes(memory).unwrap_or(u64::MAX);
        let shortfall = headroom.bytes.saturating_sub(free);
        headroom.is_crowded.store(shortfall > 0, Relaxed);
        if shortfall == 0 {
            return;
        }
        let reserved = self.ledger.lock().card.reserved;
        let mut episode = headroom.episode.lock();
        episode.target = reserved.saturating_sub(shortfall);
        if reserved > episode.fullest {
            episode.fullest = reserved;
            episode.min_cached = headroom.bytes / 2;
            episode.has_waited = false;
        } else if std::mem::take(&mut episode.has_given_back) {
            episode.min_cached = episode.min_cached.saturating_mul(BACK_OFF);
            episode.has_waited = false;
        }
        drop(episode);
        self.call_for_chores();
    }

    /// Gives idle pages back if the card is crowded. If it still is, returns after how many freed
    /// bytes to try again.
    pub(super) fn restore_headroom(&self, patience: Patience) -> Option<u64> {
        let headroom = &self.headroom;
        if !headroom.is_crowded.load(Relaxed) {
            return None;
        }
        let book = self.book(None);
        let mut episode = headroom.episode.lock();
        let (target, min_cached) = (episode.target, episode.min_cached);
        if book.reserved > target && book.levels.cached >= min_cached {
            // Work that outlasts one brief wait is not waited for again.
            let patience = if episode.has_waited {
                Patience::None
            } else {
                patience
            };
            drop(episode);
            let released = self.trim(None, target, patience).unwrap_or(0);
            episode = headroom.episode.lock();
            episode.has_given_back |= released > 0;
            episode.has_waited |= released == 0 && patience == Patience::Brief;
        }
        drop(episode);
        let is_crowded = self.ledger.lock().card.reserved > target;
        headroom.is_crowded.store(is_crowded, Relaxed);
        is_crowded.then_some(
            min_cached
                .saturating_sub(book.levels.cached)
                .max(headroom.bytes / 8),
        )
    }
}
