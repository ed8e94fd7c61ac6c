//! The CUDA runtime's own functions.
//!
//! Where tallow is linked into a program, the runtime reaches the driver behind its back. So
//! tallow stands in front of the runtime's functions that could free its blocks, starve over its
//! cache or destroy its streams. They give the same error codes as the driver's.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CStr;

use once_cell::race::OnceBox;

use crate::backend::{Outcome, Status};
use crate::runtime::calls::by_driver;
use crate::shim;

#[derive(Clone, Copy)]
pub(super) enum Function {
    GetLastError,
    Free,
    FreeAsync,
    Malloc,
    MallocPitch,
    MallocAsync,
    MemGetInfo,
    DeviceSynchronize,
    StreamSynchronize,
    StreamDestroy,
    DeviceReset,
}

/// In the order of [`Function`]. tallow never takes the first over, so it leads to the runtime.
const NAMES: [&CStr; 11] = [
    c"cudaGetLastError",
    c"cudaFree",
    c"cudaFreeAsync",
    c"cudaMalloc",
    c"cudaMallocPitch",
    c"cudaMallocAsync",
    c"cudaMemGetInfo",
    c"cudaDeviceSynchronize",
    c"cudaStreamSynchronize",
    c"cudaStreamDestroy",
    c"cudaDeviceReset",
];

/// A linker drops the runtime from a program that calls only functions which tallow defines.
const LIBRARIES: [&CStr; 3] = [c"libcudart.so.13", c"libcudart.so.12", c"libcudart.so"];

/// # Safety
///
/// As for the runtime's `function`, whose arguments are each passed as one machine word.
pub(super) unsafe fn call<const N: usize>(function: Function, arguments: [usize; N]) -> Outcome {
    static FUNCTIONS: OnceBox<[Option<usize>; NAMES.len()]> = OnceBox::new();
    let functions = FUNCTIONS.get_or_try_init(|| {
        let found = shim::symbols_beside(NAMES, &LIBRARIES).map(Box::new);
        found.ok_or(Status::NOT_INITIALIZED).inspect_err(|_| {
            log::error!("the program calls the CUDA runtime, but none of {LIBRARIES:?} was found");
        })
    })?;
    let address = functions[function as usize].ok_or(Status::NOT_SUPPORTED)?;
    let [a, b, c, d] = std::array::from_fn(|n| arguments.get(n).copied().unwrap_or(0));
    type Words = unsafe extern "C" fn(usize, usize, usize, usize) -> u32;
    // SAFETY: the words are passed in registers, and a function ignores those that it does not take.
    Status::check(unsafe { std::mem::transmute::<usize, Words>(address)(a, b, c, d) })
}

/// Like [`call`], with the cache giving way if the call runs out of memory.
///
/// # Safety
///
/// As for [`call`].
pub(super) unsafe fn with_room<const N: usize>(
    function: Function,
    arguments: [usize; N],
) -> Outcome {
    let is_repeat = Cell::new(false);
    // SAFETY: the caller's own call, and one that takes no arguments.
    by_driver::with_room(|| unsafe {
        if is_repeat.replace(true) {
            // The runtime would go on reporting the failure that is about to be made good.
            let _ = call(Function::GetLastError, []);
        }
        call(function, arguments)
    })
}
