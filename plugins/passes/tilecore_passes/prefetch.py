"""Which loads may run ahead of the code that uses them, and the code that runs them there.

A load can run ahead if it fills a whole shared buffer, if that buffer is used only between such a load and the end of
the body that holds it, and if whether and what it loads can be worked out without the code that it overtakes.

    for k in pipelined(n):
        row = Rows[k]            # replayed with the load
        copy(A[row, 0], a)       # a span of `a` begins,
        gemm(a, b, c)            # and its first and last use are both here
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from tilecore.ir import (
    Address,
    Alloc,
    Assume,
    Atomic,
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    If,
    Jump,
    Let,
    Load,
    Parallel,
    Region,
    Scope,
    Stmt,
    Store,
    Var,
    While,
    build,
    visit,
)
from tilecore_passes.lifetimes import overwrites
from tilecore_passes.shared_memory import LINE_BYTES
from tilecore_passes.simplifying import prune
from tilecore_passes.uniformity import leaves_loop
from tilecore_passes.walking import Uses

#: Leads to a nested body: a statement's position and the number of one of its bodies, for each level.
Path = tuple[int, ...]


def nested(path: Path, at: int, stmt: Stmt) -> Iterator[tuple[Path, Body]]:
    return (((*path, at, number), body) for number, body in enumerate(visit.bodies(stmt)))


def positions(body: Body, path: Path = ()) -> Iterator[tuple[tuple[Path, int], Stmt]]:
    """Every statement, with the path to its body and its position there."""
    for at, stmt in enumerate(body):
        yield (path, at), stmt
        for inner_path, inner in nested(path, at, stmt):
            yield from positions(inner, inner_path)


def rewrite_bodies(body: Body, change: Callable[[Path, Body], Iterable[Stmt]], path: Path = ()) -> Body:
    """Rewrite each body, inner ones first, so that positions still hold when its turn comes."""

    def within(at: int, stmt: Stmt) -> Stmt:
        numbers = itertools.count()
        return visit.map_bodies(stmt, lambda inner: rewrite_bodies(inner, change, (*path, at, next(numbers))))

    return tuple(change(path, tuple(itertools.starmap(within, enumerate(body)))))


class Replay:
    """The part of some code that can be run apart from the rest. What cannot is *dark*.

    `hidden` variables are not known there. `is_stable` says which buffers, other than the locals that the code itself
    writes, may be read there. Those locals are replayed too if `with_locals`.
    """

    def __init__(
        self, body: Body, hidden: Iterable[Var], is_stable: Callable[[Buffer], bool], with_locals: bool
    ) -> None:
        self.body, self.is_stable, self._with_locals = body, is_stable, with_locals
        self._dark: set[Var | Buffer | Path] = set(hidden)
        known = None
        while known != (known := len(self._dark)):
            self._spread(body, (), ())

    def knows(self, expr: Expr) -> bool:
        roots = (load.buffer.root for load in visit.loads([expr]))
        return self._dark.isdisjoint(expr.free) and all(
            root not in self._dark and (root.scope is Scope.LOCAL or self.is_stable(root)) for root in roots
        )

    def reaches(self, path: Path) -> bool:
        """Whether it is known how often a body runs."""
        return path not in self._dark

    def _spread(self, body: Body, path: Path, loop: Path) -> None:
        for at, stmt in enumerate(body):
            dark = path in self._dark or not all(map(self.knows, visit.operands(stmt)))
            if dark or not isinstance(stmt, Let | For | Parallel):
                self._dark.update(visit.bound(stmt))
            if isinstance(stmt, Jump) and dark:
                self._dark.add(() if stmt.kind == "return" else loop)
            if isinstance(stmt, Parallel) or not visit.bodies(stmt):
                if dark or not (self._with_locals and isinstance(stmt, Store | Alloc)):
                    self._dark.update(root for root in Uses.of(stmt).written if root and root.scope is Scope.LOCAL)
                continue
            for inner_path, inner in nested(path, at, stmt):
                if dark or not isinstance(stmt, If | For | While):
                    self._dark.add(inner_path)
                self._spread(inner, inner_path, inner_path if isinstance(stmt, For | While) else loop)

    def around(self, placed: Mapping[tuple[Path, int], Body]) -> Body:
        """The given statements, each in the place of one of the code's, and only what they need of the rest."""
        needed: set[Buffer | None] = set()

        def keep(path: Path, body: Body) -> Iterator[Stmt]:
            for at, stmt in enumerate(body if self.reaches(path) else ()):
                if (path, at) in placed:
                    yield from placed[path, at]
                elif all(map(self.knows, visit.operands(stmt))) and self._is_needed(stmt, needed):
                    yield stmt

        while True:
            result = prune(rewrite_bodies(self.body, keep))
            read = {root for root in Uses.of(result).read if root and root.scope is Scope.LOCAL}
            if read <= needed:
                return result
            needed |= read

    @staticmethod
    def _is_needed(stmt: Stmt, locals_: set[Buffer | None]) -> bool:
        if isinstance(stmt, Store | Alloc):
            return stmt.buffer.root in locals_
        if isinstance(stmt, If | For | While):
            idle = (If, For, While, Let, Assume)
            leaves = [each for each in visit.walk(stmt) if not isinstance(each, idle)]
            return any(isinstance(stmt, If) or not isinstance(each, Jump) or each.kind == "return" for each in leaves)
        return isinstance(stmt, Let | Assume | Jump)


@attrs.frozen(eq=False)
class Span:
    """A load at position `at` of a body, and the statements there, `first` to `last`, that use what it loaded."""

    load: Copy | Parallel
    root: Buffer
    path: Path
    body: Body
    at: int
    first: int
    last: int
    #: Those of the innermost pipelined loop around it, if there is one.
    stages: int


def loaded_buffer(stmt: Stmt) -> Buffer | None:
    """The shared buffer that a statement fills, if it reads a tensor to do so and does nothing else."""
    if not isinstance(stmt, Copy | Parallel):
        return None
    if not all(isinstance(each, Copy | Parallel | Let | If | Store) for each in visit.walk(stmt)):
        return None
    uses = Uses.of(stmt)
    root = next(iter(uses.written)) if len(uses.written) == 1 else None
    if root is None or root.scope is not Scope.SHARED or not overwrites(stmt, root):
        return None
    return root if any(read and read.scope is Scope.GLOBAL for read in uses.read) else None


def _roots(stmt: Stmt) -> set[Buffer]:
    return {effect.region.buffer.root for effect in visit.effects(stmt) if effect.region}


def find_spans(replay: Replay) -> dict[Buffer, list[Span]]:
    """The spans of each buffer whose every use in the replayed code follows a load that can run ahead."""
    found: dict[Buffer, list[Span]] = {}
    operands = [operand for stmt in visit.walk(replay.body) for operand in visit.operands(stmt)]
    refused = {expr.buffer.root for expr in visit.subexpressions(operands) if isinstance(expr, Address)}

    def can_run_ahead(load: Stmt) -> bool:
        known = all(replay.knows(operand) for each in visit.walk(load) for operand in visit.operands(each))
        return known and (not isinstance(load, Copy) or replay.is_stable(load.src.buffer.root))

    def scan(body: Body, path: Path, stages: int, covered: set[Buffer]) -> None:
        loads = [loaded_buffer(stmt) if replay.reaches(path) else None for stmt in body]
        touched = [_roots(stmt) for stmt in body]
        covered = set(covered)
        outer = frozenset(covered)
        for at, (stmt, root) in enumerate(zip(body, loads, strict=True)):
            if root is not None and root not in outer:
                end = next((k for k in range(at + 1, len(body)) if loads[k] is root), len(body))
                users = [k for k in range(at + 1, end) if root in touched[k]]
                assert isinstance(stmt, Copy | Parallel)
                if users and can_run_ahead(stmt) and not _jumps(body[at : users[-1] + 1]):
                    found.setdefault(root, []).append(Span(stmt, root, path, body, at, users[0], users[-1], stages))
                    covered.add(root)
                else:
                    refused.add(root)
            control = isinstance(stmt, If | For | While)
            refused.update((_roots(visit.map_bodies(stmt, lambda _: ())) if control else touched[at]) - covered)
            for inner_path, inner in nested(path, at, stmt) if control else ():
                scan(inner, inner_path, stmt.stages if isinstance(stmt, For) and stmt.stages else stages, covered)

    scan(replay.body, (), 0, set())
    return {root: spans for root, spans in found.items() if root not in refused}


def _jumps(code: Body) -> bool:
    return leaves_loop(code) or any(jump.kind == "return" for jump in visit.find(code, Jump))


def pitch(root: Buffer) -> int:
    """The bytes from one version of a buffer to the next."""
    return -(-root.nbytes // LINE_BYTES) * LINE_BYTES


def versions(root: Buffer, stages: int, code: Body) -> dict[Buffer, Buffer]:
    """A buffer and its views, each with a new first axis that runs over the stages."""

    def staged(buffer: Buffer, base: Buffer | None) -> Buffer:
        dense = buffer.strides is None and buffer.nbytes == pitch(root)
        strides = None if dense else (build.const(pitch(root) * 8 // buffer.dtype.bits), *build.strides_of(buffer))
        return attrs.evolve(buffer, shape=(build.const(stages), *buffer.shape), strides=strides, base=base)

    new = staged(root, None)
    return {root: new} | {view: staged(view, new) for view in visit.buffers(code) if view.base is root}


def in_slot(stmt: Stmt, staged: Mapping[Buffer, Buffer], slot: Expr) -> Stmt:
    """The statement on one version of each staged buffer."""

    def read(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.buffer in staged:
            return Load(staged[expr.buffer], (slot, *expr.indices))
        return None

    def tile(value: Any) -> Any:
        if isinstance(value, Region) and value.buffer in staged:
            return Region(staged[value.buffer], (slot, *value.starts), tuple(a + 1 for a in value.axes), value.shape)
        return write(value) if isinstance(value, Stmt) else value

    def write(old: Stmt) -> Stmt:
        if isinstance(old, Store | Atomic) and old.buffer in staged:
            return attrs.evolve(old, buffer=staged[old.buffer], indices=(slot, *old.indices))
        fields = attrs.asdict(old, recurse=False)
        changed = {name: new for name, value in fields.items() if (new := tile(value)) is not value}
        return attrs.evolve(old, **changed) if changed else old

    return visit.rewrite((visit.rewrite_exprs(stmt, read),), write)[0] if staged else stmt
