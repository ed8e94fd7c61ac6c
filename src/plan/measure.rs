//! Describes a stage to the planner by running it.
//!
//! A peak is the highest of several phases, so a square may not show at all in small batches. Only
//! running a batch tells what it needs.

use std::iter::successors;

use super::curve::{Curve, Point, extrapolate};
use super::margin::PARTLY_USED_PAGES;
use super::trial::Probe;
use super::{Stage, Step};
use crate::{Adapter, Device, Error, Status};

/// So many batches are measured for each doubling: a plan then gets 4/5 of the best batch or more.
const SAMPLES_PER_DOUBLING: u64 = 4;
/// A batch that keeps this share more than the program's own sizes do is not planned.
const KEPT_TOLERANCE: u64 = 16;

impl<A: Adapter> Device<A> {
    /// Runs `work` at rising batch sizes, and describes it to the planner as a stage of `items` items.
    ///
    /// **It runs `work` many times, side effects and all**: at `small`, at `large`, and at four
    /// sizes for each doubling from 1 to `items`, as far as the card has room and `work` succeeds.
    /// A batch is planned with the need of the next size that was run, so that need may grow in any
    /// way. A budget beyond the card's room may get a larger batch, which is then marked as
    /// [extrapolated](super::StepPlan::extrapolated).
    ///
    /// What `work` returns is what the stage keeps of that batch. No batch is planned that keeps
    /// much more for each item than those from `small` to `large` do, so choose sizes near the real
    /// one. The device stays as it was, as in [`Self::largest_batch`].
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails. The inner error is that of `work`
    /// at `small` or `large`. If memory runs out there and `work` does not say so, the outer one does.
    ///
    /// # Panics
    ///
    /// Unless `0 < small < large`.
    pub fn measure_stage<T, E>(
        &self,
        name: &str,
        items: usize,
        [small, large]: [usize; 2],
        mut work: impl FnMut(usize) -> Result<T, E>,
    ) -> Result<Result<Stage, E>, Error> {
        assert!(
            0 < small && small < large,
            "expected two rising batch sizes"
        );
        let chosen = [small as u64, large as u64];
        let mut probe = Probe::begin(self)?;
        let (card, room) = (probe.card(), self.room_to_probe()?);
        let is_integrated = self.as_card()?.integrated;
        let rounding = PARTLY_USED_PAGES * card.properties().granule;
        let (mut samples, mut peaks) = (Vec::new(), Vec::new());
        for batch in ladder(items as u64, chosen) {
            let is_beyond = batch > chosen[1];
            // A machine that shares its memory with the card may end the process, and refuse nothing.
            if is_beyond && is_integrated && extrapolate(&peaks, batch) > room {
                break;
            }
            let trial = probe.run_afresh(|| work(batch as usize));
            if trial.has_succeeded() {
                let (bytes, kept) = (trial.peak, trial.kept);
                let work = bytes.saturating_sub(kept) + rounding + probe.margin();
                samples.push(Sample { batch, kept, work });
                peaks.push(Point { batch, bytes });
            } else if chosen.contains(&batch) {
                return match trial.into_result() {
                    Ok(()) => Err(Status::OUT_OF_MEMORY.into()),
                    Err(error) => Ok(Err(error)),
                };
            } else if is_beyond {
                if !trial.has_run_out() {
                    log::warn!(
                        "stage {name:?} fails with a batch of {batch}, and is measured below it"
                    );
                }
                break;
            }
        }
        let (kept, curve) = describe(name, &samples, items as u64, chosen, room + rounding);
        let kept = kept.saturating_add(if kept > 0 { rounding } else { 0 });
        let step = Step::new("work").items(items).measured(curve);
        Ok(Ok(Stage::new(name).keeps(kept).step(step)))
    }
}

/// The bytes that one batch left behind, and the most that it needed beside them.
struct Sample {
    batch: u64,
    kept: u64,
    work: u64,
}

/// The batches to measure, in rising order. Round ones are among them, since plans prefer those.
fn ladder(items: u64, chosen: [u64; 2]) -> Vec<u64> {
    let stride = |batch: u64| ((1 << batch.ilog2()) / SAMPLES_PER_DOUBLING).max(1);
    let round = successors(Some(1), |&batch: &u64| batch.checked_add(stride(batch)));
    let round = round.take_while(|&batch| batch < items);
    let mut batches: Vec<_> = round.chain(chosen).chain([items.max(1)]).collect();
    batches.sort_unstable();
    batches.dedup();
    batches
}

/// What the stage keeps of all `items`, and the needs of the batches that keep no more than that.
fn describe(
    name: &str,
    samples: &[Sample],
    items: u64,
    [small, large]: [u64; 2],
    too_much: u64,
) -> (u64, Curve) {
    let first = samples.partition_point(|sample| sample.batch < small);
    let end = samples.partition_point(|sample| sample.batch <= large);
    // What any batch keeps, however small: a short last one does too.
    let (low, high) = (&samples[first], &samples[end - 1]);
    let per_item = high.kept.saturating_sub(low.kept) / (large - small);
    let per_batch = low.kept.saturating_sub(per_item * small);
    let in_all = |sample: &Sample| {
        let per_item = sample.kept.div_ceil(sample.batch);
        per_item.saturating_mul(items).saturating_add(per_batch)
    };
    let most = |samples: &[Sample]| samples.iter().map(in_all).max().unwrap_or(0);

    let usual = most(&samples[first..end]);
    let is_usual =
        |sample: &&Sample| in_all(sample) <= usual.saturating_add(usual / KEPT_TOLERANCE);
    let first = first - samples[..first].iter().rev().take_while(is_usual).count();
    let end = end + samples[end..].iter().take_while(is_usual).count();
    if let Some(Sample { batch, .. }) = samples.get(end) {
        log::warn!(
            "stage {name:?} keeps more for each item as its batch grows: plans stay below {batch}"
        );
    }

    // A smaller batch may still come last.
    let smaller = samples[..first].iter().map(|sample| sample.work).max();
    let point = |sample: &Sample| Point {
        batch: sample.batch,
        bytes: sample.work.max(smaller.unwrap_or(0)),
    };
    let planned = &samples[first..end];
    // What did not run on this card must not be planned for it.
    let beyond = (end == samples.len()).then_some(too_much);
    (
        most(planned),
        Curve::new(planned.iter().map(point).collect(), beyond),
    )
}
