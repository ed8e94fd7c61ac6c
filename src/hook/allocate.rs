//! Stream-ordered allocation and free.

#![allow(unsafe_code)]

use std::sync::Once;

use super::graph_pool::Branch;
use super::runtime::Runtime;
use super::{
    captures, debug, driver_pools, forward, guests, observe, room, route, runtime, streams,
};
use crate::backend::cuda::{capture, pools};
use crate::backend::{Outcome, Status};
use crate::heap::Request;
use crate::pool::{Card, Failure, Timeline};

/// # Safety
///
/// As for `cuMemAllocAsync`.
#[inline(always)]
pub(super) unsafe fn allocate(address: *mut u64, bytes: usize, stream: usize) -> Outcome {
    if !address.is_null()
        && let Some(block) = route::to_allocate(stream, |to| {
            let request = Request::new(bytes as u64, to.label())?;
            to.card.try_allocate(&to.lane, request)
        })
    {
        // SAFETY: the caller gave room for an address.
        unsafe { address.write(block) };
        return Ok(());
    }
    // SAFETY: the caller's own arguments.
    unsafe { allocate_slowly(address, bytes, stream) }
}

#[cold]
unsafe fn allocate_slowly(address: *mut u64, bytes: usize, stream: usize) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuMemAllocAsync(address, bytes, stream) };
    let Some(runtime) = runtime::active().filter(|_| !address.is_null()) else {
        // SAFETY: the call writes the address, and the caller vouches for the stream.
        return unsafe { observe::allocate(address, bytes, Some(stream), call) };
    };
    // SAFETY: the call writes the address.
    let by_driver = || unsafe { forward::allocate_by(address, bytes, Some(stream), call) };
    let Some(route) = route::find(runtime, stream) else {
        return by_driver();
    };
    let is_captured = route.is_capturing(driver);
    // SAFETY: the stream is the caller's, so its capture goes on.
    let branch = is_captured.then(|| unsafe { Branch::of(runtime, stream) });
    let served = match (Request::new(bytes as u64, route.label()), branch) {
        (_, Some(None)) => {
            captures::count_allocation(bytes as u64);
            // An H100 has refused it as unsafe while many threads were capturing.
            let _relaxed = capture::Relaxed::new(driver);
            return call();
        }
        (None, _) if bytes == 0 => {
            forward::count_allocation();
            Ok(0)
        }
        (None, _) => {
            let card = route.card;
            card.note_refusal(card.default_pool(), bytes as u64);
            Err(Failure::OutOfMemory)
        }
        (Some(request), Some(Some(branch))) => branch.allocate(route.card, request),
        (Some(request), None) => (route.card.allocate(&route.lane, request))
            .inspect(|&block| debug::after_allocation(runtime, block, request.size())),
    };
    let block = match served {
        Ok(block) => block,
        Err(Failure::OutOfMemory) => {
            forward::expect_repeat(bytes, &route.lane.pool);
            return Err(Status::OUT_OF_MEMORY);
        }
        Err(Failure::Unserved(status)) => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                log::warn!(
                    "tallow could not map memory ({status}): such requests go to the driver"
                );
            });
            return by_driver();
        }
    };
    // SAFETY: the caller gave room for an address.
    unsafe { address.write(block) };
    Ok(())
}

/// # Safety
///
/// As for `cuMemAllocFromPoolAsync`.
pub(super) unsafe fn allocate_from(
    pool: usize,
    address: *mut u64,
    bytes: usize,
    stream: usize,
) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuMemAllocFromPoolAsync(address, bytes, pool, stream) };
    // SAFETY: the caller vouches for the stream, and the call writes the address.
    unsafe {
        match streams::device_of(driver, Some(stream)) {
            Ok(device) if driver_pools::is_stood_in_for(driver, pool, device) => {
                allocate(address, bytes, stream)
            }
            _ => match pools::device_of(driver, pool) {
                Some(device) => forward::allocate_on(device, address, bytes, Some(stream), call),
                None => room::with_room(call),
            },
        }
    }
}

/// # Safety
///
/// As for `cuMemFreeAsync`.
#[inline(always)]
pub(super) unsafe fn free(address: u64, stream: usize) -> Outcome {
    if route::to_free(stream, |to| to.card.try_free(&to.lane, address)) {
        return Ok(());
    }
    // SAFETY: the caller's own arguments.
    unsafe { free_slowly(address, stream) }
}

#[cold]
unsafe fn free_slowly(address: u64, stream: usize) -> Outcome {
    let driver = runtime::driver()?;
    let Some((runtime, card)) = card_covering(address) else {
        // SAFETY: the caller vouches for the stream.
        if let Some(outcome) = unsafe { guests::free(address, Some(stream)) } {
            return outcome;
        }
        return forward::free(address, Some(stream), || match address {
            // Frameworks free empty tensors so, on any thread, whatever its context.
            0 if runtime::active().is_some() => Ok(()),
            // SAFETY: the caller's own call.
            _ => unsafe { driver.cuMemFreeAsync(address, stream) },
        });
    };
    // SAFETY: the stream is the caller's, so its capture goes on.
    if unsafe { Branch::of(runtime, stream) }.is_some_and(|branch| branch.try_free(card, address)) {
        return Ok(());
    }
    // SAFETY: the caller vouches for the stream.
    let find_users = || unsafe {
        let mut users = streams::users(driver, stream, card.ordinal() as i32)?;
        users.extend(captures::graphs_using(driver, card, address, Some(stream))?);
        Ok(users)
    };
    // Frameworks leak a block whose free has failed, so it is worth a second try.
    let users: Outcome<Vec<_>> = find_users().or_else(|_: Status| find_users());
    let mut users = users?;
    // SAFETY: the caller vouches for the stream.
    unsafe { debug::before_free(runtime, card, address, Some(stream), &mut users) };
    give_back(card, address, &users)
}

/// # Safety
///
/// As for `cuMemFree`.
pub(super) unsafe fn free_plainly(address: u64) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: no stream is named.
    if let Some(outcome) = unsafe { guests::free(address, None) } {
        return outcome;
    }
    match card_covering(address) {
        // SAFETY: no stream is named.
        Some((runtime, card)) => unsafe {
            let mut users = captures::graphs_using(driver, card, address, None)?;
            debug::before_free(runtime, card, address, None, &mut users);
            give_back(card, address, &users)
        },
        // SAFETY: the caller's own call.
        None => forward::free(address, None, || unsafe { driver.cuMemFree_v2(address) }),
    }
}

/// Frees through the CUDA runtime, by `call`, unless the block is tallow's.
///
/// # Safety
///
/// As for `cudaFreeAsync`, or `cudaFree` if there is no stream.
pub(super) unsafe fn free_for_runtime(
    address: u64,
    stream: Option<usize>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    if runtime::is_forked() {
        return call();
    }
    if card_covering(address).is_none() && !guests::has(address) {
        return forward::free(address, stream, call);
    }
    // SAFETY: the caller's own arguments.
    unsafe { stream.map_or_else(|| free_plainly(address), |stream| free(address, stream)) }
}

fn card_covering(address: u64) -> Option<(&'static Runtime, &'static Card)> {
    let runtime = runtime::active()?;
    Some((runtime, runtime.card_covering(address)?))
}

fn give_back(card: &Card, address: u64, users: &[std::sync::Arc<Timeline>]) -> Outcome {
    if card.free_awake_or_asleep(address, users) {
        return Ok(());
    }
    log::error!("no live block starts at {address:#x}: it was freed twice, or never allocated");
    Err(Status::INVALID_VALUE)
}
