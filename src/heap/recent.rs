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
    frees: Vec<(Range<u64>, u64)>,
    oldest: usize,
    /// The latest epoch among the frees that have left the ring.
    forgotten: u64,
}

impl RecentFrees {
    #[inline]
    pub(super) fn push(&mut self, range: Range<u64>, epoch: u64) {
        if self.frees.len() < CAPACITY {
            return self.frees.push((range, epoch));
        }
        let (_, dropped) = std::mem::replace(&mut self.frees[self.oldest], (range, epoch));
        self.forgotten = self.forgotten.max(dropped);
        self.oldest = (self.oldest + 1) % CAPACITY;
    }

    /// For each of `parts`, which are disjoint and ascending, the epoch of the work that may use it.
    pub(super) fn epochs(&self, parts: &[Range<u64>]) -> Vec<u64> {
        let mut epochs = vec![self.forgotten; parts.len()];
        let (newer, older) = self.frees.split_at(self.oldest);
        for (freed, epoch) in older.iter().chain(newer) {
            let first = parts.partition_point(|part| part.end <= freed.start);
            let last = parts.partition_point(|part| part.start < freed.end);
            for (part, latest) in parts[first..last].iter().zip(&mut epochs[first..last]) {
                // A plain free comes after a wait, and so has an earlier epoch than those before it.
                let is_covered = freed.start <= part.start && part.end <= freed.end;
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
        recent.push(0..25, 3);
        recent.push(25..30, 7);
        assert_eq!(
            recent.epochs(&[0..10, 10..20, 20..30, 30..40]),
            [3, 3, 7, 0]
        );
    }

    #[test]
    fn a_free_of_a_whole_part_replaces_the_earlier_ones() {
        let mut recent = RecentFrees::default();
        (0..CAPACITY).for_each(|_| recent.push(0..30, 7));
        recent.push(0..15, 0);
        assert_eq!(recent.epochs(&[0..10, 10..20]), [0, 7]);
    }

    #[test]
    fn a_forgotten_free_may_have_been_anywhere() {
        let mut recent = RecentFrees::default();
        recent.push(0..10, 3);
        (0..CAPACITY).for_each(|_| recent.push(10..20, 7));
        assert_eq!(recent.epochs(&[0..10, 10..20, 20..30]), [3, 7, 3]);
    }
}
