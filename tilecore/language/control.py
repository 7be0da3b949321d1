"""Branches, loops and conditional expressions. Each runs in Python or is emitted, as its operands decide."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any, Literal

from tilecore import ir
from tilecore.errors import TileError
from tilecore.ir import build
from tilecore.ir.dtypes import BOOL
from tilecore.ir.formulas import Formula
from tilecore.language import values
from tilecore.language.arrays import Array, Slice
from tilecore.language.builder import Block, Kind, current, emit
from tilecore.language.loops import Loop
from tilecore.language.promotion import common_type, converted
from tilecore.language.tiles import Elements, Tile, mapped
from tilecore.language.values import Value

Thunk = Callable[[], Any]

_PLAIN_CONTAINERS = (tuple, list, range, collections.deque, Set, Mapping, ValuesView)


def run_time_test(given: Any) -> ir.Expr | None:
    """The condition, if it is not known while tracing."""
    if isinstance(given, Array | Slice):
        raise TileError(f"{given} is not a condition; index it, or compare it with None")
    if not isinstance(given, Value):
        return None
    test = values.condition(given)
    return None if isinstance(test, ir.Const) else test


class Branch:
    """An `if` statement: `then`, `otherwise` and `end` are called in turn, and say which sides to trace."""

    def __init__(self, given: Any) -> None:
        self._builder = current()
        self._loc = self._builder.loc
        self._test = run_time_test(given)
        self._holds = self._test is None and bool(given)
        self._blocks: list[Block] = []

    def _open(self, test: ir.Expr) -> None:
        self._blocks.append(self._builder.open(Kind.BRANCH))
        self._blocks[-1].condition = test

    def then(self) -> bool:
        if self._test is None:
            return self._holds
        self._open(self._test)
        return True

    def otherwise(self) -> bool:
        if self._test is None:
            return not self._holds
        self._builder.close(self._blocks[0])
        self._open(build.negate(self._test))
        self._blocks[0].otherwise = self._blocks[1]
        return True

    def end(self) -> None:
        if self._test is None:
            return
        otherwise, then = self._builder.close(self._blocks[1]), self._blocks[0].body
        if self._builder.open_launch and (then or otherwise):
            emit(ir.If(self._test, then, otherwise, loc=self._loc))


class Iteration:
    """A `for` or `while` statement. Iterating yields once for a run-time loop, and `end` follows."""

    def __init__(self) -> None:
        self._builder = current()
        self._home = self._builder.block  # the block that the body's own statements go to
        self._finish: Callable[[], None] | None = None
        self._loop: Block | None = None
        self._can_break = True
        self._items: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            self._builder.count_step()
            yield item

    def over(self, items: Any) -> Iteration:
        if isinstance(items, Loop) and self._builder.open_launch is None:
            items = items.unrolled()
        if isinstance(items, Loop):
            indices, self._finish = items.begin()
            self._items, self._can_break = [indices], items.can_break
            self._home = self._loop = self._builder.block
        else:
            self._items = items
        return self

    def during(self, test: Thunk) -> Iteration:
        self._items = self._repeat(test)
        return self

    def _repeat(self, evaluate: Thunk) -> Iterator[None]:
        builder, loc = self._builder, self._builder.loc
        while True:
            builder.loc = loc
            block = builder.open(Kind.LOOP)
            given = evaluate()
            test = build.TRUE if given is FOREVER else run_time_test(given)
            if test is not None:
                break
            builder.dissolve(block)
            if not given:
                return
            yield None
        if block.body:  # the test needs statements of its own, which must run before each iteration
            emit(ir.If(build.negate(test), (ir.Jump("break"),)))
            test = build.TRUE
        self._home = self._loop = block
        self._finish = lambda: emit(ir.While(test, builder.close(block), loc=loc))
        yield None

    def jump(self, kind: Literal["break", "continue"]) -> bool:
        """Trace a jump, and say whether Python should take it too."""
        certain = self._builder.block is self._home
        if self._loop is None:
            if not certain:
                raise TileError(f"`{kind}` under a run-time condition needs a run-time loop, such as T.serial")
        elif kind == "break" and not self._can_break:
            raise TileError("`break` cannot leave a T.Parallel or T.grid loop")
        elif kind == "break" or not certain:
            self._loop.continued |= kind == "continue"
            emit(ir.Jump(kind))
        return certain

    def require_unrolled(self) -> None:
        if self._loop is not None:
            raise TileError("a run-time loop cannot have an `else`")

    def end(self) -> None:
        if self._finish is not None:
            self._finish()


FOREVER = object()


def choose(given: Any, if_true: Thunk, if_false: Thunk, takes_tiles: bool = False) -> Any:
    """A conditional expression. Only the chosen side is evaluated, its statements included."""
    test = run_time_test(given)
    if test is None:
        chosen = if_true() if given else if_false()
        return values.of(chosen) if isinstance(given, Value) and type(chosen) is int else chosen
    builder, blocks = current(), []
    arms: list[tuple[Any, ir.Expr | None]] = []
    for arm in (if_true, if_false):
        blocks.append(builder.open(Kind.BRANCH))
        result = arm()
        value = result.read() if takes_tiles and isinstance(result, Elements) else values.operand(result)
        wide = result.wide if isinstance(result, Value) else None
        if wide is not None and blocks[-1].body:
            builder.require_visible(wide)  # what it needs of this block cannot be added once that has ended
        arms.append((value, wide))
        builder.close(blocks[-1])
    sides = [Value(value, wide) if isinstance(value, ir.Expr) else value for value, wide in arms]
    if any(isinstance(side, Formula) for side in sides):
        if any(block.stmts or any(isinstance(stmt, ir.Let) for stmt in block.body) for block in blocks):
            raise TileError("a side of this T.if_then_else does more than compute a tile; give it a name first")
        for stmt in (stmt for block in blocks for stmt in block.body):  # the temporaries of both sides are computed
            builder.insert(stmt, *builder.here)
        return mapped(values.select, test, *(Tile(side) if isinstance(side, Formula) else side for side in sides))
    if not any(block.body for block in blocks):
        return values.select(test, *sides)
    return _chosen_by_branch(test, blocks, sides)


def _chosen_by_branch(test: ir.Expr, blocks: list[Block], sides: list[Any]) -> Value:
    """Emit a branch whose sides, which have statements of their own, each store their value in one variable.

    A second variable takes their wide forms, if they have any. It is dead code unless the result is needed in 64 bits.
    """
    builder, dtype = current(), common_type(map(values.operand, sides))
    forms = [[converted(values.operand(side), dtype) for side in sides]]
    if wide := values.wide_forms(sides, dtype):
        builder.require_visible(*(form for form, block in zip(wide, blocks, strict=True) if not block.body))
        forms.append(wide)
    bodies, results = [block.body for block in blocks], []
    for form in forms:
        result = ir.Buffer("chosen", (), form[0].dtype, ir.Scope.LOCAL, loc=builder.loc)
        bodies = [(*body, ir.Store(result, (), value)) for body, value in zip(bodies, form, strict=True)]
        emit(ir.Alloc(result))
        results.append(ir.Load(result, ()))
    emit(ir.If(test, *bodies))
    return Value(results[0], builder.defer(results[1], "chosen", *builder.here) if wide else None)


def _connect(name: str, first: Any, rest: Thunk) -> Any:
    test = run_time_test(first)
    if test is None:
        return rest() if bool(first) == (name == "and") else first

    def second() -> Any:
        given = rest()
        return given if values.is_scalar(given) else bool(given)

    settled = name == "or" if first.dtype == BOOL else first
    result = choose(first, second, lambda: settled) if name == "and" else choose(first, lambda: settled, second)
    match result.expr:
        case ir.Op("select", (_, if_true, if_false)) if result.dtype == BOOL and first.dtype == BOOL:
            return Value(build.op(name, test, if_true if name == "and" else if_false))
    return result


def both(first: Any, *rest: Thunk) -> Any:
    return functools.reduce(functools.partial(_connect, "and"), rest, first)


def either(first: Any, *rest: Thunk) -> Any:
    return functools.reduce(functools.partial(_connect, "or"), rest, first)


def negation(given: Any) -> Any:
    test = run_time_test(given)
    return not given if test is None else Value(build.negate(test))


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
    """A chained comparison."""
    (link, evaluate), *rest = links
    right = evaluate()
    return both(link(left, right), lambda: chain(right, *rest)) if rest else link(left, right)


def contains(item: Any, container: Any) -> Any:
    """`item in container`. With run-time scalars on either side, it compares the item with each member."""
    if isinstance(container, range) and isinstance(item, Value) and item.dtype.is_integer and len(container) > 2:
        return _in_range(item, container)
    if isinstance(item, tuple | list) and isinstance(container, _PLAIN_CONTAINERS) and _holds_values((item, container)):
        return either(False, *(functools.partial(compare, "eq", item, member) for member in container))
    if not (isinstance(container, _PLAIN_CONTAINERS) or hasattr(container, "__dlpack__")) or not values.is_scalar(item):
        return item in container
    if not isinstance(item, Value) and not (isinstance(container, tuple | list) and any(map(_is_value, container))):
        return item in container
    unequal = (values.condition(item != member) for member in container)
    return ~functools.reduce(functools.partial(values.apply, "and"), unequal, Value(build.TRUE))


def _in_range(item: Value, members: range) -> Value:
    """Whether an integer is in a range, by comparisons with numbers that its type holds, so that nothing wraps."""
    (least, greatest), step = item.dtype.limits, abs(members.step)
    low, high = sorted((members[0], members[-1]))
    low, high = max(low, least + (low - least) % step), min(high, greatest)
    if low > high:
        return Value(build.FALSE)
    if step > greatest:
        return functools.reduce(lambda found, n: found | (item == n), range(low, high + 1, step), Value(build.FALSE))
    return (low <= item) & (item <= high) & (item % step == low % step)  # type: ignore[no-any-return]


def compare(name: str, left: Any, right: Any) -> Any:
    """The comparison `operator.<name>`. Tuples or lists of run-time values compare by their first unequal members."""
    operate = getattr(operator, name)
    are_alike = any(isinstance(left, kind) and isinstance(right, kind) for kind in (tuple, list))
    if not (are_alike and (_holds_values(left) or _holds_values(right))):
        return operate(left, right)
    if name == "ne":
        return negation(compare("eq", left, right))
    result = operate(len(left), len(right))
    for a, b in reversed(list(zip(left, right, strict=False))):
        equal = a is b or compare("eq", a, b)
        if run_time_test(equal) is None and equal:
            continue
        decided = False if name == "eq" else compare(name, a, b)
        result = (equal & result) | (negation(equal) & decided)
    return bool(result) if run_time_test(result) is None else result


def _holds_values(given: Any) -> bool:
    return isinstance(given, Value) or (isinstance(given, tuple | list) and any(map(_holds_values, given)))


def _is_value(given: Any) -> bool:
    return isinstance(given, Value)


def check(given: Any, message: Thunk) -> None:
    """An `assert` statement."""
    test = run_time_test(given)
    if test is not None:
        emit(ir.Assert(test, str(message() or "assertion failed")))
    elif not given:
        raise AssertionError(message() or f"at {current().loc.quote()}")


class If:
    """`with T.If(c):` encloses `with T.Then():` and, optionally, `with T.Else():`."""

    def __init__(self, condition: Any) -> None:
        self._test = values.condition(condition)
        self._sides: dict[str, Block] = {}

    def __enter__(self) -> None:
        self._block = current().open(Kind.BRANCH, runs_once=True)
        current().launch.memory[self._block] = self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            if current().close(self._block) or "then" not in self._sides:
                raise TileError("`with T.If(...)` must hold `with T.Then():`, perhaps `with T.Else():`, and no more")
            otherwise = self._sides["else"].body if "else" in self._sides else ()
            emit(ir.If(self._test, self._sides["then"].body, otherwise))

    @classmethod
    @contextlib.contextmanager
    def _side(cls, name: str) -> Iterator[None]:
        builder = current()
        owner = builder.launch.memory.get(builder.block)
        if not isinstance(owner, If) or name in owner._sides:
            raise TileError("T.Then and T.Else stand directly inside `with T.If(...)`, once each")
        block = owner._sides[name] = builder.open(Kind.BRANCH, runs_once=True)
        if name == "else" and "then" in owner._sides:
            owner._sides["then"].otherwise = block
        yield
        builder.close(block)


def Then() -> contextlib.AbstractContextManager[None]:
    """The side of a `T.If` that runs where its condition holds."""
    return If._side("then")


def Else() -> contextlib.AbstractContextManager[None]:
    """The side of a `T.If` that runs where its condition fails."""
    return If._side("else")


def loop_break() -> None:
    """Leave the innermost run-time loop."""
    loop = next((block for block in current().block.outwards() if block.is_loop), None)
    if loop is None or loop.kind is Kind.PARALLEL:
        raise TileError("T.loop_break needs a serial loop around it")
    emit(ir.Jump("break"))
