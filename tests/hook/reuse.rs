//! Caching, its figures, and requests that cannot be served.

use crate::support::*;

#[test]
fn a_freed_block_serves_the_next_request_without_the_driver() {
    run(card(GIB), |rig| {
        let first = rig.allocate(4_000_000);
        rig.free(first);
        let calls = rig.sim.memory_calls();
        assert_eq!(rig.allocate(4_000_000), first);
        assert_eq!(rig.sim.memory_calls(), calls);
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 0);

        let reuse = rig.device.stats().reuse;
        assert_eq!(
            (reuse.hits, reuse.misses, reuse.bytes_reused),
            (1, 1, 4_000_256)
        );
        assert_eq!(
            reuse.driver_calls,
            calls - rig.sim.calls("cuMemAddressReserve") - rig.sim.calls("cuMemAddressFree")
        );
    });
}

#[test]
fn a_hit_asks_the_driver_only_about_the_context_and_captures() {
    run(card(GIB), |rig| {
        let pair = || rig.free(rig.cuda.alloc_async(512, OWN).unwrap());
        pair();
        let questions = || ["cuCtxGetId", "cuStreamIsCapturing"].map(|name| rig.sim.calls(name));
        let (before, total) = (questions(), rig.sim.total_calls());
        (0..1000).for_each(|_| pair());
        assert_eq!(questions(), before.map(|calls| calls + 2000));
        assert_eq!(rig.sim.total_calls(), total + 4000);
    });
}

#[test]
fn every_gauge_has_an_exact_peak_that_resets() {
    run(card(GIB), |rig| {
        let gauges = || {
            let stats = rig.device.stats();
            [
                stats.requested,
                stats.allocated,
                stats.reserved,
                stats.cached,
            ]
            .map(|g| (g.current, g.peak))
        };
        let large = rig.allocate(100 * MIB);
        rig.allocate(50 * MIB - 1);
        rig.free(large);
        rig.allocate(20 * MIB);
        let (now, most) = (70 * MIB, 150 * MIB);
        assert_eq!(
            gauges(),
            [
                (now - 1, most - 1),
                (now, most),
                (most, most),
                (80 * MIB, 100 * MIB)
            ]
        );

        assert_eq!(rig.device.empty_cache(), Ok(80 * MIB));
        rig.device.reset_peaks();
        assert_eq!(
            gauges(),
            [(now - 1, now - 1), (now, now), (now, now), (0, 0)]
        );
        let info = rig.device.memory_info().unwrap();
        assert_eq!((info.total, info.free), (GIB, GIB - now));
    });
}

#[test]
fn peaks_count_streams_together_only_while_both_hold_memory() {
    run(card(GIB), |rig| {
        let streams = [OWN, rig.cuda.create_stream().unwrap()];
        for stream in streams.into_iter().cycle().take(6) {
            rig.cuda
                .free_async(rig.allocate_on(stream, 10 * MIB), stream)
                .unwrap();
        }
        assert_eq!(rig.device.stats().allocated.peak, 10 * MIB);
        for (block, stream) in streams.map(|stream| (rig.allocate_on(stream, 6 * MIB), stream)) {
            rig.cuda.free_async(block, stream).unwrap();
        }
        assert_eq!(rig.device.stats().allocated.peak, 12 * MIB);
    });
}

#[test]
fn empty_absurd_and_unaffordable_requests_change_nothing() {
    run(card(GIB), |rig| {
        let live = rig.allocate(600 * MIB);
        rig.stamp(live, 600 * MIB);
        rig.free(rig.allocate(100 * MIB));
        let before = rig.device.stats();

        assert_eq!(rig.cuda.alloc_async(0, OWN), Ok(0));
        rig.free(0);
        for bytes in [425 * MIB, GIB + 1, 1 << 50, u64::MAX - 511, u64::MAX] {
            assert_eq!(
                rig.cuda.alloc_async(bytes, OWN),
                Err(Code::OUT_OF_MEMORY),
                "{bytes}"
            );
        }

        let after = rig.device.stats();
        assert_eq!(
            (after.allocated, after.reserved),
            (before.allocated, before.reserved)
        );
        rig.assert_stamped(live, 600 * MIB);
        rig.allocate(424 * MIB);
    });
}
