"""The one traversal. It goes by attrs fields, so it serves a plugin's statements too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from tilecore.ir import build
from tilecore.ir.expr import Address, Buffer, Expr, Load, Node, Op, Var
from tilecore.ir.kernel import Kernel, Launch
from tilecore.ir.schedule import Async
from tilecore.ir.stmt import Body, Effect, Mode, Stmt, Timing

__all__ = [
    "Replacement", "Rule", "S", "T", "as_body", "bodies", "bound", "buffers", "duplicate", "effects", "expanded",
    "find", "free_vars", "loads", "map_bodies", "map_launch_bodies", "map_launches", "map_operands", "memoised",
    "operands", "own_effects", "rewrite", "rewrite_exprs", "subexpressions", "substitute", "walk", "with_operands",
]  # fmt: skip

T = TypeVar("T")
S = TypeVar("S", bound=Stmt)
Replacement = Stmt | Iterable[Stmt] | None
Rule = Callable[[Stmt], Replacement]


@functools.cache
def _field_names(cls: type, binding: bool = False) -> tuple[str, ...]:
    fields = attrs.fields(cls)
    return tuple(f.name for f in fields if f.name != "loc" and f.metadata.get("binding", False) == binding)


_fields: Callable[..., tuple[str, ...]] = _field_names  # mypy doubts that an attrs class can be hashed


def _is_body(value: object) -> bool:
    return type(value) is tuple and bool(value) and isinstance(value[0], Stmt)


def _is_compound(value: object) -> bool:
    """Whether a value is a node made of parts, rather than one that compares by identity."""
    return isinstance(value, Node) and type(value).__eq__ is not object.__eq__


def memoised(compute: Callable[[Stmt], T]) -> Callable[[Stmt], T]:
    """Decorates a function of a statement, so that each statement keeps its answer. That must be immutable."""

    @functools.wraps(compute)
    def lookup(stmt: Stmt) -> T:
        answer: T | None = stmt._memo.get(compute)
        if answer is None:
            answer = stmt._memo[compute] = compute(stmt)
        return answer

    return lookup


@memoised
def _bodies(stmt: Stmt) -> tuple[Body, ...]:
    return tuple(value for name in _fields(type(stmt)) if _is_body(value := getattr(stmt, name)))


def bodies(stmt: Stmt) -> list[Body]:
    """The statement's nested bodies, leaving out empty ones."""
    return list(_bodies(stmt))


def bound(stmt: Stmt) -> list[Var]:
    """The variables that a statement binds: for its bodies if it has any, else for what follows it."""
    values = [getattr(stmt, name) for name in _fields(type(stmt), True)]
    return [var for value in values if value for var in (value if isinstance(value, tuple) else (value,))]


def walk(code: Stmt | Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, each before those within it."""
    stack = [code] if isinstance(code, Stmt) else list(code)[::-1]
    while stack:
        stmt = stack.pop()
        yield stmt
        for body in reversed(_bodies(stmt)):
            stack.extend(reversed(body))


def find(code: Stmt | Iterable[Stmt], kind: type[S]) -> list[S]:
    return [stmt for stmt in walk(code) if isinstance(stmt, kind)]


def _leaves(value: Any, found: list[Any]) -> list[Any]:
    if isinstance(value, Expr | Buffer):
        found.append(value)
    elif type(value) is tuple:
        if not _is_body(value):
            for item in value:
                _leaves(item, found)
    elif _is_compound(value):
        for name in _fields(type(value)):
            _leaves(getattr(value, name), found)
    return found


@memoised
def _own_leaves(stmt: Stmt) -> tuple[Expr | Buffer, ...]:
    return tuple(_leaves(stmt, []))


def operands(stmt: Stmt) -> list[Expr]:
    """The expressions that a statement itself evaluates."""
    return [leaf for leaf in _own_leaves(stmt) if isinstance(leaf, Expr)]


def _gather(expr: Expr, within: Callable[[Expr], bool], seen: dict[Expr, None]) -> None:
    if expr not in seen and within(expr):
        for operand in expr.operands:
            _gather(operand, within, seen)
        seen[expr] = None


def subexpressions(roots: Iterable[Expr], within: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Each distinct expression under `roots`, operands first, passing over any that fail `within`."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _gather(root, within, seen)
    return list(seen)


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in subexpressions(roots, lambda e: not e.pure) if isinstance(expr, Load)]


def free_vars(code: Stmt | Iterable[Stmt]) -> set[Var]:
    """The variables that the code uses and does not bind."""
    stmts = list(walk(code))
    used = {var for stmt in stmts for expr in operands(stmt) for var in expr.free}
    return used.difference(var for stmt in stmts for var in bound(stmt))


def buffers(code: Stmt | Iterable[Stmt]) -> list[Buffer]:
    """The buffers that the code names, views included, in order of appearance."""
    found: dict[Buffer, None] = {}
    for stmt in walk(code):
        leaves = _own_leaves(stmt)
        inner = subexpressions(leaf for leaf in leaves if isinstance(leaf, Expr))
        found.update((leaf, None) for leaf in leaves if isinstance(leaf, Buffer))
        found.update((expr.buffer, None) for expr in inner if isinstance(expr, Load | Address))
    return list(found)


@memoised
def _own_effects(stmt: Stmt) -> tuple[Effect, ...]:
    read = [Effect(Mode.READ, build.point(load.buffer, load.indices)) for load in loads(operands(stmt))]
    return (*read, *stmt.effects())


def own_effects(stmt: Stmt) -> list[Effect]:
    """A statement's loads and declared effects, without those of the statements within it."""
    return list(_own_effects(stmt))


def effects(code: Stmt | Iterable[Stmt]) -> list[Effect]:
    """All that the code may read and write. The regions may mention variables bound within it."""
    found: list[Effect] = []
    for stmt in (code,) if isinstance(code, Stmt) else code:
        inner = [effect for body in bodies(stmt) for effect in effects(body)]
        if isinstance(stmt, Async):
            inner = [attrs.evolve(effect, timing=Timing.BEGINS) for effect in inner]
        found += own_effects(stmt) + inner
    return found


def _map_parts(value: Any, leaf: Callable[[Any], Any], deep: bool) -> Any:
    if isinstance(value, Expr | Buffer):
        return leaf(value)
    if type(value) is tuple:
        if not deep and _is_body(value):
            return value
        items = tuple(_map_parts(item, leaf, deep) for item in value)
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if _is_compound(value):
        parts = {name: getattr(value, name) for name in _fields(type(value))}
        changed = {name: new for name, old in parts.items() if (new := _map_parts(old, leaf, deep)) is not old}
        return attrs.evolve(value, **changed) if changed else value
    return value


def map_operands(stmt: S, change: Callable[[Expr], Expr]) -> S:
    """Replace each of the statement's `operands`."""
    result: S = _map_parts(stmt, lambda leaf: change(leaf) if isinstance(leaf, Expr) else leaf, deep=False)
    return result


def with_operands(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == expr.operands:
        return expr
    if isinstance(expr, Op):
        return build.make(expr.name, args, expr.dtype)
    assert isinstance(expr, Load | Address)
    return type(expr)(expr.buffer, args)


_Leaf = Callable[[Any], Any]


class _Once(dict[Any, Any]):
    """Maps each leaf once. `step` takes a leaf, and this mapping for the leaves within it.

    A nested function that calls itself would be a reference cycle, and a compile makes thousands of these.
    """

    def __init__(self, step: Callable[[Any, _Leaf], Any]) -> None:
        self.step = step

    def __missing__(self, old: Any) -> Any:
        new = self[old] = self.step(old, self.__getitem__)
        return new


def rewrite_exprs(node: T, rule: Callable[[Expr], Expr | None]) -> T:
    """Rewrite every expression in any IR value, operands first. The rule returns None to decline."""

    def step(old: Any, leaf: _Leaf) -> Any:
        if isinstance(old, Buffer):
            return old
        new = with_operands(old, tuple(map(leaf, old.operands)))
        return rule(new) or new

    result: T = _map_parts(node, _Once(step).__getitem__, deep=True)
    return result


def substitute(node: T, replacements: Mapping[Any, Any]) -> T:
    """Replace uses of expressions by expressions, and of buffers by buffers, in any IR value."""
    only_vars = all(isinstance(key, Var) for key in replacements)

    def step(old: Any, leaf: _Leaf) -> Any:
        if old in replacements:
            return replacements[old]
        if isinstance(old, Buffer) or (only_vars and old.free.isdisjoint(replacements)):
            return old
        args = tuple(map(leaf, old.operands))
        if isinstance(old, Load | Address):
            return type(old)(leaf(old.buffer), args)
        return with_operands(old, args)

    result: T = _map_parts(node, _Once(step).__getitem__, deep=True) if replacements else node
    return result


def map_bodies(stmt: S, change: Callable[[Body], Iterable[Stmt]]) -> S:
    """Replace each of the statement's `bodies`."""
    if not _bodies(stmt):
        return stmt
    changed: dict[str, Any] = {}
    for name in _fields(type(stmt)):
        if _is_body(old := getattr(stmt, name)):
            new = tuple(change(old))
            if len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True)):
                changed[name] = new
    return attrs.evolve(stmt, **changed) if changed else stmt


def _located(stmt: Stmt, like: Stmt) -> Stmt:
    if stmt.loc is not None or like.loc is None:
        return stmt
    return attrs.evolve(map_bodies(stmt, lambda body: (_located(inner, like) for inner in body)), loc=like.loc)


def as_body(replacement: Replacement, old: Stmt) -> Body:
    """What a rule's answer puts in the place of `old`. Statements with no location take that of `old`."""
    if replacement is None:
        return (old,)
    return tuple(_located(new, old) for new in ((replacement,) if isinstance(replacement, Stmt) else replacement))


def rewrite(body: Body, rule: Rule) -> Body:
    """Rewrite every statement, inner ones first. The rule returns statements, or None to decline."""
    result: list[Stmt] = []
    for old in body:
        stmt = map_bodies(old, lambda inner: rewrite(inner, rule))
        result += as_body(rule(stmt), stmt)
    return tuple(result)


def expanded(body: Body, is_known: Callable[[Stmt], bool]) -> Body:
    """Replace each statement that is not known by its expansion, as far as expansions go."""

    def rule(stmt: Stmt) -> Body | None:
        simpler = None if is_known(stmt) else stmt.expand()
        return None if simpler is None else expanded(as_body(simpler, stmt), is_known)

    return rewrite(body, rule)


def duplicate(body: Body) -> Body:
    """A copy that binds fresh variables, and so may stand beside the original."""
    fresh = {var: Var(var.name, var.dtype) for stmt in walk(body) for var in bound(stmt)}

    def rebind(stmt: Stmt) -> Stmt:
        fields = {name: substitute(getattr(stmt, name), fresh) for name in _fields(type(stmt), True)}
        return attrs.evolve(stmt, **fields) if fields else stmt

    return rewrite(substitute(body, fresh), rebind) if fresh else body


def map_launches(kernel: Kernel, change: Callable[[Launch], Launch]) -> Kernel:
    launches = tuple(map(change, kernel.launches))
    unchanged = all(new is old for new, old in zip(launches, kernel.launches, strict=True))
    return kernel if unchanged else attrs.evolve(kernel, launches=launches)


def map_launch_bodies(kernel: Kernel, change: Callable[[Launch], Body]) -> Kernel:
    def update(launch: Launch) -> Launch:
        body = change(launch)
        return launch if body == launch.body else attrs.evolve(launch, body=body)

    return map_launches(kernel, update)
