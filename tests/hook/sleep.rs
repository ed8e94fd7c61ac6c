//! Pools that sleep to host memory and wake at the same addresses.

#![allow(unsafe_code)]

use tallow::{Pool, Size, SleepError};
use tallow_sim::cuda::CaptureMode;
use tallow_sim::{Quirk, Work};

use crate::support::*;

pub const WEIGHTS: [u64; 5] = [21 * MIB + 300, 40, 3 * MIB, 70_000, 15 * MIB];

/// A pool with about 39 MiB of blocks in both zones, and gaps between them.
pub fn load<'a>(rig: &'a Rig, name: &str) -> (Pool, Vec<Owned<'a>>) {
    let pool = rig.device.create_pool(name);
    let with_gap = |bytes| (rig.own(bytes / 8), rig.patterned(bytes));
    let blocks = rig.device.with_pool(&pool, || WEIGHTS.map(with_gap));
    let weights = blocks.unwrap().map(|(_, block)| block);
    (pool, weights.into())
}

fn sleep(rig: &Rig, pool: &Pool) -> Result<(), SleepError> {
    // SAFETY: the simulated driver fails a test that uses a sleeping block.
    unsafe { rig.device.sleep_to_host(pool) }
}

#[track_caller]
pub fn assert_nothing_is_left(rig: &Rig) {
    rig.assert_nothing_is_left();
    let stats = rig.device.stats();
    assert_eq!((stats.asleep, stats.allocations), (0, stats.frees));
}

#[test]
fn a_card_too_full_for_a_new_stream_can_still_put_a_pool_to_sleep() {
    run(card(64 * MIB), |rig| {
        let (pool, _weights) = load(rig, "model");
        rig.sim.fail_every("cuStreamCreate", Code::OUT_OF_MEMORY);
        sleep(rig, &pool).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 0);
        rig.device.wake(&pool).unwrap();
    });
}

#[test]
fn a_wake_with_no_room_for_a_stream_leaves_a_capture_valid() {
    run(card(64 * MIB), |rig| {
        let (pool, weights) = load(rig, "model");
        sleep(rig, &pool).unwrap();
        rig.sim.fail_every("cuStreamCreate", Code::OUT_OF_MEMORY);
        let (_, woken) = rig.capture(OWN, CaptureMode::Relaxed, || rig.device.wake(&pool));
        assert!(woken.is_err());
        rig.device.wake(&pool).unwrap();
        assert!(weights.iter().all(Owned::is_intact));
    });
}

#[test]
fn a_sleep_waits_for_the_work_of_every_context() {
    run(card(64 * MIB).work(Work::UntilWaited), |rig| {
        let (pool, weights) = load(rig, "model");
        rig.cuda.create_context(0).unwrap();
        rig.free(rig.allocate(8));
        rig.cuda.fill(weights[1].address, 7, 40, OWN).unwrap();
        rig.cuda.pop_current().unwrap();
        sleep(rig, &pool).unwrap();
        rig.device.wake(&pool).unwrap();
        assert_eq!(rig.cuda.read(weights[1].address, 40, OWN), Ok(vec![7; 40]));
    });
}

#[test]
fn two_models_take_turns_on_a_card_that_holds_one() {
    run(card(64 * MIB), |rig| {
        let first = load(rig, "first");
        sleep(rig, &first.0).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 0);
        let mut models = [first, load(rig, "second")];
        for _ in 0..3 {
            let [(sleeping, weights), (awake, _)] = &models;
            let crowded = rig.device.wake(sleeping);
            assert!(matches!(crowded, Err(SleepError::CardFull { .. })));
            sleep(rig, awake).unwrap();
            rig.device.wake(sleeping).unwrap();
            assert!(weights.iter().all(Owned::is_intact));
            models.reverse();
        }
        drop(models);
        assert_nothing_is_left(rig);
    });
}

#[test]
fn sleeping_blocks_count_as_asleep_and_nothing_else() {
    run(card(GIB), |rig| {
        let (pool, _weights) = load(rig, "model");
        let awake = pool.stats();
        sleep(rig, &pool).unwrap();
        for stats in [pool.stats(), rig.device.stats()] {
            assert_eq!(stats.asleep, awake.allocated.current);
            assert_eq!((stats.allocated.current, stats.reserved.current), (0, 0));
        }
        assert!(matches!(sleep(rig, &pool), Err(SleepError::AlreadyAsleep)));

        rig.device.wake(&pool).unwrap();
        rig.device.wake(&pool).unwrap();
        let woken = pool.stats();
        assert_eq!((woken.asleep, woken.requested), (0, awake.requested));
        assert_eq!(woken.reserved.current, rig.sim.used_bytes(0));
        assert_eq!(woken.reuse.bytes_reused, awake.reuse.bytes_reused);
    });
}

#[test]
fn a_sleeping_pool_can_lose_blocks_and_gain_new_ones() {
    run(card(GIB), |rig| {
        let (pool, mut weights) = load(rig, "model");
        sleep(rig, &pool).unwrap();
        let dropped = weights.remove(0).address;
        assert_eq!(rig.cuda.free_async(dropped, OWN), Err(Code::INVALID_VALUE));
        let newcomers = || [100, 5 * MIB].map(|bytes| rig.patterned(bytes));
        weights.extend(rig.device.with_pool(&pool, newcomers).unwrap());

        rig.device.wake(&pool).unwrap();
        assert!(weights.iter().all(Owned::is_intact));
        assert!(!rig.sim.is_mapped(dropped + 10 * MIB));
        drop((weights, pool));
        assert_nothing_is_left(rig);
    });
}

#[test]
fn blocks_of_many_streams_and_of_moved_pages_come_back() {
    run(card(128 * MIB), |rig| {
        let scattered = rig.thin_out(&rig.fill(8 * MIB));
        let moved = rig.patterned(40 * MIB);
        let elsewhere = std::thread::scope(|scope| {
            let thread = scope.spawn(|| rig.cuda.bind(0).map(|_| rig.patterned(5 * MIB)));
            thread.join().unwrap().unwrap()
        });
        let pool = rig.device.default_pool();
        sleep(rig, &pool).unwrap();
        assert_eq!(rig.sim.mappings(), 0);
        rig.device.wake(&pool).unwrap();

        assert!(moved.is_intact() && elsewhere.is_intact());
        scattered.into_iter().for_each(|block| rig.free(block));
        drop((moved, elsewhere));
        assert_nothing_is_left(rig);
    });
}

#[test]
fn blocks_can_be_freed_while_their_pool_comes_and_goes() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("model");
        let load = || [rig.patterned(3000)];
        let weights = rig.device.with_pool(&pool, load).unwrap();
        let many = || (0..500).map(|_| rig.own(512)).collect::<Vec<_>>();
        let many = rig.device.with_pool(&pool, many).unwrap();
        std::thread::scope(|scope| {
            let dropper = scope.spawn(|| {
                rig.cuda.bind(0).unwrap();
                let pause = std::time::Duration::from_micros(100);
                many.into_iter().for_each(|_| std::thread::sleep(pause));
            });
            while !dropper.is_finished() {
                sleep(rig, &pool).unwrap();
                rig.device.wake(&pool).unwrap();
            }
        });
        assert!(weights.iter().all(Owned::is_intact));
        drop(weights);
        assert_nothing_is_left(rig);
    });
}

#[test]
fn a_wake_takes_idle_pages_obeys_limits_and_asks_the_callback() {
    run(card(64 * MIB), |rig| {
        let (first, weights) = load(rig, "first");
        sleep(rig, &first).unwrap();
        first.set_limit(Some(Size::bytes(8 * MIB))).unwrap();
        let message = rig.device.wake(&first).unwrap_err().to_string();
        assert!(message.ends_with("and 8.00 MiB can be had"), "{message}");
        first.set_limit(None).unwrap();

        let (second, _other_weights) = load(rig, "second");
        rig.free(rig.allocate(16 * MIB));
        let inner = rig.clone();
        let swap = move |_: &_| sleep(&inner, &second).is_ok();
        rig.device.on_out_of_memory(swap).unwrap();
        rig.device.wake(&first).unwrap();
        assert!(weights.iter().all(Owned::is_intact));
    });
}

#[test]
fn a_pool_stays_awake_for_a_capture_a_graph_or_an_old_card() {
    run(card(GIB), |rig| {
        let (pool, mut weights) = load(rig, "model");
        rig.cuda.begin_capture(OWN, CaptureMode::Global).unwrap();
        assert!(matches!(sleep(rig, &pool), Err(SleepError::InUse)));
        rig.sim.kernel(OWN, &[weights[4].address]).unwrap();
        weights.pop();
        let _graph = rig.cuda.end_capture(OWN).unwrap();
        assert!(matches!(sleep(rig, &pool), Err(SleepError::InUse)));
        assert!(weights.iter().all(Owned::is_intact));
    });
    run(card(GIB).quirk(Quirk::NoVirtualMemory), |rig| {
        let (pool, weights) = load(rig, "model");
        assert!(matches!(sleep(rig, &pool), Err(SleepError::Unsupported)));
        assert!(weights.iter().all(Owned::is_intact));
    });
}

#[test]
fn whichever_driver_call_fails_nothing_is_lost() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("model");
        let load = || [2 * MIB + 512, 100].map(|bytes| rig.patterned(bytes));
        let weights = rig.device.with_pool(&pool, load).unwrap();
        for nth in 1.. {
            let injected = rig.sim.injected_failures();
            rig.sim.fail_nth(nth, Code::UNKNOWN);
            let slept = sleep(rig, &pool).is_ok();
            assert_eq!(slept, pool.stats().asleep > 0);
            let woke = rig.device.wake(&pool).is_ok();
            assert_eq!(woke, pool.stats().asleep == 0);
            rig.sim.clear_failures();

            rig.device.wake(&pool).unwrap();
            assert!(weights.iter().all(Owned::is_intact), "call {nth}");
            if rig.sim.injected_failures() == injected {
                assert!(nth > 30);
                break;
            }
        }
        drop(weights);
        assert_nothing_is_left(rig);
    });
}

#[test]
fn contents_and_figures_survive_any_order_of_events() {
    run(card(48 * MIB), |rig| {
        let mut state = 1_u64;
        let mut below = |bound: u64| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) % bound
        };
        let mut models = ["a", "b", "c"].map(|name| (rig.device.create_pool(name), Vec::new()));
        let mut checked = 0;
        for _ in 0..400 {
            let (pool, blocks) = &mut models[below(3) as usize];
            let bytes = 1 + below([3000, MIB, 7 * MIB][blocks.len() % 3]);
            match below(8) {
                0..3 if rig.device.memory_info().unwrap().available > 12 * MIB => {
                    blocks.push(rig.device.with_pool(pool, || rig.patterned(bytes)).unwrap());
                }
                3 | 4 if !blocks.is_empty() => drop(blocks.remove(bytes as usize % blocks.len())),
                5 if pool.stats().asleep == 0 => sleep(rig, pool).unwrap(),
                6 if rig.device.wake(pool).is_ok() => {
                    assert!(blocks.iter().all(Owned::is_intact));
                    checked += blocks.len();
                }
                _ => {}
            }
            let live = blocks.iter().map(|block| block.bytes.next_multiple_of(512));
            let stats = pool.stats();
            assert_eq!(stats.allocated.current + stats.asleep, live.sum::<u64>());
            assert_eq!(rig.device.stats().reserved.current, rig.sim.used_bytes(0));
        }
        assert!(checked > 100, "{checked}");
        drop(models);
        assert_nothing_is_left(rig);
    });
}
