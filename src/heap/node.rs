//! Block records, kept off the device in one vector and linked by index.

use std::ops::{Deref, DerefMut, Index, IndexMut, Range};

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
    /// Free: 0 until it is measured, and then twice its measure plus 1. Otherwise: the request's.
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
///
/// The hit path works on the slice, whose address and length then stay in registers.
pub(super) struct Nodes(Vec<Node>);

/// Puts `node` on the ring just below `above`. There must be a [spare](Nodes::with_spare).
#[inline(always)]
pub(super) fn insert_below(nodes: &mut [Node], above: NodeId, node: Node) -> NodeId {
    let id = nodes[NodeId::END].list_next;
    let below = std::mem::replace(&mut nodes[above].below, id);
    nodes[below].above = id;
    nodes[NodeId::END].list_next = nodes[id].list_next;
    nodes[id] = Node {
        below,
        above,
        ..node
    };
    id
}

/// Takes a node off the ring, and makes it a spare.
#[inline(always)]
pub(super) fn remove(nodes: &mut [Node], id: NodeId) {
    let Node { below, above, .. } = nodes[id];
    nodes[id].list_next = std::mem::replace(&mut nodes[NodeId::END].list_next, id);
    nodes[below].above = above;
    nodes[above].below = below;
}

impl Nodes {
    pub(super) fn new() -> Self {
        Self(vec![Node::new(State::Wall, Zone::Large, 0..0)])
    }

    /// The nodes, with at least one on the spare list, which starts at [`NodeId::END`].
    #[inline(always)]
    pub(super) fn with_spare(&mut self) -> &mut [Node] {
        if self[NodeId::END].list_next == NodeId::END {
            self.add_spare();
        }
        self
    }

    pub(super) fn insert_below(&mut self, above: NodeId, node: Node) -> NodeId {
        insert_below(self.with_spare(), above, node)
    }

    pub(super) fn remove(&mut self, id: NodeId) {
        remove(self, id);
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
        let count = self.0.len();
        if count == self.0.capacity() {
            // Doubling would put the worst case past 128 bytes a live block.
            self.0.reserve_exact(count / 4 + 64);
        }
        let id = u32::try_from(count).expect("a heap has fewer than 2^32 blocks");
        self.0.push(Node::new(State::Wall, Zone::Large, 0..0));
        self[NodeId::END].list_next = NodeId(id);
    }
}

impl Deref for Nodes {
    type Target = [Node];

    #[inline]
    fn deref(&self) -> &[Node] {
        &self.0
    }
}

impl DerefMut for Nodes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Node] {
        &mut self.0
    }
}

impl Index<NodeId> for [Node] {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self[id.0 as usize]
    }
}

impl IndexMut<NodeId> for [Node] {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self[id.0 as usize]
    }
}
