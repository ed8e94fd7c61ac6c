//! What a framework must supply to get a [`Device`](crate::Device).

use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::{Error, Location};

/// Translates between tallow and one framework. It is a name for that framework, and has no value.
pub trait Adapter: 'static {
    /// The framework's own device.
    type Device: Clone + Send + Sync + 'static;
    /// What the framework's own constructors fail with.
    type Error;

    /// Whether the framework was built with CUDA.
    const HAS_CUDA: bool = true;

    /// Whether the framework allocates on a thread of its own, so that tallow cannot tell who asked.
    ///
    /// A pool or label scope then holds for the whole device, and [flushes](Self::flush) when it
    /// begins and ends. One thread's scopes may nest; another thread's are refused meanwhile.
    const SCOPES_ARE_DEVICE_WIDE: bool = false;

    /// Words, any of which in an error's `Debug` text means that the GPU was out of memory.
    const OUT_OF_MEMORY_MESSAGES: &[&str] = &["CUDA_ERROR_OUT_OF_MEMORY"];

    /// Opens a GPU. tallow is installed by then.
    fn open_cuda(ordinal: usize) -> Result<Self::Device, Self::Error>;

    /// Opens the CPU.
    fn open_host() -> Result<Self::Device, Self::Error>;

    /// Where the memory of `device` is.
    fn location(device: &Self::Device) -> Location;

    /// The handle of the CUDA stream that `device` allocates on, if the framework tells.
    fn stream(_device: &Self::Device) -> Option<usize> {
        None
    }

    /// The same stream as cudarc has it, if the framework's tensors are slices of tallow's cudarc.
    /// tallow can then tell when a [layer](crate::Layers) is used out of turn.
    fn cudarc_stream(_device: &Self::Device) -> Option<Arc<CudaStream>> {
        None
    }

    /// Whether each tensor is an allocation of its own. If not, no [layer](crate::Layers) can leave
    /// the card, since its memory holds other tensors too.
    fn allocates_each_tensor(_device: &Self::Device) -> bool {
        true
    }

    /// Makes the framework pass on the allocations and frees that it has put off, and returns when
    /// it has.
    fn flush(_device: &Self::Device) {}

    /// Allocates and frees on a GPU through the framework, so that tallow can see both calls come.
    /// A request for no bytes leaves no trace in the statistics. `None` if there is no way to.
    fn allocate_and_free(device: &Self::Device) -> Option<Result<(), Self::Error>>;

    /// Turns one of tallow's errors into the framework's.
    fn error(error: Error) -> Self::Error;
}

/// A framework that can open a GPU with a stream of its own.
pub trait StreamAdapter: Adapter {
    /// Like [`Adapter::open_cuda`], with a new stream.
    fn open_cuda_with_stream(ordinal: usize) -> Result<Self::Device, Self::Error>;
}

/// The adapter for any framework, or none: its device is only a [`Location`].
#[derive(Debug)]
pub enum ByOrdinal {}

impl Adapter for ByOrdinal {
    type Device = Location;
    type Error = Error;

    fn open_cuda(ordinal: usize) -> Result<Location, Error> {
        Ok(Location::Cuda(ordinal))
    }

    fn open_host() -> Result<Location, Error> {
        Ok(Location::Host)
    }

    fn location(device: &Location) -> Location {
        *device
    }

    fn allocate_and_free(_: &Location) -> Option<Result<(), Error>> {
        None
    }

    fn error(error: Error) -> Error {
        error
    }
}
