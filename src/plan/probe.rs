//! Finds out what fits by trying it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;

use super::{Card, Resources, Stage, Step};
use crate::card::{self, Probing};
use crate::install::installed;
use crate::runtime::ContextGuard;
use crate::{Adapter, Device, Error, Location, Status};

/// A lane's last page of small blocks and its last page of large ones are both partly empty.
const PARTLY_USED_PAGES: u64 = 2;

impl<A: Adapter> Device<A> {
    /// The name that the driver gives the card.
    ///
    /// # Errors
    ///
    /// If it is no CUDA GPU, or the driver fails.
    pub fn gpu_name(&self) -> Result<String, Error> {
        let device = self.cuda_ordinal()?;
        Ok(installed()?.driver().device_name(device)?)
    }

    /// What [`Resources::budgets`] needs to know of this device.
    ///
    /// # Errors
    ///
    /// If it is no CUDA GPU, or the driver fails.
    pub fn as_card(&self) -> Result<Card, Error> {
        let device = self.cuda_ordinal()?;
        let (info, driver) = (self.memory_info()?, installed()?.driver());
        Ok(Card {
            free: info.available,
            total: info.total,
            integrated: driver.device_has(device, CU_DEVICE_ATTRIBUTE_INTEGRATED)?,
        })
    }

    /// The largest block that can be had now, in whole pages, confirmed by allocating it.
    ///
    /// Like [`Self::largest_batch`], it leaves the device as it was.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails.
    pub fn largest_block(&self) -> Result<u64, Error> {
        let probe = Probe::begin(self)?;
        let card = self.as_card()?;
        let mut bound = card.free + probe.card.lanes().breakdown(None).stranded;
        // There the system may end a process that takes too much, rather than refuse it.
        if card.integrated {
            let budgets = Resources::new().disk(0).budgets(&[card]);
            bound = bound.min(budgets.map_or(0, |budgets| budgets.host));
        }
        let page = probe.card.properties().granule;
        let fits = |pages| match probe.context.allocate_and_free(pages * page) {
            Err(Status::OUT_OF_MEMORY) => Ok(false),
            outcome => outcome.map(|()| true),
        };
        Ok(bisect(0, bound / page, fits)? * page)
    }

    /// The largest batch, up to `most`, with which `work` does not run out of memory; 0 if none.
    ///
    /// It takes at most `2 * log2(batch) + 2` tries, which must need more memory as they grow. A
    /// try has run out if any allocation failed meanwhile, however the framework reports that: at
    /// once, late, or by a panic. Other errors end the search and are the inner error here. Other
    /// panics pass through.
    ///
    /// Live tensors, the cache's size, the peaks and the count of failures stay as they were.
    /// Meanwhile there is no out-of-memory callback and no overflow, on any thread, so probe
    /// while nothing else uses the device.
    ///
    /// ```no_run
    /// # fn forward(batch: usize) -> std::io::Result<()> { Ok(()) }
    /// let batch = tallow::device(0)?.largest_batch(4096, |batch| forward(batch))??;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails.
    pub fn largest_batch<T, E>(
        &self,
        most: usize,
        mut work: impl FnMut(usize) -> Result<T, E>,
    ) -> Result<Result<usize, E>, Error> {
        let probe = Probe::begin(self)?;
        let found = gallop(most as u64, |batch| probe.fits(|| work(batch as usize)));
        Ok(found.map(|batch| batch as usize))
    }

    /// Runs `work` at two batch sizes, and describes it to the planner as a stage of `items` items.
    ///
    /// What `work` returns is what the stage keeps of that batch. Its needs are taken to grow in
    /// a straight line through the two samples, so choose sizes near the real one. They include
    /// room for partly used pages. The device stays as it was, as in [`Self::largest_batch`].
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails. The inner error is `work`'s.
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
        let probe = Probe::begin(self)?;
        let rounding = PARTLY_USED_PAGES * probe.card.properties().granule;
        let mut sample = |batch| probe.sample(|| work(batch));
        let samples = sample(small).and_then(|low| Ok((low, sample(large)?)));
        Ok(samples.map(|(low, high)| {
            let (small, large) = (small as u64, large as u64);
            let per_item = high.work.saturating_sub(low.work).div_ceil(large - small);
            let fixed = low.work.saturating_sub(per_item * small);
            let step = Step::new("work").items(items).per_item(per_item);
            let kept = match high.kept.div_ceil(large).saturating_mul(items as u64) {
                0 => 0,
                bytes => bytes.saturating_add(rounding),
            };
            let stage = Stage::new(name).keeps(kept);
            stage.step(step.fixed(fixed + rounding))
        }))
    }

    /// The card of a GPU that tallow manages, once it has been told of every dropped tensor.
    pub(super) fn flushed_gpu(&self) -> Result<&'static card::Card, Error> {
        self.cuda_ordinal()?;
        let card = self.flushed();
        card.ok_or_else(|| Error::NotManaged(self.memory_location()))
    }

    fn cuda_ordinal(&self) -> Result<i32, Error> {
        match self.memory_location() {
            Location::Cuda(ordinal) => Ok(ordinal as i32),
            elsewhere => Err(Error::NotManaged(elsewhere)),
        }
    }
}

/// The bytes that one batch left behind, and the most that it needed beside them.
struct Sample {
    kept: u64,
    work: u64,
}

/// Probing on a framework's device. When it ends, each pool's cache is as large as it was.
struct Probe<'a, A: Adapter> {
    device: &'a Device<A>,
    card: &'static card::Card,
    probing: Probing<'static>,
    context: ContextGuard,
}

impl<'a, A: Adapter> Probe<'a, A> {
    fn begin(device: &'a Device<A>) -> Result<Self, Error> {
        let card = device.flushed_gpu()?;
        let context = ContextGuard::new(card.ordinal() as i32)?;
        Ok(Self {
            device,
            card,
            probing: Probing::begin(card),
            context,
        })
    }

    fn fits<T, E>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<bool, E> {
        // Where the last try left its pages must not decide this one.
        let _ = self.card.empty(None, 0);
        let failures = self.card.last_resort().failures_in_probes();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let outcome = work();
            // A lazy framework would never compute a result that was dropped first.
            A::flush(self.device);
            outcome.map(drop)
        }));
        let flushed = catch_unwind(AssertUnwindSafe(|| A::flush(self.device)));
        if self.card.last_resort().failures_in_probes() > failures {
            return Ok(false);
        }
        let outcome = outcome.and_then(|outcome| flushed.map(|()| outcome));
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(true)
    }

    fn sample<T, E>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<Sample, E> {
        self.device.reset_peaks();
        let kept = work()?;
        let holding = self.device.stats().allocated;
        drop(kept);
        Ok(Sample {
            kept: holding
                .current
                .saturating_sub(self.device.stats().allocated.current),
            work: holding.peak - holding.current,
        })
    }
}

impl<A: Adapter> Drop for Probe<'_, A> {
    fn drop(&mut self) {
        let card = self.card;
        let reserved = |pool| card.stats(Some(pool)).reserved.current;
        let pools = self.probing.reserved_before();
        let changed: Vec<_> = pools.filter(|&(pool, was)| reserved(pool) != was).collect();
        // A failure only leaves a cache of another size.
        for &(pool, _) in &changed {
            let _ = card.empty(Some(pool), 0);
        }
        for (pool, was) in changed {
            self.context
                .warm(card, pool, was.saturating_sub(reserved(pool)));
        }
    }
}

/// The largest of `0..=most` that fits, without ever trying more than twice as much.
fn gallop<E>(most: u64, mut fits: impl FnMut(u64) -> Result<bool, E>) -> Result<u64, E> {
    let mut good = 0;
    while good < most {
        let next = good.saturating_mul(2).clamp(1, most);
        if !fits(next)? {
            return bisect(good, next - 1, fits);
        }
        good = next;
    }
    Ok(good)
}

/// The largest of `good..=most` that fits, given that `good` does.
fn bisect<E>(
    mut good: u64,
    mut most: u64,
    mut fits: impl FnMut(u64) -> Result<bool, E>,
) -> Result<u64, E> {
    while good < most {
        let middle = good + (most - good).div_ceil(2);
        if fits(middle)? {
            good = middle;
        } else {
            most = middle - 1;
        }
    }
    Ok(good)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_is_exact_and_logarithmic() {
        for most in [0, 1, 100, u64::MAX] {
            for answer in (0..300).chain([u64::MAX - 1]) {
                let mut tries = 0;
                let found = gallop(most, |batch| {
                    tries += 1;
                    assert!((1..=most).contains(&batch) && batch / 2 <= answer);
                    Ok::<_, ()>(batch <= answer)
                });
                assert_eq!(found, Ok(answer.min(most)));
                assert!(tries <= 2 * answer.max(1).ilog2() + 2, "{answer}: {tries}");
            }
        }
    }
}
