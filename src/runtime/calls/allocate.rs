//! Stream-ordered allocation, and every kind of free.

#![allow(unsafe_code)]

use std::sync::Once;

use super::by_driver;
use crate::backend::cuda::{NamedStream, capture, pools};
use crate::backend::{Outcome, Status};
use crate::card::{Card, Failure};
use crate::heap::{Block, Request};
use crate::order::Work;
use crate::runtime::arena_blocks::ArenaBlock;
use crate::runtime::graph_pool::Branch;
use crate::runtime::{Runtime, routes, serving};
use crate::safeguard::Safeguard;
use crate::stacks;

/// What the debug mode fills a freed block with: NaN as a float of any width, and -1 as an integer.
const POISON: u8 = 0xFF;

#[inline(always)]
pub(crate) fn allocate(bytes: usize, stream: NamedStream) -> Outcome<u64> {
    routes::try_allocate(stream, bytes as u64).map_or_else(|| allocate_slowly(bytes, stream), Ok)
}

#[cold]
fn allocate_slowly(bytes: usize, stream: NamedStream) -> Outcome<u64> {
    let runtime = Runtime::get()?;
    let call = || stream.allocate(&runtime.driver, bytes);
    let by_driver = || by_driver::allocate(None, bytes, Some(stream), call);
    let Some((route, _open_pool)) = routes::find(stream) else {
        return by_driver();
    };
    let is_captured = stream != NamedStream::LEGACY
        && capture::may_be_under_way()
        && stream.is_capturing(&runtime.driver);
    let branch = is_captured.then(|| graph_branch(runtime, stream)).flatten();
    if is_captured && branch.is_none() {
        // The block becomes a node of the graph.
        runtime.captures.count_allocation(bytes as u64);
        // An H100 has refused this call during other threads' captures, unless the mode was relaxed.
        let _relaxed = capture::Relaxed::new(&runtime.driver);
        return call();
    }
    let (card, lane) = (route.card(), route.lane());
    let tag = stacks::tag(route.label(), bytes as u64);
    let served = match (Request::new(bytes as u64, tag), branch) {
        (Some(request), None) => card.allocate(lane, request),
        (Some(request), Some(branch)) => branch.allocate(card, request),
        (None, _) if bytes == 0 => {
            runtime.driver_blocks.count_allocation();
            Ok(0)
        }
        (None, _) => {
            card.report_failure(card.default_pool(), bytes as u64);
            Err(Failure::OutOfMemory)
        }
    };
    served.or_else(|failure| match failure {
        Failure::OutOfMemory => {
            by_driver::refuse_plain_retry(bytes, lane.pool());
            Err(Status::OUT_OF_MEMORY)
        }
        Failure::LeftToDriver(Status::OUT_OF_MEMORY) => by_driver(),
        Failure::LeftToDriver(status) => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                log::warn!(
                    "tallow could not map memory ({status}): such requests go to the driver"
                );
            });
            by_driver()
        }
    })
}

/// Serves `call`, which would allocate from `driver_pool`.
pub(crate) fn allocate_from(
    driver_pool: usize,
    bytes: usize,
    stream: NamedStream,
    call: impl Fn() -> Outcome<u64>,
) -> Outcome<u64> {
    let runtime = Runtime::get()?;
    let stands_in = |device| {
        runtime.driver_pools.uses_default(device)
            && runtime.driver.default_pool(device) == Ok(driver_pool)
    };
    if runtime.device_of(Some(stream)).is_ok_and(stands_in) {
        return allocate(bytes, stream);
    }
    match pools::device_of(&runtime.driver, driver_pool) {
        Some(device) => by_driver::allocate(Some(device), bytes, Some(stream), call),
        None => by_driver::with_room(call),
    }
}

/// # Safety
///
/// No work that is not ordered before this call on `stream` may use the block.
#[inline(always)]
pub(crate) unsafe fn free(address: u64, stream: NamedStream) -> Outcome {
    free_or(address, stream, || match address {
        // Frameworks free address 0 for empty tensors, even with no current context.
        0 if serving().is_some() => Ok(()),
        // SAFETY: the caller's own call.
        _ => unsafe { (Runtime::get()?.driver).cuMemFreeAsync(address, stream.handle()) },
    })
}

/// Like [`free`], but a block that is not tallow's is freed by `call`.
#[inline(always)]
pub(crate) fn free_or(
    address: u64,
    stream: NamedStream,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    if routes::try_free(stream, move |route| {
        route.card().try_free(route.lane(), address)
    }) {
        return Ok(());
    }
    free_slowly(address, Some(stream), call)
}

/// Frees on `stream`, or plainly. If the block is not tallow's, that is done by `call`.
#[cold]
pub(crate) fn free_slowly(
    address: u64,
    stream: Option<NamedStream>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let Some(runtime) = Runtime::if_open() else {
        return call();
    };
    // `cuMemFree` names no stream: its caller has waited for the block's work already.
    let freers = |device| stream.map_or(Ok(Vec::new()), |stream| runtime.users(stream, device));
    let Some((gpus, card)) = serving().and_then(|gpus| Some((gpus, gpus.card_covering(address)?)))
    else {
        let of_arena = runtime.arena_blocks.free(address, freers);
        return of_arena.unwrap_or_else(|| by_driver::free(address, stream, call));
    };
    let branch = stream.and_then(|stream| graph_branch(runtime, stream));
    if branch.is_some_and(|branch| branch.try_free(card, address)) {
        return Ok(());
    }
    let find_users = || -> Outcome<_> {
        let mut users = freers(card.ordinal() as i32)?;
        let mut guessed = users.split_off(users.len().min(1));
        if capture::may_be_under_way() && Safeguard::GraphLifetime.is_on() {
            let allocator = card.lanes().lane_at(address).map(|lane| lane.stream());
            let [own, other] = (runtime.captures).graphs_on(&runtime.driver, stream, allocator)?;
            users.extend(own);
            guessed.extend(other);
        }
        Ok((users, guessed))
    };
    // Frameworks leak a block whose free has failed, so it is worth a second try.
    let (mut users, guessed) = find_users().or_else(|_| find_users())?;
    if gpus.config().is_debugging()
        && let Some((block, _)) = card.identify(address).filter(|(b, _)| b.address == address)
    {
        // Only if the freeing stream is the sole user, or the poison could overtake a valid use.
        if let (Some(stream), [_], []) = (stream, &users[..], &guessed[..])
            && let Err(status) = poison(runtime, card, block, stream)
        {
            log::debug!("the block at {address:#x} is freed without poison: {status}");
        }
        users.push((runtime.quarantine).admit(card, block.size, gpus.config().quarantine));
    }
    if card.free(address, &users, &guessed) {
        return Ok(());
    }
    log::error!("no live block starts at {address:#x}: it was freed twice, or never allocated");
    Err(Status::INVALID_VALUE)
}

/// Has the next free of `address` call `on_free`, with the work that may still use the memory.
/// Nobody else may free it.
pub(crate) fn expect_free(
    address: u64,
    device: i32,
    stream: NamedStream,
    on_free: impl FnOnce(Vec<Work>) + Send + 'static,
) -> Outcome {
    let runtime = Runtime::get()?;
    let block = ArenaBlock {
        device,
        users: runtime.users(stream, device)?,
        on_free: Box::new(on_free),
    };
    runtime.arena_blocks.add(address, block);
    Ok(())
}

/// `None` unless the graph pool is on and `stream` is capturing a graph of its own.
fn graph_branch(runtime: &'static Runtime, stream: NamedStream) -> Option<Branch<'static>> {
    if !serving()?.config().graph_pool || !capture::may_be_under_way() {
        return None;
    }
    let capture = stream.capture(&runtime.driver).ok()??;
    // Two captures into one graph would share temporaries, and run at the same time.
    if runtime.captures.fills_given_graph(capture) {
        return None;
    }
    let id = runtime.stream(stream).ok()??.timeline.id();
    // SAFETY: the stream is the caller's, so its capture goes on.
    Some(unsafe { runtime.graph_pool.branch(&runtime.driver, capture, id) })
}

/// Fills a live block on the freeing `stream`, behind the work of the stream that allocated it.
fn poison(runtime: &'static Runtime, card: &Card, block: Block, stream: NamedStream) -> Outcome {
    let lane = card
        .lanes()
        .lane_at(block.address)
        .ok_or(Status::NOT_READY)?;
    let driver = &runtime.driver;
    let known = runtime.stream(stream)?.ok_or(Status::NOT_SUPPORTED)?;
    let is_captured = capture::may_be_under_way() && stream.is_capturing(driver);
    if is_captured || known.context.device() != card.ordinal() as i32 {
        return Err(Status::NOT_SUPPORTED);
    }
    Work::queued_on(&lane.stream()).wait_on_device(&known.timeline)?;
    // SAFETY: the stream is valid, and the block is live and being freed.
    unsafe { driver.cuMemsetD8Async(block.address, POISON, block.size as usize, stream.handle()) }
}
