//! `cuGetProcAddress`, through which the CUDA runtime and its libraries find every function.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr;

use crate::allocator::{self, SUCCESS, call};

/// The entry points have the signatures of this release of CUDA, and of the earlier ones of 12.
const SIGNATURES_OF: i32 = 12080;
/// From this release on, `cuGetProcAddress` itself has a fifth parameter.
const SECOND_LOOKUP_SINCE: i32 = 12000;
const LEGACY_STREAM_FLAG: u64 = 1;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
) -> u32 {
    // SAFETY: the caller's own call. When it succeeds, the name is a string and there is a function.
    unsafe {
        let status = call!(cuGetProcAddress(
            name: *const c_char, function: *mut usize, version: i32, flags: u64
        ));
        if status == SUCCESS {
            substitute(CStr::from_ptr(name), &mut *function, version, flags);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
    found: *mut u32,
) -> u32 {
    // SAFETY: as above.
    unsafe {
        let status = ask_driver(name, function, version, flags, found);
        if status == SUCCESS {
            substitute(CStr::from_ptr(name), &mut *function, version, flags);
        }
        status
    }
}

/// # Safety
///
/// As for the driver's `cuGetProcAddress_v2`.
unsafe fn ask_driver(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
    found: *mut u32,
) -> u32 {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        call!(cuGetProcAddress_v2(
            name: *const c_char, function: *mut usize, version: i32, flags: u64, found: *mut u32
        ))
    }
}

fn substitute(name: &CStr, function: &mut usize, version: i32, flags: u64) {
    let ours = match name.to_bytes() {
        _ if *function == 0 => None,
        b"cuGetProcAddress" if version < SECOND_LOOKUP_SINCE => {
            Some(cuGetProcAddress as *const () as usize)
        }
        b"cuGetProcAddress" => Some(cuGetProcAddress_v2 as *const () as usize),
        _ => entry_point_for(name, *function, flags).and_then(allocator::function),
    };
    *function = ours.unwrap_or(*function);
}

/// The entry point that stands in for `function`, which the driver gave for `name`.
///
/// A name has no suffix here: the version picks the signature, and the flags the default stream.
/// The driver is asked what those mean, since it gives the same function for the same meaning.
fn entry_point_for(name: &CStr, function: usize, flags: u64) -> Option<&'static CStr> {
    let named = |suffixes: [&str; 2]| {
        let mut names = tallow::entry_points().iter().map(|&(entry, _)| entry);
        names.find(|entry| {
            let suffix = entry.to_bytes().strip_prefix(name.to_bytes());
            suffixes
                .iter()
                .any(|known| suffix == Some(known.as_bytes()))
        })
    };
    let plain = named(["", "_v2"])?;
    if function == known_function(name, LEGACY_STREAM_FLAG) {
        Some(plain)
    } else if function == known_function(name, flags) {
        named(["_ptsz", "_v2_ptsz"])
    } else {
        None
    }
}

/// The driver's function `name` with the signature that the entry points have, or 0.
fn known_function(name: &CStr, flags: u64) -> usize {
    let (mut newest, mut function) = (0, 0);
    let version = &raw mut newest;
    // SAFETY: the signatures are the driver's, and each pointer is valid or may be null.
    unsafe {
        call!(cuDriverGetVersion(version: *mut i32));
        let version = newest.min(SIGNATURES_OF);
        ask_driver(
            name.as_ptr(),
            &mut function,
            version,
            flags,
            ptr::null_mut(),
        );
    }
    function
}
