//! Captures, one at a time, and the graphs that they make.

use std::collections::BTreeSet;

use super::order::{Key, Work};
use super::{State, require};
use crate::program::{On, Step, card_of};

const GLOBAL: usize = 0;
const RELAXED: usize = 2;

#[derive(Clone)]
pub struct Capture {
    thread: usize,
    mode: usize,
    /// The stream that began it, then those that joined.
    streams: Vec<Key>,
    /// The stream that is behind all nodes so far, and so may take the next.
    head: Key,
    graph: Graph,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub context: usize,
    /// The blocks from outside that it uses.
    uses: BTreeSet<usize>,
    /// The blocks that it allocates and does not free.
    results: BTreeSet<usize>,
    bytes: u64,
    launches: Work,
    /// One of the blocks that it uses has ended, so it must not run again.
    is_stale: bool,
}

impl State {
    /// Whether the step may make a call that a graph would not repeat.
    pub(super) fn may_call_unsafely(&self, step: &Step) -> bool {
        let own = self.capture_modes[step.thread];
        self.capture.as_ref().is_none_or(|capture| {
            let is_apart = capture.thread != step.thread && [own, capture.mode] != [GLOBAL; 2];
            is_apart || own == RELAXED || capture.mode == RELAXED
        })
    }

    pub(super) fn is_capturing_in(&self, context: usize) -> bool {
        (self.capture.as_ref()).is_some_and(|capture| capture.graph.context == context)
    }

    /// Whether the step's work becomes a node of the capture.
    pub(super) fn is_captured(&self, step: &Step) -> bool {
        (self.capture.as_ref()).is_some_and(|capture| capture.head == Key::of(step))
    }

    pub(super) fn is_kept_by_capture(&self, key: Key) -> bool {
        self.capture.as_ref().is_some_and(|capture| {
            let context = capture.graph.context;
            let blocks_legacy = capture
                .streams
                .iter()
                .any(|own| self.streams[own].is_blocking);
            capture.streams.contains(&key) || (key == Key::Legacy { context } && blocks_legacy)
        })
    }

    pub(super) fn begin_capture(&mut self, step: &Step, mode: usize) -> Option<()> {
        require(self.capture.is_none() && !self.has_waiters && step.stream != On::Legacy)?;
        require(self.stream(step)?.context == step.context)?;
        self.capture = Some(Capture {
            thread: step.thread,
            mode,
            streams: vec![Key::of(step)],
            head: Key::of(step),
            graph: Graph {
                context: step.context,
                ..Graph::default()
            },
        });
        Some(())
    }

    pub(super) fn switch_capture(&mut self, step: &Step) -> Option<()> {
        require(step.stream != On::Legacy && self.stream(step)?.context == step.context)?;
        let capture = self.capture.as_mut()?;
        require(capture.graph.context == step.context && capture.thread == step.thread)?;
        capture.head = Key::of(step);
        capture.streams.push(capture.head);
        Some(())
    }

    pub(super) fn end_capture(&mut self, step: &Step, slot: usize) -> Option<()> {
        require(self.is_captured(step))?;
        let capture = self.capture.take()?;
        require(capture.head == capture.streams[0] && capture.thread == step.thread)?;
        require(self.graphs.insert(slot, capture.graph).is_none())
    }

    pub(super) fn capture_allocation(&mut self, slot: usize, bytes: u64) -> Option<()> {
        let graph = &mut self.capture.as_mut()?.graph;
        graph.results.insert(slot);
        graph.bytes += bytes;
        Some(())
    }

    pub(super) fn capture_free(&mut self, slot: usize) -> Option<()> {
        require(self.capture.as_mut()?.graph.results.remove(&slot))
    }

    pub(super) fn capture_touch(&mut self, slots: &[usize]) -> Option<()> {
        let graph = &mut self.capture.as_mut()?.graph;
        for slot in slots.iter().filter(|slot| !graph.results.contains(slot)) {
            require(!self.blocks[slot].is_of_graph)?;
            graph.uses.insert(*slot);
        }
        Some(())
    }

    /// Notes that a block ends, and says whether a graph will allocate it again.
    pub(super) fn keeps_for_next_launch(&mut self, slot: usize) -> Option<bool> {
        require((self.capture.as_ref()).is_none_or(|capture| !capture.graph.uses.contains(&slot)))?;
        for graph in self.graphs.values_mut() {
            graph.is_stale |= graph.uses.contains(&slot);
        }
        Some(
            self.graphs
                .values()
                .any(|graph| graph.results.contains(&slot)),
        )
    }

    pub(super) fn upload(&mut self, step: &Step, slot: usize) -> Option<()> {
        let graph = self.graphs.get(&slot)?.clone();
        require(!graph.is_stale && self.stream(step)?.context == graph.context)?;
        require(step.caller.is_program() || graph.bytes == 0)?;
        require(graph.bytes == 0 || self.room(card_of(graph.context), None) > 0)?;
        require(self.may_call_unsafely(step))?;
        self.order_behind(step, graph.launches).map(drop)
    }

    pub(super) fn launch(&mut self, step: &Step, slot: usize) -> Option<()> {
        self.upload(step, slot)?;
        let graph = self.graphs[&slot].clone();
        for result in &graph.results {
            let block = self.blocks.get_mut(result)?;
            require(!std::mem::replace(&mut block.is_live, true))?;
        }
        self.touch(step, &Vec::from_iter(&graph.uses | &graph.results))?;
        self.graphs.get_mut(&slot)?.launches = self.work_on(step)?;
        Some(())
    }

    pub(super) fn destroy_graph(&mut self, slot: usize) -> Option<()> {
        let graph = self.graphs.remove(&slot)?;
        (self.blocks).retain(|slot, block| block.is_live || !graph.results.contains(slot));
        Some(())
    }

    pub(super) fn trim_graphs(&mut self, card: usize) -> Option<()> {
        require(self.capture.is_none() && self.graphs.is_empty() && self.holds.is_empty())?;
        self.cards[card].graph_bytes = 0;
        require(self.blocks.values().all(|block| !block.is_of_graph))
    }
}
