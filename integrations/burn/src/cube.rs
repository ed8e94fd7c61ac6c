//! Sets up CubeCL, which allocates for Burn, so that it asks tallow.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use burn_dispatch::DispatchDevice;
use burn_tensor::Device;
use cubecl::client::Client;
use cubecl::config::memory::CudaAllocator;
use cubecl::config::streaming::StreamingConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::device::CudaDevice;
use cubecl_environment::stream::StreamId;

use crate::cube_mode::IN_FORCE;
use crate::{CubeMode, Error, pass_through};

/// The ordinal of a CUDA device.
pub(crate) fn ordinal(device: &Device) -> Option<usize> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(cubecl::Device::Cuda(cuda)) => Some(cuda.index),
        _ => None,
    }
}

fn client(ordinal: usize) -> Client {
    cubecl::Device::Cuda(CudaDevice::new(ordinal)).client()
}

/// Sets a GPU up unless that is done, and allocates and frees on it. If tallow is disabled or only
/// observes, Burn is left as it comes.
pub(crate) fn open(ordinal: usize) -> Result<(), Error> {
    static SET_UP: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

    let gpu = tallow::device(ordinal)?;
    if !gpu.is_managed() {
        return allocate_and_free(&client(ordinal));
    }
    let mut set_up = SET_UP.lock().unwrap_or_else(PoisonError::into_inner);
    // CubeCL reads its configuration when it opens a GPU, so none is open if there is none yet.
    let may_be_open = CubeClRuntimeConfig::storage().lock().is_some();
    let mode = configure();
    let client = client(ordinal);

    let allocations = gpu.stats().allocations;
    allocate_and_free(&client)?;
    if set_up.contains(&ordinal) {
        return Ok(());
    }
    if may_be_open && (gpu.stats().allocations == allocations || !has_streams_for(mode, &client)) {
        return Err(Error::UsedAlready(ordinal));
    }
    if mode == CubeMode::Tensors {
        pass_through::begin(ordinal, client);
    }
    set_up.insert(ordinal);
    log::info!("on GPU {ordinal}, tallow serves Burn {mode}");
    Ok(())
}

/// Settles the mode, and changes the two settings that it needs. All others stay the user's, be
/// they from a file, the environment or the program.
fn configure() -> CubeMode {
    let mut config = Arc::unwrap_or_clone(CubeClRuntimeConfig::get());
    let streams = config.streaming.max_streams;
    let wants_streams = streams > 1 && streams != StreamingConfig::default().max_streams;
    let preferred = if wants_streams {
        CubeMode::Pages
    } else {
        CubeMode::Tensors
    };
    let mode = *IN_FORCE.get_or_init(|| preferred);

    // CubeCL's default is `cuMemAlloc`, which tallow leaves to the driver.
    config.memory.cuda.allocator = CudaAllocator::Async;
    if mode == CubeMode::Tensors {
        config.streaming.max_streams = 1;
    }
    *CubeClRuntimeConfig::storage().lock() = Some(Arc::new(config));
    mode
}

fn allocate_and_free(client: &Client) -> Result<(), Error> {
    let burn_error = |error| Error::Burn(format!("{error}"));
    // Makes the stream. An allocation mode that is set before it exists can be lost.
    client.flush().map_err(burn_error)?;
    // CubeCL would keep a request for no bytes to itself.
    let block = client.memory_dedicated_allocation((), |()| client.empty(1));
    client.check([&block]).map_err(burn_error)?;
    drop(block);
    client.memory_cleanup().map_err(burn_error)
}

/// Whether the GPU was opened with the number of streams that `mode` can take.
fn has_streams_for(mode: CubeMode, client: &Client) -> bool {
    if mode == CubeMode::Pages {
        return true;
    }
    // Neighbouring ids share a stream only if there is but one.
    for value in [0, 1] {
        let _ = StreamId { value }.executes(|| client.flush());
    }
    client
        .memory_report(cubecl::MemoryScope::Device)
        .streams
        .len()
        == 1
}

/// Runs this thread's fused operations, and passes on the frees that CubeCL has put off.
pub(crate) fn hand_over_frees(device: &Device) {
    // Burn reports a failure again when a tensor that it spoiled is read.
    if let Err(error) = device.flush() {
        log::debug!("Burn could not flush: {error}");
    }
    pass_through::follow_captures(false);
    if !ordinal(device).is_some_and(is_capturing) {
        device.memory_cleanup();
    }
}

/// If so, CubeCL's pools must keep what the warm-up runs leave there for the recorded one.
fn is_capturing(ordinal: usize) -> bool {
    client(ordinal).is_capturing() || pass_through::is_capturing(ordinal)
}
