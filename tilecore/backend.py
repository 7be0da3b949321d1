"""The parts of a backend, and the values that pass between them.

    kernel --passes--> kernel --Generator--> Source --Toolchain--> binary --Runtime--> callable

Everything after the passes is kept as an `Artifact`, so a cache hit or an exported file runs no pass.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs

from tilecore.context import PassContext, Target
from tilecore.ir import Buffer, Expr, FrozenMap, Kernel, Loc, Node, Var

__all__ = [
    "Artifact",
    "Binary",
    "Generator",
    "Precondition",
    "Runtime",
    "Signature",
    "Source",
    "TargetKind",
    "Toolchain",
]


@attrs.frozen
class TargetKind:
    """A kind of target that a plugin adds."""

    name: str
    #: The names of the passes of its default pipeline, in the order in which they run. Phases, `before` and `after`
    #: come first where they say otherwise.
    passes: tuple[str, ...]
    #: Checks the architecture that the user named ("" for none), and returns it in full.
    resolve_arch: Callable[[str], str] = lambda arch: arch
    aliases: tuple[str, ...] = ()
    #: The DLPack device types whose arrays choose this target when none is named.
    devices: tuple[int, ...] = ()
    #: With no target and no arrays to go by, the usable kind of the highest nonzero priority is chosen.
    priority: int = 0
    is_usable: Callable[[], bool] = lambda: True
    #: The class names of the `ir.Composite` statements that its passes take as they are. Others are expanded for it.
    #: A base class's name stands for its subclasses.
    composites: tuple[str, ...] = ()
    #: For a device's target: the kind that runs the result of the same passes on the host.
    simulator: str = ""
    #: Given the architecture, values for options that describe the device here. `pass_configs` override them.
    device_options: Callable[[str], Mapping[str, Any]] = lambda arch: {}
    #: Whether plugins' lowering rules get a `Composite` before it is expanded. A target that checks them says no.
    lowers_composites: bool = True


@attrs.frozen
class Precondition(Node):
    """A host expression that must hold at each call. `reason` says why, in the error."""

    condition: Expr
    reason: str
    loc: Loc | None = None


@attrs.frozen
class Signature(Node):
    """How a kernel is called. The fields without a comment are as in `ir.Kernel`."""

    name: str
    params: tuple[Buffer | Var, ...]
    outputs: tuple[int, ...]
    scratch: tuple[Buffer, ...]
    alignments: FrozenMap[Buffer, int]
    used: tuple[Buffer, ...]  # the tensors that the traced body touches; any other may be None
    written: tuple[Buffer, ...]
    in_place: tuple[tuple[Buffer, Buffer], ...] = ()  # (written, read) tensors that may be one array
    preconditions: tuple[Precondition, ...] = ()  # on the sizes and scalars
    non_overlapping: tuple[Buffer, ...] = ()  # the strided tensors in which no two elements may share an address

    @property
    def inputs(self) -> tuple[Buffer | Var, ...]:
        """What a caller passes, in order."""
        return tuple(param for index, param in enumerate(self.params) if index not in self.outputs)


@attrs.frozen
class Source:
    """A generator's result. `plan` is what its runtime needs besides the binary.

    A plan is any value that `ir.serialize` takes: nodes, tuples, frozen maps, enums, numbers and strings.
    It may name the signature's buffers and variables, and they keep their identity through the cache.
    """

    text: str
    plan: Any = None


@attrs.frozen
class Binary:
    """A toolchain's result, with any figures that it reports (such as registers) for the user to read."""

    contents: bytes
    resources: FrozenMap[str, int] = FrozenMap()


@attrs.frozen
class Artifact:
    target: Target
    signature: Signature
    source: Source
    binary: Binary


class Generator(Protocol):
    def __call__(self, kernel: Kernel, ctx: PassContext) -> Source: ...


class Toolchain(Protocol):
    """Builds source. A target's first is its default; the option "tilecore.toolchain" names another."""

    @property
    def name(self) -> str: ...

    def identity(self) -> Mapping[str, str]:
        """The tool's exact build, without its path. The core asks once a process, unless it raises."""

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        """The options that the tool really gets."""

    def build(self, source: Source, ctx: PassContext) -> Binary: ...


class Runtime(Protocol):
    def __call__(self, artifact: Artifact) -> Callable[..., Any]:
        """Load a kernel, at its first call.

        The result takes the user's arguments, checks them, allocates the outputs and launches. It returns
        None, the one output, or a list of them.

        If it has a method `when_misaligned(find)`, that is called once. A call that would raise an `AlignmentError` is
        then passed on to `find(error)`, which is the like callable of another version of the kernel.
        """
