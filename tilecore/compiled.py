"""A compiled kernel: calling it, inspecting it and shipping it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from tilecore import bundle, cache
from tilecore.backend import Artifact, Signature
from tilecore.bundle import Report
from tilecore.context import PassContext, Target
from tilecore.errors import TileError
from tilecore.ir import Buffer, DType, Expr, Kernel, Var, static
from tilecore.pipeline import Pipeline, Step
from tilecore.targets import Backend

if TYPE_CHECKING:
    from tilecore.profiler import Profiler


@attrs.frozen
class Recipe:
    """What a kernel was compiled from. `pipeline` is None for the target's default."""

    kernel: Kernel
    ctx: PassContext
    pipeline: Pipeline | None

    def passes(self) -> Pipeline:
        return self.pipeline or Pipeline.default(self.ctx.target)

    def lower(self, observe: Callable[[Step], object] | None = None) -> Kernel:
        return self.passes().run(self.kernel, self.ctx, observe)


@attrs.frozen
class Param:
    """A parameter, as its caller sees it. A scalar has no axes, and an extent that varies is an expression."""

    name: str
    shape: tuple[int | Expr, ...]
    dtype: DType
    is_scalar: bool

    @classmethod
    def of(cls, param: Buffer | Var) -> Param:
        shape = param.shape if isinstance(param, Buffer) else ()
        extents = tuple(extent if (value := static(extent)) is None else value for extent in shape)
        return cls(param.name, extents, param.dtype, isinstance(param, Var))


class CompiledKernel:
    """Call it with arrays and scalars, leaving out the outputs. It is loaded at its first call."""

    # With `__call__` in a slot, a call goes straight to what the slot holds: no Python frame comes between.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_lock", "artifact", "recipe", "report")
    __call__: Callable[..., Any]

    def __init__(self, artifact: Artifact, report: Report, recipe: Recipe | None = None) -> None:
        self.artifact, self.report, self.recipe = artifact, report, recipe
        self._lock = threading.Lock()
        self.__call__ = self._first_call

    def _first_call(self, *args: Any) -> Any:
        with self._lock:
            if self.__call__ == self._first_call:
                self.__call__ = Backend(self.target).runtime()(self.artifact)
        return self(*args)

    @property
    def signature(self) -> Signature:
        return self.artifact.signature

    @property
    def target(self) -> Target:
        return self.artifact.target

    @property
    def params(self) -> tuple[Param, ...]:
        """Every parameter, outputs included."""
        return tuple(map(Param.of, self.signature.params))

    @property
    def out_idx(self) -> tuple[int, ...]:
        return self.signature.outputs

    @property
    def binary(self) -> bytes:
        """What the toolchain built."""
        return self.artifact.binary.contents

    def get_kernel_source(self) -> str:
        """What the generator wrote."""
        return self.artifact.source.text

    def get_profiler(self, *args: Any, **named: Any) -> Profiler:
        """A `tilecore.profiler.Profiler`, which makes inputs, checks results and times the kernel."""
        from tilecore.profiler import Profiler

        return Profiler(self, *args, **named)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `tilecore.load` can run with no toolchain and no source."""
        try:
            cache.write_atomically(path, bundle.pack(self.artifact, self.report), mode=0o666)
        except OSError as error:
            raise TileError(f"cannot export {self.signature.name} to {path}: {error.strerror}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (bundle.pack(self.artifact, self.report),), vars(self) or None

    def __copy__(self) -> CompiledKernel:
        twin = CompiledKernel(self.artifact, self.report, self.recipe)
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"<kernel {self.signature.name}({', '.join(param.name for param in self.params)}) for {self.target}>"


def _unpacked(data: bytes) -> CompiledKernel:
    return CompiledKernel(*bundle.unpack(data))


def load(path: str | os.PathLike[str]) -> CompiledKernel:
    """Read what `kernel.export` wrote. The file holds machine code, so trust it as you would a shared library."""
    try:
        with open(path, "rb") as file:
            return _unpacked(file.read())
    except OSError as error:
        raise TileError(f"cannot load {path}: {error.strerror}") from error
    except bundle.BundleError as error:
        raise TileError(f"cannot load {path}: {error}") from error
