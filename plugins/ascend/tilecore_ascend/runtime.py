"""Loads a kernel's library, and launches it on torch_npu's current stream."""

from __future__ import annotations

import ctypes
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

from tilecore.backend import Artifact
from tilecore.errors import TileError
from tilecore.ir import Buffer, DType, Var
from tilecore.ir.dtypes import FLOAT32
from tilecore_ascend import DLPACK_DEVICE
from tilecore_ascend.chip import MAX_CORES
from tilecore_ascend.device import import_torch
from tilecore_ascend.toolchains import compilers
from tilecore_native import arrays, binding
from tilecore_native.arrays import Array, Device

#: torch_npu's base formats: NCHW, NHWC, ND and NCDHW. The others, such as FRACTAL_NZ, reorder or pad the elements.
_STRIDED_FORMATS = (0, 1, 2, 30)
#: Chips with other cores. "Ascend910B" with no number after it is of the first generation, and not an A2.
_OTHER_CHIPS = re.compile(r"Ascend(310.*|950.*|910_95.*|910(Pro|Premium)?[AB])")


def word_of(param: Buffer | Var, values: dict[Any, Any]) -> int:
    if isinstance(param, Var) and param.dtype.is_float:
        return binding.scalar_bits(Var(param.name, FLOAT32), values[param])
    return binding.word_of(param, values)


class _Npu(Device):
    def __str__(self) -> str:
        return f"npu:{self.number}"


class _NpuTensors(arrays.Torch):
    def __init__(self, torch: Any) -> None:
        self.torch, self.format_of = torch, importlib.import_module("torch_npu").get_npu_format

    def read(self, value: Any, stream: int | None = None) -> Array:
        if not isinstance(value, self.torch.Tensor) or value.device.type != "npu":
            raise BufferError("it is not a torch tensor on an NPU")
        if value.is_neg():
            raise BufferError("its memory holds the opposite signs; pass `.resolve_neg()`")
        if not value.data_ptr() and value.numel():
            raise BufferError("it has no memory of its own")
        if (form := self.format_of(value)) not in _STRIDED_FORMATS:
            raise BufferError(
                f"it is stored in torch_npu's private format {form!s}, which its strides do not describe; "
                "pass `torch_npu.npu_format_cast(tensor, 2)`"
            )
        dtype, device = str(value.dtype).removeprefix("torch."), _Npu(DLPACK_DEVICE, value.device.index)
        return Array(value.data_ptr(), tuple(value.shape), tuple(value.stride()), dtype, device, True, value)

    def allocator(self, dtype: DType, device: Device, alignment: int) -> arrays.Allocator:
        return functools.partial(self.torch.empty, dtype=getattr(self.torch, dtype), device=f"npu:{device.number}")


def _open(artifact: Artifact) -> ctypes.CDLL:
    if not artifact.binary.contents:
        raise TileError("this kernel was only checked against the headers. Compile it with Bisheng to run it.")
    with compilers.scratch_folder() as folder:
        (folder / "kernel.so").write_bytes(artifact.binary.contents)
        try:
            return ctypes.CDLL(str(folder / "kernel.so"))
        except OSError as error:
            raise TileError(f"cannot load {artifact.signature.name}: {error}. Source CANN's set_env.sh.") from error


def load(artifact: Artifact) -> Callable[..., Any]:
    torch, launch, params = import_torch(), _open(artifact).tc_launch, artifact.source.plan.params
    launch.argtypes, launch.restype = (ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p), ctypes.c_int32
    bind = binding.Binder(
        artifact.signature, DLPACK_DEVICE, lambda: _Npu(DLPACK_DEVICE, torch.npu.current_device()), _NpuTensors(torch)
    )

    @functools.cache
    def cores(device: int) -> int:
        properties = torch.npu.get_device_properties(device)
        if _OTHER_CHIPS.fullmatch(properties.name):
            raise TileError(f"npu:{device} is an {properties.name}, and tilecore's kernels are for A2 and A3 chips")
        return min(getattr(properties, "cube_core_num", MAX_CORES), MAX_CORES)

    def entry(*args: Any) -> Any:
        call = bind(args)
        words = (ctypes.c_uint64 * len(params))(*(word_of(param, call.values) for param in params))
        with torch.npu.device(call.device.number):
            status = launch(torch.npu.current_stream().npu_stream, cores(call.device.number), words)
        if status:
            raise TileError(f"CANN's runtime refused to launch {artifact.signature.name}, with status {status}")
        return call.result()

    return entry
