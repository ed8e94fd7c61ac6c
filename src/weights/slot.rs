//! The memory in which streaming layers take turns.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::backend::Outcome;
use crate::card::GrowableBlock;
use crate::order::Timeline;
use crate::runtime::RaceDetector;
use crate::runtime::scopes::OpenPool;

/// A live block, so that it is counted like any other and its pages never move. No work may use it
/// when it is dropped.
pub(super) struct Slot {
    pool: Arc<OpenPool>,
    block: Range<u64>,
    detector: Option<RaceDetector>,
    /// The one that fills it. cudarc records an event at each use of a slice only while there is a
    /// created stream, and a slice may outlive the ring.
    _copies: Arc<CudaStream>,
}

impl Slot {
    /// A page can only be mapped whole. So the slot's pages end at each of `cuts`, the last of which
    /// is its size.
    pub(super) fn new(
        pool: &Arc<OpenPool>,
        cuts: &BTreeSet<u64>,
        copies: &Arc<CudaStream>,
        detector: Option<RaceDetector>,
    ) -> Outcome<Self> {
        let (card, [first, size]) = (pool.card(), [cuts.first(), cuts.last()]);
        let [first, size] = [first, size].map(|cut| cut.copied().unwrap_or(0));
        let lane = card.lanes().open(pool.pool(), &Timeline::immediate());
        let mut block = GrowableBlock::new(card, &lane, first, size, 0)?;
        let start = block.address();
        (cuts.iter().try_for_each(|&cut| block.grow(cut)))
            .inspect_err(|_| _ = card.free(start, &[], &[]))?;
        // To the detector, each copy and each turn is a block of its own with these bytes.
        detector.inspect(|detector| detector.end(start));
        Ok(Self {
            pool: Arc::clone(pool),
            block: start..start + size,
            detector,
            _copies: Arc::clone(copies),
        })
    }

    pub(super) fn start(&self) -> u64 {
        self.block.start
    }

    /// Runs `queue`, which queues work that writes to the slot.
    pub(super) fn write<T>(&self, queue: impl FnOnce() -> T) -> T {
        self.show_to_detector();
        let result = queue();
        (self.detector).inspect(|detector| detector.end(self.start()));
        result
    }

    fn show_to_detector(&self) {
        let show = |detector: &RaceDetector| {
            detector.begin_filled(self.block.clone(), "the ring of streaming layers");
        };
        self.detector.inspect(show);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.show_to_detector();
        self.pool.card().free(self.start(), &[], &[]);
    }
}
