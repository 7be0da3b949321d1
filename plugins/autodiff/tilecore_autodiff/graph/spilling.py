"""Where a tile of each block lies in a tensor that carries it from one launch to another.

If the program reads `X[128 * row + i, 64 * col + j]`, a tile of 128 by 64 goes to the same place in the new tensor.
A later launch can then read it in tiles of another size. A counter that pairs with no axis gets an axis of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilecore import ir
from tilecore.ir import Buffer, Expr, Load, Var, build
from tilecore_autodiff.graph.indexing import linear
from tilecore_autodiff.graph.steps import Step, Steps, Write
from tilecore_autodiff.graph.traversal import walk
from tilecore_autodiff.graph.values import AXES, Counters, is_tensor, position


def tilings(body: Steps, counters: Counters) -> Iterator[tuple[Var, Step, int]]:
    """Each counter that steps through a tensor by whole tiles, with a step that accesses it and its axis."""
    for step in walk(body):
        accesses = [load.indices for load in step.loads if is_tensor(load.buffer)]
        for index in (index for each in (*accesses, step.indices if isinstance(step, Write) else ()) for index in each):
            terms = linear(index).terms
            for axis, extent in enumerate(step.shape):
                if terms.get(AXES[axis]) == 1:
                    yield from ((var, step, axis) for var, _ in counters if terms.get(var) == extent)


def spill_place(name: str, value: Buffer, counters: Counters, body: Steps) -> Load:
    """The element of a new tensor that holds a value's element at the step's position, given the counters."""
    dims, paired = value.dims, dict[int, Var]()
    for var, step, axis in sorted(tilings(body, counters), key=lambda found: found[1].shape != dims):
        if dims[axis : axis + 1] == (step.shape[axis],) and var not in paired.values():
            paired.setdefault(axis, var)
    extents = {var: build.maximum(extent, 0) if ir.static(extent) else extent for var, extent in counters}
    axes: list[tuple[Expr, Expr]] = [(var, extents[var]) for var, _ in reversed(counters) if var not in paired.values()]
    for axis, (index, extent) in enumerate(zip(position(dims), dims, strict=True)):
        counter = paired.get(axis)
        first, count = (counter, extents[counter]) if counter else (build.ZERO, build.ONE)
        axes.append((build.add(build.mul(first, extent), index), build.mul(count, extent)))
    indices, shape = zip(*axes or [(build.ZERO, build.ONE)], strict=True)
    return Load(Buffer(name, shape, value.dtype, ir.Scope.GLOBAL), indices)
