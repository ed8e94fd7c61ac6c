//! Makes kernels take time on the host's clock, so that a server's requests pile up as on a card.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::clock::Clock;

/// The process's kernels run one after another, whatever their streams.
pub struct Pace {
    each: Duration,
    /// The tick of each kernel that may still be running, and when it ends.
    ends: VecDeque<(u64, Instant)>,
}

impl Pace {
    pub fn new(each: Duration) -> Self {
        let ends = VecDeque::new();
        Self { each, ends }
    }

    pub fn launch(&mut self, tick: u64) {
        if !self.each.is_zero() {
            let now = Instant::now();
            (self.ends).drain(..self.ends.partition_point(|&(_, end)| end <= now));
            let start = self.ends.back().map_or(now, |&(_, end)| end);
            self.ends.push_back((tick, start + self.each));
        }
    }

    /// How long `work` still takes, if it takes any time.
    pub fn remaining(&self, work: &Clock) -> Option<Duration> {
        let last = work.stamps().iter().map(|stamp| stamp.tick).max()?;
        let count = self.ends.partition_point(|&(tick, _)| tick <= last);
        let (_, end) = self.ends.get(count.checked_sub(1)?)?;
        end.checked_duration_since(Instant::now())
    }
}
