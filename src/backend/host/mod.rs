//! The host's own memory, on Linux.
//!
//! A page is private anonymous memory, so a forked child shares nothing with its parent. Such
//! memory has no name apart from its address: it comes into being when it is mapped, and moving it
//! leaves nothing behind.

mod kernel;
mod wear;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Backend, Handle, Memory, Outcome, Properties, Status};
use kernel::{Access, Reservation};
use wear::Wear;

/// The size of a huge page on x86-64, and on AArch64 with 4 KiB pages.
const GRANULE: u64 = 2 << 20;
/// Addresses cost nothing, and spare ones let a block grow where it is.
const ADDRESSES_PER_BYTE: u64 = 8;
/// A small share of the 128 TiB that a process has, and within what a heap can manage.
const MAX_ADDRESSES: u64 = 8 << 40;

pub(crate) struct HostBackend {
    properties: Properties,
    reservation: Reservation,
    wear: Wear,
    /// A failed call may have let somebody else into the reservation, so nothing more is mapped.
    is_spoiled: AtomicBool,
}

impl HostBackend {
    /// `None` if the process cannot spare the addresses.
    pub(crate) fn open(capacity: u64) -> Option<Self> {
        let length = capacity.saturating_mul(ADDRESSES_PER_BYTE);
        let length = length.min(MAX_ADDRESSES).next_multiple_of(GRANULE);
        let reservation = Reservation::new(length, GRANULE)?;
        Some(Self {
            properties: Properties {
                capacity,
                granule: GRANULE,
                addresses: Some(reservation.range()),
                spare_addresses: 0,
                shares_host_memory: false,
                has_aliases: false,
                faults_pages_in: true,
            },
            wear: Wear::new(reservation.range()),
            reservation,
            is_spoiled: AtomicBool::new(false),
        })
    }

    /// Whether `address` is on a page. Takes no lock.
    #[inline]
    pub(crate) fn holds(&self, address: u64) -> bool {
        self.wear.is_mapped(address)
    }

    /// To be called before `range` is first written. Tells `used` the parts that may not be zero.
    pub(crate) fn begin_use(&self, range: Range<u64>, used: impl FnMut(Range<u64>)) {
        self.wear.add(range, used);
    }

    /// Runs a call that replaces whatever is mapped at `range`. The kernel unmaps first and does
    /// not undo that on failure, so the range is taken back at once, or else never used again.
    fn replace(&self, range: Range<u64>, call: impl FnOnce() -> bool) -> Outcome {
        if self.is_spoiled.load(Relaxed) {
            return Err(Status::NOT_SUPPORTED);
        }
        if call() {
            return Ok(());
        }
        if !self.reservation.reclaim(range) {
            self.is_spoiled.store(true, Relaxed);
        }
        Err(Status::OUT_OF_MEMORY)
    }
}

impl Backend for Arc<HostBackend> {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Outcome<Box<dyn Memory + '_>> {
        Ok(Box::new(&**self))
    }
}

#[allow(unsafe_code)]
impl Memory for &HostBackend {
    /// The kernel counts a page only once it is touched, so its figure is no guide to growth.
    fn free_bytes(&self) -> Outcome<Option<u64>> {
        Ok(None)
    }

    fn create(&self, _size: u64) -> Outcome<Handle> {
        Ok(Handle(0))
    }

    fn release(&self, _page: Handle, _size: u64) -> Outcome {
        Ok(())
    }

    fn map(&self, _page: Handle, range: Range<u64>) -> Outcome {
        // SAFETY: the range is unmapped, as far as the pool knows, and still reserved.
        let call = || unsafe { self.reservation.renew(range.clone(), Access::ReadWrite) };
        self.replace(range.clone(), call)?;
        self.wear.map(range);
        Ok(())
    }

    fn map_again(&self, page: Handle, home: u64, range: Range<u64>) -> Outcome {
        if self.reservation.can_move() {
            // SAFETY: as in `map`; and the page is idle, so nobody misses its contents at `home`.
            let call = || unsafe { self.reservation.shift(home, range.clone()) };
            if self.replace(range.clone(), call).is_ok() {
                self.wear.copy(home, range);
                return Ok(());
            }
        }
        // An idle page holds nothing of worth, so new memory does as well, if more slowly.
        self.map(page, range.clone())?;
        // SAFETY: the page is idle.
        unsafe {
            self.reservation
                .discard(home..home + (range.end - range.start))
        };
        Ok(())
    }

    fn grant(&self, _range: Range<u64>) -> Outcome {
        Ok(())
    }

    fn unmap(&self, range: Range<u64>) -> Outcome {
        self.wear.unmap(range.clone());
        // SAFETY: the range is one of the pool's mappings, and no block is on it.
        unsafe {
            self.reservation.discard(range.clone());
            // The memory has gone back. This also restores the fault on a stray access, and lets
            // the kernel merge its records, which is not worth an error.
            let _ = self.replace(range.clone(), || {
                self.reservation.renew(range, Access::None)
            });
        }
        Ok(())
    }
}
