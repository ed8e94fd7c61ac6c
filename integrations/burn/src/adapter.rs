//! Burn, as tallow sees it.

use burn_tensor::Device;
use tallow::{Adapter, Location};

#[cfg(feature = "cuda")]
use crate::cube;
use crate::cube_mode::IN_FORCE;
use crate::{CubeMode, Error};

/// tallow's adapter for Burn.
#[derive(Debug)]
pub enum Burn {}

impl Adapter for Burn {
    type Device = Device;
    type Error = Error;

    const HAS_CUDA: bool = cfg!(feature = "cuda");
    const SCOPES_ARE_DEVICE_WIDE: bool = true;
    const OUT_OF_MEMORY_MESSAGES: &[&str] = &["out of device memory", "out-of-memory error"];

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn open_cuda(ordinal: usize) -> Result<Device, Error> {
        cfg_select! {
            feature = "cuda" => Ok(Device::cuda(ordinal)),
            _ => Err(Error::MissingFeature("cuda")),
        }
    }

    fn open_host() -> Result<Device, Error> {
        cfg_select! {
            feature = "flex" => Ok(Device::flex()),
            _ => Err(Error::MissingFeature("flex")),
        }
    }

    fn location(device: &Device) -> Location {
        #[cfg(feature = "cuda")]
        if let Some(ordinal) = cube::ordinal(device) {
            return Location::Cuda(ordinal);
        }
        match Self::open_host() {
            Ok(host) if host == *device => Location::Host,
            _ => Location::Other,
        }
    }

    fn allocates_each_tensor(_: &Device) -> bool {
        IN_FORCE.get() != Some(&CubeMode::Pages)
    }

    #[cfg(feature = "cuda")]
    fn flush(device: &Device) {
        cube::hand_over_frees(device);
    }

    // Burn's device is only a name, so this is the GPU's first use, and the time to set it up.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn allocate_and_free(device: &Device) -> Option<Result<(), Error>> {
        cfg_select! {
            feature = "cuda" => cube::ordinal(device).map(cube::open),
            _ => None,
        }
    }

    fn error(error: tallow::Error) -> Error {
        error.into()
    }
}
