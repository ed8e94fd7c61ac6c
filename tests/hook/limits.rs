//! Hard caps, and the callback that runs before an allocation fails.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tallow::{Config, Size};

use crate::support::*;

fn capped_at_a_quarter(body: impl FnOnce(&Rig)) {
    let config = Config::default().limit(Size::percent(25.0));
    run_with(card(GIB), config, body);
}

#[test]
fn the_cap_binds_plain_and_stream_ordered_blocks_together() {
    capped_at_a_quarter(|rig| {
        let plain = rig.cuda.alloc(56 * MIB).unwrap();
        let blocks = rig.fill(20 * MIB);
        assert_eq!(blocks.len(), 10);
        assert_eq!(rig.cuda.alloc(2 * MIB), Err(Code::OUT_OF_MEMORY));

        rig.free(blocks[0]);
        rig.cuda.alloc(20 * MIB).unwrap();
        rig.cuda.free(plain).unwrap();
        assert_eq!(rig.fill(20 * MIB).len(), 2);
        assert_eq!(rig.sim.peak_bytes(0), 256 * MIB);
    });
}

#[test]
fn a_full_pool_leaves_the_rest_of_the_card_to_others() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("tenant");
        pool.set_limit(Some(Size::bytes(100 * MIB))).unwrap();
        let blocks = rig.device.with_pool(&pool, || rig.fill(10 * MIB));
        assert_eq!(blocks.unwrap().len(), 10);
        assert_eq!(pool.stats().reserved.peak, 100 * MIB);
        rig.allocate(900 * MIB);
    });
}

#[test]
fn the_driver_reports_what_can_really_be_had() {
    capped_at_a_quarter(|rig| {
        rig.thin_out(&rig.fill(32 * MIB));
        rig.cuda.synchronize(OWN).unwrap();
        assert_eq!(rig.cuda.memory_info(), Ok((128 * MIB, 256 * MIB)));
        rig.allocate(128 * MIB);
        assert_eq!(rig.cuda.memory_info(), Ok((0, 256 * MIB)));

        rig.device.set_limit(None).unwrap();
        rig.sim.set_foreign_bytes(0, 700 * MIB);
        assert_eq!(rig.cuda.memory_info(), Ok((68 * MIB, GIB)));
        rig.cuda.alloc(68 * MIB).unwrap();
    });
}

#[test]
fn the_callback_drops_blocks_until_the_request_fits() {
    capped_at_a_quarter(|rig| {
        let cache = Arc::new(Mutex::new(rig.fill(32 * MIB)));
        let failures = rig.device.stats().failures;
        let (evictable, inner) = (Arc::clone(&cache), rig.clone());
        let evict = move |shortage: &tallow::Shortage| {
            assert!(shortage.available < shortage.requested);
            let block = evictable.lock().unwrap().pop();
            block.map(|block| inner.free(block)).is_some()
        };
        rig.device.on_out_of_memory(evict).unwrap();

        rig.allocate(90 * MIB);
        assert_eq!(cache.lock().unwrap().len(), 5);
        rig.cuda.alloc(60 * MIB).unwrap();
        assert_eq!(cache.lock().unwrap().len(), 3);
        assert_eq!(rig.device.stats().failures, failures);

        let hopeless = rig.cuda.alloc_async(200 * MIB, OWN);
        assert_eq!(hopeless, Err(Code::OUT_OF_MEMORY));
        assert_eq!(rig.device.stats().failures, failures + 1);
    });
}

#[test]
fn the_callback_is_told_which_pool_ran_short() {
    capped_at_a_quarter(|rig| {
        let (sender, pools) = std::sync::mpsc::channel();
        // By value, since programs may rely on its being `Copy`.
        let note = move |&shortage: &tallow::Shortage| sender.send(shortage.pool).is_err();
        rig.device.on_out_of_memory(note).unwrap();
        let fail = |bytes| rig.cuda.alloc_async(bytes, OWN).unwrap_err();
        let cache = rig.device.create_pool("kv-cache");
        cache.set_limit(Some((8 * MIB).into())).unwrap();
        rig.device.with_pool(&cache, || fail(16 * MIB)).unwrap();
        fail(300 * MIB);
        assert_eq!(Vec::from_iter(pools.try_iter()), ["kv-cache", "default"]);
    });
}

#[test]
fn the_callback_may_allocate_trim_and_wait_for_a_thread_that_frees() {
    capped_at_a_quarter(|rig| {
        let (block, inner) = (rig.allocate(200 * MIB), rig.clone());
        let callback = move |_: &tallow::Shortage| {
            let nested = inner.cuda.alloc_async(100 * MIB, OWN);
            assert_eq!(nested, Err(Code::OUT_OF_MEMORY));
            std::thread::scope(|scope| drop(scope.spawn(|| inner.free(block))));
            inner.device.empty_cache().is_ok()
        };
        rig.device.on_out_of_memory(callback).unwrap();
        rig.allocate(200 * MIB);
    });
}

#[test]
fn a_callback_that_lies_or_panics_only_fails_the_request() {
    capped_at_a_quarter(|rig| {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let refused = || rig.cuda.alloc_async(300 * MIB, OWN) == Err(Code::OUT_OF_MEMORY);
        let lie = |_: &_| CALLS.fetch_add(1, Relaxed) < usize::MAX;
        rig.device.on_out_of_memory(lie).unwrap();
        assert!(refused() && CALLS.load(Relaxed) > 1);
        rig.device.on_out_of_memory(|_| panic!("a bug")).unwrap();
        assert!(refused());
        rig.allocate(MIB);
    });
}

#[test]
fn a_pools_refusal_is_not_held_against_a_plain_allocation_outside_it() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("small");
        pool.set_limit(Some(Size::bytes(4 * MIB))).unwrap();
        let refused = Err(Code::OUT_OF_MEMORY);
        let inside = || {
            assert_eq!(rig.cuda.alloc_async(8 * MIB, OWN), refused);
            assert_eq!(rig.cuda.alloc(8 * MIB), refused);
            assert_eq!(rig.cuda.alloc_async(8 * MIB, OWN), refused);
        };
        rig.device.with_pool(&pool, inside).unwrap();
        rig.cuda.alloc(8 * MIB).unwrap();
    });
}

#[test]
fn a_block_on_an_unseen_stream_counts_against_that_streams_card() {
    for config in [Config::default(), Config::default().observe_only(true)] {
        run_with(Settings::new().cards([GIB, GIB]), config, |rig| {
            let stream = rig.sim.cuda().create_stream().unwrap();
            rig.cuda.bind(1).unwrap();
            rig.allocate_on(stream, 8 * MIB);
            let live = |card| tallow::device(card).unwrap().snapshot().owners.len();
            assert_eq!([0, 1].map(live), [1, 0]);
        });
    }
}

#[test]
fn a_new_limit_releases_idle_pages_to_make_room_for_the_drivers_blocks_too() {
    run(card(GIB).contents(false), |rig| {
        rig.cuda.alloc(200 * MIB).unwrap();
        rig.step(OWN, 400 * MIB);
        rig.device.set_limit(Some((300 * MIB).into())).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 300 * MIB);
    });
}
