"""Tensor cores for a GEMM of any shape, and for operands of two types.

An operand is copied to a shared tile that is padded with zeros, and whose type holds both operands exactly. If the
result has to grow too, the product goes to a new fragment, and its corner is added to the result.

A float32 operand is left alone, since tensor cores would round it to TF32 where plain arithmetic does not.
"""

from __future__ import annotations

import attrs

from tilecore.analysis import Site, rewrite_at
from tilecore.context import PassContext, Phase
from tilecore.ir import (
    Body,
    Copy,
    DType,
    Fill,
    Gemm,
    If,
    Kernel,
    Launch,
    Note,
    Parallel,
    Region,
    Scope,
    Stmt,
    build,
    elements,
    visit,
)
from tilecore.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilecore.ir.formulas import new_tile
from tilecore_cuda.analysis.costs import spare_bytes
from tilecore_cuda.analysis.partitions import STEP_BITS, operand_types

_ROWS, _COLUMNS = 16, 8  # of one `mma.sync`
_FP8 = ("float8_e4m3fn", "float8_e5m2")
#: The types that each operand type of tensor cores holds exactly. TF32 has float16's digits and bfloat16's range.
_HOLDS = {FLOAT16: (*_FP8, FLOAT16), BFLOAT16: (*_FP8, BFLOAT16), FLOAT32: (FLOAT16, BFLOAT16)}


@attrs.frozen
class PadProducts:
    """Pad and convert the operands of a GEMM that tensor cores cannot take as they are."""

    name = "pad-products"
    phase = Phase.PREPARE
    after = ("regroup-tiles", "widen-blocks")
    before = ("find-roles", "privatize-fragments", "expand-operations")

    def __call__(self, kernel: Kernel, ctx: PassContext) -> Kernel:
        notes: list[Note] = []
        return visit.map_launches(kernel, lambda launch: _padded(kernel, launch, ctx, notes)).noting(notes)


def _padded(kernel: Kernel, launch: Launch, ctx: PassContext, notes: list[Note]) -> Launch:
    if all(_fitted(gemm, ctx) is None for gemm in visit.find(launch.body, Gemm)):
        return launch
    room = spare_bytes(launch, ctx, most_stages=2)

    def rule(gemm: Stmt, site: Site) -> Body | None:
        nonlocal room
        if not isinstance(gemm, Gemm) or not site.group.is_whole_warps or not (fit := _fitted(gemm, ctx)):
            return None
        body = _on_tensor_cores(gemm, *fit)
        needed = sum(buffer.nbytes for buffer in visit.buffers(body) if buffer not in visit.buffers((gemm,)))
        if needed > room:
            return None
        room -= needed
        (m, n, k), (a, _) = fit
        text = f"this GEMM is copied to {m} x {n} x {k} in {a} for tensor cores; tiles like that would need no copy"
        notes.append(Note(PadProducts.name, text, gemm.loc))
        return body

    return attrs.evolve(launch, body=rewrite_at(launch.body, Site.of(kernel, launch), rule))


def _fitted(gemm: Gemm, ctx: PassContext) -> tuple[tuple[int, int, int], tuple[DType, DType]] | None:
    """The shape and the operand types that tensor cores can take, unless those are the GEMM's own or there are none."""
    own = a, b = gemm.a.buffer.dtype, gemm.b.buffer.dtype
    if FLOAT32 in own or 0 in gemm.mnk or gemm.c.buffer.root in (gemm.a.buffer.root, gemm.b.buffer.root):
        return None
    for types in (own, *((each, each) for each, held in _HOLDS.items() if a in held and b in held)):
        left, right = (new_tile("", x.dims, t, lambda _: None) for x, t in zip((gemm.a, gemm.b), types, strict=True))
        if taken := operand_types(attrs.evolve(gemm, a=left, b=right), ctx):
            units = _ROWS, _COLUMNS, STEP_BITS // taken[0].bits
            m, n, k = (-(-extent // unit) * unit for extent, unit in zip(gemm.mnk, units, strict=True))
            return None if ((m, n, k), types) == (gemm.mnk, own) else ((m, n, k), types)
    return None


def _on_tensor_cores(gemm: Gemm, shape: tuple[int, int, int], types: tuple[DType, DType]) -> Body:
    (m, n, k), body = shape, list[Stmt]()

    def operand(tile: Region, dims: tuple[int, int], dtype: DType) -> Region:
        if (tile.dims, tile.buffer.dtype) == (dims, dtype):
            return tile
        padded = new_tile(f"{tile.buffer.name}_padded", dims, dtype, body.append, Scope.SHARED)
        if tile.dims != dims:
            body.append(Fill(padded, build.const(0, dtype)))
        body.append(Copy(tile, attrs.evolve(padded, shape=tile.shape)))
        return padded

    a = operand(gemm.a, (k, m) if gemm.transpose_a else (m, k), types[0])
    b = operand(gemm.b, (n, k) if gemm.transpose_b else (k, n), types[1])
    c, dtype = gemm.c, gemm.c.buffer.dtype
    if c.dims == (m, n):
        return visit.as_body((*body, attrs.evolve(gemm, a=a, b=b)), gemm)
    product = new_tile(f"{c.buffer.name}_padded", (m, n), dtype, body.append)
    at = elements.counters(c.shape)
    clear = If(gemm.clear, (elements.store(c, at, build.const(0, dtype)),))
    add = elements.store(c, at, build.add(elements.load(c, at), elements.load(product, at)))
    multiply = attrs.evolve(gemm, a=a, b=b, c=product, clear=build.TRUE)
    return visit.as_body((*body, multiply, Parallel(at, c.shape, (clear, add))), gemm)
