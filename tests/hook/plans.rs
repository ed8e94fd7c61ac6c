//! Running a plan.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use tallow::plan::{Budgets, Job, Plan, Run, Stage, Step, Tier};
use tallow::{ByOrdinal, Size, SleepError};

use crate::sleep::assert_nothing_is_left;
use crate::spill_files::open_files_in;
use crate::support::*;

const KEPT: u64 = 6 * MIB;

/// Three stages on disk, two on the host and three on the device, with batches of 32.
fn with_plan(body: impl FnOnce(&Rig, &mut Plan)) {
    run(card(GIB), |rig| {
        let scratch = tempfile::tempdir().unwrap();
        let mut budgets = Budgets::new(3 * KEPT + 10 * MIB, 3 * KEPT, GIB);
        budgets.scratch = scratch.path().to_owned();
        budgets.device_cap = Some(40 * MIB);
        let step = Step::new("work").per_item(MIB / 4).items(100);
        let stage = |n| Stage::new(format!("{n}")).step(step.clone()).keeps(KEPT);
        let mut plan = Job::new((0..8).map(stage))
            .prefetch(2)
            .plan(&budgets)
            .unwrap();
        let on = |tier| plan.stages.iter().filter(|s| s.tier == tier).count();
        assert_eq!([Tier::Disk, Tier::Host, Tier::Device].map(on), [3, 2, 3]);

        body(rig, &mut plan);
        assert_eq!(rig.device.limit(), None);
        assert!(open_files_in(scratch.path()).is_empty());
        assert_nothing_is_left(rig);
    });
}

fn work(rig: &Rig, stage: &tallow::plan::StagePlan) {
    for batch in stage.steps[0].batches() {
        rig.own(batch.len() as u64 * MIB / 4);
    }
}

fn keep<'a>(
    rig: &'a Rig,
    run: &mut Run<ByOrdinal, Owned<'a>>,
    work: impl FnOnce(),
) -> Result<(), SleepError> {
    let make = || {
        let kept = rig.patterned(KEPT);
        work();
        Ok::<_, ()>(kept)
    };
    // SAFETY: the block has one owner.
    unsafe { run.keep(make) }.map(Result::unwrap)
}

#[test]
fn stages_spill_and_prefetch_as_planned_within_the_planned_peak() {
    with_plan(|rig, plan| {
        let mut run = rig.device.start(plan).unwrap();
        for stage in &plan.stages {
            keep(rig, &mut run, || work(rig, stage)).unwrap();
        }
        assert_eq!(rig.device.stats().asleep, 5 * KEPT);
        assert_eq!(open_files_in(&plan.budgets.scratch).len(), 3);

        for index in (0..8_u64).rev() {
            let (stage, kept) = run.take().unwrap().unwrap();
            assert_eq!(stage.name, index.to_string());
            work(rig, stage);
            assert!(kept.is_intact());
            let still_asleep = index.saturating_sub(2).min(5) * KEPT;
            let deadline = Instant::now() + Duration::from_secs(60);
            while rig.device.stats().asleep != still_asleep {
                assert!(Instant::now() < deadline, "no prefetch at stage {index}");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        assert!(run.take().unwrap().is_none());
        assert!(rig.sim.peak_bytes(0) <= plan.peak.device);
    });
}

#[test]
fn a_job_that_needs_more_than_planned_may_grow_to_the_cap() {
    with_plan(|rig, plan| {
        // Not whole pages, which must not raise the limit above it.
        plan.peak.device += 1000;
        let run = rig.device.start::<()>(plan).unwrap();
        assert_eq!(rig.device.limit(), Some(plan.peak.device));
        let blocks = rig.fill(4 * MIB);
        assert_eq!(blocks.len(), 10);
        blocks.into_iter().for_each(|block| rig.free(block));
        drop(run);
    });
}

#[test]
fn data_that_a_tier_has_no_budget_for_stays_on_the_device() {
    with_plan(|rig, plan| {
        (plan.budgets.disk, plan.budgets.host) = (2 * KEPT, KEPT);
        let mut run = rig.device.start(plan).unwrap();
        let outcomes = [(); 5].map(|()| keep(rig, &mut run, || ()));
        use SleepError::{File, HostFull};
        assert!(matches!(
            outcomes,
            [
                Ok(()),
                Ok(()),
                Err(File { .. }),
                Ok(()),
                Err(HostFull { .. })
            ]
        ));
        let taken = std::iter::from_fn(|| run.take().unwrap());
        assert_eq!(taken.filter(|(_, kept)| kept.is_intact()).count(), 5);
    });
}

#[test]
fn a_run_that_is_dropped_halfway_leaves_nothing() {
    with_plan(|rig, plan| {
        let mut run = rig.device.start(plan).unwrap();
        (0..6).for_each(|_| keep(rig, &mut run, || ()).unwrap());
        run.take().unwrap();
    });
}

#[test]
fn a_plan_that_the_card_cannot_follow_is_refused_at_the_start() {
    let job = Job::new(vec![Stage::new("huge").keeps(400 * MIB); 100]);
    let plan = job.plan(&Budgets::new(GIB, 100 * GIB, 0)).unwrap();
    run(card(GIB), |rig| {
        let refusal = rig.device.start::<()>(&plan).err();
        assert!(matches!(refusal, Some(SleepError::TooFewAddresses { .. })));
    });
    run(card(GIB).quirk(tallow_sim::Quirk::NoVirtualMemory), |rig| {
        let refusal = rig.device.start::<()>(&plan).err();
        assert!(matches!(refusal, Some(SleepError::Unsupported)));
    });
}

#[test]
fn hundreds_of_sleeping_stages_leave_addresses_for_a_large_block() {
    run(card(GIB).contents(false), |rig| {
        let job = Job::new(vec![Stage::new("small").keeps(2 * MIB); 400]);
        let plan = job.plan(&Budgets::new(4 * MIB, GIB, 0)).unwrap();
        let mut run = rig.device.start(&plan).unwrap();
        for _ in &plan.stages {
            // SAFETY: the block has one owner.
            unsafe { run.keep(|| Ok::<_, ()>(rig.own(512))) }
                .unwrap()
                .unwrap();
        }
        let _large = rig.own(900 * MIB);
        assert!(rig.device.stats().allocated.current >= 900 * MIB);
    });
}

#[test]
fn runs_that_overlap_share_one_limit_and_leave_the_programs_own_limit() {
    with_plan(|rig, plan| {
        let [first, second] = [(); 2].map(|()| rig.device.start::<()>(plan).unwrap());
        drop(rig.device.start::<()>(plan).unwrap());
        assert_eq!(rig.device.limit(), Some(plan.peak.device));
        rig.device.set_limit(Some(Size::bytes(GIB / 2))).unwrap();
        drop((first, second));
        assert_eq!(rig.device.limit(), Some(GIB / 2));
        rig.device.set_limit(None).unwrap();
    });
}
