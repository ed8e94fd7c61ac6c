//! Pages and mappings through CUDA's virtual memory calls, or plain allocations without them.

#![allow(unsafe_code)]

use std::ops::Range;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::capture::Relaxed;
use super::context::{Current, undo};
use super::page_kind::PageKind;
use super::reprieve::Reprieve;
use super::{Access, Driver, output, peers};
use crate::Bytes;
use crate::backend::{Abilities, Backend, Handle, Memory, Outcome, Status};
use crate::heap::MAX_BYTES;

/// The granule of every card seen so far.
const USUAL_GRANULE: u64 = 2 << 20;
/// Addresses cost nothing, and spare ones let a moved page stay mapped where it was.
const ADDRESSES_PER_BYTE: u64 = 32;
/// Sixteen cards then take half of a process's addresses.
const ADDRESSES_WANTED: Range<u64> = 64 << 30..4 << 40;
const ADDRESSES_NEEDED: u64 = 256 << 20;

pub(crate) struct CudaBackend {
    driver: &'static Driver,
    device: i32,
    abilities: Abilities,
    kind: PageKind,
    /// The card shares the host's memory.
    integrated: bool,
}

impl CudaBackend {
    /// Reserves the card's addresses, for the life of the process.
    pub(crate) fn open(driver: &'static Driver, device: i32) -> Outcome<Self> {
        // SAFETY: the call writes only to its output.
        let capacity = output(|out| unsafe { driver.cuDeviceTotalMem_v2(out, device) })? as u64;
        let mut backend = Self {
            driver,
            device,
            abilities: Abilities {
                has_aliases: true,
                faults_pages_in: false,
                capacity,
                granule: USUAL_GRANULE,
                addresses: None,
            },
            kind: PageKind::on(device),
            integrated: driver.device_has(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)?,
        };
        if backend.integrated {
            log::info!("GPU {device} shares the host's memory: set `limit` to bound the cache");
        }
        let reserved = backend.bind()?.reserve_addresses();
        match reserved {
            Ok((granule, addresses)) => {
                backend.abilities.granule = granule;
                backend.abilities.addresses = Some(addresses);
            }
            Err(status @ (Status::NOT_SUPPORTED | Status::OUT_OF_MEMORY)) => log::warn!(
                "GPU {device} has no usable virtual memory ({status}): tallow caches plain \
                 allocations there, and cannot defragment"
            ),
            Err(status) => return Err(status),
        }
        Ok(backend)
    }

    /// Has all pages made so that NCCL can register them, as far as the card really allows that.
    pub(crate) fn make_registrable(&mut self) -> Outcome {
        let Some(addresses) = self.abilities.addresses.clone() else {
            // Plain allocations can be registered as they are.
            return Ok(());
        };
        let (device, plain) = (self.device, self.kind);
        let rdma = Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        let best = (self.driver.device_has(device, rdma)?).then(|| plain.exportable().with_rdma());
        let kinds = best
            .map(|kind| (kind, "be reached by network cards"))
            .into_iter();
        for (kind, gift) in kinds.chain([(plain.exportable(), "be exported")]) {
            self.kind = kind;
            match self.bind()?.try_a_page(addresses.start) {
                // A full card says nothing against the kind.
                Ok(()) | Err(Status::OUT_OF_MEMORY) => return Ok(()),
                Err(status) => log::warn!("the pages of GPU {device} cannot {gift}: {status}"),
            }
        }
        self.kind = plain;
        Ok(())
    }

    fn bind(&self) -> Outcome<Bound<'_>> {
        let driver = self.driver;
        let (mut current, mut primary) = (None, None);
        if driver.current_device() != Ok(self.device) {
            let context = primary
                .insert(Primary::retain(driver, self.device)?)
                .context;
            // SAFETY: `Bound` releases the context only after it has stopped being current.
            current = Some(unsafe { Current::new(driver, context) }?);
        }
        let mut bound = Bound {
            backend: self,
            _relaxed: None,
            _current: current,
            _primary: primary,
        };
        bound._relaxed = Some(Relaxed::new(driver)?);
        Ok(bound)
    }
}

impl Backend for CudaBackend {
    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn enter(&self) -> Outcome<Box<dyn Memory + '_>> {
        Ok(Box::new(self.bind()?))
    }

    fn empty_other_caches(&self) -> Outcome {
        let _bound = self.bind()?;
        // SAFETY: the pool is the driver's, and keeps what is in use.
        unsafe { (self.driver).cuMemPoolTrimTo(self.driver.default_pool(self.device)?, 0) }
    }
}

/// A hold on a device's primary context. tallow keeps none, so that the program can end it.
pub(super) struct Primary {
    driver: &'static Driver,
    device: i32,
    pub(super) context: usize,
    /// If this hold were left as the last, the context would end unnoticed.
    _reprieve: Reprieve,
}

impl Primary {
    pub(super) fn retain(driver: &'static Driver, device: i32) -> Outcome<Self> {
        let _reprieve = Reprieve::new();
        // SAFETY: the call writes only to its output.
        let context = output(|out| unsafe { driver.cuDevicePrimaryCtxRetain(out, device) })?;
        Ok(Self {
            driver,
            device,
            context,
            _reprieve,
        })
    }

    /// Like [`Self::retain`], without starting the context.
    pub(super) fn if_active(driver: &'static Driver, device: i32) -> Outcome<Option<Self>> {
        let is_active = driver.primary_context_is_active(device)?;
        is_active.then(|| Self::retain(driver, device)).transpose()
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this undoes our own retain.
        undo(|| unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) });
    }
}

/// A thread with one of the card's contexts current. The guards drop in this order.
struct Bound<'a> {
    backend: &'a CudaBackend,
    _relaxed: Option<Relaxed>,
    _current: Option<Current>,
    _primary: Option<Primary>,
}

impl Bound<'_> {
    fn driver(&self) -> &'static Driver {
        self.backend.driver
    }

    fn can_map(&self) -> bool {
        self.backend.abilities.addresses.is_some()
    }

    /// A plain allocation dies with its context, so all are made in the same one.
    fn allocate_plainly(&self, size: u64) -> Outcome<u64> {
        let driver = self.driver();
        let primary = Primary::if_active(driver, self.backend.device)?;
        let primary = primary.ok_or(Status::NOT_SUPPORTED)?;
        // SAFETY: the hold outlasts the guard, and the call writes only to its output.
        unsafe {
            let _current = Current::new(driver, primary.context)?;
            output(|out| driver.cuMemAlloc_v2(out, size as usize))
        }
    }

    /// Takes one page through its whole life, since under WSL2 only the last step fails.
    fn try_a_page(&self, address: u64) -> Outcome {
        let size = self.backend.abilities.granule;
        let (page, home) = (self.create(size)?, address..address + size);
        let used = self.map(page, home.clone()).and_then(|()| {
            let granted = self.grant(home.clone());
            self.unmap(home).and(granted)
        });
        self.release(page, size).and(used)
    }

    /// The granule, and as many addresses as the system will give.
    fn reserve_addresses(&self) -> Outcome<(u64, Range<u64>)> {
        let (driver, device) = (self.driver(), self.backend.device);
        let support = Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
        if !driver.device_has(device, support)? {
            return Err(Status::NOT_SUPPORTED);
        }
        let kind = self.backend.kind;
        // SAFETY: the call reads `kind` and writes only to its output.
        let least =
            output(|out| unsafe { driver.cuMemGetAllocationGranularity(out, kind.as_ptr(), 0) })?;
        let granule = USUAL_GRANULE.next_multiple_of(least.max(1) as u64);

        let capacity = self.backend.abilities.capacity;
        let wanted = capacity
            .saturating_mul(ADDRESSES_PER_BYTE)
            .clamp(ADDRESSES_WANTED.start, ADDRESSES_WANTED.end)
            .max(capacity.saturating_mul(2))
            .min(MAX_BYTES)
            .next_power_of_two();
        let mut size = wanted;
        loop {
            // SAFETY: the call writes only to its output.
            let reserve = |out| unsafe {
                driver.cuMemAddressReserve(out, size as usize, granule as usize, 0, 0)
            };
            match output(reserve) {
                Ok(start) => {
                    if size < wanted {
                        log::warn!(
                            "GPU {device} gives tallow only {} of addresses",
                            Bytes(size)
                        );
                    }
                    return Ok((granule, start..start + size));
                }
                Err(Status::OUT_OF_MEMORY) if size > ADDRESSES_NEEDED => size /= 2,
                Err(status) => return Err(status),
            }
        }
    }
}

impl Memory for Bound<'_> {
    fn free_bytes(&self) -> Outcome<Option<u64>> {
        // There the driver counts the host's file cache as taken, although it would yield.
        if self.backend.integrated {
            return Ok(None);
        }
        let mut total = 0;
        // SAFETY: the call writes only to its outputs.
        let free = output(|out| unsafe { self.driver().cuMemGetInfo_v2(out, &raw mut total) })?;
        Ok(Some(free as u64))
    }

    fn create(&self, size: u64) -> Outcome<Handle> {
        if !self.can_map() {
            return self.allocate_plainly(size).map(Handle);
        }
        let (driver, kind) = (self.driver(), self.backend.kind);
        // SAFETY: the call reads `kind` and writes only to its output.
        output(|out| unsafe { driver.cuMemCreate(out, size as usize, kind.as_ptr(), 0) })
            .map(Handle)
    }

    fn release(&self, Handle(page): Handle, _size: u64) -> Outcome {
        // SAFETY: the page is ours and, by the trait's contract, unused.
        unsafe {
            if self.can_map() {
                self.driver().cuMemRelease(page)
            } else {
                self.driver().cuMemFree_v2(page)
            }
        }
    }

    fn map(&self, Handle(page): Handle, range: Range<u64>) -> Outcome {
        // SAFETY: the page and the addresses are ours.
        unsafe {
            self.driver()
                .cuMemMap(range.start, length(&range), 0, page, 0)
        }
    }

    fn grant(&self, range: Range<u64>) -> Outcome {
        let device = self.backend.device;
        let devices = std::iter::once(device).chain(peers::of(device));
        let access: Vec<_> = devices.map(Access::full).collect();
        // SAFETY: the mappings are ours, and the call reads as many descriptions as there are.
        unsafe {
            self.driver()
                .cuMemSetAccess(range.start, length(&range), access.as_ptr(), access.len())
        }
    }

    fn unmap(&self, range: Range<u64>) -> Outcome {
        // SAFETY: the mapping is ours and, by the trait's contract, unused.
        unsafe { self.driver().cuMemUnmap(range.start, length(&range)) }
    }
}

fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}
