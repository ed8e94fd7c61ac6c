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

#[test]
fn a_loop_that_must_move_pages_stops_calling_the_driver() {
    run(card(8 * GIB).contents(false), |rig| {
        let step = || {
            let parts: Vec<_> = (0..16)
                .map(|part| rig.allocate((40 + part) * MIB))
                .collect();
            let kept = rig.thin_out(&parts);
            rig.free(rig.allocate(350 * MIB));
            kept.into_iter().for_each(|block| rig.free(block));
        };
        (0..20).for_each(|_| step());
        let calls = rig.sim.memory_calls();
        (0..50).for_each(|_| step());
        assert_eq!(rig.sim.memory_calls(), calls);
        let stats = rig.device.stats();
        assert!(stats.reuse.pages_moved > 0);
        assert!(stats.reserved.peak <= stats.allocated.peak * 11 / 10);
    });
}

#[test]
fn a_growing_cache_stays_tight_and_moves_few_pages() {
    run(card(80 * GIB).contents(false), |rig| {
        rig.allocate(2 * GIB);
        let mut layers = [0; 8];
        for token in 1..=400 {
            for layer in &mut layers {
                let longer = rig.allocate(token * 128 * 1024);
                rig.free(std::mem::replace(layer, longer));
            }
        }
        let stats = rig.device.stats();
        assert!(
            stats.reserved.peak <= stats.allocated.peak * 104 / 100,
            "{stats}"
        );
        assert!(stats.reuse.pages_moved < 400, "{stats}");
    });
}

#[test]
fn a_model_loads_in_few_pages() {
    run(card(80 * GIB).contents(false), |rig| {
        for _ in 0..32 {
            for mib in [32, 32, 32, 32, 86, 86, 86] {
                rig.allocate(mib * MIB);
            }
        }
        assert!(rig.sim.driver_time().as_millis() < 100);
    });
}
