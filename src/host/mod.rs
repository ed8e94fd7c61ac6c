//! The pool for the host's memory, as a global allocator.
//!
//! An allocator is called from anywhere: under the logger's lock, under the pool's own, before
//! `main` and while a thread exits. So nothing here logs, calls the user or has a thread-local
//! destructor, and a thread that is [`Inside`](crate::sync::Inside) tallow never enters the pool
//! again: the inner allocator serves it, and its frees are put off.

mod allocator;
#[cfg(target_os = "linux")]
mod deferred;
#[cfg(target_os = "linux")]
mod fork;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod large;

pub use allocator::HostAllocator;
pub(crate) use large::{card, check_settings};

use crate::MemoryInfo;
use crate::machine::{self, Machine, ThisMachine};

/// What a new block must hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Contents {
    Anything,
    Zeros,
}

/// The host's memory as the kernel counts it, within the process's cgroup, and the pool's part in
/// it. Zero where the kernel does not say.
pub(crate) fn memory_info() -> MemoryInfo {
    let free = ThisMachine.host_available().unwrap_or(0);
    match card() {
        Some(card) => card.memory_info_given(free),
        None => MemoryInfo {
            total: machine::host_total().unwrap_or(0),
            free,
            available: free,
            ..MemoryInfo::default()
        },
    }
}
