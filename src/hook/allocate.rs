//! Stream-ordered allocation and free.

#![allow(unsafe_code)]

use std::sync::Once;

use super::{captures, forward, observe, route, runtime, streams};
use crate::backend::cuda::{LEGACY_STREAM, capture};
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
    let by_driver = || unsafe { forward::allocate(runtime, address, bytes, Some(stream), call) };
    let Some(route) = route::find(runtime, stream) else {
        return by_driver();
    };
    if route.may_be_capturing
        && stream != LEGACY_STREAM
        // SAFETY: the caller vouches for the stream.
        && unsafe { capture::is_capturing(driver, stream) }
    {
        captures::count_allocation(bytes as u64);
        return call();
    }

    let block = if bytes == 0 {
        forward::count_allocation();
        0
    } else {
        let Some(request) = Request::new(bytes as u64, route.label()) else {
            route
                .card
                .note_refusal(route.card.default_pool(), bytes as u64);
            return Err(Status::OUT_OF_MEMORY);
        };
        match route.card.allocate(&route.lane, request) {
            Ok(block) => block,
            Err(Failure::OutOfMemory) => return Err(Status::OUT_OF_MEMORY),
            Err(Failure::Unserved(status)) => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    log::warn!(
                        "tallow could not map memory ({status}): such requests go to the driver"
                    );
                });
                return by_driver();
            }
        }
    };
    // SAFETY: the caller gave room for an address.
    unsafe { address.write(block) };
    Ok(())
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
    let Some(card) = card_covering(address) else {
        // SAFETY: the caller's own call.
        return forward::free(address, Some(stream), || unsafe {
            driver.cuMemFreeAsync(address, stream)
        });
    };
    // SAFETY: the caller vouches for the stream.
    let find_users = || unsafe {
        let mut users = streams::users(driver, stream, card.ordinal() as i32)?;
        users.extend(captures::graphs_using(driver, card, address, Some(stream))?);
        Ok(users)
    };
    // Frameworks leak a block whose free has failed, so it is worth a second try.
    let users: Outcome<Vec<_>> = find_users().or_else(|_: Status| find_users());
    give_back(card, address, &users?)
}

/// # Safety
///
/// As for `cuMemFree`.
pub(super) unsafe fn free_plainly(address: u64) -> Outcome {
    let driver = runtime::driver()?;
    match card_covering(address) {
        // SAFETY: no stream is named.
        Some(card) => give_back(card, address, &unsafe {
            captures::graphs_using(driver, card, address, None)
        }?),
        // SAFETY: the caller's own call.
        None => forward::free(address, None, || unsafe { driver.cuMemFree_v2(address) }),
    }
}

fn card_covering(address: u64) -> Option<&'static Card> {
    runtime::active()?.card_covering(address)
}

fn give_back(card: &Card, address: u64, users: &[std::sync::Arc<Timeline>]) -> Outcome {
    if card.free_awake_or_asleep(address, users) {
        return Ok(());
    }
    log::error!("no live block starts at {address:#x}: it was freed twice, or never allocated");
    Err(Status::INVALID_VALUE)
}
