//! Hands out ranges of device addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The free parts of an address space, by best fit.
#[derive(Default)]
pub struct Space {
    by_start: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
}

impl Space {
    pub fn new(range: Range<u64>) -> Self {
        let mut space = Self::default();
        space.insert(range);
        space
    }

    pub fn take(&mut self, bytes: u64, alignment: u64) -> Option<u64> {
        let (free, start) = self.by_length.range((bytes, 0)..).find_map(|&(len, at)| {
            let start = at.checked_next_multiple_of(alignment)?;
            (start - at <= len - bytes).then_some((at..at + len, start))
        })?;
        self.remove(free.start);
        self.insert(free.start..start);
        self.insert(start + bytes..free.end);
        Some(start)
    }

    pub fn give_back(&mut self, mut range: Range<u64>) {
        if let Some((&start, &end)) = self.by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start);
            range.start = start;
        }
        range.end = self.remove(range.end).unwrap_or(range.end);
        self.insert(range);
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_length
                .insert((range.end - range.start, range.start));
        }
    }

    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.by_start.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_aligned_and_merge_when_given_back() {
        let mut space = Space::new(1..64);
        assert_eq!(space.take(16, 16), Some(16));
        assert_eq!(space.take(32, 1), Some(32));
        assert_eq!(space.take(16, 1), None);
        space.give_back(32..64);
        space.give_back(16..32);
        assert_eq!(space.take(u64::MAX, 1), None);
        assert_eq!(space.take(63, 1), Some(1));
    }
}
