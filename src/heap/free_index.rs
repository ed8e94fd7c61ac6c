//! Free blocks by size: a list for each bucket, under two levels of bitmaps.

use super::Zone;
use super::bucket::{BUCKETS, Bucket, ROWS, ROWS_PER_ZONE};
use super::node::{Node, NodeId, Nodes};

pub(super) struct FreeIndex {
    /// A bit for each row that has a block.
    rows: u64,
    /// For each row, a bit for each bucket that has a block.
    columns: [u32; ROWS],
    heads: [NodeId; BUCKETS],
}

impl FreeIndex {
    pub(super) fn new() -> Self {
        Self {
            rows: 0,
            columns: [0; ROWS],
            heads: [NodeId::END; BUCKETS],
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
        if bucket != nodes[id].bucket {
            self.remove(nodes, id);
            self.link(nodes, id, bucket);
        }
    }

    #[inline]
    fn link(&mut self, nodes: &mut [Node], id: NodeId, bucket: Bucket) {
        let next = std::mem::replace(&mut self.heads[bucket.index()], id);
        let node = &mut nodes[id];
        node.bucket = bucket;
        node.list_previous = NodeId::END;
        node.list_next = next;
        nodes[next].list_previous = id;
        self.columns[bucket.row()] |= 1 << bucket.column();
        self.rows |= 1 << bucket.row();
    }

    /// The first bucket after `bucket`, in the same zone, that has a block.
    #[inline]
    fn next_in_use(&self, bucket: Bucket) -> Option<Bucket> {
        let row = bucket.row();
        let later_columns = self.columns[row] & (!1 << bucket.column());
        if later_columns != 0 {
            return Some(Bucket::at(row, later_columns.trailing_zeros() as usize));
        }
        let zone_rows = u64::from(u32::MAX) << (row / ROWS_PER_ZONE * ROWS_PER_ZONE);
        let later_rows = self.rows & zone_rows & (!1 << row);
        (later_rows != 0).then(|| {
            let row = later_rows.trailing_zeros() as usize;
            Bucket::at(row, self.columns[row].trailing_zeros() as usize)
        })
    }

    /// Checks lists and bitmaps against each other, and returns the number of blocks.
    #[cfg(test)]
    pub(super) fn check(&self, nodes: &Nodes) -> usize {
        let mut count = 0;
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
                    previous = id;
                    count += 1;
                }
            }
        }
        count
    }
}
