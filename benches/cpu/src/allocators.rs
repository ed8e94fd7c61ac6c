//! One program for all four allocators, so that the models' code is the very same.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::sync::LazyLock;

use mimalloc::MiMalloc;
use tallow::HostAllocator;
use tikv_jemallocator::Jemalloc;

/// Names the allocator of a process.
pub const VARIABLE: &CStr = c"CPU_BENCH_ALLOCATOR";

/// The first is the default, and the one that the others are compared with.
pub static ALL: [(&str, &(dyn GlobalAlloc + Sync)); 4] = [
    ("glibc", &System),
    ("mimalloc", &MiMalloc),
    ("jemalloc", &Jemalloc),
    ("tallow", &HostAllocator::new()),
];

/// Found without allocating.
static CHOSEN: LazyLock<&(dyn GlobalAlloc + Sync)> = LazyLock::new(|| {
    // SAFETY: the program never changes its environment, whose values are C strings.
    let value = unsafe {
        libc::getenv(VARIABLE.as_ptr())
            .as_ref()
            .map(|v| CStr::from_ptr(v))
    };
    let is_named = |name: &str| value.is_some_and(|value| value.to_bytes() == name.as_bytes());
    ALL.iter()
        .find(|(name, _)| is_named(name))
        .unwrap_or(&ALL[0])
        .1
});

struct Chosen;

#[global_allocator]
static ALLOCATOR: Chosen = Chosen;

// SAFETY: every call of a process goes to the same allocator.
unsafe impl GlobalAlloc for Chosen {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { CHOSEN.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { CHOSEN.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { CHOSEN.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { CHOSEN.realloc(block, layout, size) }
    }
}
