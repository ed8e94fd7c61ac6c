/* A library's constructor, which holds the dynamic loader's lock, uses CUDA while another thread
 * is in the middle of doing so. The arguments are the library, built from this file with LIBRARY,
 * and how many steps are taken before that. */

#ifdef LIBRARY

void in_constructor(void);
__attribute__((constructor)) static void construct(void) { in_constructor(); }

#else

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#include "driver.h"

enum { STEPS = 6 };

/* Each is the first of its kind, for the process or for the thread. */
static void take_step(int step) {
    size_t free, total;
    void *event;
    switch (step) {
    case 0: use_card(0); break;
    case 1: OK(cuMemGetInfo_v2(&free, &total)); break;
    case 2: allocate_and_free(MIB, NULL); break;
    case 3: allocate_and_free(8 * MIB, PER_THREAD_STREAM); break;
    case 4: allocate_and_free(32 * MIB, new_stream()); break;
    case 5:
        OK(cuEventCreate(&event, DISABLE_TIMING));
        OK(cuEventRecord(event, NULL));
        OK(cuEventDestroy_v2(event));
        OK(cuCtxSynchronize());
    }
}

static int early_steps;
static atomic_int worker_id, is_constructing, is_done;

static void *work(void *unused) {
    for (int step = 0; step < early_steps; step++) take_step(step);
    worker_id = syscall(SYS_gettid);
    while (!is_constructing) sched_yield();
    for (int step = early_steps; step < STEPS; step++) take_step(step);
    is_done = 1;
    return unused;
}

static int is_worker_asleep(void) {
    char path[64], state = 0;
    sprintf(path, "/proc/self/task/%d/stat", worker_id);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int fields = fscanf(file, "%*d %*s %c", &state);
    fclose(file);
    return fields == 1 && state == 'S';
}

void in_constructor(void) {
    is_constructing = 1;
    while (!is_done && !is_worker_asleep()) sched_yield();
    for (int step = 0; step < STEPS; step++) take_step(step);
}

int main(int count, char **arguments) {
    alarm(HANG_SECONDS);
    early_steps = atoi(arguments[count - 1]);
    CHECK(early_steps < STEPS);
    pthread_t worker;
    OK(pthread_create(&worker, NULL, work, NULL));
    while (!worker_id) sched_yield();
    CHECK(dlopen(arguments[1], RTLD_NOW));
    OK(pthread_join(worker, NULL));
}

#endif
