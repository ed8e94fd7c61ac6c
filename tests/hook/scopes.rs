//! Scopes: what ends with them, what outlives them, and what is left of their addresses.

use tallow::{Buffer, Error};
use tallow_sim::{Rule, Work};

use crate::support::{GIB, MIB, OWN, Settings, card, run};

#[test]
fn a_scope_frees_what_it_made_and_later_handles_are_harmless() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let stream = rig.context().default_stream();
        let scope = rig.device.scope("request");
        let mut on_card = scope.buffer::<u8>(&stream, 8 << 20).unwrap();
        let mut on_host = scope.pinned_buffer::<u8>(&stream, 64).unwrap();
        let (mut target, source) = (on_card.get().unwrap(), on_host.get().unwrap());
        stream.memcpy_htod(&*source, &mut *target).unwrap();
        drop((target, source));

        let report = scope.end().unwrap();
        assert_eq!(report.to_string(), "scope \"request\" released 8.00 MiB");
        assert_eq!(rig.sim.used_bytes(0), 0);
        let pinned = rig.device.pinned_pool().unwrap();
        assert_eq!(pinned.stats().allocated.current, 0);
        assert_eq!(on_card.get().unwrap_err(), Error::ScopeEnded);

        let successor = Buffer::<u8>::zeros(&stream, 8 << 20).unwrap();
        drop((on_card, on_host));
        assert_eq!(stream.clone_dtoh(&successor.slice(..1)).unwrap(), [0]);
        assert_eq!(rig.device.stats().allocated.current, 8 * MIB);
    });
}

#[test]
fn a_handle_dropped_early_frees_its_buffer_once() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        let scope = rig.device.scope("loop");
        for _ in 0..100 {
            drop(scope.buffer::<u8>(&stream, 4 << 20).unwrap());
        }
        assert_eq!(scope.pool().stats().reserved.peak, 4 * MIB);
        drop(scope);
        assert_eq!((rig.device.stats().frees, rig.sim.used_bytes(0)), (100, 0));
    });
}

#[test]
fn the_addresses_of_an_ended_scope_fault() {
    run(card(GIB), |rig| {
        let scope = rig.device.scope("request");
        let block = scope.run(|| rig.allocate(4 * MIB)).unwrap();
        rig.free(block);
        assert!(rig.sim.is_mapped(block));
        drop(scope);

        rig.sim.kernel(OWN, &[block]).unwrap();
        let violations = rig.sim.take_violations();
        let rules: Vec<_> = violations.iter().map(|broken| broken.rule).collect();
        assert_eq!(rules, [Rule::UnmappedAddress]);
    });
}

#[test]
fn a_block_that_outlives_its_scope_stays_valid_and_is_reported() {
    run(card(GIB), |rig| {
        let scope = rig.device.scope("request");
        let blocks = scope.run(|| [1000, 8 * MIB].map(|bytes| rig.allocate(bytes)));
        let [kept, freed] = blocks.unwrap();
        rig.stamp(kept, 1000);
        rig.free(freed);
        rig.allocate(16 * MIB);

        let report = scope.end().unwrap();
        let survivors: Vec<_> = (report.survivors.iter().map(|s| (s.address, s.bytes))).collect();
        assert_eq!((survivors, report.released), (vec![(kept, 1000)], 8 * MIB));
        assert!(
            report
                .to_string()
                .ends_with("1 block of 1000 B outlives it")
        );
        rig.assert_stamped(kept, 1000);

        rig.free(kept);
        assert!(!rig.sim.is_mapped(kept));
    });
}

#[test]
fn a_buffer_in_use_when_its_scope_ends_lives_until_it_is_put_down() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        let scope = rig.device.scope("request");
        let mut handle = scope.buffer::<u8>(&stream, 2).unwrap();
        let mut buffer = handle.get().unwrap();
        assert_eq!(scope.end().unwrap().survivors.len(), 1);

        stream.memcpy_htod(&[1, 2], &mut *buffer).unwrap();
        assert_eq!(stream.clone_dtoh(&*buffer).unwrap(), [1, 2]);
        drop(buffer);
        assert_eq!(rig.sim.used_bytes(0), 0);
        assert!(handle.get().is_err());
    });
}

#[test]
fn a_scope_refuses_a_stream_of_another_device() {
    run(Settings::new().cards([GIB, GIB]), |rig| {
        let scope = tallow::device(1).unwrap().scope("second");
        let refusal = scope.buffer::<u8>(&rig.context().default_stream(), 1);
        assert!(matches!(refusal, Err(Error::ForeignPool { .. })));
    });
}
