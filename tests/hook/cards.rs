//! Several GPUs in one process.

use tallow::Config;
use tallow_sim::cuda::{Context, Stream};
use tallow_sim::{Quirk, Rule};

use crate::actors::{Log, are_apart};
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

/// A block on pages that have moved, one at their first addresses, and a block that never moved.
fn churn(rig: &Rig, in_between: impl FnOnce()) -> Vec<u64> {
    let kept = rig.thin_out(&rig.fill(8 * MIB));
    let moved = rig.allocate(400 * MIB);
    in_between();
    rig.free(moved);
    rig.free(kept[0]);
    let at_aliases = rig.allocate(24 * MIB);
    let moved_later = rig.allocate(490 * MIB);
    vec![kept[1], at_aliases, moved_later]
}

#[test]
fn peer_access_reaches_old_pages_their_old_addresses_and_later_moves() {
    let by_pool = |rig: &Rig, _: Context| rig.cuda.set_pool_access(rig.cuda.default_pool(0)?, 1);
    let by_context = |rig: &Rig, first: Context| rig.cuda.enable_peer(first);
    for allow in [by_pool, by_context] {
        run(two_cards(), |rig| {
            let first = rig.cuda.current().unwrap();
            let peer = rig.worker_in(rig.cuda.retain_primary(1).unwrap());
            let blocks = churn(rig, || peer.run(move |rig| allow(rig, first)).unwrap());
            assert!(rig.device.stats().reuse.pages_moved > 0);

            rig.cuda.synchronize(OWN).unwrap();
            peer.run(move |rig| rig.sim.kernel(OWN, &blocks)).unwrap();
        });
    }
}

#[test]
fn peers_have_access_by_default_and_otherwise_once_it_is_granted() {
    let closed = || Config::default().peer_access(false);
    let use_from_first_card = |rig: &Rig| {
        let owner = rig.worker_in(rig.cuda.retain_primary(1).unwrap());
        let block = owner.run(|rig| rig.allocate(8 * MIB));
        rig.sim.kernel(OWN, &[block]).unwrap();
    };
    run_with(two_cards(), closed(), |rig| {
        let pool = rig.cuda.default_pool(1).unwrap();
        rig.cuda.set_pool_access(pool, 0).unwrap();
        use_from_first_card(rig);
    });
    run(two_cards(), use_from_first_card);
    run_with(two_cards(), closed(), |rig| {
        let own_pool = rig.cuda.create_pool(1).unwrap();
        rig.cuda.set_pool_access(own_pool, 0).unwrap();
        use_from_first_card(rig);
        assert_eq!(rig.sim.take_violations()[0].rule, Rule::NoAccess);
    });
}

#[test]
fn a_peer_that_the_driver_refuses_is_an_error_and_is_not_asked_for_again() {
    run_with(two_cards(), Config::default().peer_access(false), |rig| {
        rig.allocate(8 * MIB);
        rig.sim
            .fail_nth_call("cuMemSetAccess", 2, Code::INVALID_DEVICE);
        let pool = rig.cuda.default_pool(0).unwrap();
        assert_eq!(rig.cuda.set_pool_access(pool, 1), Err(Code::INVALID_DEVICE));
        let later = rig.allocate(8 * MIB);
        assert_eq!(rig.cuda.access(later, 1), Ok(0));

        rig.cuda.set_pool_access(pool, 1).unwrap();
        assert_eq!(rig.cuda.access(later, 1), Ok(3));
    });
}

#[test]
fn registrable_pages_are_exportable_and_reach_the_network_unless_that_fails_late() {
    let log = Log::start();
    let wsl = || card(GIB).quirk(Quirk::LateRdmaFailure);
    for (settings, registrable, expected, warnings) in [
        (card(GIB), true, (1, 1), 0),
        (wsl(), true, (1, 0), 1),
        (wsl(), false, (0, 0), 0),
    ] {
        let config = Config::default().registrable(registrable);
        run_with(settings, config, |rig| {
            let block = rig.allocate(MIB);
            let page = rig.cuda.retain_page_at(block).unwrap();
            let properties = rig.cuda.page_properties(page).unwrap();
            assert_eq!((properties.handle_types, properties.rdma), expected);
            assert_eq!(log.count("cannot be reached by network cards"), warnings);

            rig.cuda.release(page).unwrap();
            rig.free(block);
            rig.assert_nothing_is_left();
        });
    }
}
