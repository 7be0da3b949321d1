"""Kernels as PyTorch operators. `tilecore.gate` decides which calls come here.

Each module uses only those listed after it:

    functions   finds the operator for a call of a `jit` or tuned function, whose arguments may be stand-ins
    saving      keeps the kernels of an exported program with it
    calls       turns a call's arguments into the operator's
    operators   defines a kernel's operator: its schema, its launch and its gradient
    in_place    keeps Inductor from cloning or misplacing a view that a kernel writes
    shapes      works out the outputs' shapes for fake tensors
"""

from tilecore.torch_ops.calls import call_kernel as call_kernel
from tilecore.torch_ops.calls import operator_of
from tilecore.torch_ops.calls import traceable as traceable
from tilecore.torch_ops.calls import untraced as untraced
from tilecore.torch_ops.functions import call_function as call_function
from tilecore.torch_ops.functions import unobserved as unobserved
from tilecore.torch_ops.saving import load_program, save_program

__all__ = ["load_program", "operator_of", "save_program"]
