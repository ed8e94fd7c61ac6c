/* A program that knows nothing of tallow. Its argument says how it finds the driver's functions. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                               \
    do {                                               \
        if (!(condition)) {                            \
            fprintf(stderr, "failed: " #condition "\n"); \
            exit(1);                                   \
        }                                              \
    } while (0)

enum { ROUNDS = 100, BYTES = 1 << 20, PER_THREAD_FLAG = 2 };

typedef int (*alloc_fn)(uint64_t *, size_t, void *);
typedef int (*free_fn)(uint64_t, void *);

static void *driver;

static void *find(const char *name) {
    void *function = dlsym(driver, name);
    CHECK(function);
    return function;
}

/* As the CUDA runtime does it, which first asks `cuGetProcAddress` for itself. */
static void *ask(const char *name, uint64_t flags) {
    int (*get)(const char *, void **, int, uint64_t, int *) = find("cuGetProcAddress_v2");
    void *function;
    CHECK(get("cuGetProcAddress", (void **)&get, 12000, 0, NULL) == 0);
    CHECK(get(name, &function, 12000, flags, NULL) == 0);
    return function;
}

static void bind_context(void) {
    void *context;
    CHECK(((int (*)(unsigned))find("cuInit"))(0) == 0);
    CHECK(((int (*)(void **, int))find("cuDevicePrimaryCtxRetain"))(&context, 0) == 0);
    CHECK(((int (*)(void *))find("cuCtxSetCurrent"))(context) == 0);
}

static void churn(alloc_fn allocate, free_fn release) {
    int (*fill)(uint64_t, unsigned char, size_t, void *) = find(
        getenv("PER_THREAD") ? "cuMemsetD8Async_ptsz" : "cuMemsetD8Async");
    bind_context();
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t address;
        CHECK(allocate(&address, BYTES, NULL) == 0);
        CHECK(fill(address, 1, BYTES, NULL) == 0);
        CHECK(release(address, NULL) == 0);
    }
}

/* As PyTorch calls a pluggable allocator: perhaps with no context current, and with 0 bytes too. */
static void churn_as_torch(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL), *context;
    CHECK(library);
    void *(*allocate)(size_t, int, void *) = dlsym(library, "tallow_torch_alloc");
    void (*release)(void *, size_t, int, void *) = dlsym(library, "tallow_torch_free");
    release(allocate(0, 0, NULL), 0, 0, NULL);
    CHECK(!allocate(BYTES, 99, NULL));
    CHECK(!allocate((size_t)1 << 50, 0, NULL));
    for (int round = 0; round < ROUNDS; round++) {
        void *block = allocate(BYTES, 0, NULL);
        CHECK(block);
        release(block, BYTES, 0, NULL);
    }
    CHECK(((int (*)(void **))find("cuCtxGetCurrent"))(&context) == 0 && !context);
}

int main(int count, char **arguments) {
    const char *way = arguments[1];
    driver = dlopen(strcmp(way, "alias") ? "libcuda.so.1" : "libcuda.so", RTLD_NOW);
    CHECK(driver);
    uint64_t flags = getenv("PER_THREAD") ? PER_THREAD_FLAG : 0;

    if (!strcmp(way, "linked")) {
#ifdef LINKED
        int cuMemAllocAsync(uint64_t *, size_t, void *), cuMemFreeAsync(uint64_t, void *);
        int cuMemAllocAsync_ptsz(uint64_t *, size_t, void *), cuMemFreeAsync_ptsz(uint64_t, void *);
        churn(flags ? cuMemAllocAsync_ptsz : cuMemAllocAsync,
              flags ? cuMemFreeAsync_ptsz : cuMemFreeAsync);
#else
        CHECK(!"built with -DLINKED");
#endif
    } else if (!strcmp(way, "asked")) {
        churn(ask("cuMemAllocAsync", flags), ask("cuMemFreeAsync", flags));
    } else if (!strcmp(way, "torch")) {
        churn_as_torch(arguments[count - 1]);
    } else {
        churn(find(flags ? "cuMemAllocAsync_ptsz" : "cuMemAllocAsync"),
              find(flags ? "cuMemFreeAsync_ptsz" : "cuMemFreeAsync"));
    }
    return 0;
}
