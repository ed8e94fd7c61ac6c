//! Reads the arguments of the driver's functions, and writes their results.

#![allow(unsafe_code)]

use std::ffi::c_void;

use cudarc::driver::sys::{
    CUmemAllocationType, CUmemLocationType, CUpointer_attribute as PointerAttribute,
};

use crate::backend::cuda::{self, NamedStream, output};
use crate::backend::{Outcome, Status};
use crate::runtime::calls::{contexts, peers, pools};
use crate::runtime::{Runtime, serving};

const START: u32 = PointerAttribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as u32;
const SIZE: u32 = PointerAttribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE as u32;
/// Transports cache their registrations by it, so it must change when the memory is reused.
const ID: u32 = PointerAttribute::CU_POINTER_ATTRIBUTE_BUFFER_ID as u32;
const POOL: u32 = PointerAttribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE as u32;

/// What a stream's handle means to a function with a plain name.
///
/// # Safety
///
/// As for [`NamedStream::new`].
#[inline]
pub(super) unsafe fn plain(stream: usize) -> NamedStream {
    // SAFETY: the caller vouches for the stream.
    unsafe { NamedStream::new(stream, NamedStream::LEGACY) }
}

/// What it means to a function whose name ends in `_ptsz`.
///
/// # Safety
///
/// As for [`NamedStream::new`].
#[inline]
pub(super) unsafe fn ptsz(stream: usize) -> NamedStream {
    // SAFETY: the caller vouches for the stream.
    unsafe { NamedStream::new(stream, NamedStream::PER_THREAD) }
}

/// Writes what `make` gives to `place`.
///
/// # Safety
///
/// `place` must be null or valid for a write.
#[inline(always)]
pub(super) unsafe fn write_to<T>(place: *mut T, make: impl FnOnce() -> Outcome<T>) -> Outcome {
    if place.is_null() {
        return Err(Status::INVALID_VALUE);
    }
    // SAFETY: the caller vouches for the place.
    make().map(|value| unsafe { place.write(value) })
}

/// The device that `location` names, if memory of this `kind` there is ordinary device memory.
///
/// # Safety
///
/// `location` must be null or point to a `CUmemLocation`.
pub(super) unsafe fn device_at(location: *const c_void, kind: u32) -> Option<i32> {
    // SAFETY: a location is these two words in every version of CUDA.
    let &[place, device] = unsafe { location.cast::<[i32; 2]>().as_ref() }?;
    let is_on_device = place == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    (is_on_device && kind == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32)
        .then_some(device)
}

/// # Safety
///
/// `properties` must be those that `pool` has just been created with.
pub(super) unsafe fn note_new_pool(pool: usize, properties: *const c_void) {
    // SAFETY: they begin with the kind of memory, the kinds of handles, and the location.
    if let Some(device) = unsafe { device_at(properties.byte_add(8), *properties.cast()) } {
        cuda::pools::note_created(pool, device);
    }
}

/// # Safety
///
/// `cuMemPoolGetAttribute` must just have succeeded with these arguments.
pub(super) unsafe fn correct_pool_attribute(pool: usize, attribute: u32, value: *mut c_void) {
    if let Some(correct) = pools::correction(pool, attribute) {
        let value = value.cast::<u64>();
        // SAFETY: for these attributes the driver has just written a `u64`.
        unsafe { value.write_unaligned(correct(value.read_unaligned())) };
    }
}

/// # Safety
///
/// `cuMemPoolSetAccess` must just have succeeded with these arguments.
pub(super) unsafe fn note_pool_access(
    pool: usize,
    changes: *const c_void,
    count: usize,
) -> Outcome {
    if count == 0 {
        return Ok(());
    }
    // SAFETY: the driver has just read as many.
    peers::note_pool_access(pool, unsafe {
        std::slice::from_raw_parts(changes.cast(), count)
    })
}

/// Makes `call`, which destroys the green context `green`.
///
/// # Safety
///
/// `green` must be valid.
pub(super) unsafe fn destroy_green_context(
    green: usize,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let driver = Runtime::get()?.driver();
    // SAFETY: the caller vouches for the handle, and the call writes only to its output.
    let handle = output(|out| unsafe { driver.cuCtxFromGreenCtx(out, green) });
    contexts::destroy(handle.unwrap_or(0), call)
}

/// # Safety
///
/// `cuMemGetAddressRange` must just have succeeded with these arguments.
pub(super) unsafe fn correct_range(start: *mut u64, bytes: *mut usize, address: u64) {
    let values = [start.cast(), bytes.cast()];
    // SAFETY: each is null, or has room for a word.
    unsafe { correct_attributes(2, [START, SIZE].as_ptr(), values.as_ptr(), address) }
}

/// The driver answers for the page that `address` lies on, and programs mean the block.
///
/// # Safety
///
/// `cuPointerGetAttributes` must just have succeeded with these arguments.
pub(super) unsafe fn correct_attributes(
    count: u32,
    attributes: *const u32,
    values: *const *mut c_void,
    address: u64,
) {
    let mut found = None;
    for index in 0..count as usize {
        // SAFETY: the driver has just read as many.
        let (attribute, value) = unsafe { (*attributes.add(index), *values.add(index)) };
        if ![START, SIZE, ID, POOL].contains(&attribute) || value.is_null() {
            continue;
        }
        let identify = || {
            let card = serving()?.card_covering(address)?;
            Some((card.identify(address)?, card.ordinal() as i32))
        };
        let Some(((block, id), device)) = *found.get_or_insert_with(identify) else {
            return;
        };
        let answer = match attribute {
            START => block.address,
            SIZE => block.requested,
            POOL => Runtime::get()
                .and_then(|runtime| runtime.driver().default_pool(device))
                .unwrap_or(0) as u64,
            _ => id,
        };
        // SAFETY: for these attributes the driver has just written a word there.
        unsafe { value.cast::<u64>().write_unaligned(answer) };
    }
}

/// Refuses a launch that is given the address of a streaming layer outside its turn. Only the first
/// word of a structure is read, since the others may be padding.
///
/// # Safety
///
/// As for `cuLaunchKernel`.
#[inline]
pub(super) unsafe fn admit_launch(
    function: usize,
    stream: NamedStream,
    arguments: *const *const u64,
) -> Outcome {
    let runtime =
        Runtime::if_open().filter(|one| one.turns().has_streaming_layers() && !arguments.is_null());
    let Some((driver, turns)) = runtime.map(|runtime| (runtime.driver(), runtime.turns())) else {
        return Ok(());
    };
    let size_of_nth = |index| {
        // SAFETY: the call writes only to its outputs. It fails past the last parameter.
        output(|out| unsafe { driver.cuFuncGetParamInfo(function, index, &mut 0, out) }).ok()
    };
    let sizes = (0..).map_while(size_of_nth).enumerate();
    let mut wide = sizes.filter(|&(_, size)| size >= size_of::<u64>());
    wide.try_for_each(|(index, _)| {
        // SAFETY: the caller has an argument of that size for each parameter.
        let word = unsafe { arguments.add(index).read().read_unaligned() };
        turns.admit_read(driver, word, stream)
    })
}
