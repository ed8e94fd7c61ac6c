//! Which offsets of an arena are free. Pure arithmetic.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(super) struct Rooms {
    /// The end of each free gap by its start, which is aligned. No two touch.
    ends: BTreeMap<usize, usize>,
    /// The same gaps, as length and start.
    by_length: BTreeSet<(usize, usize)>,
    alignment: usize,
    free: usize,
}

impl Rooms {
    pub(super) fn new(capacity: usize, alignment: usize) -> Self {
        let mut rooms = Self {
            ends: BTreeMap::new(),
            by_length: BTreeSet::new(),
            alignment,
            free: 0,
        };
        rooms.give_back(0..capacity);
        rooms
    }

    pub(super) fn free(&self) -> usize {
        self.free
    }

    pub(super) fn largest(&self) -> usize {
        self.by_length.last().map_or(0, |&(length, _)| length)
    }

    /// A room for each of `sizes`, in their order, or else no change.
    pub(super) fn take_all(&mut self, sizes: &[usize]) -> Option<Vec<Range<usize>>> {
        // Largest first, or a small one could split the only gap that a large one fits.
        let mut order: Vec<_> = (0..sizes.len()).filter(|&index| sizes[index] > 0).collect();
        order.sort_by_key(|&index| Reverse(sizes[index]));
        let mut rooms = vec![0..0; sizes.len()];
        for index in order {
            let Some(room) = self.take(sizes[index]) else {
                rooms.into_iter().for_each(|room| self.give_back(room));
                return None;
            };
            rooms[index] = room;
        }
        Some(rooms)
    }

    pub(super) fn give_back(&mut self, mut room: Range<usize>) {
        if room.is_empty() {
            return;
        }
        if let Some(&end) = self.ends.get(&room.end) {
            self.remove(room.end..end);
            room.end = end;
        }
        if let Some((&start, &end)) = self.ends.range(..room.start).next_back()
            && end == room.start
        {
            self.remove(start..end);
            room.start = start;
        }
        self.free += room.len();
        self.by_length.insert((room.len(), room.start));
        self.ends.insert(room.start, room.end);
    }

    /// The tightest fit. The arena's last bytes need no padding.
    fn take(&mut self, size: usize) -> Option<Range<usize>> {
        let &(length, start) = self.by_length.range((size, 0)..).next()?;
        let end = start + size.next_multiple_of(self.alignment).min(length);
        self.remove(start..start + length);
        self.give_back(end..start + length);
        Some(start..end)
    }

    fn remove(&mut self, gap: Range<usize>) {
        self.free -= gap.len();
        self.by_length.remove(&(gap.len(), gap.start));
        self.ends.remove(&gap.start);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CAPACITY: usize = 301;

    #[test]
    fn the_largest_goes_first() {
        let mut rooms = Rooms::new(64, 8);
        let taken = rooms.take_all(&[32, 8, 24]).unwrap();
        assert_eq!(taken, [0..32, 56..64, 32..56]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn agrees_with_a_map_of_bytes(
            steps in prop::collection::vec((prop::collection::vec(0..90usize, 0..4), 0..12usize), 1..60),
        ) {
            let mut rooms = Rooms::new(CAPACITY, 8);
            let mut is_used = [false; CAPACITY];
            let mut live = Vec::new();
            for (sizes, victim) in steps {
                let largest = rooms.largest();
                let taken = rooms.take_all(&sizes);
                if let [size] = sizes[..] {
                    prop_assert_eq!(taken.is_some(), size <= largest);
                }
                for (room, size) in taken.into_iter().flatten().zip(sizes) {
                    prop_assert!(room.start % 8 == 0 && (size..size + 8).contains(&room.len()));
                    prop_assert!(!is_used[room.clone()].contains(&true));
                    is_used[room.clone()].fill(true);
                    live.push(room);
                }
                if victim < live.len() {
                    let room = live.swap_remove(victim);
                    is_used[room.clone()].fill(false);
                    rooms.give_back(room);
                }
                let gaps = || is_used.split(|&is_used| is_used).map(<[bool]>::len);
                prop_assert_eq!(rooms.free(), gaps().sum::<usize>());
                prop_assert_eq!(Some(rooms.largest()), gaps().max());
            }
        }
    }
}
