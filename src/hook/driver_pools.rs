//! The driver's own pools. tallow stands in for each device's default pool, and for no other.
//!
//! The default pool's release threshold is stored and read back, but not obeyed. It starts at 0,
//! and programs restore the value that they have read: obeying that would end all caching. It
//! only decides what `cuMemGetInfo` shows.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::{
    CUmemAllocationType, CUmemLocationType, CUmemPool_attribute as Attribute,
};

use super::{route, runtime};
use crate::backend::Outcome;
use crate::backend::cuda::{Driver, MAX_DEVICES, pools};
use crate::pool::{Card, Patience};

const RESERVED: u32 = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as u32;
const RESERVED_PEAK: u32 = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as u32;
const USED: u32 = Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT as u32;
const USED_PEAK: u32 = Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH as u32;
/// The driver's pool takes memory, and gives it back, in steps of this size.
const POOL_STEP: u64 = 32 << 20;

/// For each device, the pool of its own that the program has made current, or 0.
static OWN_POOLS: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];

/// For each device, the bytes that the driver's default pool would have kept at the last wait.
static KEPT: [AtomicU64; MAX_DEVICES] = [const { AtomicU64::new(0) }; MAX_DEVICES];

pub(super) fn has_own_pool(device: i32) -> bool {
    OWN_POOLS
        .get(device as usize)
        .is_some_and(|pool| pool.load(Relaxed) != 0)
}

/// Whether `pool` is where tallow stands when it serves `device`.
pub(super) fn is_stood_in_for(driver: &Driver, pool: usize, device: i32) -> bool {
    !has_own_pool(device) && driver.default_pool(device) == Ok(pool)
}

/// The device that `location` names, if memory of this `kind` there is ordinary device memory.
///
/// # Safety
///
/// `location` must be null or point to a `CUmemLocation`.
pub(super) unsafe fn device_at(location: *const c_void, kind: u32) -> Option<i32> {
    // SAFETY: a location is these two words in every version of CUDA.
    let &[place, device] = unsafe { location.cast::<[i32; 2]>().as_ref() }?;
    let is_on_device = place == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    (is_on_device && kind == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32)
        .then_some(device)
}

/// # Safety
///
/// `properties` must be those that `pool` has just been created with.
pub(super) unsafe fn note_created(pool: usize, properties: *const c_void) {
    // SAFETY: they begin with the kind of memory, the kinds of handles, and the location.
    let device = unsafe { device_at(properties.byte_add(8), *properties.cast()) };
    if let Some(device) = device {
        pools::note_created(pool, device);
    }
}

/// Makes `call`, which makes `pool` the current one, of `device` if it is a device's.
pub(super) fn set_current(
    device: Option<i32>,
    pool: usize,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let driver = runtime::driver()?;
    let default = device
        .map(|device| driver.default_pool(device))
        .transpose()?;
    call()?;
    if let Some(own) = device.and_then(|device| OWN_POOLS.get(device as usize)) {
        own.store(if default == Some(pool) { 0 } else { pool }, Relaxed);
        route::invalidate();
    }
    Ok(())
}

/// Makes `call`, which destroys `pool`.
pub(super) fn destroy(pool: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    runtime::driver()?;
    pools::forget(pool);
    call()?;
    // Its device goes back to the default pool.
    for own in &OWN_POOLS {
        let _ = own.compare_exchange(pool, 0, Relaxed, Relaxed);
    }
    Ok(())
}

/// To be called after a wait at which the driver would apply its pool's release threshold.
pub(super) fn after_wait(driver: &Driver, card: &Card) {
    keep_at_most(card, || {
        let pool = driver.default_pool(card.ordinal() as i32);
        let read = |pool| driver.pool_bytes(pool, Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
        pool.and_then(read).unwrap_or(0)
    });
}

fn keep_at_most(card: &Card, bytes: impl FnOnce() -> u64) {
    let kept = &KEPT[card.ordinal()];
    let held = card.take_recent_peak().max(kept.load(Relaxed));
    kept.store(held.min(bytes()), Relaxed);
}

/// Answers as the driver would if its own pool had served the program, within the limit. Servers
/// measure a step so, and then give the rest of the card to their caches.
///
/// # Safety
///
/// As for `cuMemGetInfo`.
pub(super) unsafe fn memory_info(free: *mut usize, total: *mut usize) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    unsafe { driver.cuMemGetInfo_v2(free, total) }?;
    let Some(runtime) = runtime::active() else {
        return Ok(());
    };
    let card = &runtime.gpu(driver.current_device()?)?.card;
    // SAFETY: the driver has just written to those that are not null.
    let (free, total) = unsafe { (free.as_mut(), total.as_mut()) };
    if let Some(free) = free {
        let held = card.recent_peak().max(KEPT[card.ordinal()].load(Relaxed));
        let released = card.stats(None).reserved.current.saturating_sub(held);
        let mut idle = released.min(card.finished_bytes());
        if card.abilities().addresses.is_none() {
            // Such pages go back to the driver's pool first.
            idle -= idle % POOL_STEP;
        }
        *free = card.available_with(*free as u64, idle) as usize;
    }
    if let Some(total) = total {
        *total = card.limit().min(*total as u64) as usize;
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
        keep_at_most(card, || keep as u64);
        card.trim_leaving(keep as u64, Patience::Brief).map(drop)
    })
}

/// # Safety
///
/// As for `cuMemPoolGetAttribute`.
pub(super) unsafe fn get_attribute(pool: usize, attribute: u32, value: *mut c_void) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe { runtime::driver()?.cuMemPoolGetAttribute(pool, attribute, value) }?;
    let Some(card) = card_behind(pool) else {
        return Ok(());
    };
    let stats = card.stats(None);
    let (bytes, in_pages) = match attribute {
        RESERVED => (stats.reserved.current, stats.reserved.current),
        RESERVED_PEAK => (stats.reserved.peak, stats.reserved.peak),
        USED => (stats.requested.current, stats.reserved.current),
        USED_PEAK => (stats.requested.peak, stats.reserved.peak),
        _ => return Ok(()),
    };
    // Pages that cannot be mapped come from that pool, so the driver has counted them.
    let counted = if card.abilities().addresses.is_none() {
        in_pages
    } else {
        0
    };
    // SAFETY: for these attributes the driver has just written a `u64`.
    let value = unsafe { &mut *value.cast::<u64>() };
    *value = value.saturating_sub(counted) + bytes;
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
