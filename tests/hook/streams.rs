//! Created streams: their ends, their fences, and pages that go or move while they work.

use tallow_sim::cuda::Stream;
use tallow_sim::{Quirk, Work};

use crate::actors::are_apart;
use crate::support::*;

#[test]
fn a_new_stream_with_a_dead_ones_handle_inherits_no_busy_block() {
    for new_card in [0, 1] {
        run(Settings::new().cards([GIB, GIB]), |rig| {
            let old = rig.cuda.create_stream().unwrap();
            let first = rig.allocate_on(old, 4 * MIB);
            let _busy = rig.sim.hold(old, &[first]).unwrap();
            rig.cuda.free_async(first, old).unwrap();
            rig.cuda.destroy_stream(old).unwrap();

            rig.cuda.bind(new_card).unwrap();
            let new = rig.cuda.create_stream().unwrap();
            assert_eq!(new, old);
            assert!(are_apart(first, rig.allocate_on(new, 4 * MIB), 4 * MIB));
            let stats = tallow::device(new_card).unwrap().stats();
            assert_eq!(stats.allocated.current, 4 * MIB);
        });
    }
}

#[test]
fn nor_does_it_if_the_old_one_was_destroyed_out_of_tallows_sight() {
    run(card(GIB), |rig| {
        let old = rig.cuda.create_stream().unwrap();
        let first = rig.allocate_on(old, 4 * MIB);
        let busy = rig.sim.hold(old, &[first]).unwrap();
        rig.cuda.free_async(first, old).unwrap();
        rig.sim.cuda().destroy_stream(old).unwrap();

        let second = rig.allocate_on(rig.cuda.create_stream().unwrap(), 4 * MIB);
        assert!(are_apart(first, second, 4 * MIB));
        busy.release();
        assert_eq!(rig.device.empty_cache(), Ok(4 * MIB));
    });
}

#[test]
fn a_block_outlives_its_stream() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let stream = rig.cuda.create_stream().unwrap();
        let block = rig.allocate_on(stream, 600 * MIB);
        rig.cuda.destroy_stream(stream).unwrap();
        rig.free(block);
        rig.free(rig.allocate(600 * MIB));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_stream_made_out_of_tallows_sight_is_served_by_the_driver_but_can_free() {
    run(card(GIB), |rig| {
        let unseen = rig.sim.cuda().create_stream().unwrap();
        let theirs = rig.allocate_on(unseen, 4 * MIB);
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 1);
        rig.cuda.free_async(theirs, unseen).unwrap();

        let ours = rig.allocate(4 * MIB);
        let busy = rig.sim.hold(unseen, &[ours]).unwrap();
        rig.cuda.free_async(ours, unseen).unwrap();
        rig.sim.cuda().destroy_stream(unseen).unwrap();
        assert!(are_apart(ours, rig.allocate(4 * MIB), 4 * MIB));
        busy.release();
        rig.sim.finish();
        assert_eq!(rig.allocate(4 * MIB), ours);
    });
}

#[test]
fn a_fence_that_could_not_be_recorded_or_queried_has_not_passed() {
    for call in ["cuEventCreate", "cuEventRecord", "cuEventQuery"] {
        run(card(GIB), |rig| {
            let stream = rig.cuda.create_stream().unwrap();
            let first = rig.allocate_on(stream, 8 * MIB);
            let busy = rig.sim.hold(stream, &[first]).unwrap();
            rig.sim.fail_every(call, Code::UNKNOWN);
            rig.cuda.free_async(first, stream).unwrap();
            assert!(are_apart(first, rig.allocate(8 * MIB), 8 * MIB));
            assert!(rig.sim.injected_failures() > 0);

            rig.sim.clear_failures();
            busy.release();
            assert_eq!(rig.device.empty_cache(), Ok(8 * MIB));
        });
    }
}

#[test]
fn a_kernel_fault_ends_a_wait_with_its_error() {
    run(card(GIB), |rig| {
        let (freed, live) = (rig.allocate(8 * MIB), rig.allocate(8 * MIB));
        let _busy = rig.sim.hold(OWN, &[freed]).unwrap();
        rig.free(freed);
        let trimmer = rig.worker();
        let trimmed = trimmer.start(|rig| rig.device.empty_cache());
        rig.until_a_thread_blocks();

        rig.sim.fault();
        let error = trimmed.recv().unwrap().unwrap_err().to_string();
        assert!(error.contains("ILLEGAL_ADDRESS"), "{error}");
        assert!(rig.sim.is_mapped(freed));
        rig.free(live);
        let large = rig.cuda.alloc_async(100 * MIB, OWN);
        assert_eq!(large, Err(Code::ILLEGAL_ADDRESS));
    });
}

#[test]
fn a_trim_from_another_card_unmaps_nothing_until_the_work_has_ended() {
    for stream in [Stream::NULL, OWN] {
        run(Settings::new().cards([GIB, GIB]), |rig| {
            let block = rig.allocate_on(stream, 64 * MIB);
            let busy = rig.sim.hold(stream, &[block]).unwrap();
            rig.cuda.free_async(block, stream).unwrap();
            let (pool, other) = (rig.cuda.default_pool(0), rig.cuda.bind(1).unwrap());

            let unmaps = rig.sim.calls("cuMemUnmap");
            rig.cuda.trim_pool(pool.unwrap(), 0).unwrap();
            let trimmer = rig.worker();
            let trimmed = trimmer.start(|rig| rig.device.empty_cache());
            rig.until_a_thread_blocks();
            assert_eq!(rig.sim.calls("cuMemUnmap"), unmaps);

            busy.release();
            assert_eq!(trimmed.recv().unwrap(), Ok(64 * MIB));
            assert_eq!(rig.cuda.current(), Ok(other));
            assert_eq!(trimmer.run(|rig| rig.cuda.current()), Ok(other));
        });
    }
}

#[test]
fn a_busy_page_moves_but_stays_mapped_where_its_old_work_expects_it() {
    run(card(GIB), |rig| {
        let blocks = rig.fill(8 * MIB);
        let busy = rig.sim.hold(OWN, &blocks).unwrap();
        let kept = rig.thin_out(&blocks);
        let stream = rig.cuda.create_stream().unwrap();

        let large = rig.allocate_on(stream, 500 * MIB);
        let reuse = rig.device.stats().reuse;
        assert!(reuse.pages_moved > 0 && reuse.stream_waits == 1);
        assert!(blocks.iter().all(|&block| rig.sim.is_mapped(block)));

        busy.release();
        rig.cuda.free_async(large, stream).unwrap();
        kept.into_iter().for_each(|block| rig.free(block));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_page_that_keeps_moving_loses_its_old_addresses_only_after_their_work() {
    let settings = card(128 * MIB).quirk(Quirk::AddressSpace(8 * GIB));
    run(settings.work(Work::UntilWaited), |rig| {
        let streams = [OWN, rig.cuda.create_stream().unwrap()];
        let mut pinned = Vec::new();
        // Each round pins the start of the last one's room, so the rest has to move.
        for stream in streams.into_iter().cycle().take(50) {
            let large = rig.allocate_on(stream, (126 - 2 * pinned.len() as u64) * MIB);
            rig.cuda.free_async(large, stream).unwrap();
            pinned.push((rig.allocate_on(stream, 2 * MIB), stream));
            pinned.rotate_right(1);
        }
        for (block, stream) in pinned {
            rig.cuda.free_async(block, stream).unwrap();
        }
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_small_live_block_keeps_its_page_and_its_bytes_while_the_rest_moves() {
    run(card(256 * MIB), |rig| {
        let blocks = rig.fill(MIB);
        blocks.iter().for_each(|&block| rig.free(block));
        let (mut small, mut filler) = (Vec::new(), Vec::new());
        for _ in 0..4 {
            small.push(rig.allocate(512));
            filler.extend((0..50).map(|_| rig.allocate(MIB)));
        }
        small.iter().for_each(|&block| rig.stamp(block, 512));
        filler.into_iter().for_each(|block| rig.free(block));

        let large = rig.allocate(240 * MIB);
        rig.cuda.fill(large, 0xFF, 240 * MIB, OWN).unwrap();
        assert!(rig.device.stats().reuse.pages_moved > 0);
        for block in small {
            rig.assert_stamped(block, 512);
        }
    });
}

#[test]
fn a_plain_free_still_waits_and_a_plain_block_is_good_on_every_stream() {
    run(card(GIB), |rig| {
        let stream = rig.cuda.create_stream().unwrap();
        let first = rig.cuda.alloc(8 * MIB).unwrap();
        let busy = rig.sim.hold(stream, &[first]).unwrap();
        let other = rig.worker();
        let done = other.start(move |rig| {
            rig.cuda.free(first).unwrap();
            let second = rig.cuda.alloc(8 * MIB).unwrap();
            rig.sim.kernel(OWN, &[second]).unwrap();
        });
        rig.until_a_thread_blocks();
        busy.release();
        done.recv().unwrap();
        assert_eq!(rig.sim.calls("cuMemAlloc"), 2);
    });
}

#[test]
fn either_free_call_takes_either_kind_of_block() {
    run(card(GIB), |rig| {
        let ours = rig.allocate(8 * MIB);
        rig.cuda.synchronize(OWN).unwrap();
        rig.cuda.free(ours).unwrap();
        rig.free(rig.cuda.alloc(8 * MIB).unwrap());
        rig.assert_nothing_is_left();
        assert_eq!(rig.sim.used_bytes(0), 0);
    });
}

#[test]
fn hundreds_of_streams_that_take_turns_share_their_pages_and_are_all_counted() {
    run(card(GIB).contents(false), |rig| {
        let streams = Vec::from_iter((0..200).map(|_| rig.stream()));
        for &stream in streams.iter().cycle().take(600) {
            rig.step(stream, 64 * MIB);
        }
        let live = streams
            .iter()
            .map(|&stream| rig.allocate_on(stream, 2 * MIB));
        let live = Vec::from_iter(live);
        let stats = rig.device.stats();
        assert_eq!((stats.allocations, stats.frees), (800, 600));
        assert_eq!(stats.allocated.current, 400 * MIB);
        live.into_iter().for_each(|block| rig.free(block));
        rig.device.empty_cache().unwrap();
        assert_eq!(rig.device.stats().reserved.current, 0);
    });
}
