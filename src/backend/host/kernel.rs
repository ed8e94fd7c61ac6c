//! The system calls behind the host's pages.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use libc::{c_int, c_void};

const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
/// From Linux 5.7. The `libc` crate does not have it for every C library.
const MREMAP_DONTUNMAP: c_int = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    None,
    ReadWrite,
}

/// Addresses that the kernel gives to nobody else. They are kept until the process ends.
///
/// No call here unmaps any of them, since another thread's `mmap` could land in the hole.
pub(super) struct Reservation {
    range: Range<u64>,
    can_move: bool,
}

impl Reservation {
    pub(super) fn new(length: u64, alignment: u64) -> Option<Self> {
        // Under such a limit, addresses are as scarce as memory, and the program needs them.
        if addresses_are_limited() {
            return None;
        }
        let padded = usize::try_from(length + alignment).ok()?;
        // SAFETY: the kernel chooses addresses that are not in use.
        let base =
            unsafe { libc::mmap(ptr::null_mut(), padded, libc::PROT_NONE, ANONYMOUS, -1, 0) };
        if base == libc::MAP_FAILED {
            return None;
        }
        let start = (base.expose_provenance() as u64).next_multiple_of(alignment);
        let mut reservation = Self {
            range: start..start + length,
            can_move: false,
        };
        let second = start + alignment..start + 2 * alignment;
        // SAFETY: nothing is in the reservation yet. An older kernel refuses the flags outright.
        reservation.can_move = unsafe { reservation.shift(start, second) };
        Some(reservation)
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// Whether the kernel can do [`Self::shift`].
    pub(super) fn can_move(&self) -> bool {
        self.can_move
    }

    /// Puts new, zeroed memory at `range`. Failure may leave a hole there.
    ///
    /// # Safety
    ///
    /// `range` must still be reserved, and nothing in it may be in use.
    pub(super) unsafe fn renew(&self, range: Range<u64>, access: Access) -> bool {
        let (start, length) = self.parts(range);
        let protection = match access {
            Access::None => libc::PROT_NONE,
            Access::ReadWrite => libc::PROT_READ | libc::PROT_WRITE,
        };
        // SAFETY: the caller vouches for what is replaced, and the advice changes no contents.
        unsafe {
            if libc::mmap(
                start,
                length,
                protection,
                ANONYMOUS | libc::MAP_FIXED,
                -1,
                0,
            ) != start
            {
                return false;
            }
            if access == Access::ReadWrite {
                // A kernel without huge pages refuses, and small ones serve.
                libc::madvise(start, length, libc::MADV_HUGEPAGE);
            }
        }
        true
    }

    /// Moves the memory at `from` to `to` by editing page tables. `from` stays usable, and reads as
    /// zeros. Failure may leave a hole at `to`.
    ///
    /// # Safety
    ///
    /// As for [`Self::renew`], for both places.
    pub(super) unsafe fn shift(&self, from: u64, to: Range<u64>) -> bool {
        let (from, _) = self.parts(from..from + (to.end - to.start));
        let (to, length) = self.parts(to);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | MREMAP_DONTUNMAP;
        // SAFETY: the caller vouches for both places.
        unsafe { libc::mremap(from, length, length, flags, to) == to }
    }

    /// Gives the memory at `range` back. It stays usable.
    ///
    /// # Safety
    ///
    /// As for [`Self::renew`].
    pub(super) unsafe fn discard(&self, range: Range<u64>) {
        let (start, length) = self.parts(range);
        // SAFETY: the caller vouches that nobody needs the contents.
        unsafe { libc::madvise(start, length, libc::MADV_DONTNEED) };
    }

    /// Reserves `range` again if all of it is a hole. Otherwise there is no telling whose it is.
    pub(super) fn reclaim(&self, range: Range<u64>) -> bool {
        let (start, length) = self.parts(range);
        // SAFETY: without `MAP_FIXED` the address is a wish, and nothing is replaced. What is
        // unmapped is only what this call has just mapped elsewhere.
        unsafe {
            let granted = libc::mmap(start, length, libc::PROT_NONE, ANONYMOUS, -1, 0);
            if granted != start && granted != libc::MAP_FAILED {
                libc::munmap(granted, length);
            }
            granted == start
        }
    }

    fn parts(&self, range: Range<u64>) -> (*mut c_void, usize) {
        assert!(self.range.start <= range.start && range.end <= self.range.end);
        let start = ptr::with_exposed_provenance_mut(range.start as usize);
        (start, (range.end - range.start) as usize)
    }
}

fn addresses_are_limited() -> bool {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` has room for the answer.
    let status = unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    status != 0 || limit.rlim_cur != libc::RLIM_INFINITY
}
