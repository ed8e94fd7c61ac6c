//! The planner's input: what a job needs, stage by stage.

use std::convert::Infallible;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::curve::Curve;
use super::search::bisect;

/// Stages in the order in which they first run, and preferences for planning them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub(super) stages: Vec<Stage>,
    pub(super) batch_multiple: NonZeroU64,
    pub(super) prefetch: usize,
}

impl Job {
    /// A whole number of warps, and of tensor-core tiles in every data type.
    const GEMM_MULTIPLE: NonZeroU64 = NonZeroU64::new(32).unwrap();

    /// A job of these stages.
    pub fn new(stages: impl IntoIterator<Item = Stage>) -> Self {
        Self {
            stages: stages.into_iter().collect(),
            batch_multiple: Self::GEMM_MULTIPLE,
            prefetch: 1,
        }
    }

    /// A batch that has to shrink becomes a multiple of this, if that many items fit. Default: 32.
    #[must_use]
    pub fn batch_multiple(mut self, multiple: NonZeroU64) -> Self {
        self.batch_multiple = multiple;
        self
    }

    /// How many stages ahead to fetch spilled data, if there is room. Default: 1.
    #[must_use]
    pub fn prefetch(mut self, stages: usize) -> Self {
        self.prefetch = stages;
        self
    }
}

/// Steps that run one after another, and the data that they leave for later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    pub(super) name: String,
    pub(super) steps: Vec<Step>,
    pub(super) kept: u64,
}

impl Stage {
    /// A stage with no steps that keeps nothing.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            steps: Vec::new(),
            kept: 0,
        }
    }

    /// Adds a step. Each gets a batch size of its own.
    #[must_use]
    pub fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// The bytes kept for later, over all devices. They are on the device while the stage runs.
    #[must_use]
    pub fn keeps(mut self, bytes: u64) -> Self {
        self.kept = bytes;
        self
    }
}

/// Work on a number of items that needs `fixed + per_item * batch` bytes while it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub(super) name: String,
    fixed: u64,
    per_item: u64,
    /// What a measured step needs beside those two.
    curve: Option<Arc<Curve>>,
    pub(super) items: u64,
    pub(super) split: bool,
}

impl Step {
    /// A step over one item that needs no memory.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            fixed: 0,
            per_item: 0,
            curve: None,
            items: 1,
            split: true,
        }
    }

    /// The bytes that each device needs whatever the batch.
    #[must_use]
    pub fn fixed(mut self, bytes: u64) -> Self {
        self.fixed = bytes;
        self
    }

    /// The bytes that each item of a batch adds.
    #[must_use]
    pub fn per_item(mut self, bytes: u64) -> Self {
        self.per_item = bytes;
        self
    }

    /// How many items there are, over all devices. A step with none is skipped and needs nothing.
    #[must_use]
    pub fn items(mut self, items: usize) -> Self {
        self.items = items as u64;
        self
    }

    /// Whether the devices share the items (the default), or one device takes them all.
    #[must_use]
    pub fn split(mut self, split: bool) -> Self {
        self.split = split;
        self
    }

    pub(super) fn measured(mut self, curve: Curve) -> Self {
        self.curve = Some(Arc::new(curve));
        self
    }

    /// The items that fall to the busiest device.
    pub(super) fn items_each(&self, devices: u64) -> u64 {
        self.items.div_ceil(if self.split { devices } else { 1 })
    }

    pub(super) fn bytes_at(&self, batch: u64) -> u128 {
        let measured = self.curve.as_ref().map_or(0, |curve| curve.bytes_at(batch));
        let line = u128::from(self.fixed) + u128::from(self.per_item) * u128::from(batch);
        match batch {
            0 => 0,
            _ => line + u128::from(measured),
        }
    }

    /// The largest batch, up to `items`, that needs at most `room` bytes.
    pub(super) fn most_within(&self, room: u64, items: u64) -> u64 {
        let Some(curve) = &self.curve else {
            let fit = room.saturating_sub(self.fixed).checked_div(self.per_item);
            return fit.map_or(items, |fit| fit.min(items));
        };
        let fits = |batch| Ok::<_, Infallible>(self.bytes_at(batch) <= room.into());
        let Ok(fit) = bisect(0, items.min(*curve.batches().end()), fits);
        fit
    }

    /// The batch below which the step must not go, if it has that many items.
    pub(super) fn least_batch(&self) -> u64 {
        self.curve
            .as_ref()
            .map_or(1, |curve| *curve.batches().start())
    }

    pub(super) fn is_extrapolated_at(&self, batch: u64) -> bool {
        self.curve
            .as_ref()
            .is_some_and(|curve| batch > curve.largest_measured())
    }
}
