//! Cuts ranges of addresses into blocks, and merges them again.
//!
//! The heap knows no driver, page or stream, and never touches the memory that it manages.
//!
//! ```text
//!  by address   [ gap ][ live ][ free ][ live ][ held ][  gap  ][ free ][ gap ]
//!                         |       |       |                        |
//!  LiveIndex  (hash) -----+-------|-------+                        |
//!  FreeIndex  (size buckets) -----+--------------------------------+
//! ```

mod bucket;
mod extent;
mod free_index;
mod live_index;
mod node;
mod recent;
mod resize;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use free_index::FreeIndex;
use live_index::LiveIndex;
use node::{Node, NodeId, Nodes, State};
use recent::RecentFrees;

/// Every block starts and ends on a multiple of this, which bounds the waste of one block.
pub(crate) const ALIGNMENT: u64 = 512;
/// The most bytes that a heap, and so one block, may have: 16 TiB.
pub(crate) const MAX_BYTES: u64 = 1 << 44;
/// The largest request that the small zone serves.
pub(crate) const MAX_SMALL: u64 = 1 << 20;

/// Small blocks live apart, so that one of them never splits the room that a large one needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
}

impl Zone {
    pub(crate) const ALL: [Self; 2] = [Self::Small, Self::Large];
}

/// What a caller asks for: between 1 and [`MAX_BYTES`] bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    bytes: u64,
    label: u32,
}

impl Request {
    /// `label` stays with the block; the heap gives it no meaning.
    #[inline]
    pub(crate) fn new(bytes: u64, label: u32) -> Option<Self> {
        (1..=MAX_BYTES)
            .contains(&bytes)
            .then_some(Self { bytes, label })
    }

    #[inline]
    pub(crate) fn requested(self) -> u64 {
        self.bytes
    }

    /// The size of the block that it gets.
    #[inline]
    pub(crate) fn size(self) -> u64 {
        (self.bytes + ALIGNMENT - 1) & !(ALIGNMENT - 1)
    }

    /// The block that it gets at `address`.
    #[inline]
    pub(crate) fn at(self, address: u64) -> Block {
        Block {
            address,
            size: self.size(),
            requested: self.bytes,
            label: self.label,
        }
    }

    #[inline]
    pub(crate) fn zone(self) -> Zone {
        if self.bytes <= MAX_SMALL {
            Zone::Small
        } else {
            Zone::Large
        }
    }
}

/// A block that is, or just was, in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) requested: u64,
    pub(crate) label: u32,
}

impl Block {
    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        self.range().contains(&address)
    }
}

/// A block that can be handed out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FreeBlock {
    pub(crate) range: Range<u64>,
    pub(crate) zone: Zone,
    /// The latest epoch in which any of its bytes were freed.
    pub(crate) epoch: u64,
}

/// The only way to free a block that no longer answers to its address; it cannot be freed twice.
#[derive(Debug)]
#[must_use = "the block stays out of use until it is released"]
pub(crate) struct Held(NodeId);

pub(crate) struct Heap {
    /// Tile the whole address space. No two free neighbours share a zone.
    nodes: Nodes,
    free: FreeIndex,
    live: LiveIndex,
    /// The gap nodes, by their first address.
    gaps: BTreeMap<u64, NodeId>,
    /// The end of the range that was taken in last.
    latest_end: u64,
    recent: RecentFrees,
    bytes: u64,
}

impl Heap {
    /// A heap with nothing to hand out.
    pub(crate) fn new() -> Self {
        let mut nodes = Nodes::new();
        let everything = Node::new(State::Gap, Zone::Large, 0..u64::MAX);
        let gap = nodes.insert_below(NodeId::END, everything);
        Self {
            nodes,
            free: FreeIndex::new(),
            live: LiveIndex::new(),
            gaps: BTreeMap::from([(0, gap)]),
            latest_end: 0,
            recent: RecentFrees::default(),
            bytes: 0,
        }
    }

    /// The bytes that it manages, in use or not.
    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Constant time. It may overlook a free block that is within 1/32 of the request.
    #[inline]
    pub(crate) fn allocate(&mut self, request: Request) -> Option<Block> {
        let id = self
            .free
            .find(&self.nodes, request.zone(), request.size())?;
        Some(self.hand_out(id, request))
    }

    /// Overlooks no free block of `zone` whose epoch is at most `epoch`. Linear at worst.
    pub(crate) fn allocate_thoroughly(
        &mut self,
        request: Request,
        zone: Zone,
        epoch: u64,
    ) -> Option<Block> {
        let (id, _) = self
            .free
            .blocks_from(&self.nodes, zone, request.size())
            .find(|(_, node)| node.size >= request.size() && node.stamp <= epoch)?;
        Some(self.hand_out(id, request))
    }

    /// Begins to free the live block that starts at `address`, if there is one. Constant time.
    #[inline]
    pub(crate) fn hold(&mut self, address: u64) -> Option<Held> {
        let id = self.live.remove(&mut self.nodes, address)?;
        self.nodes[id].state = State::Held;
        Some(Held(id))
    }

    #[inline]
    pub(crate) fn block(&self, held: &Held) -> Block {
        Block::from(&self.nodes[held.0])
    }

    /// Makes a held block free as of `epoch`, and merges it with its neighbours. Constant time.
    #[inline]
    pub(crate) fn release(&mut self, block: Held, epoch: u64) {
        self.release_cautiously(block, epoch, epoch);
    }

    /// The same, where the work after `sure_epoch` can be [given up on](Self::give_up_on).
    #[inline]
    pub(crate) fn release_cautiously(&mut self, Held(id): Held, epoch: u64, sure_epoch: u64) {
        let (nodes, free) = (&mut *self.nodes, &mut self.free);
        let Node {
            below, above, zone, ..
        } = nodes[id];
        nodes[id].stamp = epoch;
        if zone == Zone::Large {
            self.recent.push(nodes[id].range(), epoch, sure_epoch);
        }
        // A free neighbour absorbs the block, since it often stays in its bucket.
        let survivor = if nodes[above].is_free_in(zone) {
            absorb(nodes, above, id);
            if nodes[below].is_free_in(zone) {
                free.remove(nodes, below);
                absorb(nodes, above, below);
            }
            above
        } else if nodes[below].is_free_in(zone) {
            absorb(nodes, below, id);
            below
        } else {
            nodes[id].state = State::Free;
            free.insert(nodes, id);
            return;
        };
        free.resized(nodes, survivor);
    }

    /// Cuts a held block in two at `address`, which must lie strictly within it.
    pub(crate) fn split(&mut self, Held(id): Held, address: u64) -> (Held, Held) {
        let whole = self.nodes[id];
        self.nodes[id].size = address - whole.address;
        let upper = Node::new(State::Held, whole.zone, address..whole.range().end);
        (Held(id), Held(self.nodes.insert_below(whole.above, upper)))
    }

    /// The live block that `address` lies in. Linear, unless the block starts there.
    pub(crate) fn live_block_at(&self, address: u64) -> Option<Block> {
        let starting = self.live.get(&self.nodes, address).map(Block::from);
        starting.or_else(|| self.live_blocks().find(|block| block.contains(address)))
    }

    /// The epochs of `parts` of large free blocks, which may be earlier than those of the blocks.
    /// The parts must be disjoint and ascending.
    pub(crate) fn epochs_of(&self, parts: &[Range<u64>]) -> Vec<u64> {
        self.recent.epochs(parts)
    }

    /// Has [`Self::epochs_of`] leave out the work up to `epoch` that was only a precaution.
    pub(crate) fn give_up_on(&mut self, epoch: u64) {
        self.recent.give_up_on(epoch);
    }

    /// The live blocks, in address order.
    pub(crate) fn live_blocks(&self) -> impl Iterator<Item = Block> {
        self.nodes
            .in_address_order()
            .filter(|(_, node)| node.state == State::Live)
            .map(|(_, node)| Block::from(node))
    }

    /// The sum of `measure` over the free blocks, which visits only those that have changed since
    /// the last call. Its values must be under 2^31, and 0 for a block of less than `size` bytes.
    pub(crate) fn measure_free_blocks(
        &mut self,
        size: u64,
        measure: impl Fn(Range<u64>) -> u32,
    ) -> u64 {
        self.free.measure(&mut self.nodes, size, measure)
    }

    /// The free blocks of at least `size` bytes. In each zone, the larger ones come first.
    pub(crate) fn free_blocks(&self, size: u64) -> impl Iterator<Item = FreeBlock> {
        self.free_nodes(size).map(|(_, node)| FreeBlock::from(node))
    }

    /// Sets the epoch of every free block to 0.
    pub(crate) fn clear_epochs(&mut self) {
        self.recent = RecentFrees::default();
        let ids: Vec<_> = self.free_nodes(0).map(|(id, _)| id).collect();
        for id in ids {
            self.nodes[id].stamp = 0;
        }
    }

    fn free_nodes(&self, size: u64) -> impl Iterator<Item = (NodeId, &Node)> {
        Zone::ALL
            .into_iter()
            .flat_map(move |zone| self.free.blocks_down_to(&self.nodes, zone, size))
            .filter(move |(_, node)| node.size >= size)
    }

    /// Makes the start of the free block `id` live.
    #[inline(always)]
    fn hand_out(&mut self, id: NodeId, request: Request) -> Block {
        let (nodes, size) = (self.nodes.with_spare(), request.size());
        let source = &mut nodes[id];
        let (address, zone) = (source.address, source.zone);
        let live = if source.size == size {
            source.state = State::Live;
            self.free.remove(nodes, id);
            id
        } else {
            source.address += size;
            source.size -= size;
            self.free.resized(nodes, id);
            let front = Node::new(State::Live, zone, address..address + size);
            node::insert_below(nodes, id, front)
        };
        (nodes[live].stamp, nodes[live].label) = (request.bytes, request.label);
        self.live.insert(nodes, live);
        request.at(address)
    }
}

/// Extends `survivor` over its neighbour `victim`, which must be in no index.
#[inline(always)]
fn absorb(nodes: &mut [Node], survivor: NodeId, victim: NodeId) {
    let gone = nodes[victim];
    node::remove(nodes, victim);
    let node = &mut nodes[survivor];
    node.address = node.address.min(gone.address);
    node.size += gone.size;
    node.stamp = node.stamp.max(gone.stamp);
}

impl From<&Node> for Block {
    #[inline]
    fn from(node: &Node) -> Self {
        Self {
            address: node.address,
            size: node.size,
            requested: node.stamp,
            label: node.label,
        }
    }
}

impl From<&Node> for FreeBlock {
    fn from(node: &Node) -> Self {
        Self {
            range: node.range(),
            zone: node.zone,
            epoch: node.stamp,
        }
    }
}
