/* A server that knows nothing of tallow. It reads `COMMAND NUMBER` lines, and answers each with one. */

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "driver.h"

int cuMemAlloc_v2(uint64_t *, size_t), cuCtxCreate_v2(void **, unsigned, int);
int cuMemCreate(uint64_t *, size_t, const void *, uint64_t);
int cuDeviceGetDefaultMemPool(void **, int), cuMemPoolSetAttribute(void *, unsigned, void *);

enum { LAYERS = 8, RELEASE_THRESHOLD = 4 };

/* Gives the driver's code. It is no function, so that each caller is its block's owner. */
#define USE(block, bytes) \
    (cuMemAllocAsync(block, bytes, PER_THREAD_STREAM) ?: tallow_sim_kernel(PER_THREAD_STREAM, block, 1, NULL))

int load_weights(size_t bytes) {
    uint64_t block;
    return USE(&block, bytes);
}

int remember_conversation(size_t bytes) {
    uint64_t block;
    return USE(&block, bytes);
}

/* As in candle, the last blocks are freed after the wait for the result. */
int generate(size_t bytes) {
    uint64_t blocks[LAYERS];
    int count = 0, code = 0;
    while (count < LAYERS && !(code = USE(&blocks[count], bytes / LAYERS)))
        count++;
    OK(cuStreamSynchronize(PER_THREAD_STREAM));
    while (count--)
        OK(cuMemFreeAsync(blocks[count], PER_THREAD_STREAM));
    return code;
}

/* As a library does that maps memory itself. */
static int create_page(size_t bytes) {
    const unsigned pinned_on_the_first_card[8] = {1, 0, 1, 0};
    uint64_t page;
    return cuMemCreate(&page, bytes, pinned_on_the_first_card, 0);
}

static int keep(uint64_t bytes) {
    void *pool;
    return cuDeviceGetDefaultMemPool(&pool, 0) ?: cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &bytes);
}

/* From now on, this system call fails. */
static int forbid(unsigned call) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

static int count_sockets(void) {
    int count = 0, kind;
    socklen_t length = sizeof kind;
    for (int descriptor = 3; descriptor < 1024; descriptor++)
        count += !getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &kind, &length);
    return count;
}

static int count_threads(void) {
    DIR *folder = opendir("/proc/self/task");
    int count = -2;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* The child stays until the input ends, but reads none of it. */
static int leave_a_child(void) {
    pid_t child = fork();
    if (child == 0) {
        struct pollfd input = {0, 0, 0};
        poll(&input, 1, -1);
        exit(0);
    }
    return child < 0;
}

/* As a server does that forks its worker before it uses a card. The worker answers from now on. */
static int hand_over(void) {
    int status;
    if (fork() == 0)
        return getpid();
    exit(wait(&status) < 0 || status);
}

static int serve(const char *command, size_t number) {
    void *context;
    uint64_t block;
    size_t free_bytes, total;
#define ON(name) if (!strcmp(command, name)) return
    ON("start") use_card(number), 0;
    ON("own-context") cuInit(0) || cuCtxCreate_v2(&context, 0, 0);
    ON("load") load_weights(number * MIB);
    ON("leak") remember_conversation(number * MIB);
    ON("generate") generate(number * MIB);
    ON("plain") cuMemAlloc_v2(&block, number * MIB);
    ON("create") create_page(number * MIB);
    ON("keep") keep(number * MIB);
    ON("free") cuMemGetInfo_v2(&free_bytes, &total) ? -1 : (int)(free_bytes / MIB);
    ON("forbid") forbid(number);
    ON("sockets") count_sockets();
    ON("threads") count_threads();
    ON("close-all") syscall(SYS_close_range, 3, ~0u, 0);
    ON("fork") leave_a_child();
    ON("hand-over") hand_over();
    return -1;
}

int main(void) {
    char command[32];
    size_t number;
    while (scanf("%31s %zu", command, &number) == 2) {
        printf("%d\n", serve(command, number));
        fflush(stdout);
    }
}
