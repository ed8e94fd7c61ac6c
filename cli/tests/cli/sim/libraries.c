/* Links cuDNN, NCCL and NVML. With an argument, it gathers into a buffer that it has freed. */

#include <stdio.h>

typedef unsigned long long address;
typedef struct { char bytes[128]; } id;

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAllocAsync(address *, size_t, void *), cuMemFreeAsync(address, void *);
int cudnnCreate(void **), cudnnCreateTensorDescriptor(void **);
int cudnnSoftmaxForward(void *, int, int, void *, void *, address, void *, void *, address);
int ncclGetUniqueId(id *), ncclCommInitRank(void **, int, id, int), ncclCommUserRank(void *, int *);
int ncclAllGather(address, address, size_t, int, void *, void *);
int nvmlInit_v2(void), nvmlDeviceGetHandleByIndex_v2(unsigned, void **);
int nvmlDeviceGetName(void *, char *, unsigned), nvmlDeviceGetMemoryInfo(void *, address *);

int main(int count, char **arguments) {
    void *context, *dnn, *shape, *group, *card;
    address part, whole, memory[3];
    char name[96];
    id unique;
    int rank, failed = cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)
        || cuMemAllocAsync(&part, 16 << 20, NULL) || cuMemAllocAsync(&whole, 48 << 20, NULL)
        || cudnnCreate(&dnn) || cudnnCreateTensorDescriptor(&shape)
        || cudnnSoftmaxForward(dnn, 0, 0, NULL, shape, part, NULL, shape, whole)
        || ncclGetUniqueId(&unique) || ncclCommInitRank(&group, 3, unique, 2)
        || ncclCommUserRank(group, &rank) || (count > 1 && cuMemFreeAsync(whole, NULL))
        || ncclAllGather(part, whole, 4 << 20, 7, group, NULL)
        || nvmlInit_v2() || nvmlDeviceGetHandleByIndex_v2(0, &card)
        || nvmlDeviceGetName(card, name, sizeof name) || nvmlDeviceGetMemoryInfo(card, memory);
    if (!failed) printf("rank %d, %s, %llu MiB\n", rank, name, memory[2] >> 20);
    return failed;
}
