//! Finds the process's one allocator.
//!
//! Starting it takes the dynamic loader's lock, which a library's constructor holds while it calls
//! CUDA. So no thread here waits for another: all that arrive early do the work, and agree.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::OnceLock;

use tallow::__private::shim;
use tallow::Error;

use crate::{logger, settings};

type EntryPoints = BTreeMap<&'static CStr, usize>;

/// The function that serves calls of `name`: the allocator's entry point, or else the driver's.
pub fn function(name: &CStr) -> Option<usize> {
    let entry_points = start().unwrap_or_else(|error| settings::refuse(&error));
    (entry_points.get(name).copied()).or_else(|| shim::driver_symbol(name))
}

/// Fails if a setting cannot be kept.
pub fn start() -> Result<&'static EntryPoints, Error> {
    static FOUND: OnceLock<EntryPoints> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(found);
    }
    logger::start();
    let mut found = match find_or_install() {
        Err(error @ (Error::NoDriver(_) | Error::Unsupported)) => {
            log::error!("tallow could not start: {error}");
            tallow::__private::entry_points().iter().copied().collect()
        }
        found => found?,
    };
    let is_of_runtime = |name: &CStr| name.to_bytes().starts_with(b"cuda");
    found.retain(|name, _| is_of_runtime(name) || shim::driver_symbol(name).is_some());
    Ok(FOUND.get_or_init(|| found))
}

fn find_or_install() -> Result<EntryPoints, Error> {
    let own = tallow::__private::entry_points();
    if shim::hosted(c"cuMemAllocAsync").is_none() {
        tallow::__private::install_preloaded()?;
        if let Err(error) = shim::host(own) {
            // No other copy of tallow can start on such a system, so none needs to find this one.
            log::info!("{error}");
            return Ok(own.iter().copied().collect());
        }
    }
    let hosted = |&(name, _): &_| Some((name, shim::hosted(name)?));
    Ok(own.iter().filter_map(hosted).collect())
}

/// Calls what [`function`] finds for a driver function, and remembers it. It is unsafe: the caller
/// answers for the signature and the arguments.
macro_rules! call {
    ($name:ident($($argument:ident: $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> u32;
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        match $crate::allocator::remembered(&ADDRESS, tallow::__c_name!($name)) {
            Some(address) => std::mem::transmute::<usize, Function>(address)($($argument),*),
            None => $crate::allocator::NOT_FOUND,
        }
    }};
}

pub(crate) use call;

#[inline]
pub fn remembered(cell: &OnceLock<Option<usize>>, name: &CStr) -> Option<usize> {
    cell.get().copied().unwrap_or_else(|| {
        let found = std::panic::catch_unwind(|| function(name)).ok()?;
        *cell.get_or_init(|| found)
    })
}

pub const SUCCESS: u32 = 0;
/// `CUDA_ERROR_NOT_FOUND`.
pub const NOT_FOUND: u32 = 500;
