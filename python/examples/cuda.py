"""Takes card 3 for a CUDA library. PyTorch or CuPy would be imported after the same call."""

import ctypes

import barswap

barswap.join(card=3, wait=60)
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or f"{count.value} GPUs")
