//! What stays on the card, what is refused, and what is left afterwards.

use tallow::Config;
use tallow_sim::Quirk;

use super::*;

#[test]
fn a_model_of_four_cards_loads_and_only_what_streams_is_pinned() {
    run(card(64 * MIB), |rig| {
        let make = |_| layer(rig, &[8 * MIB]);
        let layers = rig.device.loader().load_layers(32, make).unwrap();
        // Half of so small a card is left free, and half of the rest is the ring.
        assert_eq!(layers.resident(), 2);
        assert_eq!(rig.sim.calls("cuMemHostRegister"), 30);

        let stats = rig.device.stats();
        assert_eq!(
            (stats.reserved.current, stats.asleep),
            (32 * MIB, 240 * MIB)
        );
        let line = "layers resident: 2, streaming: 30, streamed: 16.00 MiB";
        assert!(stats.to_string().contains(line), "{stats}");
        drop(rig.own(32 * MIB));

        drop(layers);
        let stats = rig.device.stats();
        assert_eq!(
            (stats.layers_resident, stats.layers_streaming, stats.asleep),
            (0, 0, 0)
        );
        assert_eq!(rig.sim.calls("cuMemHostUnregister"), 30);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn layers_that_leave_much_of_their_pages_free_load_with_little_room() {
    run(card(128 * MIB), |rig| {
        let loader = rig.device.loader().room(Size::bytes(8 * MIB));
        let layers = loader.load_layers(40, |_| layer(rig, &[2 * MIB + 4096, 3000]));
        let (layers, mut sampler) = (layers.unwrap(), Sampler::new(rig));
        assert!((16..40).contains(&layers.resident()), "{layers:?}");
        sampler.walk(&layers, 0..40);
        assert!(sampler.finish());
    });
}

#[test]
fn if_all_fits_the_layers_are_in_the_current_pool_and_a_walk_calls_nothing() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("model");
        let layers = rig.device.with_pool(&pool, || load(rig, 8, 45 * MIB));
        let layers = layers.unwrap().unwrap();
        assert_eq!(pool.stats().layers_resident, 8);
        assert_eq!(
            pool.stats().allocated.current,
            rig.device.stats().allocated.current
        );
        assert_eq!(rig.sim.calls("cuMemHostRegister"), 0);
        tallow::__private::check_cards();

        let calls = rig.sim.total_calls();
        (0..8).for_each(|index| drop(layers.enter(index).unwrap()));
        assert_eq!(rig.sim.total_calls(), calls);
        assert!((0..8).all(|index| layers.enter(index).unwrap().iter().all(Owned::is_intact)));
    });
}

#[test]
fn where_nothing_can_stream_every_layer_is_resident() {
    let no_mapping = card(GIB).quirk(Quirk::NoVirtualMemory);
    for (settings, enabled) in [(card(GIB), false), (no_mapping, true)] {
        run_with(settings, Config::default().enabled(enabled), |rig| {
            let (layers, mut sampler) = (load(rig, 8, MIB).unwrap(), Sampler::new(rig));
            assert_eq!(layers.resident(), 8);
            sampler.walk(&layers, 0..8);
            assert!(sampler.finish());
        });
    }
    let cpu: tallow::Device = tallow::Device::cpu().unwrap();
    let layers = cpu.loader().load_layers(3, Ok::<_, Error>).unwrap();
    assert_eq!((layers.resident(), *layers.enter(2).unwrap()), (3, 2));
}

#[test]
fn a_budget_below_two_layers_is_refused_as_soon_as_it_is_passed() {
    run(card(GIB), |rig| {
        let mut loaded = 0;
        let make = |_| {
            loaded += 1;
            layer(rig, &[8 * MIB])
        };
        let loader = rig.device.loader().budget(Size::bytes(15 * MIB));
        let error = loader.load_layers(32, make).map(drop).unwrap_err();
        let text = "the layers need at least 16.00 MiB of the card, and their budget is 15.00 MiB";
        assert_eq!((error.to_string().as_str(), loaded), (text, 2));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn too_little_host_memory_is_refused_before_any_is_taken() {
    run(card(GIB), |rig| {
        let loader = rig.device.loader().budget(Size::bytes(32 * MIB));
        let loader = loader.host_budget(Size::bytes(200 * MIB));
        let error = loader.load_layers(32, |_| layer(rig, &[8 * MIB])).map(drop);
        let text = "the layers that stream need about 240.00 MiB of host memory, and 200.00 MiB can be had";
        assert_eq!(error.unwrap_err().to_string(), text);
        assert_eq!(rig.sim.calls("cuMemHostRegister"), 0);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_load_that_fails_halfway_leaves_nothing() {
    run(card(GIB), |rig| {
        let make = |index| match index {
            9 => Err(Error::ScopeEnded),
            _ => layer(rig, &TENSORS),
        };
        let loader = rig.device.loader().budget(Size::bytes(20 * MIB));
        assert_eq!(
            loader.load_layers(12, make).map(drop),
            Err(Error::ScopeEnded)
        );
        rig.assert_nothing_is_left();

        for call in [
            "cuMemCreate",
            "cuMemMap",
            "cuMemSetAccess",
            "cuMemUnmap",
            "cuStreamCreate",
        ] {
            for nth in 1.. {
                let failures = rig.sim.injected_failures();
                let make = |index| {
                    let layer = layer(rig, &[MIB, 3 * MIB]);
                    (index == 4).then(|| rig.sim.fail_nth_call(call, nth, Code::UNKNOWN));
                    layer
                };
                let loader = rig.device.loader().budget(Size::bytes(17 * MIB));
                let layers = loader.load_layers(5, make);
                rig.sim.clear_failures();
                for (layers, index) in layers.iter().flat_map(|all| [all; 5].into_iter().zip(0..)) {
                    assert!(layers.enter(index).unwrap().iter().all(Owned::is_intact));
                }
                drop(layers);
                rig.assert_nothing_is_left();
                if rig.sim.injected_failures() == failures {
                    assert!(nth > 1, "{call}");
                    break;
                }
            }
        }
    });
}

#[test]
fn what_a_layer_makes_later_or_in_another_pool_stays_on_the_card() {
    run(card(GIB), |rig| {
        let caches = rig.device.create_pool("caches");
        let make = |_| {
            let mut tensors = layer(rig, &TENSORS)?;
            tensors.push(rig.device.with_pool(&caches, || rig.patterned(MIB))?);
            Ok::<_, Error>(tensors)
        };
        let loader = rig.device.loader().budget(Size::bytes(18 * MIB));
        let layers = loader.load_layers(6, make).unwrap();
        (0..6).for_each(|index| layers.enter(index).unwrap().push(rig.patterned(MIB)));

        let kept = (0..6).flat_map(|index| layers.enter(index).unwrap().split_off(3));
        assert_eq!(
            Vec::from_iter(kept)
                .iter()
                .filter(|one| one.is_intact())
                .count(),
            12
        );
    });
}

#[test]
fn a_layer_whose_tensors_are_all_dropped_keeps_its_addresses() {
    run(card(GIB), |rig| {
        let (layers, mut sampler) = (load(rig, 6, 18 * MIB).unwrap(), Sampler::new(rig));
        let address = layers.enter(3).unwrap()[0].address;
        layers.enter(3).unwrap().clear();
        sampler.walk(&layers, (0..6).chain(0..6));
        assert!(sampler.finish() && rig.sim.is_mapped(address));
        drop(layers);
        rig.assert_nothing_is_left();
    });
}
