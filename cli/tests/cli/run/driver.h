/* What the test programs share: the driver's functions, and the simulator's own. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                              \
    do {                                                              \
        if (!(condition)) {                                           \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);   \
            _exit(1);                                                 \
        }                                                             \
    } while (0)
#define OK(call) CHECK((call) == 0)

#define MIB ((size_t)1 << 20)
#define PER_THREAD_STREAM ((void *)2)

/* A program that hangs is ended by an alarm after this long. */
enum { HANG_SECONDS = 60 };
enum { NON_BLOCKING = 1, DISABLE_TIMING = 2 };
/* The simulator's `Request`s. */
enum { SIM_USED_BYTES = 0, SIM_RELEASE = 15 };

#ifdef __cplusplus
extern "C" {
#endif
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuCtxSynchronize(void), cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *);
int cuEventCreate(void **, unsigned), cuEventRecord(void *, void *), cuEventDestroy_v2(void *);
int cuStreamWaitEvent(void *, void *, unsigned), cuMemGetInfo_v2(size_t *, size_t *);
int cuMemAllocAsync(uint64_t *, size_t, void *), cuMemFreeAsync(uint64_t, void *);
int cuStreamBeginCapture_v2(void *, unsigned), cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, uint64_t), cuGraphLaunch(void *, void *);
uint64_t tallow_sim_control(unsigned request, uint64_t, uint64_t);
int tallow_sim_kernel(void *stream, const uint64_t *blocks, size_t count, uint64_t *held);
#ifdef __cplusplus
}
#endif

static inline void use_card(int card) {
    void *context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, card));
    OK(cuCtxSetCurrent(context));
}

static inline void *new_stream(void) {
    void *stream;
    OK(cuStreamCreate(&stream, NON_BLOCKING));
    return stream;
}

static inline void allocate_and_free(size_t bytes, void *stream) {
    uint64_t block;
    OK(cuMemAllocAsync(&block, bytes, stream));
    OK(cuMemFreeAsync(block, stream));
}
