//! A graph capture stays valid whatever tallow does, and no replay meets reused memory.

use tallow::{Captures, Config};
use tallow_sim::cuda::{CaptureMode, Stream};
use tallow_sim::{Quirk, Work};

use crate::actors::{Log, are_apart, capture};
use crate::support::*;

const RELEASE_THRESHOLD: u32 = 4;

/// All that tallow does, from a stream's first use to its end, with the card nearly full.
fn keep_tallow_busy(rig: &Rig) {
    let stream = rig.cuda.create_stream().unwrap();
    let blocks = Vec::from_iter((0..20).map(|_| rig.allocate_on(stream, 40 * MIB)));
    for &block in blocks.iter().step_by(2) {
        rig.cuda.free_async(block, stream).unwrap();
    }
    let large = rig.allocate_on(stream, 500 * MIB);
    let too_large = rig.cuda.alloc_async(500 * MIB, stream);
    assert_eq!(too_large, Err(Code::OUT_OF_MEMORY));
    for &block in blocks.iter().skip(1).step_by(2).chain([&large]) {
        rig.cuda.free_async(block, stream).unwrap();
    }
    rig.cuda.destroy_stream(stream).unwrap();
    rig.cuda.memory_info().unwrap();
    rig.trim_pool_relaxed(0, 500 * MIB);
    rig.device.empty_cache().unwrap();
}

#[test]
fn a_capture_in_any_mode_survives_tallows_work_on_its_own_and_other_threads() {
    for version in [12000, 13000] {
        for mode in CaptureMode::ALL {
            run(card(GIB).quirk(Quirk::DriverVersion(version)), |rig| {
                for stream in [OWN, rig.cuda.create_stream().unwrap()] {
                    // Caches that tallow would like to fence, and must not just now.
                    let idle = rig.worker();
                    idle.run(|rig| rig.free(rig.allocate(10 * MIB)));
                    for stream in [stream, Stream::LEGACY] {
                        let block = rig.allocate_on(stream, 10 * MIB);
                        rig.cuda.free_async(block, stream).unwrap();
                    }

                    let (graph, ()) = rig.capture(stream, mode, || {
                        let node = rig.allocate_on(stream, MIB);
                        keep_tallow_busy(rig);
                        rig.on_new_thread(keep_tallow_busy);
                        rig.on_new_thread(|rig| rig.free(rig.allocate(MIB)));
                        rig.cuda.free_async(node, stream).unwrap();
                    });
                    rig.cuda.launch_graph(graph, stream).unwrap();
                    rig.assert_nothing_is_left();
                }
                let mode = rig.cuda.exchange_capture_mode(CaptureMode::Global);
                assert_eq!(mode, Ok(CaptureMode::Global));
            });
        }
    }
}

#[test]
fn a_card_can_be_first_used_beside_a_capture() {
    run(Settings::new().cards([GIB, GIB]), |rig| {
        let second = rig.cuda.retain_primary(1).unwrap();
        rig.capture(OWN, CaptureMode::Global, || {
            let other = rig.worker_in(second);
            other.run(|rig| rig.free(rig.allocate(MIB)));
        });
        assert_eq!(tallow::device(1).unwrap().stats().frees, 1);
    });
}

#[test]
fn what_a_capturing_stream_had_cached_serves_others_during_the_capture() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        rig.free(rig.allocate(800 * MIB));
        rig.capture(OWN, CaptureMode::Global, || {
            rig.on_new_thread(|rig| rig.allocate(800 * MIB))
        });
    });
}

#[test]
fn a_stream_that_has_joined_a_capture_is_treated_as_capturing() {
    run(card(GIB), |rig| {
        let branch = rig.cuda.create_stream().unwrap();
        let cached = rig.allocate_on(branch, 8 * MIB);
        let input = rig.allocate_on(branch, 8 * MIB);
        rig.cuda.free_async(cached, branch).unwrap();
        let event = rig.cuda.create_event().unwrap();
        let order = |first, then| {
            rig.cuda.record(event, first).unwrap();
            rig.cuda.wait_event(then, event).unwrap();
        };

        let (graph, node) = rig.capture(OWN, CaptureMode::Global, || {
            order(OWN, branch);
            let node = rig.allocate_on(branch, 8 * MIB);
            rig.sim.kernel(branch, &[input]).unwrap();
            rig.cuda.free_async(input, branch).unwrap();
            rig.on_new_thread(keep_tallow_busy);
            order(branch, OWN);
            node
        });
        assert!(are_apart(node, cached, 8 * MIB));
        (0..4).for_each(|_| _ = rig.allocate_on(branch, 8 * MIB));
        rig.cuda.launch_graph(graph, branch).unwrap();
    });
}

#[test]
fn a_temporary_of_a_graph_is_never_given_to_anything_else() {
    run(card(GIB), |rig| {
        rig.free(rig.allocate(48));
        let (graph, shape) = rig.capture(OWN, CaptureMode::Global, || {
            let shape = rig.allocate(48);
            rig.free(shape);
            shape
        });
        assert!((0..1000).all(|_| are_apart(shape, rig.allocate(48), 48)));
        (0..3).for_each(|_| rig.cuda.launch_graph(graph, OWN).unwrap());
    });
}

#[test]
fn a_result_of_a_graph_is_freed_by_the_driver() {
    run(card(GIB), |rig| {
        let (graph, result) = rig.capture(OWN, CaptureMode::Global, || rig.allocate(MIB));
        rig.cuda.launch_graph(graph, OWN).unwrap();
        rig.free(result);
        assert_eq!(rig.sim.calls("cuMemFreeAsync"), 1);
    });
}

#[test]
fn a_block_freed_during_a_capture_waits_for_the_graphs_end() {
    run(card(GIB), |rig| {
        let input = rig.allocate(600 * MIB);
        let (graph, ()) = rig.capture(OWN, CaptureMode::Global, || {
            rig.sim.kernel(OWN, &[input]).unwrap();
            rig.free(input);
        });
        let refused = Err(Code::OUT_OF_MEMORY);
        assert_eq!(rig.cuda.alloc_async(600 * MIB, OWN), refused);
        assert_eq!(rig.device.empty_cache(), Ok(0));

        let stream = rig.cuda.create_stream().unwrap();
        let busy = rig.sim.hold(stream, &[]).unwrap();
        rig.cuda.launch_graph(graph, stream).unwrap();
        rig.discard(graph);
        assert_eq!(rig.cuda.alloc_async(600 * MIB, OWN), refused);

        busy.release();
        rig.sim.finish();
        rig.allocate(600 * MIB);
    });
}

/// The driver would reuse it at once, so a full card does too.
#[test]
fn so_does_one_that_another_thread_frees_meanwhile_as_long_as_the_card_has_room() {
    run(card(GIB), |rig| {
        let input = rig.allocate(300 * MIB);
        let (graph, ()) = rig.capture(OWN, CaptureMode::Global, || {
            rig.sim.kernel(OWN, &[input]).unwrap();
            rig.on_new_thread(move |rig| rig.free(input));
        });
        assert_eq!(rig.device.empty_cache(), Ok(0));
        assert!(are_apart(input, rig.allocate(300 * MIB), 300 * MIB));
        rig.cuda.launch_graph(graph, OWN).unwrap();
        rig.discard(graph);
        rig.cuda.synchronize_context().unwrap();
        assert_eq!(rig.device.empty_cache(), Ok(300 * MIB));
    });
}

#[test]
fn a_block_that_a_dead_graph_used_is_freed_and_reused_like_any_other() {
    run(card(GIB), |rig| {
        let block = rig.allocate(MIB);
        let records = || rig.sim.calls("cuEventRecord");
        let (graph, ()) = rig.capture(OWN, CaptureMode::Global, || {
            let before = records();
            rig.sim.kernel(OWN, &[block]).unwrap();
            rig.device.empty_cache().unwrap();
            assert_eq!(records(), before);
        });
        rig.discard(graph);
        rig.free(block);
        rig.sim.finish();
        let stream = rig.cuda.create_stream().unwrap();
        assert_eq!(rig.allocate_on(stream, MIB), block);
    });
}

#[test]
fn however_a_capture_ends_hits_are_cheap_again_and_nothing_is_lost() {
    let endings: [fn(&Rig, Stream); 5] = [
        |rig, stream| {
            let graph = rig.cuda.end_capture(stream).unwrap();
            rig.cuda.destroy_graph(graph).unwrap();
        },
        |rig, stream| {
            rig.cuda.synchronize(stream).unwrap_err();
            rig.cuda.end_capture(stream).unwrap_err();
        },
        |rig, stream| rig.cuda.destroy_stream(stream).unwrap(),
        |rig, stream| {
            rig.cuda.destroy_stream(stream).unwrap();
            rig.on_new_thread(|rig| rig.cuda.begin_capture(OWN, CaptureMode::Relaxed).unwrap());
        },
        |rig, stream| {
            rig.cuda.destroy_stream(stream).unwrap();
            let unseen = rig.sim.cuda().create_stream().unwrap();
            rig.cuda
                .begin_capture(unseen, CaptureMode::Relaxed)
                .unwrap();
            rig.cuda.destroy_stream(unseen).unwrap();
        },
    ];
    for end in endings {
        run_with(
            card(GIB),
            Config::default().captures(Captures::Hooked),
            |rig| {
                let stream = rig.cuda.create_stream().unwrap();
                let input = rig.allocate_on(stream, 8 * MIB);
                rig.cuda.begin_capture(stream, CaptureMode::Global).unwrap();
                rig.cuda.free_async(input, stream).unwrap();
                end(rig, stream);
                rig.sim.finish();

                let pair = || rig.free(rig.cuda.alloc_async(512, OWN).unwrap());
                let others = || rig.sim.total_calls() - rig.sim.calls("cuCtxGetId");
                pair();
                let before = others();
                (0..100).for_each(|_| pair());
                assert_eq!(others(), before);
                rig.assert_nothing_is_left();
            },
        );
    }
}

#[test]
fn captures_begun_out_of_tallows_sight_are_found_by_asking() {
    for mode in CaptureMode::ALL {
        let config = Config::default().captures(Captures::Ask);
        run_with(card(GIB), config, |rig| {
            let (input, cached) = (rig.allocate(8 * MIB), rig.allocate(8 * MIB));
            rig.free(cached);
            let legacy = rig.allocate_on(Stream::LEGACY, 8 * MIB);
            rig.cuda.free_async(legacy, Stream::LEGACY).unwrap();

            rig.sim.cuda().begin_capture(OWN, mode).unwrap();
            let node = rig.allocate(8 * MIB);
            rig.sim.kernel(OWN, &[input]).unwrap();
            rig.free(input);
            rig.on_new_thread(keep_tallow_busy);
            let graph = rig.sim.cuda().end_capture(OWN).unwrap();

            assert!(are_apart(node, cached, 8 * MIB));
            (0..4).for_each(|_| _ = rig.allocate(8 * MIB));
            let graph = rig.cuda.instantiate(graph).unwrap();
            rig.cuda.launch_graph(graph, OWN).unwrap();
        });
    }
}

#[test]
fn a_free_in_a_capture_on_a_stream_of_the_runtimes_starts_the_asking() {
    let log = Log::start();
    run_with(
        card(GIB),
        Config::default().captures(Captures::Hooked),
        |rig| {
            let (runtime, input) = (rig.sim.cuda(), rig.allocate(8 * MIB));
            rig.cuda.synchronize(OWN).unwrap();
            let stream = runtime.create_stream().unwrap();
            let (graph, ()) = capture(runtime, stream, CaptureMode::Global, || {
                rig.sim.kernel(stream, &[input]).unwrap();
                rig.cuda.free_async(input, stream).unwrap();
                rig.on_new_thread(keep_tallow_busy);
            });
            assert!(are_apart(rig.allocate(8 * MIB), input, 8 * MIB));
            rig.cuda.launch_graph(graph, stream).unwrap();
            assert_eq!(log.count("remove `captures:hooked`"), 1);
        },
    );
}

#[test]
fn asking_does_not_strand_the_legacy_streams_cache_or_an_idle_threads() {
    let config = Config::default().captures(Captures::Ask);
    run_with(card(GIB), config, |rig| {
        let block = rig.allocate_on(Stream::NULL, 40 * MIB);
        rig.cuda.free_async(block, Stream::NULL).unwrap();
        let idle = rig.worker();
        idle.run(|rig| {
            let blocks = [rig.allocate(MIB), rig.allocate(60 * MIB)];
            blocks.into_iter().for_each(|block| rig.free(block));
        });
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_server_sizes_its_cache_captures_and_decodes_with_a_warm_pool() {
    run(card(16 * GIB).contents(false), |rig| {
        let step = || {
            let blocks = [3 * MIB, 4096, 40 * MIB].map(|bytes| rig.allocate(bytes));
            blocks.into_iter().for_each(|block| rig.free(block));
        };
        let weights = Vec::from_iter((0..40).map(|_| rig.allocate(100 * MIB)));
        rig.free(rig.allocate(6 * GIB));
        let pool = rig.cuda.default_pool(0).unwrap();
        rig.cuda.set_current_pool(0, pool).unwrap();
        rig.cuda.synchronize_context().unwrap();
        rig.cuda.trim_pool(pool, 0).unwrap();

        let (free, _) = rig.cuda.memory_info().unwrap();
        assert_eq!(free, 16 * GIB - 4000 * MIB);
        let cache = Vec::from_iter((0..32).map(|_| rig.allocate(free * 9 / 10 / 32)));

        let threshold = rig.cuda.pool_attribute(pool, RELEASE_THRESHOLD).unwrap();
        let set_threshold = |bytes| rig.cuda.set_pool_attribute(pool, RELEASE_THRESHOLD, bytes);
        set_threshold(u64::MAX).unwrap();
        step();
        let (graph, logits) = rig.capture(OWN, CaptureMode::Relaxed, || {
            step();
            rig.sim.kernel(OWN, &weights).unwrap();
            rig.sim.kernel(OWN, &cache).unwrap();
            rig.allocate(MIB)
        });
        set_threshold(threshold).unwrap();

        let decode = || {
            step();
            rig.cuda.launch_graph(graph, OWN).unwrap();
            rig.cuda.read(logits, 8, OWN).unwrap();
            rig.cuda.synchronize(OWN).unwrap();
        };
        decode();
        let calls = rig.sim.memory_calls();
        (1..100).for_each(|_| decode());
        assert_eq!(rig.sim.memory_calls(), calls);
        let stats = rig.device.stats();
        assert!(stats.failures == 0 && stats.cached.current >= 43 * MIB);
    });
}
