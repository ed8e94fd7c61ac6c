//! Decides whether a step keeps a program right: no race, no wait for its own held work, no call
//! that a capture forbids, and no more memory than a real driver could be expected to find.
//!
//! The rules return `None` to refuse a step, and may leave the state half changed when they do.

mod graphs;
mod memory;
mod order;

use std::collections::BTreeMap;

use tallow_sim::Quirk;

use crate::program::{Action, Caller, EXTRA_CONTEXT, Machine, On, Step, THREADS, card_of};
use graphs::{Capture, Graph};
use memory::{Block, Card};
pub use order::MAX_WORK;
use order::{Event, Key, Stream, Work};

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

#[derive(Clone, Default)]
struct Context {
    work: Work,
    /// The work that the legacy stream waits for.
    blocking_work: Work,
    has_peer: bool,
}

/// All that a program has done so far, as far as it limits what may come next.
#[derive(Clone)]
pub struct State {
    machine: Machine,
    cards: [Card; 2],
    contexts: BTreeMap<usize, Context>,
    streams: BTreeMap<Key, Stream>,
    events: BTreeMap<usize, Event>,
    blocks: BTreeMap<usize, Block>,
    graphs: BTreeMap<usize, Graph>,
    holds: BTreeMap<usize, Work>,
    capture: Option<Capture>,
    capture_modes: [usize; THREADS],
    /// The pieces of work queued so far.
    queued: usize,
    /// The work that the host has seen finish.
    finished: Work,
    /// Whether another thread is inside a wait, so that what it waits on must not end.
    has_waiters: bool,
}

impl State {
    pub fn new(machine: Machine) -> Self {
        Self {
            machine,
            cards: Default::default(),
            contexts: (0..machine.cards)
                .map(|card| (card, Context::default()))
                .collect(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            blocks: BTreeMap::new(),
            graphs: BTreeMap::new(),
            holds: BTreeMap::new(),
            capture: None,
            capture_modes: [0; THREADS],
            queued: 0,
            finished: Work::default(),
            has_waiters: false,
        }
    }

    /// The state after `steps`, if each of them is allowed.
    pub fn after(&self, steps: &[Step]) -> Option<Self> {
        let mut next = self.clone();
        steps.iter().try_for_each(|step| next.apply(step))?;
        Some(next)
    }

    fn apply(&mut self, step: &Step) -> Option<()> {
        use Action::*;
        require(self.contexts.contains_key(&step.context))?;
        let (context, card) = (step.context, card_of(step.context));
        let has_peer = self.machine.cards == 2 && self.machine.quirk != Some(Quirk::NoPeerAccess);
        match step.action {
            Allocate {
                block,
                bytes,
                source,
            } => self.allocate(step, block, bytes, source)?,
            FreeAsync(block) => self.free_async(step, block)?,
            Free(block) => self.free(step, block)?,
            Fill { block, .. } => self.fill(step, block)?,
            Kernel(block) => _ = self.kernel(step, block)?,
            Copy { to, from, .. } => self.copy(step, to, from)?,
            Read(block) => self.read(step, block)?,
            Describe(block) => self.describe(step, block)?,
            TakeFreeMemory(source) => self.take_free_memory(step, source)?,
            Burst { bytes } => self.burst(step, bytes)?,

            CreateStream { blocking } => self.create_stream(step, blocking)?,
            DestroyStream => {
                // tallow cannot tell a dead handle from a live one, if it was not shown the end.
                let is_seen = self.destroy_stream(step)?.is_seen;
                require(!is_seen || step.caller != Caller::Library)?;
            }
            ReplaceStream => {
                let old = self.destroy_stream(step)?;
                self.create_stream(step, false)?;
                self.streams.get_mut(&Key::of(step))?.is_seen |= old.is_seen;
            }
            CreateEvent(event) => self.create_event(step, event)?,
            DestroyEvent(event) => {
                require(!self.has_waiters)?;
                self.events.remove(&event)?;
            }
            Record(event) => self.record(step, event)?,
            RecordByLaunch(event) => {
                // A module's first launch takes memory.
                let machine = self.machine;
                require(
                    step.caller.is_program() || machine.libraries_allocate || !machine.charges,
                )?;
                self.record(step, event)?;
                self.queue(step)?;
            }
            RecordContext(event) => self.record_context(step, event)?,
            WaitEvent(event) => self.wait_event(step, event)?,
            QueryEvent(event) => self.query_event(step, event)?,
            Wait(wait) => {
                let work = self.awaited(step, wait)?;
                self.wait_for(work)?;
            }
            WaitAside(wait) => self.wait_aside(step, wait)?,
            HostFunction => _ = self.queue(step)?,
            Hold { hold, block } => self.hold(step, hold, block)?,
            Release(hold) => {
                self.holds.remove(&hold)?;
                self.has_waiters &= !self.holds.is_empty();
            }
            Progress => {}
            EndThread => {
                require(self.capture.is_none())?;
                (self.streams).retain(|key, _| !key.is_of_thread(step.thread));
                self.capture_modes[step.thread] = 0;
            }

            BeginCapture { mode } => self.begin_capture(step, mode)?,
            SwitchCapture => self.switch_capture(step)?,
            EndCapture(graph) => self.end_capture(step, graph)?,
            SetCaptureMode(mode) => self.capture_modes[step.thread] = mode,
            Upload(graph) => self.upload(step, graph)?,
            Launch(graph) => self.launch(step, graph)?,
            DestroyGraph(graph) => self.destroy_graph(graph)?,
            TrimGraphs => self.trim_graphs(card)?,

            SetReleaseThreshold(_) => require(step.caller.is_program())?,
            TrimPool => require(step.caller.is_program() && self.may_call_unsafely(step))?,
            UseOwnPool(own) => {
                require(step.caller.is_program())?;
                self.cards[card].uses_own_pool = own;
            }
            OpenPool => {
                require(has_peer)?;
                self.cards[card].is_open = true;
            }
            EnablePeer => {
                require(has_peer)?;
                self.contexts.get_mut(&context)?.has_peer = true;
            }

            CreateContext => {
                require(step.caller.is_program() && self.capture.is_none())?;
                require(self.machine.context_bytes() <= self.room(0, None))?;
                let before = self.contexts.insert(EXTRA_CONTEXT, Context::default());
                require(before.is_none())?;
            }
            DestroyContext => {
                require(context == EXTRA_CONTEXT)?;
                self.end_context(context)?;
            }
            Reset | ReleaseLast => {
                require(context != EXTRA_CONTEXT)?;
                self.end_context(context)?;
                self.contexts.insert(context, Context::default());
            }
            RetainAndRelease => {}
        }
        Some(())
    }

    fn end_context(&mut self, context: usize) -> Option<()> {
        require(self.capture.is_none() && !self.has_waiters)?;
        require(self.graphs.values().all(|graph| graph.context != context))?;
        let ended = self.contexts.remove(&context)?;
        self.wait_for(ended.work)?;
        self.streams.retain(|_, stream| stream.context != context);
        self.events.retain(|_, event| event.context != context);
        // Access to a peer ends with the peer.
        (self.contexts.values_mut()).for_each(|other| other.has_peer = false);
        self.end_blocks_of(context)
    }

    /// The context of a created stream.
    pub fn context_of(&self, stream: On) -> Option<usize> {
        let On::Stream(slot) = stream else {
            return None;
        };
        Some(self.streams.get(&Key::Created(slot))?.context)
    }
}
