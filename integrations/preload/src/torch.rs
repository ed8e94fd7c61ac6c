//! The two functions that `torch.cuda.memory.CUDAPluggableAllocator` takes.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use tallow::Bytes;

use crate::allocator::{SUCCESS, call};

/// A block for work on `stream`, or null.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_torch_alloc(bytes: usize, device: i32, stream: usize) -> u64 {
    let mut block = 0;
    let address = &raw mut block;
    // SAFETY: the signature is the driver's, and the caller vouches for the stream.
    let allocate =
        || unsafe { call!(cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize)) };
    match on_device(device, allocate) {
        Ok(()) => block,
        Err(code) => {
            // PyTorch does not check for null, so this may be the only word of it.
            let bytes = Bytes(bytes as u64);
            log::error!("PyTorch cannot have {bytes} on GPU {device}: CUDA error {code}");
            0
        }
    }
}

/// Frees a block behind the work on `stream`, the one that it was allocated for.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_torch_free(address: u64, _bytes: usize, device: i32, stream: usize) {
    // SAFETY: the signature is the driver's, and the caller vouches for the arguments.
    let free = || unsafe { call!(cuMemFreeAsync(address: u64, stream: usize)) };
    if let Err(code) = on_device(device, free) {
        // Tensors that outlive the driver end here, at every exit.
        log::debug!("PyTorch cannot free {address:#x} on GPU {device}: CUDA error {code}");
    }
}

/// Runs `work` in the device's primary context. PyTorch may not have made that current yet, and
/// frees under any device.
fn on_device(device: i32, work: impl FnOnce() -> u32) -> Result<(), u32> {
    let context = primary_context(device)?;
    let popped = &mut 0;
    // SAFETY: the signatures are the driver's, and the context is retained.
    unsafe {
        checked(call!(cuCtxPushCurrent_v2(context: usize)))?;
        let status = work();
        call!(cuCtxPopCurrent_v2(popped: *mut usize));
        checked(status)
    }
}

/// Retained for good, as the CUDA runtime does too.
fn primary_context(device: i32) -> Result<usize, u32> {
    static CONTEXTS: Mutex<BTreeMap<i32, usize>> = Mutex::new(BTreeMap::new());

    let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&context) = contexts.get(&device) {
        return Ok(context);
    }
    let mut retained = 0;
    let (flags, context) = (0, &raw mut retained);
    // SAFETY: the signatures are the driver's, and the pointer is valid.
    unsafe {
        checked(call!(cuInit(flags: u32)))?;
        checked(call!(cuDevicePrimaryCtxRetain(context: *mut usize, device: i32)))?;
    }
    contexts.insert(device, retained);
    Ok(retained)
}

fn checked(status: u32) -> Result<(), u32> {
    if status == SUCCESS {
        Ok(())
    } else {
        Err(status)
    }
}
