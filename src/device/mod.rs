//! A framework's device, and what tallow adds to it.

mod choosing;
mod pools;
mod reports;
mod scope;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

pub use pools::Pool;
pub use reports::Mode;
pub use scope::{Scope, ScopeReport, Scoped, ScopedGuard, Survivor};

use crate::card::Card;
use crate::install::installed;
use crate::order::Wait;
use crate::runtime::{self, Gpu, Runtime};
use crate::{
    Adapter, ByOrdinal, Error, Location, MemoryInfo, Shortage, Size, Stats, Status, StreamAdapter,
    host,
};

/// A framework's device whose memory comes from tallow. It derefs to the framework's own.
///
/// The figures and limits are those of the whole GPU in this process, whoever allocated. On the CPU
/// they are those of [`HostAllocator`](crate::HostAllocator), if the program has chosen it. Where
/// tallow does not manage the memory, the figures are zero.
pub struct Device<A: Adapter = ByOrdinal> {
    inner: A::Device,
    gpu: Option<&'static Gpu>,
}

/// The GPU with this ordinal, for programs that make their framework's devices themselves.
/// Installs tallow if need be.
///
/// ```no_run
/// println!("{}", tallow::device(0)?.stats());
/// # Ok::<(), tallow::Error>(())
/// ```
///
/// # Errors
///
/// As for [`install`](crate::install), and if there is no such GPU.
pub fn device(ordinal: usize) -> Result<Device, Error> {
    Device::new_cuda(ordinal)
}

/// How many GPUs the driver sees. Installs tallow if need be.
///
/// # Errors
///
/// As for [`install`](crate::install), and if the driver cannot start.
pub fn device_count() -> Result<usize, Error> {
    match installed()?.driver().device_count() {
        Err(Status::NO_DEVICE) => Ok(0),
        count => Ok(count?),
    }
}

fn require_gpu(ordinal: usize) -> Result<(), Error> {
    let count = device_count()?;
    (ordinal < count)
        .then_some(())
        .ok_or(Error::NoDevice { ordinal, count })
}

fn open_host() -> Result<(), Error> {
    host::check_settings()?;
    host::card().map_or(Ok(()), crate::report::host::watch)
}

impl<A: Adapter> Device<A> {
    /// Installs tallow, opens a GPU, and proves that its tensors come from tallow.
    ///
    /// # Errors
    ///
    /// If there is no driver or no such GPU, a setting is wrong, or tallow is not in the path.
    pub fn new_cuda(ordinal: usize) -> Result<Self, A::Error> {
        Self::open(ordinal, A::open_cuda)
    }

    /// The GPU if the framework was built with CUDA and the machine has one, and else the CPU.
    ///
    /// # Errors
    ///
    /// As for [`Self::new_cuda`], if there is a GPU.
    pub fn cuda_if_available(ordinal: usize) -> Result<Self, A::Error> {
        match A::HAS_CUDA.then(device_count) {
            None | Some(Ok(0) | Err(Error::NoDriver(_))) => Self::cpu(),
            // The framework may well have a GPU there, although tallow cannot serve it.
            Some(Err(Error::Unsupported)) => {
                log::warn!("{}", Error::Unsupported);
                let inner = A::open_cuda(ordinal).or_else(|_| A::open_host())?;
                Ok(Self { inner, gpu: None })
            }
            Some(_) => Self::new_cuda(ordinal),
        }
    }

    /// The CPU. Its memory is tallow's if [`HostAllocator`](crate::HostAllocator) is the global
    /// allocator.
    ///
    /// # Errors
    ///
    /// If the framework has no back end for it, a setting is wrong, or a trace cannot be written.
    pub fn cpu() -> Result<Self, A::Error> {
        Self::wrap(A::open_host()?)
    }

    /// Takes over a device that the program has made. Its earlier tensors stay the driver's.
    ///
    /// # Errors
    ///
    /// As for [`Self::new_cuda`], if it is a GPU.
    pub fn wrap(inner: A::Device) -> Result<Self, A::Error> {
        let Location::Cuda(ordinal) = A::location(&inner) else {
            if A::location(&inner) == Location::Host {
                open_host().map_err(A::error)?;
            }
            return Ok(Self { inner, gpu: None });
        };
        let checked = crate::check(|| A::allocate_and_free(&inner).ok_or(None)?.map_err(Some));
        if let Err(Some(error)) = checked.map_err(A::error)? {
            return Err(error);
        }
        let (Some(gpus), Ok(runtime)) = (runtime::serving(), Runtime::get()) else {
            return Ok(Self { inner, gpu: None });
        };
        if A::stream(&inner).is_some_and(|stream| !runtime.streams().is_known(stream)) {
            let missed = "creation of its stream";
            return Err(A::error(Error::NotHooked { missed }));
        }
        require_gpu(ordinal).map_err(A::error)?;
        let gpu = gpus
            .open(ordinal as i32)
            .map_err(|status| A::error(status.into()))?;
        Ok(Self {
            inner,
            gpu: Some(gpu),
        })
    }

    fn open(
        ordinal: usize,
        open: fn(usize) -> Result<A::Device, A::Error>,
    ) -> Result<Self, A::Error> {
        // Without CUDA, the framework's own error says best what is missing.
        if A::HAS_CUDA {
            require_gpu(ordinal).map_err(A::error)?;
        }
        Self::wrap(open(ordinal)?)
    }

    /// The framework's own device. tallow goes on serving it.
    pub fn into_inner(self) -> A::Device {
        self.inner
    }

    /// Where its memory is.
    pub fn memory_location(&self) -> Location {
        A::location(&self.inner)
    }

    /// Whether its memory comes from tallow.
    pub fn is_managed(&self) -> bool {
        self.card().is_ok()
    }

    /// What tallow holds on the device, and how well it is reused.
    pub fn stats(&self) -> Stats {
        self.watched_and_flushed()
            .map(|card| card.stats(None))
            .unwrap_or_default()
    }

    /// The device's memory as a whole, and tallow's part in it.
    ///
    /// # Errors
    ///
    /// If the driver will not say.
    pub fn memory_info(&self) -> Result<MemoryInfo, Error> {
        let card = match (self.watched_and_flushed(), self.memory_location()) {
            (_, Location::Host) => return Ok(host::memory_info()),
            (Some(card), _) => card,
            // With tallow disabled the card stays empty, but can still ask the driver.
            (None, Location::Cuda(ordinal)) => installed()?.open(ordinal as i32)?.card(),
            (None, _) => return Ok(MemoryInfo::default()),
        };
        Ok(card.memory_info()?)
    }

    /// Lowers every peak to its current value.
    pub fn reset_peaks(&self) {
        if let Some(card) = self.watched_and_flushed() {
            card.reset_peaks(None);
        }
    }

    /// Gives every idle page back to the driver, after waiting for the work that still uses it.
    /// Returns the bytes released.
    ///
    /// # Errors
    ///
    /// If the driver fails. What could not be released stays in the cache.
    pub fn empty_cache(&self) -> Result<u64, Error> {
        self.trim_to(0)
    }

    /// Like [`Self::empty_cache`], but stops once at most `bytes` are reserved.
    ///
    /// # Errors
    ///
    /// As for [`Self::empty_cache`].
    pub fn trim_to(&self, bytes: u64) -> Result<u64, Error> {
        Ok(self
            .flushed()
            .map_or(Ok(0), |card| card.empty(None, bytes))?)
    }

    /// The most memory that the process may have on the device, if that is limited.
    pub fn limit(&self) -> Option<u64> {
        self.card()
            .ok()
            .map(|card| card.supply().limit().bytes())
            .filter(|&limit| limit != u64::MAX)
    }

    /// Sets or lifts the limit, and releases idle pages that are above it. Live tensors stay.
    /// A percentage is of the card.
    ///
    /// On the CPU, where a failed allocation would abort the program, the limit only bounds the
    /// pool: the inner allocator serves the rest, which is counted in [`Stats::failures`].
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<(), Error> {
        let card = self.card()?;
        A::flush(&self.inner);
        card.set_limit(limit, Wait::UntilDone)?;
        Ok(())
    }

    /// Has `callback` run before an allocation fails, in place of any earlier one. It may drop
    /// tensors, and returns whether to try again. It runs on the allocating thread, under none of
    /// tallow's locks. On the CPU it never runs, since tallow refuses nothing there.
    ///
    /// With a framework that [allocates on a thread of its own](Adapter::SCOPES_ARE_DEVICE_WIDE),
    /// as Burn does, that is the framework's thread, and the callback must not touch tensors.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device.
    pub fn on_out_of_memory(
        &self,
        callback: impl Fn(&Shortage) -> bool + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.card()?.last_resort().set_callback(Arc::new(callback));
        Ok(())
    }

    pub(crate) fn gpu(&self) -> Result<&'static Gpu, Error> {
        self.gpu
            .filter(|_| !runtime::is_forked())
            .ok_or_else(|| Error::NotManaged(self.memory_location()))
    }

    pub(crate) fn card(&self) -> Result<&'static Card, Error> {
        let on_host = (self.memory_location() == Location::Host).then(host::card);
        on_host.flatten().map_or_else(|| Ok(self.gpu()?.card()), Ok)
    }

    /// The card, once it has been told of every tensor that was dropped.
    pub(crate) fn flushed(&self) -> Option<&'static Card> {
        let card = self.card().ok()?;
        A::flush(&self.inner);
        Some(card)
    }
}

impl<A: StreamAdapter> Device<A> {
    /// Like [`Self::new_cuda`], with a stream of its own in place of the default one.
    ///
    /// # Errors
    ///
    /// As for [`Self::new_cuda`].
    pub fn new_cuda_with_stream(ordinal: usize) -> Result<Self, A::Error> {
        Self::open(ordinal, A::open_cuda_with_stream)
    }
}

impl<A: Adapter> Deref for Device<A> {
    type Target = A::Device;

    fn deref(&self) -> &A::Device {
        &self.inner
    }
}

impl<A: Adapter> Clone for Device<A> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            gpu: self.gpu,
        }
    }
}

impl<A: Adapter<Device: fmt::Debug>> fmt::Debug for Device<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
