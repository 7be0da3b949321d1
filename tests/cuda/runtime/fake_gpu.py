"""The Python side of fake_driver.c: its records, and host arrays that claim to be on a GPU."""

import contextlib
import ctypes
import functools
import json
import pathlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np

from tilecore_native import arrays, dlpack

GREEN_STREAM = 0x1000


def build(folder):
    """The path of the fake, built in a folder, or None where there is no C compiler or no cuda.h."""
    from cuda.pathfinder import find_nvidia_header_directory

    if not (headers := find_nvidia_header_directory("cudart")) or not shutil.which("cc"):
        return None
    source, library = pathlib.Path(__file__).with_name("fake_driver.c"), pathlib.Path(folder, "libcuda.so.1")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", headers]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    return str(library)


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    library.take_launches.restype = ctypes.c_char_p
    library.context_at.restype = ctypes.c_void_p
    return library


def install(path):
    """Load the fake, so that it answers to the driver's name in this process."""
    ctypes.CDLL(path)
    arrays._KNOWN[__name__, "Array"] = Allocating()
    sys.modules["cupy"] = cupy


def launches():
    return [json.loads(line) for line in driver().take_launches().splitlines()]


def counter(name):
    return ctypes.c_int.in_dll(driver(), name)


def make_current(number):
    """Contexts 0 and 1 are the devices' primary ones, and 2 and 3 are green."""
    driver().cuCtxSetCurrent(ctypes.c_void_p(driver().context_at(number)))


@contextlib.contextmanager
def capture(stream=77):
    streams[0] = counter("capturing").value = stream
    try:
        yield
    finally:
        streams[0] = counter("capturing").value = 0
    assert counter("spoilt_captures").value == 0


class Plain:
    """An array that offers only `__dlpack__`. Like JAX's, it takes any number for a stream's handle."""

    def __init__(self, shape, dtype="float32", device=0):
        self.host, self.device = np.zeros(shape, dtype), device
        self.address, self.told = self.host.ctypes.data, []

    def __dlpack__(self, stream=None, **options):
        assert stream is None or stream > 0, "invalid handle"
        self.told.append(stream)
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return dlpack.CUDA, self.device


streams = [0, 0]  # each device's current one


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(dlpack.Tensor))
def _describe(array, out):
    array.capsule = array.host.__dlpack__()
    out[0] = dlpack.open_capsule(array.capsule)[0]
    steps = [step // array.host.itemsize for step in array.host.strides]  # which NumPy 2.0 may leave out
    out[0].strides = array.strides = (ctypes.c_int64 * len(steps))(*steps)
    out[0].device_type, out[0].device_id = dlpack.CUDA, array.device
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def _current_stream(kind, number, out):
    out[0] = streams[number]
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def _guest_stream(kind, number, out):
    out[0] = Guest.stream
    return 0


_TABLE, _GUEST_TABLE = (
    dlpack.Exchange(1, 0, None, None, None, None, *(ctypes.cast(f, ctypes.c_void_p) for f in (_describe, stream)))
    for stream in (_current_stream, _guest_stream)
)
_NAME = b"dlpack_exchange_api"
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Array(Plain):
    """An array with DLPack's C interface, as a torch tensor has."""

    __dlpack_c_exchange_api__ = _capsule(ctypes.addressof(_TABLE), _NAME, None)


class Guest(Plain):
    """An array of a second library with the C interface, which has a current stream of its own."""

    __dlpack_c_exchange_api__ = _capsule(ctypes.addressof(_GUEST_TABLE), _NAME, None)
    stream = 0


class CuPyArray(Plain):
    """As in CuPy 14, it has no C interface, and its export makes the given stream wait for the current one."""

    stream = 0

    def __dlpack__(self, stream=None, **options):
        assert stream != 0
        if stream != -1 and (stream or 1) != (self.stream or 1):
            event = ctypes.c_void_p()
            driver().cuEventCreate(ctypes.byref(event), 0)
            driver().cuEventRecord(event, ctypes.c_void_p(self.stream or 1))
            driver().cuStreamWaitEvent(ctypes.c_void_p(stream or 1), event, 0)
            driver().cuEventDestroy_v2(event)
        return self.host.__dlpack__(**options)


cupy = SimpleNamespace(
    ndarray=CuPyArray, cuda=SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=CuPyArray.stream))
)


class Allocating(arrays.Library):
    def read(self, value, *stream):
        return super().read(value, *stream)._replace(owner=value)

    def allocator(self, dtype, device, alignment):
        return lambda shape: Array(shape, str(dtype), device.number)
