"""From CUDA C++ to a cubin, with NVRTC or nvcc. Neither needs a GPU, and neither loads before it is used."""

from tilecore_cuda.toolchains.flags import REGISTER_USAGE_LEVEL
from tilecore_cuda.toolchains.identity import cache_key
from tilecore_cuda.toolchains.nvcc import Nvcc
from tilecore_cuda.toolchains.nvrtc import Nvrtc

__all__ = ["REGISTER_USAGE_LEVEL", "Nvcc", "Nvrtc", "cache_key"]
