//! Pages of host memory that are mapped into a card's addresses, for when the card is full.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use cudarc::driver::sys::{CUmemAllocationProp, CUmemAllocationType};

use super::{CudaBackend, Driver, output};
use crate::backend::{Backend, Handle, Memory, Outcome, Properties, Status};

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`, which came with CUDA 12.2, and the node that every host has.
const FIRST_NUMA_NODE: [i32; 2] = [3, 0];

/// A second back end for a card, with addresses of its own.
pub(crate) struct HostPages {
    driver: &'static Driver,
    card: CudaBackend,
    properties: Properties,
}

impl HostPages {
    /// Fails unless the driver can make such a page.
    pub(crate) fn open(driver: &'static Driver, device: i32, capacity: u64) -> Outcome<Self> {
        let card = CudaBackend::open(driver, device)?;
        let properties = Properties {
            capacity,
            shares_host_memory: false,
            ..card.properties().clone()
        };
        let granule = properties.granule;
        properties.addresses.as_ref().ok_or(Status::NOT_SUPPORTED)?;
        let pages = Self {
            driver,
            card,
            properties,
        };
        let memory = pages.enter()?;
        memory.release(memory.create(granule)?, granule)?;
        drop(memory);
        Ok(pages)
    }
}

impl Backend for HostPages {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Outcome<Box<dyn Memory + '_>> {
        let (driver, card) = (self.driver, self.card.enter()?);
        Ok(Box::new(Entered { driver, card }))
    }
}

struct Entered<'a> {
    driver: &'static Driver,
    card: Box<dyn Memory + 'a>,
}

impl Memory for Entered<'_> {
    fn free_bytes(&self) -> Outcome<Option<u64>> {
        Ok(None)
    }

    fn create(&self, size: u64) -> Outcome<Handle> {
        // Never made a value: cudarc's enum lacks this location if it is built for an older CUDA.
        let mut kind = MaybeUninit::<CUmemAllocationProp>::zeroed();
        let kind = kind.as_mut_ptr();
        // SAFETY: the writes are to fields of `kind`, whose location is two words in every CUDA
        // version. The call reads it and writes only to its output.
        output(|out| unsafe {
            (&raw mut (*kind).type_).write(CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
            let location = (&raw mut (*kind).location).cast::<[i32; 2]>();
            location.write(FIRST_NUMA_NODE);
            self.driver.cuMemCreate(out, size as usize, kind, 0)
        })
        .map(Handle)
    }

    fn release(&self, page: Handle, size: u64) -> Outcome {
        self.card.release(page, size)
    }

    fn map(&self, page: Handle, range: Range<u64>) -> Outcome {
        self.card.map(page, range)
    }

    fn grant(&self, range: Range<u64>) -> Outcome {
        self.card.grant(range)
    }

    fn unmap(&self, range: Range<u64>) -> Outcome {
        self.card.unmap(range)
    }

    fn reserve(&self, size: u64) -> Outcome<Range<u64>> {
        self.card.reserve(size)
    }

    fn unreserve(&self, range: Range<u64>) -> Outcome {
        self.card.unreserve(range)
    }
}
