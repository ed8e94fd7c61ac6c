//! Nobody goes without memory or addresses that tallow only keeps idle.

#![allow(unsafe_code)]

use tallow::Config;
use tallow_sim::cuda::{CaptureMode, Cuda, Location, Stream};
use tallow_sim::{Quirk, Work};

use crate::support::*;

const RELEASE_THRESHOLD: u32 = 4;

#[test]
fn every_way_to_take_memory_gets_the_idle_pages() {
    type Way = fn(&Cuda) -> Result<(), Code>;
    let ways: [Way; 6] = [
        |cuda| cuda.alloc(512 * MIB).map(drop),
        |cuda| cuda.create(512 * MIB, 0).map(drop),
        |cuda| cuda.alloc_pitched(MIB, 512).map(drop),
        |cuda| cuda.create_array(32 << 10, 16 << 10).map(drop),
        |cuda| {
            cuda.alloc_from_pool(512 * MIB, cuda.default_pool(0)?, OWN)
                .map(drop)
        },
        |cuda| {
            cuda.alloc_from_pool(512 * MIB, cuda.create_pool(0)?, OWN)
                .map(drop)
        },
    ];
    for way in ways {
        run(card(GIB).contents(false), |rig| {
            rig.step(rig.stream(), 768 * MIB);
            assert_eq!(rig.reported_free(), GIB);
            assert_eq!(way(&rig.cuda), Ok(()));
        });
    }
}

#[test]
fn so_it_does_what_a_library_has_left_idle_in_the_drivers_pool() {
    type Way = fn(&Cuda) -> Result<(), Code>;
    let ways: [Way; 2] = [
        |cuda| cuda.alloc(400 * MIB).map(drop),
        |cuda| cuda.create(400 * MIB, 0).map(drop),
    ];
    for way in ways {
        run(card(GIB).contents(false), |rig| {
            let (library, stream) = (rig.sim.cuda(), rig.stream());
            let block = library.alloc_async(400 * MIB, stream).unwrap();
            library.free_async(block, stream).unwrap();
            while rig.cuda.query_stream(stream).is_err() {}
            rig.allocate_on(stream, 400 * MIB);
            assert_eq!(way(&rig.cuda), Ok(()));
        });
    }
}

#[test]
fn a_new_context_gets_the_idle_pages() {
    run(card(2 * GIB).charges(true).contents(false), |rig| {
        rig.step(OWN, 1300 * MIB);
        rig.cuda.create_context(0).unwrap();
    });
}

#[test]
fn a_graph_that_is_first_used_after_a_large_step_gets_its_memory() {
    for is_uploaded in [false, true] {
        run(card(GIB).contents(false), |rig| {
            let work = || rig.use_and_free(OWN, 512 * MIB);
            let (graph, ()) = rig.capture(OWN, CaptureMode::Global, work);
            rig.step(OWN, 768 * MIB);
            if is_uploaded {
                rig.cuda.upload_graph(graph, OWN).unwrap();
            }
            rig.cuda.launch_graph(graph, OWN).unwrap();
        });
    }
}

#[test]
fn a_call_that_cannot_fit_still_fails() {
    run(card(GIB), |rig| {
        rig.allocate(768 * MIB);
        assert_eq!(rig.cuda.create(512 * MIB, 0), Err(Code::OUT_OF_MEMORY));
    });
}

#[test]
fn the_linked_runtime_gets_the_idle_pages_and_keeps_no_stale_error() {
    run(card(GIB).contents(false), |rig| {
        rig.step(OWN, 768 * MIB);
        let (mut address, mut free, mut total) = (0u64, 0, 0);
        // SAFETY: each call writes only to its outputs, and the last takes no arguments.
        unsafe {
            assert_eq!(
                tallow::__private::entries::cudaMemGetInfo(&raw mut free, &raw mut total),
                0
            );
            assert_eq!(
                tallow::__private::entries::cudaMalloc((&raw mut address).addr(), free),
                0
            );
            let last_error = rig.cuda.symbol(c"cudaGetLastError").unwrap();
            assert_eq!(
                std::mem::transmute::<usize, extern "C" fn() -> u32>(last_error)(),
                0
            );
        }
        assert_eq!(free as u64, GIB);
    });
}

#[test]
fn a_library_behind_the_hook_finds_the_headroom_again_and_again() {
    run(card(GIB).contents(false), |rig| {
        rig.step(OWN, 1000 * MIB);
        for _ in 0..12 {
            rig.sim.cuda().runtime_alloc(60 * MIB).unwrap();
            rig.step(OWN, MIB);
        }
    });
}

#[test]
fn blocks_from_a_named_pool_count_against_the_limit() {
    for is_default in [true, false] {
        run_with(card(GIB), Config::default().limit(256 * MIB), |rig| {
            let cuda = rig.cuda;
            let pool = if is_default {
                cuda.default_pool(0)
            } else {
                cuda.create_pool(0)
            };
            let allocate = || cuda.alloc_from_pool(32 * MIB, pool.unwrap(), OWN).ok();
            let first = allocate().unwrap();
            assert_eq!(rig.reported_free(), 224 * MIB);
            assert_eq!(std::iter::from_fn(allocate).count(), 7);
            rig.free(first);
            assert!(allocate().is_some());
        });
    }
}

#[test]
fn a_pool_that_is_made_current_by_its_location_serves_the_program() {
    run(card(GIB), |rig| {
        rig.allocate(MIB);
        let pool = rig.cuda.create_pool(0).unwrap();
        rig.cuda.set_pool_at(Location::card(0), pool).unwrap();
        rig.allocate(MIB);
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 1);
    });
}

#[test]
fn rationed_addresses_are_taken_as_they_are_needed_and_given_back() {
    let board = card(8 * GIB).quirk(Quirk::AddressSpace(16 * GIB));
    run(board.contents(false), |rig| {
        rig.allocate(64 * MIB);
        let most = rig.cuda.reserve(15 * GIB).unwrap();
        rig.cuda.unreserve(most, 15 * GIB).unwrap();

        rig.step(OWN, 6 * GIB);
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 0);
        rig.cuda.reserve(15 * GIB).unwrap();
    });
}

/// What a server sees of a step of 256 MiB, by the fall in free memory after each thing it does.
fn measure_a_step(cuda: Cuda, threshold: u64) -> [u64; 3] {
    let pool = cuda.default_pool(0).unwrap();
    (cuda.set_pool_attribute(pool, RELEASE_THRESHOLD, threshold)).unwrap();
    let before = cuda.memory_info().unwrap().0;
    let fall = || before - cuda.memory_info().unwrap().0;
    (cuda.free_async(cuda.alloc_async(256 * MIB, OWN).unwrap(), OWN)).unwrap();
    let unwaited = fall();
    cuda.synchronize(OWN).unwrap();
    let waited = fall();
    cuda.trim_pool(pool, 0).unwrap();
    [unwaited, waited, fall()]
}

#[test]
fn a_step_shows_in_the_free_memory_wherever_the_driver_shows_it() {
    for threshold in [0, 64 * MIB, u64::MAX] {
        run(card(GIB).work(Work::UntilWaited), |rig| {
            let on_the_driver = measure_a_step(rig.sim.cuda(), threshold);
            assert_eq!(on_the_driver[0], 256 * MIB);
            assert_eq!(measure_a_step(rig.cuda, threshold), on_the_driver);
        });
    }
}

#[test]
fn queued_frees_in_the_drivers_pool_serve_a_stream_of_tallows() {
    // The second request also needs the pages that tallow keeps idle.
    for bytes in [600 * MIB, 900 * MIB] {
        run(card(GIB).work(Work::UntilWaited).contents(false), |rig| {
            rig.step(OWN, 300 * MIB);
            let theirs = rig.sim.cuda().create_stream().unwrap();
            rig.use_and_free(theirs, 600 * MIB);
            rig.step(OWN, bytes);
        });
    }
}

#[test]
fn without_virtual_memory_the_rest_of_the_drivers_pool_is_no_reason_to_leave_it_a_request() {
    let board = card(GIB).quirk(Quirk::NoVirtualMemory);
    run(board.contents(false), |rig| {
        rig.step(OWN, 600 * MIB);
        rig.allocate(700 * MIB);
        assert_eq!(rig.device.stats().allocated.current, 700 * MIB);
    });
}

#[test]
fn a_capture_does_not_keep_what_another_stream_has_freed_of_the_legacy_streams() {
    run(card(GIB).contents(false), |rig| {
        let (user, taker) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(Stream::LEGACY, 600 * MIB);
        let event = rig.cuda.create_event().unwrap();
        rig.cuda.record(event, Stream::LEGACY).unwrap();
        rig.cuda.wait_event(user, event).unwrap();
        rig.cuda.free_async(block, user).unwrap();
        rig.capture(OWN, CaptureMode::Relaxed, || rig.step(taker, 600 * MIB));
    });
}

#[test]
fn a_capture_on_a_non_blocking_stream_does_not_keep_the_legacy_streams_small_frees() {
    run(card(GIB).contents(false), |rig| {
        let (captured, taker) = (rig.stream(), rig.stream());
        rig.use_and_free(Stream::LEGACY, 512);
        rig.use_and_free(Stream::LEGACY, 512);
        rig.capture(captured, CaptureMode::Relaxed, || rig.step(taker, GIB));
    });
}

#[test]
fn without_virtual_memory_what_is_called_free_can_be_had() {
    let board = card(GIB).quirk(Quirk::NoVirtualMemory);
    run(board.contents(false), |rig| {
        rig.allocate(40 * MIB);
        rig.step(OWN, 10 * MIB);
        rig.cuda.alloc(rig.reported_free()).unwrap();
    });
}

#[test]
fn what_is_idle_in_a_pool_of_the_programs_serves_tallow() {
    run(card(GIB).contents(false), |rig| {
        let (cuda, pool) = (&rig.cuda, rig.cuda.create_pool(0).unwrap());
        cuda.set_pool_attribute(pool, RELEASE_THRESHOLD, u64::MAX)
            .unwrap();
        rig.free(cuda.alloc_from_pool(768 * MIB, pool, OWN).unwrap());
        cuda.synchronize(OWN).unwrap();
        rig.allocate(768 * MIB);
    });
}

#[test]
fn a_block_that_waited_and_the_drivers_queued_frees_serve_one_request_together() {
    run(card(GIB).work(Work::UntilWaited).contents(false), |rig| {
        let (owner, theirs) = (rig.stream(), rig.sim.cuda().create_stream().unwrap());
        let block = rig.allocate_on(owner, 400 * MIB);
        rig.cuda.synchronize(owner).unwrap();
        rig.sim.kernel(owner, &[]).unwrap();
        rig.cuda.free(block).unwrap();
        rig.use_and_free(theirs, 400 * MIB);
        rig.step(OWN, 900 * MIB);
    });
}

#[test]
fn a_blocking_stream_takes_what_the_legacy_stream_has_freed_and_leaves_the_rest_to_others() {
    run(card(GIB).contents(false), |rig| {
        let block = rig.allocate_on(Stream::LEGACY, 600 * MIB);
        let _kernel = rig.sim.hold(Stream::LEGACY, &[block]).unwrap();
        rig.cuda.free_async(block, Stream::LEGACY).unwrap();
        rig.allocate_on(OWN, 300 * MIB);
        rig.sim.cuda().alloc(400 * MIB).unwrap();
    });
}

#[test]
fn many_streams_that_each_keep_a_small_block_share_pages() {
    run(card(GIB), |rig| {
        let streams = [(); 600].map(|()| rig.stream());
        let blocks = streams.map(|stream| rig.allocate_on(stream, 256));
        rig.step(OWN, 900 * MIB);
        for (block, stream) in blocks.into_iter().zip(streams) {
            rig.cuda.free_async(block, stream).unwrap();
        }
        assert_eq!(rig.device.stats().requested.current, 0);
    });
}
