//! The checks can fail: each program here is clean as it is, and the simulated driver catches it
//! once one of tallow's safety rules is switched off.

use tallow::Config;
use tallow_sim::cuda::CaptureMode;
use tallow_sim::{Quirk, Rule};

use crate::support::*;

#[track_caller]
fn needs(safeguard: &str, broken: Rule, settings: Settings, program: fn(&Rig)) {
    for (without, expected) in [("", None), (safeguard, Some(broken))] {
        let prepare = |child: &mut std::process::Command| {
            child.env("TALLOW_TEST_WITHOUT", without);
        };
        tallow_sim::isolated_with(settings.clone(), prepare, |sim| {
            // So that a peer can come later.
            program(&start(sim, Config::default().peer_access(false)));
            let violations = sim.take_violations();
            assert_eq!(violations.first().map(|first| first.rule), expected);
        });
    }
}

#[test]
fn the_fence_before_an_unmap() {
    needs("FenceBeforeUnmap", Rule::UnmapUnderWork, card(GIB), |rig| {
        let block = rig.allocate(8 * MIB);
        let _busy = rig.sim.hold(OWN, &[block]).unwrap();
        rig.free(block);
        let pool = rig.cuda.default_pool(0).unwrap();
        rig.cuda.trim_pool(pool, 0).unwrap();
    });
}

#[test]
fn the_fence_before_a_moved_pages_old_address_is_unmapped() {
    let few_addresses = card(GIB).quirk(Quirk::AddressSpace(2 * GIB));
    let safeguard = "FenceBeforeUnmappingAlias";
    needs(safeguard, Rule::UnmapUnderWork, few_addresses, |rig| {
        let blocks = rig.fill(8 * MIB);
        let _busy = rig.sim.hold(OWN, &blocks).unwrap();
        rig.thin_out(&blocks);
        (0..2).for_each(|_| _ = rig.allocate(100 * MIB));
    });
}

#[test]
fn the_wait_for_another_streams_busy_pages() {
    needs("WaitBeforeReuse", Rule::UnorderedReuse, card(GIB), |rig| {
        let block = rig.allocate(800 * MIB);
        let _busy = rig.sim.hold(OWN, &[block]).unwrap();
        rig.free(block);
        rig.allocate_on(rig.cuda.create_stream().unwrap(), 800 * MIB);
    });
}

#[test]
fn the_per_thread_streams_identity() {
    needs(
        "PerThreadIdentity",
        Rule::UnorderedReuse,
        card(GIB),
        |rig| {
            let block = rig.allocate(8 * MIB);
            let _busy = rig.sim.hold(OWN, &[block]).unwrap();
            rig.free(block);
            rig.on_new_thread(|rig| rig.allocate(8 * MIB));
        },
    );
}

#[test]
fn the_wait_for_the_stream_that_frees() {
    needs("FreeingStream", Rule::UnorderedReuse, card(GIB), |rig| {
        let (block, stream) = (rig.allocate(8 * MIB), rig.cuda.create_stream().unwrap());
        let _busy = rig.sim.hold(stream, &[block]).unwrap();
        rig.cuda.free_async(block, stream).unwrap();
        rig.allocate(8 * MIB);
    });
}

#[test]
fn a_recycled_stream_handles_new_identity() {
    needs("RecycledHandle", Rule::UnorderedReuse, card(GIB), |rig| {
        let old = rig.cuda.create_stream().unwrap();
        let block = rig.allocate_on(old, 8 * MIB);
        let _busy = rig.sim.hold(old, &[block]).unwrap();
        rig.cuda.free_async(block, old).unwrap();
        rig.cuda.destroy_stream(old).unwrap();
        rig.allocate_on(rig.cuda.create_stream().unwrap(), 8 * MIB);
    });
}

#[test]
fn the_distrust_of_an_event_that_was_not_recorded() {
    needs("UnrecordedEvent", Rule::UnorderedReuse, card(GIB), |rig| {
        let stream = rig.cuda.create_stream().unwrap();
        let block = rig.allocate_on(stream, 8 * MIB);
        let _busy = rig.sim.hold(stream, &[block]).unwrap();
        rig.sim.fail_every("cuEventRecord", Code::UNKNOWN);
        rig.cuda.free_async(block, stream).unwrap();
        rig.allocate(8 * MIB);
    });
}

#[test]
fn the_wait_for_a_graphs_end() {
    let broken = Rule::ReplayIntoReusedMemory;
    needs("GraphLifetime", broken, card(GIB), |rig| {
        let input = rig.allocate(8 * MIB);
        let (graph, ()) = rig.capture(OWN, CaptureMode::Global, || {
            rig.sim.kernel(OWN, &[input]).unwrap();
            rig.free(input);
        });
        rig.allocate(8 * MIB);
        rig.cuda.launch_graph(graph, OWN).unwrap();
    });
}

#[test]
fn a_new_peers_access_to_earlier_mappings() {
    let two_cards = Settings::new().cards([GIB, GIB]);
    needs("EarlierMappings", Rule::NoAccess, two_cards, |rig| {
        let (block, pool) = (rig.allocate(8 * MIB), rig.cuda.default_pool(0).unwrap());
        rig.cuda.set_pool_access(pool, 1).unwrap();
        rig.cuda.bind(1).unwrap();
        rig.sim.kernel(OWN, &[block]).unwrap();
    });
}
