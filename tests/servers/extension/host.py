"""Loads an extension as Python does after `import torch`, and then allocates as a stranger."""

import ctypes
import sys


def allocate_and_free(library: ctypes.CDLL) -> None:
    address = ctypes.c_uint64()
    assert library.cuMemAllocAsync(ctypes.byref(address), ctypes.c_size_t(1024), None) == 0
    assert library.cuMemFreeAsync(address, None) == 0


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    context = ctypes.c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0

    work = ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL).extension_work
    work.restype = ctypes.c_bool
    assert work()

    for name in ("libcuda.so.1", None, "libcuda.so"):
        allocate_and_free(ctypes.CDLL(name))


if __name__ == "__main__":
    main()
