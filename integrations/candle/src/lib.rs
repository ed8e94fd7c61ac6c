//! A drop-in candle device whose tensors come from [`tallow`], a caching, defragmenting GPU memory
//! allocator.
//!
//! ```no_run
//! use candle_core::{DType, Tensor};
//!
//! let device = tallow_candle::Device::new_cuda(0)?; // Derefs to `candle_core::Device`.
//! let x = Tensor::zeros((100, 100), DType::F32, &device)?;
//! let y = x.matmul(&x)?; // Every intermediate comes from tallow too.
//! println!("{}", device.stats());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The `cuda` feature switches on candle's. Without it the crate still compiles:
//! [`new_cuda`](tallow::Device::new_cuda) gives candle's usual error, and
//! [`cuda_if_available`](tallow::Device::cuda_if_available) gives the CPU.

#[cfg(feature = "cuda")]
mod arena;
mod training;

#[cfg(feature = "cuda")]
use std::sync::Arc;

use candle_core::{DType, DeviceLocation, Error, Result, Tensor};
#[cfg(feature = "cuda")]
use tallow::cudarc::driver::CudaStream;
use tallow::{Adapter, Location, StreamAdapter};

#[cfg(feature = "cuda")]
pub use arena::TensorArena;
pub use tallow;
pub use training::{
    Accumulator, Step, Tape, Trainer, dropout, is_replaying, remember, without_gradient,
};

tallow::link!();

/// A candle device whose memory comes from tallow. Its methods are those of [`tallow::Device`] and,
/// through `Deref`, those of [`candle_core::Device`].
///
/// The constructors return candle's errors, as candle's own do. One of tallow's travels in
/// [`Error::Cuda`], and can be had back by downcasting to [`tallow::Error`].
pub type Device = tallow::Device<Candle>;

/// The layers of a model that may be larger than the card, from [`tallow::Device::loader`].
pub type Layers<L> = tallow::Layers<L, Candle>;

/// The [`Adapter`] for candle.
#[derive(Debug)]
pub enum Candle {}

impl Adapter for Candle {
    type Device = candle_core::Device;
    type Error = Error;

    // Any crate in the program can switch candle's CUDA on, so our own feature does not tell.
    // Without it, candle's CUDA device is an empty placeholder.
    const HAS_CUDA: bool = size_of::<candle_core::CudaDevice>() > 0;

    fn open_cuda(ordinal: usize) -> Result<Self::Device> {
        candle_core::Device::new_cuda(ordinal)
    }

    fn open_host() -> Result<Self::Device> {
        Ok(candle_core::Device::Cpu)
    }

    fn location(device: &Self::Device) -> Location {
        match device.location() {
            DeviceLocation::Cpu => Location::Host,
            DeviceLocation::Cuda { gpu_id } => Location::Cuda(gpu_id),
            DeviceLocation::Metal { .. } => Location::Other,
        }
    }

    #[cfg(feature = "cuda")]
    fn stream(device: &Self::Device) -> Option<usize> {
        let stream = device.as_cuda_device().ok()?.cuda_stream();
        Some(stream.cu_stream().addr())
    }

    #[cfg(feature = "cuda")]
    fn cudarc_stream(device: &Self::Device) -> Option<Arc<CudaStream>> {
        Some(device.as_cuda_device().ok()?.cuda_stream())
    }

    fn allocate_and_free(device: &Self::Device) -> Option<Result<()>> {
        Some(Tensor::zeros(0, DType::U8, device).map(drop))
    }

    fn error(error: tallow::Error) -> Error {
        Error::Cuda(Box::new(error))
    }
}

impl StreamAdapter for Candle {
    fn open_cuda_with_stream(ordinal: usize) -> Result<Self::Device> {
        candle_core::Device::new_cuda_with_stream(ordinal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_whether_candle_has_cuda() {
        assert_eq!(Candle::HAS_CUDA, candle_core::utils::cuda_is_available());
    }

    #[cfg(not(feature = "cuda"))]
    #[test]
    fn without_cuda_it_behaves_as_candles_device_does() -> Result<()> {
        let error = Device::new_cuda(0).unwrap_err().to_string();
        assert!(error.contains("not been built with cuda"), "{error}");

        let device = Device::cuda_if_available(0)?;
        assert!(device.is_cpu());
        let sum = Tensor::new(&[1u32, 2], &device)?.sum_all()?;
        assert_eq!(sum.to_scalar::<u32>()?, 3);
        Ok(())
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
