//! `cuGetProcAddress`, which picks a function's variant by CUDA version and default stream.

use std::ffi::{CString, c_char, c_void};

use super::driver_status;
use super::pointers::{Out, Text};
use crate::call::{Call, Needs};
use crate::protocol::Code;
use crate::{Result, valid};

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

const RTLD_LAZY_NOLOAD: i32 = 0x5;
const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// The version that brought each function or variant, for those that callers ask for by version.
const INTRODUCED: &[(&str, u32)] = &[
    ("cuDevicePrimaryCtxRelease_v2", 11000),
    ("cuDevicePrimaryCtxReset_v2", 11000),
    ("cuGraphInstantiate_v2", 11000),
    ("cuCtxCreate_v3", 11040),
    ("cuGraphInstantiateWithFlags", 11040),
    ("cuCtxGetId", 12000),
    ("cuGraphInstantiateWithParams", 12000),
    ("cuGetProcAddress_v2", 12000),
    ("cuStreamGetId", 12000),
    ("cuStreamBeginCaptureToGraph", 12030),
    ("cuStreamGetCaptureInfo_v3", 12030),
    ("cuFuncGetParamInfo", 12040),
    ("cuCtxCreate_v4", 12050),
    ("cuCtxRecordEvent", 12050),
    ("cuEventElapsedTime_v2", 12080),
    ("cuStreamGetDevice", 12080),
    ("cuCtxGetDevice_v2", 13000),
    ("cuCtxSynchronize_v2", 13000),
    ("cuMemGetMemPool", 13000),
    ("cuMemSetMemPool", 13000),
];

export! { Needs::Nothing, driver_status;
    fn cuGetProcAddress(call, name: Text, function: Out<usize>, version: u32, flags: u64) {
        let found = find(call, &name.get()?, version, flags)?;
        function.set(found.unwrap_or(0))?;
        found.map(drop).ok_or(Code::NOT_FOUND)
    }
    fn cuGetProcAddress_v2(
        call, name: Text, function: Out<usize>, version: u32, flags: u64, status: Out<u32>,
    ) {
        let found = find(call, &name.get()?, version, flags)?;
        status.offer(found.is_none().into());
        function.set(found.unwrap_or(0))
    }
}

fn find(call: &Call, name: &str, version: u32, flags: u64) -> Result<Option<usize>> {
    valid(version <= call.version() && flags <= PER_THREAD_DEFAULT_STREAM)?;
    let streams: &[_] = match flags {
        PER_THREAD_DEFAULT_STREAM => &["_ptsz", "_ptds", ""],
        _ => &[""],
    };
    let is_too_new = |variant: &str| INTRODUCED.iter().any(|&(n, v)| n == variant && v > version);
    let variants = ["_v4", "_v3", "_v2", ""].map(|suffix| format!("{name}{suffix}"));
    let mut variants = variants
        .iter()
        .filter(|variant| name.starts_with("cu") && !is_too_new(variant));
    Ok(variants.find_map(|variant| {
        streams
            .iter()
            .find_map(|s| own_symbol(format!("{variant}{s}")))
    }))
}

fn own_symbol(name: String) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: both strings end in a zero, and the library is this one, which is loaded for good.
    let address = unsafe {
        dlsym(
            dlopen(c"libcuda.so.1".as_ptr(), RTLD_LAZY_NOLOAD),
            name.as_ptr(),
        )
    };
    (!address.is_null()).then_some(address as usize)
}
