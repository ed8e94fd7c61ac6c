//! Pages and mappings through CUDA's virtual memory calls, or the driver's pool without them.

#![allow(unsafe_code)]

use std::ops::Range;

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUstream_flags};

use super::capture::Relaxed;
use super::context::Current;
use super::driver::undo;
use super::page_kind::PageKind;
use super::primary::Primary;
use super::{Access, Driver, output, peers, pools};
use crate::backend::{Backend, Handle, Memory, Outcome, Properties, Status};
use crate::heap::MAX_BYTES;
use crate::machine::{self, Machine, ThisMachine};

/// The granule of every card seen so far.
const USUAL_GRANULE: u64 = 2 << 20;
/// Addresses cost nothing, and spare ones let a moved page stay mapped where it was.
const ADDRESSES_PER_BYTE: u64 = 32;
/// Sixteen cards then take half of a process's addresses.
const ADDRESSES_WANTED: Range<u64> = 64 << 30..4 << 40;
/// Addresses count as rationed unless there are this many times as many as tallow wants.
const ADDRESSES_TO_SPARE: u64 = 4;
/// What a card starts with where they are.
const ADDRESSES_NEEDED: u64 = 256 << 20;

pub(crate) struct CudaBackend {
    driver: &'static Driver,
    device: i32,
    properties: Properties,
    kind: PageKind,
    /// The card has all of the host's memory, so the host knows best how much is free.
    has_whole_host: bool,
}

impl CudaBackend {
    /// Reserves the card's first addresses, for the life of the process.
    pub(crate) fn open(driver: &'static Driver, device: i32) -> Outcome<Self> {
        // SAFETY: the call writes only to its output.
        let capacity = output(|out| unsafe { driver.cuDeviceTotalMem_v2(out, device) })? as u64;
        let is_integrated = driver.device_has(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)?;
        let is_as_large = |host: u64| host.abs_diff(capacity) <= capacity / 64;
        let mut backend = Self {
            driver,
            device,
            properties: Properties {
                spare_addresses: 0,
                shares_host_memory: is_integrated,
                has_aliases: true,
                faults_pages_in: false,
                capacity,
                granule: USUAL_GRANULE,
                addresses: None,
            },
            kind: PageKind::on(device),
            has_whole_host: is_integrated && machine::host_total().is_ok_and(is_as_large),
        };
        let reserved = backend.bind()?.reserve_addresses();
        match reserved {
            Ok(properties) => backend.properties = properties,
            Err(status @ (Status::NOT_SUPPORTED | Status::OUT_OF_MEMORY)) => log::warn!(
                "GPU {device} has no usable virtual memory ({status}): tallow caches the \
                 driver's allocations there, and cannot defragment"
            ),
            Err(status) => return Err(status),
        }
        Ok(backend)
    }

    /// Has all pages made so that NCCL can register them, as far as the card really allows that.
    pub(crate) fn make_registrable(&mut self) -> Outcome {
        let Some(addresses) = self.properties.addresses.clone() else {
            // The driver decides what its own allocations allow.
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

    /// Opens the card's pages to every GPU that can really map them. It has none yet.
    pub(crate) fn admit_peers(&self) -> Outcome {
        let Some(addresses) = &self.properties.addresses else {
            return Ok(());
        };
        let (driver, device) = (self.driver, self.device);
        for peer in (0..driver.device_count()? as i32).filter(|&peer| peer != device) {
            // SAFETY: the call writes only to its output.
            if output(|out| unsafe { driver.cuDeviceCanAccessPeer(out, peer, device) })? == 0 {
                continue;
            }
            let try_a_page = || match self.bind()?.try_a_page(addresses.start) {
                // A full card says nothing against the peer.
                Err(Status::OUT_OF_MEMORY) => Ok(()),
                outcome => outcome,
            };
            if let Err(status) =
                peers::admit(device, peer, || try_a_page().or_else(|_| try_a_page()))
            {
                log::info!("GPU {peer} cannot map the pages of GPU {device}: {status}");
            }
        }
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
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Outcome<Box<dyn Memory + '_>> {
        Ok(Box::new(self.bind()?))
    }

    fn may_stall_streams(&self) -> bool {
        (self.driver.allows_dependencies(self.device)).unwrap_or(true)
    }

    fn can_release_behind(&self) -> bool {
        !self.properties.can_map()
    }

    fn empty_other_caches(&self) -> Outcome<u64> {
        let _bound = self.bind()?;
        pools::trim_all(self.driver, self.device)?;
        pools::spare_bytes(self.driver, self.device)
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
        self.backend.properties.can_map()
    }

    /// Makes `call` on a stream of its own, and waits for that alone. Pages that cannot be mapped
    /// come so from the driver's pool: a plain allocation would die with its context, and freeing
    /// it would wait for all work on the card.
    fn in_drivers_pool<T>(&self, call: impl FnOnce(usize, usize) -> Outcome<T>) -> Outcome<T> {
        let (driver, flags) = (self.driver(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        let pool = driver.default_pool(self.backend.device)?;
        // SAFETY: the stream is ours, and the pool keeps what is in use.
        unsafe {
            let stream = output(|out| driver.cuStreamCreate(out, flags))?;
            let result = call(pool, stream);
            undo(|| driver.cuStreamSynchronize(stream));
            undo(|| driver.cuStreamDestroy_v2(stream));
            undo(|| driver.cuMemPoolTrimTo(pool, 0));
            result
        }
    }

    /// For the card and its peers.
    fn set_access(&self, range: Range<u64>, access: fn(i32) -> Access) -> Outcome {
        let device = self.backend.device;
        let devices = std::iter::once(device).chain(peers::of(device));
        let access: Vec<_> = devices.map(access).collect();
        // SAFETY: the mappings are ours, and the call reads as many descriptions as there are.
        unsafe {
            self.driver()
                .cuMemSetAccess(range.start, length(&range), access.as_ptr(), access.len())
        }
    }

    /// Takes one page through its whole life, since under WSL2 only the last step fails.
    fn try_a_page(&self, address: u64) -> Outcome {
        let size = self.backend.properties.granule;
        let (page, home) = (self.create(size)?, address..address + size);
        let used = self.map(page, home.clone()).and_then(|()| {
            let granted = self.grant(home.clone());
            self.unmap(home).and(granted)
        });
        self.release(page, size).and(used)
    }

    /// The card's properties, with its granule and its first addresses.
    fn reserve_addresses(&self) -> Outcome<Properties> {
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

        let capacity = self.backend.properties.capacity;
        let wanted = capacity
            .saturating_mul(ADDRESSES_PER_BYTE)
            .clamp(ADDRESSES_WANTED.start, ADDRESSES_WANTED.end)
            .max(capacity.saturating_mul(2))
            .min(MAX_BYTES)
            .next_power_of_two();
        let plenty = wanted * ADDRESSES_TO_SPARE;
        let mut most = plenty;
        loop {
            match self.reserve_aligned(most, granule) {
                Ok(range) => {
                    break self
                        .unreserve(range.clone())
                        .or_else(|_| self.unreserve(range))?;
                }
                Err(Status::OUT_OF_MEMORY) if most > ADDRESSES_NEEDED => most /= 2,
                Err(status) => return Err(status),
            }
        }
        let (first, spare_addresses) = if most == plenty {
            (wanted, 0)
        } else {
            log::info!("GPU {device} rations addresses: tallow takes them as it needs them");
            (ADDRESSES_NEEDED, most)
        };
        Ok(Properties {
            granule,
            addresses: Some(self.reserve_aligned(first, granule)?),
            spare_addresses,
            ..self.backend.properties.clone()
        })
    }

    fn reserve_aligned(&self, size: u64, granule: u64) -> Outcome<Range<u64>> {
        // SAFETY: the call writes only to its output.
        let start = output(|out| unsafe {
            (self.driver()).cuMemAddressReserve(out, size as usize, granule as usize, 0, 0)
        })?;
        Ok(start..start + size)
    }
}

impl Memory for Bound<'_> {
    fn free_bytes(&self) -> Outcome<Option<u64>> {
        let mut total = 0;
        // SAFETY: the call writes only to its outputs.
        let free = output(|out| unsafe { self.driver().cuMemGetInfo_v2(out, &raw mut total) })?;
        // There the driver counts the host's file cache as taken, although it would yield.
        let by_host = (self.backend.has_whole_host).then(|| ThisMachine.host_available().ok());
        let in_pool =
            (!self.can_map()).then(|| pools::spare_bytes(self.driver(), self.backend.device).ok());
        Ok(Some(
            by_host.flatten().unwrap_or(0).max(free as u64) + in_pool.flatten().unwrap_or(0),
        ))
    }

    fn create(&self, size: u64) -> Outcome<Handle> {
        if !self.can_map() {
            let allocate = |pool, stream| {
                // SAFETY: the call writes only to its output.
                output(|out| unsafe {
                    self.driver()
                        .cuMemAllocFromPoolAsync(out, size as usize, pool, stream)
                })
            };
            return self.in_drivers_pool(allocate).map(Handle);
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
                self.in_drivers_pool(|_, stream| self.driver().cuMemFreeAsync(page, stream))
            }
        }
    }

    fn release_behind(&self, Handle(page): Handle, stream: usize) -> Outcome {
        // SAFETY: the page is ours, from the driver's pool, and only that stream may still use it.
        unsafe { self.driver().cuMemFreeAsync(page, stream) }
    }

    fn map(&self, Handle(page): Handle, range: Range<u64>) -> Outcome {
        // SAFETY: the page and the addresses are ours.
        unsafe {
            self.driver()
                .cuMemMap(range.start, length(&range), 0, page, 0)
        }
    }

    fn grant(&self, range: Range<u64>) -> Outcome {
        self.set_access(range, Access::full)
    }

    fn grant_reading(&self, range: Range<u64>) -> Outcome {
        self.set_access(range, Access::reading)
    }

    fn unmap(&self, range: Range<u64>) -> Outcome {
        // SAFETY: the mapping is ours and, by the trait's contract, unused.
        unsafe { self.driver().cuMemUnmap(range.start, length(&range)) }
    }

    fn reserve(&self, size: u64) -> Outcome<Range<u64>> {
        self.reserve_aligned(size, self.backend.properties.granule)
    }

    fn unreserve(&self, range: Range<u64>) -> Outcome {
        // SAFETY: the addresses are ours and, by the trait's contract, unmapped.
        unsafe { self.driver().cuMemAddressFree(range.start, length(&range)) }
    }
}

fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}
