//! Loads weights within a budget, in either of two ways.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::Layers;
use super::loading::{Budgets, Loading, gather};
use crate::card::Card;
use crate::install::installed;
use crate::machine::{self, Machine, ThisMachine};
use crate::policy::room_for_temporaries;
use crate::runtime::scopes::OpenPool;
use crate::{Adapter, ByOrdinal, Device, Error, Size, books};

/// Loads a model that may be larger than the card.
///
/// If the weights fit their budget, it changes nothing. So it does on the CPU and with tallow
/// disabled.
///
/// ```no_run
/// # struct Block;
/// # impl Block {
/// #     fn load(_: usize) -> Result<Self, tallow::Error> { Ok(Self) }
/// #     fn forward(&self, x: u32) -> u32 { x }
/// # }
/// # let (device, mut x) = (tallow::device(0)?, 0);
/// let blocks = device.loader().load_layers(32, Block::load)?;
/// for index in 0..blocks.len() {
///     x = blocks.enter(index)?.forward(x);
/// }
/// # Ok::<(), tallow::Error>(())
/// ```
#[must_use]
pub struct Loader<'a, A: Adapter = ByOrdinal> {
    device: &'a Device<A>,
    budget: Option<Size>,
    room: Option<Size>,
    host: Option<Size>,
    stream: Option<Arc<CudaStream>>,
}

impl<A: Adapter> Device<A> {
    /// Begins to load a model that may be larger than the card.
    pub fn loader(&self) -> Loader<'_, A> {
        Loader {
            device: self,
            budget: None,
            room: None,
            host: None,
            stream: A::cudarc_stream(self),
        }
    }
}

impl<A: Adapter> Loader<'_, A> {
    /// What stays free on the card for temporaries, caches and whatever is loaded later. A percentage
    /// is of the card.
    ///
    /// With neither this nor a budget, it is an eighth of what is available, from 1 GiB to 4 GiB, but
    /// never more than half.
    pub fn room(mut self, room: Size) -> Self {
        self.room = Some(room);
        self
    }

    /// The most that the weights may have of the card. A percentage is of the card.
    pub fn budget(mut self, budget: Size) -> Self {
        self.budget = Some(budget);
        self
    }

    /// The most that they may have of the host's memory, in place of all that is available. A
    /// percentage is of the host's.
    pub fn host_budget(mut self, budget: Size) -> Self {
        self.host = Some(budget);
        self
    }

    /// The stream on which layers of cudarc's slices are used. A framework's device tells its own.
    pub fn stream(mut self, stream: &Arc<CudaStream>) -> Self {
        self.stream = Some(Arc::clone(stream));
        self
    }

    /// Makes `count` layers, by calling `load` with each index in turn. As many stay on the card as
    /// the budget allows. The others are kept in pinned host memory, and stream.
    ///
    /// All that `load` leaves on the card belongs to its layer. If that streams, it can only be read,
    /// and only in its [turn](Layers::enter). So make shared tensors, caches and trained weights
    /// outside `load`, or inside another [pool](Device::with_pool).
    ///
    /// # Errors
    ///
    /// Those of `load`. If layers have to stream, also [`Error::BudgetTooSmall`],
    /// [`Error::HostTooSmall`] and [`Error::CannotStream`], and if the driver fails.
    pub fn load_layers<L, E: From<A::Error>>(
        self,
        count: usize,
        mut load: impl FnMut(usize) -> Result<L, E>,
    ) -> Result<Layers<L, A>, E> {
        let device = self.device;
        let Some(card) = self.card() else {
            let values = (0..count).map(load).collect::<Result<_, _>>()?;
            return Ok(Layers::new(device, values, None));
        };
        let mut loading = Loading::new(device, count, self.budgets(card));
        let mut values = Vec::new();
        for index in 0..count {
            let pool = loading.begin_layer().map_err(A::error)?;
            values.push(
                device
                    .with_pool(&pool, || load(index))
                    .map_err(A::error)??,
            );
            loading.end_layer(&pool).map_err(A::error)?;
        }
        let ring = loading.finish(self.stream).map_err(A::error)?;
        Ok(Layers::new(device, values, ring))
    }

    /// Runs `load`, for a model that cannot be edited. What passes the budget gets pages of host
    /// memory, which kernels reach over the bus. The tensors are ordinary ones in every other way.
    ///
    /// # Errors
    ///
    /// Those of `load`, which runs out of memory if the host has too little. If the driver fails.
    pub fn load<T, E: From<A::Error>>(self, load: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let open_host = |card| {
            let host = installed().ok()?.open_overflow(card);
            let warn = |status: &_| log::warn!("weights cannot have host pages: {status}");
            Some((card, host.inspect_err(warn).ok()?))
        };
        let Some((card, host)) = self.card().and_then(open_host) else {
            return load();
        };
        let (budgets, pool) = (self.budgets(card), self.device.create_pool("weights"));
        let excess = OpenPool::new(host, &books::Pool::new("weights"));
        excess.pool().set_limit(budgets.host);
        pool.inner().set_limit(budgets.card);
        pool.inner().send_excess_to(excess.pool());

        let model = self.device.with_pool(&pool, load).map_err(A::error)??;
        let settle = || {
            gather(self.device, [&pool])?;
            Ok::<_, Error>(host.empty(Some(excess.pool()), 0)?)
        };
        settle().map_err(A::error)?;
        Ok(model)
    }

    /// `None` where all weights must stay where the framework puts them.
    fn card(&self) -> Option<&'static Card> {
        let card = self.device.gpu().ok().and(self.device.flushed())?;
        let obstacle = if !card.properties().can_map() {
            "the card has no virtual memory support"
        } else if !A::allocates_each_tensor(self.device) {
            "the framework keeps them in pages of its own"
        } else {
            return Some(card);
        };
        log::warn!("all weights must fit on the card, since {obstacle}");
        None
    }

    fn budgets(&self, card: &Card) -> Budgets {
        let of_card = |size: Size| size.of(card.properties().capacity);
        let available = (card.supply()).available_to(self.device.serving_pool().inner());
        let room = match (self.room, self.budget) {
            (Some(room), _) => of_card(room),
            (None, Some(_)) => 0,
            (None, None) => room_for_temporaries(available),
        };
        let of_host = |size: Size| size.of(machine::host_total().unwrap_or(u64::MAX));
        let on_host = || ThisMachine.host_available().unwrap_or(u64::MAX);
        Budgets {
            available,
            card: (available.saturating_sub(room)).min(self.budget.map_or(u64::MAX, of_card)),
            host: self.host.map_or_else(on_host, of_host),
        }
    }
}

impl<A: Adapter> fmt::Debug for Loader<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Loader"))
            .field("budget", &self.budget)
            .field("room", &self.room)
            .field("host", &self.host)
            .finish_non_exhaustive()
    }
}
