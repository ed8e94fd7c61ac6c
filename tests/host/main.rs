//! The host allocator as the global allocator of this very program.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod blocks;
mod device;
mod kernel;
mod lifetimes;
mod reports;
mod support;

#[global_allocator]
static ALLOCATOR: tallow::HostAllocator<support::Counting> =
    tallow::HostAllocator::with_inner(support::Counting);
