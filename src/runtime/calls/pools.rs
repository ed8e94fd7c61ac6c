//! The calls on the driver's own pools. tallow stands in for each device's default pool.
//!
//! That pool's release threshold is stored and read back, but not obeyed. It starts at 0, and
//! programs restore the value that they have read: obeying that would end all caching. It only
//! decides what `cuMemGetInfo` shows, and what stays of a cache that has long been idle.

use cudarc::driver::sys::CUmemPool_attribute as Attribute;

use crate::backend::Outcome;
use crate::backend::cuda::pools;
use crate::card::Card;
use crate::order::Wait;
use crate::runtime::{Runtime, serving};

const RESERVED: u32 = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as u32;
const RESERVED_PEAK: u32 = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as u32;
const USED: u32 = Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT as u32;
const USED_PEAK: u32 = Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH as u32;
/// The driver's pool takes memory, and gives it back, in steps of this size.
const POOL_STEP: u64 = 32 << 20;

/// Makes `call`, which makes `pool` the current one, of `device` if it is a device's.
pub(crate) fn set_current(
    device: Option<i32>,
    pool: usize,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let runtime = Runtime::get()?;
    let Some(device) = device else {
        return call();
    };
    let is_own = runtime.driver.default_pool(device)? != pool;
    call().map(|()| (runtime.driver_pools).set_current(device, is_own.then_some(pool)))
}

/// Makes `call`, which destroys `pool`.
pub(crate) fn destroy(pool: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    pools::forget(pool);
    call().map(|()| runtime.driver_pools.forget(pool))
}

/// To be called after the driver has trimmed `pool` to `keep` bytes.
pub(crate) fn trim(pool: usize, keep: u64) -> Outcome {
    let Some(card) = card_behind(pool) else {
        return Ok(());
    };
    Runtime::get()?.driver_pools.would_keep(card, keep);
    (card.supply().trim_leaving(None, keep, Wait::Briefly)).map(drop)
}

/// To be called after a wait at which the driver would have trimmed its pool.
pub(super) fn apply_release_threshold(runtime: &Runtime, card: &Card) {
    let threshold = runtime.driver.release_threshold(card.ordinal() as i32);
    runtime
        .driver_pools
        .would_keep(card, threshold.unwrap_or(0));
}

/// Turns what the driver says is free, and its total, into what it would say if its own pool had
/// served the program, within the limit. Servers measure a step so, and then give the rest of the
/// card to their caches.
pub(crate) fn correct_memory_info(free: Option<&mut usize>, total: Option<&mut usize>) -> Outcome {
    let (runtime, Some(gpus)) = (Runtime::get()?, serving()) else {
        return Ok(());
    };
    let card = gpus.open(runtime.driver.current_device()?)?.card();
    if let Some(free) = free {
        let held = runtime.driver_pools.would_hold(card);
        let released = card.lanes().reserved(None).saturating_sub(held);
        let mut idle = released.min(card.supply().finished_bytes());
        if !card.properties().can_map() {
            // Such pages go back to the driver's pool first.
            idle -= idle % POOL_STEP;
        }
        *free = card.supply().available_with(*free as u64, idle) as usize;
    }
    if let Some(total) = total {
        *total = card.supply().limit().bytes().min(*total as u64) as usize;
    }
    Ok(())
}

/// What turns the driver's value of `attribute` into the true one, if that is a number of bytes.
pub(crate) fn correction(pool: usize, attribute: u32) -> Option<impl FnOnce(u64) -> u64> {
    let card = card_behind(pool)?;
    let stats = card.stats(None);
    let (bytes, in_pages) = match attribute {
        RESERVED => (stats.reserved.current, stats.reserved.current),
        RESERVED_PEAK => (stats.reserved.peak, stats.reserved.peak),
        USED => (stats.requested.current, stats.reserved.current),
        USED_PEAK => (stats.requested.peak, stats.reserved.peak),
        _ => return None,
    };
    // Pages that cannot be mapped come from that pool, so the driver has counted them.
    let counted = in_pages * u64::from(!card.properties().can_map());
    Some(move |value: u64| value.saturating_sub(counted) + bytes)
}

/// To be called after the driver has set `attribute` of `pool`.
pub(crate) fn note_attribute_set(pool: usize, attribute: u32) {
    match (attribute, card_behind(pool)) {
        (RESERVED_PEAK, Some(card)) => card.reset_reserved_peak(None),
        (USED_PEAK, Some(card)) => card.reset_block_peaks(None),
        _ => {}
    }
}

/// The card that stands in for `pool`.
fn card_behind(pool: usize) -> Option<&'static Card> {
    let gpus = serving()?;
    (gpus.cards()).find(|card| gpus.driver().default_pool(card.ordinal() as i32) == Ok(pool))
}
