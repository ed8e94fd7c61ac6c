//! What the CUDA runtime, or a library, does behind the hook's back.

#![allow(unsafe_code)]

use tallow::Config;
use tallow_sim::Quirk;
use tallow_sim::cuda::{CaptureMode, Stream};

use crate::actors::{are_apart, capture};
use crate::support::*;

#[test]
fn the_replay_of_an_unseen_capture_leaves_later_blocks_alone() {
    run(card(GIB), |rig| {
        for stream in [rig.stream(), OWN] {
            rig.use_and_free(stream, 48 * MIB);
            let (graph, ()) = capture(rig.sim.cuda(), stream, CaptureMode::ThreadLocal, || {
                let temporary = rig.allocate_on(stream, 8 * MIB);
                rig.cuda.fill(temporary, 9, 8 * MIB, stream).unwrap();
                rig.cuda.free_async(temporary, stream).unwrap();
            });
            let kept = rig.allocate_on(stream, 8 * MIB);
            rig.cuda.fill(kept, 7, 8 * MIB, stream).unwrap();
            rig.sim.cuda().launch_graph(graph, stream).unwrap();
            assert_eq!(rig.cuda.read(kept, 1, stream).unwrap(), [7]);
        }
    });
}

#[test]
fn an_unseen_capture_stays_valid_while_other_threads_allocate() {
    run(card(GIB), |rig| {
        let (idle, stream) = (rig.worker(), rig.stream());
        idle.run(|rig| (0..3).for_each(|_| rig.use_and_free(OWN, 3 * MIB)));
        rig.use_and_free(Stream::LEGACY, 3 * MIB);
        for stream in [stream, OWN] {
            rig.use_and_free(stream, 48 * MIB);
            capture(rig.sim.cuda(), stream, CaptureMode::ThreadLocal, || {
                rig.on_new_thread(|rig| {
                    rig.use_and_free(OWN, 900 * MIB);
                    rig.device.empty_cache().unwrap();
                });
            });
        }
    });
}

#[test]
fn a_block_that_is_freed_in_a_capture_on_a_stream_of_the_runtimes_comes_back_after_the_graph() {
    run(card(GIB), |rig| {
        let (runtime, input) = (rig.sim.cuda(), rig.allocate(8 * MIB));
        rig.cuda.synchronize(OWN).unwrap();
        let stream = runtime.runtime_create_stream().unwrap();
        let (graph, ()) = capture(runtime, stream, CaptureMode::Global, || {
            rig.sim.kernel(stream, &[input]).unwrap();
            rig.cuda.free_async(input, stream).unwrap();
            rig.on_new_thread(|rig| rig.device.empty_cache().unwrap());
        });
        rig.cuda.launch_graph(graph, stream).unwrap();
        rig.discard(graph);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_new_event_has_never_been_recorded() {
    run(card(GIB), |rig| {
        let _kernel = rig.sim.hold(OWN, &[]).unwrap();
        let event = rig.cuda.create_event().unwrap();
        rig.sim.cuda().record(event, OWN).unwrap();
        rig.cuda.destroy_event(event).unwrap();
        assert_eq!(
            rig.cuda.query_event(rig.cuda.create_event().unwrap()),
            Ok(())
        );
    });
}

#[test]
fn a_context_that_ends_through_the_runtimes_functions_gives_its_memory_back() {
    // SAFETY: each takes a device's ordinal, or nothing.
    let endings: [fn() -> u32; 3] = unsafe {
        [
            || tallow::__private::entries::cuDevicePrimaryCtxReset(0),
            || tallow::__private::entries::cuDevicePrimaryCtxRelease(0),
            || tallow::__private::entries::cudaDeviceReset(),
        ]
    };
    for end in endings {
        run(card(GIB), |rig| {
            rig.step(Stream::NULL, 512 * MIB);
            rig.use_and_free(Stream::NULL, MIB);
            assert_eq!(end(), 0);
            assert_eq!(rig.sim.used_bytes(0), 0);
            rig.sim.cuda().runtime_set_card(0).unwrap();
            rig.step(Stream::NULL, 512 * MIB);
        });
    }
}

#[test]
fn after_an_unseen_reset_no_dead_stream_event_or_page_is_used() {
    for settings in [card(GIB), card(GIB).quirk(Quirk::NoVirtualMemory)] {
        run(settings, |rig| {
            let library = rig.sim.cuda();
            let old = rig.stream();
            for stream in [Stream::NULL, OWN, old] {
                rig.use_and_free(stream, 100 * MIB);
            }
            library.runtime_reset().unwrap();
            library.runtime_set_card(0).unwrap();

            let namesake = library.runtime_create_stream().unwrap();
            assert_eq!(namesake, old);
            for stream in [namesake, OWN, Stream::NULL] {
                let block = rig.allocate_on(stream, 100 * MIB);
                let _kernel = rig.sim.hold(stream, &[block]).unwrap();
                rig.cuda.free_async(block, stream).unwrap();
                rig.allocate_on(rig.stream(), 100 * MIB);
            }
        });
    }
}

#[test]
fn a_block_outlives_its_context_even_without_virtual_memory() {
    run(card(GIB).quirk(Quirk::NoVirtualMemory), |rig| {
        let block = rig.patterned(3 * MIB);
        rig.cuda.reset_primary(0).unwrap();
        rig.cuda.bind(0).unwrap();
        assert!(block.is_intact());
    });
}

#[test]
fn the_runtime_can_free_a_block_of_tallows_and_its_own() {
    run(card(GIB), |rig| {
        let stream = rig.stream();
        for is_plain in [true, false] {
            let blocks = [
                rig.allocate_on(stream, 600 * MIB),
                rig.sim.cuda().runtime_alloc(MIB).unwrap(),
            ];
            rig.cuda.synchronize(stream).unwrap();
            for block in blocks {
                match is_plain {
                    true => rig.cuda.runtime_free(block).unwrap(),
                    false => rig.cuda.runtime_free_async(block, stream).unwrap(),
                }
            }
        }
        rig.assert_nothing_is_left();
        assert_eq!(rig.sim.used_bytes(0), 0);
    });
}

#[test]
fn a_stream_that_the_linked_runtime_destroys_is_not_used_again() {
    run(card(GIB), |rig| {
        let stream = rig.stream();
        (0..3).for_each(|_| rig.use_and_free(stream, 512));
        // SAFETY: the stream is ours.
        let code = unsafe { tallow::__private::entries::cudaStreamDestroy(stream.0) };
        assert_eq!(code, 0);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_graph_shares_nothing_with_a_destroyed_one_that_still_runs() {
    run_with(card(GIB), Config::default().graph_pool(true), |rig| {
        let new_graph = || {
            rig.capture(OWN, CaptureMode::Global, || {
                let temporary = rig.allocate(8 * MIB);
                rig.free(temporary);
                temporary
            })
        };
        let (first, second) = (rig.stream(), rig.stream());
        let (old, old_temporary) = new_graph();
        let kernel = rig.sim.hold(first, &[]).unwrap();
        rig.cuda.launch_graph(old, first).unwrap();
        rig.cuda.destroy_executable(old).unwrap();

        let (new, new_temporary) = new_graph();
        assert!(are_apart(old_temporary, new_temporary, 8 * MIB));
        rig.cuda.launch_graph(new, second).unwrap();
        rig.cuda.synchronize(second).unwrap();
        kernel.release();

        let (third, third_temporary) = new_graph();
        assert_eq!(third_temporary, new_temporary);
        [new, third]
            .into_iter()
            .for_each(|graph| rig.discard(graph));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_capture_that_ends_out_of_sight_keeps_no_later_free() {
    run(card(GIB).contents(false), |rig| {
        for stream in [rig.stream(), OWN] {
            let block = rig.allocate_on(stream, 600 * MIB);
            rig.cuda.begin_capture(stream, CaptureMode::Global).unwrap();
            let _graph = rig.sim.cuda().end_capture(stream).unwrap();
            rig.cuda.synchronize(stream).unwrap();
            rig.on_new_thread(move |rig| {
                rig.free(block);
                rig.step(OWN, 600 * MIB);
            });
        }
    });
}

#[test]
fn a_stream_that_is_replaced_out_of_sight_inherits_nothing() {
    run(card(GIB), |rig| {
        let (stream, library) = (rig.stream(), rig.sim.cuda());
        let block = rig.allocate_on(stream, MIB);
        let _kernel = rig.sim.hold(stream, &[block]).unwrap();
        rig.cuda.free_async(block, stream).unwrap();
        library.destroy_stream(stream).unwrap();
        assert_eq!(library.create_stream(), Ok(stream));
        assert_ne!(rig.allocate_on(stream, MIB), block);
    });
}

#[test]
fn a_free_that_the_program_has_looked_up_takes_tallows_blocks() {
    run(card(GIB), |rig| {
        let free = rig.cuda.find_function(c"cuMemFreeAsync", 12000, 0).unwrap();
        let find = |name: &_| (name == c"cuMemFreeAsync").then_some(free);
        // SAFETY: it is the function of that name.
        let looked_up = unsafe { rig.sim.cuda().through(find) };
        let block = rig.allocate_on(OWN, 8 * MIB);
        looked_up.free_async(block, OWN).unwrap();
        assert_eq!(rig.device.stats().requested.current, 0);
    });
}
