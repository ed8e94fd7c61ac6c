//! Changes which addresses a heap manages.

use std::ops::Range;

use super::node::{Node, NodeId, State};
use super::{Block, FreeBlock, Heap, Held, MAX_BYTES, Zone};

impl Heap {
    /// Takes in `range`, which it must not manage yet, as free since `epoch`.
    pub(crate) fn add(&mut self, zone: Zone, range: Range<u64>, epoch: u64) {
        let id = self.fill_gap(zone, range);
        self.release(Held(id), epoch);
    }

    /// Like [`Self::add`], for memory that no block may share with its neighbours. A heap gets
    /// all of its ranges this way or none, and gives each back whole.
    pub(crate) fn add_apart(&mut self, zone: Zone, range: Range<u64>, epoch: u64) {
        let wall = Node::new(State::Wall, zone, range.start..range.start);
        let id = self.fill_gap(zone, range);
        self.nodes.insert_below(id, wall);
        self.release(Held(id), epoch);
    }

    /// Takes in `block`, whose addresses it must not manage yet, as live.
    pub(crate) fn add_live(&mut self, zone: Zone, block: &Block) {
        let id = self.fill_gap(zone, block.address..block.address + block.size);
        let node = &mut self.nodes[id];
        (node.state, node.stamp, node.label) = (State::Live, block.requested, block.label);
        self.live.insert(&mut self.nodes, id);
    }

    /// Gives up `ranges`, which must be free, disjoint and in ascending order.
    pub(crate) fn withdraw(&mut self, ranges: &[Range<u64>]) {
        let Some(shortest) = ranges.iter().map(|range| range.end - range.start).min() else {
            return;
        };
        let within = |block: Range<u64>| {
            let first = ranges.partition_point(|range| range.start < block.start);
            &ranges[first..first + ranges[first..].partition_point(|range| range.end <= block.end)]
        };
        let (mut sources, mut found) = (Vec::new(), 0);
        for (id, node) in self.free_nodes(shortest) {
            let own = within(node.range());
            sources.extend((!own.is_empty()).then_some((id, own)));
            found += own.len();
            if found == ranges.len() {
                break;
            }
        }
        assert_eq!(found, ranges.len(), "only free memory can be withdrawn");

        for (id, ranges) in sources {
            for row in ranges.chunk_by(|below, above| below.end == above.start) {
                self.open_gap(id, row[0].start..row[row.len() - 1].end);
            }
        }
    }

    /// For each row of blocks of `zone` that ends at a gap, the free bytes at its end: none, if its
    /// last block is in use. It looks at `count` gaps on each side of the latest addition.
    pub(crate) fn ends(&self, zone: Zone, count: usize) -> impl Iterator<Item = FreeBlock> {
        let below = self.gaps.range(..self.latest_end).rev().take(count);
        let above = self.gaps.range(self.latest_end..).take(count);
        below.chain(above).filter_map(move |(&end, &gap)| {
            let last = &self.nodes[self.nodes[gap].below];
            match last.state {
                _ if last.zone != zone => None,
                State::Free => Some(FreeBlock::from(last)),
                State::Live | State::Held => Some(FreeBlock {
                    range: end..end,
                    zone,
                    epoch: 0,
                }),
                State::Gap | State::Wall => None,
            }
        })
    }

    /// Replaces part of a gap with a held block.
    fn fill_gap(&mut self, zone: Zone, range: Range<u64>) -> NodeId {
        let (_, &gap) = self
            .gaps
            .range(..=range.start)
            .next_back()
            .expect("address 0 is never managed");
        let whole = self.nodes[gap].range();
        assert!(range.end <= whole.end, "the heap has {range:x?} already");
        self.bytes += range.end - range.start;
        debug_assert!(self.bytes <= MAX_BYTES);
        self.latest_end = range.end;

        self.gaps.remove(&whole.start);
        self.insert_gap(gap, whole.start..range.start);
        let block = Node::new(State::Held, zone, range.clone());
        let id = self.nodes.insert_below(gap, block);
        self.insert_gap(gap, range.end..whole.end);
        self.nodes.remove(gap);
        id
    }

    /// Replaces part of the free block `id` with a gap. What lies above it keeps that id.
    fn open_gap(&mut self, id: NodeId, range: Range<u64>) {
        let source = self.nodes[id];
        self.bytes -= range.end - range.start;
        let mut gap = range.clone();

        if source.address < range.start {
            let lower = Node {
                size: range.start - source.address,
                ..source
            };
            let lower = self.nodes.insert_below(id, lower);
            self.free.insert(&mut self.nodes, lower);
        } else {
            if self.nodes[source.below].state == State::Wall {
                self.nodes.remove(source.below);
            }
            if let Some(lower) = self.take_gap(self.nodes[id].below) {
                gap.start = lower.start;
            }
        }

        if range.end < source.range().end {
            self.nodes[id].address = range.end;
            self.nodes[id].size = source.range().end - range.end;
            self.free.resized(&mut self.nodes, id);
            self.insert_gap(id, gap);
        } else {
            if let Some(upper) = self.take_gap(source.above) {
                gap.end = upper.end;
            }
            self.insert_gap(id, gap);
            self.free.remove(&mut self.nodes, id);
            self.nodes.remove(id);
        }
    }

    fn insert_gap(&mut self, above: NodeId, range: Range<u64>) {
        if !range.is_empty() {
            let gap = Node::new(State::Gap, Zone::Large, range);
            self.gaps
                .insert(gap.address, self.nodes.insert_below(above, gap));
        }
    }

    /// Removes `id` if it is a gap.
    fn take_gap(&mut self, id: NodeId) -> Option<Range<u64>> {
        let node = self.nodes[id];
        (node.state == State::Gap).then(|| {
            self.gaps.remove(&node.address);
            self.nodes.remove(id);
            node.range()
        })
    }
}
