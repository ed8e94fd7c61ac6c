//! The signatures of the driver's functions.

use std::ffi::{c_char, c_void};

use super::{
    Access, Array, ArrayShape, CaptureMode, Context, Event, Executable, FlatArrayShape, Function,
    Graph, LaunchAttribute, LaunchConfig, Location, Module, Page, PageProperties, Pool,
    PoolProperties, Stream, UserObject,
};
use crate::Code;
use crate::loader::functions;

type HostFunction = extern "C" fn(*mut c_void);

functions! {
    /// The driver's functions, under their names in `cuda.h`.
    pub struct Raw {
        fn cuInit(u32) -> Code;
        fn cuDriverGetVersion(*mut u32) -> Code;
        fn cuGetProcAddress_v2(*const c_char, *mut usize, u32, u64, *mut u32) -> Code;
        fn cuDeviceGetCount(*mut u32) -> Code;
        fn cuDeviceGetName(*mut u8, i32, i32) -> Code;
        fn cuDeviceGetAttribute(*mut i32, u32, i32) -> Code;
        fn cuDeviceCanAccessPeer(*mut i32, i32, i32) -> Code;
        fn cuDevicePrimaryCtxRetain(*mut Context, i32) -> Code;
        fn cuDevicePrimaryCtxRelease(i32) -> Code;
        fn cuDevicePrimaryCtxReset(i32) -> Code;
        fn cuDevicePrimaryCtxRelease_v2(i32) -> Code;
        fn cuDevicePrimaryCtxReset_v2(i32) -> Code;
        fn cuCtxCreate_v2(*mut Context, u32, i32) -> Code;
        fn cuCtxDestroy_v2(Context) -> Code;
        fn cuCtxGetCurrent(*mut Context) -> Code;
        fn cuCtxSetCurrent(Context) -> Code;
        fn cuCtxPushCurrent_v2(Context) -> Code;
        fn cuCtxPopCurrent_v2(*mut Context) -> Code;
        fn cuCtxGetId(Context, *mut u64) -> Code;
        fn cuCtxSynchronize() -> Code;
        fn cuCtxSynchronize_v2(Context) -> Code;
        fn cuCtxRecordEvent(Context, Event) -> Code;
        fn cuCtxEnablePeerAccess(Context, u32) -> Code;

        fn cuStreamCreate(*mut Stream, u32) -> Code;
        fn cuStreamDestroy_v2(Stream) -> Code;
        fn cuStreamGetId(Stream, *mut u64) -> Code;
        fn cuStreamQuery(Stream) -> Code;
        fn cuStreamSynchronize(Stream) -> Code;
        fn cuStreamSynchronize_ptsz(Stream) -> Code;
        fn cuStreamWaitEvent(Stream, Event, u32) -> Code;
        fn cuStreamWaitEvent_ptsz(Stream, Event, u32) -> Code;
        fn cuEventCreate(*mut Event, u32) -> Code;
        fn cuEventDestroy_v2(Event) -> Code;
        fn cuEventRecord(Event, Stream) -> Code;
        fn cuEventRecord_ptsz(Event, Stream) -> Code;
        fn cuEventQuery(Event) -> Code;
        fn cuEventSynchronize(Event) -> Code;
        fn cuLaunchHostFunc(Stream, HostFunction, *mut c_void) -> Code;
        fn cuModuleLoadData(*mut Module, *const c_char) -> Code;
        fn cuModuleGetFunction(*mut Function, Module, *const c_char) -> Code;
        fn cuLaunchKernelEx(
            *const LaunchConfig<*const LaunchAttribute>, Function, *const *const u64, usize
        ) -> Code;
        fn cuLaunchKernel(
            Function, u32, u32, u32, u32, u32, u32, u32, Stream, *const *const u64, usize
        ) -> Code;

        fn cuStreamBeginCapture_v2(Stream, CaptureMode) -> Code;
        fn cuStreamBeginCapture_v2_ptsz(Stream, CaptureMode) -> Code;
        fn cuStreamBeginCaptureToGraph(Stream, Graph, usize, usize, usize, CaptureMode) -> Code;
        fn cuStreamEndCapture(Stream, *mut Graph) -> Code;
        fn cuStreamEndCapture_ptsz(Stream, *mut Graph) -> Code;
        fn cuStreamIsCapturing(Stream, *mut u32) -> Code;
        fn cuStreamIsCapturing_ptsz(Stream, *mut u32) -> Code;
        fn cuStreamGetCaptureInfo_v2(Stream, *mut u32, *mut u64, *mut Graph, usize, usize) -> Code;
        fn cuThreadExchangeStreamCaptureMode(*mut CaptureMode) -> Code;
        fn cuGraphCreate(*mut Graph, u32) -> Code;
        fn cuGraphDestroy(Graph) -> Code;
        fn cuGraphInstantiateWithFlags(*mut Executable, Graph, u64) -> Code;
        fn cuGraphInstantiate(*mut Executable, Graph, usize, usize, usize) -> Code;
        fn cuGraphInstantiate_v2(*mut Executable, Graph, usize, usize, usize) -> Code;
        fn cuGraphUpload(Executable, Stream) -> Code;
        fn cuGraphLaunch(Executable, Stream) -> Code;
        fn cuGraphLaunch_ptsz(Executable, Stream) -> Code;
        fn cuGraphExecDestroy(Executable) -> Code;
        fn cuDeviceGraphMemTrim(i32) -> Code;
        fn cuUserObjectCreate(*mut UserObject, *mut c_void, HostFunction, u32, u32) -> Code;
        fn cuGraphRetainUserObject(Graph, UserObject, u32, u32) -> Code;

        fn cuMemGetInfo_v2(*mut u64, *mut u64) -> Code;
        fn cuMemAlloc_v2(*mut u64, u64) -> Code;
        fn cuMemAllocPitch_v2(*mut u64, *mut u64, u64, u64, u32) -> Code;
        fn cuArrayCreate_v2(*mut Array, *const FlatArrayShape) -> Code;
        fn cuArray3DCreate_v2(*mut Array, *const ArrayShape) -> Code;
        fn cuArrayDestroy(Array) -> Code;
        fn cuMemAllocManaged(*mut u64, u64, u32) -> Code;
        fn cuMemFree_v2(u64) -> Code;
        fn cuMemHostAlloc(*mut u64, u64, u32) -> Code;
        fn cuMemFreeHost(u64) -> Code;
        fn cuMemAllocAsync(*mut u64, u64, Stream) -> Code;
        fn cuMemAllocAsync_ptsz(*mut u64, u64, Stream) -> Code;
        fn cuMemAllocFromPoolAsync(*mut u64, u64, Pool, Stream) -> Code;
        fn cuMemFreeAsync(u64, Stream) -> Code;
        fn cuMemFreeAsync_ptsz(u64, Stream) -> Code;
        fn cuPointerSetAttribute(*const u32, u32, u64) -> Code;
        fn cuIpcGetMemHandle(*mut [u64; 8], u64) -> Code;
        fn cuMemGetAddressRange_v2(*mut u64, *mut u64, u64) -> Code;
        fn cuPointerGetAttribute(*mut u64, u32, u64) -> Code;
        fn cuPointerGetAttributes(u32, *const u32, *const *mut u64, u64) -> Code;
        fn cuDeviceGetDefaultMemPool(*mut Pool, i32) -> Code;
        fn cuDeviceGetMemPool(*mut Pool, i32) -> Code;
        fn cuDeviceSetMemPool(i32, Pool) -> Code;
        fn cuMemGetMemPool(*mut Pool, *const Location, u32) -> Code;
        fn cuMemSetMemPool(*const Location, u32, Pool) -> Code;
        fn cuMemPoolCreate(*mut Pool, *const PoolProperties) -> Code;
        fn cuMemPoolDestroy(Pool) -> Code;
        fn cuMemPoolTrimTo(Pool, u64) -> Code;
        fn cuMemPoolGetAttribute(Pool, u32, *mut u64) -> Code;
        fn cuMemPoolSetAttribute(Pool, u32, *const u64) -> Code;
        fn cuMemPoolSetAccess(Pool, *const Access, usize) -> Code;

        fn cuMemGetAllocationGranularity(*mut u64, *const PageProperties, u32) -> Code;
        fn cuMemAddressReserve(*mut u64, u64, u64, u64, u64) -> Code;
        fn cuMemAddressFree(u64, u64) -> Code;
        fn cuMemCreate(*mut Page, u64, *const PageProperties, u64) -> Code;
        fn cuMemRelease(Page) -> Code;
        fn cuMemRetainAllocationHandle(*mut Page, u64) -> Code;
        fn cuMemGetAllocationPropertiesFromHandle(*mut PageProperties, Page) -> Code;
        fn cuMemMap(u64, u64, u64, Page, u64) -> Code;
        fn cuMemSetAccess(u64, u64, *const Access, usize) -> Code;
        fn cuMemGetAccess(*mut u64, *const Location, u64) -> Code;
        fn cuMemUnmap(u64, u64) -> Code;

        fn cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Stream) -> Code;
        fn cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Stream) -> Code;
        fn cuMemcpyDtoDAsync_v2(u64, u64, u64, Stream) -> Code;
        fn cuMemcpyAsync(u64, u64, u64, Stream) -> Code;
        fn cuMemcpyPeerAsync(u64, Context, u64, Context, u64, Stream) -> Code;
        fn cuMemsetD8Async(u64, u8, u64, Stream) -> Code;

        fn cudaSetDevice(i32) -> Code;
        fn cudaDeviceReset() -> Code;
        fn cudaDeviceEnablePeerAccess(i32, u32) -> Code;
        fn cudaStreamCreateWithFlags(*mut Stream, u32) -> Code;
        fn cudaStreamDestroy(Stream) -> Code;
        fn cudaStreamBeginCapture(Stream, CaptureMode) -> Code;
        fn cudaStreamEndCapture(Stream, *mut Graph) -> Code;
        fn cudaMalloc(*mut u64, u64) -> Code;
        fn cudaMallocAsync(*mut u64, u64, Stream) -> Code;
        fn cudaFree(u64) -> Code;
        fn cudaFreeAsync(u64, Stream) -> Code;
    }
}
