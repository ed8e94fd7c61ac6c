//! Several GPUs in one process.

use tallow_sim::cuda::Stream;

use crate::actors::are_apart;
use crate::support::*;

fn two_cards() -> Settings {
    Settings::new().cards([GIB, GIB])
}

#[test]
fn each_card_has_its_own_figures_and_peaks() {
    run(two_cards(), |rig| {
        let allocated = |device: &tallow::Device| {
            let gauge = device.stats().allocated;
            (gauge.current / MIB, gauge.peak / MIB)
        };
        let large = rig.allocate(100 * MIB);
        rig.allocate(50 * MIB);
        rig.free(large);
        assert_eq!(allocated(&rig.device), (50, 150));
        rig.device.reset_peaks();
        assert_eq!(allocated(&rig.device), (50, 50));
        rig.allocate(20 * MIB);
        assert_eq!(allocated(&rig.device), (70, 70));
        assert_eq!(allocated(&tallow::device(1).unwrap()), (0, 0));
    });
}

#[test]
fn a_created_stream_picks_the_card_whichever_is_current() {
    run(two_cards(), |rig| {
        let stream = rig.cuda.create_stream().unwrap();
        let second = rig.cuda.bind(1).unwrap();
        rig.allocate_on(stream, 8 * MIB);
        rig.allocate(4 * MIB);
        let used = [0, 1].map(|card| rig.sim.used_bytes(card));
        assert_eq!((used, rig.cuda.current()), ([8 * MIB, 4 * MIB], Ok(second)));
    });
}

#[test]
fn a_block_freed_under_another_cards_context_waits_for_that_cards_copy() {
    for stream in [OWN, Stream::NULL] {
        run(two_cards(), |rig| {
            let first = rig.cuda.current().unwrap();
            let source = rig.allocate_on(stream, 16 * MIB);
            let second = rig.cuda.bind(1).unwrap();
            let target = rig.allocate_on(stream, 16 * MIB);
            let busy = rig.sim.hold(stream, &[]).unwrap();
            let (to, from) = ((target, second), (source, first));
            rig.cuda.copy_peer(to, from, 16 * MIB, stream).unwrap();
            rig.cuda.free_async(source, stream).unwrap();
            assert_eq!(rig.cuda.current(), Ok(second));
            assert_eq!(rig.device.stats().allocated.current, 0);

            rig.cuda.set_current(first).unwrap();
            let next = rig.allocate_on(stream, 16 * MIB);
            assert!(are_apart(source, next, 16 * MIB));
            busy.release();
            rig.sim.finish();
            assert_eq!(rig.allocate_on(stream, 16 * MIB), source);
        });
    }
}

#[test]
fn on_a_full_card_a_stream_is_put_behind_the_other_cards_copy() {
    run(two_cards(), |rig| {
        let first = rig.cuda.current().unwrap();
        let source = rig.allocate(800 * MIB);
        let second = rig.cuda.bind(1).unwrap();
        let (to, from) = ((rig.allocate(MIB), second), (source, first));
        let _busy = rig.sim.hold(OWN, &[]).unwrap();
        rig.cuda.copy_peer(to, from, MIB, OWN).unwrap();
        rig.free(source);

        rig.cuda.set_current(first).unwrap();
        assert_eq!(rig.allocate(800 * MIB), source);
    });
}

#[test]
fn a_free_succeeds_while_another_cards_dead_context_is_current() {
    run(two_cards(), |rig| {
        let block = rig.allocate_on(Stream::NULL, 40);
        rig.cuda.bind(1).unwrap();
        rig.cuda.release_primary(1).unwrap();
        rig.cuda.free_async(block, Stream::NULL).unwrap();
        rig.assert_nothing_is_left();
    });
}

#[test]
fn plain_blocks_keep_their_peer_access_and_can_be_exported() {
    run(two_cards(), |rig| {
        let first = rig.cuda.current().unwrap();
        let block = rig.cuda.alloc(8 * MIB).unwrap();
        rig.cuda.ipc_handle(block).unwrap();
        rig.cuda.bind(1).unwrap();
        rig.cuda.enable_peer(first).unwrap();
        rig.sim.kernel(OWN, &[block]).unwrap();
        let again = rig.cuda.enable_peer(first);
        assert_eq!(again, Err(Code::PEER_ACCESS_ALREADY_ENABLED));
    });
}
