//! What a walk through the layers sees, and what it costs.

use tallow::{Config, Turn};
use tallow_sim::{Quirk, Rule, Work};

use super::*;

const LAYER: u64 = 3 * MIB + 3072 + 2 * MIB + 512 * 1024;

/// Layers of random sizes, some with temporaries between their tensors, in a random order.
fn walk_at_random(rig: &Rig, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (count, budget) = (random.usize(6..12), random.u64(24..32) * MIB);
    let make = |_| {
        let mut tensors = Vec::new();
        for _ in 0..random.usize(2..4) {
            let _temporary = random.bool().then(|| rig.own(random.u64(1..2 * MIB)));
            tensors.push(rig.patterned(random.u64(MIB / 2..2 * MIB)));
        }
        Ok::<_, Error>(tensors)
    };
    let loader = rig.device.loader().budget(Size::bytes(budget));
    let layers = loader.load_layers(2 * count, make).unwrap();
    assert!(layers.resident() < layers.len(), "seed {seed}");

    let (mut sampler, all) = (Sampler::new(rig), 0..layers.len());
    sampler.walk(
        &layers,
        all.clone().chain(all.clone()).chain(all.clone().rev()),
    );
    for _ in 0..20 {
        sampler.walk(&layers, [random.usize(all.clone())]);
        // A query lets some of the pending work finish.
        let _ = rig.cuda.query_stream(OWN);
    }
    assert!(sampler.finish(), "seed {seed}");
    drop(layers);
    rig.assert_nothing_is_left();
}

#[test]
fn every_layer_sees_its_own_bytes_in_whatever_order_the_work_finishes() {
    let late = (0..24).map(|seed| (Work::Late, seed));
    for (work, seed) in late.chain([(Work::Immediate, 24), (Work::UntilWaited, 25)]) {
        run(card(64 * MIB).work(work).seed(seed), |rig| {
            walk_at_random(rig, seed)
        });
    }
}

#[test]
fn they_do_so_in_the_debug_modes_in_a_dry_run_and_with_few_addresses() {
    for conf in [
        "debug:true",
        "guard_pages:true",
        "recycle_events:true",
        "overflow:1GiB",
    ] {
        run_with(card(GIB), conf.parse().unwrap(), |rig| {
            let (layers, mut sampler) = (load(rig, 9, 40 * MIB).unwrap(), Sampler::new(rig));
            assert!(layers.resident() < 7);
            sampler.walk(&layers, (0..9).chain(0..9));
            assert!(sampler.finish());
        });
    }
    for settings in [
        card(GIB).harmless(true),
        card(GIB).quirk(Quirk::AddressSpace(2 * GIB)),
    ] {
        run(settings, |rig| walk_at_random(rig, 0));
    }
}

#[cfg(debug_assertions)]
#[test]
fn without_either_wait_a_layer_sees_other_bytes_and_the_race_is_caught() {
    for without in ["CopyBeforeTurn", "TurnBeforeCopy"] {
        let prepare = |child: &mut std::process::Command| {
            child.env("TALLOW_TEST_WITHOUT", without);
        };
        tallow_sim::isolated_with(card(GIB), prepare, |sim| {
            let rig = start(sim, Config::default());
            let (layers, mut sampler) = (load(&rig, 12, 18 * MIB).unwrap(), Sampler::new(&rig));
            sampler.walk(&layers, (0..12).cycle().take(48));
            sim.finish();
            assert!(!sampler.finish(), "without {without}");
            rig.cuda.synchronize_context().unwrap();
            drop(layers);
            assert_eq!(sim.take_violations()[0].rule, Rule::UnorderedReuse);
        });
    }
}

#[test]
fn a_pass_copies_what_streams_once_a_layer_ahead_with_no_memory_call_and_no_wait() {
    // Room for an even and an odd number of streaming layers, and for two slots.
    for resident in [0, 1, 4, 5, 8] {
        run(card(GIB), |rig| {
            let (sim, count) = (rig.sim, 12);
            let layers = load(rig, count, resident as u64 * LAYER + 17 * MIB).unwrap();
            assert_eq!(layers.resident(), resident);
            let each_pass = (count - resident) as u64 * LAYER;
            let calls = (sim.memory_calls(), sim.host_waits());
            let at_start = sim.bytes_uploaded() - rig.device.stats().bytes_streamed;

            let (mut used, mut queued_a_layer_ago) = (0, sim.bytes_uploaded());
            for index in (0..count).cycle().take(3 * count) {
                let turn = layers.enter(index).unwrap();
                used += if Turn::streams(&turn) { LAYER } else { 0 };
                assert!(at_start + used <= queued_a_layer_ago, "layer {index}");
                queued_a_layer_ago = sim.bytes_uploaded();
                sim.kernel(OWN, &[turn[0].address]).unwrap();
            }
            assert_eq!((sim.memory_calls(), sim.host_waits()), calls);
            // The first two of the next pass are on their way.
            assert_eq!(sim.bytes_uploaded() - at_start, 3 * each_pass + 2 * LAYER);
            assert_eq!(rig.device.stats().bytes_streamed, 3 * each_pass + 2 * LAYER);
        });
    }
}

#[test]
fn a_walk_there_and_back_copies_nothing_for_the_layers_at_which_it_turns() {
    run(card(GIB), |rig| {
        let (layers, mut sampler) = (load(rig, 12, 40 * MIB).unwrap(), Sampler::new(rig));
        let streaming = (12 - layers.resident()) as u64;
        let copied = [(); 3].map(|()| {
            sampler.walk(&layers, (0..12).chain((0..12).rev()));
            rig.sim.bytes_uploaded()
        });
        assert_eq!(copied[2] - copied[1], 2 * (streaming - 2) * LAYER);
        assert!(sampler.finish());
    });
}

#[test]
fn layers_move_to_another_thread_and_its_own_stream() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let mut layers = load(rig, 8, 30 * MIB).unwrap();
        for _ in 0..3 {
            let walk = || {
                rig.cuda.bind(0).unwrap();
                for index in 0..8 {
                    let turn = layers.enter(index).unwrap();
                    rig.sim.kernel(OWN, &[turn[0].address]).unwrap();
                }
                layers
            };
            layers = std::thread::scope(|scope| scope.spawn(walk).join().unwrap());
        }
        assert!(layers.enter(7).unwrap().iter().all(Owned::is_intact));
    });
}

#[test]
fn whichever_driver_call_fails_no_layer_sees_other_bytes() {
    run(card(GIB), |rig| {
        let layers = load(rig, 5, 18 * MIB).unwrap();
        for nth in 1.. {
            let (mut sampler, failures) = (Sampler::new(rig), rig.sim.injected_failures());
            let mut calls_to_go = nth;
            for index in 0..5 {
                // Only tallow's own calls fail.
                let mut with_fault = |step: &mut dyn FnMut()| {
                    let calls = rig.sim.total_calls();
                    (calls_to_go > 0).then(|| rig.sim.fail_nth(calls_to_go, Code::UNKNOWN));
                    step();
                    rig.sim.clear_failures();
                    calls_to_go = calls_to_go.saturating_sub(rig.sim.total_calls() - calls);
                };
                let mut turn = None;
                with_fault(&mut || {
                    turn = layers.enter(index).or_else(|_| layers.enter(index)).ok()
                });
                sampler.run(turn.as_ref().unwrap());
                with_fault(&mut || turn = None);
            }
            assert!(sampler.finish(), "call {nth}");
            if rig.sim.injected_failures() == failures {
                return assert!(nth > 50);
            }
        }
    });
}
