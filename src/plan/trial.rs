//! Runs a program's work on trial, and sees what it needed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use super::margin::{Margin, Reserve};
use crate::card::{Card, Probing};
use crate::runtime::ContextGuard;
use crate::{Adapter, Device, Error, Location, Status};

/// One run of the work.
pub(super) struct Trial<E> {
    /// What the work gave, or its panic.
    outcome: thread::Result<Result<(), E>>,
    has_run_out: bool,
    /// Whether any of its allocations needed the driver.
    pub(super) has_missed: bool,
    /// The most bytes that were allocated at once, beyond those from before the probe.
    pub(super) peak: u64,
    /// The bytes that were freed when its result was dropped.
    pub(super) kept: u64,
    /// The bytes that were allocated after that.
    pub(super) left: u64,
}

impl<E> Trial<E> {
    pub(super) fn has_run_out(&self) -> bool {
        self.has_run_out
    }

    pub(super) fn has_succeeded(&self) -> bool {
        !self.has_run_out && matches!(self.outcome, Ok(Ok(())))
    }

    /// The work's own error. Its panic passes through.
    pub(super) fn into_result(self) -> Result<(), E> {
        self.outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// An error or a panic counts only if memory did not run out.
    pub(super) fn fits(self) -> Result<bool, E> {
        match self.has_run_out {
            true => Ok(false),
            false => self.into_result().map(|()| true),
        }
    }
}

/// Probing on a framework's device. When it ends, each pool's cache is as large as it was.
pub(super) struct Probe<'a, A: Adapter> {
    device: &'a Device<A>,
    card: &'static Card,
    probing: Probing<'static>,
    context: ContextGuard,
    margin: Margin,
    /// The fewest bytes that were allocated before any trial.
    baseline: u64,
}

impl<'a, A: Adapter> Probe<'a, A> {
    pub(super) fn begin(device: &'a Device<A>) -> Result<Self, Error> {
        let card = device.flushed_gpu()?;
        let context = ContextGuard::new(card.ordinal() as i32)?;
        Ok(Self {
            device,
            card,
            probing: Probing::begin(card),
            context,
            margin: Margin::default(),
            baseline: u64::MAX,
        })
    }

    pub(super) fn card(&self) -> &'static Card {
        self.card
    }

    /// The bytes of the margin that the trials so far call for.
    pub(super) fn margin(&self) -> u64 {
        self.margin.bytes(self.card)
    }

    pub(super) fn block_fits(&self, bytes: u64) -> Result<bool, Status> {
        match self.context.allocate_and_free(bytes) {
            Err(Status::OUT_OF_MEMORY) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Runs `work` on an empty cache, so that where earlier trials left their pages decides nothing.
    pub(super) fn run_afresh<T, E>(&mut self, work: impl FnOnce() -> Result<T, E>) -> Trial<E> {
        self.empty_cache();
        self.run(work)
    }

    /// Empties the cache, and keeps the margin from the work. `None` if there is no room for it.
    pub(super) fn reserve_margin(&self) -> Option<Reserve<'static>> {
        self.empty_cache();
        self.margin.reserve(self.card)
    }

    /// Runs `work` on the cache as it is.
    pub(super) fn run<T, E>(&mut self, work: impl FnOnce() -> Result<T, E>) -> Trial<E> {
        self.probing.reset_peaks();
        let before = self.card.stats(None);
        self.baseline = self.baseline.min(before.allocated.current);
        let failures = self.card.last_resort().failures_in_probes();
        let mut holding = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let outcome = work();
            // A lazy framework would never compute a result that was dropped first.
            A::flush(self.device);
            holding = self.card.stats(None).allocated.current;
            outcome.map(drop)
        }));
        let flushed = catch_unwind(AssertUnwindSafe(|| A::flush(self.device)));
        let after = self.card.stats(None);
        let trial = Trial {
            outcome: outcome.and_then(|outcome| flushed.map(|()| outcome)),
            has_run_out: self.card.last_resort().failures_in_probes() > failures,
            has_missed: after.reuse.misses > before.reuse.misses,
            peak: after.allocated.peak.saturating_sub(self.baseline),
            kept: holding.saturating_sub(after.allocated.current),
            left: after.allocated.current,
        };
        if trial.has_succeeded() {
            self.margin.learn(self.card, self.probing.pools());
        }
        trial
    }

    fn empty_cache(&self) {
        // A failure only leaves some of the cache.
        let _ = self.card.empty(None, 0);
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

impl<A: Adapter> Device<A> {
    /// The card of a GPU that tallow manages, once it has been told of every dropped tensor.
    pub(super) fn flushed_gpu(&self) -> Result<&'static Card, Error> {
        self.cuda_ordinal()?;
        let card = self.flushed();
        card.ok_or_else(|| Error::NotManaged(self.memory_location()))
    }

    pub(super) fn cuda_ordinal(&self) -> Result<i32, Error> {
        match self.memory_location() {
            Location::Cuda(ordinal) => Ok(ordinal as i32),
            elsewhere => Err(Error::NotManaged(elsewhere)),
        }
    }
}
