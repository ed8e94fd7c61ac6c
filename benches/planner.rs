//! Plans 10,000 stages across all three tiers, and fails if that takes a second.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use tallow::plan::{Budgets, Job, Stage, Step};

const STAGES: u64 = 10_000;
const ROUNDS: usize = 5;
const TARGET: Duration = Duration::from_secs(1);
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn stage(index: u64) -> Stage {
    let steps = (1..=3).map(|step| {
        Step::new(format!("step {step}"))
            .fixed((index * step % 97) * MIB)
            .per_item((1 + index * step % 13) * MIB)
            .items(4096)
    });
    let stage = Stage::new(format!("stage {index}")).keeps((1 + index % 61) * MIB);
    steps.fold(stage, Stage::step)
}

fn main() -> ExitCode {
    let job = Job::new((0..STAGES).map(stage)).prefetch(4);
    let budgets = Budgets::new(40 * GIB, 100 * GIB, 1000 * GIB);
    let round = |_| {
        let start = Instant::now();
        let plan = black_box(&job).plan(&budgets).expect("the job fits");
        assert!(plan.peak.host > GIB && plan.peak.disk > GIB);
        start.elapsed()
    };
    let best = (0..ROUNDS).map(round).min().unwrap_or_default();
    println!("{STAGES} stages of 3 steps: {best:.1?} (best of {ROUNDS}; target {TARGET:?})");
    ExitCode::from(u8::from(best >= TARGET))
}
