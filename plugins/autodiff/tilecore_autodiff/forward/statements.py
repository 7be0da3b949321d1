"""What the lifter needs to know of shuffles, of views, and of tile statements that have no step of their own."""

from __future__ import annotations

import functools
from collections.abc import Set

import attrs

from tilecore import ir
from tilecore.analysis import Footprint
from tilecore.ir import WARP, Body, Buffer, Expr, Region, Stmt, Var, build, elements, visit
from tilecore.ir.dtypes import DTYPES, INT32
from tilecore.ir.lines import Position, loop, replaced, scratch
from tilecore_autodiff.errors import NotDifferentiableError


def source_thread(stmt: ir.Shuffle, launch: ir.Launch) -> Expr:
    """The thread whose value a shuffle gives to `launch.thread`."""
    own, operand = build.floormod(launch.thread, WARP), build.floormod(build.cast(stmt.lane, INT32), WARP)
    first = build.sub(own, build.floormod(own, stmt.width))
    if stmt.kind == "index":
        lane = build.add(first, build.floormod(operand, stmt.width))
    elif stmt.kind == "up":
        lane = build.select(build.le(first, build.sub(own, operand)), build.sub(own, operand), own)
    else:
        lane = build.add(own, operand) if stmt.kind == "down" else build.xor(own, operand)
        lane = build.select(build.lt(lane, build.add(first, stmt.width)), lane, own)
    return build.minimum(build.add(build.sub(launch.thread, own), lane), launch.threads - 1)


def bound_to_threads(launch: ir.Launch, varying: Set[Buffer]) -> set[Buffer]:
    """The integer variables of each thread that a parallel loop uses, such as the state of a random generator.

    Which thread runs an iteration is not known until the kernel is compiled, so what comes of them must be recorded.
    """
    uses = [Footprint.of(loop) for loop in visit.find(launch.body, ir.Parallel)]
    inside = {root for each in uses for root in each.declared}
    return {root for root in varying - inside if not root.dtype.is_float and any(root in each.touched for each in uses)}


def reinterpreted(view: Buffer, indices: Position) -> Expr:
    """An element of a view of another type, from the bits of its root's elements."""
    root, bits = view.root, view.dtype.bits
    flat = build.total(
        build.mul(build.cast(i, INT32), step) for i, step in zip(indices, build.strides_of(view), strict=True)
    )
    word, count = DTYPES[f"uint{max(bits, root.dtype.bits)}"], max(bits // root.dtype.bits, 1)

    def part(place: Expr) -> Expr:
        own = ir.Load(root, build.unflatten(place, root.shape))
        return build.cast(build.bitcast(own, DTYPES[f"uint{root.dtype.bits}"]), word)

    if bits < root.dtype.bits:
        shift = build.mul(build.floormod(flat, root.dtype.bits // bits), bits)
        whole = build.op("shr", part(build.floordiv(flat, root.dtype.bits // bits)), build.cast(shift, word))
    else:
        parts = (build.op("shl", part(build.add(build.mul(flat, count), k)), k * root.dtype.bits) for k in range(count))
        whole = functools.reduce(functools.partial(build.op, "bit_or"), parts)
    return build.bitcast(build.cast(whole, DTYPES[f"uint{bits}"]), view.dtype)


def is_opaque(stmt: Stmt) -> bool:
    """Whether a statement stays whole, as a `Call`: it has a rule of its own, or it gives only indices."""
    match stmt:
        case ir.Scan(op, src, dst):
            return src.buffer.dtype == dst.buffer.dtype and (op == "add" or not dst.buffer.dtype.is_float)
        case Ranking():
            return True
    return hasattr(stmt, "pullback")


def fields(stmt: Stmt) -> tuple[dict[str, Region], dict[str, Region], dict[str, Expr]]:
    """By name, the tiles that a statement reads, those that it writes, and its scalars."""
    own = attrs.asdict(stmt, recurse=False)
    tiles = {name: value for name, value in own.items() if isinstance(value, Region)}
    scalars = {name: value for name, value in own.items() if isinstance(value, Expr)}
    if isinstance(stmt, ir.Scan):  # its two tiles are often one
        return {"src": stmt.src}, {"dst": stmt.dst}, scalars
    read = [effect.region for effect in stmt.effects() if effect.mode is not ir.Mode.WRITE]
    written = [effect.region for effect in stmt.effects() if effect.mode is not ir.Mode.READ]
    if not all(region in tiles.values() for region in read + written):
        message = f"the effects of {type(stmt).__name__} must name its `Region` fields, for it to have a `pullback`"
        raise NotDifferentiableError(message, stmt.loc)
    reads = {name: tile for name, tile in tiles.items() if tile in read}
    return reads, {name: tile for name, tile in tiles.items() if tile in written}, scalars


@attrs.frozen
class Ranking(ir.Composite):
    """The `indices` of a `TopK`, without its values."""

    src: Region
    indices: Region
    axis: int
    largest: bool

    def effects(self) -> tuple[ir.Effect, ...]:
        return ir.reads(self.src) + ir.writes(self.indices)

    def expand(self) -> Body:
        values = scratch(self.src, "ranked", self.indices.dims, ir.Scope.FRAGMENT)
        return ir.Alloc(values.buffer), ir.TopK(self.src, values, self.indices, self.axis, self.largest)


def expansion(stmt: Stmt) -> Body | None:
    """Simpler statements that mean the same, and that are differentiated in its place."""
    match stmt:
        case ir.TopK(src, values, indices, axis, largest):  # a gather, by indices that have no derivative
            ranks = scratch(src, "ranks", values.dims, ir.Scope.FRAGMENT, INT32)

            def gathered(at: Position) -> Body:
                return (elements.store(values, at, elements.load(src, replaced(at, axis, elements.load(ranks, at)))),)

            kept = (ir.Copy(ranks, indices),) if indices else ()
            return Ranking(src, ranks, axis, largest), loop(values.dims, gathered), *kept
        case ir.Scan(_, src, dst) if src.buffer.dtype != dst.buffer.dtype:
            return ir.Copy(src, dst), attrs.evolve(stmt, src=dst)
        case ir.Scan(op, src, dst, axis, reverse):
            left, right = Var("earlier", dst.buffer.dtype), Var("later", dst.buffer.dtype)
            combiner = ir.Combiner((left,), (right,), (build.op(op, left, right),))
            return ir.Copy(src, dst), ir.ScanBy((dst,), axis, combiner, reverse=reverse)
    return stmt.expand()
