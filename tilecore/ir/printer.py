"""IR as text for people to read. It resembles Python, and nothing parses it.

A statement with no form of its own, such as a plugin's, is printed from its fields, leaving out defaults.
Distinct variables or buffers of one name are told apart by a suffix: `i`, `i_1`.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from tilecore.ir import build, visit
from tilecore.ir.dtypes import BOOL, FLOAT32, INT32
from tilecore.ir.expr import Address, Buffer, Const, Expr, Load, Node, Op, Region, Var, describe
from tilecore.ir.kernel import Kernel, Launch
from tilecore.ir.layout import Digit
from tilecore.ir.stmt import Alloc, If, Jump, Let, Stmt, Store
from tilecore.ir.tiles import Parallel

__all__ = ["show"]

# Each infix operation's symbol, and how tightly it binds.
_INFIX = {
    "or": ("or", 1), "and": ("and", 2), "eq": ("==", 3), "ne": ("!=", 3), "lt": ("<", 3), "le": ("<=", 3),
    "bit_or": ("|", 4), "bit_xor": ("^", 5), "bit_and": ("&", 6), "shl": ("<<", 7), "shr": (">>", 7),
    "add": ("+", 8), "sub": ("-", 8), "mul": ("*", 9), "div": ("/", 9), "floordiv": ("//", 9), "floormod": ("%", 9),
}  # fmt: skip
_COMPARISON = 3
# A shared expression of more nodes than this is spelt out once, as `($1 := ...)`: a graph may be exponential as a tree.
_LONG = 200


def show(value: Any) -> str:
    """A kernel, a launch, a statement, a body or any other IR value, as text."""
    printer = _Printer()
    match value:
        case Kernel():
            return "\n".join(printer.kernel(value))
        case Launch():
            return "\n".join(printer.launch(value))
        case Stmt():
            return "\n".join(printer.statement(value))
        case [Stmt(), *_]:
            return "\n".join(line for stmt in value for line in printer.statement(stmt))
        case Buffer():
            return printer.declaration(value)
    return printer.value(value)


describe.register(Expr, show)


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines] or ["    pass"]


def _is_default(value: object, field: attrs.Attribute[Any]) -> bool:
    return field.default is not attrs.NOTHING and value == field.default


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self.taken: set[str] = set()
        self.long: dict[Expr, int] = {}

    def name(self, node: Var | Buffer) -> str:
        if node not in self.names:
            name, count = node.name, 0
            while name in self.taken:
                count += 1
                name = f"{node.name}_{count}"
            self.taken.add(name)
            self.names[node] = name
        return self.names[node]

    def values(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.value, values))

    def value(self, value: Any) -> str:
        match value:
            case Expr():
                return self.expr(value)
            case Buffer():
                return self.name(value)
            case Region():
                return self.region(value)
            case Node():
                return f"{type(value).__name__}({', '.join(self.fields(value))})"
            case Digit(extent, stride):
                return f"{extent}:{stride}"
            case tuple():
                return f"({self.values(value)})"
            case Mapping():
                return "{" + ", ".join(f"{self.value(k)}: {self.value(v)}" for k, v in value.items()) + "}"
            case enum.Enum():
                return str(value.name).lower()
        return repr(value)

    def expr(self, expr: Expr, within: int = 0) -> str:
        if expr.size <= _LONG:
            return self.spell(expr, within)
        if expr in self.long:
            return f"${self.long[expr]}"
        number = self.long[expr] = len(self.long) + 1
        return f"(${number} := {self.spell(expr, 0)})"

    def spell(self, expr: Expr, within: int) -> str:
        match expr:
            case Var():
                return self.name(expr)
            case Const(value, dtype):
                if dtype == BOOL:
                    return str(bool(value))
                return repr(value) if dtype in (INT32, FLOAT32) else f"{dtype}({value!r})"
            case Load(buffer, indices):
                return f"{self.name(buffer)}[{self.values(indices)}]"
            case Address(buffer, indices):
                return f"&{self.name(buffer)}[{self.values(indices)}]"
            case Op("cast", args, dtype):
                return f"{dtype}({self.values(args)})"
            case Op("bitcast", args, dtype):
                return f"bitcast({self.values(args)}, {dtype})"
            case Op(name, (a, b)) if name in _INFIX:
                symbol, strength = _INFIX[name]
                text = f"{self.expr(a, strength + (strength == _COMPARISON))} {symbol} {self.expr(b, strength + 1)}"
                return f"({text})" if strength < within else text
            case Op(name, args):
                return f"{name}({self.values(args)})"
        return f"{type(expr).__name__}({', '.join(self.fields(expr))})"

    def region(self, region: Region) -> str:
        name = self.name(region.buffer)
        if len(region.starts) == len(region.buffer.shape) and region == build.whole(region.buffer):
            return name
        spans = {axis: f" +: {self.expr(extent)}" for axis, extent in zip(region.axes, region.shape, strict=False)}
        return f"{name}[{', '.join(self.expr(s) + spans.get(axis, '') for axis, s in enumerate(region.starts))}]"

    def declaration(self, node: Var | Buffer) -> str:
        if isinstance(node, Var):
            return f"{self.name(node)}: {node.dtype}"
        text = f"{self.name(node)}: {node.scope.value} {node.dtype}[{self.values(node.shape)}]"
        if node.memory:
            text += f" in {node.memory.name}"
        if node.strides:
            text += f" strides {self.value(node.strides)}"
        return f"{text} view of {self.name(node.base)}" if node.base else text

    def fields(self, node: Node, omit: Iterable[str] = ()) -> Iterator[str]:
        """A node's fields as arguments. Leading expressions and tiles go without their names."""
        positional, skipped = True, {"loc", *omit}
        for field in attrs.fields(type(node)):
            value = getattr(node, field.name)
            if field.name in skipped or not field.init or field.metadata.get("binding") or _is_default(value, field):
                continue
            positional &= field.default is attrs.NOTHING and isinstance(value, Node | str)
            yield self.value(value) if positional else f"{field.name}={self.value(value)}"

    def block(self, header: str, body: Iterable[Stmt]) -> list[str]:
        return [header + ":", *_indented(line for stmt in body for line in self.statement(stmt))]

    def statement(self, stmt: Stmt) -> list[str]:
        match stmt:
            case Let(var, value):
                return [f"{self.declaration(var)} = {self.expr(value)}"]
            case Alloc(buffer, init):
                return [f"alloc {self.declaration(buffer)}" + (f" = {self.expr(init)}" if init else "")]
            case Store(buffer, indices, value):
                return [f"{self.name(buffer)}[{self.values(indices)}] = {self.expr(value)}"]
            case If(condition, then, otherwise):
                lines = self.block(f"if {self.expr(condition)}", then)
                return lines + self.block("else", otherwise) if otherwise else lines
            case Jump(kind):
                return [kind]
            case Parallel(variables, extents, body):
                arguments = ", ".join([*map(self.expr, extents), *self.fields(stmt, ("extents", "body"))])
                return self.block(f"for {self.values(variables)} in parallel({arguments})", body)
        return self.any_statement(stmt)

    def any_statement(self, stmt: Stmt) -> list[str]:
        parts = attrs.asdict(stmt, recurse=False)
        nested = visit.bodies(stmt)
        bodies = {name: part for name, part in parts.items() if name == "body" or any(part is b for b in nested)}
        bound = self.values(visit.bound(stmt))
        verb = re.sub(r"(?<=.)(?=[A-Z])", "_", type(stmt).__name__).lower()
        call = f"{'range' if verb == 'for' else verb}({', '.join(self.fields(stmt, bodies))})"
        if not bodies:
            return [f"{bound} = {call}" if bound else call]
        headers = [f"for {bound} in {call}" if bound else call, *list(bodies)[1:]]
        return [
            line for header, body in zip(headers, bodies.values(), strict=True) for line in self.block(header, body)
        ]

    def launch(self, launch: Launch) -> list[str]:
        tables: dict[str, Mapping[Buffer, Any]]
        tables = {"layout": launch.layouts, "swizzle": launch.swizzles, "offset": launch.placement}
        indices = f"blocks ({self.values(launch.blocks)}), thread {self.name(launch.thread)}"
        if launch.resident:
            indices += f", resident {self.name(launch.resident)}"
        options = ", ".join(self.fields(launch, ("name", "body", "layouts", "swizzles", "placement", "schedule")))
        header, *body = self.block(f"launch {launch.name}({options}) as {indices}", launch.body)
        facts = [f"view {self.declaration(buffer)}" for buffer in visit.buffers(launch.body) if buffer.base]
        for label, table in tables.items():
            facts += [f"{label} {self.name(buffer)} = {self.value(fact)}" for buffer, fact in table.items()]
        facts += [f"schedule {self.value(decision)}" for decision in launch.schedule.decisions]
        return [header, *(_indented(facts) if facts else ()), *body]

    def kernel(self, kernel: Kernel) -> list[str]:
        header = f"{self.value(kernel.level)} kernel {kernel.name}({', '.join(map(self.declaration, kernel.params))})"
        if kernel.outputs:
            header += f" -> {self.values(kernel.params[index] for index in kernel.outputs)}"
        lines = [f"scratch {self.declaration(buffer)}" for buffer in kernel.scratch]
        lines += [f"aligned {self.name(buffer)} = {size}" for buffer, size in kernel.alignments.items()]
        lines += [f"unaligned {self.name(buffer)}" for buffer in kernel.unaligned]
        lines += [line for launch in kernel.launches for line in self.launch(launch)]
        return [header + ":", *_indented(lines)]
