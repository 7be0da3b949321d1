"""The CUDA driver, through ctypes: starting it, calling it, and its errors.

Calling the driver's library directly ties tilecore to no release of cuda-bindings, which torch pins. Handles and
addresses are plain integers.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tilecore.errors import TileError

#: CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE.
_NO_DEVICE = (34, 100)
OLDEST = 12000  # the first release with libraries, which are loaded once for all contexts
_NO_GPU = 'To run without a GPU, use the target "cpu" or "cuda-sim".'
_HANDLE = c_uint64
_NEW_HANDLE, _NEW_INT, _NEW_TEXT = _RESULTS = POINTER(_HANDLE), POINTER(c_int), POINTER(c_char_p)
#: The parameters of each function, by the name that the library exports. Those in `_RESULTS` are written to.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_NEW_INT,),
    "cuGetErrorName": (c_int, _NEW_TEXT),
    "cuGetErrorString": (c_int, _NEW_TEXT),
    "cuDeviceGetCount": (_NEW_INT,),
    "cuDeviceGet": (_NEW_INT, c_int),
    "cuDeviceGetAttribute": (_NEW_INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_NEW_HANDLE, c_int),
    "cuCtxGetCurrent": (_NEW_HANDLE,),
    "cuCtxGetDevice": (_NEW_INT,),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_NEW_HANDLE,),
    "cuCtxFromGreenCtx": (_NEW_HANDLE, _HANDLE),
    "cuGreenCtxGetDevResource": (_HANDLE, c_void_p, c_int),
    "cuStreamGetCtx": (_HANDLE, _NEW_HANDLE),
    "cuStreamGetCtx_v2": (_HANDLE, _NEW_HANDLE, _NEW_HANDLE),
    "cuStreamIsCapturing": (_HANDLE, _NEW_INT),
    "cuStreamSynchronize": (_HANDLE,),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuEventCreate": (_NEW_HANDLE, c_uint),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventSynchronize": (_HANDLE,),
    "cuEventDestroy_v2": (_HANDLE,),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
    "cuMemAllocAsync": (_NEW_HANDLE, c_size_t, _HANDLE),
    "cuMemFreeAsync": (_HANDLE, _HANDLE),
    "cuMemsetD8Async": (_HANDLE, ctypes.c_ubyte, c_size_t, _HANDLE),
    "cuLibraryLoadData": (_NEW_HANDLE, c_char_p, c_void_p, c_void_p, c_uint, c_void_p, c_void_p, c_uint),
    "cuLibraryUnload": (_HANDLE,),
    "cuLibraryGetKernel": (_NEW_HANDLE, _HANDLE, c_char_p),
    "cuKernelGetFunction": (_NEW_HANDLE, _HANDLE),
    "cuKernelSetAttribute": (c_int, c_int, _HANDLE, c_int),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (_NEW_INT, _HANDLE, c_int, c_size_t),
    "cuOccupancyMaxActiveClusters": (_NEW_INT, _HANDLE, c_void_p),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, _HANDLE, *[c_void_p] * 4, *[c_int] * 4),
    "cuLaunchKernelEx": (c_void_p, _HANDLE, c_void_p, c_void_p),
}


class Attribute(enum.IntEnum):
    """The values of `CUdevice_attribute` that are asked for."""

    MULTIPROCESSOR_COUNT = 16
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class DriverError(TileError):
    """The driver refused a call, or reported a fault of an earlier launch."""


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise TileError(f"no NVIDIA driver was found ({error}). Install release 525 or later. {_NO_GPU}") from None


@functools.cache
def function(name: str) -> Any:
    """A driver function. It returns a status, which is zero for success."""
    return ctypes.CFUNCTYPE(c_int, *_FUNCTIONS[name])((name, library()))


def _invoke(name: str, *args: Any) -> tuple[int, list[Any]]:
    given = iter(args)
    places = [kind._type_() if kind in _RESULTS else next(given) for kind in _FUNCTIONS[name]]
    status = function(name)(*places)
    return status, [place.value for place, kind in zip(places, _FUNCTIONS[name], strict=True) if kind in _RESULTS]


def call(name: str, *args: Any) -> Any:
    """Call a function that must succeed, leaving out the parameters that it writes. Returns that one, or a list."""
    status, results = _invoke(name, *args)
    if status:
        raise error(status, name)
    return results[0] if len(results) == 1 else results


def _describe(status: int) -> str:
    (_, [name]), (_, [text]) = (_invoke(ask, status) for ask in ("cuGetErrorName", "cuGetErrorString"))
    return f"{(text or b'unknown error').decode()} ({(name or b'').decode() or status})"


def error(status: int, doing: str) -> DriverError:
    return DriverError(f"{doing} failed: {_describe(status)}")


@functools.cache
def version() -> int:
    """The newest CUDA that the driver runs, such as 12080 for 12.8. Asking does not start the driver."""
    return int(call("cuDriverGetVersion"))


@functools.cache
def start() -> None:
    if version() < OLDEST:
        raise TileError(f"the NVIDIA driver is older than CUDA 12. Install release 525 or later. {_NO_GPU}")
    if status := function("cuInit")(0):
        raise TileError(f"no NVIDIA GPU can be used: the driver reports {_describe(status)}. {_NO_GPU}")


def is_usable() -> bool:
    try:
        start()
        return bool(call("cuDeviceGetCount"))
    except TileError:
        return False


def is_meant_for_use() -> bool:
    """Whether there is a driver, and it does not simply report that it sees no device."""
    try:
        return version() < OLDEST or function("cuInit")(0) not in _NO_DEVICE
    except TileError:
        return False


def current_device() -> int:
    start()
    return int(call("cuCtxGetDevice")) if call("cuCtxGetCurrent") else 0


@functools.cache
def attribute(device: int, which: Attribute) -> int:
    start()
    return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", device)))


def device_arch(device: int | None = None) -> str:
    """The architecture to compile for, such as "sm_90a". The default is the current device."""
    device = current_device() if device is None else device
    major = attribute(device, Attribute.COMPUTE_CAPABILITY_MAJOR)
    return f"sm_{major}{attribute(device, Attribute.COMPUTE_CAPABILITY_MINOR)}{'a' if major == 9 else ''}"
