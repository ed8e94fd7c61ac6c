//! Several cards, with no setting.

use tallow::Config;
use tallow_sim::Quirk;

use crate::support::*;

fn copy_to_the_second_card(rig: &Rig, prepare: impl FnOnce(tallow_sim::cuda::Context)) {
    let (first, source) = (rig.cuda.current().unwrap(), rig.allocate(8 * MIB));
    rig.cuda.fill(source, 7, 8 * MIB, OWN).unwrap();
    rig.cuda.synchronize(OWN).unwrap();
    rig.cuda.bind(1).unwrap();
    prepare(first);
    for target in [rig.allocate(8 * MIB), rig.cuda.alloc(8 * MIB).unwrap()] {
        rig.cuda.copy(target, source, 8 * MIB, OWN).unwrap();
        assert_eq!(rig.cuda.read(target, 1, OWN).unwrap(), [7]);
    }
}

#[test]
fn a_plain_copy_between_cards_works_whether_or_not_they_can_reach_each_other() {
    let two_cards = Settings::new().cards([GIB, GIB]);
    for settings in [two_cards.clone(), two_cards.quirk(Quirk::NoPeerAccess)] {
        run(settings, |rig| copy_to_the_second_card(rig, |_| {}));
    }
}

#[test]
fn asking_for_access_that_a_library_has_enabled_opens_the_pages_too() {
    let config = Config::default().peer_access(false);
    run_with(Settings::new().cards([GIB, GIB]), config, |rig| {
        let block = rig.allocate(MIB);
        copy_to_the_second_card(rig, |first| {
            rig.sim.cuda().enable_peer(first).unwrap();
            assert_eq!(
                rig.cuda.enable_peer(first),
                Err(Code::PEER_ACCESS_ALREADY_ENABLED)
            );
            assert_eq!(rig.cuda.access(block, 1), Ok(3));
        });
    });
}

#[test]
fn a_peer_that_cannot_really_map_pages_does_not_keep_a_card_from_being_served() {
    run(Settings::new().cards([GIB; 2]), |rig| {
        rig.cuda.bind(1).unwrap();
        for nth in [1, 2] {
            rig.sim
                .fail_nth_call("cuMemSetAccess", nth, Code::INVALID_DEVICE);
        }
        let block = rig.allocate(MIB);
        assert_eq!(rig.cuda.access(block, 0), Ok(0));
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 0);
    });
}
