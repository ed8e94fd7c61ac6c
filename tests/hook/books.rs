//! Random programs on a small, tight card: after every step the books agree with a plain model and
//! with the driver, and no request is refused that could have been served.

use tallow::{Config, Pool};
use tallow_sim::cuda::Stream;
use tallow_sim::{Quirk, Work};

use crate::actors::Dice;
use crate::support::*;

const CAPACITY: u64 = 96 * MIB;
const POOL_LIMIT: u64 = 24 * MIB;
const RESERVED: u32 = 5;
const USED: u32 = 7;

#[test]
fn the_books_agree_with_the_driver_after_every_step() {
    let platforms = [
        card(CAPACITY),
        card(CAPACITY).work(Work::UntilWaited),
        card(CAPACITY).quirk(Quirk::DriverVersion(12000)),
        card(CAPACITY).quirk(Quirk::NoVirtualMemory),
    ];
    let seeds: u64 = std::env::var("TALLOW_TEST_SEEDS").map_or(4, |count| count.parse().unwrap());
    for (platform, settings) in (0..).zip(platforms) {
        let is_work_late = platform == 1;
        run_with(settings, Config::default(), |rig| {
            for seed in platform * seeds..(platform + 1) * seeds {
                println!("seed {seed}");
                Program::new(rig, seed).run(600);
                rig.assert_nothing_is_left();
                assert_eq!(rig.sim.used_bytes(0), 0);
            }
            let stats = rig.device.stats();
            assert!(stats.failures > 0 && (stats.reuse.stream_waits > 0 || !is_work_late));
        });
    }
}

struct Block {
    address: u64,
    bytes: u64,
    stream: usize,
    pool: usize,
}

struct Program<'a> {
    rig: &'a Rig,
    dice: Dice,
    streams: [Stream; 4],
    /// The last one has a limit.
    pools: [Pool; 3],
    live: Vec<Block>,
}

impl<'a> Program<'a> {
    fn new(rig: &'a Rig, seed: u64) -> Self {
        let (cuda, device) = (rig.cuda, &rig.device);
        let limited = device.create_pool("limited");
        limited.set_limit(Some(POOL_LIMIT.into())).unwrap();
        let created = [cuda.create_stream(), cuda.create_blocking_stream()].map(Result::unwrap);
        Self {
            rig,
            dice: Dice(seed),
            streams: [OWN, Stream::LEGACY, created[0], created[1]],
            pools: [device.default_pool(), device.create_pool("free"), limited],
            live: Vec::new(),
        }
    }

    fn run(mut self, steps: usize) {
        for _ in 0..steps {
            match self.dice.below(100) {
                0 => self.replace_stream(),
                1 => _ = self.rig.device.trim_to(self.dice.below(CAPACITY)).unwrap(),
                2 => _ = self.dice.pick(&self.pools).empty_cache().unwrap(),
                3..6 => (self.rig.cuda.synchronize(*self.dice.pick(&self.streams))).unwrap(),
                6..50 => self.free(),
                _ => self.allocate(),
            }
            self.check();
        }
        while !self.live.is_empty() {
            self.free();
        }
        for &stream in &self.streams[2..] {
            self.rig.cuda.destroy_stream(stream).unwrap();
        }
    }

    fn allocate(&mut self) {
        let bytes = match self.dice.below(3) {
            0 => 8 + self.dice.below(24 * MIB),
            _ => self.dice.size(8 * MIB),
        };
        let (stream, pool) = (self.dice.below(4) as usize, self.dice.below(3) as usize);
        let (rig, on) = (self.rig, self.streams[stream]);
        let allocate = || rig.cuda.alloc_async(bytes, on);
        match rig.device.with_pool(&self.pools[pool], allocate).unwrap() {
            Ok(address) => {
                rig.cuda.write(address, &address.to_ne_bytes(), on).unwrap();
                self.live.push(Block {
                    address,
                    bytes,
                    stream,
                    pool,
                });
            }
            Err(code) => {
                assert_eq!(code, Code::OUT_OF_MEMORY);
                rig.device.empty_cache().unwrap();
                let in_pool = self.pools[pool].limit().unwrap_or(CAPACITY)
                    - self.pools[pool].stats().reserved.current;
                let room = in_pool.min(CAPACITY - self.pages());
                assert!(bytes > room, "{bytes} bytes were refused with {room} free");
            }
        }
    }

    /// On any stream, with no order between that and the block's own.
    fn free(&mut self) {
        let Some(Block {
            address, stream, ..
        }) = self.dice.take(&mut self.live)
        else {
            return;
        };
        let (rig, own) = (self.rig, self.streams[stream]);
        if self.dice.one_in(8) {
            assert_eq!(
                rig.cuda.read(address, 8, own).unwrap(),
                address.to_ne_bytes()
            );
        }
        let other = *self.dice.pick(&self.streams);
        let on = *self.dice.pick(&[own, own, other]);
        rig.cuda.free_async(address, on).unwrap();
    }

    /// Its blocks pass to its successor.
    fn replace_stream(&mut self) {
        let (cuda, old) = (self.rig.cuda, self.streams[2]);
        let event = cuda.create_event().unwrap();
        cuda.record(event, old).unwrap();
        cuda.destroy_stream(old).unwrap();
        self.streams[2] = cuda.create_stream().unwrap();
        cuda.wait_event(self.streams[2], event).unwrap();
        cuda.destroy_event(event).unwrap();
    }

    /// By the driver's count. Pages that cannot be mapped come from its pool, which grows in steps.
    fn pages(&self) -> u64 {
        let driver = self.rig.sim.cuda();
        let of_pool = |attribute| driver.pool_attribute(driver.default_pool(0)?, attribute);
        self.rig.sim.used_bytes(0) - of_pool(RESERVED).unwrap() + of_pool(USED).unwrap()
    }

    fn check(&self) {
        tallow::__private::check_cards();
        let snapshot = self.rig.device.snapshot();
        let (stats, parts) = (snapshot.stats, snapshot.breakdown);
        let used = self.pages();
        assert_eq!(stats.reserved.current, used);
        // Pages that were traded for others are in no lane while their last work ends.
        assert!(parts.reserved <= used);
        let cached = parts.stranded + parts.waiting + parts.idle;
        assert_eq!(parts.live + parts.rounding + cached, parts.reserved);

        let sum = |pool: Option<usize>, size: fn(u64) -> u64| -> u64 {
            let blocks = self.live.iter();
            let blocks = blocks.filter(|block| pool.is_none_or(|pool| block.pool == pool));
            blocks.map(|block| size(block.bytes)).sum()
        };
        let rounded = |bytes: u64| bytes.next_multiple_of(512);
        assert_eq!(parts.live, sum(None, |bytes| bytes));
        assert_eq!(stats.allocated.current, sum(None, rounded));
        let pools = self.pools.each_ref().map(Pool::stats);
        for (index, pool) in pools.iter().enumerate() {
            assert_eq!(pool.allocated.current, sum(Some(index), rounded));
        }
        assert_eq!(
            pools.iter().map(|pool| pool.reserved.current).sum::<u64>(),
            used
        );
        assert!(pools[2].reserved.current <= POOL_LIMIT);
    }
}
