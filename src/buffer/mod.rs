//! Owned, typed memory for programs that call cudarc themselves.

mod copies;
mod device;
mod pinned;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

pub use device::Buffer;
pub use pinned::PinnedBuffer;

use crate::heap::ALIGNMENT;
use crate::{Error, Status};

/// What a buffer can hold: plain data that cudarc can copy, and that may be all zeros.
pub trait Element: DeviceRepr + ValidAsZeroBits + Copy + Send + Sync + 'static {}

impl<T: DeviceRepr + ValidAsZeroBits + Copy + Send + Sync + 'static> Element for T {}

fn bytes_of<T>(len: usize) -> Result<usize, Error> {
    const { assert!(align_of::<T>() as u64 <= ALIGNMENT) };
    let bytes = len.checked_mul(size_of::<T>());
    Ok(bytes.ok_or(Status::OUT_OF_MEMORY)?)
}
