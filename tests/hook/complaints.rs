//! Memory trouble that users of candle, Burn and other allocators have reported, in small.

use std::sync::mpsc;

use crate::support::*;

#[test]
fn the_temporaries_of_one_huge_operation_are_reused_and_can_be_given_back() {
    run(card(8 * GIB).contents(false), |rig| {
        let cumulative_sum = || {
            let temporaries = [1_024_000_000, 2_048_000_000].map(|bytes| rig.allocate(bytes));
            let result = rig.allocate(64_000);
            temporaries.into_iter().for_each(|block| rig.free(block));
            result
        };
        let result = cumulative_sum();
        let requested = rig.device.stats().requested;
        assert_eq!((requested.current, requested.peak), (64_000, 3_072_064_000));

        let creates = rig.sim.calls("cuMemCreate");
        rig.free(result);
        cumulative_sum();
        assert_eq!(rig.sim.calls("cuMemCreate"), creates);
        rig.device.empty_cache().unwrap();
        assert_eq!(rig.sim.used_bytes(0), 2 * MIB);
    });
}

#[test]
fn retained_intermediates_show_as_allocated_and_not_as_cache() {
    run(card(4 * GIB).contents(false), |rig| {
        let blocks = Vec::from_iter((0..200).map(|_| rig.allocate(8 * MIB)));
        let stats = rig.device.stats();
        assert_eq!(stats.allocated.current, 1600 * MIB);
        assert!(rig.sim.used_bytes(0) <= 1602 * MIB);
        blocks.into_iter().rev().for_each(|block| rig.free(block));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_batch_that_does_not_fit_is_accounted_for_and_the_next_one_runs() {
    run(card(GIB), |rig| {
        let (record, records) = mpsc::channel();
        let device = rig.device.clone();
        let callback = move |shortage: &tallow::Shortage| {
            record.send((*shortage, device.memory_info())).unwrap();
            false
        };
        rig.device.on_out_of_memory(callback).unwrap();
        rig.allocate(400 * MIB);
        let batch = rig.allocate(300 * MIB);
        let more = rig.cuda.alloc_async(400 * MIB, OWN);
        assert_eq!(more, Err(Code::OUT_OF_MEMORY));

        let (shortage, info) = records.try_recv().unwrap();
        let info = info.unwrap();
        let figures = [info.allocated.current, info.cached.current, info.free];
        assert_eq!(shortage.requested, 400 * MIB);
        assert_eq!(figures, [700 * MIB, 0, 324 * MIB]);
        rig.free(batch);
        rig.allocate(500 * MIB);
    });
}

#[test]
fn a_dropped_tensor_is_reused_and_a_trim_restores_the_drivers_free_figure() {
    run(card(GIB), |rig| {
        let free_at_first = rig.sim.cuda().memory_info();
        rig.free(rig.allocate(4_000_000));
        let creates = rig.sim.calls("cuMemCreate");
        rig.free(rig.allocate(4_000_000));
        assert_eq!(rig.sim.calls("cuMemCreate"), creates);
        rig.assert_nothing_is_left();
        assert_eq!(rig.sim.cuda().memory_info(), free_at_first);
    });
}

#[test]
fn true_exhaustion_fails_cleanly_however_often_it_is_tried() {
    run(card(GIB), |rig| {
        let blocks = Vec::from_iter((0..10).map(|_| rig.allocate(100 * MIB)));
        blocks.iter().for_each(|&block| rig.stamp(block, 100 * MIB));
        let handles = rig.sim.handles();
        for _ in 0..100 {
            let refused = Err(Code::OUT_OF_MEMORY);
            assert_eq!(rig.cuda.alloc_async(64 * MIB, OWN), refused);
            assert_eq!(rig.cuda.alloc(64 * MIB), refused);
        }
        assert_eq!(rig.sim.handles(), handles);
        for block in blocks {
            rig.assert_stamped(block, 100 * MIB);
        }
    });
}

#[test]
fn a_wait_after_each_round_does_not_cost_the_cache() {
    run(card(4 * GIB).contents(false), |rig| {
        let round = || {
            rig.free(rig.allocate(GIB));
            rig.cuda.synchronize(OWN).unwrap();
        };
        round();
        let calls = rig.sim.memory_calls();
        (1..100).for_each(|_| round());
        assert_eq!(rig.sim.memory_calls(), calls);
    });
}

#[test]
fn holes_smaller_than_a_page_fail_cleanly_and_show_as_cached_but_not_available() {
    run(card(GIB).contents(false), |rig| {
        rig.thin_out(&rig.fill(MIB));
        let large = rig.cuda.alloc_async(128 * MIB, OWN);
        assert_eq!(large, Err(Code::OUT_OF_MEMORY));
        let info = rig.device.memory_info().unwrap();
        assert_eq!((info.cached.current, info.available), (512 * MIB, 0));
        assert_eq!(rig.fill(MIB).len(), 512);
    });
}
