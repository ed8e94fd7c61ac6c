//! A symbol for each of tallow's entry points.

#![allow(unsafe_code)]

use crate::allocator::call;

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller's own call, passed on.
            unsafe { call!($name($($argument: $type),*)) }
        }
    )*};
}

tallow::__for_each_entry_point!(export);
