//! The settings, and a card for each GPU that has been used.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use once_cell::sync::OnceCell;

use super::background::{self, Answerer};
use super::neighbours::Neighbourhood;
use super::pinned::PinnedCard;
use super::scopes::DeviceScopes;
use super::simulator::RaceDetector;
use super::watched::Generation;
use super::{Runtime, guard_against_fork, is_forked};
use crate::backend::cuda::{CudaBackend, Driver, HostPages, MAX_DEVICES, capture};
use crate::backend::{Backend, Outcome, Status};
use crate::card::Card;
use crate::channel::{Address, Machine};
use crate::config::CardSettings;
use crate::lanes::Observer;
use crate::policy::tuning::LONG_IDLE;
use crate::{Config, Size, machine};

pub(crate) struct Gpus {
    driver: &'static Driver,
    generation: Arc<Generation>,
    config: Config,
    /// For every card.
    observers: Vec<Arc<dyn Observer>>,
    race_detector: Option<RaceDetector>,
    answerer: Answerer,
    slots: Box<[OnceCell<Gpu>]>,
}

pub(crate) struct Gpu {
    card: Card,
    scopes: DeviceScopes,
    pinned: OnceCell<PinnedCard>,
}

impl Gpu {
    pub(crate) fn card(&self) -> &Card {
        &self.card
    }

    pub(crate) fn scopes(&self) -> &DeviceScopes {
        &self.scopes
    }

    /// Its cache of pinned host memory, if that has been used.
    pub(super) fn pinned(&self) -> Option<&PinnedCard> {
        self.pinned.get()
    }
}

impl Gpus {
    /// To be called when a call of the program's has run out of memory.
    pub(crate) fn note_refusal(&self) {
        let is_meant = || self.cards().any(|card| card.last_resort().is_probing());
        if let Some(detector) = self.race_detector.filter(|_| !is_meant()) {
            detector.note_refusal();
        }
    }

    pub(super) fn new(
        driver: &'static Driver,
        generation: Arc<Generation>,
        config: Config,
        observers: Vec<Arc<dyn Observer>>,
        race_detector: Option<RaceDetector>,
        answerer: Answerer,
    ) -> Self {
        Self {
            driver,
            generation,
            config,
            observers,
            race_detector,
            answerer,
            slots: (0..MAX_DEVICES).map(|_| OnceCell::new()).collect(),
        }
    }

    pub(crate) fn driver(&self) -> &'static Driver {
        self.driver
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// `None` unless the driver is the simulated one, and wants to be told of blocks.
    pub(crate) fn race_detector(&self) -> Option<RaceDetector> {
        self.race_detector.filter(|detector| detector.is_watching())
    }

    pub(crate) fn opened(&self, device: i32) -> Option<&Gpu> {
        self.slots.get(device as usize)?.get()
    }

    /// The card of the thread's current context, if it has been opened.
    pub(super) fn current_card(&self) -> Option<&Card> {
        Some(&self.opened(self.driver.current_device().ok()?)?.card)
    }

    /// Those that have been opened.
    pub(crate) fn cards(&self) -> impl Iterator<Item = &Card> {
        (self.slots.iter()).filter_map(|slot| Some(&slot.get()?.card))
    }

    pub(crate) fn card_covering(&self, address: u64) -> Option<&Card> {
        (self.cards().flat_map(Card::with_overflow)).find(|card| card.covers(address))
    }

    /// Opens the GPU's card when it is first asked for.
    pub(crate) fn open(&'static self, device: i32) -> Outcome<&'static Gpu> {
        if is_forked() {
            return Err(Status::NOT_INITIALIZED);
        }
        let slot = self.slots.get(device as usize);
        let slot = slot.ok_or(Status::INVALID_DEVICE)?;
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        // Before the cell, since each may take the loader's lock.
        self.driver.device_count()?;
        guard_against_fork();
        self.start_threads();
        slot.get_or_try_init(|| {
            let card = Card::new(
                device as usize,
                self.open_backend(device)?,
                self.config.card,
            );
            for observer in &self.observers {
                card.lanes().observers().add(Arc::clone(observer));
            }
            if self.config.observe_only {
                card.supply().limit().set(u64::MAX);
            } else {
                self.neighbours_on(device)
                    .inspect(|&others| card.share_with(others));
                self.race_detector.inspect(|detector| detector.watch(&card));
                if self.config.overflow.of(card.properties().capacity) > 0
                    && let Err(status) = self.open_overflow(&card)
                {
                    log::warn!("GPU {device} cannot overflow to host memory: {status}");
                }
            }
            Ok(Gpu {
                card,
                scopes: DeviceScopes::new(&self.generation),
                pinned: OnceCell::new(),
            })
        })
    }

    /// Opens the GPU's pinned cache when it is first asked for. It serves also while tallow is
    /// disabled, since the driver has no such cache.
    pub(crate) fn open_pinned(&'static self, device: i32) -> Outcome<&'static PinnedCard> {
        let new = || PinnedCard::new(self.driver, device, self.settings_for_host_pages());
        Ok(self.open(device)?.pinned.get_or_init(new))
    }

    /// `None` if the process keeps to itself.
    pub(crate) fn neighbours_on(&self, device: i32) -> Option<Neighbourhood> {
        Some(Neighbourhood::new(self.driver, device, self.address()?))
    }

    /// The same in all processes that share the card, and in no other.
    pub(crate) fn card_identity(&self, device: i32) -> Outcome<String> {
        let id = self.driver.device_id(device)?;
        Ok(self.machine().name_card(id))
    }

    fn machine(&self) -> Machine {
        (self.race_detector).map_or(Machine::REAL, RaceDetector::machine)
    }

    /// Not kept from the installation: a worker that was forked after that has its own.
    fn address(&self) -> Option<Address> {
        (self.config.enabled && self.config.background).then(|| Address::own(self.machine()))
    }

    fn start_threads(&'static self) {
        let door = self.address().map(|address| (address, self.answerer));
        let period = match (self.config.release_idle_after, door) {
            (Some(period), _) => period,
            (None, Some(_)) => LONG_IDLE,
            (None, None) => Duration::MAX,
        };
        background::start(period, || self.release_unneeded(), door);
    }

    /// What the program has told the driver's pool on `card` to keep. For tallow's own threads, which
    /// may run beside any capture.
    pub(crate) fn bytes_to_keep(&self, card: &Card) -> u64 {
        let _relaxed = capture::Relaxed::new(self.driver);
        (self.driver.release_threshold(card.ordinal() as i32)).unwrap_or(u64::MAX)
    }

    pub(crate) fn release_unneeded(&self) {
        let is_serving = self.config.enabled && !self.config.observe_only;
        let Some(runtime) = Runtime::if_open().filter(|_| is_serving) else {
            return;
        };
        for gpu @ Gpu { card, .. } in self.slots.iter().filter_map(OnceCell::get) {
            if self.config.release_idle_after.is_some() {
                runtime.on_behalf_of(card, || card.release_unneeded());
                (gpu.pinned()).inspect(|pinned| pinned.card().release_unneeded());
            } else {
                let threshold = || self.bytes_to_keep(card);
                runtime.on_behalf_of(card, || card.release_long_idle(threshold));
            }
        }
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
        if self.config.card.guard_pages && !backend.properties().can_map() {
            log::warn!("GPU {device} has no guard pages, which need virtual memory");
        }
        Ok(backend)
    }

    /// Opens the card's host pages when they are first asked for. The setting limits their default pool.
    pub(crate) fn open_overflow<'a>(&self, card: &'a Card) -> Outcome<&'a Card> {
        if let Some(host) = card.overflow() {
            return Ok(host);
        }
        let (ordinal, limit) = (
            card.ordinal(),
            self.config.overflow.of(card.properties().capacity),
        );
        let capacity = machine::host_total().unwrap_or(0).max(limit);
        let pages = HostPages::open(self.driver, ordinal as i32, capacity)?;
        let host = Card::new(ordinal, pages, self.settings_for_host_pages());
        host.default_pool().set_limit(limit);
        self.race_detector.inspect(|detector| detector.watch(&host));
        Ok(card.overflow_to(host))
    }

    /// The limit and the headroom are meant for the GPU's own memory.
    fn settings_for_host_pages(&self) -> CardSettings {
        CardSettings {
            headroom: Some(Size::bytes(0)),
            limit: None,
            ..self.config.card
        }
    }
}
