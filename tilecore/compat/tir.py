"""The little of TVM's view of a program that needs no TVM: its parameters, and its calls of external functions.

Libraries put marker calls in their kernels, and strip them before compiling. A callback that asks about any other kind
of node gets an error, because it would never be shown one.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from tilecore import ir
from tilecore.errors import UnsupportedError
from tilecore.ir.printer import show
from tilecore.language.intrinsic import Value
from tilecore.language.values import plain
from tilecore.options import PassConfigKey

ALTERNATIVE = "write a tilecore pass instead (docs/writing-a-pass.md)"


@attrs.frozen
class StringImm:
    value: str


@attrs.frozen
class Call:
    """A `T.call_extern`. The first argument is the function's name."""

    args: tuple[Any, ...]


@attrs.frozen(eq=False)
class Evaluate:
    """A statement that makes a call or, given a constant, does nothing."""

    value: Any


@attrs.frozen(eq=False)
class Body:
    """A program's code. Only the functions of this module can look into it."""

    program: ir.Kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnsupportedError(f"a program's body is not TVM's IR, and has no `{name}`; {ALTERNATIVE}")


def buffer_map(program: ir.Kernel) -> Mapping[Any, ir.Buffer]:
    """A `PrimFunc`'s buffer for each of its tensor parameters. Here such a parameter is its own buffer."""
    return types.MappingProxyType({param: param for param in program.params if isinstance(param, ir.Buffer)})


class Range(NamedTuple):
    min: Any
    extent: Any


def ranges(tile: ir.Region) -> Iterator[Range]:
    """A slice's `region`, as a `BufferRegion` has it: one range for each axis of the buffer."""
    lengths = dict(zip(tile.axes, tile.shape, strict=True))
    return (Range(plain(start), plain(lengths.get(axis, ir.build.ONE))) for axis, start in enumerate(tile.starts))


def _attributes(program: ir.Kernel) -> Mapping[str, Any]:
    configs = dict(program.configs)
    flags = configs.pop(PassConfigKey.TL_DEVICE_COMPILE_FLAGS, None)
    found = {"tilelang_out_idx": program.outputs, "tilelang_pass_configs": configs, "tilelang_compile_flags": flags}
    return types.MappingProxyType({"global_symbol": program.name} | {key: x for key, x in found.items() if x})


#: What a `PrimFunc` has beyond an `ir.Kernel`.
PROGRAM_ATTRIBUTES = {
    "attrs": property(_attributes),
    "body": property(Body),
    "buffer_map": property(buffer_map),
    "ret_type": None,
    "script": lambda program, **_: show(program),
}


def ir_transform(body: Body, preorder: None, postorder: Callable[[Any], Any]) -> Body:
    """The body without the calls that `postorder` replaces by `Evaluate` of a constant."""
    if preorder is not None:
        raise UnsupportedError(f"ir_transform takes no `preorder` here; {ALTERNATIVE}")

    def rule(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.CallExtern):
            return None
        call = Call((StringImm(stmt.name), *(Value(arg) for arg in stmt.args)))
        statement = None if stmt.result else Evaluate(call)
        for node in filter(None, (call, statement)):
            match postorder(node):
                case new if new is None or new is node:
                    pass
                case Evaluate(Value(_expr=ir.Const()) | int()) if node is statement:
                    return ()
                case _:
                    raise UnsupportedError(f"ir_transform can only drop a call here; {ALTERNATIVE}", stmt.loc)
        return None

    return Body(ir.visit.map_launch_bodies(body.program, lambda launch: ir.visit.rewrite(launch.body, rule)))


def post_order_visit(body: Body, fvisit: Callable[[Any], Any]) -> None:
    """Show each call to a function."""
    ir_transform(body, None, lambda node: (fvisit(node), None)[1])


class _ProgramClass(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, ir.Kernel)

    def __call__(cls, params: Sequence[Any], body: Body, *rest: Any, **named: Any) -> ir.Kernel:
        if not isinstance(body, Body) or tuple(params) != body.program.params:
            raise UnsupportedError(f"a PrimFunc can only be rebuilt with its own parameters and body; {ALTERNATIVE}")
        return body.program


class PrimFunc(metaclass=_ProgramClass):
    """The class of what `T.prim_func` gives."""


NAMES: dict[str, Any] = {
    each.__name__: each for each in (Call, Evaluate, PrimFunc, StringImm, ir_transform, post_order_visit)
}
