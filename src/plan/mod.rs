//! Fits a job to the memory at hand.
//!
//! A [`Job`] is a list of stages. They run first to last, and each may keep data; then they are
//! visited last to first to use what they kept, as in backpropagation. Given [`Budgets`], the
//! planner picks every batch size and the [`Tier`] where each stage's data waits.
//!
//! ```
//! use tallow::plan::{Budgets, Job, Stage, Step, Tier};
//!
//! const GIB: u64 = 1 << 30;
//! let layer = |n| {
//!     Stage::new(format!("layer {n}"))
//!         .step(Step::new("attention").fixed(GIB).per_item(GIB / 64).items(256))
//!         .keeps(2 * GIB)
//! };
//! let plan = Job::new((0..12).map(layer)).plan(&Budgets::new(8 * GIB, 9 * GIB, 100 * GIB))?;
//!
//! assert_eq!(plan.stages[11].steps[0].batch, 192);
//! assert_eq!(plan.stages[11].tier, Tier::Device);
//! assert_eq!(plan.stages[0].tier, Tier::Disk);
//! # Ok::<(), tallow::plan::PlanError>(())
//! ```

mod budget;
mod curve;
mod job;
mod margin;
mod measure;
mod planner;
#[cfg(feature = "spill")]
mod prefetch;
mod probe;
#[cfg(feature = "spill")]
mod run;
mod schedule;
mod search;
mod sleep;
#[cfg(feature = "spill")]
mod spill_file;
mod summary;
mod trial;

pub use budget::{BudgetError, Budgets, Card, Resources};
pub use job::{Job, Stage, Step};
pub use planner::PlanError;
#[cfg(feature = "spill")]
pub use run::Run;
pub use schedule::{Peaks, Plan, StagePlan, StepPlan, Tier};
pub(crate) use sleep::HostStore;
