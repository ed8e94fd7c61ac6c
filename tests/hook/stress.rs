//! Everything at once: 32 threads on their own and 8 shared streams of 2 cards, with late and held
//! work, blocks dropped on other threads, captures, trims, and threads that come and go.
//!
//! An operation is one allocation or one free. Each block gets a stamp, which is copied out just
//! before the free and compared later, so that checking makes the host wait only rarely. The seed
//! fixes each thread's choices and the driver's order of work, but not how threads interleave.

#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use tallow::Config;
use tallow_sim::cuda::{CaptureMode, Context, Cuda, Event, Executable, Stream};
use tallow_sim::{Held, Quirk};

use crate::actors::{Dice, capture, relaxed};
use crate::support::*;

const THREADS: u64 = 32;
const STREAMS_PER_CARD: usize = 4;
const MAX_LIVE: usize = 16;
/// After this many operations a thread checks its stamps and makes way for a new one.
const OPERATIONS_PER_LIFE: u64 = 20_000;

#[test]
fn a_quick_share_on_tight_cards() {
    for (seed, version) in [(1, 13000), (2, 12000)] {
        let settings = Settings::new().cards([96 * MIB; 2]).seed(seed);
        run(settings.quirk(Quirk::DriverVersion(version)), |rig| {
            stress(rig.cuda, Some(rig.sim), seed, 40_000, 2_000);
        });
    }
}

#[test]
#[ignore = "takes minutes in an optimised build; set TALLOW_SIM_TIMEOUT"]
fn a_hundred_million_operations() {
    run(Settings::new().cards([512 * MIB; 2]).seed(3), |rig| {
        stress(rig.cuda, Some(rig.sim), 3, operations(100_000_000), 50_000);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_real_card() {
    tallow_sim::isolated_on_card(|| {
        Config::default().limit(512 * MIB).install().unwrap();
        let cuda = through_tallow(Cuda::open().unwrap());
        stress(cuda, None, 4, operations(1_000_000), 10_000);
    });
}

fn operations(default: u64) -> u64 {
    std::env::var("TALLOW_STRESS_OPERATIONS").map_or(default, |count| count.parse().unwrap())
}

/// Of `rarity` steps, 2 are trims, 4 captures, and all but 300 plain allocations and frees.
fn stress(cuda: Cuda, sim: Option<Sim>, seed: u64, operations: u64, rarity: u64) {
    let (held, to_release) = mpsc::channel();
    let world = World::new(cuda, sim, held, rarity);
    let new_log = |_| cuda.alloc_pinned(8 * OPERATIONS_PER_LIFE).unwrap();
    let logs = Vec::from_iter((0..THREADS).map(new_log));
    let releaser = thread::spawn(move || {
        for kernel in to_release {
            thread::sleep(Duration::from_micros(300));
            drop::<Held>(kernel);
        }
    });
    thread::scope(|scope| {
        for (index, log) in (0..).zip(logs) {
            let (world, dice) = (&world, Dice(seed * THREADS + index));
            scope.spawn(move || world.relay(dice, log, operations.div_ceil(THREADS)));
        }
    });

    for address in world.mailbox.lock().unwrap().drain(..) {
        cuda.free_async(address, OWN).unwrap();
    }
    drop(world.held);
    releaser.join().unwrap();
    // The driver tells of a graph's end from a thread of its own.
    sim.map_or_else(|| thread::sleep(Duration::from_millis(500)), Sim::finish);
    let mut done = 0;
    for card in 0..=world.cards[1] {
        let device = tallow::device(card).unwrap();
        device.empty_cache().unwrap();
        let stats = device.stats();
        println!("{stats:?}");
        assert_eq!((stats.allocated.current, stats.reserved.current), (0, 0));
        assert!(stats.reuse.pages_moved > 0);
        assert!(stats.cached.peak <= stats.reserved.peak);
        done += stats.allocations + stats.frees;
    }
    assert!(done >= operations);
    assert!(sim.is_none_or(|sim| (sim.handles(), sim.mappings()) == (0, 0)));
}

struct World {
    cuda: Cuda,
    sim: Option<Sim>,
    /// Their ordinals. A machine with one card has it twice.
    cards: [usize; 2],
    contexts: [Context; 2],
    streams: [[Stream; STREAMS_PER_CARD]; 2],
    /// Blocks for any thread to drop, with no order between that and their last use.
    mailbox: Mutex<Vec<u64>>,
    held: Sender<Held>,
    rarity: u64,
}

impl World {
    fn new(cuda: Cuda, sim: Option<Sim>, held: Sender<Held>, rarity: u64) -> Self {
        let cards = [0, usize::from(tallow::device_count().unwrap() > 1)];
        let contexts = cards.map(|card| cuda.bind(card).unwrap());
        let streams = contexts.map(|context| {
            cuda.set_current(context).unwrap();
            [(); STREAMS_PER_CARD].map(|()| cuda.create_stream().unwrap())
        });
        Self {
            cuda,
            sim,
            cards,
            contexts,
            streams,
            mailbox: Mutex::default(),
            held,
            rarity,
        }
    }

    /// Has one thread after another carry on until `operations` are done.
    fn relay(&self, mut dice: Dice, log: u64, mut operations: u64) {
        while operations > 0 {
            let share =
                operations.min(OPERATIONS_PER_LIFE / 2 + dice.below(OPERATIONS_PER_LIFE / 2));
            let dice = Dice(dice.below(u64::MAX));
            let life = move || Actor::new(self, dice, log).live(share);
            thread::scope(|scope| scope.spawn(life).join().unwrap());
            operations -= share;
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Place {
    card: usize,
    stream: Stream,
}

struct Block {
    address: u64,
    /// Where its last use was queued.
    place: Place,
    stamp_address: u64,
    stamp: u64,
}

struct Actor<'a> {
    world: &'a World,
    cuda: Cuda,
    dice: Dice,
    place: Place,
    events: [Event; 2],
    live: Vec<Block>,
    graph: Option<(Executable, usize)>,
    allocations: u64,
    /// Pinned memory that stamps are copied to, and what they should be.
    log: u64,
    expected: Vec<u64>,
}

impl<'a> Actor<'a> {
    fn new(world: &'a World, dice: Dice, log: u64) -> Self {
        let cuda = world.cuda;
        let events = world.contexts.map(|context| {
            cuda.set_current(context).unwrap();
            cuda.create_event().unwrap()
        });
        Self {
            world,
            cuda,
            dice,
            place: Place {
                card: 1,
                stream: OWN,
            },
            events,
            live: Vec::new(),
            graph: None,
            allocations: 0,
            log,
            expected: Vec::new(),
        }
    }

    fn live(mut self, operations: u64) {
        while 2 * self.allocations < operations {
            match self.dice.below(self.world.rarity) {
                0..2 => self.trim(),
                2..6 => self.capture(),
                6..12 => self.hold(),
                12..30 => self.launch(),
                30..60 => thread::yield_now(),
                60..200 => self.move_on(),
                200..300 => self.drop_anothers_block(),
                _ if self.dice.below(MAX_LIVE as u64) < self.live.len() as u64 => self.free(),
                _ => self.allocate(),
            }
        }
        while !self.live.is_empty() {
            self.free();
        }
        self.replace_graph(None);
        self.check_stamps();
        for event in self.events {
            self.cuda.destroy_event(event).unwrap();
        }
    }

    fn bind(&self, card: usize) {
        self.cuda.set_current(self.world.contexts[card]).unwrap();
    }

    fn move_on(&mut self) {
        let card = self.dice.below(2) as usize;
        let shared = *self.dice.pick(&self.world.streams[card]);
        let stream = *self.dice.pick(&[OWN, shared]);
        self.place = Place { card, stream };
        self.bind(card);
    }

    fn allocate(&mut self) {
        let most = if self.dice.one_in(20) { 128 * MIB } else { MIB };
        let (bytes, place) = (self.dice.size(most), self.place);
        let address = match self.cuda.alloc_async(bytes, place.stream) {
            Err(Code::OUT_OF_MEMORY) => return,
            address => address.unwrap(),
        };
        let stamp = self.dice.below(u64::MAX);
        let stamp_address = address + self.dice.pick(&[0, bytes - 8]);
        let cuda = self.cuda;
        if self.world.sim.is_none() {
            // With no race detector, an overlap shows only if it hits a stamp.
            cuda.fill(address, 0, bytes, place.stream).unwrap();
        }
        (cuda.write(stamp_address, &stamp.to_ne_bytes(), place.stream)).unwrap();
        self.allocations += 1;
        self.live.push(Block {
            address,
            place,
            stamp_address,
            stamp,
        });
    }

    fn free(&mut self) {
        let Some(mut block) = self.dice.take(&mut self.live) else {
            return;
        };
        let (cuda, here) = (self.cuda, self.place);
        let is_away = block.place != here;
        if is_away {
            self.bind(block.place.card);
        }
        if is_away && block.place.card == here.card && self.dice.one_in(2) {
            let event = self.events[here.card];
            cuda.record(event, block.place.stream).unwrap();
            cuda.wait_event(here.stream, event).unwrap();
            block.place = here;
            self.copy_stamp(&block);
            cuda.free_async(block.address, here.stream).unwrap();
        } else if self.dice.one_in(300) {
            self.copy_stamp(&block);
            self.world.mailbox.lock().unwrap().push(block.address);
        } else {
            self.copy_stamp(&block);
            cuda.free_async(block.address, block.place.stream).unwrap();
        }
        if is_away {
            self.bind(here.card);
        }
    }

    /// As candle does it: on this thread's own stream, under whichever context, or none.
    fn drop_anothers_block(&mut self) {
        let Some(address) = self.world.mailbox.lock().unwrap().pop() else {
            return;
        };
        let [first, second] = self.world.contexts;
        let context = *self.dice.pick(&[first, second, Context::default()]);
        self.cuda.set_current(context).unwrap();
        self.cuda.free_async(address, OWN).unwrap();
        self.bind(self.place.card);
    }

    fn copy_stamp(&mut self, block: &Block) {
        let slot = self.log + 8 * self.expected.len() as u64;
        let cuda = self.cuda;
        (cuda.copy(slot, block.stamp_address, 8, block.place.stream)).unwrap();
        self.expected.push(block.stamp);
    }

    fn check_stamps(&mut self) {
        for (card, streams) in self.world.streams.iter().enumerate() {
            self.bind(card);
            for &stream in streams.iter().chain([&OWN]) {
                relaxed(self.cuda, || self.cuda.synchronize(stream)).unwrap();
            }
        }
        // SAFETY: the log is host memory with room for a life's stamps, and its copies are over.
        let found =
            unsafe { std::slice::from_raw_parts(self.log as *const u64, self.expected.len()) };
        assert!(found == self.expected, "a live block was overwritten");
    }

    fn hold(&mut self) {
        let here = self.live.iter().filter(|block| block.place == self.place);
        let blocks = Vec::from_iter(here.map(|block| block.address));
        if let Some(sim) = self.world.sim {
            let kernel = sim.hold(self.place.stream, &blocks).unwrap();
            self.world.held.send(kernel).unwrap();
        }
    }

    fn trim(&mut self) {
        let (card, keep) = (
            *self.dice.pick(&self.world.cards),
            self.dice.size(512 * MIB),
        );
        if self.dice.one_in(2) {
            tallow::device(card).unwrap().trim_to(keep).unwrap();
        } else {
            let pool = self.cuda.default_pool(card).unwrap();
            relaxed(self.cuda, || self.cuda.trim_pool(pool, keep)).unwrap();
        }
    }

    /// A graph that writes over a temporary, and over an input that is freed during the capture.
    fn capture(&mut self) {
        let (cuda, mode) = (self.cuda, *self.dice.pick(&CaptureMode::ALL));
        let bytes = self.dice.size(8 * MIB);
        let Ok(input) = cuda.alloc_async(bytes, OWN) else {
            return;
        };
        self.allocations += 1;
        let (graph, ()) = capture(cuda, OWN, mode, || {
            let temporary = cuda.alloc_async(4096, OWN).unwrap();
            for (block, bytes) in [(input, bytes), (temporary, 4096)] {
                cuda.fill(block, 0, bytes, OWN).unwrap();
                thread::yield_now();
                cuda.free_async(block, OWN).unwrap();
            }
        });
        self.replace_graph(Some((graph, self.place.card)));
    }

    fn launch(&mut self) {
        if let Some((graph, _)) = self.graph.filter(|&(_, card)| card == self.place.card) {
            match self.cuda.launch_graph(graph, OWN) {
                Ok(()) | Err(Code::OUT_OF_MEMORY) => {}
                Err(code) => panic!("{code}"),
            }
        }
    }

    fn replace_graph(&mut self, new: Option<(Executable, usize)>) {
        if let Some((old, _)) = std::mem::replace(&mut self.graph, new) {
            self.cuda.destroy_executable(old).unwrap();
        }
    }
}
