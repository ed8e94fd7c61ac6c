//! A drop-in [Burn](https://burn.dev) device whose tensors come from the [`tallow`] allocator.
//!
//! ```no_run
//! use burn_tensor::Tensor;
//!
//! let device = tallow_burn::Device::new_cuda(0)?; // derefs to Burn's device
//! let x = Tensor::<2>::zeros([100, 100], &device); // this and all that follows come from tallow
//! println!("{}", device.stats());
//! # Ok::<(), tallow_burn::Error>(())
//! ```
//!
//! Make it before Burn first uses CUDA. It needs the `cuda` feature; `flex` adds a CPU to fall back
//! on.

mod adapter;
#[cfg(feature = "cuda")]
mod cube;
mod cube_mode;
mod device;
mod error;
#[cfg(feature = "cuda")]
mod pass_through;

pub use adapter::Burn;
pub use cube_mode::CubeMode;
pub use device::Device;
pub use error::Error;
pub use tallow;

// For C and C++ code in the program, which reaches the driver through the CUDA runtime.
#[cfg(feature = "cuda")]
tallow::link!();

/// The layers of a model that may be larger than the card, from [`tallow::Device::loader`].
pub type Layers<L> = tallow::Layers<L, Burn>;
