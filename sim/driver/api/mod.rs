//! The exported functions. They translate arguments and leave the rules to the model.
//!
//! Callers must keep to each function's contract in NVIDIA's headers. That is what makes the
//! pointer types of [`pointers`] safe to use inside.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

/// Exports functions under one name, or two where there is a per-thread twin.
///
/// The header gives what the functions need first, and turns a driver code into their library's
/// status. Each function's first parameter names the [`Call`](crate::call::Call).
macro_rules! export {
    ($needs:expr, $status:expr; $(fn $($name:ident)|+ ($($signature:tt)*) $body:block)*) => {
        $(export!(@names $needs, $status, [$($name)+] ($($signature)*) $body);)*
    };
    (@names $needs:expr, $status:expr, [$($name:ident)+] $signature:tt $body:block) => {
        $(export!(@one $needs, $status, $name $signature $body);)+
    };
    (@one $needs:expr, $status:expr,
     $name:ident ($call:pat_param $(, $argument:ident: $kind:ty)* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            use $crate::{call::Call, model::calls::Site};
            static SITE: Site = Site::new(stringify!($name));
            let body = |$call: &mut Call| -> $crate::Result { $body };
            match Call::enter(&SITE, $needs).and_then(|mut call| body(&mut call)) {
                Ok(()) => 0,
                Err(code) => $status(code),
            }
        }
    };
}

mod blas;
mod blas_lt;
mod control;
mod copy;
mod device;
mod dnn;
mod graph;
mod kernel;
mod lookup;
mod memory;
mod nccl;
mod nvml;
mod nvrtc;
mod pointers;
mod quick;
mod random;
mod runtime;
mod stream;

/// The status of the driver's own functions is the code itself.
fn driver_status(code: crate::protocol::Code) -> u32 {
    code.0
}
