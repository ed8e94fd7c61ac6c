//! The driver's error codes.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;

/// Set only on the simulated driver.
static TELL_OF_REFUSAL: OnceLock<extern "C" fn()> = OnceLock::new();

/// An error code of the CUDA driver.
///
/// A plain number, since a driver may know codes that are newer than this crate.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub struct Status(NonZeroU32);

macro_rules! known_codes {
    ($($name:ident = $code:ident),* $(,)?) => {
        impl Status {
            $(pub(crate) const $name: Self =
                Self(NonZeroU32::new(CUresult::$code as u32).unwrap());)*

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($code)),)*
                    _ => None,
                }
            }
        }
    };
}

known_codes! {
    INVALID_VALUE = CUDA_ERROR_INVALID_VALUE,
    OUT_OF_MEMORY = CUDA_ERROR_OUT_OF_MEMORY,
    NOT_INITIALIZED = CUDA_ERROR_NOT_INITIALIZED,
    DEINITIALIZED = CUDA_ERROR_DEINITIALIZED,
    NO_DEVICE = CUDA_ERROR_NO_DEVICE,
    INVALID_DEVICE = CUDA_ERROR_INVALID_DEVICE,
    INVALID_CONTEXT = CUDA_ERROR_INVALID_CONTEXT,
    NOT_READY = CUDA_ERROR_NOT_READY,
    ILLEGAL_ADDRESS = CUDA_ERROR_ILLEGAL_ADDRESS,
    PEER_ACCESS_ALREADY_ENABLED = CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
    NOT_PERMITTED = CUDA_ERROR_NOT_PERMITTED,
    CONTEXT_IS_DESTROYED = CUDA_ERROR_CONTEXT_IS_DESTROYED,
    NOT_SUPPORTED = CUDA_ERROR_NOT_SUPPORTED,
    UNKNOWN = CUDA_ERROR_UNKNOWN,
}

impl Status {
    /// The value of the driver's `CUresult`.
    pub fn code(self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub(crate) fn check(code: u32) -> Result<(), Self> {
        NonZeroU32::new(code).map_or(Ok(()), |code| Err(Self::caught(code)))
    }

    /// For a code that the program's own call got. `None` for success.
    pub(crate) fn of_program(code: u32) -> Option<Self> {
        NonZeroU32::new(code).map(Self)
    }

    /// Has `tell` called whenever the driver refuses tallow a call for lack of memory.
    pub(crate) fn tell_of_refusals(tell: extern "C" fn()) {
        let _ = TELL_OF_REFUSAL.set(tell);
    }

    #[cold]
    fn caught(code: NonZeroU32) -> Self {
        if let (Self::OUT_OF_MEMORY, Some(tell)) = (Self(code), TELL_OF_REFUSAL.get()) {
            tell();
        }
        Self(code)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
