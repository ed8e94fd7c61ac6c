//! A measured stage promises no less than it takes.

use std::num::NonZeroU64;

use tallow::plan::{Budgets, Job, Plan, Stage};

use super::try_own;
use crate::actors::Log;
use crate::support::*;

const KIB: u64 = 1024;
/// Two partly used pages.
const ROUNDING: u64 = 4 * MIB;

/// Attention and then a wide layer, which hides attention's square up to 512 tokens.
fn prefill(tokens: u64) -> u64 {
    (32 * tokens * tokens).max(16 * KIB * tokens)
}

fn measure(rig: &Rig, items: usize, need: impl Fn(u64) -> u64) -> Stage {
    let work = |batch| try_own(rig, need(batch as u64)).map(drop);
    let stage = rig.device.measure_stage("stage", items, [32, 64], work);
    stage.unwrap().unwrap()
}

fn plan(stage: &Stage, budget: u64) -> Plan {
    let job = Job::new([stage.clone()]).batch_multiple(NonZeroU64::MIN);
    job.plan(&Budgets::new(budget, 0, 0)).unwrap()
}

fn batch(plan: &Plan) -> u64 {
    plan.stages[0].steps[0].batch as u64
}

#[test]
fn a_square_that_small_batches_hide_is_planned_in_full() {
    run(card(GIB).contents(false), |rig| {
        let stage = measure(rig, 4096, prefill);
        let (whole, part) = (plan(&stage, GIB), plan(&stage, 150 * MIB));
        assert_eq!((batch(&whole), whole.peak.device), (4096, 516 * MIB));
        assert_eq!((batch(&part), part.peak.device), (2048, 132 * MIB));
    });
}

#[test]
fn however_the_need_grows_a_plan_covers_it_with_nearly_the_best_batch() {
    let needs: [fn(u64) -> u64; 5] = [
        prefill,
        |batch| batch.pow(3) / 8 + 1,
        |batch| batch.next_power_of_two() * 300 * KIB,
        |batch| batch.next_multiple_of(100) * 200 * KIB,
        |batch| batch * KIB + if batch > 700 { 2 * GIB } else { 0 },
    ];
    run(card(GIB).contents(false), |rig| {
        let mut random = fastrand::Rng::with_seed(17);
        for need in needs {
            let items = random.u64(1000..9000);
            let stage = measure(rig, items as usize, need);
            for budget in (0..50).map(|_| random.u64(30 * MIB..GIB)) {
                let plan = plan(&stage, budget);
                let fits = |&batch: &u64| need(batch) + ROUNDING + 512 <= budget;
                let best = (1..=items).take_while(fits).count() as u64;
                assert!(need(batch(&plan)) <= plan.peak.device, "{plan:?}");
                assert!(5 * batch(&plan) >= 4 * best, "{best}: {plan:?}");
                assert!(!plan.stages[0].steps[0].extrapolated);
            }
        }
    });
}

#[test]
fn a_batch_that_the_card_could_not_run_is_estimated_and_says_so() {
    let log = Log::start();
    run(card(GIB).contents(false), |rig| {
        let stage = measure(rig, 16_384, prefill);
        assert_eq!(batch(&plan(&stage, GIB)), 5120);
        assert_eq!(log.count("more than could be measured"), 0);

        let server = plan(&stage, 80 * GIB);
        assert_eq!(server.peak.device, 8 * GIB + ROUNDING);
        assert!(server.stages[0].steps[0].extrapolated);
        assert_eq!(log.count("more than could be measured"), 1);
    });
}

#[test]
fn no_batch_is_planned_that_would_keep_more_than_is_planned() {
    let square: fn(u64) -> u64 = |batch| batch * batch * KIB;
    let fixed = |batch| 2 * MIB + batch * KIB;
    let cases = [(square, 64), (fixed, 1000)];
    run(card(GIB).contents(false), |rig| {
        for (keeps, largest) in cases {
            let work = |batch| {
                let kept = try_own(rig, keeps(batch as u64))?;
                try_own(rig, batch as u64 * MIB / 2).map(|_| kept)
            };
            let stage = rig.device.measure_stage("stage", 1000, [32, 64], work);
            let stage = stage.unwrap().unwrap();
            assert_eq!(batch(&plan(&stage, GIB)), largest);

            let job = Job::new([stage]);
            let plan = |budget| job.plan(&Budgets::new(budget * MIB, 0, 0)).ok();
            let plans = Vec::from_iter((1..200).filter_map(plan));
            assert!(plans.len() > 100);
            for stage in plans.iter().map(|plan| &plan.stages[0]) {
                let batches = stage.steps[0].batches();
                let kept: u64 = batches.map(|items| keeps(items.len() as u64)).sum();
                assert!(kept <= stage.kept, "{stage:?}");
            }
        }
    });
}

#[test]
fn what_the_work_holds_on_to_by_itself_is_counted() {
    run(card(GIB).contents(false), |rig| {
        let mut cache = None;
        let work = |batch| {
            cache = None;
            try_own(rig, batch as u64 * MIB).map(|block| cache = Some(block))
        };
        let stage = rig.device.measure_stage("stage", 256, [32, 64], work);
        let plan = plan(&stage.unwrap().unwrap(), GIB);
        assert_eq!(plan.peak.device, 256 * MIB + ROUNDING);
    });
}

#[test]
fn a_failure_is_an_error_at_the_chosen_sizes_and_a_bound_elsewhere() {
    run(card(GIB).contents(false), |rig| {
        let device = &rig.device;
        let huge = |batch| try_own(rig, batch as u64 * 20 * MIB).map(drop);
        let reported = device.measure_stage("stage", 99, [32, 64], huge);
        assert_eq!(reported, Ok(Err(Code::OUT_OF_MEMORY)));
        let hidden = device.measure_stage("stage", 99, [32, 64], |n| Ok::<_, ()>(huge(n).ok()));
        assert!(hidden.unwrap_err().to_string().contains("OUT_OF_MEMORY"));

        let choosy = |batch| {
            assert!(batch <= 128, "there are no more inputs");
            let block = (batch > 1).then(|| rig.own(batch as u64 * MIB));
            block.map(drop).ok_or("a batch norm needs two")
        };
        let stage = device.measure_stage("stage", 999, [32, 64], choosy);
        assert_eq!(batch(&plan(&stage.unwrap().unwrap(), GIB)), 128);
    });
}
