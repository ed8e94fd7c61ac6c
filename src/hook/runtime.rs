//! What there is one of in a process: the driver, the settings, and a card for each GPU.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;

use super::choice::Choices;
use super::entries::entry_points;
use super::pinned::PinnedCard;
use super::simulator::RaceDetector;
use super::{route, sweeper};
use crate::backend::cuda::{CudaBackend, Driver, HostPages, MAX_DEVICES, capture};
use crate::backend::{Backend, Outcome, Status};
use crate::config::Policy;
use crate::pool::{Card, Observer};
use crate::{Captures, Config, Error, Size, shim};

static RUNTIME: OnceCell<Runtime> = OnceCell::new();
/// In a forked child the driver is unusable, and any lock may be held by a thread that is gone.
static FORKED: AtomicBool = AtomicBool::new(false);

pub(crate) type Observers = Vec<Arc<dyn Observer>>;

pub(crate) struct Runtime {
    pub(crate) driver: &'static Driver,
    pub(crate) config: Config,
    /// For every card.
    observers: Observers,
    race_detector: Option<RaceDetector>,
    gpus: [OnceCell<Gpu>; MAX_DEVICES],
}

pub(crate) struct Gpu {
    pub(crate) card: Card,
    pub(crate) choices: Choices,
    pub(super) pinned: OnceCell<PinnedCard>,
}

/// Which calls an installation reaches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Those that already come to the entry points.
    AsItIs,
    /// Also those through a driver that is opened later, at run time.
    WithShim,
}

/// Only the first success does anything.
pub(crate) fn install(
    config: impl FnOnce() -> Result<Config, Error>,
    start_observers: fn(&Config) -> Result<Observers, Error>,
    reach: Reach,
) -> Result<&'static Runtime, Error> {
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let config = config()?;
    // These take the loader's lock, whose holder may be a constructor that waits for the cell.
    let driver = open_driver()?;
    if !config.enabled {
        log::info!("tallow is disabled: the driver allocates");
    } else if reach == Reach::WithShim {
        let outcome = shim::arm(entry_points())?;
        log::info!("tallow is installed ({outcome:?})");
    }
    let race_detector = RaceDetector::find();
    RUNTIME.get_or_try_init(|| {
        let observers = if config.enabled {
            start_observers(&config)?
        } else {
            Vec::new()
        };
        if config.captures == Captures::Ask {
            capture::expect_unseen();
        }
        Ok(Runtime {
            driver,
            config,
            observers,
            race_detector,
            gpus: [const { OnceCell::new() }; MAX_DEVICES],
        })
    })
}

/// The runtime, if tallow serves allocations.
#[inline]
pub(crate) fn active() -> Option<&'static Runtime> {
    watching().filter(|runtime| !runtime.config.observe_only)
}

/// The runtime, if tallow only observes.
pub(crate) fn observing() -> Option<&'static Runtime> {
    watching().filter(|runtime| runtime.config.observe_only)
}

/// The runtime, if tallow is installed and enabled.
#[inline]
pub(crate) fn watching() -> Option<&'static Runtime> {
    RUNTIME
        .get()
        .filter(|runtime| runtime.config.enabled && !FORKED.load(Relaxed))
}

/// Whether this is a child of fork, where no lock of a GPU may be taken.
pub(crate) fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

/// Pinned buffers are cached also while tallow is disabled, since the driver has no such cache.
pub(super) fn pinned_if_opened(device: i32) -> Option<&'static PinnedCard> {
    RUNTIME.get()?.opened_gpu(device)?.pinned.get()
}

/// Each entry point starts here, or with [`active`], before it takes any lock.
pub(super) fn driver() -> Outcome<&'static Driver> {
    if FORKED.load(Relaxed) {
        return Err(Status::NOT_INITIALIZED);
    }
    open_driver().map_err(|_| Status::NO_DEVICE)
}

fn open_driver() -> Result<&'static Driver, shim::Error> {
    static DRIVER: OnceBox<Driver> = OnceBox::new();
    DRIVER.get_or_try_init(|| {
        shim::open_driver()?;
        // SAFETY: the symbols are the driver's, and it is never unloaded.
        Ok(Box::new(unsafe { Driver::load(shim::driver_symbol) }))
    })
}

/// To be called once the driver is known to have started. A child that is forked before that, as
/// a server's workers are, can use it.
pub(super) fn guard_against_fork() {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
        route::invalidate();
    }
    static GUARD: std::sync::Once = std::sync::Once::new();
    GUARD.call_once(|| shim::on_fork(in_child));
}

impl Runtime {
    /// Opens the GPU's card when it is first asked for.
    pub(crate) fn gpu(&self, device: i32) -> Outcome<&Gpu> {
        if FORKED.load(Relaxed) {
            return Err(Status::NOT_INITIALIZED);
        }
        let slot = self
            .gpus
            .get(device as usize)
            .ok_or(Status::INVALID_DEVICE)?;
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        // Before the cell, since both may take the loader's lock.
        self.driver.device_count()?;
        guard_against_fork();
        if let Some(period) = self.config.release_idle_after {
            sweeper::start(period);
        }
        slot.get_or_try_init(|| {
            let backend = self.open_backend(device)?;
            let card = Card::new(device as usize, backend, self.config.policy);
            if self.config.observe_only {
                card.set_limit(u64::MAX);
            }
            for observer in &self.observers {
                card.add_observer(Arc::clone(observer));
            }
            if !self.config.observe_only {
                self.race_detector.inspect(|detector| detector.watch(&card));
                self.open_overflow(&card);
            }
            Ok(Gpu {
                card,
                choices: Choices::default(),
                pinned: OnceCell::new(),
            })
        })
    }

    fn open_backend(&self, device: i32) -> Outcome<CudaBackend> {
        let pools = Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        if !self.driver.device_has(device, pools)? {
            log::warn!(
                "GPU {device} has no stream-ordered allocation: frameworks make plain allocations \
                 there, which tallow counts but cannot cache"
            );
        }
        let mut backend = CudaBackend::open(self.driver, device)?;
        if self.config.registrable {
            backend.make_registrable()?;
        }
        if self.config.peer_access && !self.config.observe_only {
            backend.admit_peers()?;
        }
        if self.config.policy.guard_pages && backend.abilities().addresses.is_none() {
            log::warn!("GPU {device} has no guard pages, which need virtual memory");
        }
        Ok(backend)
    }

    fn open_overflow(&self, card: &Card) {
        let ordinal = card.ordinal();
        let bytes = self.config.overflow.of(card.abilities().capacity);
        if bytes == 0 {
            return;
        }
        let policy = Policy {
            headroom: Some(Size::bytes(0)),
            limit: None,
            ..self.config.policy
        };
        match HostPages::open(self.driver, ordinal as i32, bytes) {
            Ok(pages) => {
                let host = Card::new(ordinal, pages, policy);
                self.race_detector.inspect(|detector| detector.watch(&host));
                card.overflow_to(host);
            }
            Err(status) => log::warn!("GPU {ordinal} cannot overflow to host memory: {status}"),
        }
    }

    pub(crate) fn opened_gpu(&self, device: i32) -> Option<&Gpu> {
        self.gpus.get(device as usize)?.get()
    }

    pub(crate) fn opened_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().filter_map(OnceCell::get)
    }

    pub(super) fn card_covering(&self, address: u64) -> Option<&Card> {
        self.opened_gpus()
            .flat_map(|gpu| std::iter::once(&gpu.card).chain(gpu.card.overflow()))
            .find(|card| card.covers(address))
    }
}

impl Runtime {
    /// The allocations and frees that have reached the hook, on any thread.
    pub(crate) fn calls_seen(&self) -> (u64, u64) {
        self.opened_gpus()
            .fold(super::forward::counts(), |(allocations, frees), gpu| {
                let stats = gpu.card.stats(None);
                (allocations + stats.allocations, frees + stats.frees)
            })
    }
}
