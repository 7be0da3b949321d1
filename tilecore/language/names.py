"""A traced function's local names. Each has the meaning that it has in Python, or its use is refused.

The body runs once, so a name holds one value, while at run time its value could depend on the path taken.
That happens in two ways: it is read after a branch or loop that rebinds it, or a loop both reads the value that
it had on entry and rebinds it. Each binding records its block, and both cases are found from that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from tilecore import ir
from tilecore.errors import Loc, TileError
from tilecore.language import values
from tilecore.language.arrays import Array, Element, Slice, Variable, named_tile
from tilecore.language.builder import Block, Builder, Kind
from tilecore.language.snapshots import is_constant
from tilecore.language.tiles import Expression, Tile
from tilecore.language.values import Value

_INDEX_TYPES = ("bool", "handle", "int32", "int64", "uint32", "uint64")
_INDEX_SIZE = 64


@attrs.define(eq=False)
class _Binding:
    value: Any
    made_in: Block
    loc: Loc
    earlier: _Binding | None  # what the name holds where this binding did not run
    read_in: Block | None = None  # the outermost loop, entered since, that has read it
    readers: set[Block] = attrs.Factory(set)  # the blocks that have read it, within such loops
    is_alias: bool = False  # whether the value is a variable that an earlier statement made, as in `v = variables[0]`

    @property
    def block(self) -> Block:
        block = self.made_in
        while block.parent is not None and (block.is_dissolved or block.kind is Kind.LAUNCH):
            block = block.parent
        return block

    @property
    def is_hidden(self) -> bool:
        """What the `if` side of a branch binds is unseen by its `else`, unless a loop comes round again."""
        return any(block.otherwise and block.otherwise.is_open for block in self.block.outwards())


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Value) and isinstance(b, Value):
        return not isinstance(a, Element) and not isinstance(b, Element) and a._expr is b._expr and a._expr.pure
    if type(a) is type(b) and isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b)


def _varies(value: Any) -> bool:
    """Whether a value could differ from one run of its assignment to the next."""
    if isinstance(value, tuple | list):
        return any(map(_varies, value))
    if isinstance(value, Value):
        return not isinstance(value, Variable) and not isinstance(value._expr, ir.Const)
    return isinstance(value, Slice | Expression)


def _shadows(earlier: Any, value: Any) -> bool:
    """A number cannot stand where a buffer was read, so the next iteration of a loop can only mean the buffer.

    An element of an array can: it is also the corner of a tile.
    """
    is_corner = isinstance(value, Element) and bool(value.indices)
    return isinstance(earlier, Array) and isinstance(value, Value) and not is_corner


def _shorten_history(latest: _Binding) -> None:
    """Of three bindings in blocks that have ended, drop one that tells a reader nothing more.

    A name that each of many branches assigns would otherwise make tracing quadratic.
    """
    if not ((first := latest.earlier) and (second := first.earlier) and (third := second.earlier)):
        return
    ended = [binding for binding in (first, second, third) if not binding.block.is_open and not binding.is_hidden]
    around = {next(block for block in binding.block.outwards() if block.is_open) for binding in ended}
    if len(ended) == 3 and len(around) == 1:
        if _same(first.value, third.value) and not _same(second.value, third.value):
            latest.earlier = second
        else:
            first.earlier = third


def _refusal(name: str, rebound: Loc, where: str, value: Any) -> TileError:
    remedy = f"declare `{name} = T.alloc_var(dtype, init)` before the branch or loop"
    if isinstance(value, Expression) or (isinstance(value, Array) and value.follows_numpy):
        remedy = f"make it with T.zeros or T.full before the branch or loop, and write `{name}[:] = ...` there"
    return TileError(
        f"`{name}` is assigned at line {rebound.line}, {where}. A plain name cannot carry a value across run-time "
        f"control flow: {remedy}, or use another name"
    )


class Names:
    """The rewritten function reads and assigns its locals as `names["x"]`."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._bindings: dict[str, _Binding] = {}
        self._began = -1  # the builder's epoch when the current statement began

    def begin_statement(self, loc: Loc) -> None:
        self.builder.move_to(loc)
        self._began = self.builder.epoch

    def declares(self, value: Any) -> bool:
        """Whether a value is a variable that the current statement has made."""
        return isinstance(value, Variable) and value.epoch > self._began

    def _candidates(self, name: str) -> Iterator[_Binding]:
        """The bindings that may have run last, latest first. The final one may be sure to have run."""
        binding = self._bindings.get(name)
        while binding is not None:
            yield binding
            binding = None if binding.block.is_open else binding.earlier

    def _lookup(self, name: str) -> Any:
        latest = self._bindings.get(name)
        if latest is not None and latest.block is self.builder.block:
            return latest.value
        candidates = list(self._candidates(name))
        reaching = [b for b in candidates if not b.is_hidden]
        if not reaching:
            raise TileError(f"`{name}` is read before it is assigned")
        oldest = reaching[-1]
        loop = self.builder.outermost_loop(since=oldest.block)
        for binding in candidates:
            if (loop or binding in reaching) and not _same(binding.value, oldest.value):
                raise _refusal(name, binding.loc, "in a run-time branch or loop that has ended", binding.value)
            if loop:
                binding.read_in = loop
                binding.readers.add(self.builder.block)
        if not oldest.block.is_open and _varies(oldest.value):
            raise _refusal(name, oldest.loc, "in a run-time branch or loop that has ended", oldest.value)
        if not is_constant(oldest.value):
            self.builder.watch(oldest.value, name, oldest.block)
        return oldest.value

    def __getitem__(self, name: str) -> Any:
        value = self._lookup(name)
        return value.read() if isinstance(value, Variable) else value

    def __setitem__(self, name: str, value: Any) -> None:
        place = self._variable(name)
        if place is None or not values.is_scalar(value) or self.declares(value):
            self.bind(name, value)
        elif isinstance(value, Variable) and list(self._candidates(name))[-1].is_alias:
            self.bind(name, value)  # `v = variables[k]` in an unrolled loop moves on to the next one
        else:
            place.store(value)

    def __delitem__(self, name: str) -> None:
        self._lookup(name)
        del self._bindings[name]

    def _variable(self, name: str) -> Variable | None:
        """The variable that an assignment to the name stores into."""
        candidates = list(self._candidates(name))
        if candidates and candidates[-1].block.is_open:
            value = candidates[-1].value
            if isinstance(value, Variable) and value.array.is_live:
                return self._lookup(name)  # type: ignore[no-any-return]
        return None

    def bind(self, name: str, value: Any) -> None:
        """Give the name a new value, even if it stands for a variable."""
        value = self._settled(name, value)
        for binding in self._candidates(name):
            carried = binding.read_in and binding.read_in.is_open and not _shadows(binding.value, value)
            if carried and not _same(binding.value, value) and not self._is_read_no_more(binding):
                raise _refusal(name, self.builder.loc, "in a run-time loop that has read its earlier value", value)
        new = _Binding(value, self.builder.block, self.builder.loc, self._bindings.get(name))
        new.is_alias = isinstance(value, Variable) and not self.declares(value)
        while new.earlier is not None and new.block in new.earlier.block.outwards():
            new.earlier = new.earlier.earlier
        self._bindings[name] = new
        _shorten_history(new)

    def _is_read_no_more(self, binding: _Binding) -> bool:
        """Whether the branches prove that a loop which gets here has made its last read of a binding.

        Under `if k < n` it may read a name that it rebinds under the `else`.
        """
        from tilecore.ir.simplify import Facts

        builder, loop = self.builder, binding.read_in
        if loop is None or (counter := loop.counter) is None:
            return False

        def guard(block: Block) -> ir.Expr:
            tests = (each.condition for each in block.outwards() if each.condition.pure)
            return ir.build.all_of(t for t in tests if all(builder.is_older(var, loop) for var in t.free - {counter}))

        later = ir.Var("later", counter.dtype)
        facts = Facts().assuming(ir.build.le(counter, later)).assuming(guard(builder.block))
        readers = (block for block in binding.readers if loop in block.outwards())
        return all(facts.proves(ir.build.negate(ir.visit.substitute(guard(b), {counter: later}))) for b in readers)

    def _settled(self, name: str, value: Any) -> Any:
        """The value as a name holds it: computed once, by a `Let`, unless it is index arithmetic.

        Tracing itself has to see through that: `X[start : start + 64]` needs a constant length, and `T.make_tensor` the
        address of a buffer.
        """
        builder = self.builder
        if isinstance(value, Tile):
            value = named_tile(value, name)
        if isinstance(value, Array | Variable):
            builder.give_name((value if isinstance(value, Array) else value.array)._buffer, name)
            return value
        if not isinstance(value, Value):
            return value
        expr = value.expr
        builder.give_name(expr, name)
        if isinstance(expr, ir.Const) or (builder.open_launch is None and expr.pure):
            return value
        if isinstance(value, Element):
            return value.named(name)
        is_index = expr.pure and expr.dtype in _INDEX_TYPES and expr.size < _INDEX_SIZE
        if is_index or isinstance(expr, ir.Var):
            return value
        if isinstance(expr, ir.Address):
            return Value(ir.Address(expr.buffer, tuple(i if i.pure else builder.let(i, name) for i in expr.indices)))
        return value.named(name)
