"""Kernels as PyTorch operators. `tilecore.gate` decides which calls come here.

operators   defines a kernel's operator: its schema, its launch, its fake outputs and its gradient
calls       turns a call's arguments into the operator's
functions   finds the operator for a call of a `jit` or tuned function, whose arguments may be stand-ins
saving      keeps the kernels of an exported program with it
"""

from tilecore.torch_ops.calls import call_kernel as call_kernel
from tilecore.torch_ops.calls import operator_of
from tilecore.torch_ops.calls import traceable as traceable
from tilecore.torch_ops.functions import call_function as call_function
from tilecore.torch_ops.functions import unobserved as unobserved
from tilecore.torch_ops.saving import load_program, save_program

__all__ = ["load_program", "operator_of", "save_program"]
