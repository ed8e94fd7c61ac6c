//! The driver's memory pools: each device's default one, and those that the program has created.

#![allow(unsafe_code)]

use std::collections::BTreeMap;

use cudarc::driver::sys::CUmemPool_attribute as Attribute;

use super::Driver;
use crate::backend::Outcome;
use crate::sync::{Mutex, Rank};

/// The device of each pool that the program has created.
static CREATED: Mutex<BTreeMap<usize, i32>> = Mutex::new(Rank::Leaf, BTreeMap::new());

pub(crate) fn note_created(pool: usize, device: i32) {
    CREATED.lock().insert(pool, device);
}

/// To be called before `pool` is destroyed.
pub(crate) fn forget(pool: usize) {
    CREATED.lock().remove(&pool);
}

/// The device whose memory `pool` has, if that is known.
pub(crate) fn device_of(driver: &Driver, pool: usize) -> Option<i32> {
    let created = CREATED.lock().get(&pool).copied();
    let is_its_default = |&device: &i32| driver.default_pool(device) == Ok(pool);
    created.or_else(|| (0..driver.device_count().ok()? as i32).find(is_its_default))
}

/// Has every pool of `device` give back what it holds idle.
pub(super) fn trim_all(driver: &Driver, device: i32) -> Outcome {
    let created = CREATED.lock();
    let own = created.iter().filter(|&(_, &of)| of == device);
    let mut pools = own
        .map(|(&pool, _)| pool)
        .chain([driver.default_pool(device)?]);
    // SAFETY: the lock keeps the pools from being destroyed, and a trim keeps what is in use.
    pools.try_for_each(|pool| unsafe { driver.cuMemPoolTrimTo(pool, 0) })
}

/// What the default pool of `device` has taken and not handed out.
pub(super) fn spare_bytes(driver: &Driver, device: i32) -> Outcome<u64> {
    let pool = driver.default_pool(device)?;
    let reserved = driver.pool_bytes(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    let used = driver.pool_bytes(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    Ok(reserved.saturating_sub(used))
}
