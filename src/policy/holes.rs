//! The parts of a card's address range where nothing is mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::tuning::{ADDRESSES_TO_GROW_INTO, HOLE_SHARE_TO_GROW_INTO, SCARCE_ADDRESSES};

pub(crate) struct Holes {
    /// The end of each hole by its start. No two touch.
    ends: BTreeMap<u64, u64>,
    /// The length and start of what each hole has below the middle.
    lower: BTreeSet<(u64, u64)>,
    /// Blocks are spread out below this, and packed above it, so that a huge block finds room.
    middle: u64,
    unmapped: u64,
    length: u64,
    granule: u64,
}

impl Holes {
    pub(crate) fn new(addresses: Option<Range<u64>>, granule: u64) -> Self {
        let Range { start, end } = addresses.unwrap_or_default();
        let mut holes = Self {
            ends: BTreeMap::new(),
            lower: BTreeSet::new(),
            middle: start.midpoint(end),
            unmapped: end - start,
            length: end - start,
            granule,
        };
        holes.insert(start..end);
        holes
    }

    /// Whether aliases should make way.
    pub(crate) fn are_scarce(&self) -> bool {
        self.unmapped < self.length / SCARCE_ADDRESSES
    }

    /// How many unmapped bytes start at `address`, where a mapping ends.
    pub(crate) fn after(&self, address: u64) -> u64 {
        self.ends.get(&address).map_or(0, |end| end - address)
    }

    /// Where to map `size` bytes that continue no other mapping.
    pub(crate) fn find(&self, size: u64) -> Option<u64> {
        if let Some(&(length, start)) = self.lower.last()
            && let Some(spare) = length.checked_sub(size)
        {
            let spacing =
                (self.length / ADDRESSES_TO_GROW_INTO).min(spare / HOLE_SHARE_TO_GROW_INTO);
            return Some(start + spacing / self.granule * self.granule);
        }
        let (&start, _) = self.ends.iter().find(|&(start, end)| end - start >= size)?;
        Some(start)
    }

    /// Whether any address of `range` is unmapped.
    #[cfg(any(test, feature = "test-switches"))]
    pub(crate) fn touch(&self, range: &Range<u64>) -> bool {
        let last = self.ends.range(..range.end).next_back();
        last.is_some_and(|(_, &end)| end > range.start)
    }

    /// `range` must lie within one hole.
    pub(crate) fn take(&mut self, range: Range<u64>) {
        let (&start, &end) = self.ends.range(..=range.start).next_back().expect("a hole");
        assert!(range.end <= end, "{range:x?} is mapped already");
        self.remove(start);
        self.unmapped -= range.end - range.start;
        self.insert(start..range.start);
        self.insert(range.end..end);
    }

    /// Adds addresses that were not the card's.
    pub(crate) fn extend(&mut self, range: Range<u64>) {
        self.length += range.end - range.start;
        self.give_back(range);
    }

    /// Undoes [`Self::extend`], if nothing is mapped there.
    pub(crate) fn retract(&mut self, range: Range<u64>) -> bool {
        let is_unused = self.ends.get(&range.start) == Some(&range.end);
        if is_unused {
            self.length -= range.end - range.start;
            self.take(range);
        }
        is_unused
    }

    pub(crate) fn give_back(&mut self, range: Range<u64>) {
        self.unmapped += range.end - range.start;
        let end = self.remove(range.end).unwrap_or(range.end);
        let start = match self.ends.range(..range.start).next_back() {
            Some((&start, &below_end)) if below_end == range.start => start,
            _ => range.start,
        };
        self.remove(start);
        self.insert(start..end);
    }

    fn insert(&mut self, Range { start, end }: Range<u64>) {
        if start < end {
            self.ends.insert(start, end);
            (self.lower).extend(self.lower_part(start..end));
        }
    }

    /// Returns the end of the hole, if one starts there.
    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.ends.remove(&start)?;
        (self.lower_part(start..end)).map(|part| self.lower.remove(&part));
        Some(end)
    }

    fn lower_part(&self, Range { start, end }: Range<u64>) -> Option<(u64, u64)> {
        (start < self.middle).then(|| (end.min(self.middle) - start, start))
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
