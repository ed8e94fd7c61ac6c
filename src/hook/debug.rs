//! The debug mode's poison and quarantine. With it on, no route takes the hit path.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::runtime::Runtime;
use super::streams;
use crate::backend::cuda::capture;
use crate::backend::{Fence, Outcome, Status, Stream, Urgency};
use crate::pool::{Card, Timeline};
use crate::sync::Mutex;

/// NaN as a float of any width, and -1 as an integer.
const POISON: u8 = 0xFF;

/// The size of each live block, by address.
static SIZES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
/// By the card's ordinal.
static QUARANTINES: Mutex<BTreeMap<usize, (Quarantine, Arc<Timeline>)>> =
    Mutex::new(BTreeMap::new());

pub(super) fn after_allocation(runtime: &Runtime, address: u64, size: u64) {
    if runtime.config.is_debugging() {
        SIZES.lock().insert(address, size);
    }
}

/// Poisons a block that is about to be freed behind `users`, and adds the quarantine to those.
///
/// # Safety
///
/// `stream`, which is the freeing one, must be valid.
pub(super) unsafe fn before_free(
    runtime: &Runtime,
    card: &Card,
    address: u64,
    stream: Option<usize>,
    users: &mut Vec<Arc<Timeline>>,
) {
    let size = || SIZES.lock().remove(&address);
    let Some(size) = runtime.config.is_debugging().then(size).flatten() else {
        return;
    };
    // With any other user, such as a graph, the poison could overtake work that is in order.
    if let (Some(stream), [_]) = (stream, users.as_slice()) {
        // SAFETY: the caller vouches for the stream, and the block is live.
        if let Err(status) = unsafe { poison(runtime, card, address, size, stream) } {
            log::debug!("the block at {address:#x} is freed without poison: {status}");
        }
    }

    let mut quarantines = QUARANTINES.lock();
    let (quarantine, timeline) = quarantines.entry(card.ordinal()).or_insert_with(|| {
        let quarantine = Quarantine {
            freed: Arc::default(),
            length: runtime.config.quarantine.of(card.abilities().capacity),
        };
        (quarantine.clone(), Timeline::new(quarantine))
    });
    quarantine.freed.fetch_add(card.footprint(size), Relaxed);
    users.push(Arc::clone(timeline));
}

unsafe fn poison(
    runtime: &Runtime,
    card: &Card,
    address: u64,
    size: u64,
    stream: usize,
) -> Outcome {
    let driver = runtime.driver;
    let known = streams::find(driver, stream)?.ok_or(Status::NOT_SUPPORTED)?;
    // A block that is asleep has no owner, and no memory.
    let owner = card.stream_of(address).ok_or(Status::NOT_READY)?;
    // SAFETY: the caller vouches for the stream.
    let is_captured =
        capture::may_be_under_way() && unsafe { capture::is_capturing(driver, stream) };
    if is_captured || known.context.device() != card.ordinal() as i32 {
        return Err(Status::NOT_SUPPORTED);
    }
    owner.ticket().wait_on_device(&known.timeline)?;
    // SAFETY: the caller vouches for the stream and the block.
    unsafe { driver.cuMemsetD8Async(address, POISON, size as usize, stream) }
}

/// One more user of each freed block, which has finished when `length` more bytes have been freed.
#[derive(Clone)]
struct Quarantine {
    freed: Arc<AtomicU64>,
    length: u64,
}

struct Term {
    freed: Arc<AtomicU64>,
    end: u64,
}

impl Stream for Quarantine {
    fn fence(&self, _: Urgency) -> Option<Arc<dyn Fence>> {
        Some(Arc::new(Term {
            freed: Arc::clone(&self.freed),
            end: self.freed.load(Relaxed).saturating_add(self.length),
        }))
    }

    fn wait_for(&self, _: &dyn Fence) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }

    fn is_private(&self) -> bool {
        false
    }

    fn is_queue(&self) -> bool {
        false
    }

    fn close(&self) {}
}

impl Fence for Term {
    fn has_passed(&self) -> bool {
        self.freed.load(Relaxed) >= self.end
    }

    /// Whoever would wait for memory, because the card is full or to trim it, ends the term.
    fn wait(&self) -> Outcome {
        Ok(())
    }
}
