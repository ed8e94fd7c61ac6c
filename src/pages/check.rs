//! Walks a whole card, and panics unless its tables agree. No other thread may be using it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::Mapper;
use super::table::Call;
use crate::lanes::Lane;

impl Mapper<'_> {
    pub(crate) fn check(&self) {
        self.check_addresses();
        let (owners, lanes) = (self.lanes.pages(), self.lanes.all());
        let mut homes: Vec<_> = self.table.homes().map(|(home, _)| home).collect();
        homes.sort_unstable_by_key(|home| home.start);
        let owned: Vec<_> = owners.iter().map(|(home, _)| home.clone()).collect();
        assert_eq!(homes, owned, "every page has one lane");

        let mut reserved = BTreeMap::new();
        let mut count = |pool: &Arc<_>, bytes| {
            let entry = reserved.entry(Arc::as_ptr(pool));
            entry.or_insert((Arc::clone(pool), 0)).1 += bytes;
        };
        for lane in lanes.iter() {
            let own = owners.iter().filter(|(_, owner)| Arc::ptr_eq(owner, lane));
            count(
                lane.pool(),
                check_lane(lane, own.map(|(home, _)| home.clone())),
            );
            let mut state = lane.lock();
            let free = state.heap().free_blocks(0);
            let idle: u64 = free.map(|block| self.page_bytes_within(block.range)).sum();
            assert_eq!(self.lanes.idle_bytes(&mut state), idle, "idle pages");
        }
        for garbage in self.table.garbage() {
            if let Call::Release(_, bytes) = garbage.call {
                count(&garbage.pool, bytes);
            }
        }
        let total = reserved.values().map(|(_, bytes)| bytes).sum::<u64>();
        assert_eq!(self.lanes.reserved(None), total, "the card's books");
        for (pool, bytes) in reserved.values().filter(|(pool, _)| !pool.is_retired()) {
            assert_eq!(self.lanes.reserved(Some(pool)), *bytes, "{}", pool.name());
        }
    }

    fn check_addresses(&self) {
        let expected: usize = self.table.homes().map(|(_, aliases)| 1 + aliases).sum();
        assert_eq!(
            self.table.mappings().iter().count(),
            expected,
            "homes and aliases"
        );
        let mappings = self.table.mappings().iter();
        let mut mapped: Vec<_> = mappings.map(|(range, _)| range.clone()).collect();
        assert!(mapped.is_sorted_by_key(|range| range.start));
        for garbage in self.table.garbage() {
            if let Call::Unmap(range, _) = &garbage.call {
                mapped.push(range.clone());
            }
        }
        for range in join(mapped) {
            assert!(!self.table.holes().touch(&range), "a hole in {range:x?}");
        }
    }
}

/// Returns the bytes of the lane's `pages`.
fn check_lane(lane: &Lane, pages: impl Iterator<Item = Range<u64>>) -> u64 {
    let state = lane.lock();
    let live: Vec<_> = state.live_blocks().map(|live| live.block).collect();
    let levels = state.levels();
    let requested: u64 = live.iter().map(|block| block.requested).sum();
    let allocated: u64 = live.iter().map(|block| block.size).sum();
    assert_eq!((levels.requested, levels.allocated), (requested, allocated));
    assert_eq!(levels.allocated + levels.cached, state.heap().bytes());

    let latest = state.work_on_free_blocks().epoch();
    let free = state.heap().free_blocks(0).map(|block| {
        assert!(
            block.epoch <= latest,
            "{block:x?} is later than the latest free"
        );
        block.range
    });
    let used = live.into_iter().chain(state.waiting_blocks());
    let blocks = join(used.map(|block| block.range()).chain(free).collect());
    assert_eq!(
        blocks,
        join(pages.collect()),
        "a lane's blocks fill its pages"
    );
    state.heap().bytes()
}

/// Joins ranges that touch. None may overlap another.
fn join(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, joined| {
        assert!(joined.end <= next.start, "{joined:x?} overlaps {next:x?}");
        let touches = joined.end == next.start;
        joined.end = if touches { next.end } else { joined.end };
        touches
    });
    ranges
}
