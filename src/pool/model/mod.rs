//! Locking and hand-over between threads, under shuttle's schedules.
//!
//! `RUSTFLAGS="--cfg shuttle"` puts shuttle's locks and atomics behind [`crate::sync`]. It then
//! picks the next thread at each of them and at each call of the [`Device`], and reports any
//! deadlock. The device fails a run that reuses or unmaps memory out of order.

mod device;

use std::sync::Arc;

use shuttle::rand::{Rng, thread_rng};
use shuttle::sync::Mutex;
use shuttle::thread;

use super::{Account, Card, Failure, Lane, Patience, Timeline};
use crate::Size;
use crate::config::Policy;
use crate::heap::Request;
use device::{Device, Queue, UNIT};

const RANDOM_SCHEDULES: usize = 100;
/// Of those that look for faults which need at most [`DEPTH`] switches at the wrong moments.
const DIRECTED_SCHEDULES: usize = 100;
const DEPTH: usize = 3;

fn check(scenario: fn()) {
    const SEED: u64 = 1;
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    let random = shuttle::scheduler::RandomScheduler::new_from_seed(SEED, RANDOM_SCHEDULES);
    shuttle::Runner::new(random, config.clone()).run(scenario);
    let directed = shuttle::scheduler::PctScheduler::new_from_seed(SEED, DEPTH, DIRECTED_SCHEDULES);
    shuttle::Runner::new(directed, config).run(scenario);
}

struct World {
    device: Device,
    card: Card,
}

/// A stream, as a thread that uses it sees it.
#[derive(Clone)]
struct User {
    world: Arc<World>,
    queue: Queue,
    timeline: Arc<Timeline>,
    lane: Arc<Lane>,
}

#[derive(Clone, Copy)]
struct Block {
    address: u64,
    units: u64,
}

impl World {
    fn new(units: u64) -> Arc<Self> {
        let device = Device::new(units);
        let policy = Policy {
            slack: Size::bytes(0),
            headroom: Some(Size::bytes(0)),
            limit: None,
            guard_pages: false,
        };
        let card = Card::new(0, device.clone(), policy);
        Arc::new(Self { device, card })
    }

    fn user(self: &Arc<Self>) -> User {
        self.user_of(self.card.default_pool())
    }

    fn user_of(self: &Arc<Self>, pool: &Arc<Account>) -> User {
        let queue = self.device.queue();
        let timeline = Timeline::new(queue.clone());
        User {
            world: Arc::clone(self),
            lane: self.card.lane(pool, &timeline),
            queue,
            timeline,
        }
    }

    /// Runs the tasks side by side. They must leave no block live.
    fn run<const N: usize>(self: &Arc<Self>, tasks: [Task; N]) {
        for thread in tasks.map(thread::spawn) {
            thread.join().unwrap();
        }
        self.card.empty(None, 0).unwrap();
        let stats = self.card.stats(None);
        assert_eq!(stats.allocations, stats.frees);
        assert_eq!((stats.allocated.current, stats.reserved.current), (0, 0));
        self.device.assert_empty();
    }
}

type Task = Box<dyn FnOnce() + Send>;

fn task<T: Send + 'static>(state: T, work: impl FnOnce(T) + Send + 'static) -> Task {
    Box::new(move || work(state))
}

impl User {
    /// A block with work queued on it, unless the card is full.
    fn allocate(&self, units: u64) -> Option<Block> {
        let request = Request::new(units * UNIT, 0).unwrap();
        let address = match self.world.card.allocate(&self.lane, request) {
            Err(Failure::OutOfMemory) => return None,
            address => address.unwrap(),
        };
        self.queue.begin(address, units);
        Some(Block { address, units })
    }

    /// Uses the block once more, and frees it as the hook would.
    fn free(&self, Block { address, units }: Block) {
        let card = &self.world.card;
        self.queue.end(address, units);
        let users = [Arc::clone(&self.timeline)];
        assert!(card.try_free(&self.lane, address) || card.free(address, &users));
    }

    /// Allocates a few blocks of any size, and frees them.
    fn churn(self) {
        for _ in 0..2 {
            let blocks = [(); 2].map(|()| self.allocate(thread_rng().gen_range(1..=5)));
            blocks
                .into_iter()
                .flatten()
                .for_each(|block| self.free(block));
        }
    }
}

#[test]
fn streams_take_each_others_pages_on_a_tight_card() {
    check(|| {
        let world = World::new(12);
        world.run([(); 3].map(|()| task(world.user(), User::churn)));
    });
}

#[test]
fn threads_share_one_stream_beside_another() {
    check(|| {
        let world = World::new(16);
        let shared = world.user();
        let users = [shared.clone(), shared, world.user()];
        world.run(users.map(|user| task(user, User::churn)));
    });
}

#[test]
fn blocks_are_freed_on_other_streams_than_their_own() {
    check(|| {
        let world = World::new(12);
        let mailbox = Arc::new(Mutex::new(Vec::new()));
        let swap = |(user, mailbox): (User, Arc<Mutex<Vec<Block>>>)| {
            for _ in 0..3 {
                let own = user.allocate(thread_rng().gen_range(1..=4));
                mailbox.lock().unwrap().extend(own);
                let any = mailbox.lock().unwrap().pop();
                any.into_iter().for_each(|block| user.free(block));
            }
        };
        world.run([(); 3].map(|()| task((world.user(), Arc::clone(&mailbox)), swap)));
    });
}

#[test]
fn trims_and_figures_meet_misses() {
    check(|| {
        let world = World::new(16);
        let watch = |world: Arc<World>| {
            for patience in [Patience::Passing, Patience::Full] {
                world.card.trim(None, 0, patience).unwrap();
                let census = world.card.census(None);
                assert!(census.idle + census.requested <= census.reserved);
                world.card.reset_peaks(None);
            }
        };
        let [first, second] = [(); 2].map(|()| task(world.user(), User::churn));
        world.run([first, second, task(Arc::clone(&world), watch)]);
    });
}

#[test]
fn a_new_stream_takes_over_the_lane_of_one_that_has_ended() {
    check(|| {
        let world = World::new(12);
        let relay = |world: Arc<World>| {
            let mut left = None;
            for _ in 0..3 {
                let user = world.user();
                let block = user.allocate(thread_rng().gen_range(1..=4));
                let earlier = std::mem::replace(&mut left, block);
                earlier.into_iter().for_each(|block| user.free(block));
                user.timeline.close();
            }
            left.into_iter().for_each(|block| world.user().free(block));
        };
        let [first, second] = [(); 2].map(|()| task(Arc::clone(&world), relay));
        world.run([first, second, task(world.user(), User::churn)]);
    });
}

#[test]
fn pages_pass_between_pools() {
    check(|| {
        let world = World::new(12);
        let pools = ["first", "second"].map(Account::new);
        let [first, second] = pools.each_ref().map(|pool| world.user_of(pool));
        let users = [first, second, world.user()];
        world.run(users.map(|user| task(user, User::churn)));
        for pool in pools {
            assert_eq!(world.card.stats(Some(&pool)).reserved.current, 0);
        }
    });
}

#[test]
fn a_double_free_from_two_threads_succeeds_once() {
    check(|| {
        let world = World::new(8);
        let [owner, other] = [(); 2].map(|()| world.user());
        let Block { address, units } = owner.allocate(2).unwrap();
        owner.queue.end(address, units);
        let card = &world.card;
        let theirs = thread::spawn(move || other.world.card.free(address, &[other.timeline]));
        assert_ne!(card.try_free(&owner.lane, address), theirs.join().unwrap());
        world.run([]);
    });
}
