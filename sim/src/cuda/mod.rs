//! Thin wrappers of the driver's functions, for tests that run on a simulated or a real card.
//!
//! Each method is the driver function that its documentation names, and returns that function's
//! [`Code`] as its error. Handles and device addresses are plain numbers that nothing checks, so
//! that a test can break the rules on purpose. These are no bindings for programs: use cudarc
//! there.
#![allow(unsafe_code)]

/// Defines methods that pass their arguments, and perhaps a place for a result, to one function.
macro_rules! wrappers {
    ($($(#[$doc:meta])* fn $method:ident($($name:ident: $kind:ty),*) $(-> $out:ident: $result:ty)?
        = $function:ident($($argument:expr),*);)*) => {
        impl $crate::cuda::Cuda {$(
            $(#[$doc])*
            #[doc = concat!("Calls `", stringify!($function), "`.")]
            #[allow(unused_parens)]
            #[inline]
            pub fn $method(&self, $($name: $kind),*) -> Result<($($result)?), $crate::Code> {
                $(let mut $out = <$result>::default();)?
                // SAFETY: each pointer is to a local or an argument of the type that it must have.
                unsafe { (self.raw.$function)($($argument),*) }.result()?;
                Ok(($($out)?))
            }
        )*}
    };
}

mod context;
mod memory;
mod raw;
mod runtime;
mod work;

use std::ffi::CStr;

pub use crate::protocol::layout::{
    Access, ArrayShape, FlatArrayShape, LaunchAttribute, LaunchConfig, Location, PageProperties,
    PoolProperties,
};
pub use raw::Raw;

use crate::files::SONAME;
use crate::loader::Library;
use crate::{Code, Error};

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}

handles! {
    /// `CUcontext`. The default is null.
    Context,
    /// `CUstream`.
    Stream,
    /// `CUevent`.
    Event,
    /// `CUmemGenericAllocationHandle`.
    Page,
    /// `CUarray`.
    Array,
    /// `CUmemoryPool`.
    Pool,
    /// `CUgraph`.
    Graph,
    /// `CUgraphExec`.
    Executable,
    /// `CUuserObject`.
    UserObject,
    /// `CUmodule`.
    Module,
    /// `CUfunction`.
    Function,
}

impl Stream {
    /// The legacy stream through a plain symbol, and the thread's own through a `_ptsz` one.
    pub const NULL: Self = Self(0);
    /// The current context's legacy stream.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's own stream in the current context.
    pub const PER_THREAD: Self = Self(2);
}

/// `CUstreamCaptureMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum CaptureMode {
    /// Unsafe calls are refused on every thread that is in this mode.
    Global,
    /// Unsafe calls are refused on the capturing thread.
    ThreadLocal,
    /// No call is refused for being unsafe.
    Relaxed,
}

impl CaptureMode {
    /// Every mode, in the order of their values.
    pub const ALL: [Self; 3] = [Self::Global, Self::ThreadLocal, Self::Relaxed];
}

/// The functions of whichever `libcuda.so.1` this process finds.
#[derive(Clone, Copy, Debug)]
pub struct Cuda {
    library: Library,
    raw: &'static Raw,
}

impl Cuda {
    /// Opens the driver. Functions that it lacks give `CUDA_ERROR_NOT_FOUND`.
    ///
    /// # Errors
    /// If there is no driver.
    pub fn open() -> Result<Self, Error> {
        // SAFETY: nothing is replaced.
        Ok(unsafe { Self::with(Library::open(SONAME)?, |_| None) })
    }

    /// The same driver, with each function that `hook` knows replaced by the hook's.
    ///
    /// # Safety
    /// Each address must be that of a function with the signature of the one it replaces.
    pub unsafe fn through(&self, hook: impl Fn(&CStr) -> Option<usize>) -> Self {
        // SAFETY: the caller vouches for the hook.
        unsafe { Self::with(self.library, hook) }
    }

    unsafe fn with(library: Library, hook: impl Fn(&CStr) -> Option<usize>) -> Self {
        // A C caller cleans up the arguments, so this can stand for any of the functions.
        extern "C" fn missing() -> Code {
            Code::NOT_FOUND
        }
        let missing = missing as *const () as usize;
        let find = |name: &CStr| hook(name).or(library.symbol(name)).or(Some(missing));
        // SAFETY: the driver's functions have the signatures of cuda.h.
        let raw = unsafe { Raw::load(find) }.expect("every name has an answer");
        Self {
            library,
            raw: Box::leak(Box::new(raw)),
        }
    }

    /// The functions themselves.
    pub fn raw(&self) -> &'static Raw {
        self.raw
    }

    /// The address of any symbol of the driver's, whatever hook there is.
    pub fn symbol(&self, name: &CStr) -> Option<usize> {
        self.library.symbol(name)
    }
}
