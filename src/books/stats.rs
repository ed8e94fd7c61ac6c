//! The figures that users read. The words are PyTorch's wherever they mean the same.

use std::fmt;
use std::time::Duration;

use crate::Bytes;

/// A number of bytes now, and the most that it has been since the peaks were reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Gauge {
    /// Now.
    pub current: u64,
    /// The most so far. It is exact unless threads allocate at once at a very high rate; it may then
    /// miss a moment at which several of them were high together.
    pub peak: u64,
}

/// How often memory was reused, and what it cost when it could not be. All are running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Reuse {
    /// Allocations that needed no memory call to the driver.
    pub hits: u64,
    /// Allocations for which pages were created or moved.
    pub misses: u64,
    /// The bytes that hits were given.
    pub bytes_reused: u64,
    /// Calls that created, mapped, granted, unmapped or released pages.
    pub driver_calls: u64,
    /// Pages taken from the driver.
    pub pages_created: u64,
    /// Idle pages mapped at a new address to make room for a block.
    pub pages_moved: u64,
    /// Pages given back to the driver.
    pub pages_released: u64,
    /// Times that a stream was made to wait for another one's memory.
    pub stream_waits: u64,
}

impl Reuse {
    /// The share of allocations that were hits, from 0 to 1, if there were any.
    pub fn hit_rate(&self) -> Option<f64> {
        let allocations = self.hits + self.misses;
        (allocations > 0).then(|| self.hits as f64 / allocations as f64)
    }
}

/// What tallow holds on a device, or in one pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The bytes that live blocks were asked to have.
    pub requested: Gauge,
    /// The bytes of live blocks, each rounded up to a multiple of 512.
    pub allocated: Gauge,
    /// The bytes taken from the driver.
    pub reserved: Gauge,
    /// Reserved but not allocated.
    pub cached: Gauge,
    /// The bytes of sleeping blocks. They count as neither allocated nor reserved.
    pub asleep: u64,
    /// The bytes of live blocks that overflowed to host memory, which no other figure counts.
    /// They belong to no pool.
    pub overflow: Gauge,
    /// How many of the program's [`Layers`](crate::Layers) stay on the card.
    pub layers_resident: u64,
    /// How many are brought to it for each use. Their bytes count as asleep.
    pub layers_streaming: u64,
    /// The bytes that were copied to the card for those so far.
    pub bytes_streamed: u64,
    /// Blocks handed out so far.
    pub allocations: u64,
    /// The bytes of those blocks.
    pub bytes_allocated: u64,
    /// Blocks freed so far.
    pub frees: u64,
    /// Allocations that failed for lack of memory.
    pub failures: u64,
    /// Hits, misses and driver work.
    pub reuse: Reuse,
    /// The longest that one miss took since the peaks were reset.
    pub longest_miss: Duration,
}

/// A device's memory as a whole, and tallow's part in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The device's memory.
    pub total: u64,
    /// What no process has taken, by the driver's count. tallow's cache counts as taken.
    pub free: u64,
    /// What this process can still allocate: the free memory and tallow's idle pages, within the
    /// limit.
    pub available: u64,
    /// As in [`Stats`].
    pub requested: Gauge,
    /// As in [`Stats`].
    pub allocated: Gauge,
    /// As in [`Stats`].
    pub reserved: Gauge,
    /// As in [`Stats`].
    pub cached: Gauge,
}

/// Every reserved byte, by what it is doing. The other five add up to `reserved` exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Breakdown {
    /// The bytes in tallow's pages.
    pub reserved: u64,
    /// The bytes that live blocks were asked to have.
    pub live: u64,
    /// What live blocks have beyond that, since sizes are rounded up to a multiple of 512.
    pub rounding: u64,
    /// Free, but on pages that live blocks use in part. Only blocks that fit the gaps can have it.
    pub stranded: u64,
    /// Freed, but another stream or a graph may still be using it.
    pub waiting: u64,
    /// In pages that no block uses. They can move to wherever they are needed.
    pub idle: u64,
}

impl Breakdown {
    /// Reserved, and in no live block.
    pub fn cached(&self) -> u64 {
        self.stranded + self.waiting + self.idle
    }
}

/// An allocation that cannot be served as things stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Shortage {
    /// The device's ordinal.
    pub device: usize,
    /// The name of the pool that was asked. Once the names of all pools that have run short come
    /// to 1 MiB, it is empty for new ones.
    pub pool: &'static str,
    /// The bytes asked for.
    pub requested: u64,
    /// The bytes that could be had.
    pub available: u64,
}

fn write_gauges(f: &mut fmt::Formatter<'_>, gauges: [Gauge; 4]) -> fmt::Result {
    write!(f, "{:<10} {:>11} {:>11}", "", "now", "peak")?;
    for (name, gauge) in ["requested", "allocated", "reserved", "cached"]
        .iter()
        .zip(gauges)
    {
        let (current, peak) = (Bytes(gauge.current), Bytes(gauge.peak));
        write!(f, "\n{name:<10} {current:>11} {peak:>11}")?;
    }
    Ok(())
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_gauges(
            f,
            [self.requested, self.allocated, self.reserved, self.cached],
        )?;
        if self.overflow.peak > 0 {
            let (current, peak) = (Bytes(self.overflow.current), Bytes(self.overflow.peak));
            write!(f, "\n{:<10} {current:>11} {peak:>11}", "overflow")?;
        }
        if self.asleep > 0 {
            write!(f, "\n{:<10} {:>11}", "asleep", Bytes(self.asleep))?;
        }
        let (resident, streaming) = (self.layers_resident, self.layers_streaming);
        if resident + streaming > 0 {
            let streamed = Bytes(self.bytes_streamed);
            write!(
                f,
                "\nlayers resident: {resident}, streaming: {streaming}, streamed: {streamed}"
            )?;
        }
        write!(f, "\n{}", self.reuse)
    }
}

impl fmt::Display for Reuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hits: {}", self.hits)?;
        if let Some(rate) = self.hit_rate() {
            write!(f, " ({:.2}%)", rate * 100.0)?;
        }
        write!(
            f,
            ", misses: {}, reused: {}, driver calls: {}, pages moved: {}",
            self.misses,
            Bytes(self.bytes_reused),
            self.driver_calls,
            self.pages_moved
        )
    }
}

impl fmt::Display for MemoryInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [total, free, available] = [self.total, self.free, self.available].map(Bytes);
        writeln!(f, "total: {total}, free: {free}, available: {available}")?;
        write_gauges(
            f,
            [self.requested, self.allocated, self.reserved, self.cached],
        )
    }
}
