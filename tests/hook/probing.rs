//! Finding the largest block and batch, and measuring a stage.

mod stages;
mod training;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tallow::plan::{Budgets, Job, Resources};
use tallow::{Size, Stats};

use crate::support::*;

/// Frees its block when it is dropped.
struct Tensor<'a>(&'a Rig, u64);

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        self.0.free(self.1);
    }
}

fn try_own(rig: &Rig, bytes: u64) -> Result<Tensor<'_>, Code> {
    Ok(Tensor(rig, rig.cuda.alloc_async(bytes, OWN)?))
}

/// Allocates 10 MiB and, twice, 3 MiB an item.
fn forward(rig: &Rig, batch: usize) -> Result<(), Code> {
    let sizes = [10 * MIB, batch as u64 * 3 * MIB, batch as u64 * 3 * MIB];
    let blocks = sizes.map(|bytes| rig.cuda.alloc_async(bytes, OWN));
    for &block in blocks.iter().flatten() {
        rig.sim.kernel(OWN, &[block]).unwrap();
        rig.free(block);
    }
    blocks.into_iter().try_for_each(|block| block.map(drop))
}

fn footprint(stats: Stats) -> impl PartialEq + std::fmt::Debug {
    (
        stats.allocated,
        stats.reserved,
        stats.cached,
        stats.failures,
    )
}

/// 100 MiB live and 60 MiB cached, which the body must leave as they are.
fn undisturbed(body: impl FnOnce(&Rig)) {
    run(card(GIB), |rig| {
        let live = rig.allocate(100 * MIB);
        rig.stamp(live, 100 * MIB);
        let pool = rig.device.create_pool("scratch");
        let cache = || rig.free(rig.allocate(60 * MIB));
        rig.device.with_pool(&pool, cache).unwrap();
        let abort = |_: &_| std::process::abort();
        rig.device.on_out_of_memory(abort).unwrap();
        let figures = || [rig.device.stats(), pool.stats()].map(footprint);
        let before = figures();

        body(rig);
        assert_eq!(figures(), before);
        assert_eq!(rig.sim.used_bytes(0), 160 * MIB);
        rig.assert_stamped(live, 100 * MIB);
    });
}

#[test]
fn the_largest_block_is_really_allocated() {
    undisturbed(|rig| {
        assert_eq!(rig.device.largest_block(), Ok(924 * MIB));
        assert_eq!(rig.sim.peak_bytes(0), GIB);
    });
}

#[test]
fn the_largest_block_spans_holes_and_respects_limits_and_other_processes() {
    run(card(GIB), |rig| {
        rig.thin_out(&rig.fill(64 * MIB));
        assert_eq!(rig.device.largest_block(), Ok(512 * MIB));
        rig.device.set_limit(Some(Size::bytes(800 * MIB))).unwrap();
        assert_eq!(rig.device.largest_block(), Ok(288 * MIB));
        rig.device.empty_cache().unwrap();
        rig.sim.set_foreign_bytes(0, 500 * MIB);
        assert_eq!(rig.device.largest_block(), Ok(12 * MIB));

        rig.sim.fail_every("cuMemCreate", Code::OUT_OF_MEMORY);
        assert_eq!(rig.device.largest_block(), Ok(0));
    });
}

#[test]
fn the_largest_batch_takes_few_tries_however_the_failure_is_reported() {
    undisturbed(|rig| {
        let tries = Cell::new(0);
        let at_once = |batch| {
            tries.set(tries.get() + 1);
            forward(rig, batch)
        };
        let by_panic = |batch| forward(rig, batch).map_err(|code| panic!("{code:?}"));
        let never = |batch| forward(rig, batch).or(Ok::<_, ()>(()));
        let largest = (924 - 10) / 6;
        assert_eq!(
            rig.device.largest_batch(usize::MAX, at_once),
            Ok(Ok(largest))
        );
        // The search, and the repeats of its answer.
        assert!((16 + 3..=16 + 24).contains(&tries.get()), "{tries:?}");
        assert_eq!(
            rig.device.largest_batch(999, by_panic),
            Ok(Ok::<_, ()>(largest))
        );
        assert_eq!(rig.device.largest_batch(999, never), Ok(Ok(largest)));
    });
}

#[test]
fn the_search_stays_within_its_bounds() {
    undisturbed(|rig| {
        let found = |most, scale| rig.device.largest_batch(most, |n| forward(rig, n * scale));
        assert_eq!(found(20, 1), Ok(Ok(20)));
        assert_eq!(found(20, 1000), Ok(Ok(0)));
    });
}

#[test]
fn other_errors_and_panics_are_not_taken_for_a_full_card() {
    undisturbed(|rig| {
        let fails = |batch| {
            forward(rig, batch)
                .ok()
                .filter(|()| batch < 8)
                .ok_or("bad shape")
        };
        assert_eq!(rig.device.largest_batch(99, fails), Ok(Err("bad shape")));
        let panics = || {
            rig.device
                .largest_batch(99, |batch| Ok::<_, ()>(fails(batch).is_ok() || panic!()))
        };
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    });
}

#[test]
fn a_measured_stage_has_the_closures_figures_and_room_for_rounding() {
    undisturbed(|rig| {
        let work = |batch| {
            let kept = rig.own(batch as u64 * MIB);
            forward(rig, batch).map(|()| kept)
        };
        let stage = rig.device.measure_stage("layer", 200, [4, 16], work);
        let job = Job::new([stage.unwrap().unwrap()]);
        let plan = job.plan(&Budgets::new(100 * GIB, 0, 0)).unwrap();
        assert_eq!(plan.stages[0].kept, (200 + 4) * MIB);
        assert_eq!(plan.peak.device, (204 + 10 + 6 * 200 + 4) * MIB);
    });
}

#[test]
fn budgets_are_found_from_the_smallest_card_and_count_the_cache_as_free() {
    run(Settings::new().cards([40 * GIB, 20 * GIB]), |rig| {
        rig.sim.set_foreign_bytes(1, 5 * GIB);
        rig.free(rig.allocate(30 * GIB));
        let cards = [0, 1].map(|ordinal| tallow::device(ordinal).unwrap().as_card().unwrap());
        let budgets = Resources::new().budgets(&cards).unwrap();
        assert_eq!(
            (budgets.device, budgets.device_cap),
            (13 * GIB, Some(15 * GIB))
        );
        assert!(!budgets.unified);
    });
    run(card(GIB).quirk(tallow_sim::Quirk::Integrated), |rig| {
        let budgets = Resources::new().budgets(&[rig.device.as_card().unwrap()]);
        assert!(budgets.unwrap().unified);
    });
}
