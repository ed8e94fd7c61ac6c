//! The table of entry points, and the C boundary.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::captures::Target;
use super::{allocate, captures, contexts, driver_pools, events, forward, peers, streams, waits};
use crate::backend::cuda::{LEGACY_STREAM, PER_THREAD_STREAM};
use crate::backend::{Outcome, Status};
use crate::shim::EntryPoint;

/// Calls `$callback!` with an item `fn NAME(ARGUMENT: TYPE, ..) = BODY;` for each entry point.
/// Each returns a `u32`. The bodies mean something only inside tallow.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_entry_point {
    ($($callback:ident)::+) => {
        $($callback)::+! {
            fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize) =
                allocate::allocate(address, bytes, plain(stream));
            fn cuMemAllocAsync_ptsz(address: *mut u64, bytes: usize, stream: usize) =
                allocate::allocate(address, bytes, ptsz(stream));
            fn cuMemFreeAsync(address: u64, stream: usize) = allocate::free(address, plain(stream));
            fn cuMemFreeAsync_ptsz(address: u64, stream: usize) = allocate::free(address, ptsz(stream));
            fn cuMemAlloc_v2(address: *mut u64, bytes: usize) = forward::allocate_plainly(address, bytes);
            fn cuMemFree_v2(address: u64) = allocate::free_plainly(address);
            fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) = forward::memory_info(free, total);

            fn cuDeviceSetMemPool(device: i32, pool: usize) = driver_pools::set_current(device, pool);
            fn cuMemPoolDestroy(pool: usize) = driver_pools::destroy(pool);
            fn cuMemPoolTrimTo(pool: usize, keep: usize) = driver_pools::trim(pool, keep);
            fn cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut ::std::ffi::c_void) =
                driver_pools::get_attribute(pool, attribute, value);
            fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: *mut ::std::ffi::c_void) =
                driver_pools::set_attribute(pool, attribute, value);
            fn cuMemPoolSetAccess(pool: usize, changes: *const ::std::ffi::c_void, count: usize) =
                peers::set_pool_access(pool, changes, count);
            fn cuCtxEnablePeerAccess(peer: usize, flags: u32) = peers::enable(peer, flags);

            fn cuStreamCreate(stream: *mut usize, flags: u32) =
                streams::create(stream, |driver| driver.cuStreamCreate(stream, flags));
            fn cuStreamCreateWithPriority(stream: *mut usize, flags: u32, priority: i32) =
                streams::create(stream, |driver| driver.cuStreamCreateWithPriority(stream, flags, priority));
            fn cuStreamDestroy_v2(stream: usize) = streams::destroy(stream);

            fn cuCtxSynchronize() = waits::on_context();
            fn cuStreamSynchronize(stream: usize) = waits::on_stream(plain(stream));
            fn cuStreamSynchronize_ptsz(stream: usize) = waits::on_stream(ptsz(stream));
            fn cuMemcpyDtoHAsync_v2(host: *mut ::std::ffi::c_void, address: u64, bytes: usize, stream: usize) =
                waits::read_back(host, address, bytes, plain(stream));
            fn cuMemcpyDtoHAsync_v2_ptsz(host: *mut ::std::ffi::c_void, address: u64, bytes: usize, stream: usize) =
                waits::read_back(host, address, bytes, ptsz(stream));

            fn cuEventCreate(event: *mut usize, flags: u32) = events::create(event, flags);
            fn cuEventDestroy_v2(event: usize) = events::destroy(event);
            fn cuEventRecord(event: usize, stream: usize) = events::spend(event)?.cuEventRecord(event, stream);
            fn cuEventRecord_ptsz(event: usize, stream: usize) =
                events::spend(event)?.cuEventRecord(event, ptsz(stream));
            fn cuEventRecordWithFlags(event: usize, stream: usize, flags: u32) =
                events::spend(event)?.cuEventRecordWithFlags(event, stream, flags);
            fn cuEventRecordWithFlags_ptsz(event: usize, stream: usize, flags: u32) =
                events::spend(event)?.cuEventRecordWithFlags(event, ptsz(stream), flags);
            fn cuCtxRecordEvent(context: usize, event: usize) = events::spend(event)?.cuCtxRecordEvent(context, event);

            fn cuStreamBeginCapture_v2(stream: usize, mode: u32) =
                captures::begin(plain(stream), Target::New, |driver, stream| driver.cuStreamBeginCapture_v2(stream, mode));
            fn cuStreamBeginCapture_v2_ptsz(stream: usize, mode: u32) =
                captures::begin(ptsz(stream), Target::New, |driver, stream| driver.cuStreamBeginCapture_v2(stream, mode));
            fn cuStreamBeginCaptureToGraph(
                stream: usize, graph: usize, nodes: *const usize, edges: *const ::std::ffi::c_void, count: usize, mode: u32
            ) = captures::begin(plain(stream), Target::Given, |driver, stream| {
                driver.cuStreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode)
            });
            fn cuStreamBeginCaptureToGraph_ptsz(
                stream: usize, graph: usize, nodes: *const usize, edges: *const ::std::ffi::c_void, count: usize, mode: u32
            ) = captures::begin(ptsz(stream), Target::Given, |driver, stream| {
                driver.cuStreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode)
            });
            fn cuStreamEndCapture(stream: usize, graph: *mut usize) = captures::end(plain(stream), graph);
            fn cuStreamEndCapture_ptsz(stream: usize, graph: *mut usize) = captures::end(ptsz(stream), graph);
            fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64) =
                captures::make_way()?.cuGraphInstantiateWithFlags(executable, graph, flags);
            fn cuGraphInstantiateWithParams(executable: *mut usize, graph: usize, parameters: *mut ::std::ffi::c_void) =
                captures::make_way()?.cuGraphInstantiateWithParams(executable, graph, parameters);

            fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) = contexts::retain(context, device);
            fn cuDevicePrimaryCtxRelease_v2(device: i32) = contexts::release(device);
            fn cuDevicePrimaryCtxReset_v2(device: i32) = contexts::reset(device);
            fn cuCtxDestroy_v2(context: usize) = contexts::destroy(context);
        }
    };
}

macro_rules! define_entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)*) => {
        $(
            /// Stands in for the driver's function of this name.
            ///
            /// # Safety
            ///
            /// As for the driver's.
            #[allow(non_snake_case)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
                // SAFETY: each body needs no more of its arguments than the driver would.
                #[allow(unused_unsafe)]
                at_the_boundary(|| unsafe { $body })
            }
        )*

        /// The name and address of each driver function that tallow takes over.
        pub fn entry_points() -> &'static [EntryPoint] {
            static TABLE: std::sync::LazyLock<Vec<EntryPoint>> = std::sync::LazyLock::new(|| {
                vec![$(($crate::__c_name!($name), $name as *const () as usize)),*]
            });
            &TABLE
        }
    };
}

for_each_entry_point!(define_entry_points);

#[inline(always)]
fn at_the_boundary(call: impl FnOnce() -> Outcome) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Status::UNKNOWN));
    outcome.err().map_or(0, Status::code)
}

/// What a stream handle means to a function with a plain name.
#[inline]
fn plain(stream: usize) -> usize {
    if stream == 0 { LEGACY_STREAM } else { stream }
}

/// What a stream handle means to a function whose name ends in `_ptsz`.
#[inline]
fn ptsz(stream: usize) -> usize {
    if stream == 0 {
        PER_THREAD_STREAM
    } else {
        stream
    }
}
