//! Live blocks by address: a hash table whose chains run through the nodes themselves.
//!
//! The driver's free call gives only an address. A general map would store it a second time,
//! leave tombstones, and rehash (so allocate) under a steady load.

use super::node::{Node, NodeId, Nodes};

const INITIAL_SLOTS: usize = 256;

pub(super) struct LiveIndex {
    /// A power of two of them, and at least twice `count`.
    slots: Vec<NodeId>,
    /// Turns a 64-bit hash into a slot.
    shift: u32,
    count: usize,
}

impl LiveIndex {
    pub(super) fn new() -> Self {
        Self::with_slots(INITIAL_SLOTS)
    }

    fn with_slots(slots: usize) -> Self {
        Self {
            slots: vec![NodeId::END; slots],
            shift: u64::BITS - slots.ilog2(),
            count: 0,
        }
    }

    #[inline]
    pub(super) fn insert(&mut self, nodes: &mut [Node], id: NodeId) {
        if self.count * 2 >= self.slots.len() {
            self.grow(nodes);
        }
        let node = &mut nodes[id];
        let slot = self.slot(node.address);
        node.list_next = std::mem::replace(&mut self.slots[slot], id);
        self.count += 1;
    }

    #[inline]
    pub(super) fn remove(&mut self, nodes: &mut [Node], address: u64) -> Option<NodeId> {
        let slot = self.slot(address);
        let (mut previous, mut id) = (NodeId::END, self.slots[slot]);
        while id != NodeId::END && nodes[id].address != address {
            (previous, id) = (id, nodes[id].list_next);
        }
        if id == NodeId::END {
            return None;
        }
        let next = nodes[id].list_next;
        if previous == NodeId::END {
            self.slots[slot] = next;
        } else {
            nodes[previous].list_next = next;
        }
        self.count -= 1;
        Some(id)
    }

    pub(super) fn get<'a>(&self, nodes: &'a Nodes, address: u64) -> Option<&'a Node> {
        let mut chain = nodes.list(self.slots[self.slot(address)]);
        chain.find_map(|(_, node)| (node.address == address).then_some(node))
    }

    /// Fibonacci hashing: addresses differ mostly in their middle bits.
    #[inline]
    fn slot(&self, address: u64) -> usize {
        ((address / super::ALIGNMENT).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize
    }

    #[cold]
    fn grow(&mut self, nodes: &mut [Node]) {
        let old = std::mem::replace(self, Self::with_slots(self.slots.len() * 2));
        for mut id in old.slots {
            while id != NodeId::END {
                let next = nodes[id].list_next;
                self.insert(nodes, id);
                id = next;
            }
        }
    }

    /// Checks every chain, and returns the number of blocks.
    #[cfg(test)]
    pub(super) fn check(&self, nodes: &Nodes) -> usize {
        let mut count = 0;
        for (slot, &head) in self.slots.iter().enumerate() {
            for (_, node) in nodes.list(head) {
                assert_eq!(node.state, super::node::State::Live);
                assert_eq!(self.slot(node.address), slot);
                count += 1;
            }
        }
        assert_eq!(count, self.count);
        count
    }
}
