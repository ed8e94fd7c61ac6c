//! What there is one of in a process: the driver, the program's contexts, streams and captures, and
//! a card for each GPU.
//!
//! Each part of the [`Runtime`] keeps its own state. [`calls`] says what each of the program's calls
//! does with them, and [`routes`] lets a hit go past them all.

mod arena_blocks;
mod background;
pub(crate) mod calls;
mod captures;
mod context_guard;
mod contexts;
mod driver_blocks;
mod driver_pools;
mod event_order;
mod events;
mod gpus;
mod graph_pool;
mod lookup;
#[cfg(all(test, shuttle))]
mod model;
mod neighbours;
mod pinned;
mod quarantine;
pub(crate) mod routes;
pub(crate) mod scopes;
mod simulator;
mod streams;
mod turns;
mod watched;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;

use arena_blocks::ArenaBlocks;
use background::Answerer;
use captures::CaptureList;
pub(crate) use captures::Target;
pub(crate) use context_guard::ContextGuard;
use contexts::Contexts;
use driver_blocks::DriverBlocks;
use driver_pools::DriverPools;
use event_order::EventOrder;
use events::Events;
pub(crate) use gpus::{Gpu, Gpus};
use graph_pool::GraphPool;
pub(crate) use neighbours::Holding;
pub(crate) use pinned::PinnedCard;
use quarantine::Quarantine;
use simulator::LabelText;
pub(crate) use simulator::RaceDetector;
use streams::Streams;
pub(crate) use turns::{Gate, Turns};
use watched::Generation;

use crate::backend::cuda::{Driver, capture};
use crate::backend::{Outcome, Status};
use crate::card::Card;
use crate::lanes::Observer;
use crate::{Backtraces, Captures, Config, Error, shim, stacks};

static RUNTIME: OnceBox<Runtime> = OnceBox::new();
/// In a forked child the driver is unusable, and any lock may be held by a thread that is gone.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// It exists from the first call that reaches tallow, since streams that are created before tallow
/// is installed must be served later.
pub(crate) struct Runtime {
    driver: Driver,
    /// Advances whenever something changes that a route depends on.
    generation: Arc<Generation>,
    contexts: Contexts,
    streams: Streams,
    captures: CaptureList,
    events: Events,
    event_order: EventOrder,
    driver_pools: DriverPools,
    driver_blocks: DriverBlocks,
    arena_blocks: ArenaBlocks,
    graph_pool: GraphPool,
    quarantine: Quarantine,
    turns: Turns,
    /// Set when tallow is installed.
    gpus: OnceCell<Gpus>,
}

impl Runtime {
    /// Each call of the program's starts here, or with [`serving`], before it takes any lock.
    pub(crate) fn get() -> Outcome<&'static Self> {
        if is_forked() {
            return Err(Status::NOT_INITIALIZED);
        }
        Self::open().map_err(|_| Status::NO_DEVICE)
    }

    /// Like [`Self::get`], but never opens the driver.
    pub(crate) fn if_open() -> Option<&'static Self> {
        RUNTIME.get().filter(|_| !is_forked())
    }

    /// Takes the dynamic loader's lock the first time.
    #[allow(unsafe_code)]
    pub(crate) fn open() -> Result<&'static Self, shim::Error> {
        RUNTIME.get_or_try_init(|| {
            shim::open_driver()?;
            let generation = Arc::new(Generation::default());
            Ok(Box::new(Self {
                // SAFETY: the symbols are the driver's, and it is never unloaded.
                driver: unsafe { Driver::load(shim::driver_symbol) },
                contexts: Contexts::new(),
                streams: Streams::new(&generation),
                captures: CaptureList::new(&generation),
                events: Events::new(),
                event_order: EventOrder::new(),
                driver_pools: DriverPools::new(&generation),
                driver_blocks: DriverBlocks::new(),
                arena_blocks: ArenaBlocks::new(),
                graph_pool: GraphPool::new(),
                quarantine: Quarantine::new(),
                turns: Turns::new(),
                gpus: OnceCell::new(),
                generation,
            }))
        })
    }

    /// Only the first success does anything. `start_observers` gives those for every card.
    pub(crate) fn install(
        &'static self,
        config: Config,
        label_text: LabelText,
        start_observers: impl FnOnce(&Config) -> Result<Vec<Arc<dyn Observer>>, Error>,
        answerer: Answerer,
    ) -> Result<&'static Gpus, Error> {
        // It takes the loader's lock, whose holder may be a constructor that waits for `self.gpus`.
        let race_detector = RaceDetector::find(self.graph_pool.pool(), label_text);
        self.gpus.get_or_try_init(|| {
            let observers = config.enabled.then(|| start_observers(&config));
            let observers = observers.transpose()?.unwrap_or_default();
            if let Some(detector) = race_detector.filter(|_| config.enabled) {
                detector.answer_for_refusals();
            }
            if config.captures == Captures::Ask {
                capture::expect_unseen();
            }
            let (driver, generation) = (&self.driver, Arc::clone(&self.generation));
            Ok(Gpus::new(
                driver,
                generation,
                config,
                observers,
                race_detector,
                answerer,
            ))
        })
    }

    /// For the blocks that are allocated from now on.
    pub(crate) fn set_backtraces(&self, backtraces: Backtraces) {
        stacks::set_backtraces(backtraces);
        self.generation.advance();
    }

    /// Runs `work` on a thread of tallow's, which has no context. It would start the card's primary
    /// one, and that takes memory, so a program that has only contexts of its own lends one.
    pub(crate) fn on_behalf_of<T>(&self, card: &Card, work: impl Fn() -> T) -> T {
        let contexts = self.contexts.on_device(card.ordinal() as i32);
        let has_primary = contexts.iter().any(|context| context.is_primary());
        let mut lent = contexts.iter().filter(|_| !has_primary);
        (lent.find_map(|context| context.run(|| Ok(work())).ok())).unwrap_or_else(work)
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }

    pub(crate) fn contexts(&self) -> &Contexts {
        &self.contexts
    }

    pub(crate) fn streams(&self) -> &Streams {
        &self.streams
    }

    pub(crate) fn turns(&self) -> &Turns {
        &self.turns
    }

    pub(crate) fn driver_blocks(&self) -> &DriverBlocks {
        &self.driver_blocks
    }
}

/// The GPUs, if tallow is installed, even disabled or in a forked child.
pub(crate) fn installed() -> Option<&'static Gpus> {
    RUNTIME.get()?.gpus.get()
}

/// The GPUs, if tallow is installed and enabled.
pub(crate) fn enabled() -> Option<&'static Gpus> {
    installed().filter(|gpus| gpus.config().enabled && !is_forked())
}

/// The GPUs, if tallow serves allocations.
pub(crate) fn serving() -> Option<&'static Gpus> {
    enabled().filter(|gpus| !gpus.config().observe_only)
}

/// The GPUs, if tallow only observes.
pub(crate) fn observing() -> Option<&'static Gpus> {
    enabled().filter(|gpus| gpus.config().observe_only)
}

/// The label of what this thread allocates on the card with this ordinal; 0 for none.
pub(crate) fn label_on(device: usize) -> u32 {
    let gpu = enabled().and_then(|gpus| gpus.opened(device as i32));
    gpu.map_or(scopes::thread_label(), |gpu| gpu.scopes().label())
}

/// Whether this is a child of fork, where no lock of a GPU may be taken.
pub(crate) fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

/// To be called once the driver is known to have started. A child that is forked before that, as
/// a server's workers are, can use it.
fn guard_against_fork() {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
        RUNTIME
            .get()
            .inspect(|runtime| runtime.generation.advance());
    }
    static GUARD: std::sync::Once = std::sync::Once::new();
    GUARD.call_once(|| shim::on_fork(in_child));
}
