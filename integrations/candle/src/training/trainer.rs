//! Training steps that stay within a budget.

use std::fmt;
use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{DType, Error, Result, Tensor, bail};
use tallow::plan::{Budgets, Resources};
use tallow::{Bytes, Size};

use super::evidence::{Evidence, Run};
use super::gradients::Accumulator;
use super::rationing::Rationing;
use super::spill::{Tiers, bytes_of};
use super::tape::Tape;
use crate::Device;

/// What candle's `AdamW::step` makes of a weight at once.
const ADAMW_COPIES: u64 = 14;
/// This share of a budget is left for the free bytes between tensors.
const SPARE_SHARE: u64 = 12;

/// Splits each batch, and chooses which segments are recomputed, so that a step fits a budget.
///
/// It begins with one item, and takes more as its measurements show that they fit. None of that work
/// is wasted.
#[derive(Debug)]
pub struct Trainer {
    device: Device,
    budget: u64,
    /// For the host and the disk.
    tiers: Budgets,
    update_copies: u64,
    evidence: Evidence,
    /// The device's limit from before the trainer lowered it, if it has.
    earlier_limit: Option<Option<u64>>,
}

/// What one step did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The mean over all that the parts counted.
    pub loss: f32,
    /// The items of each part of the batch.
    pub parts: Vec<usize>,
    /// How many segments the last part recomputed.
    pub recomputed: usize,
    /// The bytes of its checkpoints that waited on the host or the disk.
    pub spilled: u64,
    /// The most bytes that were allocated on the device at once.
    pub peak: u64,
}

impl Trainer {
    /// `budget` is for all that the process has on the device, weights and optimizer included. A
    /// percentage is of the device, and `None` is what can be had now. On a card, it is the
    /// device's limit while the trainer lives.
    ///
    /// # Errors
    /// If tallow does not manage the device, and so cannot measure. The CPU needs
    /// [`tallow::HostAllocator`].
    pub fn new(device: &Device, budget: Option<Size>) -> Result<Self> {
        if !device.is_managed() {
            bail!("a budget needs a device that tallow manages; on the CPU, use its HostAllocator");
        }
        let memory = device.memory_info().map_err(Error::wrap)?;
        let all = memory.allocated.current + memory.available;
        let card = device.as_card().into_iter().collect::<Vec<_>>();
        let tiers = Resources::new().device(all).budgets(&card);
        Ok(Self {
            device: device.clone(),
            budget: budget.map_or(all, |size| size.of(memory.total).min(all)),
            tiers: tiers.map_err(Error::wrap)?,
            update_copies: ADAMW_COPIES,
            evidence: Evidence::default(),
            earlier_limit: None,
        })
    }

    /// How many temporaries of a weight's size the optimizer makes at once. Default: 14, as candle's
    /// AdamW does. Its SGD makes 2.
    #[must_use]
    pub fn update_copies(mut self, copies: u64) -> Self {
        self.update_copies = copies;
        self
    }

    /// Where checkpoints may wait if even one item's do not fit the device. Only the budgets of the
    /// host and the disk count, and the scratch folder. Default: those that [`Resources`] finds.
    #[must_use]
    pub fn spill_to(mut self, budgets: Budgets) -> Self {
        self.tiers = budgets;
        self
    }

    /// One step on a batch of `items`, each of `length` tokens or pixels.
    ///
    /// `forward` is given a tape and some of the items. It returns their mean loss, and the count of
    /// what that is the mean of. `update` is then given the gradients of the whole batch's mean.
    ///
    /// # Errors
    /// If one item or the update does not fit, before any weight has changed. If nothing was counted.
    /// Those of the closures and of the [tape](Tape::backward).
    pub fn step<'a>(
        &mut self,
        items: usize,
        length: usize,
        mut forward: impl FnMut(&mut Tape<'a>, Range<usize>) -> Result<(Tensor, usize)>,
        update: impl FnOnce(&GradStore) -> Result<()>,
    ) -> Result<Step> {
        let (mut whole, mut losses, mut done) = (Accumulator::new(), Vec::new(), 0);
        let (mut parts, mut recomputed, mut spilled, mut peak) = (Vec::new(), 0, 0, 0);
        while done < items {
            let before = self.allocated();
            let room = (self.budget - self.budget / SPARE_SHARE).saturating_sub(before);
            // The CPU's small blocks are not measured, and in a larger batch they are not small.
            let most = if self.device.is_cpu() {
                2 * self.evidence.largest_batch()
            } else {
                items
            };
            let split = self.evidence.split(most.min(items - done), length, room);
            let batch = split.batch;
            let (outcome, usage) = self.device.measure(|| {
                let rationing = Rationing::new(&self.device, split, Tiers::new(&self.tiers));
                let mut tape = Tape::rationed(rationing);
                let (loss, count) = forward(&mut tape, done..done + batch)?;
                losses.push((loss.detach().to_dtype(DType::F32)?, count));
                let (gradients, found) = tape.go_back(loss)?;
                whole.add(gradients, count).map(|()| found)
            });
            let found = outcome.map_err(|error| self.explain(error, batch, length))?;
            let run = Run::new(split, length, usage.peak, found);
            if batch == 1 && before + usage.peak > self.budget {
                return Err(self.shortage(&run.describe(), usage.peak, before));
            }
            (recomputed, spilled) = (run.recomputed(), run.spilled());
            peak = peak.max(before + usage.peak);
            self.evidence.add(run);
            self.limit_the_cache()?;
            parts.push(batch);
            done += batch;
        }

        let (loss, gradients) = (mean(&losses)?, whole.finish());
        let (before, needed) = (self.allocated(), self.update_copies * largest(&gradients));
        if before.saturating_add(needed) > self.budget {
            return Err(self.shortage("the optimizer's update", needed, before));
        }
        let (outcome, usage) = self.device.measure(|| update(&gradients));
        outcome.map(|()| Step {
            loss,
            parts,
            recomputed,
            spilled,
            peak: peak.max(before + usage.peak),
        })
    }

    /// Not before the first item, whose need is then known even if it is too much. On the CPU, a limit
    /// would only hide blocks from the measurements.
    fn limit_the_cache(&mut self) -> Result<()> {
        let limit = self.device.limit();
        if self.device.is_cuda() && limit.is_none_or(|limit| limit > self.budget) {
            let budget = Some(Size::bytes(self.budget));
            self.device.set_limit(budget).map_err(Error::wrap)?;
            self.earlier_limit = Some(limit);
        }
        Ok(())
    }

    fn explain(&self, error: Error, batch: usize, length: usize) -> Error {
        let Some(shortage) = self.device.explain(&error) else {
            return error;
        };
        let (budget, asked) = (Bytes(self.budget), Bytes(shortage.requested));
        error.context(format!(
            "a batch of {batch} of length {length} does not fit the budget of {budget}: \
             {asked} more were refused"
        ))
    }

    fn allocated(&self) -> u64 {
        self.device.stats().allocated.current
    }

    fn shortage(&self, what: &str, needed: u64, beside: u64) -> Error {
        let [needed, beside, budget] = [needed, beside, self.budget].map(Bytes);
        Error::msg(format!(
            "{what} needs {needed} beside the {beside} that are in use, and the budget is {budget}"
        ))
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        if let Some(limit) = self.earlier_limit {
            // Raising a limit releases nothing, so it cannot fail.
            let _ = self.device.set_limit(limit.map(Size::bytes));
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (parts, recomputed, peak) = (&self.parts, self.recomputed, Bytes(self.peak));
        write!(f, "loss {:.4}; items {parts:?}, ", self.loss)?;
        if self.spilled > 0 {
            write!(f, "{} spilled, ", Bytes(self.spilled))?;
        }
        write!(f, "{recomputed} segments recomputed, peak {peak}")
    }
}

fn mean(losses: &[(Tensor, usize)]) -> Result<f32> {
    let (mut sum, mut total) = (0.0, 0);
    for (loss, count) in losses.iter().filter(|&&(_, count)| count > 0) {
        sum += f64::from(loss.to_scalar::<f32>()?) * *count as f64;
        total += count;
    }
    if total == 0 {
        bail!("the batch has nothing to learn from: no items, or a count of 0 for all");
    }
    Ok((sum / total as f64) as f32)
}

fn largest(gradients: &GradStore) -> u64 {
    let all = gradients.get_ids().filter_map(|&id| gradients.get_id(id));
    all.map(bytes_of).max().unwrap_or(0)
}
