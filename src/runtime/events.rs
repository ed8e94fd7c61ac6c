//! Recycles events that were never recorded.
//!
//! cudarc makes two events for each tensor and, unless the program has several streams, destroys
//! them unused: four of a tensor's six costly driver calls. An event that was never recorded cannot
//! be told from a new one, so handing it out again changes no ordering. A recorded one would make
//! its next owner wait for old work, so it goes to the driver. Since an event can be recorded
//! behind tallow's back, this is done only where the settings ask for it.
//!
//! Each thread keeps the spares that it has destroyed. Which events are unrecorded changes only
//! with a call to the driver, so recycling writes to nothing that threads share.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use once_cell::race::OnceBox;

use crate::sync::{Mutex, Rank};

/// For each thread and context. A training step drops tens of thousands at once.
const MAX_SPARES: usize = 1 << 16;
/// Twice the room that those need, so that few find their bucket full.
const BUCKETS: usize = 2 * MAX_SPARES / BUCKET_LENGTH;
/// One cache line.
const BUCKET_LENGTH: usize = 8;
/// An entry has the event's handle in these bits, and its context's id in the others.
const HANDLE_BITS: u32 = 48;

thread_local! {
    static SPARES: RefCell<Vec<Spares>> = const { RefCell::new(Vec::new()) };
}

/// Contexts are given by their ids, which the driver never uses twice.
pub(super) struct Events {
    /// A hash set of entries, with 0 for none. An event that finds no room is not recycled.
    unrecorded: OnceBox<[Bucket; BUCKETS]>,
    /// The spares of threads that have exited, each with its context.
    orphans: Mutex<Vec<(u64, Vec<usize>)>>,
}

#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU64; BUCKET_LENGTH]);

/// What one thread keeps of one context.
struct Spares {
    owner: &'static Events,
    context: u64,
    events: Vec<usize>,
}

impl Drop for Spares {
    fn drop(&mut self) {
        if self.are_usable() && !super::is_forked() {
            let events = std::mem::take(&mut self.events);
            self.owner.orphans.lock().push((self.context, events));
        }
    }
}

impl Spares {
    /// Not if there are none, or their context has ended.
    fn are_usable(&self) -> bool {
        let first = self.events.first();
        first.and_then(|&event| self.owner.context_of(event)) == Some(self.context)
    }
}

impl Events {
    pub(super) fn new() -> Self {
        Self {
            unrecorded: OnceBox::new(),
            orphans: Mutex::new(Rank::Registry, Vec::new()),
        }
    }

    #[inline]
    pub(super) fn take_spare(&'static self, context: u64) -> Option<usize> {
        self.with_spares(context, |spares| {
            spares.pop().or_else(|| self.adopt_orphans(context, spares))
        })
    }

    /// Keeps an event that the program is done with, if it can serve again.
    #[inline]
    pub(super) fn keep(&'static self, event: usize) -> bool {
        let push = |spares: &mut Vec<_>| (spares.len() < MAX_SPARES).then(|| spares.push(event));
        let context = self.context_of(event);
        (context.and_then(|context| self.with_spares(context, push))).is_some()
    }

    pub(super) fn note_created(&self, event: usize, context: u64) {
        if event as u64 >> HANDLE_BITS != 0 || context >> (u64::BITS - HANDLE_BITS) != 0 {
            return;
        }
        let buckets = self.unrecorded.get_or_init(|| {
            let buckets = Box::from_iter((0..BUCKETS).map(|_| Bucket::default()));
            buckets.try_into().ok().expect("as many as were asked for")
        });
        let entry = context << HANDLE_BITS | event as u64;
        let take = |slot: &AtomicU64| slot.compare_exchange(0, entry, Relaxed, Relaxed).is_ok();
        let _ = buckets[index(event)].0.iter().any(take);
    }

    /// To be called before `event` is recorded or given back to the driver.
    pub(super) fn note_used(&self, event: usize) {
        while let Some((slot, entry)) = self.find(event) {
            let _ = slot.compare_exchange(entry, 0, Relaxed, Relaxed);
        }
    }

    /// To be called after `context` has ended.
    pub(super) fn forget(&self, context: u64) {
        let buckets = self.unrecorded.get().into_iter().flatten();
        for slot in buckets.flat_map(|bucket| &bucket.0) {
            let clear = |entry: u64| (entry >> HANDLE_BITS == context).then_some(0);
            let _ = slot.fetch_update(Relaxed, Relaxed, clear);
        }
        self.orphans.lock().retain(|&(owner, _)| owner != context);
    }

    /// That of an unrecorded event.
    #[inline]
    fn context_of(&self, event: usize) -> Option<u64> {
        self.find(event).map(|(_, entry)| entry >> HANDLE_BITS)
    }

    #[inline]
    fn find(&self, event: usize) -> Option<(&AtomicU64, u64)> {
        let slots = self.unrecorded.get()?[index(event)].0.iter();
        let mut entries = slots.map(|slot| (slot, slot.load(Relaxed)));
        entries.find(|&(_, entry)| entry != 0 && entry % (1 << HANDLE_BITS) == event as u64)
    }

    /// Does nothing while the thread is exiting.
    #[inline]
    fn with_spares<T>(
        &'static self,
        context: u64,
        call: impl FnOnce(&mut Vec<usize>) -> Option<T>,
    ) -> Option<T> {
        let result = SPARES.try_with(|all| {
            let mut all = all.try_borrow_mut().ok()?;
            match all.iter_mut().find(|spares| spares.context == context) {
                Some(spares) => call(&mut spares.events),
                None => call(self.add_spares(&mut all, context)),
            }
        });
        result.ok()?
    }

    #[cold]
    fn add_spares<'a>(&'static self, all: &'a mut Vec<Spares>, context: u64) -> &'a mut Vec<usize> {
        all.retain(Spares::are_usable);
        let (owner, events, index) = (self, Vec::new(), all.len());
        all.push(Spares {
            owner,
            context,
            events,
        });
        &mut all[index].events
    }

    #[cold]
    fn adopt_orphans(&self, context: u64, spares: &mut Vec<usize>) -> Option<usize> {
        let mut orphans = self.orphans.lock();
        let index = orphans.iter().position(|&(owner, _)| owner == context)?;
        *spares = orphans.swap_remove(index).1;
        spares.pop()
    }
}

/// Fibonacci hashing, since handles are aligned pointers that lie close together.
#[inline]
pub(super) fn index_among(count: usize, event: usize) -> usize {
    ((event as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - count.ilog2())) as usize
}

#[inline]
fn index(event: usize) -> usize {
    index_among(BUCKETS, event)
}
