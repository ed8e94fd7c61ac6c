//! One pool on each card for what captures allocate, shared by graphs that never run together.
//!
//! Its lanes are for a stream that does not exist: that of all launches of all its graphs. So a
//! block that one capture frees serves the next at once, and by the pool's usual rule nothing else
//! gets its page, and no address is unmapped, until that stream has finished: when the last graph
//! has gone. The streams of one capture run side by side, so each has a lane of its own.
//!
//! A program cannot order anything behind a graph that it has destroyed. So while the last launch
//! of such a graph runs, new captures share nothing with it: they begin a new *generation*.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use super::runtime::{self, Runtime};
use super::{captures, streams};
use crate::backend::cuda::Driver;
use crate::backend::cuda::capture::{self, Capture};
use crate::backend::{Fence, Outcome, Passed, Status, Stream, Urgency};
use crate::heap::Request;
use crate::pool::{Account, Card, Failure, Lane, Ticket, Timeline};
use crate::sync::Mutex;

static ACCOUNT: LazyLock<Arc<Account>> = LazyLock::new(|| Account::new("graphs"));
/// No card is called under this lock, since its fences take it.
static POOLS: Mutex<Pools> = Mutex::new(Pools {
    generations: BTreeMap::new(),
    launches: BTreeMap::new(),
    orphans: Vec::new(),
});

struct Pools {
    /// By the card's ordinal, and the id of the capture that began each. At most one is open.
    generations: BTreeMap<(usize, u64), Generation>,
    /// The latest launch of each executable graph, with its card's ordinal.
    launches: BTreeMap<usize, (usize, Ticket)>,
    /// Those whose graphs have been destroyed.
    orphans: Vec<(usize, Ticket)>,
}

#[derive(Default)]
struct Generation {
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
pub(super) struct Branch {
    driver: &'static Driver,
    capture: Capture,
    stream: u64,
}

pub(super) fn is_its_account(pool: &Account) -> bool {
    pool.id() == ACCOUNT.id()
}

/// To be called after `executable` has been launched on `stream`.
///
/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn note_launch(executable: usize, stream: usize) {
    let Some(runtime) = runtime::active().filter(|runtime| runtime.config.graph_pool) else {
        return;
    };
    // SAFETY: the caller vouches for the stream.
    let launched = unsafe { streams::device_of(runtime.driver, Some(stream)) }.and_then(|device| {
        // SAFETY: likewise.
        Ok((
            device,
            unsafe { streams::users(runtime.driver, stream, device) }?.pop(),
        ))
    });
    if let Ok((device, Some(stream))) = launched {
        let launch = stream.ticket();
        stream.fence();
        POOLS
            .lock()
            .launches
            .insert(executable, (device as usize, launch));
    }
}

/// Makes `call`, which destroys `executable`.
pub(super) fn destroy(executable: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    if runtime::active().is_some_and(|runtime| runtime.config.graph_pool) {
        let pools = &mut *POOLS.lock();
        pools.orphans.retain(|(_, launch)| !launch.is_finished());
        pools.orphans.extend(pools.launches.remove(&executable));
    }
    call()
}

impl Branch {
    /// `None` unless the graph pool is on and `stream` is capturing a graph of its own.
    ///
    /// # Safety
    ///
    /// `stream` must be the caller's, and its capture must not end before the result is dropped.
    pub(super) unsafe fn of(runtime: &Runtime, stream: usize) -> Option<Self> {
        if !runtime.config.graph_pool || !capture::may_be_under_way() {
            return None;
        }
        let driver = runtime.driver;
        // SAFETY: the caller vouches for the stream.
        let capture = unsafe { Capture::of(driver, stream) }.ok()??;
        // Two captures into one graph would share temporaries, and run at the same time.
        if captures::fills_given_graph(capture) {
            return None;
        }
        Some(Self {
            driver,
            capture,
            stream: streams::find(driver, stream).ok()??.timeline.id(),
        })
    }

    pub(super) fn allocate(&self, card: &Card, request: Request) -> Result<u64, Failure> {
        let (branch, timeline) = self.enlist(card);
        let address = card.allocate(&card.lane(&ACCOUNT, &timeline), request)?;
        self.with_graph(card, |graph, _| graph.blocks.insert(address, branch));
        Ok(address)
    }

    /// Frees a block that this stream has allocated in this capture. Says whether it is one.
    pub(super) fn try_free(&self, card: &Card, address: u64) -> bool {
        let timeline = self.with_graph(card, |graph, branches| {
            let branch = graph.blocks.remove(&address)?;
            (graph.streams[branch] == self.stream).then(|| Arc::clone(&branches[branch]))
        });
        let lane = |timeline| -> Arc<Lane> { card.lane(&ACCOUNT, &timeline) };
        (timeline.flatten().map(lane)).is_some_and(|lane| card.try_free(&lane, address))
    }

    /// Counts the graph among the pool's, and finds this stream's branch.
    fn enlist(&self, card: &Card) -> (usize, Arc<Timeline>) {
        let key = self.generation(card);
        let mut pools = POOLS.lock();
        let pool = pools.generations.entry(key).or_default();
        let graph = pool.graphs.entry(self.capture.id).or_insert_with(|| Graph {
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
        if branch == pool.branches.len() {
            pool.branches.push(Timeline::new(Launches(key)));
        }
        (branch, Arc::clone(&pool.branches[branch]))
    }

    /// The key of the capture's generation.
    fn generation(&self, card: &Card) -> (usize, u64) {
        let (ordinal, id) = (card.ordinal(), self.capture.id);
        let mut pools = POOLS.lock();
        if let Some((&key, _)) = pools.generation_of(ordinal, id) {
            return key;
        }
        let orphans = pools.orphans.extract_if(.., |(card, _)| *card == ordinal);
        let orphans: Vec<_> = orphans.collect();
        let mut current = pools
            .generations
            .range_mut((ordinal, 0)..=(ordinal, u64::MAX));
        let Some((&key, current)) = current.rfind(|(_, generation)| generation.is_open()) else {
            return (ordinal, id);
        };
        current.forget_ended();
        let branches = current.branches.clone();
        drop(pools);
        if orphans.iter().all(|(_, launch)| launch.poll()) {
            return key;
        }
        branches.iter().for_each(|branch| branch.close());
        (ordinal, id)
    }

    fn with_graph<T>(
        &self,
        card: &Card,
        call: impl FnOnce(&mut Graph, &[Arc<Timeline>]) -> T,
    ) -> Option<T> {
        let mut pools = POOLS.lock();
        let (_, pool) = pools.generation_of(card.ordinal(), self.capture.id)?;
        Some(call(pool.graphs.get_mut(&self.capture.id)?, &pool.branches))
    }
}

impl Pools {
    fn generation_of(
        &mut self,
        card: usize,
        capture: u64,
    ) -> Option<(&(usize, u64), &mut Generation)> {
        let mut generations = self.generations.range_mut((card, 0)..=(card, u64::MAX));
        generations.find(|(_, generation)| generation.graphs.contains_key(&capture))
    }
}

impl Generation {
    fn is_open(&self) -> bool {
        !self.branches.iter().any(|branch| branch.is_closed())
    }

    fn forget_ended(&mut self) {
        self.graphs.retain(|_, graph| !graph.end.has_passed());
    }
}

/// All launches, past and future, of the graphs of the generation with this key.
struct Launches((usize, u64));

impl Stream for Launches {
    fn fence(&self, _: Urgency) -> Option<Arc<dyn Fence>> {
        let generations = &mut POOLS.lock().generations;
        if let Some(generation) = generations.get_mut(&self.0) {
            generation.forget_ended();
            if !generation.graphs.is_empty() {
                return None;
            } else if !generation.is_open() {
                generations.remove(&self.0);
            }
        }
        Some(Arc::new(Passed))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Outcome {
        fence.has_passed().then_some(()).ok_or(Status::NOT_READY)
    }

    fn is_private(&self) -> bool {
        false
    }

    fn is_queue(&self) -> bool {
        false
    }

    fn close(&self) {}
}
