//! Disjoint ranges of addresses in order, each with a value.
//!
//! A miss walks thousands of them, which takes a B-tree several times as long as a slice. One
//! sorted vector would make each change cost as much as the card holds. So it is a row of short ones.

use std::ops::Range;

/// A longer chunk is cut in two.
const MAX_CHUNK: usize = 128;

pub(crate) type Entry<T> = (Range<u64>, T);

#[derive(Clone)]
pub(crate) struct RangeMap<T> {
    /// None is empty.
    chunks: Vec<Vec<Entry<T>>>,
    /// Where each chunk but the first begins, or an address between it and the one before.
    bounds: Vec<u64>,
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<T> FromIterator<Entry<T>> for RangeMap<T> {
    fn from_iter<I: IntoIterator<Item = Entry<T>>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        entries.sort_unstable_by_key(|(range, _)| range.start);
        Self {
            chunks: Vec::from_iter((!entries.is_empty()).then_some(entries)),
            bounds: Vec::new(),
        }
    }
}

impl<T> RangeMap<T> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry<T>> {
        self.chunks.iter().flatten()
    }

    /// The entries that start at `address` or above.
    pub(crate) fn above(&self, address: u64) -> impl Iterator<Item = &Entry<T>> {
        let (chunk, index) = self.position(address);
        self.chunks[chunk..].iter().flatten().skip(index)
    }

    /// The entries that lie wholly within `range`, in runs that are not empty.
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = &[Entry<T>]> {
        let (chunk, mut index) = self.position(range.start);
        let above =
            (self.chunks[chunk..].iter()).map(move |all| &all[std::mem::take(&mut index)..]);
        above.filter(|run| !run.is_empty()).map_while(move |run| {
            let is_inside = |entry: &&Entry<T>| entry.0.end <= range.end;
            let count = match run.last().filter(is_inside) {
                Some(_) => run.len(),
                None => run.iter().take_while(is_inside).count(),
            };
            (count > 0).then(|| &run[..count])
        })
    }

    /// From the start of the first of those to the end of the last.
    pub(crate) fn span_within(&self, range: Range<u64>) -> Option<Range<u64>> {
        let (first, _) = self.above(range.start).next()?;
        let (last, _) = (self.below(range.end)).find(|(last, _)| last.end <= range.end)?;
        (first.end <= range.end).then_some(first.start..last.end)
    }

    /// The value of the range that contains `address`.
    pub(crate) fn get(&self, address: u64) -> Option<&T> {
        let (range, value) = self.below(address.checked_add(1)?).next()?;
        range.contains(&address).then_some(value)
    }

    /// It replaces an entry that has the same start.
    pub(crate) fn insert(&mut self, range: Range<u64>, value: T) {
        let (chunk, index) = self.position(range.start);
        if self.chunks.is_empty() {
            self.chunks.push(Vec::new());
        }
        match self.chunks[chunk].get_mut(index) {
            Some(entry) if entry.0.start == range.start => return *entry = (range, value),
            _ => self.chunks[chunk].insert(index, (range, value)),
        }
        if self.chunks[chunk].len() > MAX_CHUNK {
            let upper = self.chunks[chunk].split_off(MAX_CHUNK / 2);
            self.bounds.insert(chunk, upper[0].0.start);
            self.chunks.insert(chunk + 1, upper);
        }
    }

    pub(crate) fn remove(&mut self, start: u64) -> Option<Entry<T>> {
        let (chunk, index) = self.position(start);
        let entries = self.chunks.get_mut(chunk)?;
        (entries.get(index)?.0.start == start).then_some(())?;
        let entry = entries.remove(index);
        if entries.is_empty() {
            self.chunks.remove(chunk);
            if !self.bounds.is_empty() {
                self.bounds.remove(chunk.saturating_sub(1));
            }
        }
        Some(entry)
    }

    /// The entries that start below `address`, the highest first.
    fn below(&self, address: u64) -> impl Iterator<Item = &Entry<T>> {
        let (chunk, index) = self.position(address);
        let own = self.chunks.get(chunk).map_or(&[][..], |own| &own[..index]);
        (self.chunks[..chunk].iter().flatten().chain(own)).rev()
    }

    /// The chunk and the index at which an entry that starts at `address` belongs.
    fn position(&self, address: u64) -> (usize, usize) {
        let chunk = self.bounds.partition_point(|&bound| bound <= address);
        let entries = self.chunks.get(chunk).map_or(&[][..], Vec::as_slice);
        let index = entries.partition_point(|(range, _)| range.start < address);
        (chunk, index)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_answers_as_one_sorted_list_does_while_it_fills_and_empties() {
        let (mut map, mut starts) = (RangeMap::default(), BTreeSet::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..24_000 {
            let start = random.u64(..600) * 10;
            if step % 8000 >= 2000 {
                assert_eq!(map.remove(start).is_some(), starts.remove(&start));
            } else {
                starts.insert(start);
                map.insert(start..start + 8, start);
            }
            let from = random.u64(..6000);
            let to = from + random.u64(..2000);
            let inside = Vec::from_iter(starts.range(from..).take_while(|&&one| one + 8 <= to));
            let span = inside.first().zip(inside.last());
            assert_eq!(map.span_within(from..to), span.map(|(&&a, &&b)| a..b + 8));
            assert!(
                map.within(from..to)
                    .flatten()
                    .map(|(_, value)| value)
                    .eq(inside)
            );
            let around = starts.get(&(from / 10 * 10)).filter(|_| from % 10 < 8);
            assert_eq!((map.get(from), map.iter().count()), (around, starts.len()));
        }
    }
}
