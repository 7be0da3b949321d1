"""The process's pool of native threads, whose workers never take the GIL.

    i64 run(ptr task, ptr words, i64 blocks, i64 arena_bytes, i64 cost)

calls `task(words, arena, begin, end)` for ranges that cover the blocks, and returns a result that was not zero, if any.
`cost` guesses at a block's instructions: a small launch stays on the caller's thread.

The caller publishes the job, opens the gate and works on the job itself. Workers that come through the gate take
ranges too, of a size that shrinks towards the end. The caller then shuts the gate and waits for those inside, and
never for one that has yet to wake. A second caller that finds the pool taken runs its own blocks, and tries again
between ranges. Each thread keeps one arena, which grows to the largest that it has needed and ends with the thread.

Once torch is loaded, its threads may take the workers' place: see `openmp.py`.

Between ranges, Python's main thread looks ten times a second for a Ctrl-C, and then ends the launch as `INTERRUPTED`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import sys
import threading
import time
from typing import Any

from tilecore.errors import TileError
from tilecore.forking import ProcessLock
from tilecore_cpu.runtime import openmp

RUN = "tilecore.run"
OUT_OF_MEMORY, INTERRUPTED = -1, -2

_MOST_THREADS = 1024
_SMALL_LAUNCH = 30_000  # instructions: about what waking a thread costs
_LONGEST_RANGE = 1 << 28  # instructions, unless one block has more: a Ctrl-C waits for the ranges that have begun
_POLL_NANOSECONDS = 100_000_000
_SPINS = 400  # times that a thread yields the processor before it sleeps: a little over 0.1 ms
_SPARE_FAULTS = "\n".join(
    f"  call i32 @sigdelset(ptr %signals, i32 {fault:d})"
    for fault in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGPROF)  # and a profiler's
)


def _object(value: object) -> str:
    """An LLVM pointer to a Python object that lasts as long as the process."""
    return f"inttoptr (i64 {id(value)} to ptr)"


# The gate's low bit says that it is open, and the others count the workers inside.
_SOURCE = f"""
%Lock = type [16 x i64]
@mutex = internal global %Lock zeroinitializer, align 64
@wakeup = internal global %Lock zeroinitializer, align 64
@key = internal global i64 0
@threads = internal global i64 0
@started = internal global i64 0
@sleepers = internal global i64 0
@taken = internal global i64 0, align 64
@generation = internal global i64 0, align 64
@gate = internal global i64 0, align 64
@next = internal global i64 0, align 64
@status = internal global i64 0, align 64
@job.task = internal global ptr null
@job.words = internal global ptr null
@job.blocks = internal global i64 0
@job.bytes = internal global i64 0
@job.longest = internal global i64 0
@job.threads = internal global i64 0
@is_given = internal global i1 false
@main = internal global i64 0
@variable = internal constant [21 x i8] c"TILECORE_NUM_THREADS\\00"

define void @begin(i64 %main) {{
  call i32 @pthread_key_create(ptr @key, ptr @free)
  call void @reset()
  store i64 %main, ptr @main
  ret void
}}

; The workers are gone after a fork, and any of them may have held the mutex. The thread that forked is the main one.
define void @reset() {{
  %self = call i64 @pthread_self()
  store i64 %self, ptr @main
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  store i64 0, ptr @threads
  store i64 0, ptr @started
  store i64 0, ptr @sleepers
  store i64 0, ptr @taken
  store i64 0, ptr @gate
  store ptr null, ptr @omp.parallel
  ret void
}}

; This thread's arena, or null. Its size lies in the 64 bytes before it.
define internal ptr @arena(i64 %bytes) {{
  %fresh = alloca ptr
  %key = load i64, ptr @key
  %old = call ptr @pthread_getspecific(i64 %key)
  %none = icmp eq ptr %old, null
  br i1 %none, label %grow, label %measure
measure:
  %size = load i64, ptr %old
  %enough = icmp uge i64 %size, %bytes
  br i1 %enough, label %found, label %grow
grow:
  %whole = add i64 %bytes, 64
  %error = call i32 @posix_memalign(ptr %fresh, i64 64, i64 %whole)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %fail, label %keep
keep:
  %new = load ptr, ptr %fresh
  call ptr @memset(ptr %new, i32 0, i64 %whole)
  store i64 %bytes, ptr %new
  call i32 @pthread_setspecific(i64 %key, ptr %new)
  call void @free(ptr %old)
  br label %found
found:
  %block = phi ptr [%old, %measure], [%new, %keep]
  %arena = getelementptr i8, ptr %block, i64 64
  ret ptr %arena
fail:
  ret ptr null
}}

define internal i64 @nanoseconds() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %seconds = load i64, ptr %time
  %second = getelementptr i64, ptr %time, i64 1
  %part = load i64, ptr %second
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %part
  ret i64 %now
}}

; Whether a Ctrl-C is pending, which this consumes. %due holds the time of the next look, or zero before the first.
; It runs no Python code, and leaves the signal alone if the program has a handler of its own.
define internal i1 @interrupted(ptr %due) {{
entry:
  %self = call i64 @pthread_self()
  %main = load i64, ptr @main
  %ours = icmp eq i64 %self, %main
  br i1 %ours, label %clock, label %no
clock:
  %now = call i64 @nanoseconds()
  %when = load i64, ptr %due
  %early = icmp slt i64 %now, %when
  br i1 %early, label %no, label %wind
wind:
  %next = add i64 %now, {_POLL_NANOSECONDS}
  store i64 %next, ptr %due
  %first = icmp eq i64 %when, 0
  br i1 %first, label %no, label %look
look:
  %state = call i32 @PyGILState_Ensure()
  %handler = call ptr @PyObject_CallOneArg(ptr {_object(_signal.getsignal)}, ptr {_object(signal.SIGINT)})
  call void @Py_DecRef(ptr %handler)
  %default = icmp eq ptr %handler, {_object(signal.default_int_handler)}
  br i1 %default, label %ask, label %leave
ask:
  %flag = call i32 @PyOS_InterruptOccurred()
  %pending = icmp ne i32 %flag, 0
  br label %leave
leave:
  %answer = phi i1 [false, %look], [%pending, %ask]
  call void @PyGILState_Release(i32 %state)
  ret i1 %answer
no:
  ret i1 false
}}

; Run a range of blocks, unless a Ctrl-C has come.
define internal i64 @range(ptr %task, ptr %words, ptr %arena, i64 %begin, i64 %end, ptr %due) {{
  %stop = call i1 @interrupted(ptr %due)
  br i1 %stop, label %quit, label %run
run:
  %status = call i64 %task(ptr %words, ptr %arena, i64 %begin, i64 %end)
  ret i64 %status
quit:
  ret i64 {INTERRUPTED}
}}

define internal void @work(ptr %arena) {{
  %due = alloca i64
  store i64 0, ptr %due
  %longest = load i64, ptr @job.longest
  %task = load ptr, ptr @job.task
  %words = load ptr, ptr @job.words
  %blocks = load i64, ptr @job.blocks
  %threads = load i64, ptr @job.threads
  %parts = shl i64 %threads, 2
  br label %take
take:
  %seen = load atomic i64, ptr @next monotonic, align 8
  %left = sub i64 %blocks, %seen
  %share = sdiv i64 %left, %parts
  %capped = call i64 @llvm.smin.i64(i64 %share, i64 %longest)
  %count = call i64 @llvm.smax.i64(i64 %capped, i64 1)
  %begin = atomicrmw add ptr @next, i64 %count monotonic
  %some = icmp slt i64 %begin, %blocks
  br i1 %some, label %run, label %done
run:
  %reach = add i64 %begin, %count
  %end = call i64 @llvm.smin.i64(i64 %reach, i64 %blocks)
  %status = call i64 @range(ptr %task, ptr %words, ptr %arena, i64 %begin, i64 %end, ptr %due)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %take, label %fail
fail:
  store atomic i64 %status, ptr @status monotonic, align 8
  store atomic i64 %blocks, ptr @next monotonic, align 8
  br label %done
done:
  ret void
}}

; Work on the job, if this thread can get an arena for it.
define internal void @help() {{
  %bytes = load i64, ptr @job.bytes
  %arena = call ptr @arena(i64 %bytes)
  %none = icmp eq ptr %arena, null
  br i1 %none, label %done, label %work
work:
  call void @work(ptr %arena)
  br label %done
done:
  ret void
}}

; Wait for a job after the one numbered %last, and return its number.
define internal i64 @await(i64 %last) {{
entry:
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more, %spin], [%spins, %rise]
  %now = load atomic i64, ptr @generation seq_cst, align 8
  %same = icmp eq i64 %now, %last
  br i1 %same, label %idle, label %done
idle:
  %patient = icmp ult i64 %spins, {_SPINS}
  br i1 %patient, label %spin, label %rest
spin:
  call i32 @sched_yield()
  %more = add i64 %spins, 1
  br label %look
rest:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %again = load atomic i64, ptr @generation seq_cst, align 8
  %still = icmp eq i64 %again, %last
  br i1 %still, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %rise
rise:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %look
done:
  ret i64 %now
}}

; A worker takes no signal but its own faults: a program may block one in all of its threads, to wait for it in one.
define internal ptr @worker(ptr %unused) {{
entry:
  %signals = alloca [16 x i64]
  call i32 @sigfillset(ptr %signals)
{_SPARE_FAULTS}
  call i32 @pthread_sigmask(i32 {signal.SIG_SETMASK:d}, ptr %signals, ptr null)
  br label %wait
wait:
  %last = phi i64 [-1, %entry], [%now, %knock], [%now, %leave]
  %now = call i64 @await(i64 %last)
  br label %knock
knock:
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %open = trunc i64 %gate to i1
  br i1 %open, label %enter, label %wait
enter:
  %with = add i64 %gate, 2
  %swap = cmpxchg ptr @gate, i64 %gate, i64 %with seq_cst seq_cst
  %inside = extractvalue {{i64, i1}} %swap, 1
  br i1 %inside, label %prepare, label %knock
prepare:
  call void @help()
  br label %leave
leave:
  atomicrmw sub ptr @gate, i64 2 seq_cst
  br label %wait
}}

; TILECORE_NUM_THREADS, or else one for each processor that this thread may run on.
define internal i64 @count_threads() {{
entry:
  %mask = alloca [16 x i64]
  %text = call ptr @getenv(ptr @variable)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %ask, label %parse
parse:
  %given = call i64 @atol(ptr %text)
  %valid = icmp sgt i64 %given, 0
  store i1 %valid, ptr @is_given
  br i1 %valid, label %done, label %ask
ask:
  %error = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %done, label %count
count:
  %words = load <16 x i64>, ptr %mask, align 8
  %bits = call <16 x i64> @llvm.ctpop.v16i64(<16 x i64> %words)
  %allowed = call i64 @llvm.vector.reduce.add.v16i64(<16 x i64> %bits)
  br label %done
done:
  %threads = phi i64 [%given, %parse], [{os.cpu_count() or 1}, %ask], [%allowed, %count]
  %most = call i64 @llvm.smin.i64(i64 %threads, i64 {_MOST_THREADS})
  ret i64 %most
}}

; Start the workers, if they are not there yet. The pool makes do with those that the system grants.
define internal void @staff(i64 %wanted) {{
  %handle = alloca ptr
  br label %check
check:
  %started = load i64, ptr @started
  %have = add i64 %started, 1
  %short = icmp slt i64 %have, %wanted
  br i1 %short, label %start, label %done
start:
  store i64 %have, ptr @started
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr null)
  %fine = icmp eq i32 %error, 0
  br i1 %fine, label %check, label %enough
enough:
  store i64 %wanted, ptr @started
  br label %done
done:
  ret void
}}

; Share out the published job from %begin on. The caller has taken the pool.
define internal i64 @lead(ptr %arena, i64 %begin) {{
  store i64 %begin, ptr @next
  store i64 0, ptr @status
  %known = load i64, ptr @threads
  %first = icmp eq i64 %known, 0
  br i1 %first, label %count, label %choose
count:
  %counted = call i64 @count_threads()
  store i64 %counted, ptr @threads
  br label %choose
choose:
  %threads = load i64, ptr @threads
  %team = call i64 @team(i64 %threads)
  %has_team = icmp sgt i64 %team, 1
  br i1 %has_team, label %borrow, label %open
borrow:
  call void @borrow(i64 %team)
  br label %done
open:
  call void @staff(i64 %threads)
  store i64 %threads, ptr @job.threads
  store atomic i64 1, ptr @gate seq_cst, align 8
  atomicrmw add ptr @generation, i64 1 seq_cst
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %wake, label %work
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %work
work:
  call void @work(ptr %arena)
  atomicrmw sub ptr @gate, i64 1 seq_cst
  br label %look
look:
  %spins = phi i64 [0, %work], [%more, %spin], [%spins, %nap]
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %empty = icmp eq i64 %gate, 0
  br i1 %empty, label %done, label %idle
idle:
  %patient = icmp ult i64 %spins, {10 * _SPINS}
  br i1 %patient, label %spin, label %nap
spin:
  call i32 @sched_yield()
  %more = add i64 %spins, 1
  br label %look
nap:
  call i32 @usleep(i32 20)
  br label %look
done:
  %status = load i64, ptr @status
  store atomic i64 0, ptr @taken release, align 8
  ret i64 %status
}}

define i64 @run(ptr %task, ptr %words, i64 %blocks, i64 %bytes, i64 %cost) {{
entry:
  %due = alloca i64
  store i64 0, ptr %due
  %arena = call ptr @arena(i64 %bytes)
  %none = icmp eq ptr %arena, null
  br i1 %none, label %done, label %choose
choose:
  %begin = phi i64 [0, %entry], [%end, %some]
  %left = sub i64 %blocks, %begin
  %few = udiv i64 {_SMALL_LAUNCH}, %cost
  %least = add i64 %few, 1
  %small = icmp sle i64 %left, %least
  br i1 %small, label %alone, label %ask
alone:
  %all = call i64 %task(ptr %words, ptr %arena, i64 %begin, i64 %blocks)
  br label %done
ask:
  %taken = atomicrmw xchg ptr @taken, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %share, label %some
some:
  %end = add i64 %begin, %least
  %part = call i64 @range(ptr %task, ptr %words, ptr %arena, i64 %begin, i64 %end, ptr %due)
  %fine = icmp eq i64 %part, 0
  br i1 %fine, label %choose, label %done
share:
  store ptr %task, ptr @job.task
  store ptr %words, ptr @job.words
  store i64 %blocks, ptr @job.blocks
  store i64 %bytes, ptr @job.bytes
  %longest = udiv i64 {_LONGEST_RANGE}, %cost
  store i64 %longest, ptr @job.longest
  %shared = call i64 @lead(ptr %arena, i64 %begin)
  br label %done
done:
  %status = phi i64 [{OUT_OF_MEMORY}, %entry], [%all, %alone], [%part, %some], [%shared, %share]
  ret i64 %status
}}

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @Py_DecRef(ptr)
declare i32 @PyOS_InterruptOccurred()
declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i64 @pthread_self()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)
declare i32 @sigdelset(ptr, i32)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i32 @posix_memalign(ptr, i64, i64)
declare ptr @memset(ptr, i32, i64)
declare void @free(ptr)
"""


_lock = ProcessLock()
_code: list[Any] = []
_shared: list[Any] = []  # torch's OpenMP library, or None, once torch has been seen


def address() -> int:
    """Where `run` lies. The threads are counted and started by the first launch that can use them."""
    text = os.environ.get("TILECORE_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= _MOST_THREADS):  # native code could not raise this
        raise TileError(f"TILECORE_NUM_THREADS must be a whole number from 1 to {_MOST_THREADS}, not {text!r}")
    with _lock.held():
        if not _code:
            _code.append(_create())
        if not _shared and "torch._C" in sys.modules:
            _shared.append(openmp.share(_code[0]["share"]))
    return int(_code[0]["run"])


def _create() -> Any:
    from tilecore_native import jit

    code = jit.compile_and_load(_SOURCE + openmp.SOURCE, ["begin", "reset", "run", "share"])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))  # the workers outlive the interpreter's last collection
    ctypes.PYFUNCTYPE(None, ctypes.c_uint64)(code["begin"])(threading.main_thread().ident)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(code["reset"]))
    return code
