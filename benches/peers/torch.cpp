// PyTorch's caching allocator, from the wheel's own libraries.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/cuda/PeerToPeerAccess.h>
#include <c10/util/Logging.h>

#include "replayer.hpp"

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

struct Torch {
  using OutOfMemory = c10::OutOfMemoryError;
  c10::cuda::CUDACachingAllocator::CUDAAllocator* allocator;

  // Does what the rest of PyTorch would. The mode comes from the environment.
  explicit Torch(const std::string&) {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    c10::cuda::detail::init_p2p_access_cache(1);
    FLAGS_caffe2_log_level = 2;  // It warns at each failed mapping.
    c10::cuda::CUDACachingAllocator::init(1);
    allocator = c10::cuda::CUDACachingAllocator::get();
  }

  void* allocate(const Operation& operation) {
    return allocator->raw_alloc_with_stream(operation.bytes, stream_handle(operation.stream));
  }

  void free(void* block, const Operation& operation) {
    if (!block || operation.stream == operation.allocating_stream) return allocator->raw_delete(block);
    c10::DataPtr owner(block, block, allocator->raw_deleter(), c10::Device(c10::kCUDA, 0));
    allocator->recordStream(owner, operation.stream
                                       ? c10::cuda::getStreamFromExternal(stream_handle(operation.stream), 0)
                                       : c10::cuda::getDefaultCUDAStream(0));
  }
};

int main(int, char** arguments) { return replay<Torch>(arguments[1]); }
