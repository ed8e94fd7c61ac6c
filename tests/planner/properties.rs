//! Random jobs, judged by acting each plan out one stage at a time.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tallow::plan::{Budgets, Job, Plan, PlanError, Stage, Step, Tier};

const MULTIPLE: u64 = 4;

#[derive(Clone, Debug)]
struct Case {
    /// For each stage its kept bytes, and each step's fixed bytes, bytes per item and items.
    stages: Vec<(u64, Vec<[u64; 3]>)>,
    prefetch: usize,
    budgets: Budgets,
}

fn cases() -> impl Strategy<Value = Case> {
    let step = [0..60_u64, 0..8, 0..40];
    let stages = vec(
        (prop_oneof![1 => Just(0), 5 => 0..100_u64], vec(step, 0..3)),
        0..12,
    );
    let rooms = [0..300_u64, 0..500, 0..400];
    (stages, 0..4_usize, rooms, 1..4_u32, any::<bool>()).prop_map(
        |(stages, prefetch, [device, host, disk], devices, unified)| {
            let mut budgets = Budgets::new(device, host, disk);
            budgets.devices = devices.try_into().unwrap();
            budgets.unified = unified;
            Case {
                stages,
                prefetch,
                budgets,
            }
        },
    )
}

impl Case {
    fn plan(&self) -> Result<Plan, PlanError> {
        let stages = self.stages.iter().map(|(kept, steps)| {
            let stage = Stage::new("stage").keeps(*kept);
            steps.iter().fold(stage, |stage, &[fixed, each, items]| {
                stage.step(
                    Step::new("step")
                        .fixed(fixed)
                        .per_item(each)
                        .items(items as usize),
                )
            })
        });
        let job = Job::new(stages).batch_multiple(MULTIPLE.try_into().unwrap());
        job.prefetch(self.prefetch).plan(&self.budgets)
    }

    /// The peaks on the device, the host and the disk when the job runs out and back.
    fn act_out(
        &self,
        tiers: &[Tier],
        prefetch: usize,
        batch: impl Fn(usize, usize) -> u64,
    ) -> [u64; 3] {
        let devices = u64::from(self.budgets.devices.get());
        let kept = |stage: usize| self.stages[stage].0.div_ceil(devices);
        let work = |stage: usize| {
            let steps = self.stages[stage].1.iter().enumerate();
            let steps = steps.filter(|(_, [.., items])| *items > 0);
            let needs = steps.map(|(step, [fixed, each, _])| fixed + each * batch(stage, step));
            needs.max().unwrap_or(0)
        };
        let mut peaks = [0; 3];
        let mut observe = |places: &[Tier], work| {
            let mut used = [work, 0, 0];
            for (stage, tier) in places.iter().enumerate() {
                used[*tier as usize] += kept(stage);
            }
            peaks = std::array::from_fn(|tier| used[tier].max(peaks[tier]));
        };
        let mut places = Vec::new();
        for (stage, tier) in tiers.iter().enumerate() {
            places.push(Tier::Device);
            observe(&places, work(stage));
            places[stage] = *tier;
            observe(&places, 0);
        }
        for stage in (0..tiers.len()).rev() {
            places[stage.saturating_sub(prefetch)..].fill(Tier::Device);
            observe(&places, work(stage));
            places.pop();
        }
        let [device, host, disk] = peaks;
        let largest = (0..tiers.len()).map(kept).max().unwrap_or(0);
        let staging = if disk > 0 { largest } else { 0 };
        [device, (host + staging) * devices, disk * devices]
    }

    fn allows(&self, tiers: &[Tier], [device, host, disk]: [u64; 3]) -> bool {
        let budgets = &self.budgets;
        let all_devices = device * u64::from(budgets.devices.get());
        let host_fits = if budgets.unified {
            !tiers.contains(&Tier::Host) && all_devices + host <= budgets.host
        } else {
            host <= budgets.host
        };
        device <= budgets.device && host_fits && disk <= budgets.disk
    }

    /// Tries every placement, with batches of one item.
    fn is_possible(&self, prefetch: usize) -> bool {
        let count = self.stages.len();
        (0..=count).any(|spilled| {
            (0..=spilled).any(|on_disk| {
                let mut tiers = vec![Tier::Device; count];
                tiers[..spilled].fill(Tier::Host);
                tiers[..on_disk].fill(Tier::Disk);
                self.allows(&tiers, self.act_out(&tiers, prefetch, |_, _| 1))
            })
        })
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_plan_exceeds_a_budget_and_its_peaks_are_exact(case in cases()) {
        let Ok(plan) = case.plan() else { return Ok(()) };
        let tiers: Vec<_> = plan.stages.iter().map(|stage| stage.tier).collect();
        let batch = |stage: usize, step: usize| plan.stages[stage].steps[step].batch as u64;
        let peaks = case.act_out(&tiers, plan.prefetch, batch);

        prop_assert!(case.allows(&tiers, peaks));
        prop_assert_eq!(peaks, [plan.peak.device, plan.peak.host, plan.peak.disk]);
        prop_assert!(tiers.iter().rev().is_sorted());
        for step in plan.stages.iter().flat_map(|stage| &stage.steps) {
            let shrunk_well = (step.batch as u64) < MULTIPLE || (step.batch as u64).is_multiple_of(MULTIPLE);
            prop_assert!(step.batch == step.items || (1..step.items).contains(&step.batch) && shrunk_well);
        }
    }

    #[test]
    fn neither_the_job_nor_its_prefetch_is_given_up_while_it_could_fit(case in cases()) {
        let wanted = case.prefetch.min(case.stages.len());
        let deepest = (0..=wanted).rev().find(|&depth| case.is_possible(depth));
        prop_assert_eq!(case.plan().ok().map(|plan| plan.prefetch), deepest);
    }

    #[test]
    fn the_disk_that_an_error_asks_for_is_just_enough(mut case in cases()) {
        let Err(PlanError::DiskTooSmall { needed, .. }) = case.plan() else { return Ok(()) };
        case.budgets.disk = needed - 1;
        prop_assert!(case.plan().is_err());
        case.budgets.disk = needed;
        prop_assert!(case.plan().is_ok());
    }
}
