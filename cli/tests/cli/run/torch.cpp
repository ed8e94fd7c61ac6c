// Uses the library in its second argument as PyTorch uses a pluggable allocator. The first argument
// names the scenario. With IS_TORCH the program is linked under the name of PyTorch's library.

#include <atomic>
#include <functional>
#include <stdexcept>
#include <string>

#include "driver.h"

// Stand-ins with the names and signatures that tallow looks for.

struct CUstream_st;

namespace torch::cuda::CUDAPluggableAllocator {
struct CUDAPluggableAllocator {
    virtual ~CUDAPluggableAllocator();
    void set_record_stream_fn(std::function<void(void *, CUstream_st *)>);
    void set_reset_fn(std::function<void()>);
    std::function<void(void *, CUstream_st *)> record_stream;
    std::function<void()> empty_cache;
};
CUDAPluggableAllocator::~CUDAPluggableAllocator() {}
void CUDAPluggableAllocator::set_record_stream_fn(std::function<void(void *, CUstream_st *)> f) {
    record_stream = std::move(f);
}
void CUDAPluggableAllocator::set_reset_fn(std::function<void()> f) { empty_cache = f; }
}

static torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator pluggable;
static int live_errors;

namespace c10 {
struct SourceLocation { const char *function, *file; uint32_t line; };
struct Error : std::exception {
    Error(SourceLocation, std::string);
    ~Error() override { live_errors--; }
    const char *what() const noexcept override { return message.c_str(); }
    std::string message;
};
Error::Error(SourceLocation location, std::string text) : message(std::move(text)) {
    CHECK(!strcmp(location.function, "tallow_torch_alloc"));
    live_errors++;
}
struct OutOfMemoryError : Error { ~OutOfMemoryError() override; };
OutOfMemoryError::~OutOfMemoryError() {}
namespace cuda::CUDACachingAllocator { std::atomic<void *> allocator{&pluggable}; }
}

#ifdef IS_TORCH
using OutOfMemory = c10::OutOfMemoryError;
#else
using OutOfMemory = std::runtime_error;
#endif

static uint64_t (*allocate)(size_t, int, void *);
static void (*release)(uint64_t, size_t, int, void *);

static const size_t BYTES = 64 * MIB;

static void kernel(void *stream, uint64_t block) { OK(tallow_sim_kernel(stream, &block, 1, NULL)); }

static void record_stream(uint64_t block, void *stream) {
    pluggable.record_stream((void *)block, (CUstream_st *)stream);
}

static void wait_for(void *stream, void *other) {
    void *event;
    OK(cuEventCreate(&event, DISABLE_TIMING));
    OK(cuEventRecord(event, other));
    OK(cuStreamWaitEvent(stream, event, 0));
}

static void expect_all_given_back() {
    OK(cuCtxSynchronize());
    pluggable.empty_cache();
    CHECK(tallow_sim_control(SIM_USED_BYTES, 0, 0) == 0);
}

// A block of `owner`, and a kernel of `other` on it that runs until it is released.
static uint64_t lend(void *owner, void *other, uint64_t *held) {
    uint64_t block = allocate(BYTES, 0, owner);
    wait_for(other, owner);
    OK(tallow_sim_kernel(other, &block, 1, held));
    record_stream(block, other);
    return block;
}

// The owner gets other memory, and is not held up.
static void expect_not_reused(uint64_t block, void *owner) {
    uint64_t next = allocate(BYTES, 0, owner);
    CHECK(next != block);
    kernel(owner, next);
    release(next, BYTES, 0, owner);
    OK(cuStreamSynchronize(owner));
}

static void streams() {
    void *a = new_stream(), *b = new_stream(), *pairs[][2] = {{NULL, a}, {a, NULL}, {a, b}};
    for (auto [owner, other] : pairs) {
        uint64_t held, block = lend(owner, other, &held);
        release(block, BYTES, 0, owner);
        expect_not_reused(block, owner);
        tallow_sim_control(SIM_RELEASE, held, 0);
        expect_all_given_back();
    }
    record_stream(0, a);
    record_stream((uint64_t)&a, a);
}

// Together the blocks are larger than the card.
static void crowded() {
    void *other = new_stream();
    for (void *owner : {(void *)NULL, new_stream()}) {
        for (int round = 0; round < 40; round++) {
            release(lend(owner, other, NULL), BYTES, 0, owner);
        }
        expect_all_given_back();
    }
}

static void two_cards() {
    use_card(1);
    release(allocate(BYTES, 1, NULL), BYTES, 1, NULL);
    for (void *other : {(void *)NULL, new_stream()}) {
        uint64_t held, block = allocate(BYTES, 0, NULL);
        use_card(1);
        OK(tallow_sim_kernel(other, &block, 0, &held));
        record_stream(block, other);
        release(block, BYTES, 0, NULL);
        use_card(0);
        expect_not_reused(block, NULL);
        tallow_sim_control(SIM_RELEASE, held, 0);
        expect_all_given_back();
    }
}

static void captures() {
    void *main = new_stream(), *branch = new_stream(), *graph, *executable;
    uint64_t held, earlier = lend(NULL, main, &held);
    OK(cuStreamBeginCapture_v2(main, 0));
    release(earlier, BYTES, 0, NULL);
    release(lend(main, branch, NULL), BYTES, 0, main);
    wait_for(main, branch);
    OK(cuStreamEndCapture(main, &graph));

    expect_not_reused(earlier, NULL);
    tallow_sim_control(SIM_RELEASE, held, 0);
    expect_all_given_back();
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    for (int replay = 0; replay < 2; replay++) OK(cuGraphLaunch(executable, main));
    OK(cuCtxSynchronize());
}

template <class Expected> static void expect_thrown(size_t bytes, int card, const char *words) {
    try {
        allocate(bytes, card, NULL);
        CHECK(!"thrown");
    } catch (const Expected &error) {
        CHECK(strstr(error.what(), words));
    }
    CHECK(live_errors == 0);
}

static void failures() {
    expect_thrown<OutOfMemory>(2048 * MIB, 0, "CUDA out of memory. Tried to allocate 2");
    expect_thrown<std::runtime_error>(BYTES, 99, "on GPU 99");
    CHECK(allocate(0, 0, NULL) == 0);
    release(allocate(BYTES, 0, NULL), BYTES, 0, NULL);
    expect_all_given_back();
}

int main(int, char **arguments) {
    alarm(HANG_SECONDS);
    use_card(0);
    void *library = dlopen(arguments[2], RTLD_NOW);
    CHECK(library);
    allocate = (decltype(allocate))dlsym(library, "tallow_torch_alloc");
    release = (decltype(release))dlsym(library, "tallow_torch_free");
#ifndef IS_TORCH
    pluggable.set_record_stream_fn(
        (void (*)(void *, CUstream_st *))dlsym(library, "tallow_torch_record_stream"));
    pluggable.set_reset_fn((void (*)())dlsym(library, "tallow_torch_reset"));
#endif
    std::string scenario = arguments[1];
    if (scenario == "streams") streams();
    else if (scenario == "crowded") crowded();
    else if (scenario == "two_cards") two_cards();
    else if (scenario == "captures") captures();
    else if (scenario == "failures") failures();
    else if (scenario == "settings") expect_thrown<std::runtime_error>(BYTES, 0, "nodir");
    else CHECK(!"a scenario");
}
