//! A stand-in for the CUDA runtime. Like the real one, it reaches the driver behind any hook's
//! back.

use std::cell::Cell;
use std::ffi::c_char;

use super::pointers::Out;
use super::{copy, device, graph, memory, stream};
use crate::call::{Call, Needs};
use crate::model::thread;
use crate::model::work::{Job, Reach};
use crate::protocol::Code;
use crate::support::contents::Rows;
use crate::support::table::Handle;
use crate::{Result, valid};

thread_local! {
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
    /// The stream between the two halves of a `<<<...>>>` launch.
    static LAUNCH_STREAM: Cell<Handle> = const { Cell::new(0) };
}

/// A `cudaError_t`, whose numbers are the driver's.
fn status(code: Code) -> u32 {
    LAST_ERROR.set(code.0);
    code.0
}

/// `dim3`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Sides([u32; 3]);

/// The call, once the thread has a context.
fn bound(call: &mut Call) -> Result<&mut Call> {
    call.runtime_context()?;
    Ok(call)
}

export! { Needs::ImplicitInit, status;
    fn cudaDriverGetVersion | cudaRuntimeGetVersion(call, version: Out<u32>) {
        version.set(call.version())
    }
    fn cudaGetDeviceCount(call, count: Out<i32>) { count.set(call.cards.len() as i32) }
    fn cudaGetDevice(call, device: Out<i32>) { device.set(call.current_card().unwrap_or(0) as i32) }
    fn cudaSetDevice(call, device: i32) { call.bind_runtime(device) }
    fn cudaDeviceGetAttribute(call, value: Out<i32>, attribute: u32, device: i32) {
        value.set(call.attribute(attribute, device)?)
    }
    fn cudaDeviceSynchronize(call) { device::synchronize(bound(call)?, 0) }
    fn cudaDeviceReset(call) {
        let card = call.contexts.get(thread::context()).map_or(0, |context| context.card);
        device::reset(call, card as i32)
    }
    fn cudaDeviceEnablePeerAccess(call, device: i32, flags: u32) {
        valid(flags == 0)?;
        let peer = bound(call)?.runtime_primary(device)?;
        call.set_peer_access(peer, true)
    }

    fn cudaStreamCreate(call, stream: Out<Handle>) {
        stream.set_with(|| bound(call)?.create_stream(0))
    }
    fn cudaStreamCreateWithFlags(call, stream: Out<Handle>, flags: u32) {
        stream.set_with(|| bound(call)?.create_stream(flags))
    }
    fn cudaStreamDestroy(call, stream: Handle) { call.destroy_stream(stream) }
    fn cudaStreamBeginCapture | cudaStreamBeginCapture_ptsz(call, stream: Handle, mode: u32) {
        bound(call)?.begin_capture(stream, mode, None)
    }
    fn cudaStreamEndCapture | cudaStreamEndCapture_ptsz(call, stream: Handle, graph: Out<Handle>) {
        graph::end_capture(bound(call)?, stream, graph)
    }
    fn cudaStreamSynchronize | cudaStreamSynchronize_ptsz(call, stream: Handle) {
        stream::synchronize(bound(call)?, stream)
    }

    fn cudaMemGetInfo(call, free: Out<u64>, total: Out<u64>) {
        memory::memory_info(bound(call)?, free, total)
    }
    fn cudaMalloc(call, address: Out<u64>, bytes: u64) {
        address.set_with(|| if bytes == 0 { Ok(0) } else { bound(call)?.allocate_plain(bytes) })
    }
    fn cudaFree(call, address: u64) { memory::free(bound(call)?, address, false) }
    fn cudaMallocAsync | cudaMallocAsync_ptsz(call, address: Out<u64>, bytes: u64, stream: Handle) {
        address.set_with(|| bound(call)?.allocate_async(bytes, None, stream))
    }
    fn cudaFreeAsync | cudaFreeAsync_ptsz(call, address: u64, stream: Handle) {
        bound(call)?.free_async(address, stream)
    }
    fn cudaMemset | cudaMemset_ptds(call, to: u64, value: i32, bytes: u64) {
        copy::fill(bound(call)?, to, [value as u8], bytes, 0)
    }
    fn cudaMemsetAsync | cudaMemsetAsync_ptsz(
        call, to: u64, value: i32, bytes: u64, stream: Handle,
    ) {
        copy::fill(bound(call)?, to, [value as u8], bytes, stream)
    }
    fn cudaMemcpy | cudaMemcpy_ptds(call, to: u64, from: u64, bytes: u64) {
        copy::copy(bound(call)?, to, from, Rows::one(bytes), None, Reach::Copy)
    }
    fn cudaMemcpyAsync | cudaMemcpyAsync_ptsz(
        call, to: u64, from: u64, bytes: u64, _direction: u32, stream: Handle,
    ) {
        copy::copy(bound(call)?, to, from, Rows::one(bytes), Some(stream), Reach::Copy)
    }

    fn cudaFuncSetAttribute(call) { bound(call).map(drop) }
    // Kernels that nvcc linked into the program come with no signature.
    fn cudaLaunchKernel | cudaLaunchKernel_ptsz | __cudaLaunchKernel | __cudaLaunchKernel_ptsz(
        call, _kernel: usize, _grid: Sides, _block: Sides, _arguments: usize, _shared_bytes: u64,
        stream: Handle,
    ) {
        call.journal.unknown_launches += 1;
        bound(call)?.submit(stream, Job::default())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> u32 {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> u32 {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: Code) -> *const c_char {
    code.name().unwrap_or(c"unknown error").as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(_: Sides, _: Sides, _shared: u64, stream: Handle) -> u32 {
    LAUNCH_STREAM.set(stream);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaPopCallConfiguration(
    _: usize,
    _: usize,
    _: usize,
    stream: Out<Handle>,
) -> u32 {
    stream.offer(LAUNCH_STREAM.get());
    0
}

/// Exports what nvcc's start-up code calls to register a program's kernels.
macro_rules! registrations {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> usize {
            0
        }
    )*};
}

registrations! {
    __cudaRegisterFatBinary __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary
    __cudaRegisterFunction __cudaRegisterVar __cudaInitModule __cudaGetKernel
}
