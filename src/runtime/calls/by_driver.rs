//! Memory that the driver serves. Idle pages make way for it, and its blocks count against the limit.
//!
//! Plain allocations are always among it: they promise peer access, IPC and a free that waits. While
//! tallow only observes, all allocations are.

use std::cell::Cell;
use std::time::Instant;

use crate::backend::cuda::{NamedStream, PER_THREAD_STREAM, this_thread};
use crate::backend::{Outcome, Status};
use crate::books::Pool;
use crate::card::Neighbours;
use crate::heap::Request;
use crate::order::Wait;
use crate::policy::tuning::PLEA_TIME;
use crate::runtime::{Runtime, enabled, observing, routes, serving};
use crate::stacks;

thread_local! {
    /// The size of the request that a pool with a limit has just refused, and that pool's id.
    static REFUSED: Cell<Option<(usize, u64)>> = const { Cell::new(None) };
}

/// Makes `call`. If it fails for lack of memory, it is made again after idle pages have gone back:
/// first this process's, and then those of others.
#[inline]
pub(crate) fn with_room<T>(call: impl Fn() -> Outcome<T>) -> Outcome<T> {
    let mut outcome = call();
    for wait in Wait::BEFORE_FAILING {
        if !matches!(outcome, Err(Status::OUT_OF_MEMORY)) || !give_way(wait) {
            break;
        }
        // Even if nothing has gone: another thread may just have released it.
        outcome = call();
    }
    if matches!(outcome, Err(Status::OUT_OF_MEMORY)) && ask_neighbours().is_some() {
        outcome = call();
    }
    outcome
}

/// `None` if they gave nothing. A thread with no context may be making one, on any card.
#[cold]
fn ask_neighbours() -> Option<()> {
    let (gpus, deadline) = (serving()?, Instant::now() + PLEA_TIME);
    let devices = match gpus.driver().current_device() {
        Ok(device) => device..device + 1,
        Err(_) => 0..gpus.driver().device_count().ok()? as i32,
    };
    let released =
        devices.filter_map(|device| gpus.neighbours_on(device)?.ask(1, u64::MAX, deadline));
    (released.max()? > 0).then_some(())
}

/// Most calls do not say how much they need, or on which card, so all cards give all they can.
#[cold]
fn give_way(wait: Wait) -> bool {
    let Some(gpus) = serving() else {
        return false;
    };
    (gpus.current_card()).inspect(|card| _ = card.supply().empty_drivers_pools());
    gpus.cards()
        .for_each(|card| card.supply().give_way(0, wait));
    true
}

/// Burn repeats a refused request as a plain allocation, which belongs to no pool and would get
/// round the pool's limit. So that repeat is refused too.
pub(super) fn refuse_plain_retry(bytes: usize, pool: &Pool) {
    REFUSED.set((pool.limit() != u64::MAX).then_some((bytes, pool.id())));
}

/// Makes `call`, which allocates `bytes` with no stream.
pub(crate) fn allocate_plainly(bytes: usize, call: impl Fn() -> Outcome<u64>) -> Outcome<u64> {
    let pool_in_force = || {
        let gpus = serving()?;
        let gpu = gpus.opened(gpus.driver().current_device().ok()?)?;
        let chosen =
            routes::chosen_pool(gpu.card().ordinal()).or_else(|| gpu.scopes().in_force().0);
        Some(chosen.map_or(gpu.card().default_pool().id(), |open| open.pool().id()))
    };
    if (REFUSED.take()).is_some_and(|(size, pool)| size == bytes && pool_in_force() == Some(pool)) {
        return Err(Status::OUT_OF_MEMORY);
    }
    allocate(None, bytes, None, call)
}

/// Makes `call`, which allocates on `stream`, or plainly. The memory is that of `device`, or else
/// that of the stream's own.
pub(crate) fn allocate(
    device: Option<i32>,
    bytes: usize,
    stream: Option<NamedStream>,
    call: impl Fn() -> Outcome<u64>,
) -> Outcome<u64> {
    let (runtime, bytes) = (Runtime::get()?, bytes as u64);
    let Some(gpus) = enabled() else {
        return call();
    };
    let blocks = &runtime.driver_blocks;
    blocks.count_allocation();
    let device = device.map_or_else(|| runtime.device_of(stream), Ok);
    let gpu = device.and_then(|device| gpus.open(device));
    // A graph's memory is not taken now, and its free may never come through here.
    let is_captured = stream.is_some_and(|stream| stream.is_capturing(&runtime.driver));
    let Some(gpu) = gpu.ok().filter(|_| bytes > 0 && !is_captured) else {
        return call();
    };
    let (card, label) = (gpu.card(), stacks::tag(gpu.scopes().label(), bytes));
    let outcome = if gpus.config().observe_only {
        call().inspect(|&address| {
            if let Some(request) = Request::new(bytes, label) {
                blocks.observe_allocation(card, request.at(address), observed_id(stream));
            }
        })
    } else if bytes > card.properties().capacity {
        call()
    } else {
        let attempt = || match blocks.allocate(card, (bytes, label), stream.is_some(), &call) {
            Err(Status::OUT_OF_MEMORY) => None,
            outcome => Some(outcome),
        };
        (card.retry(card.default_pool(), bytes, attempt)).unwrap_or(Err(Status::OUT_OF_MEMORY))
    };
    if outcome == Err(Status::OUT_OF_MEMORY) {
        card.report_failure(card.default_pool(), bytes);
    }
    outcome
}

/// Makes `call`, which frees `address` on `stream`, or plainly.
pub(super) fn free(
    address: u64,
    stream: Option<NamedStream>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let blocks = &Runtime::get()?.driver_blocks;
    if serving().is_some() {
        return blocks.free(address, call);
    }
    if observing().is_some() {
        blocks.observe_free(address, observed_id(stream));
    }
    call()
}

/// How a trace names `stream` while tallow only observes. A created one goes by its handle, which is
/// an address, and each thread's own by a small number.
pub(super) fn observed_id(stream: Option<NamedStream>) -> u64 {
    match stream.unwrap_or(NamedStream::LEGACY).handle() {
        PER_THREAD_STREAM => 1 + this_thread(),
        handle => handle as u64,
    }
}
