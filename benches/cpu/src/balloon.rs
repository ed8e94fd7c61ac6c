//! Keeps a hypervisor from taking back the free memory that the samples are about to use.
//!
//! With free page reporting, it takes each huge page that has been free for two seconds. The next
//! touch then costs some sixty times as much, and is charged to whoever asked for huge pages.

#![allow(unsafe_code)]

use std::time::Duration;
use std::{ptr, thread};

/// More than any workload takes.
const BYTES: usize = 1 << 30;
const PERIOD: Duration = Duration::from_millis(700);

/// Touches and frees memory again and again, for as long as the process lives.
pub fn hold_off() {
    thread::spawn(|| {
        loop {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the calls concern only the new mapping, which nothing refers to.
            unsafe {
                let start = libc::mmap(ptr::null_mut(), BYTES, access, kind, -1, 0);
                assert_ne!(start, libc::MAP_FAILED, "no memory to keep warm");
                libc::madvise(start, BYTES, libc::MADV_HUGEPAGE);
                libc::madvise(start, BYTES, libc::MADV_POPULATE_WRITE);
                libc::munmap(start, BYTES);
            }
            thread::sleep(PERIOD);
        }
    });
}
