//! The driver's own functions.
//!
//! They are looked up on the library's handle. Calling them through cudarc would lead back into
//! the hook. Handles are integers here, so that they can pass between threads.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use cudarc::driver::sys::{CUdevice_attribute, CUmemAllocationProp, CUmemPool_attribute};

use super::Access;
use crate::backend::{Outcome, Status};

macro_rules! driver_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        /// A function that this driver is too old to have gives [`Status::NOT_SUPPORTED`].
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            /// # Safety
            ///
            /// `find` must give the CUDA driver's function of that name, which stays loaded.
            pub(crate) unsafe fn load(find: impl Fn(&CStr) -> Option<usize>) -> Self {
                Self {
                    $($name: find($crate::__c_name!($name)).map(|address| {
                        type Function = unsafe extern "C" fn($($type),*) -> u32;
                        // SAFETY: the signature is that of the driver's header.
                        unsafe { std::mem::transmute::<usize, Function>(address) }
                    }),)*
                }
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
                    let function = self.$name.ok_or(Status::NOT_SUPPORTED)?;
                    // SAFETY: the caller keeps the function's contract.
                    Status::check(unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

/// An identifier as a `&'static CStr`.
#[doc(hidden)]
#[macro_export]
macro_rules! __c_name {
    ($name:ident) => {
        const {
            let bytes = concat!(stringify!($name), "\0").as_bytes();
            match ::std::ffi::CStr::from_bytes_with_nul(bytes) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}

driver_functions! {
    fn cuInit(flags: u32);
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: i32);
    fn cuDeviceGetName(name: *mut u8, length: i32, device: i32);
    fn cuDeviceGetUuid_v2(id: *mut [u8; 16], device: i32);
    fn cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: i32);

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32);
    fn cuDevicePrimaryCtxRelease_v2(device: i32);
    fn cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32);
    fn cuCtxGetCurrent(context: *mut usize);
    fn cuCtxGetDevice(device: *mut i32);
    fn cuCtxGetId(context: usize, id: *mut u64);
    fn cuCtxPushCurrent_v2(context: usize);
    fn cuCtxPopCurrent_v2(context: *mut usize);
    fn cuCtxFromGreenCtx(context: *mut usize, green: usize);
    fn cuCtxSynchronize();
    fn cuCtxRecordEvent(context: usize, event: usize);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize);
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: usize, stream: usize);
    fn cuMemFreeAsync(address: u64, stream: usize);
    fn cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: u64);
    fn cuMemcpyPeerAsync(to: u64, to_context: usize, from: u64, from_context: usize, bytes: usize, stream: usize);
    fn cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: u32);
    fn cuMemHostUnregister(host: *mut c_void);
    fn cuMemcpyHtoDAsync_v2(address: u64, host: *const c_void, bytes: usize, stream: usize);
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: usize);
    fn cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: u32);
    fn cuMemFreeHost(host: *mut c_void);
    fn cuMemcpyDtoHAsync_v2(host: *mut c_void, address: u64, bytes: usize, stream: usize);

    fn cuDeviceGetDefaultMemPool(pool: *mut usize, device: i32);
    fn cuMemPoolTrimTo(pool: usize, keep: usize);
    fn cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut c_void);

    fn cuMemGetAllocationGranularity(bytes: *mut usize, kind: *const CUmemAllocationProp, option: u32);
    fn cuMemAddressReserve(address: *mut u64, size: usize, alignment: usize, hint: u64, flags: u64);
    fn cuMemAddressFree(address: u64, size: usize);
    fn cuMemCreate(handle: *mut u64, size: usize, kind: *const CUmemAllocationProp, flags: u64);
    fn cuMemRelease(handle: u64);
    fn cuMemMap(address: u64, size: usize, offset: usize, handle: u64, flags: u64);
    fn cuMemSetAccess(address: u64, size: usize, access: *const Access, count: usize);
    fn cuMemUnmap(address: u64, size: usize);

    fn cuStreamCreate(stream: *mut usize, flags: u32);
    fn cuStreamDestroy_v2(stream: usize);
    fn cuStreamGetFlags(stream: usize, flags: *mut u32);
    fn cuStreamGetId(stream: usize, id: *mut u64);
    fn cuStreamGetCtx(stream: usize, context: *mut usize);
    fn cuStreamSynchronize(stream: usize);
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32);

    fn cuFuncGetParamInfo(function: usize, index: usize, offset: *mut usize, size: *mut usize);

    fn cuEventCreate(event: *mut usize, flags: u32);
    fn cuEventRecord(event: usize, stream: usize);
    fn cuEventQuery(event: usize);
    fn cuEventSynchronize(event: usize);

    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    fn cuStreamIsCapturing(stream: usize, status: *mut u32);
    fn cuStreamGetCaptureInfo_v2(
        stream: usize, status: *mut u32, id: *mut u64, graph: *mut usize, nodes: *mut usize, count: *mut usize,
    );
    fn cuUserObjectCreate(
        object: *mut usize, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), count: u32, flags: u32,
    );
    fn cuUserObjectRelease(object: usize, count: u32);
    fn cuGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32);
}

/// Runs a call that has one output, and returns that.
#[inline]
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// Restores something that belongs to the program. Nobody can be told of a failure, so it is
/// worth a second try.
pub(super) fn undo(call: impl Fn() -> Outcome) {
    if let Err(status) = call().or_else(|_| call()) {
        log::debug!("could not restore the thread's CUDA state: {status}");
    }
}

/// Questions that are safe to ask with any argument.
impl Driver {
    /// Starts the driver if need be.
    pub(crate) fn device_count(&self) -> Outcome<usize> {
        // SAFETY: the calls write only to their output.
        let count = unsafe {
            self.cuInit(0)
                .and_then(|()| output(|out| self.cuDeviceGetCount(out)))
        };
        count.map(|count| count as usize)
    }

    pub(crate) fn device_name(&self, device: i32) -> Outcome<String> {
        let mut name = [0; 256];
        // SAFETY: the call writes at most that many bytes.
        unsafe { self.cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(name.to_string_lossy().into_owned())
    }

    /// The same in every process, unlike the ordinal. Each part of a partitioned card has its own.
    pub(crate) fn device_id(&self, device: i32) -> Outcome<u128> {
        // SAFETY: the call writes only to its output.
        output(|out| unsafe { self.cuDeviceGetUuid_v2(out, device) }).map(u128::from_be_bytes)
    }

    /// An attribute that the driver does not know counts as off.
    pub(crate) fn device_has(&self, device: i32, attribute: CUdevice_attribute) -> Outcome<bool> {
        // SAFETY: the call writes only to its output.
        match output(|out| unsafe { self.cuDeviceGetAttribute(out, attribute, device) }) {
            Err(Status::INVALID_VALUE) => Ok(false),
            value => Ok(value? != 0),
        }
    }

    /// Zero if the thread has none.
    #[inline]
    pub(crate) fn current_context(&self) -> Outcome<usize> {
        // SAFETY: the call writes only to its output.
        output(|out| unsafe { self.cuCtxGetCurrent(out) })
    }

    /// Unlike a context's handle, its id is new after a reset.
    #[inline]
    pub(crate) fn current_context_id(&self) -> Outcome<u64> {
        // SAFETY: a null handle means the current context, and the call writes only to its output.
        output(|out| unsafe { self.cuCtxGetId(0, out) })
    }

    pub(crate) fn current_device(&self) -> Outcome<i32> {
        // SAFETY: the call writes only to its output.
        output(|out| unsafe { self.cuCtxGetDevice(out) })
    }

    pub(crate) fn primary_context_is_active(&self, device: i32) -> Outcome<bool> {
        let mut flags = 0;
        // SAFETY: the call writes only to its outputs.
        output(|out| unsafe { self.cuDevicePrimaryCtxGetState(device, &raw mut flags, out) })
            .map(|active| active != 0)
    }

    /// `attribute` must be one of a pool's sizes.
    pub(crate) fn pool_bytes(&self, pool: usize, attribute: CUmemPool_attribute) -> Outcome<u64> {
        // SAFETY: the driver checks the pool, and no attribute is larger than the output.
        output(|out: *mut u64| unsafe {
            self.cuMemPoolGetAttribute(pool, attribute as u32, out.cast())
        })
    }

    /// What the program has told the device's default pool to keep.
    pub(crate) fn release_threshold(&self, device: i32) -> Outcome<u64> {
        let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        self.pool_bytes(self.default_pool(device)?, attribute)
    }

    /// Whether the device's default pool may make streams wait for each other.
    pub(super) fn allows_dependencies(&self, device: i32) -> Outcome<bool> {
        let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
        let pool = self.default_pool(device)?;
        // SAFETY: this attribute is an `int`.
        let ask = |out: *mut i32| unsafe {
            self.cuMemPoolGetAttribute(pool, attribute as u32, out.cast())
        };
        Ok(output(ask)? != 0)
    }

    pub(crate) fn default_pool(&self, device: i32) -> Outcome<usize> {
        // SAFETY: the call writes only to its output.
        output(|out| unsafe { self.cuDeviceGetDefaultMemPool(out, device) })
    }
}
