"""From a reference in NumPy to the statements that compute the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilecore.errors import Loc, TileError, UnsupportedError
from tilecore.ir.arrays.functions import FUNCTIONS
from tilecore.ir.arrays.tables import UntraceableError
from tilecore.ir.arrays.traced import Traced, formula, stand_in
from tilecore.ir.dtypes import DType
from tilecore.ir.expr import Expr, Region
from tilecore.ir.formulas import Formula
from tilecore.ir.stmt import Body, Stmt
from tilecore.ir.tiles import Copy

__all__: list[str] = []

Traced.functions = FUNCTIONS


def expansion(
    operands: Mapping[str, Region | Expr],
    reference: Callable[..., Any],
    call: Callable[[Mapping[str, Any]], object],
    paired: Callable[[Any], Sequence[tuple[Region, Any]]],
    working_type: Callable[[DType], DType],
    name: str,
    loc: Loc | None,
) -> Body:
    body: list[Stmt] = []

    def traced(operand: Region | Expr) -> Traced:
        value = Formula.reading(operand) if isinstance(operand, Region) else Formula((), operand)
        return Traced(value.cast(working_type(value.dtype)), body.append)

    try:
        returned = reference(**{field: traced(operand) for field, operand in operands.items()})
        results = [(tile, formula(part).cast(tile.buffer.dtype)) for tile, part in paired(returned)]
    except TileError:
        raise
    except Exception as error:
        with np.errstate(all="ignore"):  # a fault that real arrays meet too is the reference's own
            call({field: stand_in(traced(operand)) for field, operand in operands.items()})
        reason = error if isinstance(error, UntraceableError) else f"tracing it gave {type(error).__name__}: {error}"
        message = f"the reference of {name} runs only on the interpreter, because {reason}"
        raise UnsupportedError(f"{message}. For this target, give it an `expand` or a lowering rule", loc) from None
    held = [(Formula(tile.dims, value.element).stored("result", body.append), tile) for tile, value in results]
    return (*body, *(Copy(source, tile) for source, tile in held))
