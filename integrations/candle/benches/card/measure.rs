//! One run of one model under one allocator.

#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hasher};
use std::time::{Duration, Instant};

use candle_core::Device;
use candle_core::cuda::cudarc::driver::sys::{CUmemPool_attribute, CUmemoryPool};
use candle_core::cuda::cudarc::driver::{CudaContext, sys};
use serde::{Deserialize, Serialize};

use crate::workloads::Model;

/// Enough to load the kernels. An allocator that is still growing after these pays for it.
const UNTIMED_STEPS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Allocator {
    /// candle as it comes, on the driver's pool
    Stock,
    /// The same, with a pool that never shrinks and with cudarc's event tracking off
    Tuned,
    /// tallow, with whatever TALLOW_CONF says
    Tallow,
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub allocator: Allocator,
    pub load: Duration,
    pub steps: Vec<Duration>,
    pub tokens: usize,
    /// The most memory that the allocator held, loading included.
    pub peak_reserved: u64,
    /// Only tallow has these.
    pub misses: Option<Misses>,
    /// A hash of every output.
    pub digest: u64,
}

/// tallow's slow path during the timed steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Misses {
    pub pages_moved: u64,
    /// The longest that one allocation took, whether it moved pages or grew the pool.
    pub worst_stall: Duration,
}

pub fn card_name() -> anyhow::Result<String> {
    Ok(CudaContext::new(0)?.name()?)
}

pub fn run(model: Model, allocator: Allocator, steps: u32) -> anyhow::Result<Measurement> {
    let uses_tallow = allocator == Allocator::Tallow;
    let tallow = uses_tallow.then(|| tallow_candle::Device::new_cuda(0));
    let tallow = tallow.transpose()?;
    let device = match &tallow {
        Some(device) => Device::clone(device),
        None => Device::new_cuda(0)?,
    };
    if allocator == Allocator::Tuned {
        tune(&device)?;
    }

    let start = Instant::now();
    let mut workload = model.load(&device)?;
    device.synchronize()?;
    let load = start.elapsed();
    for _ in 0..UNTIMED_STEPS {
        workload.step()?;
    }
    let warm = tallow.as_ref().map(|device| {
        let stats = device.stats();
        device.reset_peaks();
        stats
    });

    let (mut times, mut tokens, mut digest) = (Vec::new(), 0, DefaultHasher::new());
    for _ in 0..steps {
        let start = Instant::now();
        let step = workload.step()?;
        times.push(start.elapsed());
        tokens += step.tokens;
        (step.output.iter()).for_each(|value| digest.write_u32(value.to_bits()));
    }

    let (peak_reserved, misses) = match warm.zip(tallow.map(|device| device.stats())) {
        Some((warm, end)) => (
            end.reserved.peak.max(warm.reserved.peak),
            Some(Misses {
                pages_moved: end.reuse.pages_moved - warm.reuse.pages_moved,
                worst_stall: end.longest_miss,
            }),
        ),
        None => (driver_pool_peak()?, None),
    };
    Ok(Measurement {
        allocator,
        load,
        steps: times,
        tokens,
        peak_reserved,
        misses,
        digest: digest.finish(),
    })
}

/// The best that a user can do without another allocator.
fn tune(device: &Device) -> anyhow::Result<()> {
    // SAFETY: each thread keeps to one stream, and threads share only weights that are complete.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut never = u64::MAX;
    // SAFETY: the pool is the driver's, and this attribute is a `u64`.
    unsafe { sys::cuMemPoolSetAttribute(driver_pool()?, attribute, (&raw mut never).cast()) }
        .result()?;
    Ok(())
}

fn driver_pool_peak() -> anyhow::Result<u64> {
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    let mut peak = 0u64;
    // SAFETY: the pool is the driver's, and this attribute is a `u64`.
    unsafe { sys::cuMemPoolGetAttribute(driver_pool()?, attribute, (&raw mut peak).cast()) }
        .result()?;
    Ok(peak)
}

fn driver_pool() -> anyhow::Result<CUmemoryPool> {
    let mut pool = std::ptr::null_mut();
    // SAFETY: `pool` is valid for the write.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, 0) }.result()?;
    Ok(pool)
}
