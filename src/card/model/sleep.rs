//! Sleeps and wakes that meet frees, misses and each other.

use std::sync::Arc;

use super::{Block, UNIT, User, World, check, task};
use crate::books::Pool;
use crate::card::{SleepError, Store};
use crate::heap::Request;

struct Nothing;

impl Store for Nothing {
    fn load(&mut self, _: &[u64]) -> Result<(), SleepError> {
        shuttle::thread::yield_now();
        Ok(())
    }
}

/// Blocks that no work uses, as a sleep requires.
fn blocks_at_rest<const N: usize>(user: &User, sizes: [u64; N]) -> [Block; N] {
    sizes.map(|units| {
        let request = Request::new(units * UNIT, 0).unwrap();
        let address = user.world.card.allocate(&user.lane, request).unwrap();
        Block { address, units }
    })
}

fn sleep_and_wake((world, pool): (Arc<World>, Arc<Pool>)) {
    let slept = world.card.sleep(&pool, |_| Ok(Box::new(Nothing)));
    let is_expected = |error| matches!(error, SleepError::AlreadyAsleep | SleepError::InUse);
    assert!(slept.err().is_none_or(is_expected));
    let woken = world.card.wake(&pool);
    assert!(matches!(woken, Ok(()) | Err(SleepError::CardFull { .. })));
}

#[test]
fn a_block_can_be_freed_at_any_moment_of_a_sleep_or_a_wake() {
    check(|| {
        let (world, pool) = (World::new(16), Pool::new("sleeper"));
        let blocks = blocks_at_rest(&world.user_of(&pool), [1, 2, 3]);
        let free = move |world: Arc<World>| {
            for block in blocks {
                assert!(world.card.free(block.address, &[], &[]));
                assert!(!world.card.free(block.address, &[], &[]));
            }
        };
        let sleeper = task((Arc::clone(&world), Arc::clone(&pool)), sleep_and_wake);
        world.run([sleeper, task(Arc::clone(&world), free)]);
        assert_eq!(world.card.asleep(None), 0);
    });
}

#[test]
fn a_sleeping_pool_keeps_its_addresses_while_others_take_its_memory() {
    check(|| {
        let (world, pool) = (World::new(12), Pool::new("sleeper"));
        let owner = world.user_of(&pool);
        let blocks = blocks_at_rest(&owner, [2, 3]);
        let sleeper = || task((Arc::clone(&world), Arc::clone(&pool)), sleep_and_wake);
        let tasks = [sleeper(), sleeper(), task(world.user(), User::churn)];
        for thread in tasks.map(shuttle::thread::spawn) {
            thread.join().unwrap();
        }
        world.card.wake(&pool).unwrap();
        for block in blocks {
            // The device fails this unless the block is mapped, on pages that are its own.
            owner.queue.begin(block.address, block.units);
            owner.free(block);
        }
        world.run([]);
    });
}
