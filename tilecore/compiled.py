"""A compiled kernel: calling it, inspecting it and shipping it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Self

import attrs

from tilecore import bundle, forking, loading
from tilecore.backend import Artifact, Signature
from tilecore.bundle import Report
from tilecore.context import PassContext, Target
from tilecore.errors import TileError
from tilecore.gate import Gate, is_dynamo_tracing
from tilecore.gradients import Gradient, Names, Request, Substitute
from tilecore.ir import Buffer, DType, Expr, History, Kernel, Level, Var, static, visit
from tilecore.pipeline import Pipeline
from tilecore.running import Step, is_foreign, passes_done, without_composites
from tilecore.targets import Backend, is_on_host


@attrs.frozen
class Recipe:
    """What a kernel was compiled from. `pipeline` is None for the target's default."""

    kernel: Kernel
    ctx: PassContext
    pipeline: Pipeline | None

    def passes(self) -> Pipeline:
        return self.pipeline or Pipeline.default(self.ctx.target).remaining(self.kernel)

    def lower(self, observe: Callable[[Step], object] | None = None, until: str | None = None) -> Kernel:
        """Run the passes. A call in place is allowed only under the default ones, which keep reads before writes."""
        from tilecore.analysis.in_place import in_place_pairs  # which a hit of the cache never loads

        kernel, target = self.kernel, self.ctx.target
        done, passes = passes_done(kernel, target), self.passes().until(until) if until else self.passes()
        if self.pipeline or not set(done) <= set(Backend(target).kind.passes):
            kernel = attrs.evolve(kernel, in_place=())
        elif kernel.level is Level.TILE and not done:
            kernel = attrs.evolve(kernel, in_place=in_place_pairs(without_composites(kernel, _foreign(kernel))))
        lowered = passes.run(kernel, self.ctx, observe)
        return attrs.evolve(lowered, history=History(str(target), done + passes.names)) if passes.passes else lowered


def _foreign(kernel: Kernel) -> tuple[str, ...]:
    """The classes of plugins' statements. A rule may lower those in another way than they expand."""
    return tuple({type(s).__name__ for launch in kernel.launches for s in visit.walk(launch.body) if is_foreign(s)})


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


class CompiledKernel(functools.partial[Any]):
    """Call it with arrays and scalars, leaving out the outputs. It is loaded at its first call.

    It is a `partial` of the runtime's callable, so that no Python frame comes between a call and the launch.
    """

    __slots__ = ("_entry", "_gate", "_gradient", "_lock", "_targets", "_traceable", "artifact", "recipe", "report")

    def __new__(cls, artifact: Artifact, report: Report, recipe: Recipe | None = None) -> Self:
        return super().__new__(cls, cls._first_call)

    def __init__(self, artifact: Artifact, report: Report, recipe: Recipe | None = None) -> None:
        self.artifact, self.report, self.recipe = artifact, report, recipe
        self._entry: Callable[..., Any] | None = None
        self._gate: Gate | None = None
        self._lock = forking.ProcessLock()
        self.gradient = Gradient()
        self._targets: list[Callable[..., Any]] = []
        self._point_at(self._first_call)

    def _point_at(self, function: Callable[..., Any]) -> None:
        """A partial reads its target and keywords with no lock and no reference, so the old ones must live on."""
        self._targets.append(function)
        self.__setstate__((function, (), self.keywords, vars(self)))  # type: ignore[attr-defined]

    def entry(self) -> Callable[..., Any]:
        """The runtime's callable, which launches without torch's knowledge. It loads the kernel, if need be."""
        if self._entry is None:
            with forking.postponed(), self._lock.held():
                if self._entry is None:
                    entry, recipe = Backend(self.target).runtime()(self.artifact), self.recipe
                    if hasattr(entry, "when_misaligned"):
                        versions = functools.cache(lambda: loading.unaligned.Versions(recipe))
                        entry.when_misaligned(lambda error: versions()(error))
                    self._entry = entry
        return self._entry

    def _first_call(self, /, *args: Any, **keywords: Any) -> Any:
        """Load the kernel, and put it behind its gate. A call that torch only records needs no device."""
        if is_dynamo_tracing():
            return loading.torch_ops.untraced(CompiledKernel._first_call, self, *args, **keywords)
        if self._gate is None:
            with forking.postponed(), self._lock.held():
                on_host = is_on_host(Backend(self.target).kind)
                self._gate = self._gate or Gate(self.signature, on_host, self.gradient, self._through_torch)
        gate = self._gate
        if not keywords and not gate.admits(*args):
            return self._through_torch(*args)
        entry = self.entry()
        with self._lock.held():
            if len(self._targets) == 1:
                self._point_at(entry.behind(gate) if hasattr(entry, "behind") else gate.around(entry))
        return self._targets[1](*args, **keywords)

    def _through_torch(self, *args: Any) -> Any:
        return loading.torch_ops.call_kernel(self, self._gate, args)

    @property
    def gradient(self) -> Gradient:
        """What autograd is told of the kernel."""
        return self._gradient

    @gradient.setter
    def gradient(self, gradient: Gradient) -> None:
        self._gradient = gradient
        self._traceable: Callable[..., Any] | None = None
        if self._gate:
            self._gate.set_gradient(gradient)

    def register_backward(self, backward: Callable[..., Any], *, saved: Names = None, wrt: Names = None) -> None:
        """Give the kernel a gradient in torch: `backward(*saved, *gradients of the results)` returns those of `wrt`.

        `saved` names parameters, outputs included; by default, the inputs that the kernel does not write. `wrt` names
        inputs; by default, the floating-point tensors among those. The results are the floating-point outputs, and
        then the floating-point arguments that the kernel writes.
        """
        self.gradient = Gradient(Request(backward, saved, wrt).resolve(self.signature))

    def with_autograd(self, make: Callable[[CompiledKernel], Callable[..., Any]]) -> CompiledKernel:
        """A copy whose calls that need a gradient go to the function `make(self)`, with the same arguments.

        That must do what the kernel does, by operations that autograd records. Any other call is the kernel's own.
        """
        twin = self.__copy__()
        twin.gradient = Gradient(Substitute(make(self)))
        return twin

    if sys.version_info >= (3, 13):  # only where it is needed: torch 2.11 cannot trace a descriptor in a module

        def __get__(self, instance: object, owner: type | None = None) -> Self:
            """A kernel in a class's body stays a kernel, where Python would make a partial into a method."""
            return self

    @property
    def func(self) -> Callable[..., Any]:
        """What `torch.compile` traces in place of a partial. An ordinary call never comes this way."""
        if "torch._dynamo" not in sys.modules:
            return super().func
        traceable = self._traceable = self._traceable or loading.torch_ops.traceable(self)
        return traceable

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

    def get_profiler(self, *args: Any, **named: Any) -> Any:
        """A `tilecore.profiler.Profiler`, which makes inputs, checks results and times the kernel."""
        return loading.profiler.Profiler(self, *args, **named)

    def explain(self, path: str | os.PathLike[str] | None = None) -> None:
        """Print what the compiler chose and why. With a path, write that and each pass's work as a web page."""
        if path is None:
            print(loading.explain.as_text(self))
        else:
            _write(path, loading.explain.as_page(self).encode(errors="replace"))

    def unaligned(self, *names: str) -> CompiledKernel:
        """The version that takes the named tensors, or else all, at any address. A call compiles it when it has to."""
        version: CompiledKernel = loading.unaligned.version(self.recipe, names)
        version.gradient = self.gradient
        return version

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `tilecore.load` can run with no toolchain and no source."""
        _write(path, bundle.pack(self.artifact, self.report))

    def __reduce__(self) -> tuple[Any, ...]:
        state = vars(self) | ({"gradient": self.gradient} if self.gradient.backward else {})
        return _unpacked, (bundle.pack(self.artifact, self.report),), state or None, None, None, _restore

    def __copy__(self) -> CompiledKernel:
        twin = CompiledKernel(self.artifact, self.report, self.recipe)
        _restore(twin, vars(self) | {"gradient": self.gradient})
        return twin

    def __deepcopy__(self, memo: object) -> CompiledKernel:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<kernel {self.signature.name}({', '.join(param.name for param in self.params)}) for {self.target}>"


def _write(path: str | os.PathLike[str], data: bytes) -> None:
    try:
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        raise TileError(f"cannot write {path}: {error.strerror}") from error


def _restore(kernel: CompiledKernel, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(kernel, name, value)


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
