//! Graphs that never run together share one pool, and nothing else meets its memory.

use tallow::{Captures, Config, Mode};
use tallow_sim::cuda::{CaptureMode, Executable};
use tallow_sim::{Quirk, Work};

use crate::actors::are_apart;
use crate::support::*;

fn with_graph_pool(settings: Settings, body: impl FnOnce(&Rig)) {
    run_with(settings, Config::default().graph_pool(true), body);
}

/// A graph that passes `value` through three temporaries of `bytes` each, into `result`.
fn relay(rig: &Rig, value: u8, bytes: u64, result: u64) -> (Executable, [u64; 3]) {
    rig.capture(OWN, CaptureMode::Global, || {
        let [a, b, c] = [(); 3].map(|()| rig.allocate(bytes));
        rig.cuda.fill(a, value, bytes, OWN).unwrap();
        for (to, from, bytes) in [(b, a, bytes), (c, b, bytes), (result, c + bytes - 8, 8)] {
            rig.cuda.copy(to, from, bytes, OWN).unwrap();
        }
        [a, b, c].into_iter().for_each(|block| rig.free(block));
        [a, b, c]
    })
}

#[track_caller]
fn assert_relays(rig: &Rig, graph: Executable, value: u8, result: u64) {
    rig.cuda.launch_graph(graph, OWN).unwrap();
    assert_eq!(rig.cuda.read(result, 8, OWN).unwrap(), [value; 8]);
}

#[test]
fn two_graphs_alternate_with_ordinary_allocations_in_flat_memory() {
    let platforms = [
        (card(GIB), true),
        (card(GIB).quirk(Quirk::NoVirtualMemory), true),
        (card(GIB), false),
    ];
    for (settings, graph_pool) in platforms {
        run_with(settings, Config::default().graph_pool(graph_pool), |rig| {
            let result = rig.allocate(8);
            let graphs = [1, 2].map(|value| (relay(rig, value, 4 * MIB, result), value));
            let [mut first, mut second] = graphs.map(|((_, temporaries), _)| temporaries);
            first.sort_unstable();
            second.sort_unstable();
            assert_eq!(first == second, graph_pool);
            assert_eq!(rig.sim.calls("cuMemAllocAsync") == 0, graph_pool);

            for ((graph, temporaries), value) in graphs.into_iter().cycle().take(100) {
                let ordinary = rig.allocate(4 * MIB);
                rig.stamp(ordinary, 4 * MIB);
                assert!(
                    temporaries
                        .iter()
                        .all(|&at| are_apart(at, ordinary, 4 * MIB))
                );
                assert_relays(rig, graph, value, result);
                rig.assert_stamped(ordinary, 4 * MIB);
                rig.free(ordinary);
            }
            // Without virtual memory the pages come from the driver's pool, which rounds up.
            let peak = match rig.device.mode() {
                Mode::Caching => rig.device.stats().reserved.peak,
                _ => rig.sim.peak_bytes(0),
            };
            assert_eq!(peak, 18 * MIB);
        });
    }
}

#[test]
fn its_pages_stay_until_the_last_graph_and_its_launches_have_gone() {
    with_graph_pool(card(GIB).contents(false), |rig| {
        let result = rig.allocate(8);
        let [(first, _), (second, _)] = [1, 2].map(|value| relay(rig, value, 200 * MIB, result));
        let assert_pinned = || {
            assert_eq!(rig.device.empty_cache(), Ok(0));
            assert_eq!(rig.cuda.memory_info().unwrap().0, 422 * MIB);
            assert_eq!(
                rig.cuda.alloc_async(500 * MIB, OWN),
                Err(Code::OUT_OF_MEMORY)
            );
        };
        assert_pinned();
        rig.discard(first);
        assert_pinned();

        let stream = rig.cuda.create_stream().unwrap();
        let busy = rig.sim.hold(stream, &[]).unwrap();
        rig.cuda.launch_graph(second, stream).unwrap();
        rig.discard(second);
        assert_pinned();
        busy.release();
        rig.sim.finish();
        rig.free(rig.allocate(1000 * MIB));
        rig.free(result);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_result_outlives_its_capture_and_is_then_only_for_other_graphs() {
    with_graph_pool(card(GIB), |rig| {
        let (graph, result) = rig.capture(OWN, CaptureMode::Global, || {
            let result = rig.allocate(8 * MIB);
            rig.cuda.fill(result, 7, 8, OWN).unwrap();
            result
        });
        assert_relays(rig, graph, 7, result);
        rig.free(result);
        assert!(are_apart(result, rig.allocate(8 * MIB), 8 * MIB));
        rig.cuda.launch_graph(graph, OWN).unwrap();

        rig.sim.finish();
        let (_, next) = rig.capture(OWN, CaptureMode::Global, || rig.allocate(8 * MIB));
        assert_eq!(next, result);
    });
}

#[test]
fn a_capture_in_any_mode_takes_a_full_cards_busy_cache_without_a_wait_on_the_device() {
    for mode in CaptureMode::ALL {
        with_graph_pool(card(GIB).work(Work::UntilWaited), |rig| {
            rig.free(rig.allocate(900 * MIB));
            let (graph, ()) = rig.capture(OWN, mode, || {
                rig.free(rig.allocate(800 * MIB));
                assert_eq!(rig.cuda.alloc_async(2 * GIB, OWN), Err(Code::OUT_OF_MEMORY));
                assert_eq!(rig.cuda.alloc_async(0, OWN), Ok(0));
            });
            rig.cuda
                .launch_graph(graph, rig.cuda.create_stream().unwrap())
                .unwrap();
            let by_driver = ["cuMemAllocAsync", "cuStreamWaitEvent"].map(|f| rig.sim.calls(f));
            assert_eq!(by_driver, [0, 0]);
        });
    }
}

#[test]
fn the_streams_of_one_capture_share_nothing_but_later_captures_reuse_both_lanes() {
    with_graph_pool(card(GIB), |rig| {
        let event = rig.cuda.create_event().unwrap();
        let order = |first, then| {
            rig.cuda.record(event, first).unwrap();
            rig.cuda.wait_event(then, event).unwrap();
        };
        let fork_and_join = || {
            let branch = rig.cuda.create_stream().unwrap();
            let temporary = |stream| {
                let block = rig.allocate_on(stream, 8 * MIB);
                rig.cuda.free_async(block, stream).unwrap();
                block
            };
            rig.capture(OWN, CaptureMode::Global, || {
                order(OWN, branch);
                let blocks = [OWN, branch, OWN].map(temporary);
                order(branch, OWN);
                blocks
            })
        };
        let (_first, blocks) = fork_and_join();
        assert!(are_apart(blocks[0], blocks[1], 8 * MIB) && blocks[0] == blocks[2]);
        assert_eq!(fork_and_join().1, blocks);
    });
}

#[test]
fn a_block_that_a_capture_frees_but_did_not_allocate_on_that_stream_is_not_reused() {
    with_graph_pool(card(GIB), |rig| {
        let (branch, event) = (
            rig.cuda.create_stream().unwrap(),
            rig.cuda.create_event().unwrap(),
        );
        let order = |first, then| {
            rig.cuda.record(event, first).unwrap();
            rig.cuda.wait_event(then, event).unwrap();
        };
        let (_first, input) = rig.capture(OWN, CaptureMode::Global, || rig.allocate(8 * MIB));
        rig.capture(OWN, CaptureMode::Global, || {
            let passed_on = rig.allocate(8 * MIB);
            order(OWN, branch);
            rig.sim.kernel(branch, &[passed_on]).unwrap();
            rig.cuda.free_async(passed_on, branch).unwrap();
            rig.free(input);
            let next = rig.allocate(8 * MIB);
            assert!(are_apart(next, input, 8 * MIB) && are_apart(next, passed_on, 8 * MIB));
            order(branch, OWN);
        });
    });
}

#[test]
fn it_also_serves_captures_that_are_found_by_asking() {
    let config = Config::default().graph_pool(true).captures(Captures::Ask);
    run_with(card(GIB), config, |rig| {
        let runtime = rig.sim.cuda();
        runtime.begin_capture(OWN, CaptureMode::Global).unwrap();
        rig.free(rig.allocate(8 * MIB));
        let graph = runtime.end_capture(OWN).unwrap();
        assert_eq!(rig.device.stats().reserved.current, 8 * MIB);
        assert_eq!(rig.device.empty_cache(), Ok(0));

        runtime.destroy_graph(graph).unwrap();
        rig.sim.finish();
        rig.assert_nothing_is_left();
    });
}

#[test]
fn captures_into_a_graph_of_the_programs_share_no_temporaries() {
    with_graph_pool(card(GIB), |rig| {
        let graph = rig.cuda.create_graph().unwrap();
        let begin = || rig.cuda.begin_capture_to(OWN, graph, CaptureMode::Global);
        for _ in 0..2 {
            begin().unwrap();
            rig.free(rig.allocate(MIB));
            rig.cuda.end_capture(OWN).unwrap();
        }
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 2);
    });
}
