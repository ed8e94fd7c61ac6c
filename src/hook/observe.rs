//! Observe-only mode: the driver serves every call unchanged, and tallow only takes notes.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::foreign_blocks::{self, ForeignBlocks};
use super::{choice, forward, runtime, streams};
use crate::backend::cuda::{LEGACY_STREAM, PER_THREAD_STREAM, capture};
use crate::backend::{Outcome, Status};
use crate::heap::{Block, Request};
use crate::pool::{Card, Event};
use crate::sync::Mutex;

/// Held while the card is told, so that observers see an address's events in order.
static BLOCKS: Mutex<ForeignBlocks> = Mutex::new(ForeignBlocks::new());

/// Makes `call`, which allocates on `stream`, or plainly.
///
/// # Safety
///
/// `call` must write to `address` when it succeeds, and `stream` must be valid.
pub(super) unsafe fn allocate(
    address: *mut u64,
    bytes: usize,
    stream: Option<usize>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let outcome = call();
    let Some(runtime) = runtime::observing().filter(|_| !address.is_null()) else {
        return outcome;
    };
    forward::count_allocation();
    // A graph's memory is not taken now, and its free may never come through here.
    // SAFETY: the caller vouches for the stream.
    let is_captured =
        stream.is_some_and(|stream| unsafe { capture::is_capturing(runtime.driver, stream) });
    // SAFETY: likewise.
    let Some(card) = unsafe { card_of(stream) }.filter(|_| bytes > 0 && !is_captured) else {
        return outcome;
    };
    match (outcome, Request::new(bytes as u64, choice::label_on(card))) {
        (Ok(()), Some(request)) => {
            // SAFETY: the call has written it.
            let block = request.at(unsafe { *address });
            let mut blocks = BLOCKS.lock();
            // A block that was there before has been freed behind tallow's back.
            if let Some((card, earlier)) = blocks.insert(block.address, (card, block)) {
                card.note_free(earlier, stream_id(stream));
            }
            card.note_allocation(block, stream_id(stream));
        }
        (Err(Status::OUT_OF_MEMORY), _) => card.note_refusal(card.default_pool(), bytes as u64),
        _ => {}
    }
    outcome
}

/// To be called before the driver frees `address`, and can give it to another thread.
pub(super) fn free(address: u64, stream: Option<usize>) {
    if runtime::observing().is_some() {
        forward::count_free();
        let mut blocks = BLOCKS.lock();
        if let Some((card, block)) = blocks.remove(&address) {
            card.note_free(block, stream_id(stream));
        }
    }
}

/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn waited(stream: usize) {
    // SAFETY: the caller vouches for the stream.
    if let Some(card) = unsafe { card_of(Some(stream)) } {
        let stream = stream_id(Some(stream));
        card.tell(card.default_pool(), || Event::Synchronized { stream });
    }
}

/// The live blocks on `card`.
pub(crate) fn blocks(card: &Card) -> Vec<Block> {
    foreign_blocks::on_card(&BLOCKS.lock(), card)
}

/// # Safety
///
/// `stream` must be valid.
unsafe fn card_of(stream: Option<usize>) -> Option<&'static Card> {
    let runtime = runtime::observing()?;
    // SAFETY: the caller vouches for the stream.
    let device = unsafe { streams::device_of(runtime.driver, stream) };
    Some(&runtime.gpu(device.ok()?).ok()?.card)
}

/// A created stream goes by its handle, which is an address, and each thread's by a small number.
fn stream_id(stream: Option<usize>) -> u64 {
    static NEXT_THREAD: AtomicU64 = AtomicU64::new(PER_THREAD_STREAM as u64);
    thread_local! {
        static THIS_THREAD: u64 = NEXT_THREAD.fetch_add(1, Relaxed);
    }
    match stream.unwrap_or(LEGACY_STREAM).max(LEGACY_STREAM) {
        PER_THREAD_STREAM => THIS_THREAD.with(|&id| id),
        handle => handle as u64,
    }
}
