"""How compile time and memory grow with a kernel's size. It needs no GPU.

    python benchmarks/scaling.py [target ...]

The kernel is the attention program with its body repeated, each copy on buffers of its own. Each figure is the
median of three fresh processes with the cache off, after a smaller kernel has loaded the compiler. Memory is how
far the process's peak rises above what that first kernel needed.
"""

import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time

import attrs
import programs

import tilecore
import tilecore.language as T
from tilecore import ir

TARGETS = ("cuda:sm_90a", "cuda:sm_80", "cpu")
COPIES = (1, 10)
REPEATS = 3


def attention(copies):
    kernel = programs.attention(T, 4, 16, 4096, 64, "float16", True, (64, 64), 2, 128)

    def fresh(body):
        on_chip = [buffer for buffer in ir.visit.buffers(body) if buffer.scope is not ir.Scope.GLOBAL]
        return ir.visit.substitute(ir.visit.duplicate(body), {buffer: attrs.evolve(buffer) for buffer in on_chip})

    return ir.visit.map_launch_bodies(kernel, lambda launch: sum((fresh(launch.body) for _ in range(copies)), ()))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(target, copies):
    """Processor seconds in the passes and in a whole compile, and the megabytes that it took."""
    tilecore.disable_cache()
    tilecore.compile(programs.matmul(T, 64, 64, 64, "float16", "float16", False, (64, 64, 32), 2, 128), target=target)
    loaded, start = peak_megabytes(), time.process_time()
    tilecore.lower(attention(copies), target)
    lowered = time.process_time()
    tilecore.compile(attention(copies), target=target)
    return lowered - start, time.process_time() - lowered, peak_megabytes() - loaded


def main(targets):
    print(f"{'target':<14}{'copies':>7}{'passes s':>10}{'compile s':>11}{'memory MB':>11}")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for target in targets:
            for copies in COPIES:
                samples = [pool.submit(measure, target, copies).result() for _ in range(REPEATS)]
                passes, whole, memory = map(statistics.median, zip(*samples, strict=True))
                print(f"{target:<14}{copies:>7}{passes:>10.2f}{whole:>11.2f}{memory:>11.0f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or TARGETS)
