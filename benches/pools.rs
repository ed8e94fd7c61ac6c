//! Times a hit and its free inside `with_pool` and outside, and fails if inside costs 10% more.
//!
//! It calls the entry points, on the simulated driver, which a hit asks only for the current
//! context. Both sides are timed in turn by the thread's processor time, and the median of the
//! rounds' ratios counts, so that a busy machine disturbs both alike.

#![allow(unsafe_code)]

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use tallow::__private::entries::{cuMemAllocAsync, cuMemFreeAsync};
use tallow_sim::cuda::Stream;
use tallow_sim::{Settings, Sim};

const SIZES: [usize; 8] = [
    512,
    16 << 10,
    4 << 20,
    100,
    1 << 20,
    22 << 20,
    8 << 10,
    3 << 20,
];
const TURNS: u32 = 2_000;
const ROUNDS: usize = 101;
/// The thread has used them all, so it has to find its way among them.
const POOLS: usize = 8;
const TARGET: f64 = 1.10;

fn thread_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The nanoseconds that each of `count` things took, when `work` did them all.
fn time(count: u32, work: impl FnOnce()) -> f64 {
    let start = thread_time();
    work();
    (thread_time() - start).as_nanos() as f64 / f64::from(count)
}

fn time_hits(Stream(stream): Stream) -> f64 {
    let turn = |_| {
        let mut blocks = [0; SIZES.len()];
        for (block, size) in blocks.iter_mut().zip(SIZES) {
            // SAFETY: the stream is valid, and there is room for an address.
            assert_eq!(unsafe { cuMemAllocAsync(block, size, stream) }, 0);
        }
        for block in blocks {
            // SAFETY: the block is live, and nothing uses it.
            assert_eq!(unsafe { cuMemFreeAsync(block, stream) }, 0);
        }
    };
    time(TURNS * SIZES.len() as u32, || (0..TURNS).for_each(turn))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let sim = Sim::load(&Settings::new().contents(false).watch_blocks(false))?;
    let device = tallow::device(0)?;
    sim.cuda().bind(0)?;
    let hits = || time_hits(Stream::PER_THREAD);

    let pools: Vec<_> = (0..POOLS).map(|_| device.create_pool("pool")).collect();
    let round = |index: usize| {
        device
            .with_pool(&pools[index % POOLS], hits)
            .map(|inside| (inside, hits()))
    };
    (0..POOLS).try_for_each(|index| round(index).map(drop))?;

    let misses = device.stats().reuse.misses;
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>, _>>()?;
    assert_eq!(device.stats().reuse.misses, misses, "only hits are timed");
    let inside = median(rounds.iter().map(|&(inside, _)| inside));
    let outside = median(rounds.iter().map(|&(_, outside)| outside));
    let ratio = median(rounds.iter().map(|(inside, outside)| inside / outside));
    let enter = |_| device.with_pool(&pools[0], || ()).expect("its own pool");
    let scope = time(TURNS, || (0..TURNS).for_each(enter));

    println!("a hit and its free, outside with_pool:   {outside:6.1} ns");
    println!("a hit and its free, inside with_pool:    {inside:6.1} ns");
    println!("inside / outside:                        {ratio:6.3} (target {TARGET:.2})");
    println!("entering and leaving with_pool:          {scope:6.1} ns");
    Ok(ExitCode::from(u8::from(ratio > TARGET)))
}
