//! The debug mode gives away kernels that use a block too late, or run past its end.

use tallow::Config;
use tallow_sim::cuda::CaptureMode;
use tallow_sim::{Rule, Work};

use crate::actors::{Dice, are_apart};
use crate::support::*;

fn debug() -> Config {
    Config::default().debug(true)
}

fn guarded() -> Config {
    Config::default().guard_pages(true)
}

/// A card on which a freed block can be read without a complaint.
fn unwatched() -> Settings {
    card(GIB).watch_blocks(false)
}

#[test]
fn a_freed_block_reads_as_nan_and_its_neighbours_keep_their_bytes() {
    run_with(unwatched(), debug(), |rig| {
        let blocks = [(); 3].map(|()| rig.allocate(4096));
        blocks.iter().for_each(|&block| rig.stamp(block, 4096));
        rig.free(blocks[1]);
        let late = rig.cuda.read(blocks[1], 4096, OWN).unwrap();
        let (floats, _) = late.as_chunks();
        assert!(
            floats
                .iter()
                .all(|&bytes| f32::from_ne_bytes(bytes).is_nan())
        );
        rig.assert_stamped(blocks[0], 4096);
        rig.assert_stamped(blocks[2], 4096);
    });
}

#[test]
fn poison_never_overtakes_the_work_of_the_stream_that_allocated() {
    run_with(unwatched().work(Work::UntilWaited), debug(), |rig| {
        let [block, copy] = [(); 2].map(|()| rig.allocate(8));
        rig.cuda.fill(block, 7, 8, OWN).unwrap();
        rig.cuda.synchronize(OWN).unwrap();
        rig.cuda.copy(copy, block, 8, OWN).unwrap();
        let late = rig.on_new_thread(move |rig| {
            rig.free(block);
            rig.cuda.read(block, 8, OWN).unwrap()
        });
        assert_eq!(late, [0xFF; 8]);
        assert_eq!(rig.cuda.read(copy, 8, OWN).unwrap(), [7; 8]);
    });
}

#[test]
fn a_block_is_not_reused_until_the_quarantine_has_been_freed_after_it() {
    run_with(card(GIB), debug().quarantine(64 * MIB), |rig| {
        let blocks = Vec::from_iter((0..200).map(|_| {
            let block = rig.allocate(8 * MIB);
            rig.free(block);
            block
        }));
        for run in blocks.windows(9) {
            assert!(run[1..].iter().all(|&b| are_apart(run[0], b, 8 * MIB)));
        }
        assert!(rig.sim.peak_bytes(0) <= 160 * MIB);
    });
}

#[test]
fn a_full_card_or_a_trim_cuts_the_quarantine_short() {
    for config in [debug(), guarded()] {
        run_with(card(GIB), config.quarantine(100 * GIB), |rig| {
            (0..3).for_each(|_| rig.free(rig.allocate(900 * MIB)));
            rig.assert_nothing_is_left();
        });
    }
}

#[test]
fn a_double_free_is_still_an_error_and_a_capture_still_valid() {
    for config in [debug(), guarded()] {
        run_with(card(GIB), config, |rig| {
            let [input, other] = [(); 2].map(|()| rig.allocate(4096));
            rig.stamp(input, 4096);
            let (graph, ()) = rig.capture(OWN, CaptureMode::Global, || {
                rig.cuda.copy(other, input, 8, OWN).unwrap();
                rig.free(input);
                rig.on_new_thread(|rig| rig.free(rig.allocate(MIB)));
            });
            assert_eq!(rig.cuda.free_async(input, OWN), Err(Code::INVALID_VALUE));
            (0..2).for_each(|_| rig.cuda.launch_graph(graph, OWN).unwrap());
            assert_eq!(rig.cuda.read(other, 8, OWN).unwrap(), input.to_le_bytes());
        });
    }
}

#[test]
fn with_guard_pages_every_block_ends_where_the_mappings_do() {
    run_with(card(GIB), guarded().quarantine(20 * MIB), |rig| {
        let (mut dice, mut live) = (Dice(1), Vec::new());
        for _ in 0..300 {
            let bytes = dice.size(16 * MIB);
            live.push((rig.allocate(bytes), bytes.next_multiple_of(512)));
            if live.len() > 10 {
                rig.free(dice.take(&mut live).unwrap().0);
            }
            for &(block, size) in &live {
                assert!(rig.sim.is_mapped(block) && !rig.sim.is_mapped(block + size));
                assert!(!rig.sim.is_mapped(block / (2 * MIB) * (2 * MIB) - 1));
            }
        }
        let allocated: u64 = live.iter().map(|&(_, size)| size).sum();
        assert_eq!(rig.device.stats().allocated.current, allocated);
        assert!(rig.sim.peak_bytes(0) <= 200 * MIB);
        live.into_iter().for_each(|(block, _)| rig.free(block));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_write_past_the_end_lands_in_a_neighbour_without_guard_pages_and_faults_with_them() {
    for (config, faults) in [(debug(), false), (guarded(), true)] {
        run_with(unwatched(), config, |rig| {
            let [block, _neighbour] = [(); 2].map(|()| rig.allocate(4096));
            rig.cuda.fill(block, 0, 4097, OWN).unwrap();
            let violations = rig.sim.take_violations();
            let rule = violations.first().map(|violation| violation.rule);
            assert_eq!(rule, faults.then_some(Rule::UnmappedAddress));
        });
    }
}

#[test]
fn a_guarded_page_that_cannot_be_mapped_is_not_lost() {
    for call in ["cuMemCreate", "cuMemMap", "cuMemSetAccess"] {
        run_with(card(GIB), guarded(), |rig| {
            rig.sim.fail_nth_call(call, 1, Code::OUT_OF_MEMORY);
            rig.free(rig.allocate(MIB));
            assert_eq!(rig.sim.injected_failures(), 1);
            rig.assert_nothing_is_left();
        });
    }
}
