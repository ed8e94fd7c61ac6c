/* A driver program for the tests of `tallow sim`. Usage: program ACTION MIB [CARD] */

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long address;

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int card);
int cuCtxSetCurrent(void *context);
int cuMemAllocAsync(address *block, size_t bytes, void *stream);
int cuMemFreeAsync(address block, void *stream);
int cuMemsetD8Async(address block, unsigned char value, size_t bytes, void *stream);
int cuDeviceGetAttribute(int *value, int attribute, int card);
int cuStreamSynchronize(void *stream);

int main(int count, char **arguments) {
    const char *action = arguments[1];
    size_t bytes = strtoull(arguments[2], NULL, 10) << 20;
    void *context;
    address block;

    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, count > 3 ? atoi(arguments[3]) : 0);
    cuCtxSetCurrent(context);
    while (cuMemAllocAsync(&block, bytes, NULL) != 0) {
        if (strcmp(action, "retry") != 0) return 7;
        bytes /= 2;
    }
    printf("allocated %zu MiB\n", bytes >> 20);
    if (strcmp(action, "serve") == 0) kill(0, SIGINT); /* As Ctrl-C does: the whole group. */
    if (strcmp(action, "hold") == 0) {
        fflush(stdout);
        pause();
    }
    if (strcmp(action, "describe") == 0) {
        int major, minor;
        cuDeviceGetAttribute(&major, 75, 0);
        cuDeviceGetAttribute(&minor, 76, 0);
        printf("%d.%d\n", major, minor);
    }

    cuMemFreeAsync(block, NULL);
    if (strcmp(action, "use-after-free") == 0) cuMemsetD8Async(block, 0, bytes, NULL);
    cuStreamSynchronize(NULL);
    return 0;
}
