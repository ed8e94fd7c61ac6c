//! How far reserved memory may pass live memory, on a card with room to spare.

use std::collections::VecDeque;

use tallow_sim::{Quirk, Work};

use crate::support::*;

fn roomy() -> Settings {
    card(80 * GIB).contents(false)
}

#[test]
fn without_virtual_memory_a_growing_scratch_replaces_its_pages() {
    run(roomy().quirk(Quirk::NoVirtualMemory), |rig| {
        rig.allocate(GIB);
        (1..=200).for_each(|step| rig.step(OWN, step * 4 * MIB));
        let stats = rig.device.stats();
        assert!(
            stats.reserved.peak <= stats.requested.peak * 5 / 4,
            "{stats}"
        );
    });
}

#[test]
fn a_host_that_runs_ahead_of_two_ordered_streams_needs_no_more_than_they_do() {
    run(roomy(), |rig| {
        let (fetch, compute) = (rig.stream(), rig.stream());
        let _kernel = rig.sim.hold(compute, &[]).unwrap();
        let mut layers = VecDeque::from([rig.allocate_on(fetch, 256 * MIB)]);
        for _ in 0..32 {
            layers.push_back(rig.allocate_on(fetch, 256 * MIB));
            rig.order(fetch, compute);
            let layer = layers.pop_front().unwrap();
            rig.sim.kernel(compute, &[layer]).unwrap();
            rig.cuda.free_async(layer, compute).unwrap();
            rig.order(compute, fetch);
        }
        assert_eq!(rig.device.stats().reserved.peak, 512 * MIB);
    });
}

#[test]
fn streams_that_hand_over_by_events_share_their_pages() {
    run(roomy(), |rig| {
        let streams = [(); 4].map(|()| rig.stream());
        let _kernel = rig.sim.hold(streams[0], &[]).unwrap();
        for pair in streams.windows(2) {
            rig.use_and_free(pair[0], GIB);
            rig.order(pair[0], pair[1]);
        }
        rig.use_and_free(streams[3], GIB);
        assert_eq!(rig.device.stats().reserved.peak, GIB);
    });
}

#[test]
fn an_event_says_nothing_of_frees_after_its_record_or_of_its_handles_next_owner() {
    run(roomy(), |rig| {
        let (giver, taker, late) = (rig.stream(), rig.stream(), rig.stream());
        let [first, second] = [GIB; 2].map(|bytes| rig.allocate_on(giver, bytes));
        let _kernel = rig.sim.hold(giver, &[first, second]).unwrap();
        rig.cuda.free_async(first, giver).unwrap();
        let event = rig.order(giver, taker);
        rig.cuda.free_async(second, giver).unwrap();
        rig.cuda.destroy_event(event).unwrap();

        let fresh = rig.cuda.create_event().unwrap();
        rig.cuda.wait_event(late, fresh).unwrap();
        rig.allocate_on(late, GIB);
        assert_eq!(rig.device.stats().reserved.peak / GIB, 3);
        rig.allocate_on(taker, 2 * GIB);
        assert_eq!(rig.device.stats().reserved.peak / GIB, 4);
    });
}

#[test]
fn an_event_that_is_recorded_again_unseen_lets_no_memory_be_reused_out_of_order() {
    run(roomy().work(Work::UntilWaited), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        rig.use_and_free(giver, GIB);
        let event = rig.cuda.create_event().unwrap();
        rig.cuda.record(event, giver).unwrap();
        rig.sim.cuda().record(event, taker).unwrap();
        rig.cuda.wait_event(taker, event).unwrap();
        // The race detector judges this.
        rig.step(taker, GIB);
    });
}

#[test]
fn of_many_streams_that_are_stuck_one_is_waited_for_once_and_then_the_pool_grows() {
    run(roomy(), |rig| {
        let streams = [(); 8].map(|()| rig.stream());
        let blocks = streams.map(|stream| rig.allocate_on(stream, GIB));
        let _kernels = streams.map(|stream| rig.sim.hold(stream, &[]).unwrap());
        for (block, stream) in blocks.into_iter().zip(streams) {
            rig.cuda.free_async(block, stream).unwrap();
        }
        rig.allocate(4 * GIB);
        rig.step(OWN, 4 * GIB);
        assert_eq!(rig.sim.calls("cuEventSynchronize"), 1);
        assert_eq!(rig.device.stats().reuse.stream_waits, 0);
    });
}
