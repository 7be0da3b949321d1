"""Automatic differentiation: the backward kernel of a forward one.

    forward/    turns each launch into a graph, and its rescaled sums into plain ones
    reverse/    sweeps the graph backwards, with a rule for each kind of step
    schedule/   chooses the grids, loops and tiles of the result, and turns it into statements
    graph/      is what those three share

`deriving.py` runs them over a kernel's launches. `programs.py` and `autograd.py` hand over the result.
"""

from tilecore_autodiff.decorating import differentiable
from tilecore_autodiff.errors import NotDifferentiableError
from tilecore_autodiff.programs import split_vjp, vjp

__all__ = ["NotDifferentiableError", "differentiable", "split_vjp", "vjp"]
