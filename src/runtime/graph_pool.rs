//! One pool on each card for what captures allocate, shared by graphs that never run together.
//!
//! Its lanes are for a stream that does not exist: that of all launches of all its graphs. So a
//! block that one capture frees serves the next at once, and by the pool's usual rule nothing else
//! gets its page, and no address is unmapped, until that stream has finished: when the last graph
//! has gone. The streams of one capture run side by side, so each has a lane of its own.
//!
//! A program cannot order anything behind a graph that it has destroyed. So while the last launch
//! of such a graph runs, new captures share nothing with it: they begin a new *family*.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use crate::backend::cuda::Driver;
use crate::backend::cuda::capture::Capture;
use crate::backend::{Fence, FenceMode, Outcome, Passed, Status, Stream};
use crate::books::Pool;
use crate::card::{Card, Failure};
use crate::heap::Request;
use crate::order::{Timeline, Work};
use crate::sync::{Mutex, Rank};

pub(super) struct GraphPool {
    pool: Arc<Pool>,
    /// No card is called under this lock, since its fences take it.
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By the card's ordinal, and the id of the capture that began each. At most one is open.
    families: BTreeMap<(usize, u64), Family>,
    /// The latest launch of each executable graph, with its card's ordinal.
    launches: BTreeMap<usize, (usize, Work)>,
    /// Those whose graphs have been destroyed.
    orphans: Vec<(usize, Work)>,
}

/// Graphs that share their memory.
#[derive(Default)]
struct Family {
    /// Those that may still run, by the id of their capture.
    graphs: BTreeMap<u64, Graph>,
    /// The nth serves the nth stream of each capture.
    branches: Vec<Arc<Timeline>>,
}

struct Graph {
    end: Arc<dyn Fence>,
    /// The ids of the capture's streams, in the order in which they first allocated.
    streams: Vec<u64>,
    /// The branch of each block that the capture has allocated and not freed.
    blocks: HashMap<u64, usize>,
}

/// A capturing stream.
pub(super) struct Branch<'a> {
    owner: &'a GraphPool,
    driver: &'a Driver,
    capture: Capture,
    /// The id of its timeline.
    stream: u64,
}

impl GraphPool {
    pub(super) fn new() -> Self {
        Self {
            pool: Pool::new("graphs"),
            state: Arc::new(Mutex::new(Rank::Registry, State::default())),
        }
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(super) fn note_launch(&self, executable: usize, device: usize, launch: Work) {
        (self.state.lock().launches).insert(executable, (device, launch));
    }

    pub(super) fn note_destruction(&self, executable: usize) {
        let state = &mut *self.state.lock();
        state.orphans.retain(|(_, launch)| !launch.is_finished());
        state.orphans.extend(state.launches.remove(&executable));
    }

    /// # Safety
    ///
    /// `capture` must not end before the result is dropped.
    pub(super) unsafe fn branch<'a>(
        &'a self,
        driver: &'a Driver,
        capture: Capture,
        stream: u64,
    ) -> Branch<'a> {
        Branch {
            owner: self,
            driver,
            capture,
            stream,
        }
    }
}

impl Branch<'_> {
    pub(super) fn allocate(&self, card: &Card, request: Request) -> Result<u64, Failure> {
        let (branch, timeline) = self.enlist(card);
        let address = card.allocate(&card.lanes().open(&self.owner.pool, &timeline), request)?;
        self.with_graph(card, |graph, _| graph.blocks.insert(address, branch));
        Ok(address)
    }

    /// Frees a block that this stream has allocated in this capture. Says whether it is one.
    pub(super) fn try_free(&self, card: &Card, address: u64) -> bool {
        let timeline = self.with_graph(card, |graph, branches| {
            let branch = graph.blocks.remove(&address)?;
            (graph.streams[branch] == self.stream).then(|| Arc::clone(&branches[branch]))
        });
        let lane = |timeline| card.lanes().open(&self.owner.pool, &timeline);
        (timeline.flatten().map(lane)).is_some_and(|lane| card.try_free(&lane, address))
    }

    /// Counts the graph among the pool's, and finds this stream's branch.
    fn enlist(&self, card: &Card) -> (usize, Arc<Timeline>) {
        let key = self.family(card);
        let mut state = self.owner.state.lock();
        let family = state.families.entry(key).or_default();
        let graph = family
            .graphs
            .entry(self.capture.id)
            .or_insert_with(|| Graph {
                // SAFETY: the capture outlasts `self`.
                end: unsafe { self.capture.fence(self.driver) },
                streams: Vec::new(),
                blocks: HashMap::new(),
            });
        let known = graph.streams.iter().position(|&id| id == self.stream);
        let branch = known.unwrap_or_else(|| {
            graph.streams.push(self.stream);
            graph.streams.len() - 1
        });
        if branch == family.branches.len() {
            family.branches.push(Timeline::new(Launches {
                key,
                state: Arc::downgrade(&self.owner.state),
            }));
        }
        (branch, Arc::clone(&family.branches[branch]))
    }

    /// The key of the capture's family.
    fn family(&self, card: &Card) -> (usize, u64) {
        let (ordinal, id) = (card.ordinal(), self.capture.id);
        let mut state = self.owner.state.lock();
        if let Some((&key, _)) = state.family_of(ordinal, id) {
            return key;
        }
        // They stay listed, so that a capture on another thread asks about them too.
        let orphans = state.orphans.iter().filter(|(card, _)| *card == ordinal);
        let orphans: Vec<_> = orphans.cloned().collect();
        let mut current = state.families.range_mut((ordinal, 0)..=(ordinal, u64::MAX));
        let Some((&key, current)) = current.rfind(|(_, family)| family.is_open()) else {
            return (ordinal, id);
        };
        current.forget_ended();
        let branches = current.branches.clone();
        drop(state);
        if orphans.iter().all(|(_, launch)| launch.poll()) {
            return key;
        }
        branches.iter().for_each(|branch| branch.close());
        let is_shut_out = |launch: &Work| orphans.iter().any(|(_, one)| one.covers(launch));
        let mut state = self.owner.state.lock();
        (state.orphans).retain(|(card, launch)| *card != ordinal || !is_shut_out(launch));
        (ordinal, id)
    }

    fn with_graph<T>(
        &self,
        card: &Card,
        call: impl FnOnce(&mut Graph, &[Arc<Timeline>]) -> T,
    ) -> Option<T> {
        let mut state = self.owner.state.lock();
        let (_, family) = state.family_of(card.ordinal(), self.capture.id)?;
        Some(call(
            family.graphs.get_mut(&self.capture.id)?,
            &family.branches,
        ))
    }
}

impl State {
    fn family_of(&mut self, card: usize, capture: u64) -> Option<(&(usize, u64), &mut Family)> {
        let mut families = self.families.range_mut((card, 0)..=(card, u64::MAX));
        families.find(|(_, family)| family.graphs.contains_key(&capture))
    }
}

impl Family {
    fn is_open(&self) -> bool {
        !self.branches.iter().any(|branch| branch.is_closed())
    }

    fn forget_ended(&mut self) {
        self.graphs.retain(|_, graph| !graph.end.has_passed());
    }
}

/// All launches, past and future, of the graphs of the family with this key.
struct Launches {
    key: (usize, u64),
    state: Weak<Mutex<State>>,
}

impl Stream for Launches {
    fn fence(&self, _: FenceMode) -> Option<Arc<dyn Fence>> {
        let state = self.state.upgrade()?;
        let families = &mut state.lock().families;
        if let Some(family) = families.get_mut(&self.key) {
            family.forget_ended();
            if !family.graphs.is_empty() {
                return None;
            } else if !family.is_open() {
                families.remove(&self.key);
            }
        }
        Some(Arc::new(Passed))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Outcome {
        fence.has_passed().then_some(()).ok_or(Status::NOT_READY)
    }

    fn is_real(&self) -> bool {
        false
    }
}
