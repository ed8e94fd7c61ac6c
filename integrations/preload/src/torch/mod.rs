//! The functions of a `torch.cuda.memory.CUDAPluggableAllocator`.

#![allow(unsafe_code)]

mod blocks;
mod driver;
mod exception;
mod hooks;

use std::panic::catch_unwind;

use tallow::Bytes;

use crate::allocator;
use driver::{OUT_OF_MEMORY, Stream};
use exception::Exception;

/// A block for work on `stream`. PyTorch does not check for null, so a failure is thrown.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn tallow_torch_alloc(bytes: usize, device: i32, stream: usize) -> u64 {
    // SAFETY: the caller vouches for the stream.
    let stream = unsafe { Stream::new(device, stream) };
    let outcome = catch_unwind(|| allocate(bytes, stream));
    match outcome.unwrap_or_else(|_| Err(Exception::Other("tallow has panicked".into()))) {
        Ok(address) => address,
        Err(exception) => {
            exception.throw();
            0
        }
    }
}

fn allocate(bytes: usize, stream: Stream) -> Result<u64, Exception> {
    allocator::start()
        .map_err(|error| Exception::Other(format!("tallow cannot start: {error}")))?;
    hooks::set();
    blocks::allocate(bytes, stream).map_err(|status| {
        let request = format!("{} on GPU {}", Bytes(bytes as u64), stream.device());
        if status != OUT_OF_MEMORY {
            return Exception::Other(format!(
                "tallow cannot allocate {request}: CUDA error {status}"
            ));
        }
        let room = driver::memory_info(stream.device())
            .map(|(free, total)| format!(", which has {} free of {}", Bytes(free), Bytes(total)));
        // Libraries that retry with a smaller batch look for the first sentence.
        let room = room.unwrap_or_default();
        Exception::OutOfMemory(format!(
            "CUDA out of memory. Tried to allocate {request}{room}."
        ))
    })
}

/// Frees a block behind the work on `stream`, which it was allocated for, and on all that were
/// recorded for it.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_torch_free(address: u64, _bytes: usize, device: i32, stream: usize) {
    // SAFETY: the caller vouches for the stream, and gives up the block.
    let _ = catch_unwind(|| unsafe { blocks::free(address, Stream::new(device, stream)) });
}

/// `Tensor.record_stream`: the block at `address` is used on `stream` too.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_torch_record_stream(address: u64, stream: usize) {
    // SAFETY: the caller's own call.
    unsafe { record_stream(address, stream) };
}

/// `torch.cuda.empty_cache`.
#[unsafe(no_mangle)]
extern "C" fn tallow_torch_reset() {
    reset();
}

// The hooks call these two and not the exports. Under `tallow run` an export's name leads to the
// preloaded copy of this library, which does not know the blocks of the copy that PyTorch opened.

/// # Safety
///
/// The stream must last until the block is freed, as for PyTorch's own allocator.
unsafe fn record_stream(address: u64, stream: usize) {
    // SAFETY: the caller vouches for the stream.
    let _ = catch_unwind(|| unsafe { blocks::record_stream(address, stream) });
}

fn reset() {
    let _ = catch_unwind(blocks::empty_cache);
}
