//! A set of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint ranges of addresses. Ranges that touch are merged.
#[derive(Debug, Default)]
pub struct Ranges {
    end_by_start: BTreeMap<u64, u64>,
}

impl Ranges {
    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, &end)) = self.end_by_start.range(..=range.end).next_back()
            && end >= range.start
        {
            self.end_by_start.remove(&start);
            range = start.min(range.start)..end.max(range.end);
        }
        self.end_by_start.insert(range.start, range.end);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, &end)) = self.end_by_start.range(..range.end).next_back()
            && end > range.start
        {
            self.end_by_start.remove(&start);
            for rest in [start..range.start, range.end..end] {
                if !rest.is_empty() {
                    self.end_by_start.insert(rest.start, rest.end);
                }
            }
        }
    }

    /// The ranges, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.end_by_start.iter().map(|(&start, &end)| start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::Ranges;

    #[test]
    fn agrees_with_a_bitmap() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut bitmap) = (Ranges::default(), 0u64);
        let bits = |start: u64, end: u64| (start..end).fold(0u64, |bits, bit| bits | 1 << bit);
        for _ in 0..2000 {
            let start = random.u64(..54);
            let end = start + random.u64(..10);
            if random.bool() {
                ranges.insert(start..end);
                bitmap |= bits(start, end);
            } else {
                ranges.remove(start..end);
                bitmap &= !bits(start, end);
            }
            assert_eq!(
                ranges
                    .iter()
                    .map(|range| bits(range.start, range.end))
                    .sum::<u64>(),
                bitmap
            );
            let runs = (bitmap & !(bitmap << 1)).count_ones();
            assert_eq!(ranges.iter().count(), runs as usize);
        }
    }
}
