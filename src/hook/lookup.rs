//! `cuGetProcAddress`, through which the CUDA runtime and its libraries find every function.
//!
//! A name has no suffix here. The version picks the form, such as `cuMemAlloc_v2`, and the flags
//! pick the default stream.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use crate::backend::Outcome;

/// The releases of CUDA that brought a function's `_v2`, `_v3` and so on, by NVIDIA's
/// `cudaTypedefs.h`. It has each function that tallow takes over and that has several forms.
const LATER_FORMS: &[(&str, &[i32])] = &[
    ("cuArray3DCreate", &[3020]),
    ("cuArrayCreate", &[3020]),
    ("cuCtxCreate", &[3020, 11040, 12050]),
    ("cuCtxDestroy", &[4000]),
    ("cuCtxSynchronize", &[13000]),
    ("cuDevicePrimaryCtxRelease", &[11000]),
    ("cuDevicePrimaryCtxReset", &[11000]),
    ("cuEventDestroy", &[4000]),
    ("cuGetProcAddress", &[12000]),
    ("cuGraphExecUpdate", &[12000]),
    ("cuGraphInstantiate", &[11000]),
    ("cuMemAlloc", &[3020]),
    ("cuMemAllocHost", &[3020]),
    ("cuMemAllocPitch", &[3020]),
    ("cuMemFree", &[3020]),
    ("cuMemGetAddressRange", &[3020]),
    ("cuMemGetInfo", &[3020]),
    ("cuMemcpy2D", &[3020]),
    ("cuMemcpy2DAsync", &[3020]),
    ("cuMemcpy2DUnaligned", &[3020]),
    ("cuMemcpy3D", &[3020]),
    ("cuMemcpy3DAsync", &[3020]),
    ("cuMemcpyDtoD", &[3020]),
    ("cuMemcpyDtoDAsync", &[3020]),
    ("cuMemcpyDtoH", &[3020]),
    ("cuMemcpyDtoHAsync", &[3020]),
    ("cuModuleGetGlobal", &[3020]),
    ("cuStreamBeginCapture", &[10010]),
    ("cuStreamDestroy", &[4000]),
];
/// The newest release that [`LATER_FORMS`] covers.
const NEWEST_KNOWN: i32 = 13050;
const PER_THREAD_STREAM_FLAG: u64 = 2;

/// Asks the driver, and replaces the function that it gives with the `stand_in` for its symbol.
///
/// # Safety
///
/// The arguments are as for `cuGetProcAddress`. `ask_driver` passes them on with its own two.
pub(super) unsafe fn look_up(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
    ask_driver: impl Fn(*mut usize, i32) -> Outcome,
    stand_in: fn(&str) -> Option<usize>,
) -> Outcome {
    // A newer release may have brought a form whose signature tallow does not know.
    let mut known = 0;
    if version > NEWEST_KNOWN {
        let _ = ask_driver(&raw mut known, NEWEST_KNOWN);
    }
    ask_driver(function, version)?;
    // SAFETY: the driver has accepted the name, and has written the function or null.
    let (name, function) = unsafe { (CStr::from_ptr(name), &mut *function) };
    if *function != 0 && (version <= NEWEST_KNOWN || *function == known) {
        let symbol = symbol_of(&name.to_string_lossy(), version);
        let suffixes: &[_] = match flags & PER_THREAD_STREAM_FLAG {
            0 => &[""],
            _ => &["_ptsz", "_ptds", ""],
        };
        let find = |suffix| stand_in(&format!("{symbol}{suffix}"));
        *function = suffixes.iter().find_map(find).unwrap_or(*function);
    }
    Ok(())
}

/// The name under which the driver exports the form that `name` had in the release `version`.
fn symbol_of(name: &str, version: i32) -> String {
    let releases = LATER_FORMS.iter().filter(|&&(known, _)| known == name);
    let releases = releases.flat_map(|&(_, releases)| releases);
    match releases.filter(|&&release| release <= version).count() {
        0 => name.to_owned(),
        later => format!("{name}_v{}", later + 1),
    }
}
