//! What a thread has been told and can be told again without the lock.
//!
//! An allocator asks a few questions on every call. On a card their answers take no lock, so they
//! take none here either, or a benchmark of many threads would measure the simulator.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::stream::{LEGACY, PER_THREAD};
use crate::support::table::Handle;

/// Changes only under the driver's lock, or in a child of fork.
static GENERATION: AtomicU64 = AtomicU64::new(1);

/// Voids every thread's memo. Must go with anything that could change one of their answers.
pub fn void_all() {
    GENERATION.fetch_add(1, Relaxed);
}

const SLOTS: usize = 64;

pub struct Memo {
    generation: Cell<u64>,
    /// The id of the current context, if that is known to be live, or zero.
    pub context_id: Cell<u64>,
    /// Live streams that no capture concerns, with their ids.
    streams: [Cell<(Handle, u64)>; SLOTS],
}

impl Memo {
    pub const fn new() -> Self {
        Self {
            generation: Cell::new(0),
            context_id: Cell::new(0),
            streams: [const { Cell::new((0, 0)) }; SLOTS],
        }
    }

    /// Whether the memo holds, and the driver has no reason to fail this thread's calls.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.generation.get() == GENERATION.load(Relaxed)
    }

    /// Makes the memo valid. The caller holds the lock, and knows of no reason to fail a call.
    pub fn renew(&self) {
        if !self.is_valid() {
            self.generation.set(GENERATION.load(Relaxed));
            self.context_id.set(0);
            self.streams.iter().for_each(|slot| slot.set((0, 0)));
        }
    }

    /// Forgets what depends on the current context.
    pub fn leave_context(&self) {
        self.context_id.set(0);
        self.slot(LEGACY).set((0, 0));
        self.slot(PER_THREAD).set((0, 0));
    }

    /// `stream` is not null, here and in [`Self::note_stream`].
    #[inline]
    pub fn stream_id(&self, stream: Handle) -> Option<u64> {
        let (known, id) = self.slot(stream).get();
        (known == stream).then_some(id)
    }

    pub fn note_stream(&self, stream: Handle, id: u64) {
        self.slot(stream).set((stream, id));
    }

    /// The two default streams and the first 30 created ones each have a slot of their own.
    #[inline]
    fn slot(&self, stream: Handle) -> &Cell<(Handle, u64)> {
        &self.streams[(stream >> 4).wrapping_sub(stream) as usize % SLOTS]
    }
}
