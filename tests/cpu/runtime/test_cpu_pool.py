"""The pool of threads and their arenas. A pool lasts as long as its process, so most cases run in a new one."""

import concurrent.futures
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import CheckError

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_new_process(case, threads=None):
    """Run a function of this module, and return what it prints."""
    env = {name: value for name, value in os.environ.items() if name != "TILECORE_NUM_THREADS"}
    env |= {"OPENBLAS_NUM_THREADS": "1"} | ({} if threads is None else {"TILECORE_NUM_THREADS": str(threads)})
    done = subprocess.run(
        [sys.executable, __file__, case.__name__], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def reversing(width=4096):
    """Reverses each row through a tile, and counts how often each block ran."""
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        X: T.Tensor((rows, width), "int32"), Runs: T.Tensor((rows,), "int32"), Y: T.Tensor((rows, width), "int32")
    ):
        with T.Kernel(rows, threads=1) as row:
            tile = T.alloc_shared((width,), "int32")
            T.copy(X[row, :], tile)
            for i in T.Parallel(width):
                Y[row, i] = tile[width - 1 - i]
            T.atomic_add(Runs[row], 1)

    return tilecore.compile(main, -1, "cpu")


def check(kernel, rows=200, width=4096, seed=0):
    x, runs = np.arange(seed, seed + rows * width, dtype="int32").reshape(rows, width), np.zeros(rows, "int32")
    assert np.array_equal(kernel(x, runs), x[:, ::-1])
    assert (runs == 1).all()


def thread_ids():
    return sorted(map(int, os.listdir("/proc/self/task")))


def count_threads():
    others, kernel = set(thread_ids()) - {os.getpid()}, reversing()  # an emulator has a thread of its own
    check(kernel, rows=2)
    assert len(thread_ids()) == 1 + len(others), "a small launch started the pool"
    check(kernel)
    first = thread_ids()
    for rows in (0, 1, 2, 63, 200, 1001):
        check(kernel, rows)
    assert thread_ids() == first
    assert all(os.sched_getaffinity(thread) == os.sched_getaffinity(0) for thread in set(first) - others)
    print(len(first) - len(others))


def wait_for_a_signal():
    check(reversing())
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    time.sleep(0.2)  # each worker has begun by now
    os.kill(os.getpid(), signal.SIGTERM)
    print(signal.sigwait([signal.SIGTERM]).name)


def test_workers_leave_signals_to_the_programs_threads():
    assert in_new_process(wait_for_a_signal, threads=3) == "SIGTERM"


def count_threads_on_one_processor():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    count_threads()


@linux
@pytest.mark.parametrize("threads", [1, 5])
def test_the_variable_sets_how_many_threads_persist(threads):
    assert in_new_process(count_threads, threads) == str(threads)


@linux
def test_the_affinity_mask_sets_the_default():
    assert in_new_process(count_threads) == str(len(os.sched_getaffinity(0)))
    assert in_new_process(count_threads_on_one_processor) == "1"


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1.5", "99999"])
def test_a_bad_thread_count_is_refused(setting, monkeypatch):
    monkeypatch.setenv("TILECORE_NUM_THREADS", setting)
    with pytest.raises(tilecore.TileError, match=f"TILECORE_NUM_THREADS must be .* not '{setting}'"):
        check(reversing())


def meet():
    """Each block waits a good while for all three to begin. Prints how many saw that happen."""

    @T.prim_func
    def main(Here: T.Tensor((2,), "int32")):
        with T.Kernel(3, threads=1):
            T.atomic_add(Here[0], 1)
            for _ in T.serial(10**9):
                if T.atomic_add(Here[0], 0, return_prev=True) == 3:
                    T.atomic_add(Here[1], 1)
                    break

    here = np.zeros(2, "int32")
    tilecore.compile(main, target="cpu")(here)
    print(here[1])


def test_blocks_run_side_by_side():
    assert in_new_process(meet, threads=3) == "3"


def interrupt_a_launch():
    """Prints whether a Ctrl-C stopped the launch: under Python's handler, and then under one that only counts."""

    @T.prim_func
    def main(X: T.Tensor((T.dynamic("n"),), "float32"), steps: T.int32):
        with T.Kernel(X.shape[0], threads=1) as block:
            for _ in range(steps):
                X[block] = T.sqrt(X[block] + 2)

    def interrupt(x):
        while not x.any():
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGINT)

    kernel, seen = tilecore.compile(main, target="cpu"), []
    for handler, blocks in ((signal.default_int_handler, 100_000), (lambda *_: seen.append(1), 100)):
        signal.signal(signal.SIGINT, handler)
        (thread := threading.Thread(target=interrupt, args=[x := np.zeros(blocks, "float32")])).start()
        try:
            kernel(x, 1_000_000)
            thread.join()
        except KeyboardInterrupt:
            seen.append("raised")
        print(seen.pop(), x.all(), seen)


def test_ctrl_c_stops_a_launch_unless_the_program_handles_it():
    assert in_new_process(interrupt_a_launch, threads=2).splitlines() == ["raised False []", "1 True []"]


def fork_while_busy():
    kernel, stop = reversing(), threading.Event()
    check(kernel)

    def keep_busy():
        while not stop.is_set():
            check(kernel)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        busy, statuses = pool.submit(keep_busy), []
        for _ in range(10):
            if not (child := os.fork()):
                try:
                    others = len(thread_ids()) - 1
                    check(kernel)
                    os._exit(len(thread_ids()) - others)
                finally:
                    os._exit(99)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        stop.set()
        busy.result()
    print(*set(statuses))


@linux
def test_a_forked_child_starts_a_pool_of_its_own():
    assert in_new_process(fork_while_busy, threads=3) == "3"


def test_python_threads_launch_at_once_with_tiles_of_different_sizes():
    kernels = {width: reversing(width) for width in (1000, 4096)}

    def launch_often(seed):
        for turn in range(40):
            width = list(kernels)[(seed + turn) % 2]
            check(kernels[width], 64 + seed, width, seed)
        return seed

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(launch_often, range(6))) == list(range(6))


def test_python_runs_while_a_kernel_does():
    @T.prim_func
    def main(Flags: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=1):
            T.atomic_add(Flags[0], 1)
            for _ in T.serial(10**9):
                if T.atomic_add(Flags[1], 0, return_prev=True) == 1:
                    Flags[2] = 1
                    break

    kernel = tilecore.compile(main, target="cpu")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(5):  # the later calls go through the native launcher
            flags = np.zeros(3, "int32")
            running = pool.submit(kernel, flags)
            while not flags[0] and not running.done():
                pass
            flags[1] = 1
            running.result()
            assert flags[2] == 1


def test_a_failure_in_any_block_reaches_the_caller_and_the_pool_goes_on():
    @T.prim_func
    def main(X: T.Tensor((5000,), "int32"), Y: T.Tensor((5000, 256), "int32")):
        with T.Kernel(5000, threads=1) as block:
            T.device_assert(X[block] == 0, "a negative entry")
            T.fill(Y[block, :], 1)

    kernel = tilecore.compile(main, -1, "cpu")
    for block in (0, 2500, 4999):
        with pytest.raises(CheckError, match=r"(?s)a negative entry.*T\.device_assert"):
            kernel(-np.equal(np.arange(5000), block).astype("int32"))
        assert kernel(np.zeros(5000, "int32")).all()


WIDE = 1 << 22  # elements: a tile of 16 MiB, which no thread's stack holds


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def measure_arenas():
    kernel = reversing(WIDE)
    check(kernel, 0, WIDE)
    threading.stack_size(1 << 20)
    before = resident_bytes()
    for _ in range(6):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(check, kernel, 3, WIDE).result()
    print((resident_bytes() - before) / (4 * WIDE))


@linux
def test_a_thread_keeps_one_arena_off_its_stack_and_frees_it_at_its_end(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 20))  # so that what is freed leaves the process
    assert float(in_new_process(measure_arenas, threads=2)) < 3  # the worker's, and the last caller's at most


def exhaust_memory():
    kernel, small = reversing(WIDE), reversing()
    check(small)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 3 * WIDE, -1))
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        print("no limit")
        return
    with pytest.raises(tilecore.TileError) as refusal:
        kernel(np.zeros((0, WIDE), "int32"), np.zeros(0, "int32"))
    check(small, rows=20)
    print(refusal.value)


@linux
def test_tiles_that_do_not_fit_in_memory_are_an_error(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # or the allocator finds room that it reserved for other threads
    if (said := in_new_process(exhaust_memory, threads=2)) == "no limit":
        pytest.skip("this system ignores a limit on memory, as QEMU does")
    assert "bytes for its tiles, and they could not be allocated" in said


if __name__ == "__main__":
    globals()[sys.argv[1]]()
