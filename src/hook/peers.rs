//! A program's requests that one GPU may touch another's memory, and its copies between GPUs.

#![allow(unsafe_code)]

use std::ffi::c_void;

use cudarc::driver::sys::{CUmemLocationType, CUmemorytype, CUpointer_attribute as Attribute};

use super::{contexts, runtime, streams};
use crate::backend::cuda::{Access, Driver, output, peers};
use crate::backend::{Outcome, Status};
use crate::safeguard::Safeguard;

/// # Safety
///
/// As for `cuMemPoolSetAccess`.
pub(super) unsafe fn set_pool_access(pool: usize, changes: *const c_void, count: usize) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    unsafe { driver.cuMemPoolSetAccess(pool, changes.cast(), count) }?;
    if runtime::active().is_none() || count == 0 {
        return Ok(());
    }
    // SAFETY: the driver has just read as many.
    let changes = unsafe { std::slice::from_raw_parts(changes.cast::<Access>(), count) };
    for device in 0..driver.device_count()? as i32 {
        if driver.default_pool(device)? == pool {
            let is_peer = |change: &&Access| {
                change.kind == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32
                    && change.device != device
                    && change.flags != 0
            };
            let mut peers = changes.iter().filter(is_peer);
            return peers.try_for_each(|peer| admit(device, peer.device));
        }
    }
    Ok(())
}

/// By the driver's rules this opens only plain allocations. But a plain copy between cards works
/// on the driver's pool and not on mapped pages, and programs that copy so make this call first.
///
/// # Safety
///
/// As for `cuCtxEnablePeerAccess`.
pub(super) unsafe fn enable(context: usize, flags: u32) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    let outcome = unsafe { driver.cuCtxEnablePeerAccess(context, flags) };
    if !matches!(outcome, Ok(()) | Err(Status::PEER_ACCESS_ALREADY_ENABLED)) {
        return outcome;
    }
    let open = || {
        let owner = contexts::find(driver, context)?.ok_or(Status::INVALID_CONTEXT)?;
        admit(owner.device(), driver.current_device()?)
    };
    if runtime::active().is_some()
        && let Err(status) = open()
    {
        log::warn!("peer access does not reach tallow's blocks: {status}");
    }
    outcome
}

/// Makes `call`, which copies on `stream`. Between cards that cannot reach each other's pages the
/// driver copies only if it is told their contexts, so there that is done instead.
///
/// # Safety
///
/// As for `cuMemcpyAsync`.
pub(super) unsafe fn copy(
    to: u64,
    from: u64,
    bytes: usize,
    stream: usize,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let Some(runtime) = runtime::active() else {
        return call();
    };
    let driver = runtime.driver;
    let contexts = || {
        let cards = [to, from].map(|address| runtime.card_covering(address));
        let cards = cards.map(|card| card.map(|card| card.ordinal() as i32));
        cards.iter().flatten().next()?;
        // SAFETY: the caller vouches for the stream.
        let copier = unsafe { streams::device_of(driver, Some(stream)) }.ok()?;
        let is_closed = |&card: &i32| card != copier && !peers::of(card).contains(&copier);
        cards.into_iter().flatten().find(is_closed)?;
        let context = |address, card: Option<i32>| {
            let device = card.or_else(|| device_at(driver, address))?;
            let known = contexts::on_device(device)
                .first()
                .map(|context| context.handle());
            known.or_else(|| attribute(driver, address, Attribute::CU_POINTER_ATTRIBUTE_CONTEXT))
        };
        Some((context(to, cards[0])?, context(from, cards[1])?))
    };
    match contexts() {
        // SAFETY: the caller's own copy, with a context of each end's device.
        Some((to_context, from_context)) => unsafe {
            driver.cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream)
        },
        None => call(),
    }
}

/// `None` for host memory.
fn device_at(driver: &Driver, address: u64) -> Option<i32> {
    let kind = attribute(driver, address, Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)?;
    let device = attribute(
        driver,
        address,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    )?;
    (kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as usize).then_some(device as i32)
}

/// `attribute` must be no larger than a word.
fn attribute(driver: &Driver, address: u64, attribute: Attribute) -> Option<usize> {
    // SAFETY: the call takes any address, and writes at most a word, low bytes first.
    output(|out: *mut usize| unsafe {
        driver.cuPointerGetAttribute(out.cast(), attribute as u32, address)
    })
    .ok()
}

fn admit(device: i32, peer: i32) -> Outcome {
    peers::admit(device, peer, || {
        let gpu = runtime::active().and_then(|runtime| runtime.opened_gpu(device));
        let Some(gpu) = gpu.filter(|_| Safeguard::EarlierMappings.is_on()) else {
            return Ok(());
        };
        let mut cards = std::iter::once(&gpu.card).chain(gpu.card.overflow());
        cards.try_for_each(|card| card.grant_anew())
    })
}
