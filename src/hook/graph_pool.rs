//! One pool on each card for what captures allocate, shared by graphs that never run together.
//!
//! Its lanes are for a stream that does not exist: that of all launches of all its graphs. So a
//! block that one capture frees serves the next at once, and by the pool's usual rule nothing else
//! gets its page, and no address is unmapped, until that stream has finished: when the last graph
//! has gone. The streams of one capture run side by side, so each has a lane of its own.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use super::runtime::Runtime;
use super::{captures, streams};
use crate::backend::cuda::Driver;
use crate::backend::cuda::capture::{self, Capture};
use crate::backend::{Fence, Outcome, Passed, Status, Stream, Urgency};
use crate::heap::Request;
use crate::pool::{Account, Card, Failure, Lane, Timeline};
use crate::sync::Mutex;

static ACCOUNT: LazyLock<Arc<Account>> = LazyLock::new(|| Account::new("graphs"));
/// By the card's ordinal. No card is called under this lock, since its fences take it.
static POOLS: Mutex<BTreeMap<usize, GraphPool>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct GraphPool {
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
        let mut pools = POOLS.lock();
        let pool = pools.entry(card.ordinal()).or_default();
        if !pool.graphs.contains_key(&self.capture.id) {
            pool.forget_ended();
        }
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
            pool.branches.push(Timeline::new(Launches(card.ordinal())));
        }
        (branch, Arc::clone(&pool.branches[branch]))
    }

    fn with_graph<T>(
        &self,
        card: &Card,
        call: impl FnOnce(&mut Graph, &[Arc<Timeline>]) -> T,
    ) -> Option<T> {
        let mut pools = POOLS.lock();
        let pool = pools.get_mut(&card.ordinal())?;
        Some(call(pool.graphs.get_mut(&self.capture.id)?, &pool.branches))
    }
}

impl GraphPool {
    fn forget_ended(&mut self) {
        self.graphs.retain(|_, graph| !graph.end.has_passed());
    }
}

/// All launches, past and future, of the graphs of the card with this ordinal.
struct Launches(usize);

impl Stream for Launches {
    fn fence(&self, _: Urgency) -> Option<Arc<dyn Fence>> {
        let mut pools = POOLS.lock();
        let pool = pools.get_mut(&self.0)?;
        pool.forget_ended();
        pool.graphs.is_empty().then(|| Arc::new(Passed) as _)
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
