"""The `cuda-sim` target: it runs the Machine IR that the generator prints, with NumPy, and checks it as it runs.

The threads of a block that are at one place in the program run together, as a `state.Strand`. `control` turns a
launch into steps for strands, and `launch` schedules them. The instructions follow the PTX manual, not the
passes that emit them. `memory` checks each access as it happens, and `races` judges all of them by `clocks`.
"""

from tilecore_cuda.sim.backend import Toolchain, generate, load

__all__ = ["Toolchain", "generate", "load"]
