//! What earlier runs say about how much the next may take on.
//!
//! A need is taken to grow no faster than the items, or than the square of their length. So each run
//! bounds larger ones from above, and no plan has to be tried to know that it fits.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use tallow::Bytes;
use tallow::plan::{Budgets, Job, Stage, Step, Tier};

use super::tape::Name;

/// Enough for the lengths of a data set, and few enough to plan with each every time.
const REMEMBERED_RUNS: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Evidence(VecDeque<Run>);

/// One forward and backward pass.
#[derive(Debug)]
pub(super) struct Run {
    split: Split,
    length: usize,
    peak: u64,
    /// The peak of each segment that was recomputed, which is at most what keeping it would add.
    segments: Vec<(Name, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Split {
    pub(super) batch: usize,
    /// So many of the first segments are recomputed, and the others kept.
    pub(super) recomputes: usize,
}

impl Evidence {
    pub(super) fn add(&mut self, run: Run) {
        (self.0).retain(|old| (old.split, old.length) != (run.split, run.length));
        self.0.truncate(REMEMBERED_RUNS - 1);
        self.0.push_front(run);
    }

    /// As many of `items` as are sure to fit in `room`, and then as little recomputing.
    pub(super) fn split(&self, items: usize, length: usize, room: u64) -> Split {
        let safe = (self.0.iter()).filter_map(|run| run.allows(items, length, room));
        let best = safe.max_by_key(|split| (split.batch, usize::MAX - split.recomputes));
        best.unwrap_or(Split {
            batch: 1,
            recomputes: usize::MAX,
        })
    }
}

impl Run {
    pub(super) fn new(split: Split, length: usize, peak: u64, segments: Vec<(Name, u64)>) -> Self {
        Self {
            split,
            length,
            peak,
            segments,
        }
    }

    pub(super) fn recomputed(&self) -> usize {
        self.segments.len()
    }

    pub(super) fn describe(&self) -> String {
        let item = format!("one item of length {}", self.length);
        match self.segments.iter().max_by_key(|&&(_, peak)| peak) {
            Some((name, peak)) => format!("{name} takes {}, and {item}", Bytes(*peak)),
            None => item,
        }
    }

    /// The planner puts the newest data on the device. What it would spill is recomputed.
    fn allows(&self, items: usize, length: usize, room: u64) -> Option<Split> {
        let longer = (length as f64 / self.length.max(1) as f64).max(1.0).powi(2);
        let more = (items as f64 / self.split.batch as f64).max(1.0);
        let scaled = |bytes: u64, factor: f64| (bytes as f64 * longer * factor).ceil() as u64;
        // Fewer items may need as much as these did.
        (scaled(self.peak, 1.0) <= room).then_some(())?;
        let most = items.max(self.split.batch);
        let per_item = scaled(self.peak, 1.0 / self.split.batch as f64);
        let pass = Stage::new("").step(Step::new("").per_item(per_item).items(most));
        let keep = |&(_, peak): &(_, u64)| Stage::new("").keeps(scaled(peak, more).min(room));
        let job = Job::new(self.segments.iter().map(keep).chain([pass]));
        let job = job.batch_multiple(NonZeroU64::MIN).prefetch(0);
        let plan = job.plan(&Budgets::new(room, u64::MAX, 0)).ok()?;

        let mut segments = self.segments.iter().zip(&plan.stages);
        let first_kept = segments.find(|(_, stage)| stage.tier == Tier::Device);
        Some(Split {
            batch: plan.stages.last()?.steps[0].batch.min(items),
            recomputes: first_kept.map_or(self.split.recomputes, |((name, _), _)| name.index()),
        })
    }
}
