//! Locking and hand-over between threads, under shuttle's schedules.
//!
//! `RUSTFLAGS="--cfg shuttle"` puts shuttle's locks and atomics behind [`crate::sync`]. It then
//! picks the next thread at each of them and at each call of the [`Device`], and reports any
//! deadlock. The device fails a run that reuses or unmaps memory out of order.

mod device;
mod lanes;
mod sleep;

use std::sync::Arc;

use shuttle::rand::{Rng, thread_rng};
use shuttle::thread;

use super::{Card, Failure};
use crate::Size;
use crate::books::Pool;
use crate::config::CardSettings;
use crate::heap::Request;
use crate::lanes::Lane;
use crate::order::Timeline;
pub(crate) use device::UNIT;
use device::{Device, Queue};

const RANDOM_SCHEDULES: usize = 100;
/// Of those that look for faults which need at most [`DEPTH`] switches at the wrong moments.
const DIRECTED_SCHEDULES: usize = 100;
const DEPTH: usize = 3;

pub(crate) fn check(scenario: fn()) {
    const SEED: u64 = 1;
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    let random = shuttle::scheduler::RandomScheduler::new_from_seed(SEED, RANDOM_SCHEDULES);
    shuttle::Runner::new(random, config.clone()).run(scenario);
    let directed = shuttle::scheduler::PctScheduler::new_from_seed(SEED, DEPTH, DIRECTED_SCHEDULES);
    shuttle::Runner::new(directed, config).run(scenario);
}

pub(crate) struct World {
    device: Device,
    /// Leaked, as a GPU's is.
    pub(crate) card: &'static Card,
}

/// A stream, as a thread that uses it sees it.
#[derive(Clone)]
pub(crate) struct User {
    world: Arc<World>,
    queue: Queue,
    timeline: Arc<Timeline>,
    lane: Arc<Lane>,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    address: u64,
    units: u64,
}

impl World {
    pub(crate) fn new(units: u64) -> Arc<Self> {
        let device = Device::new(units);
        let settings = CardSettings {
            slack: Size::bytes(0),
            headroom: Some(Size::bytes(0)),
            limit: None,
            guard_pages: false,
        };
        let card = Box::leak(Box::new(Card::new(0, device.clone(), settings)));
        Arc::new(Self { device, card })
    }

    pub(crate) fn user(self: &Arc<Self>) -> User {
        self.user_of(self.card.default_pool())
    }

    pub(crate) fn user_of(self: &Arc<Self>, pool: &Arc<Pool>) -> User {
        let queue = self.device.queue();
        let timeline = Timeline::new(queue.clone());
        User {
            world: Arc::clone(self),
            lane: self.card.lanes().open(pool, &timeline),
            queue,
            timeline,
        }
    }

    /// Runs the tasks side by side. They must leave no block live.
    pub(crate) fn run<const N: usize>(self: &Arc<Self>, tasks: [Task; N]) {
        for thread in tasks.map(thread::spawn) {
            thread.join().unwrap();
        }
        self.card.supply().mapper().check();
        self.card.empty(None, 0).unwrap();
        let stats = self.card.stats(None);
        assert_eq!(stats.allocations, stats.frees);
        assert_eq!((stats.allocated.current, stats.reserved.current), (0, 0));
        self.device.assert_empty();
    }
}

pub(crate) type Task = Box<dyn FnOnce() + Send>;

pub(crate) fn task<T: Send + 'static>(state: T, work: impl FnOnce(T) + Send + 'static) -> Task {
    Box::new(move || work(state))
}

impl User {
    pub(crate) fn stream(&self) -> Arc<Timeline> {
        Arc::clone(&self.timeline)
    }

    /// A block with work queued on it, unless the card is full.
    pub(crate) fn allocate(&self, units: u64) -> Option<Block> {
        let request = Request::new(units * UNIT, 0).unwrap();
        let address = match self.world.card.allocate(&self.lane, request) {
            Err(Failure::OutOfMemory) => return None,
            address => address.unwrap(),
        };
        self.queue.begin(address, units);
        Some(Block { address, units })
    }

    /// Uses the block once more, and frees it as the hook would.
    pub(crate) fn free(&self, Block { address, units }: Block) {
        let card = self.world.card;
        self.queue.end(address, units);
        let users = [Arc::clone(&self.timeline)];
        assert!(card.try_free(&self.lane, address) || card.free(address, &users, &[]));
    }

    /// Allocates a few blocks of any size, and frees them.
    pub(crate) fn churn(self) {
        for _ in 0..2 {
            let blocks = [(); 2].map(|()| self.allocate(thread_rng().gen_range(1..=5)));
            blocks
                .into_iter()
                .flatten()
                .for_each(|block| self.free(block));
        }
    }
}
