"""The generator: it prints Machine IR as CUDA C++ with inline PTX, and includes no header of its own."""

from tilecore_cuda.codegen.module import generate, pin_lines

__all__ = ["generate", "pin_lines"]
