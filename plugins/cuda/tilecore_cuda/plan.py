"""What the generator tells the runtime: how to launch each function of the cubin."""

from __future__ import annotations

import attrs

from tilecore.ir import Buffer, Expr, Node, Var


@attrs.frozen(eq=False)
class TensorMap(Node):
    """A tiled TMA descriptor, which the runtime encodes at each call and passes as a kernel parameter.

    Axes run innermost first. `shape` and `strides` (in bytes, for every axis but the first) are host
    expressions. `swizzle` is 0, 32, 64 or 128. Elements outside read as zero and are not written.
    """

    tensor: Buffer
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int


@attrs.frozen
class LaunchPlan(Node):
    """One launch; a `Source.plan` is a tuple of these. `grid`, `when`, `resident` and `cluster` are `ir.Launch`'s."""

    symbol: str
    #: The function's parameters: a root tensor's address, a host value, or a 128-byte descriptor.
    args: tuple[Buffer | Var | TensorMap, ...]
    grid: tuple[Expr, ...]
    threads: int
    shared_bytes: int
    when: Expr
    resident: Var | None = None
    cluster: tuple[int, ...] = ()
    cooperative: bool = False
    dependent: bool = False  # may start before the launch ahead of it has ended
