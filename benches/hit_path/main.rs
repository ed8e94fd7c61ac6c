//! What a hit costs: time, its tail, instructions, host memory, and how they scale.
//!
//! ```text
//! cargo bench --bench hit_path             on the simulated driver
//! cargo bench --bench hit_path -- --real   on GPU 0, with the driver's own pool beside tallow
//! ```
//!
//! `TALLOW_CONF` applies, so `recycle_events:true` shows what that saves.

#![allow(unsafe_code)]

mod allocators;
#[allow(
    dead_code,
    unused_imports,
    reason = "only the heap's hit path is measured"
)]
#[path = "../../src/heap/mod.rs"]
mod heap;
mod meters;
mod workload;

use std::convert::identity;
use std::iter;
use std::sync::Barrier;

use allocators::{BareHeap, Driver, Floor, Tensors};
use meters::{Counting, instructions, thread_nanoseconds};
use tallow_sim::cuda::Cuda;
use tallow_sim::{GIB, Settings, Sim, Work};
use workload::{Allocator, Workload};

#[global_allocator]
static HOST: Counting = Counting::new();

const TENSORS: (usize, u64) = (1000, 4 << 20);
const STEPS: usize = 200_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let is_real = std::env::args().any(|argument| argument == "--real");
    let settings = Settings::new()
        .cards([80 * GIB])
        .contents(false)
        .watch_blocks(false);
    let cuda = if is_real {
        Cuda::open()?
    } else {
        Sim::load(&settings.work(Work::Immediate))?.cuda()
    };
    tallow::install()?;
    let tallow = Driver::with_tallow(cuda);
    if let Some(steps) = meters::steps_to_count() {
        warm(tallow.bind(), TENSORS).run(steps);
        return Ok(());
    }
    println!(
        "Driver: {}",
        if is_real {
            cuda.card_name(0)?
        } else {
            "simulated".into()
        }
    );

    let cores = std::thread::available_parallelism()?.get();
    println!("\nns a tensor, with its two events and without, on each of so many threads");
    for threads in [1, 2, 4, 8, 16].into_iter().filter(|&count| count <= cores) {
        let whole = 2.0 * side_by_side(tallow, Tensors, threads, 1, STEPS);
        let pair = 2.0 * side_by_side(tallow, identity, threads, 1, STEPS);
        println!(
            "  {threads:<36}{whole:>10.1}{pair:>10.1}{:>8.2} x",
            whole / pair
        );
    }

    println!("\nns an operation, with 1,000 live blocks of up to 4 MiB");
    row("offset-allocator", time(warm(Floor::new(), TENSORS)));
    row("tallow's bare heap", time(warm(BareHeap::new(), TENSORS)));
    row(
        "tallow, through the hook",
        time(warm(tallow.bind(), TENSORS)),
    );
    if is_real {
        row(
            "the driver's pool",
            time(warm(Driver::tuned(cuda).bind(), TENSORS)),
        );
    }
    tail_and_host_allocations(tallow);
    match instructions(STEPS) {
        Some(count) => row("instructions an operation", count),
        None => println!("instructions: skipped, as valgrind did not run"),
    }

    println!("\nns an operation, with blocks of up to 2 KiB");
    for live in [1000, 1_000_000] {
        let before = HOST.bytes();
        let workload = warm(tallow.bind(), (live, 2048));
        let own = (HOST.bytes() - before).saturating_sub(workload.host_bytes());
        row(&format!("{live} live, tallow"), time(workload));
        row(
            &format!("{live} live, offset-allocator"),
            time(warm(Floor::new(), (live, 2048))),
        );
        if live > 1000 {
            row("host bytes a live block", own as f64 / live as f64);
        }
    }

    println!("\nns an operation, on each of so many threads with streams of their own");
    for threads in [1, 2, 4, 16] {
        // Only so many run at once.
        let turns = (threads as f64 / cores as f64).max(1.0);
        let show = |name, driver, steps| {
            let title = format!("{threads} on {} cores, {name}", cores.min(threads));
            row(
                &title,
                side_by_side(driver, identity, threads, 1, steps) / turns,
            );
        };
        show("tallow", tallow, STEPS);
        if is_real {
            show("the driver's pool", Driver::tuned(cuda), STEPS / 100);
        }
    }
    // Mixes the lanes' operations as finely as sixteen cores would.
    row(
        "2, each on 8 streams in turn",
        side_by_side(tallow, identity, 2, 8, STEPS),
    );
    Ok(())
}

fn row(name: &str, figure: f64) {
    println!("  {name:<36}{figure:>10.1}");
}

fn warm<A: Allocator>(allocator: A, (live, largest): (usize, u64)) -> Workload<A> {
    let mut workload = Workload::new(allocator, live, largest);
    workload.make_room();
    workload.run(STEPS);
    workload
}

/// The best of five. A step is two operations.
fn time(mut workload: Workload<impl Allocator>) -> f64 {
    let sample = |_| {
        let start = thread_nanoseconds();
        workload.run(STEPS);
        (thread_nanoseconds() - start) / (2 * STEPS) as f64
    };
    (0..5).map(sample).fold(f64::INFINITY, f64::min)
}

fn tail_and_host_allocations(tallow: Driver) {
    let mut workload = warm(tallow.bind(), TENSORS);
    workload.run(5 * STEPS);
    let mut times = Vec::with_capacity(STEPS);
    let before = HOST.calls();
    for _ in 0..STEPS {
        let start = std::time::Instant::now();
        workload.run(1);
        times.push(start.elapsed().as_nanos() as f64);
    }
    row(
        &format!("host allocations in {STEPS} steps"),
        (HOST.calls() - before) as f64,
    );
    times.sort_by(f64::total_cmp);
    row("free + allocate + clock, median", times[STEPS / 2]);
    row(
        "free + allocate + clock, 99.9%",
        times[STEPS - STEPS / 1000],
    );
}

/// By the wall clock, since waiting for a lock takes no CPU time. The best of five, until all have ended.
fn side_by_side<A: Allocator>(
    driver: Driver,
    allocator: fn(Driver) -> A,
    threads: usize,
    streams: usize,
    steps: usize,
) -> f64 {
    let start = Barrier::new(threads);
    let work = || {
        let own = driver.bind();
        let drivers = iter::once(own).chain(iter::repeat_with(|| own.on_new_stream()));
        let load = |driver| Workload::new(allocator(driver), 100, TENSORS.1);
        let mut workloads: Vec<_> = drivers.take(streams).map(load).collect();
        workloads.iter_mut().for_each(Workload::make_room);
        let mut run = || (0..steps).for_each(|step| workloads[step % streams].run(1));
        run();
        let sample = |_| {
            start.wait();
            let clock = std::time::Instant::now();
            run();
            start.wait();
            clock.elapsed().as_nanos() as f64 / (2 * steps) as f64
        };
        (0..5).map(sample).fold(f64::INFINITY, f64::min)
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .fold(0.0, f64::max)
    })
}
