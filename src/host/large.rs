//! The process's one host card, and large blocks from it.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::{Arc, OnceLock};

use super::Contents;
use super::deferred::Deferred;
use super::fork;
use crate::backend::host::HostBackend;
use crate::card::Card;
use crate::config::CardSettings;
use crate::heap::{ALIGNMENT, Request};
use crate::lanes::Lane;
use crate::order::Timeline;
use crate::runtime::scopes;
use crate::sync::Inside;
use crate::{Config, ConfigError, machine};

/// Empty unless a [`HostAllocator`](super::HostAllocator) has been used. `None` if tallow is
/// disabled, or cannot have the addresses.
static HOST: OnceLock<Result<Option<Host>, ConfigError>> = OnceLock::new();

struct Host {
    card: Card,
    /// One for all threads: a freed block is safe for any of them at once, and filling a large
    /// block takes far longer than the lock does.
    lane: Arc<Lane>,
    backend: Arc<HostBackend>,
    deferred: Deferred,
}

impl Host {
    fn open() -> Result<Option<Self>, ConfigError> {
        let config = Config::default().with_environment()?;
        let capacity = machine::host_total()
            .ok()
            .filter(|_| config.enabled && !config.observe_only);
        let Some(backend) = capacity
            .and_then(HostBackend::open)
            .filter(|_| fork::guard(|| host().map(|host| (&host.card, &*host.lane))))
        else {
            return Ok(None);
        };
        let backend = Arc::new(backend);
        let settings = CardSettings {
            guard_pages: false,
            ..config.card
        };
        let card = Card::new(Card::HOST, Arc::clone(&backend), settings);
        let lane = card
            .lanes()
            .open(card.default_pool(), &Timeline::immediate());
        Ok(Some(Self {
            card,
            lane,
            backend,
            deferred: Deferred::default(),
        }))
    }

    fn free(&self, start: u64) {
        let was_live = self.card.try_free(&self.lane, start);
        assert!(was_live, "{start:#x} was freed, but no live block is there");
    }
}

#[inline]
fn host() -> Option<&'static Host> {
    HOST.get()?.as_ref().ok()?.as_ref()
}

/// Opens the card at the program's first allocation of any size. Spawning a thread allocates, so
/// there is no other thread yet that could fork meanwhile.
#[inline]
pub(super) fn start() {
    #[cold]
    fn open() {
        if let Some(_inside) = Inside::enter_first() {
            or_abort(|| HOST.get_or_init(Host::open));
        }
    }
    if HOST.get().is_none() {
        open();
    }
}

/// The host's card, if the program's allocator is tallow's. All frees have reached it.
pub(crate) fn card() -> Option<&'static Card> {
    enter(|_| Some(()));
    Some(&host()?.card)
}

/// An allocator has no way to report a wrong setting, so it stands aside and leaves that to this.
pub(crate) fn check_settings() -> Result<(), ConfigError> {
    // The program may not have allocated yet.
    drop(std::hint::black_box(Box::new(0u8)));
    HOST.get()
        .and_then(|host| host.as_ref().err().cloned())
        .map_or(Ok(()), Err)
}

/// Whether `block` is one of the pool's. Takes no lock.
#[inline]
pub(super) fn owns(block: *mut u8) -> bool {
    host().is_some_and(|host| host.backend.holds(block.addr() as u64))
}

pub(super) fn allocate(layout: Layout, contents: Contents) -> Option<*mut u8> {
    let (size, padding) = (layout.size() as u64, padding(layout));
    let request = Request::new(size + padding, scopes::thread_label())?;
    enter(|host| {
        let start = host.card.allocate_quietly(&host.lane, request)?;
        let address = (start + padding) & !(layout.align() as u64 - 1);
        let block = pointer(address);
        if padding > 0 {
            host.backend.begin_use(start..address, drop);
            // SAFETY: at least `ALIGNMENT` bytes of the new block come before `block`.
            unsafe { block.cast::<u64>().sub(1).write(start) };
        }
        host.backend.begin_use(address..address + size, |used| {
            if contents == Contents::Zeros {
                // SAFETY: the range lies in the new block, which nobody else has.
                unsafe { fill_with_zeros(used) };
            }
        });
        Some(block)
    })
}

/// # Safety
///
/// `block` must be live, with this layout, and the pool's. It must not be used again.
pub(super) unsafe fn free(block: *mut u8, layout: Layout) {
    // SAFETY: the caller's promise.
    let start = unsafe { start_of(block, layout) };
    let freed = enter(|host| {
        host.free(start);
        Some(())
    });
    if let (None, Some(host)) = (freed, host()) {
        // SAFETY: the block is aligned and large, and nobody uses it until the pool has it back.
        unsafe { host.deferred.push(pointer(start)) };
    }
}

/// Gives `block` a new size where it is, if there is room.
///
/// # Safety
///
/// `block` must be live, with this layout, and the pool's.
pub(super) unsafe fn resize(block: *mut u8, layout: Layout, size: usize) -> bool {
    // SAFETY: the caller's promise.
    let start = unsafe { start_of(block, layout) };
    let end = block.addr() as u64 + size as u64;
    let resized = enter(|host| {
        let request = Request::new(end - start, scopes::thread_label())?;
        let fits = host.card.resize(&host.lane, start, request);
        fits.then(|| host.backend.begin_use(start..end, drop))
    });
    resized.is_some()
}

/// Runs `work`, unless there is no pool or the thread is inside tallow already.
fn enter<T>(work: impl FnOnce(&Host) -> Option<T>) -> Option<T> {
    let (host, _inside) = (host()?, Inside::enter_first()?);
    or_abort(|| {
        for block in host.deferred.take() {
            host.free(block.addr() as u64);
        }
        work(host)
    })
}

/// A global allocator must not unwind.
fn or_abort<T>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort())
}

/// The extra bytes for an alignment that the heap does not give. The caller's part of such a block
/// comes after a word that says where the block starts.
fn padding(layout: Layout) -> u64 {
    let alignment = layout.align() as u64;
    if alignment > ALIGNMENT { alignment } else { 0 }
}

/// # Safety
///
/// `block` must be live, with this layout, and the pool's.
unsafe fn start_of(block: *mut u8, layout: Layout) -> u64 {
    let address = block.addr() as u64;
    if padding(layout) == 0 {
        return address;
    }
    // SAFETY: `allocate` wrote the word, and it is not the caller's to change.
    unsafe { pointer(address).cast::<u64>().sub(1).read() }
}

/// # Safety
///
/// `range` must be the caller's to write.
unsafe fn fill_with_zeros(range: Range<u64>) {
    // SAFETY: the caller's promise.
    unsafe { pointer(range.start).write_bytes(0, (range.end - range.start) as usize) };
}

/// The back end exposes the provenance of its whole reservation.
fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
