//! Driver calls that fail, and calls that are wrong.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tallow::Config;
use tallow_sim::cuda::{CaptureMode, Stream};
use tallow_sim::{Quirk, Work};

use crate::support::*;

/// The program's own calls are made again if they fail, since the fault may have been theirs.
#[track_caller]
fn insist<T, E: std::fmt::Debug>(call: impl Fn() -> Result<T, E>) -> T {
    call().or_else(|_| call()).unwrap()
}

/// Grows, moves pages, takes them from another stream, fails, captures and trims.
fn work_hard(rig: &Rig) {
    let by_driver = || rig.sim.calls("cuMemAllocAsync");
    let earlier = by_driver();
    let allocate = |stream, bytes| {
        let block = insist(|| rig.cuda.alloc_async(bytes, stream));
        insist(|| rig.cuda.write(block, &block.to_le_bytes(), stream));
        block
    };
    let free = |stream, block: u64| {
        let stamp = insist(|| rig.cuda.read(block, 8, stream));
        assert_eq!(stamp, block.to_le_bytes());
        insist(|| rig.sim.kernel(stream, &[block]));
        insist(|| rig.cuda.free_async(block, stream));
    };
    let (stream, event) = (
        insist(|| rig.cuda.create_stream()),
        insist(|| rig.cuda.create_event()),
    );
    let small = allocate(Stream::LEGACY, 1000);
    let blocks = [(); 6].map(|()| allocate(OWN, 8 * MIB));
    blocks.iter().step_by(2).for_each(|&block| free(OWN, block));
    // The driver's pool grows in steps that leave no room for it.
    let large = allocate(
        stream,
        if by_driver() == earlier {
            40 * MIB
        } else {
            MIB
        },
    );
    rig.cuda.alloc_async(60 * MIB, OWN).unwrap_err();

    insist(|| rig.cuda.record(event, stream));
    insist(|| rig.cuda.wait_event(OWN, event));
    free(OWN, large);
    insist(|| rig.device.trim_to(40 * MIB));

    let input = allocate(OWN, 2 * MIB);
    insist(|| rig.cuda.begin_capture(stream, CaptureMode::Global));
    free_beside_a_capture(rig, input);
    let graph = insist(|| rig.cuda.end_capture(stream));
    insist(|| rig.cuda.destroy_graph(graph));

    for &block in blocks.iter().skip(1).step_by(2) {
        free(OWN, block);
    }
    free(Stream::LEGACY, small);
    insist(|| rig.cuda.destroy_stream(stream));
    insist(|| rig.cuda.destroy_event(event));
    insist(|| rig.device.empty_cache());
}

/// If the block is the driver's, only a relaxed thread may do this.
fn free_beside_a_capture(rig: &Rig, block: u64) {
    let mode = insist(|| rig.cuda.exchange_capture_mode(CaptureMode::Relaxed));
    insist(|| rig.cuda.free_async(block, OWN));
    insist(|| rig.cuda.exchange_capture_mode(mode));
}

#[test]
fn whichever_driver_call_fails_nothing_is_lost_and_the_next_request_works() {
    let platforms = [
        card(80 * MIB),
        card(80 * MIB).quirk(Quirk::DriverVersion(12000)),
        card(80 * MIB).quirk(Quirk::NoVirtualMemory),
    ];
    for settings in platforms {
        for code in [Code::UNKNOWN, Code::OUT_OF_MEMORY] {
            run(settings.clone().work(Work::UntilWaited), |rig| {
                let context = rig.cuda.current();
                let pool = rig.cuda.default_pool(0).unwrap();
                for nth in 1.. {
                    let failures = rig.sim.injected_failures();
                    rig.sim.fail_nth(nth, code);
                    work_hard(rig);
                    rig.sim.clear_failures();

                    // What tallow could not serve came from the driver's pool.
                    rig.cuda.synchronize_context().unwrap();
                    rig.sim.cuda().trim_pool(pool, 0).unwrap();
                    rig.assert_nothing_is_left();
                    assert_eq!(rig.sim.used_bytes(0), 0, "call {nth}");
                    assert_eq!(rig.sim.violations(), [], "call {nth}");
                    assert_eq!(rig.cuda.current(), context, "call {nth}");
                    if rig.sim.injected_failures() == failures {
                        assert!(nth > 200, "the work made only {nth} calls");
                        break;
                    }
                }
            });
        }
    }
}

#[test]
fn whichever_call_fails_while_a_card_is_first_used_the_next_request_works() {
    let config = Config::default().peer_access(false);
    run_with(Settings::new().cards([64 * MIB; 64]), config, |rig| {
        for card in 1.. {
            rig.cuda.bind(card).unwrap();
            let failures = rig.sim.injected_failures();
            rig.sim.fail_nth(card as u64, Code::UNKNOWN);
            let first = rig.cuda.alloc_async(MIB, OWN);
            rig.sim.clear_failures();
            first.into_iter().for_each(|block| rig.free(block));

            rig.allocate(MIB);
            let stats = tallow::device(card).unwrap().stats();
            assert_eq!(stats.allocated.current, MIB, "call {card}");
            if rig.sim.injected_failures() == failures {
                assert!(card > 10, "the first use made only {card} calls");
                break;
            }
        }
    });
}

#[test]
fn a_mapping_that_fails_halfway_is_undone_and_the_driver_serves_the_request() {
    for (call, nth) in [("cuMemCreate", 3), ("cuMemMap", 3), ("cuMemSetAccess", 1)] {
        run(card(GIB), |rig| {
            rig.sim.fail_nth_call(call, nth, Code::UNKNOWN);
            let block = rig.allocate(10 * MIB);
            assert_eq!(rig.sim.injected_failures(), 1);
            assert_eq!((rig.sim.handles(), rig.sim.mappings()), (0, 0));

            rig.free(block);
            rig.free(rig.allocate(10 * MIB));
            assert_eq!(rig.sim.calls("cuMemAllocAsync"), 1);
            rig.assert_nothing_is_left();
        });
    }
}

#[test]
fn memory_that_another_process_takes_in_the_middle_of_a_miss_is_made_up_for() {
    run(card(GIB), |rig| {
        rig.free(rig.allocate_on(OWN, 12 * MIB));
        rig.sim.fail_nth_call("cuMemCreate", 2, Code::OUT_OF_MEMORY);
        rig.free(rig.allocate(100 * MIB));
        assert_eq!(rig.sim.injected_failures(), 1);
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 0);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_double_or_wild_free_is_an_error_that_changes_nothing() {
    for settings in [card(GIB), card(GIB).quirk(Quirk::NoVirtualMemory)] {
        run(settings, |rig| {
            let stream = rig.cuda.create_stream().unwrap();
            let [live, freed, waiting] = [(); 3].map(|()| rig.allocate(8 * MIB));
            rig.stamp(live, 8 * MIB);
            rig.free(freed);
            let _busy = rig.sim.hold(stream, &[waiting]).unwrap();
            rig.cuda.free_async(waiting, stream).unwrap();
            let before = rig.device.stats();

            for address in [freed, waiting, live + 512, live + 1, live + 10 * GIB, 8] {
                let refused = Err(Code::INVALID_VALUE);
                assert_eq!(rig.cuda.free_async(address, OWN), refused);
                assert_eq!(rig.cuda.free_async(address, stream), refused);
                assert_eq!(rig.cuda.free(address), refused);
            }
            assert_eq!(rig.device.stats(), before);
            rig.assert_stamped(live, 8 * MIB);
            assert_eq!(rig.allocate(8 * MIB), freed);
        });
    }
}

#[test]
fn foreign_blocks_go_back_to_the_driver_through_either_call() {
    run(card(GIB), |rig| {
        rig.free(rig.allocate(MIB));
        let pool = rig.cuda.create_pool(0).unwrap();
        let foreign = || {
            [
                rig.sim.cuda().alloc_async(MIB, OWN).unwrap(),
                rig.cuda.alloc_from_pool(MIB, pool, OWN).unwrap(),
                rig.sim.cuda().alloc(MIB).unwrap(),
            ]
        };
        let (first, second) = (foreign(), foreign());
        rig.cuda.synchronize(OWN).unwrap();
        first.into_iter().for_each(|block| rig.free(block));
        second.iter().for_each(|&b| rig.cuda.free(b).unwrap());
        assert!(!first.iter().chain(&second).any(|&b| rig.sim.is_mapped(b)));

        let managed = rig.cuda.alloc_managed(MIB).unwrap();
        assert_eq!(rig.cuda.free_async(managed, OWN), Err(Code::NOT_SUPPORTED));
        rig.cuda.free(managed).unwrap();
        assert!(!rig.sim.is_mapped(managed));
        assert_eq!(rig.device.stats().frees, 1);
    });
}

#[test]
fn a_panic_does_not_cross_the_c_boundary() {
    /// Stands for any code of the program's that tallow calls.
    struct PanickingLog(AtomicBool);

    impl log::Log for PanickingLog {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, _: &log::Record<'_>) {
            assert!(!self.0.load(Relaxed), "the log is broken");
        }

        fn flush(&self) {}
    }

    static LOG: PanickingLog = PanickingLog(AtomicBool::new(true));
    run_with(card(GIB), Config::default(), |rig| {
        log::set_logger(&LOG).unwrap();
        log::set_max_level(log::LevelFilter::Error);
        let block = rig.allocate(600 * MIB);
        assert_eq!(rig.cuda.free_async(block + 1, OWN), Err(Code::UNKNOWN));
        LOG.0.store(false, Relaxed);

        let callback = |_: &_| panic!("the callback is broken");
        rig.device.on_out_of_memory(callback).unwrap();
        let second = rig.cuda.alloc_async(600 * MIB, OWN);
        assert_eq!(second, Err(Code::OUT_OF_MEMORY));
        rig.free(block);
        rig.assert_nothing_is_left();
    });
}
