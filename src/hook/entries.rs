//! The table of entry points, and the C boundary.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use once_cell::race::OnceBox;

use super::cudart::{self, Function};
use super::decode::{self, plain, ptsz, write_to};
use super::lookup::look_up;
use super::strided::{rectangle, volume};
use crate::backend::cuda::{NamedStream, output};
use crate::backend::{Outcome, Status};
use crate::runtime::calls::peers::Rows;
use crate::runtime::calls::{
    allocate, by_driver, contexts, events, graphs, peers, pools, streams, waits,
};
use crate::runtime::{Runtime, Target, enabled};
use crate::shim::{self, EntryPoint};

/// Calls `$callback!` with an item `fn NAME(ARGUMENT: TYPE, ..) = BODY;` for each entry point.
/// Each returns a `u32`. The bodies mean something only inside tallow.
#[doc(hidden)]
#[macro_export]
macro_rules! __for_each_entry_point {
    ($($callback:ident)::+) => {
        $crate::__expand_entry_points! {
            [$($callback)::+]

            // These may take device memory, and need nothing from tallow but room. Each of their
            // arguments is passed as one machine word, whatever its type.
            may_allocate {
                (a: usize) cuFuncLoad cuLaunch;
                (a: usize, b: usize)
                    cuArrayCreate_v2 cuArray3DCreate_v2 cuCtxSetLimit cuGraphUpload cuGraphUpload_ptsz
                    cuKernelGetFunction cuLibraryGetModule cuModuleLoad cuModuleLoadData
                    cuModuleLoadFatBinary cuMulticastCreate cuCtxFromGreenCtx cuMemAllocHost_v2;
                (a: usize, b: usize, c: usize)
                    cuCtxCreate_v2 cuFuncGetAttribute cuFuncSetAttribute cuGraphExecUpdate_v2
                    cuLaunchCooperativeKernelMultiDevice cuLaunchGrid cuMemAllocManaged
                    cuMemMapArrayAsync cuMemMapArrayAsync_ptsz cuMipmappedArrayCreate cuModuleGetFunction
                    cuLibraryGetUnifiedFunction cuMemHostAlloc cuOccupancyMaxActiveClusters
                    cuOccupancyMaxPotentialClusterSize;
                (a: usize, b: usize, c: usize, d: usize)
                    cuCtxCreate_v4 cuGraphExecUpdate cuGreenCtxCreate cuGreenCtxStreamCreate
                    cuKernelGetAttribute cuKernelSetAttribute cuLaunchGridAsync cuLaunchKernelEx
                    cuLaunchKernelEx_ptsz cuLibraryGetGlobal cuLibraryGetManaged cuMemCreate
                    cuMemSetAccess cuModuleGetGlobal_v2 cuOccupancyAvailableDynamicSMemPerBlock
                    cuOccupancyMaxActiveBlocksPerMultiprocessor;
                (a: usize, b: usize, c: usize, d: usize, e: usize)
                    cuCtxCreate_v3 cuMemAddressReserve cuMemMap cuModuleLoadDataEx
                    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags;
                (a: usize, b: usize, c: usize, d: usize, e: usize, f: usize)
                    cuOccupancyMaxPotentialBlockSize;
                (a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize)
                    cuOccupancyMaxPotentialBlockSizeWithFlags;
                (a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize)
                    cuLibraryLoadData cuLibraryLoadFromFile;
                (a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize, i: usize, j: usize)
                    cuLaunchCooperativeKernel cuLaunchCooperativeKernel_ptsz;
            }

            fn cuLaunchKernel(
                function: usize, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize,
                stream: usize, arguments: *const *const u64, extra: usize
            ) = decode::admit_launch(function, plain(stream), arguments)
                    .and_then(|()| with_room!(cuLaunchKernel(function, a, b, c, d, e, f, g, stream, arguments, extra)));
            fn cuLaunchKernel_ptsz(
                function: usize, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize,
                stream: usize, arguments: *const *const u64, extra: usize
            ) = decode::admit_launch(function, ptsz(stream), arguments)
                    .and_then(|()| with_room!(cuLaunchKernel_ptsz(function, a, b, c, d, e, f, g, stream, arguments, extra)));

            fn cuGetProcAddress(name: *const ::std::ffi::c_char, function: *mut usize, version: i32, flags: u64) =
                look_up(name, function, version, flags, |function, version| {
                    original!(cuGetProcAddress(name, function, version, flags))
                }, stand_in);
            fn cuGetProcAddress_v2(
                name: *const ::std::ffi::c_char, function: *mut usize, version: i32, flags: u64, found: *mut u32
            ) = look_up(name, function, version, flags, |function, version| {
                    original!(cuGetProcAddress_v2(name, function, version, flags, found))
                }, stand_in);

            fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize) =
                write_to(address, || allocate::allocate(bytes, plain(stream)));
            fn cuMemAllocAsync_ptsz(address: *mut u64, bytes: usize, stream: usize) =
                write_to(address, || allocate::allocate(bytes, ptsz(stream)));
            fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: usize, stream: usize) =
                write_to(address, || allocate::allocate_from(pool, bytes, plain(stream), || {
                    output(|out: *mut u64| original!(cuMemAllocFromPoolAsync(out, bytes, pool, stream)))
                }));
            fn cuMemAllocFromPoolAsync_ptsz(address: *mut u64, bytes: usize, pool: usize, stream: usize) =
                write_to(address, || allocate::allocate_from(pool, bytes, ptsz(stream), || {
                    output(|out: *mut u64| original!(cuMemAllocFromPoolAsync_ptsz(out, bytes, pool, stream)))
                }));
            fn cuMemAlloc_v2(address: *mut u64, bytes: usize) =
                write_to(address, || by_driver::allocate_plainly(bytes, || {
                    output(|out: *mut u64| original!(cuMemAlloc_v2(out, bytes)))
                }));
            fn cuMemAllocPitch_v2(address: *mut u64, pitch: *mut usize, width: usize, height: usize, element: u32) =
                write_to(address, || by_driver::allocate(None, width.saturating_mul(height), None, || {
                    output(|out: *mut u64| original!(cuMemAllocPitch_v2(out, pitch, width, height, element)))
                }));
            fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) =
                original!(cuMemGetInfo_v2(free, total)).and_then(|()| pools::correct_memory_info(free.as_mut(), total.as_mut()));

            fn cuMemFreeAsync(address: u64, stream: usize) = allocate::free(address, plain(stream));
            fn cuMemFreeAsync_ptsz(address: u64, stream: usize) = allocate::free(address, ptsz(stream));
            fn cuMemFree_v2(address: u64) = allocate::free_slowly(address, None, || original!(cuMemFree_v2(address)));
            fn cudaFree(address: u64) =
                allocate::free_slowly(address, None, || cudart::call(Function::Free, [address as usize]));
            fn cudaFreeAsync(address: u64, stream: usize) =
                allocate::free_or(address, plain(stream), || cudart::call(Function::FreeAsync, [address as usize, stream]));
            fn cudaFreeAsync_ptsz(address: u64, stream: usize) =
                allocate::free_or(address, ptsz(stream), || {
                    cudart::call(Function::FreeAsync, [address as usize, ptsz(stream).handle()])
                });

            fn cuMemGetAddressRange_v2(start: *mut u64, bytes: *mut usize, address: u64) =
                original!(cuMemGetAddressRange_v2(start, bytes, address))
                    .map(|()| decode::correct_range(start, bytes, address));
            fn cuPointerGetAttribute(value: *mut ::std::ffi::c_void, attribute: u32, address: u64) =
                original!(cuPointerGetAttribute(value, attribute, address))
                    .map(|()| decode::correct_attributes(1, &attribute, &value, address));
            fn cuPointerGetAttributes(
                count: u32, attributes: *const u32, values: *const *mut ::std::ffi::c_void, address: u64
            ) = original!(cuPointerGetAttributes(count, attributes, values, address))
                    .map(|()| decode::correct_attributes(count, attributes, values, address));

            fn cuMemPoolCreate(pool: *mut usize, properties: *const ::std::ffi::c_void) =
                original!(cuMemPoolCreate(pool, properties)).map(|()| decode::note_new_pool(*pool, properties));
            fn cuMemPoolDestroy(pool: usize) =
                pools::destroy(pool, || original!(cuMemPoolDestroy(pool)));
            fn cuDeviceSetMemPool(device: i32, pool: usize) =
                pools::set_current(Some(device), pool, || original!(cuDeviceSetMemPool(device, pool)));
            fn cuMemSetMemPool(location: *const ::std::ffi::c_void, kind: u32, pool: usize) =
                pools::set_current(decode::device_at(location, kind), pool, || {
                    original!(cuMemSetMemPool(location, kind, pool))
                });
            fn cuMemPoolTrimTo(pool: usize, keep: usize) =
                original!(cuMemPoolTrimTo(pool, keep)).and_then(|()| pools::trim(pool, keep as u64));
            fn cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut ::std::ffi::c_void) =
                original!(cuMemPoolGetAttribute(pool, attribute, value))
                    .map(|()| decode::correct_pool_attribute(pool, attribute, value));
            fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: *mut ::std::ffi::c_void) =
                original!(cuMemPoolSetAttribute(pool, attribute, value)).map(|()| pools::note_attribute_set(pool, attribute));

            fn cuMemPoolSetAccess(pool: usize, changes: *const ::std::ffi::c_void, count: usize) =
                original!(cuMemPoolSetAccess(pool, changes, count)).and_then(|()| decode::note_pool_access(pool, changes, count));
            fn cuCtxEnablePeerAccess(peer: usize, flags: u32) =
                peers::enable(peer, || original!(cuCtxEnablePeerAccess(peer, flags)));
            fn cuMemcpy(to: u64, from: u64, bytes: usize) =
                peers::copy(Rows::one(to, from, bytes), NamedStream::LEGACY, || original!(cuMemcpy(to, from, bytes)));
            fn cuMemcpy_ptds(to: u64, from: u64, bytes: usize) =
                peers::copy(Rows::one(to, from, bytes), NamedStream::PER_THREAD, || original!(cuMemcpy_ptds(to, from, bytes)));
            fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) =
                peers::copy(Rows::one(to, from, bytes), NamedStream::LEGACY, || original!(cuMemcpyDtoD_v2(to, from, bytes)));
            fn cuMemcpyDtoD_v2_ptds(to: u64, from: u64, bytes: usize) =
                peers::copy(Rows::one(to, from, bytes), NamedStream::PER_THREAD, || original!(cuMemcpyDtoD_v2_ptds(to, from, bytes)));
            fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: usize) =
                peers::copy(Rows::one(to, from, bytes), plain(stream), || original!(cuMemcpyAsync(to, from, bytes, stream)));
            fn cuMemcpyAsync_ptsz(to: u64, from: u64, bytes: usize, stream: usize) =
                peers::copy(Rows::one(to, from, bytes), ptsz(stream), || original!(cuMemcpyAsync_ptsz(to, from, bytes, stream)));
            fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) =
                peers::copy(Rows::one(to, from, bytes), plain(stream), || original!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream)));
            fn cuMemcpyDtoDAsync_v2_ptsz(to: u64, from: u64, bytes: usize, stream: usize) =
                peers::copy(Rows::one(to, from, bytes), ptsz(stream), || original!(cuMemcpyDtoDAsync_v2_ptsz(to, from, bytes, stream)));
            fn cuMemcpy2D_v2(copy: *const ::std::ffi::c_void) =
                peers::copy(rectangle(copy), NamedStream::LEGACY, || original!(cuMemcpy2D_v2(copy)));
            fn cuMemcpy2D_v2_ptds(copy: *const ::std::ffi::c_void) =
                peers::copy(rectangle(copy), NamedStream::PER_THREAD, || original!(cuMemcpy2D_v2_ptds(copy)));
            fn cuMemcpy2DAsync_v2(copy: *const ::std::ffi::c_void, stream: usize) =
                peers::copy(rectangle(copy), plain(stream), || original!(cuMemcpy2DAsync_v2(copy, stream)));
            fn cuMemcpy2DAsync_v2_ptsz(copy: *const ::std::ffi::c_void, stream: usize) =
                peers::copy(rectangle(copy), ptsz(stream), || original!(cuMemcpy2DAsync_v2_ptsz(copy, stream)));
            fn cuMemcpy2DUnaligned_v2(copy: *const ::std::ffi::c_void) =
                peers::copy(rectangle(copy), NamedStream::LEGACY, || original!(cuMemcpy2DUnaligned_v2(copy)));
            fn cuMemcpy2DUnaligned_v2_ptds(copy: *const ::std::ffi::c_void) =
                peers::copy(rectangle(copy), NamedStream::PER_THREAD, || original!(cuMemcpy2DUnaligned_v2_ptds(copy)));
            fn cuMemcpy3D_v2(copy: *const ::std::ffi::c_void) =
                peers::copy(volume(copy), NamedStream::LEGACY, || original!(cuMemcpy3D_v2(copy)));
            fn cuMemcpy3D_v2_ptds(copy: *const ::std::ffi::c_void) =
                peers::copy(volume(copy), NamedStream::PER_THREAD, || original!(cuMemcpy3D_v2_ptds(copy)));
            fn cuMemcpy3DAsync_v2(copy: *const ::std::ffi::c_void, stream: usize) =
                peers::copy(volume(copy), plain(stream), || original!(cuMemcpy3DAsync_v2(copy, stream)));
            fn cuMemcpy3DAsync_v2_ptsz(copy: *const ::std::ffi::c_void, stream: usize) =
                peers::copy(volume(copy), ptsz(stream), || original!(cuMemcpy3DAsync_v2_ptsz(copy, stream)));
            fn cuMemcpyPeer(to: u64, a: usize, from: u64, b: usize, bytes: usize) =
                peers::admit_copy(Rows::one(to, from, bytes).as_ref(), NamedStream::LEGACY)
                    .and_then(|()| original!(cuMemcpyPeer(to, a, from, b, bytes)));
            fn cuMemcpyPeer_ptds(to: u64, a: usize, from: u64, b: usize, bytes: usize) =
                peers::admit_copy(Rows::one(to, from, bytes).as_ref(), NamedStream::PER_THREAD)
                    .and_then(|()| original!(cuMemcpyPeer_ptds(to, a, from, b, bytes)));
            fn cuMemcpyPeerAsync(to: u64, a: usize, from: u64, b: usize, bytes: usize, stream: usize) =
                peers::admit_copy(Rows::one(to, from, bytes).as_ref(), plain(stream))
                    .and_then(|()| original!(cuMemcpyPeerAsync(to, a, from, b, bytes, stream)));
            fn cuMemcpyPeerAsync_ptsz(to: u64, a: usize, from: u64, b: usize, bytes: usize, stream: usize) =
                peers::admit_copy(Rows::one(to, from, bytes).as_ref(), ptsz(stream))
                    .and_then(|()| original!(cuMemcpyPeerAsync_ptsz(to, a, from, b, bytes, stream)));
            fn cuMemcpy3DPeer(copy: *const ::std::ffi::c_void) =
                peers::admit_copy(volume(copy).as_ref(), NamedStream::LEGACY).and_then(|()| original!(cuMemcpy3DPeer(copy)));
            fn cuMemcpy3DPeer_ptds(copy: *const ::std::ffi::c_void) =
                peers::admit_copy(volume(copy).as_ref(), NamedStream::PER_THREAD).and_then(|()| original!(cuMemcpy3DPeer_ptds(copy)));
            fn cuMemcpy3DPeerAsync(copy: *const ::std::ffi::c_void, stream: usize) =
                peers::admit_copy(volume(copy).as_ref(), plain(stream)).and_then(|()| original!(cuMemcpy3DPeerAsync(copy, stream)));
            fn cuMemcpy3DPeerAsync_ptsz(copy: *const ::std::ffi::c_void, stream: usize) =
                peers::admit_copy(volume(copy).as_ref(), ptsz(stream)).and_then(|()| original!(cuMemcpy3DPeerAsync_ptsz(copy, stream)));

            fn cuStreamCreate(stream: *mut usize, flags: u32) =
                with_room!(cuStreamCreate(stream, flags)).and_then(|()| streams::note_created(plain(*stream)));
            fn cuStreamCreateWithPriority(stream: *mut usize, flags: u32, priority: i32) =
                with_room!(cuStreamCreateWithPriority(stream, flags, priority)).and_then(|()| streams::note_created(plain(*stream)));
            fn cuStreamDestroy(stream: usize) = streams::destroy(plain(stream), || original!(cuStreamDestroy(stream)));
            fn cuStreamDestroy_v2(stream: usize) = streams::destroy(plain(stream), || original!(cuStreamDestroy_v2(stream)));

            fn cuCtxSynchronize() = waits::on_context(0, || original!(cuCtxSynchronize()));
            fn cuCtxSynchronize_v2(context: usize) = waits::on_context(context, || original!(cuCtxSynchronize_v2(context)));
            fn cuStreamSynchronize(stream: usize) = waits::on_stream(plain(stream), || original!(cuStreamSynchronize(stream)));
            fn cuStreamSynchronize_ptsz(stream: usize) =
                waits::on_stream(ptsz(stream), || original!(cuStreamSynchronize_ptsz(stream)));
            fn cuEventSynchronize(event: usize) = waits::on_event(|| original!(cuEventSynchronize(event)));
            fn cuMemcpyDtoHAsync_v2(host: *mut ::std::ffi::c_void, address: u64, bytes: usize, stream: usize) =
                waits::read_back(address, plain(stream), || original!(cuMemcpyDtoHAsync_v2(host, address, bytes, stream)));
            fn cuMemcpyDtoHAsync_v2_ptsz(host: *mut ::std::ffi::c_void, address: u64, bytes: usize, stream: usize) =
                waits::read_back(address, ptsz(stream), || original!(cuMemcpyDtoHAsync_v2_ptsz(host, address, bytes, stream)));
            fn cuMemcpyDtoH_v2(host: *mut ::std::ffi::c_void, address: u64, bytes: usize) =
                waits::read_back(address, NamedStream::LEGACY, || original!(cuMemcpyDtoH_v2(host, address, bytes)));
            fn cuMemcpyDtoH_v2_ptds(host: *mut ::std::ffi::c_void, address: u64, bytes: usize) =
                waits::read_back(address, NamedStream::PER_THREAD, || original!(cuMemcpyDtoH_v2_ptds(host, address, bytes)));

            fn cuEventCreate(event: *mut usize, flags: u32) =
                write_to(event, || events::create(flags, || output(|out: *mut usize| with_room!(cuEventCreate(out, flags)))));
            fn cuEventDestroy(event: usize) = events::destroy(event, || original!(cuEventDestroy(event)));
            fn cuEventDestroy_v2(event: usize) = events::destroy(event, || original!(cuEventDestroy_v2(event)));
            fn cuEventRecord(event: usize, stream: usize) =
                events::record(event, Some(plain(stream)), || original!(cuEventRecord(event, stream)));
            fn cuEventRecord_ptsz(event: usize, stream: usize) =
                events::record(event, Some(ptsz(stream)), || original!(cuEventRecord_ptsz(event, stream)));
            fn cuEventRecordWithFlags(event: usize, stream: usize, flags: u32) =
                events::record(event, Some(plain(stream)), || original!(cuEventRecordWithFlags(event, stream, flags)));
            fn cuEventRecordWithFlags_ptsz(event: usize, stream: usize, flags: u32) =
                events::record(event, Some(ptsz(stream)), || original!(cuEventRecordWithFlags_ptsz(event, stream, flags)));
            fn cuCtxRecordEvent(context: usize, event: usize) =
                events::record(event, None, || original!(cuCtxRecordEvent(context, event)));
            fn cuGreenCtxRecordEvent(context: usize, event: usize) =
                events::record(event, None, || original!(cuGreenCtxRecordEvent(context, event)));
            fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) =
                events::wait(plain(stream), event, flags, || original!(cuStreamWaitEvent(stream, event, flags)));
            fn cuStreamWaitEvent_ptsz(stream: usize, event: usize, flags: u32) =
                events::wait(ptsz(stream), event, flags, || original!(cuStreamWaitEvent_ptsz(stream, event, flags)));

            fn cuStreamBeginCapture(stream: usize) =
                graphs::begin_capture(plain(stream), Target::New, || original!(cuStreamBeginCapture(stream)));
            fn cuStreamBeginCapture_ptsz(stream: usize) =
                graphs::begin_capture(ptsz(stream), Target::New, || original!(cuStreamBeginCapture_ptsz(stream)));
            fn cuStreamBeginCapture_v2(stream: usize, mode: u32) =
                graphs::begin_capture(plain(stream), Target::New, || original!(cuStreamBeginCapture_v2(stream, mode)));
            fn cuStreamBeginCapture_v2_ptsz(stream: usize, mode: u32) =
                graphs::begin_capture(ptsz(stream), Target::New, || original!(cuStreamBeginCapture_v2_ptsz(stream, mode)));
            fn cuStreamBeginCaptureToGraph(
                stream: usize, graph: usize, nodes: *const usize, edges: *const ::std::ffi::c_void, count: usize, mode: u32
            ) = graphs::begin_capture(plain(stream), Target::Given, || {
                original!(cuStreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode))
            });
            fn cuStreamBeginCaptureToGraph_ptsz(
                stream: usize, graph: usize, nodes: *const usize, edges: *const ::std::ffi::c_void, count: usize, mode: u32
            ) = graphs::begin_capture(ptsz(stream), Target::Given, || {
                original!(cuStreamBeginCaptureToGraph_ptsz(stream, graph, nodes, edges, count, mode))
            });
            fn cuStreamEndCapture(stream: usize, graph: *mut usize) =
                graphs::end_capture(plain(stream), || original!(cuStreamEndCapture(stream, graph)));
            fn cuStreamEndCapture_ptsz(stream: usize, graph: *mut usize) =
                graphs::end_capture(ptsz(stream), || original!(cuStreamEndCapture_ptsz(stream, graph)));

            fn cuGraphInstantiate(executable: usize, graph: usize, node: usize, log: usize, length: usize) =
                graphs::instantiate(|| with_room!(cuGraphInstantiate(executable, graph, node, log, length)));
            fn cuGraphInstantiate_v2(executable: usize, graph: usize, node: usize, log: usize, length: usize) =
                graphs::instantiate(|| with_room!(cuGraphInstantiate_v2(executable, graph, node, log, length)));
            fn cuGraphInstantiateWithFlags(executable: usize, graph: usize, flags: u64) =
                graphs::instantiate(|| with_room!(cuGraphInstantiateWithFlags(executable, graph, flags)));
            fn cuGraphInstantiateWithParams(executable: usize, graph: usize, parameters: usize) =
                graphs::instantiate(|| with_room!(cuGraphInstantiateWithParams(executable, graph, parameters)));
            fn cuGraphInstantiateWithParams_ptsz(executable: usize, graph: usize, parameters: usize) =
                graphs::instantiate(|| with_room!(cuGraphInstantiateWithParams_ptsz(executable, graph, parameters)));
            fn cuGraphLaunch(executable: usize, stream: usize) = with_room!(cuGraphLaunch(executable, stream))
                .map(|()| graphs::note_launch(executable, plain(stream)));
            fn cuGraphLaunch_ptsz(executable: usize, stream: usize) = with_room!(cuGraphLaunch_ptsz(executable, stream))
                .map(|()| graphs::note_launch(executable, ptsz(stream)));
            fn cuGraphExecDestroy(executable: usize) =
                graphs::destroy(executable, || original!(cuGraphExecDestroy(executable)));

            fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) =
                contexts::retain(device, || original!(cuDevicePrimaryCtxRetain(context, device)));
            fn cuDevicePrimaryCtxRelease(device: i32) =
                contexts::release(device, || original!(cuDevicePrimaryCtxRelease(device)));
            fn cuDevicePrimaryCtxRelease_v2(device: i32) =
                contexts::release(device, || original!(cuDevicePrimaryCtxRelease_v2(device)));
            fn cuDevicePrimaryCtxReset(device: i32) = contexts::reset(device, || original!(cuDevicePrimaryCtxReset(device)));
            fn cuDevicePrimaryCtxReset_v2(device: i32) = contexts::reset(device, || original!(cuDevicePrimaryCtxReset_v2(device)));
            fn cuCtxDestroy(context: usize) = contexts::destroy(context, || original!(cuCtxDestroy(context)));
            fn cuCtxDestroy_v2(context: usize) = contexts::destroy(context, || original!(cuCtxDestroy_v2(context)));
            fn cuCtxDetach(context: usize) = contexts::detach(context, || original!(cuCtxDetach(context)));
            fn cuGreenCtxDestroy(green: usize) = decode::destroy_green_context(green, || original!(cuGreenCtxDestroy(green)));
        }
    };
}

/// Like [`__for_each_entry_point!`], for the functions of the CUDA runtime that only `link!` takes
/// over. Under the preload library the runtime comes to the entry points by itself.
#[doc(hidden)]
#[macro_export]
macro_rules! __for_each_runtime_function {
    ($($callback:ident)::+) => {
        $($callback)::+! {
            fn cudaMalloc(address: usize, bytes: usize) = cudart::with_room(Function::Malloc, [address, bytes]);
            fn cudaMallocPitch(address: usize, pitch: usize, width: usize, height: usize) =
                cudart::with_room(Function::MallocPitch, [address, pitch, width, height]);
            fn cudaMallocAsync(address: usize, bytes: usize, stream: usize) =
                cudart::with_room(Function::MallocAsync, [address, bytes, stream]);
            fn cudaMallocAsync_ptsz(address: usize, bytes: usize, stream: usize) =
                cudart::with_room(Function::MallocAsync, [address, bytes, ptsz(stream).handle()]);
            fn cudaMemGetInfo(free: *mut usize, total: *mut usize) =
                cudart::call(Function::MemGetInfo, [free as usize, total as usize])
                    .and_then(|()| original!(cuMemGetInfo_v2(free, total)))
                    .and_then(|()| pools::correct_memory_info(free.as_mut(), total.as_mut()));
            fn cudaDeviceSynchronize() = waits::on_context(0, || cudart::call(Function::DeviceSynchronize, []));
            fn cudaStreamSynchronize(stream: usize) =
                waits::on_stream(plain(stream), || cudart::call(Function::StreamSynchronize, [stream]));
            fn cudaStreamSynchronize_ptsz(stream: usize) =
                waits::on_stream(ptsz(stream), || cudart::call(Function::StreamSynchronize, [ptsz(stream).handle()]));
            fn cudaStreamDestroy(stream: usize) =
                streams::destroy(plain(stream), || cudart::call(Function::StreamDestroy, [stream]));
            fn cudaDeviceReset() = cudart::call(Function::DeviceReset, []).map(|()| contexts::notice_ends());
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __expand_entry_points {
    ([$($callback:ident)::+] may_allocate { $($arguments:tt $($name:ident)+;)* } $($others:tt)*) => {
        $($callback)::+! {
            $($(fn $name $arguments = with_room!($name $arguments);)+)*
            $($others)*
        }
    };
}

/// Calls the driver's own function of an entry point's name.
macro_rules! original {
    ($name:ident($($argument:ident $(: $type:ty)?),*)) => {
        original(Entry::$name).and_then(|address| {
            let function: unsafe extern "C" fn($(inferred!($argument)),*) -> u32 = std::mem::transmute(address);
            Status::check(function($($argument),*))
        })
    };
}

macro_rules! inferred {
    ($argument:ident) => {
        _
    };
}

/// Like [`original!`], with the cache giving way if the call runs out of memory.
macro_rules! with_room {
    ($($call:tt)*) => {
        by_driver::with_room(|| original!($($call)*))
    };
}

macro_rules! define_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)*) => {$(
        /// Stands in for CUDA's function of this name.
        ///
        /// # Safety
        ///
        /// As for CUDA's.
        #[allow(non_snake_case, clippy::too_many_arguments, clippy::missing_transmute_annotations)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: each body needs no more of its arguments than CUDA would.
            #[allow(unused_unsafe)]
            at_the_boundary(|| unsafe { $body })
        }
    )*};
}

macro_rules! define_table {
    ($(fn $name:ident $arguments:tt = $body:expr;)*) => {
        /// A position in [`entry_points`].
        #[allow(non_camel_case_types, dead_code)]
        enum Entry {
            $($name,)*
        }

        /// The name and address of each function that tallow takes over.
        pub fn entry_points() -> &'static [EntryPoint] {
            static TABLE: std::sync::LazyLock<Vec<EntryPoint>> = std::sync::LazyLock::new(|| {
                vec![$(($crate::__c_name!($name), $name as *const () as usize)),*]
            });
            &TABLE
        }
    };
}

__for_each_entry_point!(define_functions);
__for_each_entry_point!(define_table);
__for_each_runtime_function!(define_functions);

fn original(entry: Entry) -> Outcome<usize> {
    Runtime::get()?;
    originals()[entry as usize].ok_or(Status::NOT_SUPPORTED)
}

/// The entry point for the driver's `symbol`, unless the driver lacks that.
fn stand_in(symbol: &str) -> Option<usize> {
    let mut pairs = entry_points().iter().zip(originals());
    let (&(_, address), original) =
        pairs.find(|((name, _), _)| name.to_bytes() == symbol.as_bytes())?;
    original.map(|_| address)
}

/// All are looked up at once, since each lookup may have to wait for the dynamic loader.
fn originals() -> &'static [Option<usize>] {
    static ORIGINALS: OnceBox<Vec<Option<usize>>> = OnceBox::new();
    let find = |&(name, _): &EntryPoint| shim::driver_symbol(name);
    ORIGINALS.get_or_init(|| Box::new(entry_points().iter().map(find).collect()))
}

#[inline(always)]
fn at_the_boundary(call: impl FnOnce() -> Outcome) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Status::UNKNOWN));
    outcome.err().map_or(0, to_the_program)
}

#[cold]
fn to_the_program(status: Status) -> u32 {
    if let (Status::OUT_OF_MEMORY, Some(gpus)) = (status, enabled()) {
        gpus.note_refusal();
    }
    status.code()
}
