"""A GEMM's operands are kept as its inner loop wants them: with K first, and in the 32 bits that it multiplies.

A thread then loads four rows' elements of a step as one vector, and each element is converted once, as it is stored.
`a: float16[128, 16]` becomes `float32[16, 132]`, whose four idle columns spread the transposing stores over banks.
"""

from __future__ import annotations

import attrs

from tilecore.analysis import Footprint
from tilecore.context import PassContext, Phase
from tilecore.ir import Alloc, Buffer, Copy, Gemm, Kernel, Launch, Note, Region, Scope, Stmt, Store, build, visit
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore_passes.analysis.shared_memory import bytes_needed
from tilecore_webgpu.nodes import exchange_bytes
from tilecore_webgpu.options import WORKGROUP_BYTES

_PADDING = 4


@attrs.frozen
class ArrangeOperands:
    """Transpose and widen the shared tiles that only GEMMs read, as far as workgroup memory has room."""

    name = "webgpu-arrange-operands"
    phase = Phase.SCHEDULE
    after = ("webgpu-prefetch",)
    before = ("lower-reductions",)

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []

        def arranged(launch: Launch) -> Launch:
            capacity = ctx[WORKGROUP_BYTES] - exchange_bytes(launch, launch.body)
            for tile, transposes in _operands(launch).items():
                attempt = _arranged(launch, tile, transposes)
                if attempt is not launch and bytes_needed(attempt, ctx, capacity) <= capacity:
                    launch = attempt
                    notes.append(Note(self.name, f"`{tile.name}` is kept with K first, in 32 bits", tile.loc))
            return launch

        return visit.map_launches(kernel, arranged).noting(notes)


def _operands(launch: Launch) -> dict[Buffer, bool]:
    """The shared matrices that only GEMMs read, all along one axis; with whether that axis is the last."""
    k_is_last: dict[Buffer, set[bool]] = {}
    for gemm in visit.find(launch.body, Gemm):
        k_is_last.setdefault(gemm.a.buffer, set()).add(not gemm.transpose_a)
        k_is_last.setdefault(gemm.b.buffer, set()).add(gemm.transpose_b)
    others = {view.base for view in visit.buffers(launch.body)}
    for stmt in visit.walk(launch.body):
        uses = Footprint.own(stmt)
        if isinstance(stmt, Gemm):
            others |= {load.buffer for load in visit.loads(visit.operands(stmt))}
        else:
            others |= uses.read if isinstance(stmt, Copy | Store) else uses.touched
    return {
        tile: next(iter(ways))
        for tile, ways in k_is_last.items()
        if len(ways) == 1 and tile not in others and tile.scope is Scope.SHARED
        if len(tile.shape) == 2 and not (tile.base or tile.strides) and tile.dtype.bits <= 32
    }


def _arranged(launch: Launch, old: Buffer, transposes: bool) -> Launch:
    dtype = old.dtype if old.dtype.bits == 32 else FLOAT32 if old.dtype.is_float else INT32
    if dtype == old.dtype and not transposes:
        return launch
    rows, columns = old.dims
    shape = build.shape_of((columns, rows + _PADDING)) if transposes else old.shape
    new, order = attrs.evolve(old, shape=shape, dtype=dtype), slice(None, None, -1 if transposes else 1)

    def moved(tile: Region) -> Region:
        return Region(new, tile.starts[order], tile.axes, tile.shape[order]) if tile.buffer is old else tile

    def rule(stmt: Stmt) -> visit.Replacement:
        match stmt:
            case Alloc(buffer) if buffer is old:
                return Alloc(new)
            case Copy(_, dst) if dst.buffer is old:
                return visit.rewrite((stmt.as_loop(),), rule)
            case Store(buffer, indices, value) if buffer is old:
                return Store(new, indices[order], build.cast(value, dtype))
            case Gemm(a, b, _, transpose_a, transpose_b) if old in (a.buffer, b.buffer):
                flips = transpose_a or a.buffer is old, transpose_b and b.buffer is not old
                return attrs.evolve(stmt, a=moved(a), b=moved(b), transpose_a=flips[0], transpose_b=flips[1])
        return None

    return attrs.evolve(launch, body=visit.rewrite(launch.body, rule))
