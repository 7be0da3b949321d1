"""Launches on torch's OpenMP threads. Each case runs in a new process, and prints what it finds."""

import os
import subprocess
import sys

import pytest
from test_cpu_pool import check, reversing, thread_ids

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")


def in_new_process(case, **variables):
    env = {name: value for name, value in os.environ.items() if name != "TILECORE_NUM_THREADS"} | variables
    command = [sys.executable, __file__, case.__name__]
    done = subprocess.run(command, env=env | {"OPENBLAS_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def use_torch():
    import torch

    assert torch.ones(1 << 20).exp().min() > 2


def in_a_child(function):
    if (child := os.fork()) == 0:
        function()
        os._exit(0)
    print(os.waitpid(child, 0)[1])


def new_threads():
    use_torch()
    kernel, before = reversing(), thread_ids()
    check(kernel)
    print(len(thread_ids()) - len(before))


@pytest.mark.parametrize(("ours", "torchs", "started"), [("2", "2", "0"), ("3", "2", "2"), ("2", "1", "1")])
def test_the_pool_starts_no_thread_if_torch_has_as_many(ours, torchs, started):
    assert in_new_process(new_threads, TILECORE_NUM_THREADS=ours, OMP_NUM_THREADS=torchs) == [started]


def forking():
    """Libgomp's threads do not survive a fork, and it waits for them. First torch has started them, then a launch."""
    use_torch()
    in_a_child(lambda: check(reversing()))
    kernel = reversing()
    check(kernel)
    in_a_child(lambda: (use_torch(), check(kernel)))
    check(kernel)


def test_a_forked_child_never_waits_for_its_parents_threads():
    assert in_new_process(forking, TILECORE_NUM_THREADS="2", OMP_NUM_THREADS="2") == ["0", "0"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
