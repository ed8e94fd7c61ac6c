//! Stream capture: its three modes, and the calls that it forbids.

use super::Driver;
use super::graph::Node;
use super::memo;
use super::memory::Origin;
use super::stream::{Key, Kind};
use super::thread::{self, THREAD};
use crate::protocol::Code;
use crate::support::clock::{Clock, Stamp};
use crate::support::table::Handle;
use crate::{Result, require, valid};

/// `CUstreamCaptureMode`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    pub fn new(value: u32) -> Result<Self> {
        let modes = [Self::Global, Self::ThreadLocal, Self::Relaxed];
        modes
            .get(value as usize)
            .copied()
            .ok_or(Code::INVALID_VALUE)
    }
}

/// A point in a capture: which one, and the nodes that come before it.
#[derive(Clone)]
pub struct Position {
    pub capture: u64,
    nodes: Clock,
}

pub struct Capture {
    pub id: u64,
    pub context: Handle,
    pub graph: Handle,
    pub is_valid: bool,
    /// Whether the caller brought the graph, and so keeps it if the capture fails.
    is_callers_graph: bool,
    mode: Mode,
    thread: u64,
    /// The stream that began the capture, then those that joined it.
    streams: Vec<Key>,
    has_blocking_stream: bool,
    /// All nodes, which the first stream must be behind at the end.
    nodes: Clock,
}

impl Capture {
    /// Whether work on the legacy stream of `context` would have to wait for captured work.
    pub fn blocks_legacy(&self, context: Handle) -> bool {
        self.context == context && self.has_blocking_stream
    }
}

impl Driver {
    /// Begins a capture into `graph`, or into a new one.
    pub fn begin_capture(&mut self, stream: Handle, mode: u32, graph: Option<Handle>) -> Result {
        let (key, mode) = (self.resolve(stream)?, Mode::new(mode)?);
        require(
            self.streams[key].kind != Kind::Legacy,
            Code::STREAM_CAPTURE_UNSUPPORTED,
        )?;
        require(!self.is_capturing(key), Code::ILLEGAL_STATE)?;
        valid(graph.is_none_or(|graph| self.graphs.get(graph).is_some()))?;
        let capture = Capture {
            id: self.new_id(),
            context: self.streams[key].context,
            graph: graph.unwrap_or_else(|| self.create_graph()),
            is_valid: true,
            is_callers_graph: graph.is_some(),
            mode,
            thread: thread::id(),
            streams: Vec::new(),
            has_blocking_stream: false,
            nodes: Clock::default(),
        };
        let position = Position {
            capture: capture.id,
            nodes: Clock::default(),
        };
        self.captures.insert(capture.id, capture);
        self.wait_captured(key, &position)
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let key = self.resolve(stream)?;
        let position = self.streams[key]
            .capture
            .clone()
            .ok_or(Code::ILLEGAL_STATE)?;
        self.refuse_captures(Code::STREAM_CAPTURE_UNMATCHED, |capture| {
            capture.id == position.capture && capture.streams[0] != key
        })?;
        let capture = &self.captures[&position.capture];
        let nodes = capture.nodes.stamps();
        let outcome = if capture.mode != Mode::Relaxed && capture.thread != thread::id() {
            Err(Code::STREAM_CAPTURE_WRONG_THREAD)
        } else if !capture.is_valid {
            Err(Code::STREAM_CAPTURE_INVALIDATED)
        } else if !nodes.iter().all(|&node| position.nodes.covers(node)) {
            Err(Code::STREAM_CAPTURE_UNJOINED)
        } else {
            Ok(capture.graph)
        };
        self.close_capture(position.capture, outcome.is_ok());
        outcome
    }

    fn close_capture(&mut self, id: u64, succeeded: bool) {
        let capture = self.captures.remove(&id).expect("a stream was in it");
        for stream in capture.streams {
            self.leave_capture(stream);
        }
        if !succeeded && !capture.is_callers_graph {
            self.destroy_graph(capture.graph)
                .expect("the capture owned it");
        }
    }

    /// Takes a stream that is ending out of its capture, which ends too if the stream began it.
    pub(super) fn abandon_capture(&mut self, key: Key) {
        let Some(Position { capture: id, .. }) = self.leave_capture(key) else {
            return;
        };
        let capture = self.captures.get_mut(&id).expect("a stream was in it");
        if capture.streams[0] == key {
            self.close_capture(id, false);
        } else {
            capture.streams.retain(|&own| own != key);
        }
    }

    pub fn is_capturing(&self, key: Key) -> bool {
        self.streams[key].capture.is_some()
    }

    /// The capture that a stream is in. Asking harms none.
    pub fn capture_of(&mut self, stream: Handle) -> Result<Option<&Capture>> {
        let key = self.resolve(stream)?;
        let stream = &self.streams[key];
        let mut captures = self.captures.values();
        let is_blocked =
            stream.kind == Kind::Legacy && captures.any(|c| c.blocks_legacy(stream.context));
        require(!is_blocked, Code::STREAM_CAPTURE_IMPLICIT)?;
        Ok(stream.capture.as_ref().map(|p| &self.captures[&p.capture]))
    }

    /// Makes a stream wait for a captured event, which draws it into that capture.
    pub(super) fn wait_captured(&mut self, key: Key, event: &Position) -> Result {
        let (id, stream) = (event.capture, &mut self.streams[key]);
        let capture = self.captures.get_mut(&id).ok_or(Code::INVALID_VALUE)?;
        match &mut stream.capture {
            Some(own) if own.capture == id => own.nodes.join(&event.nodes),
            &mut Some(Position { capture: own, .. }) => {
                return self
                    .refuse_captures(Code::STREAM_CAPTURE_MERGE, |c| c.id == id || c.id == own);
            }
            None if stream.kind == Kind::Legacy => {
                return self.refuse_captures(Code::STREAM_CAPTURE_IMPLICIT, |c| c.id == id);
            }
            None => {
                memo::void_all();
                stream.capture = Some(event.clone());
                capture.streams.push(key);
                capture.has_blocking_stream |= stream.kind == Kind::Blocking;
            }
        }
        Ok(())
    }

    /// Fails with `code` if any capture `objects`, and invalidates those that do.
    pub(super) fn refuse_captures(
        &mut self,
        code: Code,
        objects: impl Fn(&Capture) -> bool,
    ) -> Result {
        let mut result = Ok(());
        for capture in self.captures.values_mut().filter(|c| objects(c)) {
            capture.is_valid = false;
            result = Err(code);
        }
        result
    }

    /// Refuses a call that makes no sense on a capturing stream, whatever the mode.
    pub(super) fn refuse_capturing(&mut self, key: Key) -> Result {
        match self.streams[key].capture {
            Some(Position { capture, .. }) => {
                self.refuse_captures(Code::STREAM_CAPTURE_UNSUPPORTED, |c| c.id == capture)
            }
            None => Ok(()),
        }
    }

    /// Refuses a call that a graph would not repeat, if the calling thread's mode says so.
    pub(super) fn refuse_unsafe_call(&mut self) -> Result {
        if self.captures.is_empty() {
            return Ok(());
        }
        let (thread, mode) = THREAD.with(|own| (own.id.get(), own.capture_mode.get()));
        self.refuse_captures(Code::STREAM_CAPTURE_UNSUPPORTED, |capture| match mode {
            Mode::Relaxed => false,
            _ if capture.thread == thread => capture.mode != Mode::Relaxed,
            _ => mode == Mode::Global && capture.mode == Mode::Global,
        })
    }

    /// The graph that a capturing stream adds to.
    pub(super) fn capture_graph(&self, key: Key) -> Handle {
        let position = self.streams[key].capture.as_ref().expect("it captures");
        self.captures[&position.capture].graph
    }

    pub(super) fn capture_node(&mut self, key: Key, node: Node) {
        let (graph, tick) = (self.capture_graph(key), self.new_id());
        self.graphs[graph].nodes.push(node);
        let stream = &mut self.streams[key];
        let stamp = Stamp {
            timeline: stream.timeline,
            tick,
        };
        let position = stream.capture.as_mut().expect("it captures");
        position.nodes.add(stamp);
        let capture = self.captures.get_mut(&position.capture);
        capture.expect("a stream is in it").nodes.add(stamp);
    }

    pub(super) fn capture_allocation(&mut self, key: Key, bytes: u64, card: usize) -> Result<u64> {
        if bytes > self.cards[card].total {
            return Err(self.out_of_memory(card, bytes));
        }
        let address = self.place(
            bytes,
            card,
            Origin::Graph {
                is_live: false,
                owners: 1,
            },
        )?;
        self.capture_node(key, Node::Allocate(address));
        Ok(address)
    }

    pub(super) fn capture_free(&mut self, key: Key, address: u64) -> Result {
        valid(matches!(self.origin(address)?, Origin::Graph { .. }))?;
        let mut nodes = self.graphs[self.capture_graph(key)].nodes.iter();
        valid(!nodes.any(|node| matches!(node, Node::Free(freed) if *freed == address)))?;
        self.capture_node(key, Node::Free(address));
        Ok(())
    }
}
