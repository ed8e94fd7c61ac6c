//! Idle pages go to where a large block needs them; live bytes stay where they are.

use crate::support::*;

#[test]
fn a_card_full_of_holes_yields_one_large_block() {
    run(card(GIB), |rig| {
        let blocks = rig.fill(8 * MIB);
        assert_eq!(blocks.len(), 128);
        blocks.iter().for_each(|&block| rig.stamp(block, 8 * MIB));
        let kept = rig.thin_out(&blocks);

        let large = rig.allocate(400 * MIB);
        rig.cuda.fill(large, 0xFF, 400 * MIB, OWN).unwrap();
        assert!(rig.device.stats().reuse.pages_moved > 0);
        rig.device.empty_cache().unwrap();
        assert_eq!(rig.sim.used_bytes(0), 912 * MIB);
        kept.iter()
            .for_each(|&block| rig.assert_stamped(block, 8 * MIB));
    });
}

#[test]
fn so_does_a_large_card_beside_a_model() {
    run(card(80 * GIB).contents(false), |rig| {
        for _ in 0..155 {
            rig.allocate(90_177_536 + 1000);
        }
        rig.thin_out(&rig.fill(8 * MIB));
        rig.allocate(30 * GIB);
    });
}
