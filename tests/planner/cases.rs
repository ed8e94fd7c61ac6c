//! Plans that are small enough to work out by hand.

use tallow::plan::{Budgets, Job, Plan, PlanError, Stage, Step, Tier};

const MIB: u64 = 1 << 20;
const PLENTY: u64 = 1 << 40;
const KEPT: u64 = 100 * MIB;
const STAGING: u64 = 8 * MIB;
/// The working memory of a layer that takes all its items at once, and one at a time.
const FULL_WORK: u64 = (20 + 256) * MIB;
const LEAST_WORK: u64 = (20 + 1) * MIB;

fn layer(index: usize) -> Stage {
    let step = |name| Step::new(name).items(256);
    Stage::new(format!("layer {index}"))
        .step(step("attend").fixed(20 * MIB).per_item(MIB))
        .step(step("norm").per_item(MIB / 64))
        .keeps(KEPT)
}

fn layers(count: usize) -> Job {
    Job::new((0..count).map(layer))
}

fn shared_by(devices: u32, mut budgets: Budgets) -> Budgets {
    budgets.devices = devices.try_into().unwrap();
    budgets
}

fn unified(memory: u64) -> Budgets {
    let mut budgets = Budgets::new(memory, memory, PLENTY);
    budgets.unified = true;
    budgets
}

/// How many stages wait on the disk, the host and the device, which must be in that order.
fn tiers(plan: &Plan) -> [usize; 3] {
    assert!(plan.stages.iter().rev().is_sorted_by_key(|s| s.tier));
    [Tier::Disk, Tier::Host, Tier::Device]
        .map(|tier| plan.stages.iter().filter(|s| s.tier == tier).count())
}

fn batches(plan: &Plan, stage: usize) -> Vec<usize> {
    let steps = plan.stages[stage].steps.iter();
    steps.map(|step| step.batch).collect()
}

#[test]
fn a_small_job_stays_on_the_device_in_whole_batches() {
    let plan = layers(6).plan(&Budgets::new(PLENTY, PLENTY, PLENTY));
    let plan = plan.unwrap();
    assert_eq!(tiers(&plan), [0, 0, 6]);
    assert!((0..6).all(|stage| batches(&plan, stage) == [256, 256]));
    assert_eq!(plan.prefetch, 1);
    assert_eq!(plan.peak.device, FULL_WORK + 6 * KEPT);
    assert_eq!((plan.peak.host, plan.peak.disk), (0, 0));
}

#[test]
fn a_step_without_items_is_skipped() {
    let idle = Step::new("idle").fixed(PLENTY).per_item(MIB).items(0);
    let job = Job::new([layer(0).step(idle)]);
    let plan = job.plan(&Budgets::new(1000 * MIB, 0, 0)).unwrap();
    assert_eq!(batches(&plan, 0), [256, 256, 0]);
    assert_eq!(plan.stages[0].steps[2].batches().count(), 0);
}

#[test]
fn only_the_batches_that_do_not_fit_shrink_and_to_a_multiple() {
    let room_for = |items: u64| Budgets::new(2 * KEPT + (20 + items) * MIB, PLENTY, 0);
    let planned = |job: Job, items| batches(&job.plan(&room_for(items)).unwrap(), 3);
    assert_eq!(planned(layers(4), 255), [224, 256]);
    assert_eq!(planned(layers(4), 32), [32, 256]);
    assert_eq!(planned(layers(4), 31), [31, 256]);
    let in_tens = layers(4).batch_multiple(10.try_into().unwrap());
    assert_eq!(planned(in_tens, 255), [250, 256]);
}

#[test]
fn batches_cover_every_item_once() {
    let plan = layers(1).plan(&Budgets::new(KEPT + 120 * MIB, 0, 0));
    let ranges: Vec<_> = plan.unwrap().stages[0].steps[0].batches().collect();
    assert_eq!(ranges, [0..96, 96..192, 192..256]);
}

#[test]
fn as_the_device_shrinks_the_oldest_data_moves_to_the_host_and_then_the_disk() {
    for (on_device, expected) in [
        (8, [0, 0, 8]),
        (7, [0, 1, 7]),
        (5, [0, 3, 5]),
        (4, [1, 3, 4]),
        (2, [3, 3, 2]),
    ] {
        let budgets = Budgets::new(FULL_WORK + on_device * KEPT, 3 * KEPT + STAGING, PLENTY);
        let plan = layers(8).plan(&budgets).unwrap();
        assert_eq!(tiers(&plan), expected);
        assert_eq!(plan.peak.disk, expected[0] as u64 * KEPT);
        assert_eq!(batches(&plan, 7), [256, 256]);
    }
}

#[test]
fn the_staging_buffer_is_paid_for_only_when_the_disk_is_used() {
    let budgets = Budgets::new(FULL_WORK + 2 * KEPT, 3 * KEPT, PLENTY);
    assert_eq!(tiers(&layers(5).plan(&budgets).unwrap()), [0, 3, 2]);
    let plan = layers(6).plan(&budgets).unwrap();
    assert_eq!(tiers(&plan), [2, 2, 2]);
    assert_eq!(plan.peak.host, 2 * KEPT + STAGING);
}

#[test]
fn unified_memory_spills_straight_to_disk() {
    let memory = FULL_WORK + 3 * KEPT;
    assert_eq!(tiers(&layers(3).plan(&unified(memory)).unwrap()), [0, 0, 3]);
    let plan = layers(8).plan(&unified(memory)).unwrap();
    assert_eq!(tiers(&plan), [6, 0, 2]);
    assert!(plan.peak.device + plan.peak.host <= memory);
}

#[test]
fn batches_shrink_when_there_is_nowhere_to_spill() {
    let plan = layers(4).plan(&Budgets::new(4 * KEPT + 90 * MIB, 0, 0));
    let plan = plan.unwrap();
    assert_eq!(tiers(&plan), [0, 0, 4]);
    assert_eq!(batches(&plan, 0), [256, 256]);
    assert_eq!(batches(&plan, 3), [64, 256]);
}

#[test]
fn prefetch_is_dropped_a_stage_at_a_time_before_giving_up() {
    let job = layers(6).prefetch(2);
    let depth = |device| job.plan(&Budgets::new(device, PLENTY, 0));
    let depth = |device| depth(device).ok().map(|plan| plan.prefetch);
    assert_eq!(depth(LEAST_WORK + 3 * KEPT), Some(2));
    assert_eq!(depth(LEAST_WORK + 3 * KEPT - 1), Some(1));
    assert_eq!(depth(LEAST_WORK + KEPT), Some(0));
    assert_eq!(depth(LEAST_WORK + KEPT - 1), None);
}

#[test]
fn an_impossible_plan_names_the_stage_the_step_and_the_bytes() {
    let head = layer(1).step(Step::new("logits").fixed(900 * MIB).per_item(24 * MIB));
    let error = Job::new([layer(0), head]).plan(&Budgets::new(512 * MIB, PLENTY, PLENTY));
    assert_eq!(
        error.unwrap_err().to_string(),
        "stage \"layer 1\": the step \"logits\" needs 1073741824 bytes (1.00 GiB) on the device \
         for a batch of one and the data that the stage keeps, but the budget is 536870912 bytes \
         (512.00 MiB)"
    );
}

#[test]
fn data_that_overflows_the_disk_says_so() {
    let error = layers(8).plan(&Budgets::new(LEAST_WORK + KEPT, 2 * KEPT + STAGING, 1000));
    assert_eq!(
        error.unwrap_err().to_string(),
        "the kept data needs 524288000 bytes (500.00 MiB) on disk, but the budget is 1000 bytes \
         (1000 B)"
    );
}

#[test]
fn the_disk_is_out_of_reach_without_host_memory() {
    let error = layers(8).plan(&Budgets::new(FULL_WORK, 0, PLENTY));
    let Err(PlanError::HostTooSmall { needed, budget, .. }) = error else {
        panic!("{error:?}");
    };
    assert_eq!((needed, budget), (STAGING, 0));
}

#[test]
fn devices_split_batches_and_kept_data_except_in_a_step_that_cannot_be_split() {
    let gather = Step::new("gather").per_item(1024).items(256).split(false);
    let job = Job::new([layer(0).step(gather)].into_iter().chain((1..8).map(layer)));
    let budgets = Budgets::new(FULL_WORK + 2 * KEPT, PLENTY, 0);
    assert_eq!(tiers(&job.plan(&budgets).unwrap()), [0, 6, 2]);

    let plan = job.plan(&shared_by(4, budgets)).unwrap();
    assert_eq!(tiers(&plan), [0, 0, 8]);
    assert_eq!(batches(&plan, 0), [64, 64, 256]);
    assert_eq!(batches(&plan, 7), [64, 64]);
    assert_eq!(plan.stages[7].kept, KEPT / 4);
}

#[test]
fn devices_share_the_host_and_the_disk() {
    let (device, host) = ((20 + 128) * MIB + KEPT, 2 * KEPT + 2 * STAGING);
    let plan = layers(8).plan(&shared_by(2, Budgets::new(device, host, PLENTY)));
    let plan = plan.unwrap();
    assert_eq!(tiers(&plan), [4, 2, 2]);
    assert_eq!((plan.peak.host, plan.peak.disk), (host, 4 * KEPT));
}

#[test]
fn the_extremes_neither_overflow_nor_fail_for_nothing() {
    assert!(Job::new([]).plan(&Budgets::new(0, 0, 0)).is_ok());

    let most = Budgets::new(u64::MAX, u64::MAX, u64::MAX);
    let step = Step::new("all").per_item(u64::MAX).items(usize::MAX);
    let stage = Stage::new("huge").step(step);
    let plan = Job::new([stage.clone()]).prefetch(usize::MAX).plan(&most);
    assert_eq!(batches(&plan.unwrap(), 0), [1]);
    let error = Job::new([stage.keeps(u64::MAX)]).plan(&most);
    assert!(matches!(error, Err(PlanError::StepTooLarge { .. })));
}
