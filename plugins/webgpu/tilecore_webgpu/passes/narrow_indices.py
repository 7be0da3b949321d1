"""Index arithmetic in 32 bits. WGSL indexes with no more, and only some adapters can compute with 64.

A binding has at most 2**31 elements, so the offset of one is right if its sums and products are made modulo 2**32.
Anything else, such as a comparison with a tensor's extent, is narrowed only where its operands are known to fit.
"""

from __future__ import annotations

import functools

import attrs

from tilecore.analysis import Site, rewrite_at, rewrite_within
from tilecore.context import PassContext, Phase
from tilecore.ir import Address, Atomic, Expr, Kernel, Load, Op, Stmt, Store, build, visit
from tilecore.ir.dtypes import BOOL, INT32, INT64
from tilecore_passes.analysis.dead_code import without_dead_code

_NARROWED = ("lt", "le", "eq", "ne", "min", "max", "floordiv", "floormod")


@attrs.frozen
class NarrowIndices:
    """Compute offsets in 32 bits, and also any 64-bit comparison or division whose operands fit."""

    name = "webgpu-narrow-indices"
    phase = Phase.FINISH
    before = ("lower-division",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        return visit.map_launch_bodies(
            kernel, lambda launch: without_dead_code(rewrite_at(launch.body, Site.of(kernel, launch), _narrowed))
        )


def low_word(expr: Expr) -> Expr:
    """An integer modulo 2**32, as an int32, with as little of it computed in 64 bits as can be."""
    match expr:
        case Op("add" | "sub" | "mul" | "neg" as name, args) if expr.dtype.bits == 64 and expr.size < 4096:
            return build.op(name, *map(low_word, args))
        case Op("cast", (inner,)) if expr.dtype.bits == 64 and inner.dtype.is_integer:
            return low_word(inner)
    return build.cast(expr, INT32)


def _narrowed(stmt: Stmt, site: Site) -> Stmt:
    def fits(expr: Expr) -> bool:
        low, high = site.facts.range(expr)
        return INT32.limits[0] < low and high <= INT32.limits[1]

    @functools.cache
    def change(old: Expr) -> Expr:
        args = tuple(map(change, old.operands))
        if isinstance(old, Load | Address):
            return visit.with_operands(old, tuple(map(low_word, args)))
        if isinstance(old, Op) and old.args[0].dtype == INT64:
            if old.name == "cast" and old.dtype == INT32:
                return low_word(args[0])
            if old.name in _NARROWED and all(map(fits, old.args)):
                return build.cast(build.op(old.name, *map(low_word, args)), BOOL if old.dtype == BOOL else INT64)
        return visit.with_operands(old, args)

    stmt = visit.map_operands(rewrite_within(stmt, site, _narrowed), change)
    return attrs.evolve(stmt, indices=tuple(map(low_word, stmt.indices))) if isinstance(stmt, Store | Atomic) else stmt
