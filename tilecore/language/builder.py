"""The state of a trace: the open blocks, and the statements gathered in them."""

from __future__ import annotations

import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs

from tilecore import forking, ir
from tilecore.errors import Loc, TileError
from tilecore.ir import build, visit
from tilecore.ir.bounds import Bounds
from tilecore.language import limits, overlaps
from tilecore.language.equalities import Equalities
from tilecore.language.side_effects import Watch, Watcher

_USE_A_LOOP = "write a run-time loop, with `range` or T.serial"


class ReachedLaunch(Exception):
    """Ends the first run of an eager function, which is after the signature alone."""


class Kind(enum.Enum):
    HOST = enum.auto()
    LAUNCH = enum.auto()
    BRANCH = enum.auto()
    LOOP = enum.auto()
    PARALLEL = enum.auto()


@attrs.define(eq=False)
class Block:
    """A body under construction."""

    kind: Kind
    parent: Block | None
    stmts: list[ir.Stmt] = attrs.Factory(list)
    #: Snapshots found to be needed only later, by the position in `stmts` that they precede.
    snapshots: dict[int, list[ir.Stmt]] = attrs.Factory(dict)
    is_open: bool = True
    is_dissolved: bool = False  # into its parent
    condition: ir.Expr = build.TRUE  # of a branch
    otherwise: Block | None = None  # of a branch: its `else`
    counter: ir.Var | None = None  # of a loop that counts up, one iteration after another
    continued: bool = False  # of a loop: whether it holds a `continue`
    watch: Watch | None = None  # of a block that Python would run any number of times but once

    @property
    def body(self) -> ir.Body:
        body: list[ir.Stmt] = []
        for position in range(len(self.stmts) + 1):
            body += self.snapshots.get(position, ())
            body += self.stmts[position : position + 1]
        return tuple(body)

    @property
    def is_loop(self) -> bool:
        return self.kind in (Kind.LOOP, Kind.PARALLEL)

    def outwards(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent


#: A block, the number of its statements that come before, and the line.
Position = tuple[Block, int, Loc]


@attrs.define(eq=False)
class OpenLaunch:
    """A `T.Kernel` block that is being traced. `header` is the launch so far, without its body."""

    header: ir.Launch
    thread_shape: tuple[int, ...]
    #: Rewrites that annotations ask for. They see the whole body, wherever in it the annotation stands.
    finishers: list[Callable[[ir.Body], ir.Body]] = attrs.Factory(list)
    #: Every reducer's combiner, and those of the reducers that are being accumulated into just now.
    combiners: dict[ir.Buffer, str] = attrs.Factory(dict)
    reducers: dict[ir.Buffer, str] = attrs.Factory(dict)
    on_chip_bytes: int = 0
    #: The tensors that `T.make_tensor` has made from addresses.
    made: set[ir.Buffer] = attrs.Factory(set)
    #: What each tensor's short slices are padded with. It is None once one thread's copy has taken that to be zero.
    paddings: dict[ir.Buffer, ir.Expr | None] = attrs.Factory(dict)
    #: The temporaries of tile expressions, which nothing else may write, and the block that computes each.
    frozen: dict[ir.Buffer, Block] = attrs.Factory(dict)
    #: For a temporary that stands in for a view or a computed tile, what stores it there again.
    stand_ins: dict[ir.Buffer, Callable[[], None]] = attrs.Factory(dict)
    #: What intrinsics remember from one call to the next, each under a key of its own.
    memory: dict[object, Any] = attrs.Factory(dict)

    def update(self, **fields: Any) -> None:
        self.header = attrs.evolve(self.header, **fields)


class _Deferred(NamedTuple):
    """A `Let` that is put in its place only once its variable is used."""

    number: int  # it may use those with lower numbers
    let: ir.Let
    block: Block
    position: int


class Builder:
    """Gathers one function's launches."""

    def __init__(self, name: str, loc: Loc) -> None:
        self.name = name
        self.loc = self.origin = loc
        self.root = self.block = Block(Kind.HOST, None)
        self.open_launch: OpenLaunch | None = None
        self.launches: list[ir.Launch] = []
        self.params: dict[str, ir.Buffer | ir.Var] = {}
        self.outputs: list[ir.Buffer] = []
        self.scratch: list[ir.Buffer] = []
        self.sources: list[str] = []
        self.configs: dict[str, object] = {}
        #: The values of `T.const` sizes; None in the first run of an eager function, which gathers them in `sought`.
        self.constants: dict[str, int] | None = {}
        self.sought: dict[str, ir.Var] = {}
        #: Rises whenever memory may have changed, so a load is good for as long as this stands still.
        self.epoch = 0
        self.macro_depth = 0
        self._homes: dict[ir.Var, Block] = {}
        self._unnamed: set[ir.Var | ir.Buffer] = set()
        self._statements = self._steps = self._operations = 0
        #: The ranges of the integer variables, which tell where 32 bits are enough.
        self.bounds = Bounds()
        self.equalities = Equalities()
        #: The Python function that is being traced: the kernel, or a macro.
        self.function: Any = None
        #: An error that the program may have caught, although Python itself would have raised none.
        self.refusal: TileError | None = None
        self._watcher = Watcher()
        self._deferred: dict[ir.Var, _Deferred] = {}

    @property
    def launch(self) -> OpenLaunch:
        if self.open_launch is None:
            raise TileError("this must stand inside a `with T.Kernel(...)` block")
        return self.open_launch

    @property
    def in_parallel(self) -> bool:
        return any(block.kind is Kind.PARALLEL for block in self.block.outwards())

    def outermost_loop(self, since: Block) -> Block | None:
        """The outermost of the open loops that were entered after a block was."""
        before = set(since.outwards())
        loops = [block for block in self.block.outwards() if block.is_loop and block not in before]
        return loops[-1] if loops else None

    def open(self, kind: Kind, runs_once: bool = False) -> Block:
        """Begin a body. `runs_once` says that plain Python, too, would run its text exactly once."""
        self.move_to(self.loc)
        self.block = Block(kind, self.block, watch=None if runs_once or kind is Kind.LAUNCH else Watch())
        if sum(1 for _ in self.block.outwards()) > limits.MAX_NESTING:
            raise TileError(f"run-time branches and loops are nested more than {limits.MAX_NESTING} deep")
        self.epoch += kind is not Kind.BRANCH
        if kind is not Kind.BRANCH:
            self.equalities.forget_variables()
        self.watch(self.function, None, self.root)
        return self.block

    def close(self, block: Block) -> ir.Body:
        if block is not self.block or block.parent is None:
            raise TileError("a run-time branch or loop was left by an exception, so its end is unknown")
        self.move_to(self.loc)
        if block.watch:
            block.watch.require_unchanged(self.loc)
        block.is_open, self.block = False, block.parent
        self.equalities.forget_variables()
        return block.body

    def dissolve(self, block: Block) -> None:
        """Close a block that has turned out to need no run-time control, and give its statements to its parent."""
        block.watch, block.is_dissolved = None, True
        for stmt in self.close(block):
            self.emit(stmt)

    def move_to(self, loc: Loc) -> None:
        """Go on to the next statement."""
        if self.refusal:
            raise self.refusal
        if self.block.watch:
            self.block.watch.note_changes(self.loc)
        self.loc = loc

    def watch(self, value: Any, name: str | None, home: Block) -> None:
        """Have the run-time blocks that were entered since `home` require that an object stays as it is."""
        older = set(home.outwards())
        watches = [block.watch for block in self.block.outwards() if block.watch and block not in older]
        self._watcher.watch(watches, self.function, value, name, self.loc)

    def count_to(self, var: ir.Var, extent: ir.Expr) -> None:
        """Declare a variable that counts from zero to below `extent`."""
        self.declare(var)
        self.bounds.ranges[var] = (0, min(max(self.bounds.range(extent)[1] - 1, 0), var.dtype.limits[1]))

    def declare(self, *variables: ir.Var, block: Block | None = None) -> None:
        """Make variables visible for the rest of a block."""
        self._homes.update(dict.fromkeys(variables, block or self.block))

    def is_older(self, var: ir.Var, block: Block) -> bool:
        """Whether a variable was bound before a block was entered."""
        return var in self._homes and block not in self._homes[var].outwards()

    def fresh(self, hint: str, dtype: ir.DType) -> ir.Var:
        """A variable that takes the first name that the program gives it."""
        var = ir.Var(hint, dtype)
        self.await_name(var)
        return var

    def await_name(self, node: ir.Var | ir.Buffer) -> None:
        self._unnamed.add(node)

    def give_name(self, node: ir.Expr | ir.Buffer, name: str) -> None:
        if node in self._unnamed:
            self._unnamed.remove(node)
            object.__setattr__(node, "name", name)  # nobody outside the trace has seen the node yet

    def require_visible(self, *exprs: ir.Expr) -> None:
        hidden = [var for expr in exprs for var in expr.free if var not in self._homes or not self._homes[var].is_open]
        if hidden and self._place_deferred(hidden):
            return self.require_visible(*exprs)
        if not hidden:
            return None
        var = min(hidden, key=lambda var: var.name)
        if var in self._homes:
            raise TileError(
                f"`{var.name}` belongs to a run-time loop, branch or T.Kernel that has ended; "
                "carry the value out in a variable made by T.alloc_var"
            )
        raise TileError(f"`{var.name}` has no value here: a dynamic size must appear in a parameter's shape or strides")

    def _place_deferred(self, variables: list[ir.Var]) -> bool:
        """Put in their places the deferred bindings that these variables need, and say whether there were any."""
        needed, pending = [], list(variables)
        while pending:
            if entry := self._deferred.pop(pending.pop(), None):
                needed.append(entry)
                pending += entry.let.value.free
        for _, let, block, position in sorted(needed, key=lambda entry: entry.number):
            self._place(let, block, position)
        return bool(needed)

    def require_host(self, what: str, *exprs: ir.Expr) -> None:
        """Refuse values that the host cannot work out before it launches."""
        self.require_visible(*exprs)
        if any(not expr.pure or any(self._homes[var] is not self.root for var in expr.free) for expr in exprs):
            raise TileError(f"{what} may depend on sizes and scalar parameters, but not on what a kernel reads")

    def require_final(self, exprs: list[ir.Expr], loc: Loc) -> None:
        reducers = self.open_launch.reducers if self.open_launch else {}
        for load in visit.loads(exprs) if reducers else ():
            if load.buffer in reducers:
                raise TileError(f"the reducer `{load.buffer.name}` is read before T.finalize_reducer", loc)

    def emit(self, stmt: ir.Stmt) -> None:
        """Append a statement, which takes the current line if it has none."""
        if self.open_launch is None and not isinstance(stmt, ir.Assume | ir.Assert):
            raise TileError("this must stand inside a `with T.Kernel(...)` block")
        if stmt.collective and not visit.bodies(stmt):
            stmt = self.with_operands_read(stmt, overlaps.overwritten_operands(stmt, self.launch.made))
        operands, write_backs = visit.operands(stmt), self._written_stand_ins(stmt)
        self.require_visible(*operands)
        if not visit.bodies(stmt):  # a branch's or a loop's operands were read before its body
            self.require_final(operands, self.loc)
            self.require_writable(stmt)
        self._count_statement()
        self.block.stmts += visit.as_body(stmt, ir.Stmt(loc=self.loc))
        if not visit.bodies(stmt):
            self.declare(*(var for var in visit.bound(stmt) if var not in self._homes))
        self.epoch += not isinstance(stmt, ir.Let | ir.Assume)
        self.equalities.note(stmt)
        for write_back in write_backs:
            write_back()

    def _written_stand_ins(self, stmt: ir.Stmt) -> list[Callable[[], None]]:
        """Let a tile operation write to the temporaries that stand in for its operands."""
        if not isinstance(stmt, ir.Composite | ir.Gemm | ir.Reduce | ir.Scan) or not self.launch.stand_ins:
            return []
        written = (each.region.buffer for each in stmt.effects() if each.region and each.mode is not ir.Mode.READ)
        found = [buffer for buffer in dict.fromkeys(written) if buffer in self.launch.stand_ins]
        for buffer in found:
            self.launch.frozen.pop(buffer, None)
        return [self.launch.stand_ins[buffer] for buffer in found]

    def require_writable(self, *stmts: ir.Stmt) -> None:
        frozen = self.open_launch.frozen if self.open_launch else ()
        for effect in (effect for stmt in stmts for effect in stmt.effects()) if frozen else ():
            if effect.mode is not ir.Mode.READ and effect.region and effect.region.buffer.root in frozen:
                raise TileError("this would write to a computed tile, which has no place; give a buffer or a slice")

    def insert(self, stmt: ir.Stmt, block: Block, position: int, loc: Loc) -> None:
        """Put a statement that writes only temporaries at a position that the trace has reached, or passed."""
        self._count_statement()
        block.snapshots.setdefault(position, []).extend(visit.as_body(stmt, ir.Stmt(loc=loc)))

    def with_operands_read(self, stmt: ir.Stmt, operands: Iterable[ir.Expr]) -> Any:
        """The statement with these of its operands read here, once each."""
        names = {operand: self.let(operand, "operand") for operand in dict.fromkeys(operands)}
        return visit.map_operands(stmt, lambda operand: names.get(operand, operand)) if names else stmt

    def snapshot(self, expr: ir.Expr, name: str, block: Block, position: int, loc: Loc) -> ir.Var:
        """Bind an expression's value at a position that the trace has reached, or passed."""
        if not block.is_open:
            raise TileError(
                "this value was read in a run-time loop or branch that has ended; "
                "carry it out in a variable made by T.alloc_var"
            )
        if self.open_launch is None or not any(outer.kind is Kind.LAUNCH for outer in block.outwards()):
            raise TileError("a tensor's elements can be read only inside a `with T.Kernel(...)` block", loc)
        self.require_final([expr], loc)
        self.require_visible(expr)
        let = ir.Let(ir.Var(name, expr.dtype), expr, loc=loc)
        if block is self.block and position == len(block.stmts):
            self.equalities.note(let)
        return self._place(let, block, position)

    def defer(self, expr: ir.Expr, name: str, block: Block, position: int, loc: Loc) -> ir.Var:
        """As `snapshot`, but the binding is left out unless something uses the variable."""
        var = ir.Var(name, expr.dtype)
        self._deferred[var] = _Deferred(self._statements, ir.Let(var, expr, loc=loc), block, position)
        return var

    def _place(self, let: ir.Let, block: Block, position: int) -> ir.Var:
        self._count_statement()
        block.snapshots.setdefault(position, []).append(let)
        self.declare(let.var, block=block)
        if let.var.dtype.is_integer and self.bounds.cannot_overflow(let.value):
            self.bounds.ranges[let.var] = self.bounds.range(let.value)
        return let.var

    @property
    def here(self) -> Position:
        return self.block, len(self.block.stmts), self.loc

    def let(self, expr: ir.Expr, name: str) -> ir.Var:
        return self.snapshot(expr, name, *self.here)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > limits.MAX_STEPS:
            raise TileError(f"trace-time loops ran more than {limits.MAX_STEPS} times; {_USE_A_LOOP}")

    def count_operation(self) -> None:
        self._operations += 1
        if self._operations > limits.MAX_OPERATIONS:
            raise TileError(f"the function unrolls to more than {limits.MAX_OPERATIONS} operations; {_USE_A_LOOP}")

    def _count_statement(self) -> None:
        self._statements += 1
        if self._statements > limits.MAX_STATEMENTS:
            raise TileError(f"the function unrolls to more than {limits.MAX_STATEMENTS} statements; {_USE_A_LOOP}")


_CURRENT: contextvars.ContextVar[Builder | None] = contextvars.ContextVar("builder", default=None)

active = _CURRENT.get


def current() -> Builder:
    builder = _CURRENT.get()
    if builder is None:
        raise TileError("this can be used only while a kernel is traced, under @T.prim_func or @tilecore.jit")
    return builder


def emit(stmt: ir.Stmt) -> None:
    """Append a statement to the kernel that is being traced."""
    current().emit(stmt)


@contextlib.contextmanager
def tracing(builder: Builder) -> Iterator[None]:
    """Direct the language to a builder, and give each mistake the line that was being traced."""
    token = _CURRENT.set(builder)
    try:
        with forking.postponed():  # tracing imports modules as it needs them
            yield
    except TileError as error:
        error.loc = error.loc or builder.loc
        error.args = (error.message, error.loc)
        raise
    except (TypeError, NameError, AttributeError, LookupError, ArithmeticError) as error:
        raise TileError(f"{type(error).__name__}: {error}", builder.loc) from error
    except RecursionError:
        raise TileError("expressions, statements or calls are nested too deeply to trace", builder.loc) from None
    finally:
        _CURRENT.reset(token)
