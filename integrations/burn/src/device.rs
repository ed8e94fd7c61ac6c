//! The drop-in device.

use std::fmt;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn_tensor::TensorCreationOptions;
use tallow::{MemoryInfo, OutOfMemory, Pool, Size, Stats};

use crate::mode::IN_FORCE;
use crate::{Burn, Error, Mode};

/// A Burn device whose memory comes from tallow. It derefs to Burn's own.
///
/// Tensors on any Burn device for the same GPU come from tallow too, so `(*device).clone().autodiff()`
/// and the devices that tensors report need no wrapping.
///
/// CubeCL puts frees off. So each method that reads figures or releases memory first flushes
/// Burn's queues, which can wait for the GPU: call them between steps, not in them.
// Not an alias of `tallow::Device<Burn>`: Burn's constructors take `impl Into<..>`, which derefs
// nothing, and only a type of this crate can be given that conversion.
#[derive(Clone)]
pub struct Device(tallow::Device<Burn>);

impl Device {
    /// Installs tallow, opens a GPU, and proves that its tensors come from tallow.
    ///
    /// The mode is that of an earlier device. Failing one, it is [`Mode::Pages`] if CubeCL's
    /// `max_streams` was set to a number of several streams, and else [`Mode::Tensors`].
    ///
    /// # Errors
    ///
    /// If there is no driver or no such GPU, a setting is wrong, or Burn has used CUDA already.
    pub fn new_cuda(ordinal: usize) -> Result<Self, Error> {
        tallow::Device::new_cuda(ordinal).map(Self)
    }

    /// Like [`Self::new_cuda`], in the given mode.
    ///
    /// # Errors
    ///
    /// As for [`Self::new_cuda`], and if an earlier device has another mode.
    pub fn new_cuda_in_mode(ordinal: usize, mode: Mode) -> Result<Self, Error> {
        match *IN_FORCE.get_or_init(|| mode) {
            settled if settled == mode => Self::new_cuda(ordinal),
            settled => Err(Error::ModeSettled(settled)),
        }
    }

    /// The GPU if this crate has its `cuda` feature and the machine has one, and else the CPU.
    ///
    /// # Errors
    ///
    /// As for [`Self::new_cuda`] if there is a GPU, and else if the `flex` feature is off.
    pub fn cuda_if_available(ordinal: usize) -> Result<Self, Error> {
        tallow::Device::cuda_if_available(ordinal).map(Self)
    }

    /// Takes over a Burn device, with its autodiff settings. A GPU must have had no tensor yet,
    /// unless tallow has served it from the start.
    ///
    /// # Errors
    ///
    /// As for [`Self::new_cuda`], if it is a GPU.
    pub fn wrap(device: burn_tensor::Device) -> Result<Self, Error> {
        tallow::Device::wrap(device).map(Self)
    }

    /// Burn's own device. tallow goes on serving it.
    pub fn into_inner(self) -> burn_tensor::Device {
        self.0.into_inner()
    }

    /// All that tallow offers for a device of any framework. Of that, `on_out_of_memory` calls back
    /// on CubeCL's own thread, where no tensor may be made or dropped: use
    /// [`Self::retry_on_out_of_memory`] instead.
    pub fn tallow(&self) -> &tallow::Device<Burn> {
        &self.0
    }

    /// The mode in force. `None` if tallow does not manage this device's memory.
    pub fn mode(&self) -> Option<Mode> {
        IN_FORCE.get().copied().filter(|_| self.is_managed())
    }

    /// Whether its memory comes from tallow.
    pub fn is_managed(&self) -> bool {
        self.0.is_managed()
    }

    /// What tallow holds on the device, and how well it is reused.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// The device's memory as a whole, and tallow's part in it.
    ///
    /// # Errors
    ///
    /// If the driver will not say.
    pub fn memory_info(&self) -> Result<MemoryInfo, Error> {
        Ok(self.0.memory_info()?)
    }

    /// Lowers every peak to its current value.
    pub fn reset_peaks(&self) {
        self.0.reset_peaks();
    }

    /// Gives every idle page back to the driver, and returns the bytes released.
    ///
    /// # Errors
    ///
    /// If the driver fails. What could not be released stays in the cache.
    pub fn empty_cache(&self) -> Result<u64, Error> {
        Ok(self.0.empty_cache()?)
    }

    /// Like [`Self::empty_cache`], but stops once at most `bytes` are reserved.
    ///
    /// # Errors
    ///
    /// As for [`Self::empty_cache`].
    pub fn trim_to(&self, bytes: u64) -> Result<u64, Error> {
        Ok(self.0.trim_to(bytes)?)
    }

    /// The most memory that the process may have on the device, if that is limited.
    pub fn limit(&self) -> Option<u64> {
        self.0.limit()
    }

    /// Sets or lifts the limit, and releases idle pages that are above it.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<(), Error> {
        Ok(self.0.set_limit(limit)?)
    }

    /// tallow's report on `error`, if that came from running out of memory.
    pub fn explain(&self, error: &(impl fmt::Debug + ?Sized)) -> Option<OutOfMemory> {
        self.0.explain(error)
    }

    /// The largest block that can be had now, confirmed by allocating it.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails.
    pub fn largest_block(&self) -> Result<u64, Error> {
        Ok(self.0.largest_block()?)
    }

    /// The largest batch, up to `most`, with which `work` does not run out of memory, as
    /// [`tallow::Device::largest_batch`] finds it. `work` must return or read what it computes, or
    /// fusion leaves it out.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device, or the driver fails. The inner error is `work`'s.
    pub fn largest_batch<T, E>(
        &self,
        most: usize,
        work: impl FnMut(usize) -> Result<T, E>,
    ) -> Result<Result<usize, E>, Error> {
        Ok(self.0.largest_batch(most, work)?)
    }

    /// Runs `work`. Each time that it fails for want of memory, by an error or a panic, `make_room`
    /// may drop tensors and says whether to try again. The last failure is passed on as it came.
    ///
    /// Burn reports a failed allocation only when a tensor that depends on it is read, so `work`
    /// must read its result.
    ///
    /// # Errors
    ///
    /// Those of `work`.
    pub fn retry_on_out_of_memory<T, E>(
        &self,
        mut work: impl FnMut() -> Result<T, E>,
        mut make_room: impl FnMut() -> bool,
    ) -> Result<T, E> {
        loop {
            let failures = self.stats().failures;
            let outcome = catch_unwind(AssertUnwindSafe(&mut work));
            let ran_out = !matches!(outcome, Ok(Ok(_))) && self.stats().failures > failures;
            if !(ran_out && make_room()) {
                return outcome.unwrap_or_else(|panic| resume_unwind(panic));
            }
        }
    }

    /// A new, empty pool.
    pub fn create_pool(&self, name: &str) -> Pool {
        self.0.create_pool(name)
    }

    /// Runs `work`. The tensors that any thread makes on the device meanwhile come from `pool`.
    ///
    /// Burn makes a module's weights when they are first used, not when it is built.
    ///
    /// # Errors
    ///
    /// If the pool is of another device, or another thread is in such a scope.
    pub fn with_pool<T>(&self, pool: &Pool, work: impl FnOnce() -> T) -> Result<T, Error> {
        Ok(self.0.with_pool(pool, work)?)
    }
}

impl Deref for Device {
    type Target = burn_tensor::Device;

    fn deref(&self) -> &burn_tensor::Device {
        &self.0
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<&Device> for TensorCreationOptions {
    fn from(device: &Device) -> Self {
        Self::from(&**device)
    }
}
