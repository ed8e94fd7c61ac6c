//! Shared libraries that stay loaded for the life of the process.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;

use crate::Error;

/// A handle from `dlopen`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Library(usize);

impl Library {
    pub fn open(name: impl AsRef<OsStr>) -> Result<Self, Error> {
        Self::open_with(name.as_ref(), libc::RTLD_NOW)
    }

    /// The library that already answers to `name`.
    pub fn loaded(name: &str) -> Option<Self> {
        Self::open_with(name.as_ref(), libc::RTLD_NOW | libc::RTLD_NOLOAD).ok()
    }

    fn open_with(name: &OsStr, flags: i32) -> Result<Self, Error> {
        let name = CString::new(name.as_bytes()).map_err(|e| Error::Load(e.to_string()))?;
        // SAFETY: the name ends in a zero, and only CUDA's libraries are opened.
        let handle = unsafe { libc::dlopen(name.as_ptr(), flags) };
        if !handle.is_null() {
            return Ok(Self(handle as usize));
        }
        // SAFETY: dlerror gives null, or a string that lasts until this thread's next such call.
        let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
        Err(Error::Load(
            reason.unwrap_or(&name).to_string_lossy().into(),
        ))
    }

    pub fn symbol(self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is never closed, and the name ends in a zero.
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, name.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }
}

/// Declares a table of C functions, each found by its own name.
macro_rules! functions {
    ($(#[$meta:meta])* $visibility:vis struct $table:ident {
        $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        #[allow(non_snake_case, missing_docs, clippy::type_complexity)]
        #[non_exhaustive]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// Takes each function from `find`, and gives up at the first that is missing.
            ///
            /// # Safety
            /// Each address must be that of a function with the declared signature, for good.
            #[allow(clippy::missing_transmute_annotations)]
            pub(crate) unsafe fn load(
                find: impl Fn(&std::ffi::CStr) -> Option<usize>,
            ) -> Option<Self> {
                let find = |name: &str| {
                    find(std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).ok()?)
                };
                Some(Self {$(
                    // SAFETY: the caller vouches for the address.
                    $name: unsafe { std::mem::transmute(find(concat!(stringify!($name), "\0"))?) },
                )*})
            }
        }
    };
}
pub(crate) use functions;
