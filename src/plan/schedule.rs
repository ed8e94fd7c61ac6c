//! The planner's output.

use std::fmt;
use std::ops::Range;

use super::Budgets;

/// How to run a [`Job`](super::Job) within its budgets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Plan {
    /// What the plan was made for.
    pub budgets: Budgets,
    /// The most that is in use at once on each tier.
    pub peak: Peaks,
    /// While a stage is revisited, this many of the stages before it are fetched to the device.
    pub prefetch: usize,
    /// One entry for each stage of the job, in its order.
    pub stages: Vec<StagePlan>,
}

/// The most bytes in use at once on each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Peaks {
    /// On each device.
    pub device: u64,
    /// On the host, for all devices together, with the buffers that carry data to the disk.
    pub host: u64,
    /// On the disk, for all devices together.
    pub disk: u64,
}

/// How one stage runs, and where its data waits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct StagePlan {
    /// The stage's name.
    pub name: String,
    /// One entry for each step of the stage, in its order.
    pub steps: Vec<StepPlan>,
    /// The bytes that each device keeps.
    pub kept: u64,
    /// Where they wait.
    pub tier: Tier,
    /// The bytes on each device during this stage: its largest step, and all kept data there.
    pub device_peak: u64,
}

/// The batch size of one step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct StepPlan {
    /// The step's name.
    pub name: String,
    /// The items that fall to the busiest device.
    pub items: usize,
    /// How many of them it takes at a time. Zero only if there are none.
    pub batch: usize,
    /// The batch is more than [`measure_stage`](crate::Device::measure_stage) could run, so its
    /// bytes are an estimate.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "std::ops::Not::not"))]
    pub extrapolated: bool,
}

impl StepPlan {
    /// The items of each batch in turn. The last batch may be short.
    pub fn batches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Self { items, batch, .. } = *self;
        let batch = batch.max(1);
        (0..items.div_ceil(batch)).map(move |index| {
            let start = index * batch;
            start..start.saturating_add(batch).min(items)
        })
    }
}

/// A place for kept data. Faster tiers sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Tier {
    /// The card's own memory.
    Device,
    /// Pinned host memory.
    Host,
    /// A file in the scratch folder.
    Disk,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Host => "host",
            Self::Disk => "disk",
        })
    }
}
