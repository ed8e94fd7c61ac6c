//! Questions about a pointer. The driver answers for the page that it lies on, and programs mean
//! the block.

#![allow(unsafe_code)]

use std::ffi::c_void;

use cudarc::driver::sys::CUpointer_attribute as Attribute;

use super::runtime;

const START: u32 = Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as u32;
const SIZE: u32 = Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE as u32;
/// Transports cache their registrations by it, so it must change when the memory is reused.
const ID: u32 = Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID as u32;

/// # Safety
///
/// `cuMemGetAddressRange` must just have succeeded with these arguments.
pub(super) unsafe fn correct_range(start: *mut u64, bytes: *mut usize, address: u64) {
    let values = [start.cast(), bytes.cast()];
    // SAFETY: each is null, or has room for a word.
    unsafe { correct_attributes(2, [START, SIZE].as_ptr(), values.as_ptr(), address) }
}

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
        if ![START, SIZE, ID].contains(&attribute) || value.is_null() {
            continue;
        }
        let identify = || runtime::active()?.card_covering(address)?.identify(address);
        let Some((block, id)) = *found.get_or_insert_with(identify) else {
            return;
        };
        let answer = match attribute {
            START => block.address,
            SIZE => block.requested,
            _ => id,
        };
        // SAFETY: for these attributes the driver has just written a word there.
        unsafe { value.cast::<u64>().write_unaligned(answer) };
    }
}
