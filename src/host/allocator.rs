//! Divides a program's allocations between the pool and an inner allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

use super::{Contents, large};

/// Smaller blocks are the inner allocator's, which has per-thread caches for them. At twice this
/// size glibc starts to go to the kernel.
const MIN_POOLED: usize = 64 << 10;

/// A global allocator that keeps large blocks, such as tensors on the CPU, in tallow's pool.
///
/// Blocks of 64 KiB or more are cached on huge pages, and idle pages are moved to where they are
/// needed instead of being faulted in anew. [`Device::cpu`](crate::Device::cpu) has the figures.
/// Smaller blocks go to the inner allocator, as do those that the pool cannot serve, and all
/// blocks on systems other than Linux.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: tallow::HostAllocator = tallow::HostAllocator::new();
///
/// fn main() -> Result<(), tallow::Error> {
///     let cpu = <tallow::Device>::cpu()?;
///     let tensor = vec![0f32; 1 << 20];
///     println!("{}", cpu.stats());
/// #   drop(tensor);
///     Ok(())
/// }
/// ```
#[derive(Debug, Default)]
pub struct HostAllocator<Inner = System> {
    inner: Inner,
}

impl HostAllocator {
    /// With the system's allocator for small blocks.
    pub const fn new() -> Self {
        Self::with_inner(System)
    }
}

impl<Inner: GlobalAlloc> HostAllocator<Inner> {
    /// With `inner` for small blocks.
    pub const fn with_inner(inner: Inner) -> Self {
        Self { inner }
    }
}

#[inline]
fn try_pool(layout: Layout, contents: Contents) -> Option<*mut u8> {
    large::start();
    (layout.size() >= MIN_POOLED).then(|| large::allocate(layout, contents))?
}

#[inline]
fn is_pooled(block: *mut u8, layout: Layout) -> bool {
    layout.size() >= MIN_POOLED && large::owns(block)
}

// SAFETY: the pool hands out disjoint blocks of the layout asked for, and does not unwind. Each
// block goes back to where it came from: a pooled one is never smaller than `MIN_POOLED`, and no
// block of the inner allocator can lie on a page of the pool.
unsafe impl<Inner: GlobalAlloc> GlobalAlloc for HostAllocator<Inner> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        try_pool(layout, Contents::Anything).unwrap_or_else(|| unsafe { self.inner.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        let inner = || unsafe { self.inner.alloc_zeroed(layout) };
        try_pool(layout, Contents::Zeros).unwrap_or_else(inner)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on to the block's owner.
        unsafe {
            if is_pooled(block, layout) {
                large::free(block, layout);
            } else {
                self.inner.dealloc(block, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `block` is live with `layout`, and that `size` makes a
        // layout with the same alignment. The copy is between two live blocks, within both.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(size, layout.align());
            let moved = if !is_pooled(block, layout) {
                match try_pool(new_layout, Contents::Anything) {
                    Some(moved) => moved,
                    None => return self.inner.realloc(block, layout, size),
                }
            } else if size >= MIN_POOLED && large::resize(block, layout, size) {
                return block;
            } else {
                self.alloc(new_layout)
            };
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
