//! Block records, kept off the device in one vector and linked by index.

use std::ops::{Index, IndexMut, Range};

use super::Zone;
use super::bucket::Bucket;

/// The position of a [`Node`] in [`Nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NodeId(u32);

impl NodeId {
    /// Ends every list. It names a real node, so a link can be followed or set without a test.
    pub(super) const END: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Free,
    Live,
    /// Neither free nor findable by address: somebody has its [`super::Held`].
    Held,
    /// Addresses that are not part of the heap.
    Gap,
    /// No addresses at all: keeps its neighbours from merging.
    Wall,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub(super) address: u64,
    pub(super) size: u64,
    /// Free: the latest epoch in which any of its bytes were freed. Otherwise: bytes requested.
    pub(super) stamp: u64,
    pub(super) below: NodeId,
    pub(super) above: NodeId,
    /// Free: the previous node of its bucket.
    pub(super) list_previous: NodeId,
    /// The next node of its bucket (free), its hash chain (live) or the spare list.
    pub(super) list_next: NodeId,
    pub(super) label: u32,
    pub(super) bucket: Bucket,
    pub(super) state: State,
    pub(super) zone: Zone,
}

impl Node {
    pub(super) fn new(state: State, zone: Zone, range: Range<u64>) -> Self {
        Self {
            address: range.start,
            size: range.end - range.start,
            stamp: 0,
            below: NodeId::END,
            above: NodeId::END,
            list_previous: NodeId::END,
            list_next: NodeId::END,
            label: 0,
            bucket: Bucket::default(),
            state,
            zone,
        }
    }

    #[inline]
    pub(super) fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }

    #[inline]
    pub(super) fn is_free_in(&self, zone: Zone) -> bool {
        (self.state == State::Free) & (self.zone == zone)
    }
}

/// Every node, on a ring in address order that starts and ends at [`NodeId::END`].
pub(super) struct Nodes {
    nodes: Vec<Node>,
    spare: NodeId,
}

impl Nodes {
    pub(super) fn new() -> Self {
        Self {
            nodes: vec![Node::new(State::Wall, Zone::Large, 0..0)],
            spare: NodeId::END,
        }
    }

    /// Puts `node` on the ring just below `above`.
    #[inline]
    pub(super) fn insert_below(&mut self, above: NodeId, node: Node) -> NodeId {
        if self.spare == NodeId::END {
            self.add_spare();
        }
        let id = self.spare;
        let below = std::mem::replace(&mut self[above].below, id);
        self[below].above = id;
        self.spare = self[id].list_next;
        self[id] = Node {
            below,
            above,
            ..node
        };
        id
    }

    #[inline]
    pub(super) fn remove(&mut self, id: NodeId) {
        let Node { below, above, .. } = self[id];
        self[id].list_next = std::mem::replace(&mut self.spare, id);
        self[below].above = above;
        self[above].below = below;
    }

    pub(super) fn in_address_order(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.follow(self[NodeId::END].above, |node| node.above)
    }

    /// A bucket or a hash chain, from `first` on.
    pub(super) fn list(&self, first: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        self.follow(first, |node| node.list_next)
    }

    fn follow(
        &self,
        mut id: NodeId,
        link: impl Fn(&Node) -> NodeId,
    ) -> impl Iterator<Item = (NodeId, &Node)> {
        std::iter::from_fn(move || {
            let current = (id != NodeId::END).then(|| (id, &self[id]))?;
            id = link(current.1);
            Some(current)
        })
    }

    #[cold]
    fn add_spare(&mut self) {
        let count = self.nodes.len();
        if count == self.nodes.capacity() {
            // Doubling would put the worst case past 128 bytes a live block.
            self.nodes.reserve_exact(count / 4 + 64);
        }
        self.spare = NodeId(u32::try_from(count).expect("a heap has fewer than 2^32 blocks"));
        self.nodes.push(Node::new(State::Wall, Zone::Large, 0..0));
    }
}

impl Index<NodeId> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl IndexMut<NodeId> for Nodes {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }
}
