"""Torch's OpenMP threads, on which launches run once torch is loaded.

Between operations those threads spin for milliseconds. A second pool would then fight them for the same cores.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of /proc/self/stat


def of_torch() -> Any:
    """The library that holds torch's OpenMP runtime, if torch is loaded and its threads can be used.

    In a forked process they cannot: libgomp would wait for ever for the threads of the parent.
    """
    path = getattr(sys.modules.get("torch._C"), "__file__", None)
    if path is None:
        return None
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL(path)  # a handle also finds the symbols of what it depends on
    except OSError:
        return None
    has_all = all(hasattr(library, name) for name in ("GOMP_parallel", "omp_get_max_threads", "omp_pause_resource_all"))
    return library if has_all and not flags & _FORKED_WITHOUT_EXEC else None
