//! The drop-in device.

use std::fmt;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn_tensor::TensorCreationOptions;
use tallow::Location;

use crate::cube_mode::IN_FORCE;
use crate::{Burn, CubeMode, Error};

/// A Burn device whose memory comes from tallow. It derefs to [`tallow::Device`], which has the
/// figures, limits, pools and reports, and that derefs to Burn's own device.
///
/// Tensors on any Burn device for the same GPU come from tallow too, so the devices that tensors
/// report need no wrapping.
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
    /// The mode is that of an earlier device. Failing one, it is [`CubeMode::Pages`] if CubeCL's
    /// `max_streams` was set to a number of several streams, and else [`CubeMode::Tensors`].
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
    pub fn new_cuda_in_mode(ordinal: usize, mode: CubeMode) -> Result<Self, Error> {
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

    /// The CPU, through Burn's `flex` back end.
    ///
    /// # Errors
    ///
    /// If the `flex` feature is off, or a setting is wrong.
    pub fn cpu() -> Result<Self, Error> {
        tallow::Device::cpu().map(Self)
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

    /// How the work is shared with CubeCL. `None` unless tallow serves this device's GPU.
    pub fn cube_mode(&self) -> Option<CubeMode> {
        let is_served = self.is_managed() && self.memory_location() != Location::Host;
        IN_FORCE.get().copied().filter(|_| is_served)
    }

    /// Runs `work`. Each time that it fails for want of memory, by an error or a panic, `make_room`
    /// may drop tensors and says whether to try again. The last failure is passed on as it came.
    ///
    /// Burn reports a failed allocation only when a tensor that depends on it is read, so `work`
    /// must read its result. This takes the place of [`tallow::Device::on_out_of_memory`], which
    /// calls back on CubeCL's own thread, where no tensor may be made or dropped.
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
}

impl Deref for Device {
    type Target = tallow::Device<Burn>;

    fn deref(&self) -> &Self::Target {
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
        Self::from(&*device.0)
    }
}
