"""Making inputs for a kernel, checking its results and timing it. Times are in milliseconds."""

from tilecore.profiler.profiler import Profiler
from tilecore.profiler.supply import TensorSupplyType, get_tensor_supply
from tilecore.profiler.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]
