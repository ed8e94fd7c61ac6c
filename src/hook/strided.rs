//! Reads the descriptions of 2D and 3D copies. Each gives `None` unless the rows and planes fit
//! their pitches.

#![allow(unsafe_code)]

use std::ffi::c_void;

use cudarc::driver::sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_UNIFIED};

use crate::runtime::calls::peers::{End, Rows};

/// `CUDA_MEMCPY2D` and `CUDA_MEMCPY3D`, which differ in what places an end.
#[repr(C)]
struct Description<Offset, Pitch, Extent> {
    from: Side<Offset, Pitch>,
    to: Side<Offset, Pitch>,
    extent: Extent,
}

#[repr(C)]
struct Side<Offset, Pitch> {
    offset: Offset,
    kind: u32,
    host: usize,
    device: u64,
    array: usize,
    pitch: Pitch,
}

impl<Offset, Pitch> Side<Offset, Pitch> {
    fn end(&self, [x, y, z]: [u64; 3], row_pitch: u64, plane_rows: u64) -> Option<End> {
        let kinds = [CU_MEMORYTYPE_DEVICE as u32, CU_MEMORYTYPE_UNIFIED as u32];
        kinds.contains(&self.kind).then(|| {
            let plane_pitch = row_pitch * plane_rows;
            End {
                address: self.device + x + y * row_pitch + z * plane_pitch,
                row_pitch,
                plane_pitch,
            }
        })
    }
}

/// # Safety
///
/// `copy` must be null or point to a `CUDA_MEMCPY2D`.
pub(super) unsafe fn rectangle(copy: *const c_void) -> Option<Rows> {
    // SAFETY: the caller vouches for it.
    let copy = unsafe { (copy.cast::<Description<[u64; 2], u64, [u64; 2]>>()).as_ref() }?;
    let [to, from] = [&copy.to, &copy.from].map(|side| {
        let [x, y] = side.offset;
        side.end([x, y, 0], side.pitch, 0)
    });
    Rows::new(to, from, [copy.extent[0], copy.extent[1], 1])
}

/// # Safety
///
/// `copy` must be null or point to a `CUDA_MEMCPY3D`, or a `CUDA_MEMCPY3D_PEER`, which is laid out alike.
pub(super) unsafe fn volume(copy: *const c_void) -> Option<Rows> {
    // SAFETY: the caller vouches for it.
    let copy = unsafe { (copy.cast::<Description<[u64; 4], [u64; 3], [u64; 3]>>()).as_ref() }?;
    let [to, from] = [&copy.to, &copy.from].map(|side| {
        let ([x, y, z, _level], [_reserved, row_pitch, plane_rows]) = (side.offset, side.pitch);
        side.end([x, y, z], row_pitch, plane_rows)
    });
    Rows::new(to, from, copy.extent)
}
