// A stand-in CUDA runtime for the peers. It hands out addresses and counts bytes, but backs none.
// Its calls cost almost nothing, which flatters an allocator that makes many.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define GRANULE (2ull << 20)
// A page's handle is a serial number above its size in granules.
#define HANDLE_SIZE_BITS 20

struct card card;
static uint64_t next_address = 1ull << 46;
static uintptr_t next_object = 0x100000;
static cudaError_t last_error;
static struct segment {
  uint64_t address, size;
}* segments;
static size_t segment_count;

static uint64_t in_granules(uint64_t size) { return (size + GRANULE - 1) / GRANULE * GRANULE; }
static uint64_t new_addresses(uint64_t size) { return (next_address += size) - size; }
static uintptr_t new_object(void) { return next_object += 64; }

static int take(uint64_t size) {
  if (card.used + size > card.capacity) return 0;
  card.used += size;
  if (card.used > card.peak) card.peak = card.used;
  return 1;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  size = in_granules(size);
  if (!take(size)) return last_error = cudaErrorMemoryAllocation;
  *pointer = size ? (void*)new_addresses(size) : NULL;
  segments = realloc(segments, (segment_count + 1) * sizeof *segments);
  segments[segment_count++] = (struct segment){(uint64_t)*pointer, size};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  for (size_t index = segment_count; index--;) {
    if (segments[index].address != (uint64_t)pointer) continue;
    card.used -= segments[index].size;
    segments[index] = segments[--segment_count];
    return cudaSuccess;
  }
  abort();
}

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "error";
}
const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

// A call that does `effect` and succeeds.
#define ANSWER(name, parameters, effect) \
  cudaError_t name parameters { effect; return cudaSuccess; }

ANSWER(cudaMemGetInfo, (size_t* free, size_t* total), *total = card.capacity; *free = *total - card.used)
ANSWER(cudaGetDevice, (int* device), *device = 0)
ANSWER(cudaSetDevice, (int device), )
ANSWER(cudaGetDeviceCount, (int* count), *count = 1)
ANSWER(cudaDriverGetVersion, (int* version), *version = 13020)
ANSWER(cudaGetDeviceProperties, (struct cudaDeviceProp* properties, int device),
       *properties = ((struct cudaDeviceProp){.totalGlobalMem = card.capacity, .major = 8}))
ANSWER(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0; *greatest = -1)
ANSWER(cudaDeviceSynchronize, (void), )
ANSWER(cudaStreamSynchronize, (cudaStream_t stream), )
ANSWER(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags), )
ANSWER(cudaStreamGetId, (cudaStream_t stream, unsigned long long* id), *id = (uintptr_t)stream)
ANSWER(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus* status), *status = 0)
ANSWER(cudaThreadExchangeStreamCaptureMode, (enum cudaStreamCaptureMode* mode), )
ANSWER(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned flags), *event = (cudaEvent_t)new_object())
ANSWER(cudaEventDestroy, (cudaEvent_t event), )
ANSWER(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), )
ANSWER(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags), )
ANSWER(cudaEventQuery, (cudaEvent_t event), )
ANSWER(cudaEventSynchronize, (cudaEvent_t event), )

// The driver's functions, which PyTorch asks for by name. Arguments that are not used are left out.

static CUresult succeed(void) { return CUDA_SUCCESS; }

static CUresult missing(void) {
  fputs("a driver function is missing from the stand-in\n", stderr);
  abort();
}

static CUresult create(CUmemGenericAllocationHandle* handle, size_t size) {
  if (!take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = (uint64_t)new_object() << HANDLE_SIZE_BITS | size / GRANULE;
  return CUDA_SUCCESS;
}

#define DRIVER_ANSWER(name, parameters, effect) \
  static CUresult name parameters { effect; return CUDA_SUCCESS; }

DRIVER_ANSWER(release, (CUmemGenericAllocationHandle handle), card.used -= handle % (1 << HANDLE_SIZE_BITS) * GRANULE)
DRIVER_ANSWER(reserve, (CUdeviceptr* address, size_t size), *address = new_addresses(in_granules(size)))
DRIVER_ANSWER(granularity, (size_t* size), *size = GRANULE)
DRIVER_ANSWER(first_device, (CUdevice* device), *device = 0)
DRIVER_ANSWER(any_handle, (uintptr_t* handle), *handle = 0x1000)
DRIVER_ANSWER(error_text, (CUresult error, const char** text), *text = "error")
DRIVER_ANSWER(attribute, (int* value, CUdevice_attribute which),
              *value = which == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                       which == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)

static const struct {
  const char* name;
  void* function;
} DRIVER[] = {
    {"cuMemCreate", create},
    {"cuMemRelease", release},
    {"cuMemAddressReserve", reserve},
    {"cuMemAddressFree", succeed},
    {"cuMemMap", succeed},
    {"cuMemUnmap", succeed},
    {"cuMemSetAccess", succeed},
    {"cuMemGetAllocationGranularity", granularity},
    {"cuDeviceGet", first_device},
    {"cuDeviceGetAttribute", attribute},
    {"cuGetErrorString", error_text},
    {"cuCtxGetCurrent", any_handle},
    {"cuLogsRegisterCallback", succeed},
    {"cuLogsUnregisterCallback", succeed},
};

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* result) {
  *function = missing;
  for (size_t index = 0; index < sizeof DRIVER / sizeof *DRIVER; index++) {
    if (!strcmp(name, DRIVER[index].name)) *function = DRIVER[index].function;
  }
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
