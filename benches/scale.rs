//! Whether a call costs more in a pool that is larger, has more streams, or is older.
//!
//! ```text
//! cargo bench --bench scale               all of it, on the simulated driver
//! cargo bench --bench scale -- blocks     one part: blocks, streams or age
//! ```

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Instant;

use tallow_sim::cuda::{Cuda, Stream};
use tallow_sim::{GIB, MIB, Settings, Sim, Work};

const OWN: Stream = Stream::PER_THREAD;
const CALLS: usize = 200;
const AGE: u64 = 25_000_000;

struct Bench {
    cuda: Cuda,
    sim: Sim,
    random: fastrand::Rng,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let settings = Settings::new().cards([1024 * GIB]).contents(false);
    let sim = Sim::load(&settings.watch_blocks(false).work(Work::Immediate))?;
    tallow::install()?;
    let entries = tallow::__private::entry_points();
    let find = |name: &_| Some(entries.iter().find(|(known, _)| *known == name)?.1);
    // SAFETY: each entry point has the signature of the driver's function of that name.
    let cuda = unsafe { sim.cuda().through(find) };
    cuda.bind(0).unwrap();
    let random = fastrand::Rng::with_seed(1);
    let mut bench = Bench { cuda, sim, random };

    let parts: [(_, fn(&mut Bench)); 3] = [
        ("blocks", Bench::blocks),
        ("streams", Bench::streams),
        ("age", Bench::age),
    ];
    let chosen = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    for (name, part) in parts {
        if chosen.as_ref().is_none_or(|chosen| chosen == name) {
            part(&mut bench);
        }
    }
    Ok(())
}

/// The median of `CALLS` calls, in microseconds.
fn median(mut call: impl FnMut(usize)) -> f64 {
    let time = |index| {
        let start = Instant::now();
        call(index);
        start.elapsed().as_secs_f64() * 1e6
    };
    let mut times = Vec::from_iter((0..CALLS).map(time));
    times.sort_by(f64::total_cmp);
    times[CALLS / 2]
}

impl Bench {
    fn allocate(&self, bytes: u64) -> u64 {
        self.cuda.alloc_async(bytes, OWN).unwrap()
    }

    fn free(&self, block: u64) {
        self.cuda.free_async(block, OWN).unwrap();
    }

    fn start_afresh(&self, live: impl IntoIterator<Item = u64>) {
        live.into_iter().for_each(|block| self.free(block));
        tallow::device(0).unwrap().empty_cache().unwrap();
    }

    fn blocks(&mut self) {
        println!(
            "\nBlocks of 1 to 8 MB, every other one freed: µs for a miss, and for a step and cuMemGetInfo"
        );
        for count in [1000, 10_000, 100_000] {
            let sizes = Vec::from_iter((0..count).map(|_| self.random.u64(MIB..8 * MIB)));
            let all = Vec::from_iter(sizes.iter().map(|&bytes| self.allocate(bytes)));
            all.iter().step_by(2).for_each(|&block| self.free(block));
            let mut live = Vec::from_iter(all.into_iter().skip(1).step_by(2));
            self.cuda.synchronize(OWN).unwrap();
            let query = median(|_| {
                self.free(self.allocate(2 * MIB));
                self.cuda.synchronize(OWN).unwrap();
                self.cuda.memory_info().unwrap();
            });
            // Larger than any gap.
            let miss = median(|_| live.push(self.allocate(10 * MIB)));
            println!("  {count:>7}{miss:>10.1}{query:>10.1}");
            self.start_afresh(live);
        }
    }

    fn streams(&mut self) {
        println!("\nStreams that take turns: µs for a request and its free");
        for count in [10, 100, 1000] {
            let streams = Vec::from_iter((0..count).map(|_| self.cuda.create_stream().unwrap()));
            let request = |stream| {
                let block = self.cuda.alloc_async(64 * MIB, stream).unwrap();
                self.cuda.free_async(block, stream).unwrap();
                self.cuda.synchronize(stream).unwrap();
            };
            streams.iter().copied().for_each(request);
            let time = median(|index| request(streams[index % count]));
            println!("  {count:>7}{time:>10.1}");
            (streams.into_iter()).for_each(|stream| self.cuda.destroy_stream(stream).unwrap());
            self.start_afresh([]);
        }
    }

    /// Each request has a random length, and leaves a block that outlives about 500 others.
    fn age(&mut self) {
        println!("\nA server, by tenths of its run: ns an operation, mappings, reserved / live");
        tallow::device(0).unwrap().reset_peaks();
        let (mut kept, mut tenths) = (Vec::new(), Vec::new());
        for tenth in 1..=10 {
            let (start, mut operations) = (Instant::now(), 0);
            while operations < AGE / 10 {
                operations += self.serve();
                let bytes = self.random.u64(MIB..4 * MIB);
                kept.push(self.allocate(bytes));
                if kept.len() > 500 {
                    let old = kept.swap_remove(self.random.usize(..kept.len()));
                    self.free(old);
                }
                self.cuda.synchronize(OWN).unwrap();
            }
            let time = start.elapsed().as_nanos() as f64 / operations as f64;
            let (mappings, stats) = (self.sim.mappings(), tallow::device(0).unwrap().stats());
            let footprint = stats.reserved.current as f64 / stats.requested.peak as f64;
            println!("  {tenth:>7}{time:>10.0}{mappings:>10}{footprint:>10.3}");
            tenths.push(time);
        }
        println!("  The last over the second: {:.2}", tenths[9] / tenths[1]);
        self.start_afresh(kept);
    }

    /// The temporaries of twelve layers. Returns the number of operations.
    fn serve(&mut self) -> u64 {
        let tokens = self.random.u64(16..8192);
        let mut live = VecDeque::new();
        let widths = [1, 3, 1, tokens.div_ceil(512), 1, 4, 4, 1];
        for width in (0..12).flat_map(|_| widths) {
            live.push_back(self.allocate(tokens * width * 3072));
            if live.len() > 3 {
                self.free(live.pop_front().unwrap());
            }
        }
        live.into_iter().for_each(|block| self.free(block));
        2 * 12 * widths.len() as u64
    }
}
