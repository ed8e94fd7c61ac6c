//! Free blocks by size: a list for each bucket, under two levels of bitmaps.
//!
//! A block that changes goes to the head of its list. So those that have changed since they were
//! last [measured](FreeIndex::measure) come first, and measuring need not visit the others.

use std::ops::Range;

use super::Zone;
use super::bucket::{BUCKETS, Bucket, ROWS, ROWS_PER_ZONE};
use super::node::{Node, NodeId, Nodes};

pub(super) struct FreeIndex {
    /// A bit for each row that has a block.
    rows: u64,
    /// For each row, a bit for each bucket that has a block.
    columns: [u32; ROWS],
    /// Boxed, since a thread with a small stack must be able to make a heap.
    heads: Box<[NodeId; BUCKETS]>,
    /// The sum of the measures that are known.
    measured: u64,
}

impl FreeIndex {
    pub(super) fn new() -> Self {
        Self {
            rows: 0,
            columns: [0; ROWS],
            heads: (vec![NodeId::END; BUCKETS].try_into()).expect("one for each bucket"),
            measured: 0,
        }
    }

    /// A block of at least `size` bytes, in constant time. Of the bucket that holds both smaller
    /// and larger blocks it tries only the one freed last.
    #[inline]
    pub(super) fn find(&self, nodes: &Nodes, zone: Zone, size: u64) -> Option<NodeId> {
        let bucket = Bucket::of(zone, size);
        let head = self.heads[bucket.index()];
        if nodes[head].size >= size {
            return Some(head);
        }
        Some(self.heads[self.next_in_use(bucket)?.index()])
    }

    /// Every block in the bucket of `size` and in the later ones, smallest bucket first.
    pub(super) fn blocks_from<'a>(
        &'a self,
        nodes: &'a Nodes,
        zone: Zone,
        size: u64,
    ) -> impl Iterator<Item = (NodeId, &'a Node)> {
        std::iter::successors(Some(Bucket::of(zone, size)), |&bucket| {
            self.next_in_use(bucket)
        })
        .flat_map(|bucket| nodes.list(self.heads[bucket.index()]))
    }

    /// The same blocks, largest bucket first.
    pub(super) fn blocks_down_to<'a>(
        &'a self,
        nodes: &'a Nodes,
        zone: Zone,
        size: u64,
    ) -> impl Iterator<Item = (NodeId, &'a Node)> {
        (self.buckets_down_to(zone, size)).flat_map(|bucket| nodes.list(self.heads[bucket.index()]))
    }

    /// The sum of `measure` over the blocks in the bucket of `size` and in the later ones.
    pub(super) fn measure(
        &mut self,
        nodes: &mut [Node],
        size: u64,
        measure: impl Fn(Range<u64>) -> u32,
    ) -> u64 {
        let mut added = 0;
        for bucket in (Zone::ALL.into_iter()).flat_map(|zone| self.buckets_down_to(zone, size)) {
            let mut id = self.heads[bucket.index()];
            while id != NodeId::END && nodes[id].label == 0 {
                let value = measure(nodes[id].range());
                added += u64::from(value);
                (nodes[id].label, id) = (value << 1 | 1, nodes[id].list_next);
            }
        }
        self.measured += added;
        self.measured
    }

    #[inline]
    pub(super) fn insert(&mut self, nodes: &mut [Node], id: NodeId) {
        let bucket = Bucket::of(nodes[id].zone, nodes[id].size);
        self.link(nodes, id, bucket);
    }

    #[inline]
    pub(super) fn remove(&mut self, nodes: &mut [Node], id: NodeId) {
        let Node {
            list_previous,
            list_next,
            bucket,
            ..
        } = nodes[id];
        self.measured -= u64::from(nodes[id].label >> 1);
        nodes[list_next].list_previous = list_previous;
        if list_previous != NodeId::END {
            nodes[list_previous].list_next = list_next;
            return;
        }
        self.heads[bucket.index()] = list_next;
        let columns = &mut self.columns[bucket.row()];
        *columns &= !(u32::from(list_next == NodeId::END) << bucket.column());
        self.rows &= !(u64::from(*columns == 0) << bucket.row());
    }

    /// Files a block anew after its size has changed.
    #[inline(always)]
    pub(super) fn resized(&mut self, nodes: &mut [Node], id: NodeId) {
        let bucket = Bucket::of(nodes[id].zone, nodes[id].size);
        let node = &nodes[id];
        if (bucket != node.bucket) | (node.list_previous != NodeId::END) | (node.label != 0) {
            self.remove(nodes, id);
            self.link(nodes, id, bucket);
        }
    }

    #[inline]
    fn link(&mut self, nodes: &mut [Node], id: NodeId, bucket: Bucket) {
        let next = std::mem::replace(&mut self.heads[bucket.index()], id);
        let node = &mut nodes[id];
        (node.bucket, node.label) = (bucket, 0);
        node.list_previous = NodeId::END;
        node.list_next = next;
        nodes[next].list_previous = id;
        self.columns[bucket.row()] |= 1 << bucket.column();
        self.rows |= 1 << bucket.row();
    }

    /// The buckets of `zone` that have a block, from the last down to that of `size`.
    fn buckets_down_to(&self, zone: Zone, size: u64) -> impl Iterator<Item = Bucket> {
        let least = Bucket::of(zone, size);
        let rows = set_bits(self.rows & zone_rows(least.row()));
        let in_row = |row: usize| {
            set_bits(self.columns[row].into()).map(move |column| Bucket::at(row, column))
        };
        (rows.flat_map(in_row)).take_while(move |&bucket| bucket >= least)
    }

    /// The first bucket after `bucket`, in the same zone, that has a block.
    #[inline]
    fn next_in_use(&self, bucket: Bucket) -> Option<Bucket> {
        let row = bucket.row();
        let later_columns = self.columns[row] & (!1 << bucket.column());
        if later_columns != 0 {
            return Some(Bucket::at(row, later_columns.trailing_zeros() as usize));
        }
        let later_rows = self.rows & zone_rows(row) & (!1 << row);
        (later_rows != 0).then(|| {
            let row = later_rows.trailing_zeros() as usize;
            Bucket::at(row, self.columns[row].trailing_zeros() as usize)
        })
    }

    /// Checks lists and bitmaps against each other, and returns the number of blocks.
    #[cfg(test)]
    pub(super) fn check(&self, nodes: &Nodes) -> usize {
        let (mut count, mut measured) = (0, 0);
        for row in 0..ROWS {
            assert_eq!(self.rows >> row & 1 == 1, self.columns[row] != 0);
            for column in 0..super::bucket::COLUMNS {
                let bucket = Bucket::at(row, column);
                let head = self.heads[bucket.index()];
                assert_eq!(self.columns[row] >> column & 1 == 1, head != NodeId::END);
                if head == NodeId::END {
                    continue;
                }
                let mut previous = NodeId::END;
                for (id, node) in nodes.list(head) {
                    assert_eq!(node.state, super::node::State::Free);
                    assert_eq!(node.list_previous, previous);
                    assert_eq!(node.bucket, bucket);
                    assert_eq!(Bucket::of(node.zone, node.size), bucket);
                    let is_after_measured = previous != NodeId::END && nodes[previous].label != 0;
                    assert!(node.label != 0 || !is_after_measured);
                    measured += u64::from(node.label >> 1);
                    previous = id;
                    count += 1;
                }
            }
        }
        assert_eq!(self.measured, measured);
        count
    }
}

/// A bit for each row of the zone that has `row`.
#[inline]
fn zone_rows(row: usize) -> u64 {
    u64::from(u32::MAX) << (row / ROWS_PER_ZONE * ROWS_PER_ZONE)
}

/// Their positions, the highest first.
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let highest = bits.checked_ilog2()?;
        bits ^= 1 << highest;
        Some(highest as usize)
    })
}
