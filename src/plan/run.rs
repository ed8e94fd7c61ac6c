//! Runs a plan: keeps each stage's data in a pool of its own, which sleeps on that stage's tier.

#![allow(unsafe_code)]

use super::prefetch::Prefetcher;
use super::sleep::HostStore;
use super::spill_file::SpillFile;
use super::{Plan, StagePlan, Tier};
use crate::card::Card;
use crate::order::Wait;
use crate::{Adapter, Device, Error, Pool, SleepError};

/// One device's way through a [`Plan`], out and back. `T` is what a stage keeps.
///
/// While it lasts, the device's limit is what was live at its start plus the planned peak. If the
/// job turns out to need more, a warning is logged and the limit rises to the budgets' cap. A lower
/// limit of the program's own still binds, and of runs that overlap the highest limit holds.
///
/// ```no_run
/// # use tallow::plan::{Budgets, Job};
/// # let (device, plan) = (tallow::device(0)?, Job::new([]).plan(&Budgets::new(0, 0, 0))?);
/// # let (forward, backward) = (|_: usize| Ok::<_, std::io::Error>(()), |_: usize, ()| ());
/// let mut run = device.start(&plan)?;
/// for stage in &plan.stages {
///     // SAFETY: nothing but its result refers to the tensors that `forward` makes.
///     unsafe { run.keep(|| forward(stage.steps[0].batch)) }??;
/// }
/// while let Some((stage, kept)) = run.take()? {
///     backward(stage.steps[0].batch, kept);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Run<'a, A: Adapter, T> {
    // First, so that it has stopped before any data is dropped.
    prefetcher: Prefetcher,
    device: &'a Device<A>,
    plan: &'a Plan,
    /// For the first stages of the plan, in its order.
    kept: Vec<Kept<T>>,
    _limit: Option<PlannedLimit>,
}

struct Kept<T> {
    value: T,
    pool: Pool,
    is_requested: bool,
}

impl<A: Adapter> Device<A> {
    /// Starts to run `plan` on this device. With several devices, each has a run of its own.
    /// On the CPU, or with tallow disabled, the run spills nothing.
    ///
    /// # Errors
    ///
    /// If the card cannot spill as much as the plan does, or the driver fails.
    pub fn start<'a, T>(&'a self, plan: &'a Plan) -> Result<Run<'a, A, T>, SleepError> {
        let card = self.flushed_gpu().ok();
        card.map_or(Ok(()), |card| require_addresses(card, plan))?;
        Ok(Run {
            prefetcher: Prefetcher::default(),
            device: self,
            plan,
            kept: Vec::new(),
            _limit: card
                .map(|card| PlannedLimit::impose(card, plan))
                .transpose()?,
        })
    }
}

impl<'a, A: Adapter, T> Run<'a, A, T> {
    /// Keeps the result of `make` for the next stage, and spills it to that stage's tier.
    ///
    /// The tensors that `make` creates and does not drop are what is spilled. It may do all of
    /// the stage's work, or only copy what is to be kept.
    ///
    /// # Safety
    ///
    /// Nothing may use those tensors until [`Self::take`] has returned them: the result must hold
    /// the only references to them, as for [`Device::sleep_to_host`].
    ///
    /// # Errors
    ///
    /// If the tier is full or over its budget. The result is then kept on the device, and the run
    /// can go on. The inner error is `make`'s, after which the stage can be tried again.
    ///
    /// # Panics
    ///
    /// If every stage of the plan has its data already.
    pub unsafe fn keep<E>(
        &mut self,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Result<(), E>, SleepError> {
        let stage = self.plan.stages.get(self.kept.len());
        let stage = stage.expect("the plan has no further stage");
        let pool = self.device.create_pool(&stage.name);
        let value = match self.device.with_pool(&pool, make)? {
            Ok(value) => value,
            Err(error) => return Ok(Err(error)),
        };
        // SAFETY: the caller leaves the tensors to us.
        let spilled = unsafe { self.spill(&pool, stage.tier) };
        self.kept.push(Kept {
            value,
            pool,
            is_requested: false,
        });
        spilled.map(Ok)
    }

    /// The newest stage and its data, on the device. The stages before it start to be fetched.
    ///
    /// The plan counts on each stage's data being dropped before the next is taken.
    ///
    /// # Errors
    ///
    /// If the data cannot be woken. It then stays the newest, for another try.
    pub fn take(&mut self) -> Result<Option<(&'a StagePlan, T)>, SleepError> {
        let Some(newest) = self.kept.last() else {
            return Ok(None);
        };
        self.device.wake(&newest.pool)?;
        let taken = self.kept.pop();
        for next in self.kept.iter_mut().rev().take(self.plan.prefetch) {
            if !std::mem::replace(&mut next.is_requested, true) && asleep(&next.pool) > 0 {
                self.prefetcher.request(&next.pool);
            }
        }
        let stage = &self.plan.stages[self.kept.len()];
        Ok(taken.map(|kept| (stage, kept.value)))
    }

    /// # Safety
    ///
    /// As for [`Device::sleep_to_host`].
    unsafe fn spill(&self, pool: &Pool, tier: Tier) -> Result<(), SleepError> {
        let budgets = &self.plan.budgets;
        let left_of = |budget: u64| {
            let earlier = self.kept.iter().zip(&self.plan.stages);
            let on_tier = earlier.filter(|(_, stage)| stage.tier == tier);
            let used = on_tier.map(|(kept, _)| asleep(&kept.pool)).sum();
            (budget / u64::from(budgets.devices.get())).saturating_sub(used)
        };
        match tier {
            // Its idle pages pass to the next stage's pool as they are needed.
            Tier::Device => Ok(()),
            Tier::Host => {
                let left = left_of(budgets.host);
                // SAFETY: the caller leaves the blocks alone.
                self.device.sleep_with(pool, |link, blocks| unsafe {
                    HostStore::save(link, blocks, left)
                })
            }
            Tier::Disk => {
                let left = left_of(budgets.disk);
                // SAFETY: the caller leaves the blocks alone.
                self.device.sleep_with(pool, |link, blocks| unsafe {
                    SpillFile::save(link, blocks, &budgets.scratch, left)
                })
            }
        }
    }
}

/// Sleeping data keeps its addresses. Half of the card's are left for gaps and for moving pages.
fn require_addresses(card: &Card, plan: &Plan) -> Result<(), SleepError> {
    let properties = card.properties();
    let spilled = plan
        .stages
        .iter()
        .filter(|stage| stage.tier != Tier::Device);
    let in_pages = |stage: &StagePlan| {
        stage
            .kept
            .div_ceil(properties.granule)
            .saturating_mul(properties.granule)
    };
    let needed = spilled.map(in_pages).fold(0, u64::saturating_add);
    match properties
        .addresses
        .as_ref()
        .map(|range| (range.end - range.start).max(properties.spare_addresses) / 2)
    {
        None if needed > 0 => Err(SleepError::Unsupported),
        Some(available) if needed > available => {
            Err(SleepError::TooFewAddresses { needed, available })
        }
        _ => Ok(()),
    }
}

fn asleep(pool: &Pool) -> u64 {
    pool.card()
        .map_or(0, |card| card.asleep(Some(pool.inner())))
}

/// Holds the cache to the planned peak, which it would otherwise pass to save driver calls.
struct PlannedLimit {
    card: &'static Card,
    key: u64,
}

impl PlannedLimit {
    fn impose(card: &'static Card, plan: &Plan) -> Result<Self, Error> {
        card.supply().trim(None, 0, Wait::UntilDone)?;
        let cap = plan.budgets.device_cap.unwrap_or(u64::MAX);
        let supply = card.supply();
        let [limit, cap] = [plan.peak.device, cap].map(|more| supply.taken().saturating_add(more));
        let key = supply.limit().begin_plan(limit, cap);
        Ok(Self { card, key })
    }
}

impl Drop for PlannedLimit {
    fn drop(&mut self) {
        self.card.supply().limit().end_plan(self.key);
    }
}
