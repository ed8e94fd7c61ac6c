//! Gives PyTorch the two functions that `CUDAPluggableAllocator`'s constructor does not take.
//!
//! Without the first, PyTorch ignores `record_stream` in silence, even where it calls that itself,
//! as for collectives and the backward pass. So it cannot be left to the program.

use std::ffi::CStr;
use std::mem::transmute;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use tallow::__private::shim::loaded_symbol;

use super::exception::{TABLE_HEADER_BYTES, TORCH_LIBRARY};
use super::{record_stream, reset};

/// `c10::cuda::CUDACachingAllocator::allocator`, which points to the allocator in use.
const CURRENT_ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
// The virtual table of `CUDAPluggableAllocator`, and two of its methods.
const PLUGGABLE_TABLE: &CStr = c"_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE";
const SET_RECORD_STREAM: &CStr = c"_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator\
    20set_record_stream_fnESt8functionIFvPvP11CUstream_stEE";
const SET_RESET: &CStr =
    c"_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator12set_reset_fnESt8functionIFvvEE";

/// libstdc++'s `std::function`, for a function that has no state.
#[repr(C)]
struct CxxFunction {
    state: [usize; 2],
    manage: extern "C" fn(&mut usize, usize, i32) -> bool,
    /// Takes the state and then each argument, all by reference.
    invoke: *const (),
}

/// To be called before each allocation, so that no tensor exists until the hooks are set.
pub fn set() {
    static SET: Once = Once::new();
    if SET.is_completed() {
        return;
    }
    // Looked up before any other thread is made to wait, since that takes the loader's lock.
    let names = [
        CURRENT_ALLOCATOR,
        PLUGGABLE_TABLE,
        SET_RECORD_STREAM,
        SET_RESET,
    ];
    let symbols = names.map(|name| loaded_symbol(TORCH_LIBRARY, name));
    SET.call_once(|| {
        let [
            Some(current),
            Some(table),
            Some(set_record_stream),
            Some(set_reset),
        ] = symbols
        else {
            if symbols[0].is_some() {
                log::warn!(
                    "tallow cannot reach this PyTorch's `set_record_stream_fn`: call it yourself"
                );
            }
            return;
        };
        // SAFETY: the variable is an atomic pointer to an object that starts with its virtual
        // table, which proves its class. The methods' names spell out their signatures.
        unsafe {
            let allocator = (*(current as *const AtomicPtr<usize>)).load(Acquire);
            // Behind a `MemPool` it is PyTorch's own, which minds the streams itself.
            if allocator.as_ref() == Some(&(table + TABLE_HEADER_BYTES)) {
                give(
                    allocator,
                    set_record_stream,
                    invoke_record_stream as *const (),
                );
                give(allocator, set_reset, invoke_reset as *const ());
            }
        }
    });
}

/// # Safety
///
/// `setter` must be a method of `allocator` that takes a `std::function` which `invoke` fits.
unsafe fn give(allocator: *mut usize, setter: usize, invoke: *const ()) {
    /// Asked to copy, destroy or describe the state. With none, null answers all of those.
    extern "C" fn manage(answer: &mut usize, _state: usize, _request: i32) -> bool {
        *answer = 0;
        false
    }
    type Setter = unsafe extern "C" fn(*mut usize, *mut CxxFunction);
    let mut function = CxxFunction {
        state: [0; 2],
        manage,
        invoke,
    };
    // SAFETY: the caller vouches for the method, to which the function is passed by its address.
    unsafe { transmute::<usize, Setter>(setter)(allocator, &raw mut function) };
}

unsafe extern "C" fn invoke_record_stream(_state: usize, address: &u64, stream: &usize) {
    // SAFETY: PyTorch's own call, passed on.
    unsafe { record_stream(*address, *stream) };
}

extern "C" fn invoke_reset(_state: usize) {
    reset();
}
