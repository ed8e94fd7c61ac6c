//! Hits, misses, frees and trims that meet.

use std::sync::Arc;

use shuttle::rand::{Rng, thread_rng};
use shuttle::sync::Mutex;
use shuttle::thread;

use super::{Block, User, World, check, task};
use crate::books::Pool;
use crate::order::Wait;

#[test]
fn streams_take_each_others_pages_only_behind_their_work() {
    check(|| {
        let world = World::new(12);
        world.run([(); 3].map(|()| task(world.user(), User::churn)));
    });
}

#[test]
fn threads_on_one_stream_never_get_the_same_bytes() {
    check(|| {
        let world = World::new(16);
        let shared = world.user();
        let users = [shared.clone(), shared, world.user()];
        world.run(users.map(|user| task(user, User::churn)));
    });
}

#[test]
fn a_block_freed_on_another_stream_is_reused_behind_both() {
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
fn trims_during_misses_keep_the_breakdown_consistent() {
    check(|| {
        let world = World::new(16);
        let watch = |world: Arc<World>| {
            for wait in [Wait::Never, Wait::UntilDone] {
                world.card.supply().trim(None, 0, wait).unwrap();
                let bytes = world.card.lanes().breakdown(None);
                assert!(bytes.idle + bytes.live <= bytes.reserved);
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
fn pages_that_pass_between_pools_leave_no_pool_in_debt() {
    check(|| {
        let world = World::new(12);
        let pools = ["first", "second"].map(Pool::new);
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
        let card = world.card;
        let theirs = thread::spawn(move || other.world.card.free(address, &[other.timeline], &[]));
        assert_ne!(card.try_free(&owner.lane, address), theirs.join().unwrap());
        world.run([]);
    });
}
