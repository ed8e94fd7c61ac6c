//! Weights in host pages, for a model that cannot be edited.

use tallow_sim::Quirk;

use super::*;

const WEIGHT: u64 = 8 * MIB;

fn load_whole(rig: &Rig, count: usize, room: u64) -> Layer<'_> {
    let loader = rig.device.loader().room(Size::bytes(room));
    loader.load(|| layer(rig, &vec![WEIGHT; count])).unwrap()
}

#[test]
fn the_excess_weights_overflow_and_the_temporaries_have_the_card() {
    run(card(128 * MIB), |rig| {
        rig.device.on_out_of_memory(|_| false).unwrap();
        let weights = load_whole(rig, 30, 32 * MIB);
        let stats = rig.device.stats();
        assert_eq!((stats.allocated.current, stats.failures), (96 * MIB, 0));
        assert_eq!(stats.overflow.current, 18 * WEIGHT);

        // With no `overflow` in the settings, nothing else gets host pages.
        let temporaries = rig.fill(WEIGHT);
        assert_eq!(temporaries.len(), 4);
        assert_eq!(rig.device.stats().overflow.peak, 18 * WEIGHT);
        assert!(weights.iter().all(Owned::is_intact));

        temporaries.into_iter().for_each(|block| rig.free(block));
        drop(weights);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn the_weights_do_not_count_against_the_overflow_setting() {
    run_with(card(128 * MIB), "overflow:16MiB".parse().unwrap(), |rig| {
        let _weights = load_whole(rig, 30, 32 * MIB);
        assert_eq!(rig.fill(WEIGHT).len(), 4 + 2);
    });
}

#[test]
fn a_model_that_fits_is_on_the_card_as_without_the_loader() {
    for settings in [
        card(128 * MIB),
        card(128 * MIB).quirk(Quirk::DriverVersion(12000)),
    ] {
        run(settings, |rig| {
            let _weights = load_whole(rig, 12, 32 * MIB);
            assert_eq!(rig.device.stats().overflow.peak, 0);
            assert_eq!(
                rig.device.default_pool().stats().allocated.current,
                96 * MIB
            );
            tallow::__private::check_cards();
        });
    }
}

#[test]
fn the_load_runs_out_of_memory_at_the_hosts_budget() {
    run(card(128 * MIB), |rig| {
        let loader = rig.device.loader().budget(Size::bytes(4 * WEIGHT));
        let loader = loader.host_budget(Size::bytes(3 * WEIGHT));
        assert_eq!(
            loader
                .load(|| Ok::<_, Error>(rig.fill(WEIGHT)))
                .unwrap()
                .len(),
            7
        );
    });
}
