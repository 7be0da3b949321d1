"""One function of a cubin in one place: what is settled when it is loaded, and what each call adds."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

from tilecore.backend import Artifact
from tilecore.errors import ArgumentError, TileError
from tilecore.ir import build
from tilecore.ir.dtypes import INT64
from tilecore_cuda.plan import LaunchPlan, TensorMap
from tilecore_cuda.runtime import driver, tensor_maps
from tilecore_cuda.runtime.contexts import Place
from tilecore_cuda.runtime.libraries import Library
from tilecore_native import host
from tilecore_native.binding import word_of
from tilecore_native.emitter import Emitter, address_of, pointer

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_PORTABLE_CLUSTER = 8
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6  # of `CUlaunchAttributeID`


class _Attribute(ctypes.Structure):
    """`CUlaunchAttribute`."""

    _fields_ = (("id", ctypes.c_uint32), ("padding", ctypes.c_uint32), ("value", ctypes.c_uint32 * 16))


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


class Function:
    """A loaded function. It must be made within `place.entered()`."""

    def __init__(self, artifact: Artifact, plan: LaunchPlan, library: Library, place: Place) -> None:
        self._plan, self._name, self._place = plan, artifact.signature.name, place
        self._cluster = (*plan.cluster, 1, 1, 1)[:3]
        self._grid = (*plan.grid, build.ONE, build.ONE, build.ONE)[:3]
        self._runs = build.all_of([plan.when, *(build.lt(0, extent) for extent in self._grid)])
        self._evaluate = host.tuple_evaluator((self._runs, *self._grid))
        self._encoders = {
            arg: tensor_maps.Encoder(arg, arg.tensor.root in artifact.signature.written)
            for arg in plan.args
            if isinstance(arg, TensorMap)
        }
        self._attributes = {
            **({_CLUSTER_DIMENSION: self._cluster} if plan.cluster else {}),
            **({_COOPERATIVE: (1,)} if plan.cooperative else {}),
            **({_PROGRAMMATIC_STREAM_SERIALIZATION: (1,)} if plan.dependent else {}),
        }
        device = place.device
        if plan.shared_bytes > (limit := driver.attribute(device, driver.Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)):
            raise TileError(f"{self._name} needs {plan.shared_bytes} bytes of shared memory; cuda:{device} has {limit}")
        kernel = library.kernel(plan.symbol)
        library.allow(kernel, device, plan.shared_bytes, math.prod(self._cluster) > _PORTABLE_CLUSTER)
        function = driver.call("cuKernelGetFunction", kernel)
        # A context's own function spares each launch a search, but dies with the context. The primary one stays.
        self._handle = function if place.is_primary else kernel
        self._room = self._count_resident(function) if plan.resident or plan.cooperative else 0
        self._resident = {plan.resident: self._room} if plan.resident else {}

    @property
    def _where(self) -> str:
        context = "a green context of " if self._place.green else ""
        return f"the {self._place.multiprocessors} multiprocessors of {context}cuda:{self._place.device}"

    def _count_resident(self, function: int) -> int:
        """How many blocks can run at once."""
        plan, size = self._plan, math.prod(self._cluster)
        counts = []
        if size > 1:
            config = self._config(self._cluster, 0, {_CLUSTER_DIMENSION: self._cluster})
            counts.append(size * driver.call("cuOccupancyMaxActiveClusters", function, ctypes.byref(config)))
        if size == 1 or self._place.green:
            each = driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, plan.threads, plan.shared_bytes)
            counts.append(each * self._place.multiprocessors // size * size)
        if not min(counts):
            unit = f"cluster of {size} blocks" if size > 1 else "block"
            needs = f"{plan.threads} threads and {plan.shared_bytes} bytes of shared memory"
            raise TileError(f"no {unit} of {self._name}, with {needs}, fits on {self._where}")
        return int(min(counts))

    def _config(self, grid: tuple[int, ...], stream: int, attributes: dict[int, tuple[int, ...]]) -> _Config:
        listed = (_Attribute * len(attributes))(*(_Attribute(name, 0, value) for name, value in attributes.items()))
        block = (self._plan.threads, 1, 1)
        return _Config(grid, block, self._plan.shared_bytes, stream, listed if attributes else None, len(attributes))

    def prepare(self, values: host.Values, stream: int, zeros: Callable[[], int]) -> Callable[[], int] | None:
        """A function that launches and returns the driver's status, or None if this call skips the launch.

        `zeros` gives the address of memory that can stand for an empty tensor.
        """
        values = {**values, **self._resident}
        runs, *grid = self._evaluate(values)
        if not runs:
            return None
        if any(extent > limit for extent, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise ArgumentError(f"{self._name}: a grid of {tuple(grid)} blocks exceeds CUDA's limit of {_GRID_LIMITS}")
        if self._plan.cooperative and math.prod(grid) > self._room:
            raise ArgumentError(
                f"{self._name} synchronises its grid, so all {math.prod(grid)} blocks must run at once, but only "
                f"{self._room} fit on {self._where}. Use a smaller grid, or a context with more multiprocessors"
            )
        config = self._config(tuple(grid), stream, self._attributes)
        args = [
            self._encoders[arg].descriptor(values, zeros)
            if isinstance(arg, TensorMap)
            else ctypes.c_uint64(word_of(arg, values))
            for arg in self._plan.args
        ]

        def launch() -> int:
            pointers = (ctypes.c_void_p * (len(args) + 1))(*map(ctypes.addressof, args))
            return int(driver.function("cuLaunchKernelEx")(ctypes.byref(config), self._handle, pointers, None))

        return launch

    def emit_preparation(self, code: Emitter) -> tuple[str, Callable[[], str]]:
        """`prepare` in native code: an i1 for whether to launch, and a function that writes the launch."""
        code.words.update({var: str(count) for var, count in self._resident.items()})
        size = ctypes.sizeof(_Config)
        runs, config, pointers = code.holds(self._runs), code.slot(size), code.slot(8 * len(self._plan.args))
        code.kept.append(template := self._config((1, 1, 1), 0, self._attributes))
        with code.when(runs):
            code.copy(config, pointer(ctypes.addressof(template)), size)
            code.store("ptr", code.stream, config, _Config.stream.offset)
            for axis, (extent, limit) in enumerate(zip(map(code.value, self._grid), _GRID_LIMITS, strict=True)):
                code.expect("sle", "i64", extent, limit)
                code.store("i32", code.let(f"trunc i64 {extent} to i32"), config, 4 * axis)
            if self._plan.cooperative:
                blocks = build.product([build.cast(extent, INT64) for extent in self._grid])
                code.expect("sle", "i64", code.value(blocks), self._room)
            for index, arg in enumerate(self._plan.args):
                if isinstance(arg, TensorMap):
                    self._encoders[arg].emit(code, place := code.slot(tensor_maps.SIZE, tensor_maps.SIZE))
                else:
                    code.store("i64", code.word(arg), place := code.slot())
                code.store("ptr", place, pointers, 8 * index)
        launch = address_of(driver.function("cuLaunchKernelEx"))
        args = (f"ptr {config}", f"i64 {self._handle}", f"ptr {pointers}", "ptr null")
        return runs, lambda: code.call("i32", launch, *args)
