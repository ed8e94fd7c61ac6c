//! The figures of a card or of one pool.

use std::time::Duration;

use super::counters::{Levels, Totals};
use super::stats::{Gauge, Reuse, Stats};
use crate::heap::Block;

/// Something to count that is neither a hit nor a free.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    DriverCalls(u64),
    PagesCreated {
        count: u64,
        bytes: u64,
    },
    PagesMoved(u64),
    PageReleased {
        bytes: u64,
    },
    /// An allocation for which the driver was called.
    Miss {
        bytes: u64,
    },
    /// How long the search for a block took, whatever came of it.
    Search(Duration),
    StreamWait,
    Failure,
    /// Blocks that count as allocated anew, but not as reused.
    Woken {
        bytes: u64,
    },
    FreedAsleep,
    /// A change in the numbers of layers.
    Layers {
        resident: i64,
        streaming: i64,
    },
    Streamed {
        bytes: u64,
    },
    /// A block that the driver serves while tallow only observes.
    ObservedAllocation(Block),
    ObservedFree(Block),
}

#[derive(Clone, Default)]
pub(crate) struct Figures {
    /// As of the last tally.
    levels: Levels,
    /// As of the last tally.
    totals: Totals,
    peaks: Levels,
    reserved: u64,
    peak_reserved: u64,
    high_water: u64,
    /// Its hits and reused bytes are worked out when they are asked for.
    reuse: Reuse,
    bytes_missed: u64,
    longest_miss: Duration,
    failures: u64,
    layers_resident: i64,
    layers_streaming: i64,
    bytes_streamed: u64,
    /// The part of the totals that is in no lane.
    other_totals: Totals,
    observed: Levels,
    /// How far the lanes' ceilings can still be raised.
    spare: Levels,
}

impl Figures {
    pub(crate) fn levels(&self) -> Levels {
        self.levels
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved
    }

    /// The most that was allocated since the cache was last emptied. Growth is measured by it.
    pub(crate) fn high_water(&self) -> u64 {
        self.high_water
    }

    pub(crate) fn stats(&self) -> Stats {
        let gauge = |current: u64, peak: u64| Gauge {
            current,
            peak: peak.max(current),
        };
        let cached = self.reserved.saturating_sub(self.levels.allocated);
        Stats {
            requested: gauge(self.levels.requested, self.peaks.requested),
            allocated: gauge(self.levels.allocated, self.peaks.allocated),
            reserved: gauge(self.reserved, self.peak_reserved),
            // A page that changes lanes while they are added up is counted twice.
            cached: gauge(cached, self.peaks.cached.min(self.peak_reserved)),
            allocations: self.totals.allocations,
            bytes_allocated: self.totals.bytes_allocated,
            frees: self.totals.frees,
            failures: self.failures,
            layers_resident: self.layers_resident as u64,
            layers_streaming: self.layers_streaming as u64,
            bytes_streamed: self.bytes_streamed,
            reuse: Reuse {
                hits: self.totals.allocations - self.reuse.misses,
                bytes_reused: self.totals.bytes_allocated.wrapping_sub(self.bytes_missed),
                ..self.reuse
            },
            longest_miss: self.longest_miss,
            ..Stats::default()
        }
    }

    pub(super) fn enter(&mut self, entry: Entry) {
        match entry {
            Entry::DriverCalls(count) => self.reuse.driver_calls += count,
            Entry::PagesCreated { count, bytes } => {
                self.reuse.pages_created += count;
                self.set_reserved(self.reserved + bytes);
            }
            Entry::PagesMoved(count) => self.reuse.pages_moved += count,
            Entry::PageReleased { bytes } => {
                self.reuse.pages_released += 1;
                // A retired pool may be forgotten before its last page has gone.
                self.set_reserved(self.reserved.saturating_sub(bytes));
            }
            Entry::Miss { bytes } => {
                self.reuse.misses += 1;
                self.bytes_missed = self.bytes_missed.wrapping_add(bytes);
            }
            Entry::Search(time) => self.longest_miss = self.longest_miss.max(time),
            Entry::StreamWait => self.reuse.stream_waits += 1,
            Entry::Failure => self.failures += 1,
            Entry::Woken { bytes } => self.bytes_missed = self.bytes_missed.wrapping_add(bytes),
            Entry::FreedAsleep => self.other_totals.frees += 1,
            Entry::Layers {
                resident,
                streaming,
            } => {
                self.layers_resident += resident;
                self.layers_streaming += streaming;
            }
            Entry::Streamed { bytes } => self.bytes_streamed += bytes,
            Entry::ObservedAllocation(block) => {
                self.enter(Entry::Miss { bytes: block.size });
                self.keep_totals(Totals {
                    allocations: 1,
                    frees: 0,
                    bytes_allocated: block.size,
                });
                self.observed.requested += block.requested;
                self.observed.allocated += block.size;
                self.peaks = self.peaks.zip(self.observed, u64::max);
            }
            Entry::ObservedFree(block) => {
                self.other_totals.frees += 1;
                self.observed.requested -= block.requested;
                self.observed.allocated -= block.size;
            }
        }
    }

    pub(super) fn set_reserved(&mut self, bytes: u64) {
        self.reserved = bytes;
        self.peak_reserved = self.peak_reserved.max(bytes);
    }

    pub(super) fn keep_totals(&mut self, totals: Totals) {
        self.other_totals.add(totals);
    }

    pub(super) fn begin_tally(&mut self) {
        (self.levels, self.totals) = (self.observed, self.other_totals);
    }

    pub(super) fn add_to_tally(&mut self, levels: Levels, totals: Totals) {
        self.levels = self.levels.zip(levels, |sum, level| sum + level);
        self.totals.add(totals);
    }

    pub(super) fn end_tally(&mut self) {
        self.peaks = self.peaks.zip(self.levels, u64::max);
        self.spare = self.peaks.zip(self.levels, |peak, level| peak - level);
        self.high_water = self.high_water.max(self.levels.allocated);
    }

    pub(super) fn spare(&self) -> Levels {
        self.spare
    }

    pub(super) fn spend(&mut self, rise: Levels) {
        self.spare = self.spare.zip(rise, |spare, rise| spare - rise);
    }

    pub(super) fn reset_block_peaks(&mut self) {
        self.peaks = self.levels;
        self.spare = Levels::default();
        self.longest_miss = Duration::ZERO;
    }

    pub(super) fn reset_reserved_peak(&mut self) {
        self.peak_reserved = self.reserved;
    }

    pub(super) fn forget_high_water(&mut self) {
        self.high_water = 0;
    }

    /// Forgets the peaks and failures since `earlier`.
    pub(super) fn restore_peaks(&mut self, earlier: &Self) {
        self.peaks = earlier.peaks;
        self.peak_reserved = earlier.peak_reserved.max(self.reserved);
        self.high_water = earlier.high_water;
        self.longest_miss = earlier.longest_miss;
        self.failures = earlier.failures;
    }
}
