// PyTorch's expandable segments crash without NVML. These answers describe a lone card.

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlDeviceGetGpuFabricInfoV(void* device, void* info) { return SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, void** device) {
  *device = (void*)1;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count, void* processes) {
  *count = 0;
  return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13020;
  return SUCCESS;
}
