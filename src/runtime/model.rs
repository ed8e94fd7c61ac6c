//! The runtime's locks under shuttle's schedules, over the device of [`crate::card::model`].

use std::sync::Arc;

use shuttle::thread;

use super::driver_blocks::DriverBlocks;
use super::driver_pools::DriverPools;
use super::quarantine::Quarantine;
use super::scopes::{DeviceScopes, OpenPool};
use super::watched::Generation;
use crate::Size;
use crate::books::Pool;
use crate::card::model::{UNIT, User, World, check, task};
use crate::heap::Request;
use crate::order::Timeline;

#[test]
fn what_was_read_before_a_change_has_an_old_generation() {
    check(|| {
        let generation = Arc::new(Generation::default());
        let pools = Arc::new(DriverPools::new(&generation));
        let theirs = Arc::clone(&pools);
        let change = thread::spawn(move || theirs.set_current(0, Some(7)));
        let (drawn_in, uses_default) = (generation.now(), pools.uses_default(0));
        change.join().unwrap();
        assert!(!uses_default || drawn_in != generation.now());
    });
}

#[test]
fn a_pool_that_is_replaced_while_in_use_gives_all_of_its_pages_back() {
    check(|| {
        let world = World::new(16);
        let scopes = Arc::new(DeviceScopes::new(&Arc::default()));
        let pool = Pool::new("replaced");
        scopes.set_current_pool(Some(OpenPool::new(world.card, &pool)));
        let allocate = |(world, scopes): (Arc<World>, Arc<DeviceScopes>)| {
            let Some(open) = scopes.in_force().0 else {
                return;
            };
            let user = world.user_of(open.pool());
            let block = user.allocate(3).unwrap();
            drop(open);
            user.free(block);
        };
        let user = || task((Arc::clone(&world), Arc::clone(&scopes)), allocate);
        let replace = task(Arc::clone(&scopes), |scopes| scopes.set_current_pool(None));
        world.run([user(), user(), replace]);
        assert!(pool.is_retired());
    });
}

#[test]
fn the_drivers_blocks_and_pages_together_stay_under_the_limit() {
    check(|| {
        let (world, blocks) = (World::new(32), Arc::new(DriverBlocks::new()));
        let (card, limit) = (world.card, 10 * UNIT);
        card.supply().limit().set(limit);
        let by_driver = move |(blocks, address): (Arc<DriverBlocks>, u64)| {
            if blocks
                .allocate(card, (4 * UNIT, 0), false, || Ok(address))
                .is_ok()
            {
                // Under the page table's lock nothing is admitted between the two readings.
                let mapper = card.supply().mapper();
                assert!(card.supply().taken() <= limit);
                drop(mapper);
                blocks.free(address, || Ok(())).unwrap();
            }
        };
        let [first, second] = [1, 2].map(|address| task((Arc::clone(&blocks), address), by_driver));
        world.run([first, second, task(world.user(), User::churn)]);
        assert_eq!(card.supply().taken(), 0);
    });
}

#[test]
fn a_full_card_ends_the_quarantine_whichever_thread_has_freed() {
    check(|| {
        let (world, quarantine) = (World::new(8), Arc::new(Quarantine::new()));
        let card = world.card;
        let cycle = move |(stream, quarantine): (Arc<Timeline>, Arc<Quarantine>)| {
            let lane = card.lanes().open(card.default_pool(), &stream);
            for _ in 0..2 {
                // Another thread may take the memory that this one has released.
                if let Ok(address) = card.allocate(&lane, Request::new(4 * UNIT, 0).unwrap()) {
                    let user = quarantine.admit(card, 4 * UNIT, Size::bytes(u64::MAX));
                    assert!(card.free(address, &[Arc::clone(&stream), user], &[]));
                }
            }
        };
        world.run([(); 2].map(|()| task((world.user().stream(), Arc::clone(&quarantine)), cycle)));
        assert!(card.stats(None).allocations >= 3);
    });
}
