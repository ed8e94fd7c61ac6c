//! Vector clocks: which queued work something is ordered behind.

/// One piece of work. Ticks grow across all timelines, so a timeline's index can be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub timeline: usize,
    pub tick: u64,
}

/// The latest stamp of each timeline in a set of work, sorted by timeline.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<Stamp>);

impl Clock {
    pub fn stamps(&self) -> &[Stamp] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, stamp: Stamp) {
        match self.position(stamp) {
            Ok(at) => self.0[at].tick = self.0[at].tick.max(stamp.tick),
            Err(at) => self.0.insert(at, stamp),
        }
    }

    pub fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|&stamp| self.add(stamp));
    }

    /// Becomes a copy of `other` without allocating.
    pub fn assign(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }

    pub fn covers(&self, stamp: Stamp) -> bool {
        self.position(stamp)
            .is_ok_and(|at| self.0[at].tick >= stamp.tick)
    }

    fn position(&self, stamp: Stamp) -> Result<usize, usize> {
        self.0
            .binary_search_by_key(&stamp.timeline, |own| own.timeline)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Stamp) -> bool) {
        self.0.retain(|&stamp| keep(stamp));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_keeps_the_later_stamp_of_each_timeline() {
        let stamp = |timeline, tick| Stamp { timeline, tick };
        let mut clock = Clock(vec![stamp(0, 5), stamp(2, 1)]);
        clock.join(&Clock(vec![stamp(0, 3), stamp(1, 4), stamp(2, 6)]));
        assert_eq!(clock.stamps(), [stamp(0, 5), stamp(1, 4), stamp(2, 6)]);
        assert!(clock.covers(stamp(1, 4)));
        assert!(!clock.covers(stamp(1, 5)) && !clock.covers(stamp(3, 1)));
    }
}
