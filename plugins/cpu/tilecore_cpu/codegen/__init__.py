"""Printing a lowered kernel as LLVM IR. `kernels.generate` is the way in."""
