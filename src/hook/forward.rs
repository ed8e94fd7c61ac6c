//! Allocations that the driver serves. They count against the limit, and the cache yields to them.
//!
//! Plain allocations are always among them: they promise peer access, IPC and a free that waits.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::foreign_blocks::{self, ForeignBlocks};
use super::{choice, observe, route, runtime, streams};
use crate::backend::cuda::capture;
use crate::backend::{Outcome, Status};
use crate::heap::Block;
use crate::pool::{Account, Card, Patience};
use crate::sync::Mutex;

static BLOCKS: Mutex<ForeignBlocks> = Mutex::new(ForeignBlocks::new());
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static FREES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The size of the request that a pool with a limit has just refused, and that pool's id.
    static REFUSED: Cell<Option<(usize, u64)>> = const { Cell::new(None) };
}

/// Burn repeats a refused request as a plain allocation, which belongs to no pool and would get
/// round the pool's limit. So that repeat is refused too.
pub(super) fn expect_repeat(bytes: usize, pool: &Account) {
    REFUSED.set((pool.limit() != u64::MAX).then_some((bytes, pool.id())));
}

fn is_repeat(bytes: usize) -> bool {
    let pool_in_force = || {
        let runtime = runtime::active()?;
        let gpu = runtime.opened_gpu(runtime.driver.current_device().ok()?)?;
        let chosen = route::scope(gpu.card.ordinal()).or_else(|| gpu.choices.in_force().0);
        Some(chosen.map_or(gpu.card.default_pool().id(), |pool| pool.account.id()))
    };
    (REFUSED.take()).is_some_and(|(size, pool)| size == bytes && pool_in_force() == Some(pool))
}

/// The allocations and frees that reached the hook but no card.
pub(super) fn counts() -> (u64, u64) {
    (ALLOCATIONS.load(Relaxed), FREES.load(Relaxed))
}

pub(super) fn count_allocation() {
    ALLOCATIONS.fetch_add(1, Relaxed);
}

pub(super) fn count_free() {
    FREES.fetch_add(1, Relaxed);
}

/// The live blocks that the driver has served on `card`.
pub(crate) fn blocks(card: &Card) -> Vec<Block> {
    foreign_blocks::on_card(&BLOCKS.lock(), card)
}

/// # Safety
///
/// As for `cuMemAlloc`.
pub(super) unsafe fn allocate_plainly(address: *mut u64, bytes: usize) -> Outcome {
    let driver = runtime::driver()?;
    if is_repeat(bytes) {
        return Err(Status::OUT_OF_MEMORY);
    }
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuMemAlloc_v2(address, bytes) };
    // SAFETY: the call writes the address.
    unsafe { allocate_by(address, bytes, None, call) }
}

/// Makes `call`, which allocates on `stream`, or plainly.
///
/// # Safety
///
/// `call` must write to `address` when it succeeds, and `stream` must be valid.
pub(super) unsafe fn allocate_by(
    address: *mut u64,
    bytes: usize,
    stream: Option<usize>,
    call: impl Fn() -> Outcome,
) -> Outcome {
    // SAFETY: the caller vouches for all.
    unsafe {
        let device = streams::device_of(runtime::driver()?, stream);
        allocate_on(device.unwrap_or(-1), address, bytes, stream, call)
    }
}

/// Like [`allocate_by`], for memory of `device`.
///
/// # Safety
///
/// As for [`allocate_by`].
pub(super) unsafe fn allocate_on(
    device: i32,
    address: *mut u64,
    bytes: usize,
    stream: Option<usize>,
    call: impl Fn() -> Outcome,
) -> Outcome {
    let Some(runtime) = runtime::active() else {
        // SAFETY: the caller vouches for all.
        return unsafe { observe::allocate(address, bytes, stream, call) };
    };
    count_allocation();
    let (driver, bytes) = (runtime.driver, bytes as u64);
    // A graph's memory is not taken now, and its free may never come through here.
    // SAFETY: the caller vouches for the stream.
    let is_captured = stream.is_some_and(|stream| unsafe { capture::is_capturing(driver, stream) });
    let card = runtime.gpu(device).ok().map(|gpu| &gpu.card);
    let Some(card) = card.filter(|_| bytes > 0 && !is_captured) else {
        return call();
    };
    let note_refusal = |status: &Status| {
        if *status == Status::OUT_OF_MEMORY {
            card.note_refusal(card.default_pool(), bytes);
        }
    };
    if bytes > card.abilities().capacity {
        return call().inspect_err(note_refusal);
    }
    let attempt = || {
        // SAFETY: the call writes the address.
        let outcome = unsafe { allocate_counted(card, address, bytes, stream.is_some(), &call) };
        Some(outcome).filter(|&outcome| outcome != Err(Status::OUT_OF_MEMORY))
    };
    let outcome = card.with_relief(card.default_pool(), bytes, attempt);
    outcome
        .unwrap_or(Err(Status::OUT_OF_MEMORY))
        .inspect_err(note_refusal)
}

/// # Safety
///
/// `call` must write to `address` when it succeeds.
unsafe fn allocate_counted(
    card: &'static Card,
    address: *mut u64,
    bytes: u64,
    is_pooled: bool,
    call: impl Fn() -> Outcome,
) -> Outcome {
    if !card.admit_outside(bytes) {
        return Err(Status::OUT_OF_MEMORY);
    }

    // The bytes just admitted count as taken, so only the card's side of the question is asked.
    // A pool of the driver's may have a part of them idle.
    let could_fit = || {
        is_pooled
            || card
                .memory_info()
                .is_ok_and(|info| bytes <= info.free + info.cached.current)
    };
    let mut outcome = call();
    for patience in Patience::BEFORE_FAILING {
        if outcome == Err(Status::OUT_OF_MEMORY) && could_fit() {
            // Even if nothing goes now: another thread may just have trimmed.
            match patience {
                Patience::None => drop(card.make_way(bytes, patience)),
                // It may be addresses that are lacking, which only whole reservations give back.
                _ => card.give_way(0, patience),
            }
            outcome = call();
        }
    }
    if outcome.is_err() {
        card.dismiss_outside(bytes);
        return outcome;
    }
    let block = Block {
        // SAFETY: the call has written it.
        address: unsafe { *address },
        size: bytes,
        requested: bytes,
        label: choice::label_on(card),
    };
    // An earlier block there was freed behind tallow's back.
    if let Some((card, earlier)) = BLOCKS.lock().insert(block.address, (card, block)) {
        card.dismiss_outside(earlier.size);
    }
    card.keep_headroom();
    outcome
}

/// Makes `call`, which frees `address` on `stream`, or plainly.
pub(super) fn free(address: u64, stream: Option<usize>, call: impl FnOnce() -> Outcome) -> Outcome {
    if runtime::active().is_none() {
        observe::free(address, stream);
        return call();
    }
    count_free();
    // Removed first: the driver may give the address to another thread at once.
    let block = BLOCKS.lock().remove(&address);
    let outcome = call();
    match (block, outcome) {
        (Some((card, block)), Ok(())) => card.dismiss_outside(block.size),
        (Some(block), Err(_)) => drop(BLOCKS.lock().insert(address, block)),
        (None, _) => {}
    }
    outcome
}

/// Forgets the blocks on `card` that have died with their context.
pub(super) fn forget(card: &Card) {
    let mut blocks = BLOCKS.lock();
    for (_, (_, block)) in blocks.extract_if(.., |_, (owner, _)| std::ptr::eq(*owner, card)) {
        card.dismiss_outside(block.size);
    }
}
