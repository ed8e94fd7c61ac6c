//! Changes the size of a block without moving it.

use super::node::{Node, State};
use super::{Block, Heap, Held, Request, Zone};

impl Heap {
    /// Makes the live block at `address` serve `request`, if that is of its zone and the bytes
    /// after it are free. What it gives up is free as of `epoch`. Returns the block as it was and
    /// as it is. Constant time.
    pub(crate) fn resize(
        &mut self,
        address: u64,
        request: Request,
        epoch: u64,
    ) -> Option<(Block, Block)> {
        let id = self.live.remove(&mut self.nodes, address)?;
        let (old, size) = (self.nodes[id], request.size());
        let next = self.nodes[old.above];
        let room = old.size
            + if next.is_free_in(old.zone) {
                next.size
            } else {
                0
            };
        if request.zone() != old.zone || size > room {
            self.live.insert(&mut self.nodes, id);
            return None;
        }

        if size < old.size {
            let tail = Node::new(State::Held, old.zone, address + size..old.range().end);
            let tail = self.nodes.insert_below(old.above, tail);
            self.release(Held(tail), epoch);
        } else if size > old.size && size < room {
            self.nodes[old.above].address = address + size;
            self.nodes[old.above].size = room - size;
            self.free.resized(&mut self.nodes, old.above);
        } else if size > old.size {
            self.free.remove(&mut self.nodes, old.above);
            self.nodes.remove(old.above);
        }
        let node = &mut self.nodes[id];
        (node.size, node.stamp, node.label) = (size, request.bytes, request.label);
        self.live.insert(&mut self.nodes, id);
        Some((Block::from(&old), Block::from(&self.nodes[id])))
    }

    /// Where the heap ends after the live block of `zone` at `address`, if only free bytes of that
    /// zone lie between.
    pub(crate) fn open_end(&self, address: u64, zone: Zone) -> Option<u64> {
        let (&end, &gap) = self.gaps.range(address..).next()?;
        let mut last = &self.nodes[self.nodes[gap].below];
        if last.is_free_in(zone) {
            last = &self.nodes[last.below];
        }
        (last.state == State::Live && last.zone == zone && last.address == address).then_some(end)
    }
}
