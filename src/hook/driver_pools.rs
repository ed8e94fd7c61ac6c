//! The driver's own pools. tallow stands in for each device's default pool, and for no other.
//!
//! The default pool's release threshold is stored and read back, but not obeyed. It starts at 0,
//! and programs restore the value that they have read: obeying that would end all caching.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::CUmemPool_attribute as Attribute;

use super::route;
use super::runtime::{self, MAX_DEVICES};
use crate::backend::Outcome;
use crate::pool::{Card, Patience};

const RESERVED: u32 = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as u32;
const RESERVED_PEAK: u32 = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as u32;
const USED: u32 = Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT as u32;
const USED_PEAK: u32 = Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH as u32;

/// For each device, the pool of its own that the program has made current, or 0.
static OWN_POOLS: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];

pub(super) fn has_own_pool(device: i32) -> bool {
    OWN_POOLS
        .get(device as usize)
        .is_some_and(|pool| pool.load(Relaxed) != 0)
}

/// # Safety
///
/// As for `cuDeviceSetMemPool`.
pub(super) unsafe fn set_current(device: i32, pool: usize) -> Outcome {
    let driver = runtime::driver()?;
    let is_default = driver.default_pool(device)? == pool;
    // SAFETY: the caller's own call.
    unsafe { driver.cuDeviceSetMemPool(device, pool) }?;
    if let Some(own) = OWN_POOLS.get(device as usize) {
        own.store(if is_default { 0 } else { pool }, Relaxed);
        route::invalidate();
    }
    Ok(())
}

/// # Safety
///
/// As for `cuMemPoolDestroy`.
pub(super) unsafe fn destroy(pool: usize) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe { runtime::driver()?.cuMemPoolDestroy(pool) }?;
    // Its device goes back to the default pool.
    for own in &OWN_POOLS {
        let _ = own.compare_exchange(pool, 0, Relaxed, Relaxed);
    }
    Ok(())
}

/// # Safety
///
/// As for `cuMemPoolTrimTo`.
pub(super) unsafe fn trim(pool: usize, keep: usize) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe { runtime::driver()?.cuMemPoolTrimTo(pool, keep) }?;
    card_behind(pool).map_or(Ok(()), |card| {
        card.trim_leaving(keep as u64, Patience::Brief).map(drop)
    })
}

/// # Safety
///
/// As for `cuMemPoolGetAttribute`.
pub(super) unsafe fn get_attribute(pool: usize, attribute: u32, value: *mut c_void) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe { runtime::driver()?.cuMemPoolGetAttribute(pool, attribute, value) }?;
    let Some(stats) = card_behind(pool).map(|card| card.stats(None)) else {
        return Ok(());
    };
    let bytes = match attribute {
        RESERVED => stats.reserved.current,
        RESERVED_PEAK => stats.reserved.peak,
        USED => stats.requested.current,
        USED_PEAK => stats.requested.peak,
        _ => return Ok(()),
    };
    // SAFETY: for these attributes the driver has just written a `u64`.
    unsafe { *value.cast::<u64>() += bytes };
    Ok(())
}

/// # Safety
///
/// As for `cuMemPoolSetAttribute`.
pub(super) unsafe fn set_attribute(pool: usize, attribute: u32, value: *mut c_void) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe { runtime::driver()?.cuMemPoolSetAttribute(pool, attribute, value) }?;
    match (attribute, card_behind(pool)) {
        (RESERVED_PEAK, Some(card)) => card.reset_reserved_peak(None),
        (USED_PEAK, Some(card)) => card.reset_block_peaks(None),
        _ => {}
    }
    Ok(())
}

/// The card that stands in for `pool`.
pub(super) fn card_behind(pool: usize) -> Option<&'static Card> {
    let runtime = runtime::active()?;
    let mut cards = runtime.opened_gpus().map(|gpu| &gpu.card);
    cards.find(|card| runtime.driver.default_pool(card.ordinal() as i32) == Ok(pool))
}
