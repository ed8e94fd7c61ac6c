//! Addresses with nothing mapped at them: reserving more, and keeping some for one user.

use std::ops::Range;

use super::{Mapper, Pages};
use crate::policy::sizes;

impl Pages {
    /// Whether `address` is among those that the card has reserved.
    pub(crate) fn has_reserved(&self, address: u64) -> bool {
        let (properties, has_it) = (self.properties(), |range: &Range<u64>| {
            range.contains(&address)
        });
        properties.addresses.as_ref().is_some_and(has_it)
            || (properties.spare_addresses > 0 && self.reservations.read().iter().any(has_it))
    }
}

impl Mapper<'_> {
    /// The start of a hole for `size` bytes.
    pub(crate) fn find_addresses(&self, size: u64) -> Option<u64> {
        let granule = self.pages.properties().granule;
        self.table.holes().find(size.next_multiple_of(granule))
    }

    /// Where addresses are rationed, reserves more if a block of `size` bytes may find too few.
    pub(crate) fn reserve_addresses(&mut self, size: u64) {
        let properties = self.pages.properties();
        if properties.spare_addresses == 0 {
            return;
        }
        // The last page may reach past the block's end by nearly its whole size.
        let pages = self.table.homes().map(|(home, _)| home.end - home.start);
        let least = size + pages.fold(properties.granule, u64::max);
        if self.find_addresses(least).is_some() {
            return;
        }
        let reserve = |size: u64| {
            let size = size.next_multiple_of(properties.granule) + 2 * properties.granule;
            self.memory()?.reserve(size)
        };
        if let Ok(range) = reserve(sizes::reservation(size)).or_else(|_| reserve(least)) {
            let usable = usable_part(&range, properties.granule);
            self.table.holes_mut().extend(usable);
            self.pages.reservations.write().push(range);
        }
    }

    /// Gives back the reservations in which nothing is mapped.
    pub(super) fn return_reservations(&mut self) {
        let (properties, holes) = (self.pages.properties(), self.table.holes_mut());
        let (true, Ok(memory)) = (properties.spare_addresses > 0, self.memory.get()) else {
            return;
        };
        self.pages.reservations.write().retain(|range| {
            let usable = usable_part(range, properties.granule);
            if !holes.retract(usable.clone()) {
                return true;
            }
            let is_kept = memory.unreserve(range.clone()).is_err();
            if is_kept {
                holes.extend(usable);
            }
            is_kept
        });
    }

    /// Keeps up to `most` unmapped addresses at `start` from everybody else, and returns them.
    pub(crate) fn keep_addresses(&mut self, start: u64, most: u64) -> Range<u64> {
        let kept = start..start + self.table.holes().after(start).min(most);
        if !kept.is_empty() {
            self.table.holes_mut().take(kept.clone());
        }
        kept
    }

    /// Makes kept addresses common again.
    pub(crate) fn stop_keeping(&mut self, ranges: &[Range<u64>]) {
        let ranges = ranges.iter().filter(|range| !range.is_empty()).cloned();
        self.table.stop_keeping(&ranges.collect::<Vec<_>>());
    }
}

/// All but its ends, since no mapping may run from one reservation into the next.
fn usable_part(reservation: &Range<u64>, granule: u64) -> Range<u64> {
    reservation.start + granule..reservation.end - granule
}
