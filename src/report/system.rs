//! What reports need from the C library.

#![allow(unsafe_code)]

/// The calling thread's innermost return addresses. They identify a stack without naming it.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(super) fn return_addresses() -> Vec<usize> {
    const MAX_FRAMES: usize = 128;
    let mut frames = [std::ptr::null_mut(); MAX_FRAMES];
    // SAFETY: the buffer has room for that many pointers.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), MAX_FRAMES as std::ffi::c_int) };
    frames[..count as usize]
        .iter()
        .map(|frame| frame.addr())
        .collect()
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(super) fn return_addresses() -> Vec<usize> {
    Vec::new()
}
