"""Torch's OpenMP threads, on which launches run once torch is loaded.

Between operations those threads spin for milliseconds. A second pool would then fight them for the same cores.
OpenMP waits for every thread, even one that has no processor. After such a stall, the pool takes over for a second.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of /proc/self/stat
_OMP_PAUSE_SOFT = 1
_STALL_NANOSECONDS = 2_000_000

#: A part of the pool's module, whose functions and globals it uses.
SOURCE = f"""
@job.caller = internal global i64 0
@job.worked = internal global i64 0
@omp.resume = internal global i64 0
@omp.parallel = internal global ptr null
@omp.count = internal global ptr null

define void @share(ptr %parallel, ptr %count) {{
  store ptr %count, ptr @omp.count
  store atomic ptr %parallel, ptr @omp.parallel release, align 8
  ret void
}}

; The size of this thread's OpenMP team if the job should go to it, or else zero. Torch takes a thread for each core
; where the pool takes one for each of a core's two hardware threads.
define internal i64 @team(i64 %threads) {{
  %parallel = load atomic ptr, ptr @omp.parallel acquire, align 8
  %absent = icmp eq ptr %parallel, null
  br i1 %absent, label %no, label %clock
clock:
  %now = call i64 @nanoseconds()
  %resume = load i64, ptr @omp.resume
  %early = icmp slt i64 %now, %resume
  br i1 %early, label %no, label %ask
ask:
  %count = load ptr, ptr @omp.count
  %narrow = call i32 %count()
  %size = sext i32 %narrow to i64
  %is_given = load i1, ptr @is_given
  %half = lshr i64 %threads, 1
  %some = call i64 @llvm.smax.i64(i64 %half, i64 2)
  %least = select i1 %is_given, i64 %threads, i64 %some
  %few = icmp slt i64 %size, %least
  %many = icmp sgt i64 %size, %threads
  %unlike = or i1 %few, %many
  br i1 %unlike, label %no, label %yes
yes:
  ret i64 %size
no:
  ret i64 0
}}

; What each thread of an OpenMP team runs. The caller notes how long it worked.
define internal void @member(ptr %unused) {{
  %start = call i64 @nanoseconds()
  call void @help()
  %self = call i64 @pthread_self()
  %caller = load i64, ptr @job.caller
  %leads = icmp eq i64 %self, %caller
  br i1 %leads, label %note, label %done
note:
  %end = call i64 @nanoseconds()
  %worked = sub i64 %end, %start
  store i64 %worked, ptr @job.worked
  br label %done
done:
  ret void
}}

define internal void @borrow(i64 %team) {{
  store i64 %team, ptr @job.threads
  %self = call i64 @pthread_self()
  store i64 %self, ptr @job.caller
  %parallel = load ptr, ptr @omp.parallel
  %start = call i64 @nanoseconds()
  call void %parallel(ptr @member, ptr null, i32 0, i32 0)
  %end = call i64 @nanoseconds()
  %worked = load i64, ptr @job.worked
  %taken = sub i64 %end, %start
  %waited = sub i64 %taken, %worked
  %allowed = call i64 @llvm.smax.i64(i64 %worked, i64 {_STALL_NANOSECONDS})
  %stalled = icmp sgt i64 %waited, %allowed
  %later = add i64 %end, 1000000000
  %resume = select i1 %stalled, i64 %later, i64 0
  store i64 %resume, ptr @omp.resume
  ret void
}}
"""


def _of_torch() -> Any:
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


def share(address: int) -> Any:
    """Give torch's threads, if they can be used, to the function `share` at this address. Returns their library."""
    if (library := _of_torch()) is not None:
        # A launch may be the first to start the threads. They end before a fork, or torch would hang in the child.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT))
        function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)
        function(library.GOMP_parallel, library.omp_get_max_threads)
    return library
