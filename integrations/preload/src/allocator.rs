//! Finds the process's one allocator.

use std::error::Error;
use std::ffi::CStr;
use std::sync::Once;

use tallow::shim;

/// The function that serves calls of `name`: the allocator's entry point, or else the driver's.
pub fn function(name: &CStr) -> Option<usize> {
    static START: Once = Once::new();
    START.call_once(|| {
        // The logger is this library's own, whatever the program has.
        let filter = env_logger::Env::default().default_filter_or("warn");
        let _ = env_logger::try_init_from_env(filter);
        if let Err(error) = install_unless_hosted() {
            log::error!("the driver allocates, because tallow could not start: {error}");
        }
    });
    shim::hosted(name).or_else(|| shim::driver_symbol(name))
}

fn install_unless_hosted() -> Result<(), Box<dyn Error>> {
    if shim::hosted(c"cuMemAllocAsync").is_none() {
        tallow::install_preloaded()?;
        shim::host(tallow::entry_points())?;
    }
    Ok(())
}

/// Calls what [`function`] finds for a driver function, which is looked up once. It is unsafe: the
/// caller answers for the signature and the arguments.
macro_rules! call {
    ($name:ident($($argument:ident: $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> u32;
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        match *ADDRESS.get_or_init(|| $crate::allocator::function(tallow::__c_name!($name))) {
            Some(address) => std::mem::transmute::<usize, Function>(address)($($argument),*),
            None => $crate::allocator::NOT_FOUND,
        }
    }};
}

pub(crate) use call;

pub const SUCCESS: u32 = 0;
/// `CUDA_ERROR_NOT_FOUND`.
pub const NOT_FOUND: u32 = 500;
