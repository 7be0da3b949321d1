"""Writing statements, launches and kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilecore.ir import visit
from tilecore.ir.expr import Buffer, Var
from tilecore.ir.kernel import Kernel, Launch
from tilecore.ir.stmt import Alloc, If, Jump, Let, Stmt, Store
from tilecore.ir.text import syntax
from tilecore.ir.text.spelling import Speller, word
from tilecore.ir.text.syntax import ANYTHING
from tilecore.ir.tiles import Parallel

__all__: list[str] = []


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines] or ["    pass"]


def _is_body(value: object) -> bool:
    return type(value) is tuple and all(isinstance(item, Stmt) for item in value)


class Writer(Speller):
    def __init__(self, locations: bool = False) -> None:
        super().__init__()
        self.locations = locations

    def text(self, value: Any) -> str:
        match value:
            case Kernel():
                return "\n".join(self.kernel(value))
            case Launch():
                return "\n".join(self.launch(value))
            case Stmt():
                return "\n".join(self.statement(value))
            case [Stmt(), *_]:
                return "\n".join(line for stmt in value for line in self.statement(stmt))
            case Buffer():
                return self.declaration(value)
        return self.value(value, syntax.OPERANDS)

    def located(self, lines: list[str], node: Stmt | Launch | Kernel) -> list[str]:
        if self.locations and node.loc:
            lines[0] += f"  @ {node.loc.file!r}:{node.loc.line}"
        return lines

    def block(self, header: str, body: Iterable[Stmt]) -> list[str]:
        return [header + ":", *_indented([line for stmt in body for line in self.statement(stmt)])]

    def statement(self, stmt: Stmt) -> list[str]:
        if not isinstance(stmt, Stmt):
            return [self.value(stmt, ANYTHING)]
        short = self.short_form(stmt) if type(stmt) in (Let, Alloc, Store, If, Jump, Parallel) else None
        return self.located(short or self.from_fields(stmt), stmt)

    def short_form(self, stmt: Stmt) -> list[str] | None:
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
                arguments = ", ".join([*map(self.expr, extents), *self.arguments(stmt, ("vars", "extents", "body"))])
                call = f"parallel({arguments})"
                return self.block(f"for {self.binders(variables)} in {call}" if variables else call, body)
        return None

    def from_fields(self, stmt: Stmt) -> list[str]:
        form = syntax.form_of(type(stmt))
        values = {name: getattr(stmt, name) for name in form.fields}
        bound = values[form.binder] if form.binder else None
        binds = bool(bound) and isinstance(bound, tuple) == form.binds_several
        main = form.body if form.body and _is_body(values[form.body]) else None
        others = [name for name, value in values.items() if name != main and _is_body(value) and value]
        arguments = ", ".join(self.arguments(stmt, (form.binder if binds else None, main), others))
        call = f"{syntax.verb_of(self.class_name(type(stmt)))}({arguments})"
        names = self.binders(visit.bound(stmt)) if binds else ""
        if main:
            lines = self.block(f"for {names} in {call}" if names else call, values[main])
        else:
            lines = [f"{names} = {call}" if names else call]
        return lines + [line for name in others for line in self.block(name, values[name])]

    def launch(self, launch: Launch) -> list[str]:
        tables: dict[str, Mapping[Buffer, Any]]
        tables = {"layout": launch.layouts, "swizzle": launch.swizzles, "offset": launch.placement}
        indices = f"blocks ({self.binders(launch.blocks)}), thread {self.binders([launch.thread])}"
        if launch.resident:
            indices += f", resident {self.binders([launch.resident])}"
        options = ", ".join(self.arguments(launch, syntax.LAUNCH_FIELDS_APART))
        header, *body = self.block(f"launch {word(launch.name)}({options}) as {indices}", launch.body)
        facts = [f"view {self.declaration(buffer)}" for buffer in visit.buffers(launch.body) if buffer.base]
        for label, table in tables.items():
            facts += [f"{label} {self.name(buffer)} = {self.value(fact, ANYTHING)}" for buffer, fact in table.items()]
        facts += [f"schedule {self.value(decision)}" for decision in launch.schedule.decisions]
        return self.located([header, *(_indented(facts) if facts else ()), *body], launch)

    def kernel(self, kernel: Kernel) -> list[str]:
        for param in kernel.params:  # they keep their names, whatever else has them
            self.name(param)
        level = str(kernel.level.name).lower()
        header = f"{level} kernel {word(kernel.name)}({', '.join(map(self.declaration, kernel.params))})"
        if kernel.outputs:
            header += f" -> {self.values(kernel.params[index] for index in kernel.outputs)}"
        lines = [f"scratch {self.declaration(buffer)}" for buffer in kernel.scratch]
        lines += [f"aligned {self.name(buffer)} = {size}" for buffer, size in kernel.alignments.items()]
        lines += [f"unaligned {self.name(buffer)}" for buffer in kernel.unaligned]
        lines += [f"in_place {self.values(pair)}" for pair in kernel.in_place]
        lines += [f"config {key!r} = {self.value(value, ANYTHING)}" for key, value in kernel.configs.items()]
        lines += [line for launch in kernel.launches for line in self.launch(launch)]
        lines += [f"note {self.value(note)}" for note in kernel.notes]
        lines += [f"history {self.value(kernel.history)}"] if kernel.history else []
        code = self.located([header + ":", *_indented([*self.undeclared(), *lines])], kernel)
        return [f"tilecore ir {syntax.VERSION}", *self.imports(), *code]

    def undeclared(self) -> Iterator[str]:
        """Declarations of the sizes, and of whatever else no statement binds or allocates."""
        while missing := [node for node in self.names if isinstance(node, Var | Buffer) and node not in self.declared]:
            yield from (f"declare {self.declaration(node)}" for node in missing)

    def imports(self) -> Iterator[str]:
        modules: dict[str, list[str]] = {}
        for cls, name in self.imported.items():
            text = name if name == cls.__qualname__ else f"{word(cls.__qualname__)} as {name}"
            modules.setdefault(cls.__module__, []).append(text)
        for module, names in sorted(modules.items()):
            yield f"from {'.'.join(map(word, module.split('.')))} import {', '.join(sorted(names))}"
