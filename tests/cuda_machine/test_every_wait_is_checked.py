"""Take one barrier, wait or fence at a time out of lowered kernels. The simulator must report its absence."""

import runpy
import types
from pathlib import Path

import attrs
import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import CheckError
from tilecore_cuda import isa

programs = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "programs.py")))

ORDERING = (
    ir.Sync, ir.SyncWarp, ir.Commit, ir.Wait, isa.Fence, isa.BarrierWait, isa.BarrierArrive, isa.NamedArrive,
    isa.ClusterBarrier, isa.WaitUntilStored,
)  # fmt: skip


def matmul(k=192):
    return programs.matmul(T, 256, 192, k, "float16", "float16", False, (64, 192, 32), 3, 128), (256, k), (k, 192)


def attention():
    return programs.attention(T, 1, 1, 384, 32, "float16", True, (128, 64), 2, 256), *[(1, 1, 384, 32)] * 3


def without_each(kernel):
    """Each ordering statement, and the kernel that lacks it."""
    (launch,) = kernel.launches

    def dropping(body, number):
        """One object may stand in several places, so they are told apart by counting."""
        seen = iter(range(len(found)))
        return ir.visit.rewrite(body, lambda stmt: () if isinstance(stmt, ORDERING) and next(seen) == number else None)

    found = [stmt for stmt in ir.visit.walk(launch.body) if isinstance(stmt, ORDERING)]
    for number, stmt in enumerate(found):
        yield stmt, attrs.evolve(kernel, launches=(attrs.evolve(launch, body=dropping(launch.body, number)),))


def is_reported(kernel, arrays, target):
    try:
        tilecore.compile(kernel, target=target, pipeline=tilecore.Pipeline(()))(*arrays)
    except CheckError:
        return True
    return False


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("program", [matmul, attention])
def test_a_missing_barrier_or_wait_is_reported(program, arch):
    (func, *shapes), target = program(), f"cuda-sim:{arch}"
    kernel = attrs.evolve(tilecore.lower(func, target), outputs=(len(shapes),))
    arrays = [np.random.default_rng(seed).standard_normal(shape).astype("float16") for seed, shape in enumerate(shapes)]
    assert not is_reported(kernel, arrays, target)
    unnoticed = [
        (n, str(ir.printer.show(stmt)))
        for n, (stmt, broken) in enumerate(without_each(kernel))
        if not is_reported(broken, arrays, target)
    ]
    print(*[f"{n} {ir.printer.show(s)[:90]}" for n, (s, _) in enumerate(without_each(kernel))], sep="\n")
    assert not unnoticed, [n for n, _ in unnoticed]
