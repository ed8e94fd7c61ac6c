// RMM's pool, from the wheel's own headers.

#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "replayer.hpp"

// librmm.so has a CUDA runtime linked in. These replace its only helpers on our path that call it.
namespace rmm {
cuda_device_id get_current_cuda_device() { return cuda_device_id{0}; }
int get_num_cuda_devices() { return 1; }
std::pair<size_t, size_t> available_device_memory() { return {card.capacity - card.used, card.capacity}; }
void cuda_stream_view::synchronize() const {}
void cuda_stream_view::synchronize_no_throw() const noexcept {}
}  // namespace rmm

struct Rmm {
  using OutOfMemory = rmm::out_of_memory;
  using Pool = rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource>;
  rmm::mr::device_memory_resource* pool;

  explicit Rmm(const std::string& mode) {
    rmm::default_logger().set_level(rapids_logger::level_enum::off);
    auto* upstream = new rmm::mr::cuda_memory_resource;
    pool = mode == "rmm-pool-fixed" ? new Pool(upstream, card.capacity, card.capacity) : new Pool(upstream, 0);
  }

  void* allocate(const Operation& operation) {
    return pool->allocate(rmm::cuda_stream_view(stream_handle(operation.stream)), operation.bytes);
  }

  void free(void* block, const Operation& operation) {
    pool->deallocate(rmm::cuda_stream_view(stream_handle(operation.stream)), block, operation.bytes);
  }
};

int main(int, char** arguments) { return replay<Rmm>(arguments[1]); }
