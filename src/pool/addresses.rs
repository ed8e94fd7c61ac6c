//! The parts of a card's address range where nothing is mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Card;
use super::growth::MAX_PAGE;
use super::pages::PageTable;
use crate::backend::Memory;

/// A new stretch leaves this share of the range for the one below it to grow into.
const ROOM_TO_GROW: u64 = 1024;

pub(super) struct Holes {
    /// The end of each hole by its start. No two touch.
    ends: BTreeMap<u64, u64>,
    /// Stretches are spread out below this, and packed above it, so that a huge block finds room.
    middle: u64,
    unmapped: u64,
    length: u64,
    granule: u64,
}

impl Holes {
    pub(super) fn new(addresses: Option<Range<u64>>, granule: u64) -> Self {
        let Range { start, end } = addresses.clone().unwrap_or_default();
        Self {
            ends: addresses.map(|_| (start, end)).into_iter().collect(),
            middle: start.midpoint(end),
            unmapped: end - start,
            length: end - start,
            granule,
        }
    }

    /// Whether aliases should make way.
    pub(super) fn are_scarce(&self) -> bool {
        self.unmapped < self.length / 2
    }

    /// How many unmapped bytes start at `address`, where a mapping ends.
    pub(super) fn after(&self, address: u64) -> u64 {
        self.ends.get(&address).map_or(0, |end| end - address)
    }

    /// Where to start a new stretch of `size` bytes.
    pub(super) fn find(&self, size: u64) -> Option<u64> {
        let lower = self.ends.range(..self.middle);
        let spare = lower.filter_map(|(&start, &end)| {
            Some(((end.min(self.middle) - start).checked_sub(size)?, start))
        });
        if let Some((spare, start)) = spare.max() {
            let spacing = (self.length / ROOM_TO_GROW).min(spare / 4);
            return Some(start + spacing / self.granule * self.granule);
        }
        let (&start, _) = self.ends.iter().find(|&(start, end)| end - start >= size)?;
        Some(start)
    }

    /// `range` must lie within one hole.
    pub(super) fn take(&mut self, range: Range<u64>) {
        let (&start, &end) = self.ends.range(..=range.start).next_back().expect("a hole");
        assert!(range.end <= end, "{range:x?} is mapped already");
        self.ends.remove(&start);
        self.unmapped -= range.end - range.start;
        for rest in [start..range.start, range.end..end] {
            if !rest.is_empty() {
                self.ends.insert(rest.start, rest.end);
            }
        }
    }

    /// Adds addresses that were not the card's.
    fn extend(&mut self, range: Range<u64>) {
        self.length += range.end - range.start;
        self.give_back(range);
    }

    /// Undoes [`Self::extend`], if nothing is mapped there.
    fn retract(&mut self, range: Range<u64>) -> bool {
        let is_unused = self.ends.get(&range.start) == Some(&range.end);
        if is_unused {
            self.length -= range.end - range.start;
            self.take(range);
        }
        is_unused
    }

    pub(super) fn give_back(&mut self, range: Range<u64>) {
        self.unmapped += range.end - range.start;
        let end = self.ends.remove(&range.end).unwrap_or(range.end);
        let start = match self.ends.range(..range.start).next_back() {
            Some((&start, &below_end)) if below_end == range.start => start,
            _ => range.start,
        };
        self.ends.insert(start, end);
    }
}

impl Card {
    /// Where addresses are rationed, reserves more if a block of `size` bytes may find too few.
    pub(super) fn reserve_addresses(&self, table: &mut PageTable, memory: &dyn Memory, size: u64) {
        let granule = self.abilities().granule;
        let size = size.next_multiple_of(granule);
        // The last page may reach past the block's end by nearly its whole size.
        let margin = || {
            table
                .pages
                .values()
                .map(|page| page.size)
                .fold(granule, u64::max)
        };
        if self.abilities().spare_addresses == 0 || table.holes.find(size + margin()).is_some() {
            return;
        }
        let reserve = |size: u64| memory.reserve(size.next_multiple_of(granule) + 2 * granule);
        if let Ok(range) =
            reserve(size + size / 4 + 2 * MAX_PAGE).or_else(|_| reserve(size + margin()))
        {
            table.holes.extend(self.usable_part(&range));
            self.more_addresses.write().push(range);
        }
    }

    /// Gives back the reservations in which nothing is mapped.
    pub(super) fn return_addresses(&self, table: &mut PageTable, memory: &dyn Memory) {
        if self.abilities().spare_addresses == 0 {
            return;
        }
        self.more_addresses.write().retain(|range| {
            if !table.holes.retract(self.usable_part(range)) {
                return true;
            }
            let is_kept = memory.unreserve(range.clone()).is_err();
            if is_kept {
                table.holes.extend(self.usable_part(range));
            }
            is_kept
        });
    }

    /// All but its ends, since no mapping may run from one reservation into the next.
    fn usable_part(&self, reservation: &Range<u64>) -> Range<u64> {
        let granule = self.abilities().granule;
        reservation.start + granule..reservation.end - granule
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
