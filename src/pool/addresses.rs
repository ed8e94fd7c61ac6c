//! The parts of a card's address range where nothing is mapped.

use std::collections::BTreeMap;
use std::ops::Range;

/// A new stretch leaves this share of the range for the one below it to grow into.
const ROOM_TO_GROW: u64 = 256;

pub(super) struct Holes {
    /// The end of each hole by its start. No two touch.
    ends: BTreeMap<u64, u64>,
    spacing: u64,
    granule: u64,
}

impl Holes {
    pub(super) fn new(addresses: Option<Range<u64>>, granule: u64) -> Self {
        let length = addresses
            .as_ref()
            .map_or(0, |range| range.end - range.start);
        Self {
            ends: addresses
                .map(|range| (range.start, range.end))
                .into_iter()
                .collect(),
            spacing: length / ROOM_TO_GROW,
            granule,
        }
    }

    /// How many unmapped bytes start at `address`, where a mapping ends.
    pub(super) fn after(&self, address: u64) -> u64 {
        self.ends.get(&address).map_or(0, |end| end - address)
    }

    /// Where to start a new stretch of `size` bytes: in the largest hole, so that it can grow.
    pub(super) fn find(&self, size: u64) -> Option<u64> {
        let (start, end) = self.ends.iter().max_by_key(|&(start, end)| end - start)?;
        let spare = (end - start).checked_sub(size)?;
        Some(start + self.spacing.min(spare / 16) / self.granule * self.granule)
    }

    /// `range` must lie within one hole.
    pub(super) fn take(&mut self, range: Range<u64>) {
        let (&start, &end) = self.ends.range(..=range.start).next_back().expect("a hole");
        assert!(range.end <= end, "{range:x?} is mapped already");
        self.ends.remove(&start);
        for rest in [start..range.start, range.end..end] {
            if !rest.is_empty() {
                self.ends.insert(rest.start, rest.end);
            }
        }
    }

    pub(super) fn give_back(&mut self, range: Range<u64>) {
        let end = self.ends.remove(&range.end).unwrap_or(range.end);
        let start = match self.ends.range(..range.start).next_back() {
            Some((&start, &below_end)) if below_end == range.start => start,
            _ => range.start,
        };
        self.ends.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_split_and_merge() {
        let mut holes = Holes::new(Some(100..200), 10);
        holes.take(120..150);
        holes.take(150..160);
        assert_eq!((holes.after(160), holes.after(150)), (40, 0));
        assert_eq!((holes.find(40), holes.find(50)), (Some(160), None));
        holes.give_back(120..150);
        holes.give_back(150..160);
        assert_eq!(holes.find(100), Some(100));
    }
}
