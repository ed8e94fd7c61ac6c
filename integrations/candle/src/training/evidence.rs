//! What earlier runs say about how much the next may take on.
//!
//! A need is taken to grow no faster than the items, or than the square of their length. So each run
//! bounds larger ones from above, and no plan has to be tried to know that it fits.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::num::NonZeroU64;

use tallow::Bytes;
use tallow::plan::{Budgets, Job, Stage, Step, Tier};

use super::name::Name;

/// Enough for the lengths of a data set, and few enough to plan with each every time.
const REMEMBERED_RUNS: usize = 64;
/// While nothing is known, checkpoints may take this share of the room, which a budget has to spare.
const FIRST_RESIDENT_SHARE: u64 = 16;

#[derive(Debug, Default)]
pub(super) struct Evidence(VecDeque<Run>);

/// One forward and backward pass.
#[derive(Debug)]
pub(super) struct Run {
    split: Split,
    length: usize,
    peak: u64,
    found: Findings,
}

#[derive(Debug)]
pub(super) struct Findings {
    /// The peak of each segment that was recomputed, which is at least what keeping it would add.
    pub(super) segments: Vec<(Name, u64)>,
    /// The bytes of the checkpoints that left the device.
    pub(super) spilled: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Split {
    pub(super) batch: usize,
    /// So many of the first segments are recomputed, and the others kept.
    pub(super) recomputes: usize,
    /// Checkpoints beyond this many bytes leave the device.
    pub(super) resident: u64,
}

impl Evidence {
    pub(super) fn add(&mut self, run: Run) {
        (self.0).retain(|old| (old.split, old.length) != (run.split, run.length));
        self.0.truncate(REMEMBERED_RUNS - 1);
        self.0.push_front(run);
    }

    pub(super) fn largest_batch(&self) -> usize {
        self.0.iter().map(|run| run.split.batch).max().unwrap_or(1)
    }

    /// As many of `items` as are sure to fit in `room`, and then as little spilling and recomputing.
    pub(super) fn split(&self, items: usize, length: usize, room: u64) -> Split {
        let safe = (self.0.iter()).filter_map(|run| run.allows(items, length, room));
        let best =
            safe.max_by_key(|split| (split.batch, split.resident, Reverse(split.recomputes)));
        best.unwrap_or(Split {
            batch: 1,
            recomputes: usize::MAX,
            resident: room / FIRST_RESIDENT_SHARE,
        })
    }
}

impl Run {
    pub(super) fn new(split: Split, length: usize, peak: u64, found: Findings) -> Self {
        Self {
            split,
            length,
            peak,
            found,
        }
    }

    pub(super) fn recomputed(&self) -> usize {
        self.found.segments.len()
    }

    pub(super) fn spilled(&self) -> u64 {
        self.found.spilled
    }

    pub(super) fn describe(&self) -> String {
        let item = format!("one item of length {}", self.length);
        match self.found.segments.iter().max_by_key(|&&(_, peak)| peak) {
            Some((name, peak)) => format!("{name} takes {}, and {item}", Bytes(*peak)),
            None => item,
        }
    }

    /// The planner puts the newest data on the device. The segments that it would spill are recomputed.
    fn allows(&self, items: usize, length: usize, room: u64) -> Option<Split> {
        let longer = (length as f64 / self.length.max(1) as f64).max(1.0).powi(2);
        let more = (items as f64 / self.split.batch as f64).max(1.0);
        let scaled = |bytes: u64, factor: f64| (bytes as f64 * longer * factor).ceil() as u64;
        // Fewer items may need as much as these did.
        let spare = room.checked_sub(scaled(self.peak, 1.0))?;
        let peak = self.peak + self.found.spilled;
        if scaled(peak, 1.0) > room {
            return Some(Split {
                batch: self.split.batch.min(items),
                resident: self.split.resident.saturating_add(spare),
                ..self.split
            });
        }
        let most = items.max(self.split.batch);
        let per_item = scaled(peak, 1.0 / self.split.batch as f64);
        let pass = Stage::new("").step(Step::new("").per_item(per_item).items(most));
        let keep = |&(_, peak): &(_, u64)| Stage::new("").keeps(scaled(peak, more).min(room));
        let job = Job::new(self.found.segments.iter().map(keep).chain([pass]));
        let job = job.batch_multiple(NonZeroU64::MIN).prefetch(0);
        let plan = job.plan(&Budgets::new(room, u64::MAX, 0)).ok()?;

        let mut segments = self.found.segments.iter().zip(&plan.stages);
        let first_kept = segments.find(|(_, stage)| stage.tier == Tier::Device);
        Some(Split {
            batch: plan.stages.last()?.steps[0].batch.min(items),
            recomputes: first_kept.map_or(self.split.recomputes, |((name, _), _)| name.index()),
            resident: u64::MAX,
        })
    }
}
