//! Where pages cannot be moved as on Linux, the inner allocator serves everything.

#![allow(unsafe_code)]

use std::alloc::Layout;

use super::Contents;
use crate::ConfigError;
use crate::card::Card;

pub(super) fn start() {}

pub(crate) fn card() -> Option<&'static Card> {
    None
}

pub(crate) fn check_settings() -> Result<(), ConfigError> {
    Ok(())
}

pub(super) fn owns(_block: *mut u8) -> bool {
    false
}

pub(super) fn allocate(_layout: Layout, _contents: Contents) -> Option<*mut u8> {
    None
}

pub(super) unsafe fn free(_block: *mut u8, _layout: Layout) {
    unreachable!("the pool owns no block")
}

pub(super) unsafe fn resize(_block: *mut u8, _layout: Layout, _size: usize) -> bool {
    unreachable!("the pool owns no block")
}
