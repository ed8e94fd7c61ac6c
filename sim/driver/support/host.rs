//! Host memory that the simulated cards read and write.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

unsafe extern "C" {
    fn mmap(at: *mut c_void, len: usize, prot: i32, flags: i32, fd: i32, off: i64) -> *mut c_void;
    fn munmap(at: *mut c_void, len: usize) -> i32;
}

const READ_WRITE: i32 = 0x3;
const PRIVATE_ANONYMOUS_NO_RESERVE: i32 = 0x4022;

/// A range of host memory: the driver's own, or a caller's.
pub struct HostMemory {
    start: *mut u8,
    len: usize,
    owned: bool,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for HostMemory {}

impl HostMemory {
    /// Page-aligned memory that costs nothing until it is written.
    pub fn new(bytes: u64) -> Option<Self> {
        let (len, flags) = (bytes as usize, PRIVATE_ANONYMOUS_NO_RESERVE);
        // SAFETY: a new anonymous mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, READ_WRITE, flags, -1, 0) };
        (start as isize != -1).then(|| Self {
            start: start.cast(),
            len,
            owned: true,
        })
    }

    /// # Safety
    /// The range must be valid for each read or write that is made through the result.
    pub unsafe fn borrowed(address: u64, bytes: u64) -> Self {
        Self {
            start: address as *mut u8,
            len: bytes as usize,
            owned: false,
        }
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) {
        let from = self.checked(offset, into.len());
        // SAFETY: the range lies inside the memory.
        unsafe { ptr::copy(from, into.as_mut_ptr(), into.len()) }
    }

    pub fn write(&mut self, offset: u64, from: &[u8]) {
        let to = self.checked(offset, from.len());
        // SAFETY: the range lies inside the memory.
        unsafe { ptr::copy(from.as_ptr(), to, from.len()) }
    }

    pub fn fill(&mut self, offset: u64, bytes: u64, value: u8) {
        let to = self.checked(offset, bytes as usize);
        // SAFETY: the range lies inside the memory.
        unsafe { to.write_bytes(value, bytes as usize) }
    }

    fn checked(&self, offset: u64, len: usize) -> *mut u8 {
        assert!(offset as usize + len <= self.len);
        self.start.wrapping_add(offset as usize)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `new` made this mapping, and no queued copy refers to it any more.
            unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}
