//! Where a platform lacks something, tallow falls back and says so once.

use tallow_sim::{Quirk, Work};

use crate::actors::Log;
use crate::support::*;

/// Blocks of several sizes on two streams, twice over. Returns the second round's driver calls.
fn calls_when_warm(rig: &Rig) -> u64 {
    let streams = [OWN, rig.cuda.create_stream().unwrap()];
    let round = || {
        let before = rig.sim.memory_calls();
        let wanted = [100, 3 * MIB, MIB, 50 * MIB].into_iter();
        let wanted = wanted.zip(streams.into_iter().cycle());
        let blocks = Vec::from_iter(wanted.map(|(bytes, on)| (rig.allocate_on(on, bytes), on)));
        for (block, stream) in blocks {
            rig.cuda.free_async(block, stream).unwrap();
        }
        rig.sim.memory_calls() - before
    };
    round();
    round()
}

#[test]
fn without_virtual_memory_plain_allocations_are_cached() {
    let log = Log::start();
    run(card(GIB).quirk(Quirk::NoVirtualMemory), |rig| {
        assert_eq!(calls_when_warm(rig), 0);
        rig.fill(8 * MIB).into_iter().for_each(|b| rig.free(b));
        rig.free(rig.allocate(1000 * MIB));
        rig.assert_nothing_is_left();
        assert_eq!(rig.sim.used_bytes(0), 0);
        assert_eq!(log.count("no usable virtual memory"), 1);
    });
}

#[test]
fn so_they_are_if_the_card_claims_virtual_memory_but_reserves_no_addresses() {
    let log = Log::start();
    for code in [Code::NOT_SUPPORTED, Code::OUT_OF_MEMORY] {
        run(Settings::new().cards([GIB, GIB]), |rig| {
            rig.sim.fail_every("cuMemAddressReserve", code);
            rig.cuda.bind(1).unwrap();
            assert_eq!(calls_when_warm(rig), 0);
            assert_eq!(log.count("GPU 1 has no usable virtual memory"), 1);
        });
    }
}

#[test]
fn if_pages_never_become_usable_the_driver_serves_every_request() {
    let log = Log::start();
    let failures = [
        ("cuMemCreate", Code::NOT_SUPPORTED),
        ("cuMemSetAccess", Code::UNKNOWN),
    ];
    for (call, code) in failures {
        run(card(GIB), |rig| {
            rig.sim.fail_every(call, code);
            calls_when_warm(rig);
            assert_eq!(rig.sim.calls("cuMemAllocAsync"), 8);
            assert_eq!(log.count("such requests go to the driver"), 1);
            rig.assert_nothing_is_left();
        });
    }
}

#[test]
fn a_card_larger_than_its_address_space_can_still_be_filled() {
    let log = Log::start();
    let settings = card(16 * GIB).quirk(Quirk::AddressSpace(8 * GIB));
    run(settings.contents(false), |rig| {
        assert_eq!(calls_when_warm(rig), 0);
        assert_eq!(log.count("rations addresses"), 1);
        let blocks = rig.fill(512 * MIB);
        assert_eq!(blocks.len(), 32);
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn moves_do_not_use_up_a_small_address_space() {
    let settings = card(GIB).quirk(Quirk::AddressSpace(2 * GIB));
    run(settings.work(Work::UntilWaited).contents(false), |rig| {
        for round in 0..20 {
            let kept = rig.thin_out(&rig.fill((8 + 2 * round) * MIB));
            let free = rig.device.memory_info().unwrap().available;
            rig.free(rig.allocate(free));
            kept.into_iter().for_each(|block| rig.free(block));
        }
        rig.cuda.synchronize(OWN).unwrap();
        rig.allocate(GIB);
        assert_eq!(rig.device.stats().allocated.current, GIB);
    });
}

#[test]
fn on_an_integrated_board_only_the_first_frame_maps() {
    let board = card(32 * GIB).quirk(Quirk::Integrated);
    run(board.quirk(Quirk::AddressSpace(8 * GIB)), |rig| {
        let frame = || {
            rig.free(rig.allocate(24_883_200));
            rig.cuda.synchronize(OWN).unwrap();
        };
        frame();
        let calls = rig.sim.memory_calls();
        (1..1000).for_each(|_| frame());
        assert_eq!(rig.sim.memory_calls(), calls);
    });
}

#[test]
fn every_driver_from_cuda_12_on_gets_a_cache() {
    for version in [12000, 12020, 12040, 12050, 13000] {
        run(card(GIB).quirk(Quirk::DriverVersion(version)), |rig| {
            assert_eq!(calls_when_warm(rig), 0);
            rig.assert_nothing_is_left();
        });
    }
}

#[test]
fn a_card_without_driver_pools_is_named_and_its_plain_allocations_work() {
    let log = Log::start();
    run(card(GIB).quirk(Quirk::NoPools), |rig| {
        rig.cuda.free(rig.cuda.alloc(MIB).unwrap()).unwrap();
        assert_eq!(rig.cuda.alloc(2 * GIB), Err(Code::OUT_OF_MEMORY));
        assert_eq!(log.count("has no stream-ordered allocation"), 1);
    });
}
