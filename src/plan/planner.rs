//! Chooses batches, tiers and the prefetch depth.
//!
//! Kept data is used newest first, so the oldest is spilled, and two cuts place all of it:
//!
//! ```text
//! stage   0 .......... on_disk .......... spilled .......... n
//! tier    |    disk    |       host       |      device      |
//! ```
//!
//! During stage `i` the device holds one step's working memory and the data of the stages
//! `min(spilled, i - prefetch) ..= i`. That need only falls as `spilled` grows or `prefetch`
//! shrinks, so each choice is a binary search over prefix sums. In order of importance, a plan
//! has the deepest prefetch, the largest batches, and the fewest stages on slow tiers.
//!
//! Sums are `u128`, which no job that fits in memory can overflow.

use std::ops::Range;

use super::{Budgets, Job, Peaks, Plan, StagePlan, Step, StepPlan, Tier};
use crate::Bytes;

/// The most host memory that a device uses to carry data to and from the disk.
pub(super) const STAGING_BYTES: u64 = 8 << 20;

/// Why no plan exists. Byte counts stop at `u64::MAX`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(tag = "kind", rename_all = "snake_case"))]
#[non_exhaustive]
pub enum PlanError {
    /// One item does not fit on the device, even with all other stages' data spilled.
    #[error(
        "stage {stage:?}: the step {step:?} needs {needed} bytes ({}) on the device for a batch \
         of one and the data that the stage keeps, but the budget is {budget} bytes ({})",
        Bytes(*.needed), Bytes(*.budget)
    )]
    #[non_exhaustive]
    StepTooLarge {
        /// The stage's name.
        stage: String,
        /// The step's name, or `keep` if the stage has no work.
        step: String,
        /// The smallest device budget under which the step runs.
        needed: u64,
        /// The device budget.
        budget: u64,
    },
    /// With the smallest batches, what neither the device nor the host holds overflows the disk.
    #[error(
        "the kept data needs {needed} bytes ({}) on disk, but the budget is {budget} bytes ({})",
        Bytes(*.needed), Bytes(*.budget)
    )]
    #[non_exhaustive]
    DiskTooSmall {
        /// The smallest disk budget under which the job runs.
        needed: u64,
        /// The disk budget.
        budget: u64,
    },
    /// Data has to go to the disk, and the host has no room for the buffers that carry it there.
    #[error(
        "spilling to disk needs {needed} bytes ({}) of host memory, but the budget is {budget} \
         bytes ({})",
        Bytes(*.needed), Bytes(*.budget)
    )]
    #[non_exhaustive]
    HostTooSmall {
        /// The smallest host budget under which the disk can be used.
        needed: u64,
        /// The host budget.
        budget: u64,
    },
}

impl Job {
    /// Plans the job, in time `O(n log n)` for `n` steps.
    ///
    /// # Errors
    ///
    /// Only if the job does not fit with batches of one item and no prefetch.
    pub fn plan(&self, budgets: &Budgets) -> Result<Plan, PlanError> {
        let diskless = Planner::without_disk(self, budgets);
        diskless.check_steps()?;
        // Using the disk at all costs host memory, so it is weighed against doing without.
        let with_disk = diskless.with_disk().and_then(|planner| planner.plan());
        let plan = match (diskless.plan(), with_disk) {
            (Ok(fast), Ok(roomy)) if merit(&roomy) > merit(&fast) => roomy,
            (Ok(fast), _) => fast,
            (Err(_), outcome) => outcome?,
        };
        warn_of_extrapolation(&plan);
        Ok(plan)
    }
}

fn warn_of_extrapolation(plan: &Plan) {
    let first = plan.stages.iter().find_map(|stage| {
        let step = stage.steps.iter().find(|step| step.extrapolated)?;
        Some((&stage.name, step.batch))
    });
    if let Some((stage, batch)) = first {
        log::warn!(
            "stage {stage:?}: a batch of {batch} is more than could be measured, so it may need \
             more than is planned"
        );
    }
}

fn merit(plan: &Plan) -> (usize, u128) {
    let steps = plan.stages.iter().flat_map(|stage| &stage.steps);
    let batches = steps.map(|step| step.batch as u128).sum();
    (plan.prefetch, batches)
}

/// A job and one device's share of each tier.
#[derive(Clone)]
struct Planner<'a> {
    job: &'a Job,
    budgets: &'a Budgets,
    devices: u64,
    /// `kept_before[i]` is what one device keeps for the stages before `i`.
    kept_before: Vec<u128>,
    device_room: u128,
    host_room: u128,
    disk_room: u128,
    staging: u128,
}

impl<'a> Planner<'a> {
    fn without_disk(job: &'a Job, budgets: &'a Budgets) -> Self {
        let devices = u64::from(budgets.devices.get());
        let mut kept_before = vec![0];
        for (index, stage) in job.stages.iter().enumerate() {
            kept_before.push(kept_before[index] + u128::from(stage.kept.div_ceil(devices)));
        }
        let host_share = budgets.host / devices;
        let (device_room, host_room) = if budgets.unified {
            (budgets.device.min(host_share), 0)
        } else {
            (budgets.device, host_share)
        };
        Self {
            job,
            budgets,
            devices,
            kept_before,
            device_room: device_room.into(),
            host_room: host_room.into(),
            disk_room: 0,
            staging: 0,
        }
    }

    /// Opens the disk, and pays for the staging buffer out of host memory.
    fn with_disk(&self) -> Result<Self, PlanError> {
        let largest = self.stages().map(|stage| self.kept(stage..stage + 1)).max();
        let staging = largest.unwrap_or(0).min(STAGING_BYTES.into());
        let mut planner = Self {
            disk_room: (self.budgets.disk / self.devices).into(),
            staging,
            ..self.clone()
        };
        // With unified memory the device's working set comes out of the same share.
        let beside_staging = if self.budgets.unified {
            self.device_peak(&self.least_work(), self.stages().end, 0)
        } else {
            0
        };
        let host_share = u128::from(self.budgets.host / self.devices);
        if staging + beside_staging > host_share {
            return Err(PlanError::HostTooSmall {
                needed: self.for_all_devices(staging + beside_staging),
                budget: self.budgets.host,
            });
        }
        if self.budgets.unified {
            planner.device_room = self.device_room.min(host_share - staging);
        } else {
            planner.host_room -= staging;
        }
        Ok(planner)
    }

    /// Finds the first step that cannot run however much is spilled.
    fn check_steps(&self) -> Result<(), PlanError> {
        for (index, stage) in self.job.stages.iter().enumerate() {
            let least = |step: &Step| step.bytes_at(step.items.min(1));
            let largest = stage.steps.iter().max_by_key(|step| least(step));
            let largest = largest.filter(|step| least(step) > 0);
            let needed = largest.map_or(0, least) + self.kept(index..index + 1);
            if needed > self.device_room {
                return Err(PlanError::StepTooLarge {
                    stage: stage.name.clone(),
                    step: largest.map_or("keep", |step| &step.name).to_owned(),
                    needed: saturate(needed),
                    budget: saturate(self.device_room),
                });
            }
        }
        Ok(())
    }

    fn plan(&self) -> Result<Plan, PlanError> {
        let least_work = self.least_work();
        let most_spilled = last_where(self.stages().end, |spilled| {
            self.kept(0..self.fewest_on_disk(spilled)) <= self.disk_room
        });
        let fits =
            |prefetch| self.device_peak(&least_work, most_spilled, prefetch) <= self.device_room;
        if !fits(0) {
            let on_disk = self.fewest_on_disk(self.fewest_spilled(&least_work, 0));
            return Err(PlanError::DiskTooSmall {
                needed: self.for_all_devices(self.kept(0..on_disk)),
                budget: self.budgets.disk,
            });
        }
        let prefetch = last_where(self.job.prefetch.min(self.stages().end), fits);
        let (steps, work): (Vec<_>, Vec<_>) = self
            .stages()
            .map(|stage| self.largest_batches(stage, self.resident(stage, most_spilled, prefetch)))
            .unzip();
        Ok(self.place(steps, &work, prefetch))
    }

    /// Plans a stage's steps beside `resident` bytes, and gives the working memory of the largest.
    fn largest_batches(&self, stage: usize, resident: u128) -> (Vec<StepPlan>, u128) {
        let room = saturate(self.device_room - resident);
        let multiple = self.job.batch_multiple.get();
        let mut work = 0;
        let plan_step = |step: &Step| {
            let items = step.items_each(self.devices);
            let batch = match step.most_within(room, items) {
                fit if fit == items || fit - fit % multiple < step.least_batch() => fit,
                fit => fit - fit % multiple,
            };
            work = work.max(step.bytes_at(batch));
            StepPlan {
                name: step.name.clone(),
                items: items as usize,
                batch: batch as usize,
                extrapolated: step.is_extrapolated_at(batch),
            }
        };
        let steps = self.job.stages[stage].steps.iter().map(plan_step).collect();
        (steps, work)
    }

    /// Gives the room that the batches leave to the newest data.
    fn place(&self, steps: Vec<Vec<StepPlan>>, work: &[u128], prefetch: usize) -> Plan {
        let spilled = self.fewest_spilled(work, prefetch);
        let on_disk = self.fewest_on_disk(spilled);
        let stages = steps.into_iter().enumerate().map(|(index, steps)| {
            let tier = match index {
                _ if index < on_disk => Tier::Disk,
                _ if index < spilled => Tier::Host,
                _ => Tier::Device,
            };
            StagePlan {
                name: self.job.stages[index].name.clone(),
                steps,
                kept: saturate(self.kept(index..index + 1)),
                tier,
                device_peak: saturate(work[index] + self.resident(index, spilled, prefetch)),
            }
        });
        Plan {
            budgets: self.budgets.clone(),
            peak: Peaks {
                device: saturate(self.device_peak(work, spilled, prefetch)),
                host: self.for_all_devices(self.kept(on_disk..spilled) + self.staging),
                disk: self.for_all_devices(self.kept(0..on_disk)),
            },
            prefetch,
            stages: stages.collect(),
        }
    }

    /// Each stage's working memory with batches of one item.
    fn least_work(&self) -> Vec<u128> {
        let least = |steps: &[Step]| {
            let needs = steps.iter().map(|step| step.bytes_at(step.items.min(1)));
            needs.max().unwrap_or(0)
        };
        let stages = self.job.stages.iter();
        stages.map(|stage| least(&stage.steps)).collect()
    }

    fn fewest_spilled(&self, work: &[u128], prefetch: usize) -> usize {
        first_where(self.stages().end, |spilled| {
            self.device_peak(work, spilled, prefetch) <= self.device_room
        })
    }

    fn fewest_on_disk(&self, spilled: usize) -> usize {
        first_where(spilled, |on_disk| {
            self.kept(on_disk..spilled) <= self.host_room
        })
    }

    fn device_peak(&self, work: &[u128], spilled: usize, prefetch: usize) -> u128 {
        let need = |stage| work[stage] + self.resident(stage, spilled, prefetch);
        self.stages().map(need).max().unwrap_or(0)
    }

    /// The kept data that is on the device during `stage`.
    fn resident(&self, stage: usize, spilled: usize, prefetch: usize) -> u128 {
        self.kept(spilled.min(stage.saturating_sub(prefetch))..stage + 1)
    }

    fn kept(&self, stages: Range<usize>) -> u128 {
        self.kept_before[stages.end] - self.kept_before[stages.start]
    }

    fn stages(&self) -> Range<usize> {
        0..self.job.stages.len()
    }

    fn for_all_devices(&self, share: u128) -> u64 {
        saturate(share).saturating_mul(self.devices)
    }
}

fn saturate(bytes: u128) -> u64 {
    bytes.try_into().unwrap_or(u64::MAX)
}

/// The first of `0..=limit` that passes a test which, once passed, stays so. `limit` must pass.
fn first_where(limit: usize, passes: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, limit);
    while low < high {
        let middle = low.midpoint(high);
        if passes(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}

/// The last of `0..=limit` that passes a test which, once failed, stays so. Zero must pass.
fn last_where(limit: usize, passes: impl Fn(usize) -> bool) -> usize {
    limit - first_where(limit, |below| passes(limit - below))
}
