"""As much of torch as tilecore uses on an NPU, over NumPy. As in torch, "npu" exists once torch_npu is imported."""

import contextlib
import operator
import pickle
import sys
from types import SimpleNamespace as Namespace

import numpy as np

__version__ = "0.0.stand-in"
float16, float32, float64, int8, int32 = map(np.dtype, ("float16", "float32", "float64", "int8", "int32"))
no_grad = contextlib.nullcontext


def _no(*_):
    return False


SymInt = SymFloat = SymBool = type("Symbolic", (), {})
fx, is_grad_enabled, _is_functional_tensor = Namespace(Proxy=SymInt), _no, _no
cuda, compiler = Namespace(is_initialized=_no), Namespace(is_dynamo_compiling=_no)
autograd = Namespace(
    _profiler_enabled=_no, forward_ad=Namespace(_current_level=-1), graph=Namespace(increment_version=_no)
)
_C = Namespace(
    _len_torch_dispatch_stack=_no,
    _are_functorch_transforms_active=_no,
    _is_tracing=_no,
    _dispatch_tls_is_dispatch_key_included=_no,
    _functorch=Namespace(is_functorch_wrapped_tensor=_no),
    DispatchKey=Namespace(PreDispatch=None),
)


class device(str):
    type = property(lambda self: self.partition(":")[0])
    index = property(lambda self: int(self.partition(":")[2]))


def _place(name):
    npu = name.startswith("npu") and sys.modules[__name__].npu
    return device(f"npu:{npu.current_device()}" if name == "npu" else name)


def _method(function):
    def method(self, *args):
        return Tensor(np.asarray(function(self.values, *args)), self.device)

    return method


class Tensor:
    is_meta = requires_grad = False

    def __init__(self, values, where):
        self.values, self.device, self.npu_format = values, _place(where), 2
        self.shape, self.ndim, self.dtype = values.shape, values.ndim, values.dtype

    __add__, __sub__, __mul__, __getitem__ = map(_method, (np.add, np.subtract, np.multiply, operator.getitem))
    clone, detach, reshape = map(_method, (np.copy, np.asarray, np.reshape))
    float = double = _method(lambda values: values.astype("float32"))  # an NPU has no float64

    def __len__(self):
        return len(self.values)

    def data_ptr(self):
        return self.values.ctypes.data

    def stride(self):
        return tuple(step // self.values.itemsize for step in self.values.strides)

    def numel(self):
        return self.values.size

    def element_size(self):
        return self.values.itemsize

    def is_neg(self):
        return False

    def to(self, what):
        if isinstance(what, str):
            return Tensor(self.values.copy(), what)
        return Tensor(self.values.astype(what), self.device)

    def cpu(self):
        return self.to("cpu")

    def zero_(self):
        sys.modules[__name__].npu.work(100)

    def __array__(self, dtype=None, copy=None):
        if self.device != "cpu":
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.values

    def __dlpack__(self):
        raise BufferError("it is on a device")

    def __dlpack_device__(self):
        """torch knows the backend only by the name "privateuse1", and torch_npu renames it."""
        if self.device != "cpu":
            raise ValueError(f"Unknown device type {self.device.type} for Dlpack")
        return 1, 0


def from_numpy(values):
    return Tensor(values, "cpu")


def zeros(shape, dtype=float32, device="cpu"):
    return Tensor(np.zeros(shape, dtype), device)


def rand(shape, device="cpu"):
    return Tensor(np.random.random_sample(shape).astype("float32"), device)


empty, randn = zeros, rand


def save(value, file):
    file.write(b"PK" + pickle.dumps(value))


def load(file, map_location, weights_only):
    return pickle.loads(file.read()[2:])
