//! The driver's descriptions of a page, and of who may touch it.
//!
//! They are plain numbers here, since cudarc's names and types for them vary with the CUDA version.

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationProp, CUmemAllocationType, CUmemLocationType,
};

const DEVICE: u32 = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const FILE_DESCRIPTOR: u32 = 1;

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct PageKind {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    device: i32,
    windows_metadata: usize,
    compression: u8,
    rdma: u8,
    reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    pub(crate) kind: u32,
    pub(crate) device: i32,
    pub(crate) flags: u32,
}

const _: () = assert!(size_of::<PageKind>() == size_of::<CUmemAllocationProp>());
const _: () = assert!(size_of::<Access>() == size_of::<CUmemAccessDesc>());

impl PageKind {
    pub(super) fn on(device: i32) -> Self {
        Self {
            kind: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            handle_types: 0,
            location_kind: DEVICE,
            device,
            windows_metadata: 0,
            compression: 0,
            rdma: 0,
            reserved: [0; 6],
        }
    }

    /// Another process can map it.
    pub(super) fn exportable(self) -> Self {
        Self {
            handle_types: FILE_DESCRIPTOR,
            ..self
        }
    }

    /// A network card can reach it.
    pub(super) fn with_rdma(self) -> Self {
        Self { rdma: 1, ..self }
    }

    pub(super) fn as_ptr(&self) -> *const CUmemAllocationProp {
        std::ptr::from_ref(self).cast()
    }
}

impl Access {
    pub(super) fn full(device: i32) -> Self {
        Self {
            kind: DEVICE,
            device,
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32,
        }
    }

    pub(super) fn reading(device: i32) -> Self {
        Self {
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ as u32,
            ..Self::full(device)
        }
    }
}
