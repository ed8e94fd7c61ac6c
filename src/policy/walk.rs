//! Foresees the order in which a program uses its layers.

use std::collections::BTreeMap;

/// The last layer but one, and the last.
type Step = (usize, usize);

/// Expects what followed the same two layers last time. So it learns to turn round at the end for
/// training, to start again for decoding, and any other order that repeats.
pub(crate) struct Walk {
    count: usize,
    last: Step,
    followers: BTreeMap<Step, usize>,
}

impl Walk {
    /// Through `count` layers, of which there must be some.
    pub(crate) fn new(count: usize) -> Self {
        Self {
            count,
            // As if a pass had just ended, by a step that no pass takes.
            last: (count, count - 1),
            followers: BTreeMap::new(),
        }
    }

    pub(crate) fn visit(&mut self, layer: usize) {
        self.followers.insert(self.last, layer);
        self.last = (self.last.1, layer);
    }

    /// The layers that are expected next, for as long as a pass forwards and back takes.
    pub(crate) fn ahead(&self) -> impl Iterator<Item = usize> {
        let mut step = self.last;
        (0..2 * self.count).map(move |_| {
            step = (step.1, self.after(step));
            step.1
        })
    }

    fn after(&self, step @ (before, layer): Step) -> usize {
        let is_going_back = before < self.count && (layer == before || layer + 1 == before);
        match self.followers.get(&step) {
            Some(&follower) => follower,
            None if is_going_back && layer > 0 => layer - 1,
            None => (layer + 1) % self.count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ahead_after(visits: &[usize]) -> Vec<usize> {
        let mut walk = Walk::new(4);
        visits.iter().for_each(|&layer| walk.visit(layer));
        walk.ahead().collect()
    }

    #[test]
    fn at_first_it_goes_forwards_and_starts_again() {
        assert_eq!(ahead_after(&[]), [0, 1, 2, 3, 0, 1, 2, 3]);
        assert_eq!(ahead_after(&[0, 1]), [2, 3, 0, 1, 2, 3, 0, 1]);
    }

    #[test]
    fn a_turn_at_the_end_is_followed_at_once_and_expected_next_time() {
        assert_eq!(ahead_after(&[0, 1, 2, 3, 3])[..3], [2, 1, 0]);
        assert_eq!(
            ahead_after(&[0, 1, 2, 3, 3, 2, 1, 0, 0]),
            [1, 2, 3, 3, 2, 1, 0, 0]
        );
    }

    #[test]
    fn layers_that_are_skipped_are_not_expected() {
        assert_eq!(ahead_after(&[0, 2, 0, 2])[..4], [0, 2, 0, 2]);
    }
}
