"""From CUDA C++ to a cubin, with NVRTC or nvcc. Neither needs a GPU, and neither loads before it builds."""

from tilecore_cuda.toolchains.identity import cache_key
from tilecore_cuda.toolchains.nvcc import Nvcc
from tilecore_cuda.toolchains.nvrtc import Nvrtc

__all__ = ["Nvcc", "Nvrtc", "cache_key"]
