//! Remembers which bytes were never handed out, and so are still the kernel's zeros.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::GRANULE;

const UNMAPPED: u32 = 0;
const UNUSED: u32 = 1;

/// For each granule, [`UNMAPPED`], or [`UNUSED`] plus the offset from which on it is unused.
///
/// Memory changes hands only under the pool's locks, which order these marks too.
pub(super) struct Wear {
    start: u64,
    marks: Box<[AtomicU32]>,
}

impl Wear {
    #[allow(unsafe_code)]
    pub(super) fn new(addresses: Range<u64>) -> Self {
        let count = (addresses.end - addresses.start) / GRANULE;
        // SAFETY: zero is a valid `AtomicU32`. Made this way, only the marks in use take memory.
        let marks = unsafe { Box::new_zeroed_slice(count as usize).assume_init() };
        Self {
            start: addresses.start,
            marks,
        }
    }

    #[inline]
    pub(super) fn is_mapped(&self, address: u64) -> bool {
        let index = usize::try_from(address.wrapping_sub(self.start) / GRANULE).ok();
        let mark = index.and_then(|index| self.marks.get(index));
        mark.is_some_and(|mark| mark.load(Relaxed) != UNMAPPED)
    }

    pub(super) fn map(&self, range: Range<u64>) {
        self.set(range, UNUSED);
    }

    pub(super) fn unmap(&self, range: Range<u64>) {
        self.set(range, UNMAPPED);
    }

    /// For memory that has moved.
    pub(super) fn copy(&self, from: u64, to: Range<u64>) {
        let old = self.granules(from..from + (to.end - to.start));
        for ((_, old), (_, new)) in old.zip(self.granules(to)) {
            new.store(old.load(Relaxed), Relaxed);
        }
    }

    /// Marks `range` as used, and tells `used` the parts that may have been so before.
    pub(super) fn add(&self, range: Range<u64>, mut used: impl FnMut(Range<u64>)) {
        // Adjacent parts are joined, since a long fill can bypass the processor's cache.
        let mut run = range.start..range.start;
        for (base, mark) in self.granules(range.clone()) {
            let end = range.end.min(base + GRANULE);
            let before = mark.fetch_max(UNUSED + (end - base) as u32, Relaxed);
            if run.end < base {
                used(std::mem::replace(&mut run, base..base));
            }
            run.end = (base + u64::from(before - UNUSED)).clamp(run.end, end);
        }
        used(run);
    }

    fn set(&self, range: Range<u64>, value: u32) {
        for (_, mark) in self.granules(range) {
            mark.store(value, Relaxed);
        }
    }

    /// The granules that `range` touches, each with its first address.
    fn granules(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &AtomicU32)> {
        let indices =
            (range.start - self.start) / GRANULE..(range.end - self.start).div_ceil(GRANULE);
        indices.map(|index| (self.start + index * GRANULE, &self.marks[index as usize]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: u64 = 10 * GRANULE;

    fn used(wear: &Wear, range: Range<u64>) -> Vec<(u64, u64)> {
        let mut parts = Vec::new();
        wear.add(BASE + range.start..BASE + range.end, |part| {
            parts.extend((!part.is_empty()).then(|| (part.start - BASE, part.end - BASE)));
        });
        parts
    }

    #[test]
    fn only_bytes_that_may_have_been_used_are_reported() {
        let wear = Wear::new(BASE..BASE + 8 * GRANULE);
        wear.map(BASE..BASE + 4 * GRANULE);
        assert_eq!(used(&wear, 0..GRANULE + 100), []);
        assert_eq!(used(&wear, GRANULE + 100..GRANULE + 200), []);
        assert_eq!(used(&wear, 3 * GRANULE..3 * GRANULE + 7), []);
        assert_eq!(
            used(&wear, 50..4 * GRANULE),
            [(50, GRANULE + 200), (3 * GRANULE, 3 * GRANULE + 7)]
        );
        assert_eq!(used(&wear, 9..10), [(9, 10)]);
    }

    #[test]
    fn marks_move_with_their_page_and_end_with_it() {
        let wear = Wear::new(BASE..BASE + 8 * GRANULE);
        let (home, away) = (BASE..BASE + GRANULE, BASE + GRANULE..BASE + 2 * GRANULE);
        wear.map(home.clone());
        used(&wear, 0..100);
        wear.copy(home.start, away);
        wear.unmap(home.clone());
        assert_eq!(
            used(&wear, GRANULE..GRANULE + 500),
            [(GRANULE, GRANULE + 100)]
        );
        let addresses = [0, BASE, BASE + GRANULE, BASE + 8 * GRANULE];
        assert_eq!(
            addresses.map(|a| wear.is_mapped(a)),
            [false, false, true, false]
        );
        wear.map(home);
        assert_eq!(used(&wear, 0..100), []);
    }
}
