//! Keeps idle pages from starving what allocates behind tallow's back: cuBLAS, modules, NCCL.
//!
//! Live blocks may fill the whole card. When enough of them have been freed, some idle pages go
//! back. A loop that needs the whole card would take them again each time round, so each time that
//! happens, far more must be idle before the next attempt.
//!
//! Nothing tells tallow when a library has used the headroom, so it keeps asking the driver.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Card, Patience};
use crate::Size;
use crate::backend::Memory;
use crate::sync::Mutex;

const MAX_DEFAULT: u64 = 512 << 20;
const DEFAULT_SHARE: u64 = 16;
const BACK_OFF: u64 = 8;
/// Asking the driver takes about 10 µs, so in the long run it is asked no more often than this.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// How many looks in quick succession waits may take. Frees get half as many.
const LOOKS_IN_A_BURST: u32 = 256;

pub(super) struct Headroom {
    bytes: u64,
    /// Less than `bytes` was free when last looked.
    is_crowded: AtomicBool,
    /// What the driver had free then, and how much of that the limit allowed.
    last_free: AtomicU64,
    last_room: AtomicU64,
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
    /// What the rest of the process, and other processes, had of the card.
    others: u64,
    /// When the looks so far would be over, had each taken [`LOOK_INTERVAL`].
    looks_end: Option<Instant>,
    has_given_back: bool,
    has_waited: bool,
}

impl Headroom {
    pub(super) fn new(size: Option<Size>, capacity: u64) -> Self {
        let default = MAX_DEFAULT.min(capacity / DEFAULT_SHARE);
        Self {
            bytes: size.map_or(default, |size| size.of(capacity)),
            is_crowded: AtomicBool::new(false),
            last_free: AtomicU64::new(capacity),
            last_room: AtomicU64::new(capacity),
            episode: Mutex::default(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn last_free(&self) -> u64 {
        self.last_free.load(Relaxed)
    }

    pub(super) fn last_room(&self) -> u64 {
        self.last_room.load(Relaxed)
    }

    fn may_look(&self, burst: u32) -> bool {
        let (now, mut episode) = (Instant::now(), self.episode.lock());
        let end = episode.looks_end.map_or(now, |end| end.max(now)) + LOOK_INTERVAL;
        let is_allowed = end <= now + LOOK_INTERVAL * burst;
        if is_allowed {
            episode.looks_end = Some(end);
        }
        is_allowed
    }

    /// Keeps other threads out until the result is dropped.
    pub(super) fn freeze(&self) -> impl Sized {
        self.episode.lock()
    }
}

impl Card {
    /// To be called after pages were created.
    pub(super) fn note_growth(&self, memory: &dyn Memory) {
        let Some(reserved) = self.measure_headroom(memory) else {
            return;
        };
        let mut episode = self.headroom.episode.lock();
        if reserved > episode.fullest {
            episode.fullest = reserved;
            episode.min_cached = self.headroom.bytes / 2;
            episode.has_waited = false;
        } else if std::mem::take(&mut episode.has_given_back) {
            episode.min_cached =
                (episode.min_cached.saturating_mul(BACK_OFF)).max(self.headroom.bytes / 2);
            episode.has_waited = false;
        }
        drop(episode);
        self.call_for_chores();
    }

    /// Finds out whether others have taken memory. If so, idle pages are to go at once.
    pub(super) fn look_at_headroom(&self) {
        let others = self.headroom.episode.lock().others;
        let Ok(memory) = self.backend.enter() else {
            return;
        };
        if self.measure_headroom(&*memory).is_some() {
            let mut episode = self.headroom.episode.lock();
            if episode.others > others {
                episode.min_cached = 0;
                episode.has_waited = false;
            }
        }
    }

    /// Refills the headroom with finished pages, if others have used it.
    pub(crate) fn keep_headroom(&self) {
        if self.headroom.bytes > 0 && self.headroom.may_look(LOOKS_IN_A_BURST) {
            self.look_at_headroom();
        }
        self.restore_headroom(Patience::Passing);
    }

    pub(super) fn look_at_headroom_if_near(&self) {
        let headroom = &self.headroom;
        if headroom.last_free() / 2 < headroom.bytes && headroom.may_look(LOOKS_IN_A_BURST / 2) {
            self.look_at_headroom();
        }
    }

    /// Asks the driver. If the card is crowded, returns the bytes that are reserved.
    fn measure_headroom(&self, memory: &dyn Memory) -> Option<u64> {
        let headroom = &self.headroom;
        let free = self.free_bytes(memory).ok()?;
        let room = free.min(self.limit().saturating_sub(self.taken()));
        let shortfall = headroom.bytes.saturating_sub(free);
        let reserved = self.ledger.lock().card.reserved;
        headroom.last_free.store(free, Relaxed);
        headroom.last_room.store(room, Relaxed);
        let mut episode = headroom.episode.lock();
        episode.others = self.abilities().capacity.saturating_sub(free + reserved);
        episode.target = reserved.saturating_sub(shortfall);
        headroom.is_crowded.store(shortfall > 0, Relaxed);
        (shortfall > 0).then_some(reserved)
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
                Patience::Passing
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
