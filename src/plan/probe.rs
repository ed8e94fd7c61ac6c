//! Finds out what fits by trying it.

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;

use super::search::{bisect, descend, gallop};
use super::trial::Probe;
use super::{Card, Resources};
use crate::install::installed;
use crate::{Adapter, Bytes, Device, Error};

/// After so many runs in a row that needed no driver, the cache has settled.
const CALM_RUNS: usize = 2;
/// Some never does. A training step strands more bytes with each run for a dozen runs or so.
const MAX_RUNS: usize = 24;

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
        let page = probe.card().properties().granule;
        let fits = |pages| probe.block_fits(pages * page);
        Ok(bisect(0, self.room_to_probe()? / page, fits)? * page)
    }

    /// The largest batch, up to `most`, with which `work` can be repeated without running out of
    /// memory; 0 if none.
    ///
    /// **It runs `work` many times, side effects and all**, and some runs fail halfway: a training
    /// step updates the weights each time. A larger batch must need more memory. What `work`
    /// returns is dropped before the next run.
    ///
    /// At most `2 * log2(batch) + 2` runs find the largest batch that fits once. Later runs strand
    /// more bytes between live blocks, so the answer is the largest that, with a margin to spare,
    /// can be repeated until the cache has settled: 3 to 24 runs for each batch that is tried.
    ///
    /// A run has run out if any allocation failed meanwhile, however the framework reports that: at
    /// once, late, or by a panic. Other errors end the search and are the inner error here. Other
    /// panics pass through.
    ///
    /// The cache's size, the peaks and the count of failures stay as they were.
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
        let mut probe = Probe::begin(self)?;
        let mut work = |batch| work(batch as usize);
        let fits_once = |batch| probe.run_afresh(|| work(batch)).fits();
        let found = gallop(most as u64, fits_once).and_then(|edge| {
            let found = descend(edge, |batch| holds(&mut probe, || work(batch)))?;
            if found == 0 && edge > 0 {
                log::warn!("a batch of {edge} fits once, but none has the room to be repeated");
            }
            Ok(found)
        });
        Ok(found.map(|batch| batch as usize))
    }

    /// The most bytes that a probe may hope to get.
    pub(super) fn room_to_probe(&self) -> Result<u64, Error> {
        let card = self.as_card()?;
        let room = card.free + self.flushed_gpu()?.lanes().breakdown(None).stranded;
        if !card.integrated {
            return Ok(room);
        }
        // There the system may end a process that takes too much, rather than refuse it.
        let budgets = Resources::new().disk(0).budgets(&[card]);
        Ok(room.min(budgets.map_or(0, |budgets| budgets.host)))
    }
}

/// Whether `work` can be repeated, as a loop would repeat it, with the margin to spare.
fn holds<A: Adapter, T, E>(
    probe: &mut Probe<'_, A>,
    mut work: impl FnMut() -> Result<T, E>,
) -> Result<bool, E> {
    loop {
        let margin = probe.margin();
        let Some(_reserve) = probe.reserve_margin() else {
            return Ok(false);
        };
        if !repeat(probe, &mut work)? {
            return Ok(false);
        }
        // Some work wastes nothing until it is repeated.
        if probe.margin() <= 2 * margin {
            return Ok(true);
        }
    }
}

/// Runs `work` until the cache has settled, and says whether it always fitted.
fn repeat<A: Adapter, T, E>(
    probe: &mut Probe<'_, A>,
    mut work: impl FnMut() -> Result<T, E>,
) -> Result<bool, E> {
    let (mut calm, mut left) = (0, Vec::new());
    while calm < CALM_RUNS && left.len() < MAX_RUNS {
        let trial = probe.run(&mut work);
        calm = if trial.has_missed { 0 } else { calm + 1 };
        left.push(trial.left);
        if !trial.fits()? {
            return Ok(false);
        }
    }
    if let [.., before, last] = left[..]
        && left.is_sorted_by(|earlier, later| earlier < later)
    {
        let growth = Bytes(last - before);
        log::warn!("each run of the probed work leaves {growth} more allocated: no batch lasts");
    }
    Ok(true)
}
