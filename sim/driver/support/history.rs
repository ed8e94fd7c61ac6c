//! Which blocks have had the bytes of one physical allocation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::clock::{Clock, Stamp};

/// Disjoint ranges with a value each, by start.
type Ranges<T> = BTreeMap<u64, (u64, T)>;

/// Its size is bounded by the number of distinct ranges, however many blocks come and go.
#[derive(Default)]
pub struct History {
    /// Whether an allocator has ever put a block here.
    pub has_blocks: bool,
    /// The address of the live block on each range.
    live: Ranges<u64>,
    /// The work on the last block that used each range.
    past: Ranges<Clock>,
    /// Ranges that graphs still refer to, with the flag to raise when another block takes them,
    /// and whether they were of a pool that graphs share.
    captured: Vec<(Range<u64>, Weak<AtomicBool>, bool)>,
}

impl History {
    /// The addresses of the live blocks that have some of `range`.
    pub fn live_blocks(&self, range: &Range<u64>) -> impl Iterator<Item = u64> {
        overlapping(&self.live, range).map(|(_, &at)| at)
    }

    pub fn begin(&mut self, range: Range<u64>, address: u64, is_shared: bool) {
        self.has_blocks = true;
        self.captured.retain(|(captured, reused, was_shared)| {
            let Some(reused) = reused.upgrade() else {
                return false;
            };
            let overlaps = captured.start < range.end && range.start < captured.end;
            let is_taken = overlaps && !(is_shared && *was_shared);
            reused.fetch_or(is_taken, Relaxed);
            !is_taken
        });
        self.live.insert(range.start, (range.end, address));
    }

    pub fn end(&mut self, range: Range<u64>, reused: Option<Weak<AtomicBool>>, is_shared: bool) {
        self.live.remove(&range.start);
        self.captured
            .extend(reused.map(|flag| (range, flag, is_shared)));
    }

    /// Adds to `work` what earlier blocks did on `range`, leaving out what is `known` to be over.
    pub fn past_work(&self, range: &Range<u64>, work: &mut Clock, known: impl Fn(Stamp) -> bool) {
        let stamps = overlapping(&self.past, range).flat_map(|(_, clock)| clock.stamps());
        stamps.filter(|&&s| !known(s)).for_each(|&s| work.add(s));
    }

    /// Replaces the past of `range`. The caller has checked that `work` is ordered behind it.
    pub fn remember(&mut self, range: Range<u64>, work: &Clock) {
        loop {
            let Some((old, _)) = overlapping(&self.past, &range).next() else {
                break;
            };
            let (_, clock) = self.past.remove(&old.start).expect("it was just found");
            if old.end > range.end {
                self.past.insert(range.end, (old.end, clock.clone()));
            }
            if old.start < range.start {
                self.past.insert(old.start, (range.start, clock));
            }
        }
        if !work.is_empty() {
            self.past.insert(range.start, (range.end, work.clone()));
        }
    }
}

fn overlapping<'a, T>(
    ranges: &'a Ranges<T>,
    range: &Range<u64>,
) -> impl Iterator<Item = (Range<u64>, &'a T)> {
    let before_end = ranges.range(..range.end).rev();
    before_end
        .map(|(&start, (end, value))| (start..*end, value))
        .take_while(|(own, _)| own.end > range.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_block_replaces_only_its_own_bytes() {
        let stamp = |timeline| Stamp { timeline, tick: 1 };
        let mut history = History::default();
        for (timeline, range) in [0..30, 10..20].into_iter().enumerate() {
            let mut work = Clock::default();
            work.add(stamp(timeline));
            history.remember(range, &work);
        }
        let past = |range| {
            let mut work = Clock::default();
            history.past_work(&range, &mut work, |_| false);
            work.stamps().to_vec()
        };
        assert_eq!(past(0..10), [stamp(0)]);
        assert_eq!(past(10..20), [stamp(1)]);
        assert_eq!(past(19..21), [stamp(0), stamp(1)]);
        assert_eq!(past(30..40), []);
    }
}
