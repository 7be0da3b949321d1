"""A GEMM takes its operands in parts along K, if they are too large for workgroup memory or to be loaded ahead.

for k in pipelined(n):                     for step in pipelined(2 * n):
    copy(A[row, 64 * k], a)          ->        copy(A[row, 64 * (step // 2) + 32 * (step % 2)], half_of_a)
    copy(B[64 * k, column], b)                 copy(B[64 * (step // 2) + 32 * (step % 2), column], half_of_b)
    gemm(a, b, c)                              gemm(half_of_a, half_of_b, c)
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

import attrs

from tilecore.analysis import Footprint, rewrite_bodies
from tilecore.context import PassContext, Phase
from tilecore.ir import Body, Const, Copy, Expr, For, Gemm, Kernel, Launch, Note, Region, Scope, Stmt, Var, build, visit
from tilecore.ir.dtypes import INT32
from tilecore_passes.analysis.shared_memory import bytes_needed
from tilecore_webgpu.options import WORKGROUP_BYTES
from tilecore_webgpu.passes.prefetch import PREFETCH_REGISTERS

_LEAST_DEPTH = 8
#: Operands that are too large to be loaded ahead are cut down to this many elements for each thread, which is fastest.
_BEST_SHARE = 24


@attrs.frozen
class SplitTiles:
    """Load and multiply a GEMM's operands in parts along K, where the whole would not fit on chip."""

    name = "webgpu-split-tiles"
    phase = Phase.PREPARE
    after = ("webgpu-bypass-staging",)
    before = ("expand-operations",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        capacity = ctx[WORKGROUP_BYTES]

        def fitted(launch: Launch) -> Launch:
            for parts in (1, 2, 4, 8, 16) if visit.find(launch.body, Gemm) else ():
                said: list[Note] = []
                attempt = attrs.evolve(launch, body=_in_parts(launch, parts, said))
                if bytes_needed(attempt, ctx, capacity) <= capacity:
                    notes.extend(said)
                    return attempt if said else launch
            return launch

        return visit.map_launches(kernel, fitted).noting(notes)


def _parts_for(gemm: Gemm, threads: int, least: int) -> int:
    (m, n, k), parts = gemm.mnk, 1
    share = (m + n) * k / threads
    wanted = max(least, share / _BEST_SHARE if share > PREFETCH_REGISTERS else 1)
    while parts < wanted and k % (2 * parts * _LEAST_DEPTH) == 0:
        parts *= 2
    return parts


def _in_parts(launch: Launch, least: int, notes: list[Note]) -> Body:
    body = launch.body
    users = collections.Counter(root for stmt in visit.walk(body) for root in Footprint.own(stmt).touched)
    made: set[Var] = set()

    def parts_of(code: Body) -> int:
        match code:
            case (Copy() as first, Copy() as second, Gemm(a, b) as gemm):
                loads = (first, second)
                can_split = (
                    {load.dst for load in loads} == {a, b}
                    and all(_is_plain_load(load) and users[load.dst.buffer] == 2 for load in loads)
                    and all(operand.pure for operand in visit.operands(gemm))
                )
                return _parts_for(gemm, launch.threads, least) if can_split else 1
        return 1

    def windows(code: Body) -> Iterator[Stmt]:
        while code:
            if (parts := parts_of(code[:3])) == 1:
                yield code[0]
                code = code[1:]
                continue
            made.add(part := Var("part", INT32))
            yield For(part, build.const(parts), _part_of(code[:3], part, parts), stages=2, loc=code[2].loc)
            message = f"the operands are loaded in {parts} parts along K, to fit on chip"
            notes.append(Note(SplitTiles.name, message, code[2].loc))
            code = code[3:]

    def fused(loop: Stmt) -> Stmt | None:
        match loop:
            case For(var, extent, (For(part, Const(int(parts)), inner),)) if part in made:
                step = Var(var.name, var.dtype)
                counters = {var: build.floordiv(step, parts), part: build.cast(build.floormod(step, parts), INT32)}
                return attrs.evolve(
                    loop, stages=2, var=step, extent=build.mul(extent, parts), body=visit.substitute(inner, counters)
                )
        return None

    return visit.rewrite(rewrite_bodies(body, lambda _, code: windows(code)), fused)


def _is_plain_load(copy: Copy) -> bool:
    tile = copy.dst.buffer
    return (
        (copy.src.buffer.scope, tile.scope) == (Scope.GLOBAL, Scope.SHARED)
        and copy.dst == build.whole(tile)
        and copy.src.shape == copy.dst.shape
        and not (tile.base or tile.strides or copy.combine or copy.layout)
        and all(load.buffer.scope in (Scope.GLOBAL, Scope.LOCAL) for load in visit.loads(visit.operands(copy)))
    )


def _part_of(code: Body, part: Expr, parts: int) -> Body:
    *loads, gemm = code
    assert isinstance(gemm, Gemm)
    depth, tiles, result = gemm.mnk[2] // parts, dict[Region, Region](), list[Stmt]()
    for load in loads:
        assert isinstance(load, Copy)
        axis = int(not gemm.transpose_a) if load.dst == gemm.a else int(gemm.transpose_b)
        shape = build.shape_of(depth if each == axis else extent for each, extent in enumerate(load.dst.dims))
        starts = build.element(load.src, [build.mul(part, depth) if each == axis else 0 for each in range(2)])
        tiles[load.dst] = build.whole(attrs.evolve(load.dst.buffer, shape=shape))
        result.append(attrs.evolve(load, src=attrs.evolve(load.src, starts=starts, shape=shape), dst=tiles[load.dst]))
    clear = build.all_of([gemm.clear, build.eq(part, 0)])
    return (*result, attrs.evolve(gemm, a=tiles[gemm.a], b=tiles[gemm.b], clear=clear))
