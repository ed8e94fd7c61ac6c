//! Which layers of a model stay on the card.
//!
//! A layer's size is known only once it is loaded. So a layer leaves only when the budget is really
//! passed, and the choice takes the layers still to come to be of the mean size.

use super::tuning::{ROOM, ROOM_SHARE, SLOTS};

/// What weights leave free of the `available` bytes.
pub(crate) fn room_for_temporaries(available: u64) -> u64 {
    let room = (available / ROOM_SHARE).clamp(*ROOM.start(), *ROOM.end());
    room.min(available / 2)
}

pub(crate) struct Residency {
    count: usize,
    budget: u64,
    /// What the card has for the layers and all else.
    available: u64,
    loaded: Vec<Layer>,
}

#[derive(Clone, Copy)]
struct Layer {
    bytes: u64,
    /// What it needs of a slot, which has whole pages.
    span: u64,
    streams: bool,
}

impl Residency {
    /// For `count` layers.
    pub(crate) fn new(count: usize, budget: u64, available: u64) -> Self {
        Self {
            count,
            budget,
            available,
            loaded: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, bytes: u64, span: u64) {
        let streams = false;
        self.loaded.push(Layer {
            bytes,
            span,
            streams,
        });
    }

    /// Picks a layer to stream, unless all that stay fit. The error is the least budget that would do.
    pub(crate) fn evict(&mut self) -> Result<Option<usize>, u64> {
        let resident = self.resident();
        let largest = self.loaded.iter().map(|one| one.span).max().unwrap_or(0);
        // The ring is made last, so until then its room serves the layer that is being loaded.
        let is_complete = self.loaded.len() == self.count;
        let ring: u64 = self.slots().iter().filter(|_| is_complete).sum();
        // What a layer leaves free of its pages will serve temporaries, but no other layer.
        let pages = self.on_card(|layer| layer.span);
        let is_over = resident + ring > self.budget || pages + ring > self.available;
        // The next is likely to be like the last, and converting it may take as much again.
        let next = self.loaded.last().filter(|_| !is_complete);
        let needs_room_to_load = next.is_some_and(|next| {
            let will_fit = resident + next.bytes <= self.budget;
            pages + next.span * if will_fit { 1 } else { 2 } > self.available
        });
        if !is_over && !needs_room_to_load {
            return Ok(None);
        }
        let can_leave = |&index: &usize| {
            let layer = self.loaded.get(index).filter(|layer| !layer.streams);
            layer.is_some_and(|one| one.bytes > 0 && one.span * SLOTS as u64 <= self.budget)
        };
        // Evenly spread, so that copies overlap the work of the others. The first layer is the last
        // to leave: it parts the end of one pass from the next, which may need the same slot.
        let streaming = self.expected_to_stream();
        let evenly = (1..=streaming).map(|nth| (nth * self.count).div_ceil(streaming) - 1);
        match evenly.chain((0..self.loaded.len()).rev()).find(can_leave) {
            Some(index) => {
                self.loaded[index].streams = true;
                Ok(Some(index))
            }
            None if is_over => Err(largest * SLOTS.min(self.count) as u64),
            None => Ok(None),
        }
    }

    /// The bytes of the layers that are on the card.
    pub(crate) fn resident(&self) -> u64 {
        self.on_card(|layer| layer.bytes)
    }

    /// What the layers that stream will need on the host: those that do already, and the rest.
    pub(crate) fn expected_on_host(&self) -> u64 {
        let streaming = self.loaded.iter().filter(|layer| layer.streams);
        let rest = (self.expected_to_stream()).saturating_sub(streaming.clone().count());
        streaming.map(|layer| layer.bytes).sum::<u64>() + rest as u64 * self.mean(|one| one.bytes)
    }

    /// The layers that stream, each with its slot.
    pub(crate) fn streaming(&self) -> impl Iterator<Item = (usize, usize)> {
        let indices = (0..self.loaded.len()).filter(|&index| self.loaded[index].streams);
        indices.zip((0..SLOTS).cycle())
    }

    /// The size of each.
    fn slots(&self) -> [u64; SLOTS] {
        let mut sizes = [0; SLOTS];
        for (index, slot) in self.streaming() {
            sizes[slot] = sizes[slot].max(self.loaded[index].span);
        }
        sizes
    }

    fn expected_to_stream(&self) -> usize {
        let beside_ring = (self.budget).saturating_sub(self.mean(|one| one.span) * SLOTS as u64);
        let resident = beside_ring / self.mean(|layer| layer.bytes).max(1);
        self.count.saturating_sub(resident as usize)
    }

    fn on_card(&self, size: fn(&Layer) -> u64) -> u64 {
        let resident = self.loaded.iter().filter(|layer| !layer.streams);
        resident.map(size).sum()
    }

    fn mean(&self, size: fn(&Layer) -> u64) -> u64 {
        self.loaded.iter().map(size).sum::<u64>() / self.loaded.len().max(1) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layers that stream.
    fn load(sizes: &[u64], budget: u64) -> Result<Vec<usize>, u64> {
        let mut plan = Residency::new(sizes.len(), budget, budget + 15);
        for &size in sizes {
            plan.add(size, size);
            while plan.evict()?.is_some() {}
        }
        let streaming = Vec::from_iter(plan.streaming().map(|(index, _)| index));
        let resident = (0..sizes.len()).filter(|index| !streaming.contains(index));
        let taken = resident.map(|index| sizes[index]).chain(plan.slots());
        assert!(taken.sum::<u64>() <= budget, "{sizes:?} in {budget}");
        Ok(streaming)
    }

    #[test]
    fn equal_layers_fill_the_budget_and_those_that_stream_are_evenly_spread() {
        for (count, held) in (3..40).flat_map(|count| (2..count).map(move |held| (count, held))) {
            let streaming = load(&vec![10; count], held as u64 * 10 + 9).unwrap();
            assert_eq!(streaming.len(), count - (held - SLOTS));
            assert_eq!(streaming[0] == 0, held == SLOTS);
            let even = count / streaming.len()..=count.div_ceil(streaming.len());
            let mut gaps = streaming.windows(2).map(|pair| pair[1] - pair[0]);
            assert!(gaps.all(|gap| even.contains(&gap)), "{streaming:?}");
        }
    }

    #[test]
    fn nothing_streams_if_all_fits_however_large_the_first_layer_is() {
        assert_eq!(load(&[10; 8], 80), Ok(vec![]));
        assert_eq!(load(&[50, 1, 1, 1], 200), Ok(vec![]));
        assert_eq!(load(&[50, 1, 1, 1], 53), Ok(vec![]));
    }

    #[test]
    fn a_layer_that_is_too_large_for_a_slot_stays() {
        assert_eq!(
            load(&[1, 1, 50, 1, 1, 1, 1], 52),
            Ok(vec![0, 1, 3, 4, 5, 6])
        );
    }

    #[test]
    fn a_budget_below_two_layers_is_refused_with_what_would_do() {
        assert_eq!(load(&[10; 8], 19), Err(20));
        assert_eq!(load(&[10], 9), Err(10));
    }

    #[test]
    fn unequal_layers_are_refused_only_if_two_of_the_largest_do_not_fit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let sizes = Vec::from_iter((0..random.usize(1..30)).map(|_| random.u64(0..50)));
            let (budget, largest) = (random.u64(0..600), *sizes.iter().max().unwrap());
            assert!(load(&sizes, budget).is_ok() || budget < 2 * largest);
        }
    }
}
