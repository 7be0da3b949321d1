"""A kernel's text, run as Python over NumPy. It follows the language's manual, and shares no code with the compiler.

Nothing is traced. Blocks run one after another, and each runs the function's body with real values, so names,
containers and closures have Python's own meaning. The threads of a block, or the iterations of a `T.Parallel`, are
lanes of NumPy arrays that run in lockstep under a mask.

It assumes a legal program: races, uninitialised reads and on-chip bounds are the interpreter's to report.
"""

import builtins
import inspect
import types

import numpy as np

from . import lanes, language, memory, statements, tiles, values  # noqa: F401 - `tiles` adds operators

_LAYOUTS = types.SimpleNamespace(make_swizzled_layout=language.hint, make_linear_layout=language.hint)


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    if name == "tilecore.layout":
        return _LAYOUTS
    if name == "tilecore.language":
        return types.SimpleNamespace(language=language.T)
    return builtins.__import__(name, globals, locals, fromlist, level)


class Program:
    """A module that defines the kernel `main`, and `VALUES`, which gives each `T.dynamic` size by name."""

    def __init__(self, source):
        self.names = {"__builtins__": vars(builtins) | {"__import__": _import}, statements.RUNTIME: statements}
        language.T.dynamic = lambda name, dtype="int32": values.cast(self.names["VALUES"][name], dtype)
        exec(statements.compiled(source), self.names)
        #: For each parameter, a `memory.TensorType` or the name of a scalar's type.
        self.params = {name: p.annotation for name, p in inspect.signature(self.names["main"]).parameters.items()}

    def __call__(self, *args):
        """Run `main` on NumPy arrays, which it changes in place, and numbers."""
        lanes.now.reset()
        with np.errstate(all="ignore"):
            self.names["main"](*(_bound(kind, arg) for kind, arg in zip(self.params.values(), args, strict=True)))


def _bound(kind, arg):
    if isinstance(kind, memory.TensorType):
        return memory.Buffer(arg, "global")
    return memory.Address(arg, 0) if kind == "ptr" else values.cast(arg, kind)
