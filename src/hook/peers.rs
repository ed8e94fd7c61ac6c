//! A program's requests that one GPU may touch another's memory.

#![allow(unsafe_code)]

use std::ffi::c_void;

use cudarc::driver::sys::CUmemLocationType;

use super::{contexts, runtime};
use crate::backend::cuda::{Access, peers};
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
    unsafe { driver.cuCtxEnablePeerAccess(context, flags) }?;
    let open = || {
        let owner = contexts::find(driver, context)?.ok_or(Status::INVALID_CONTEXT)?;
        admit(owner.device(), driver.current_device()?)
    };
    if runtime::active().is_some()
        && let Err(status) = open()
    {
        log::warn!("peer access does not reach tallow's blocks: {status}");
    }
    Ok(())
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
