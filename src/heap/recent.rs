//! The latest frees of large blocks, each with its own epoch.
//!
//! A merged free block has the latest epoch of its parts. Without this record, a page that was
//! freed long ago would seem to wait for whatever was queued before its neighbour's free.

use std::ops::Range;

/// The driver lets a stream run about this many launches ahead, so older frees have finished.
const CAPACITY: usize = 1024;

#[derive(Default)]
pub(super) struct RecentFrees {
    /// A ring, once it is full.
    frees: Vec<Free>,
    oldest: usize,
    /// The latest epoch among the frees that have left the ring.
    forgotten: u64,
}

struct Free {
    range: Range<u64>,
    epoch: u64,
    /// The work between this epoch and the other is waited for only as a precaution.
    sure_epoch: u64,
}

impl RecentFrees {
    #[inline]
    pub(super) fn push(&mut self, range: Range<u64>, epoch: u64, sure_epoch: u64) {
        let free = Free {
            range,
            epoch,
            sure_epoch,
        };
        if self.frees.len() < CAPACITY {
            return self.frees.push(free);
        }
        let dropped = std::mem::replace(&mut self.frees[self.oldest], free);
        self.forgotten = self.forgotten.max(dropped.epoch);
        self.oldest = (self.oldest + 1) % CAPACITY;
    }

    /// Drops the precautions against work up to `epoch`.
    pub(super) fn give_up_on(&mut self, epoch: u64) {
        for free in self.frees.iter_mut().filter(|free| free.epoch <= epoch) {
            free.epoch = free.sure_epoch;
        }
    }

    /// For each of `parts`, which are disjoint and ascending, the epoch of the work that may use it.
    pub(super) fn epochs(&self, parts: &[Range<u64>]) -> Vec<u64> {
        let mut epochs = vec![self.forgotten; parts.len()];
        let (newer, older) = self.frees.split_at(self.oldest);
        for Free { range, epoch, .. } in older.iter().chain(newer) {
            let first = parts.partition_point(|part| part.end <= range.start);
            let last = parts.partition_point(|part| part.start < range.end);
            for (part, latest) in parts[first..last].iter().zip(&mut epochs[first..last]) {
                // A plain free comes after a wait, and so has an earlier epoch than those before it.
                let is_covered = range.start <= part.start && part.end <= range.end;
                *latest = if is_covered {
                    *epoch
                } else {
                    *epoch.max(latest)
                };
            }
        }
        epochs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_has_the_latest_epoch_of_the_frees_that_touch_it() {
        let mut recent = RecentFrees::default();
        recent.push(0..25, 3, 3);
        recent.push(25..30, 7, 7);
        assert_eq!(
            recent.epochs(&[0..10, 10..20, 20..30, 30..40]),
            [3, 3, 7, 0]
        );
    }

    #[test]
    fn a_free_of_a_whole_part_replaces_the_earlier_ones() {
        let mut recent = RecentFrees::default();
        (0..CAPACITY).for_each(|_| recent.push(0..30, 7, 7));
        recent.push(0..15, 0, 0);
        assert_eq!(recent.epochs(&[0..10, 10..20]), [0, 7]);
    }

    #[test]
    fn giving_up_spares_later_work_and_later_frees_of_the_same_bytes() {
        let mut recent = RecentFrees::default();
        recent.push(0..20, 5, 2);
        recent.push(10..15, 5, 5);
        recent.push(20..30, 6, 2);
        recent.give_up_on(5);
        assert_eq!(recent.epochs(&[0..10, 10..20, 20..30]), [2, 5, 6]);
    }

    #[test]
    fn a_forgotten_free_may_have_been_anywhere() {
        let mut recent = RecentFrees::default();
        recent.push(0..10, 3, 3);
        (0..CAPACITY).for_each(|_| recent.push(10..20, 7, 7));
        assert_eq!(recent.epochs(&[0..10, 10..20, 20..30]), [3, 7, 3]);
    }
}
