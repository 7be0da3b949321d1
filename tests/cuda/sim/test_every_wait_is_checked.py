"""Take one barrier, wait or fence at a time out of lowered kernels. The simulator must report its absence."""

import attrs
import numpy as np
import pytest
from machines import programs

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import CheckError
from tilecore.ir.printer import show
from tilecore_cuda import isa

ORDERING = (
    ir.Sync, ir.SyncWarp, ir.Commit, ir.Wait, isa.Fence, isa.BarrierWait, isa.BarrierArrive, isa.NamedArrive,
    isa.ClusterBarrier, isa.WaitUntilStored,
)  # fmt: skip


def matmul():
    """Seven tiles, so that one block of the persistent grid has three turns."""
    return programs.matmul(T, 448, 192, 160, "float16", "float16", False, (64, 192, 32), 3, 128), (448, 160), (160, 192)


def attention():
    return programs.attention(T, 1, 1, 256, 32, "float16", True, (128, 64), 2, 256), *[(1, 1, 256, 32)] * 3


def needed(body, repeats=False, produces=False):
    """For each ordering statement, whether these kernels would be wrong without it."""
    fenced = False
    for before, stmt, following in zip((None, *body), body, (*body[1:], None), strict=False):
        match stmt:
            case isa.Fence("barrier_init"):  # the barrier that follows serves a block that is not in a cluster
                yield False
            case isa.Fence("wgmma"):  # one fence may serve two MMAs
                yield not fenced
                fenced = True
            case ir.SyncWarp():  # before a release, the lanes have only just met at a wait for their GEMM
                yield not ir.visit.find([following], isa.BarrierArrive) and (repeats or isinstance(before, isa.Fence))
            case ir.Sync(count=int()) | ir.Wait("store") if not (
                following is None and len(body) > 1
            ):  # nothing precedes a first turn
                yield repeats
            case isa.BarrierArrive() | ir.Wait("load"):  # the last of them has nothing left to order
                yield repeats or produces
            case isa.BarrierWait() if produces:  # a slot that is filled only once is empty already
                yield repeats
            case isa.BarrierWait(barrier):  # the idle one only keeps ptxas from moving code
                yield barrier.buffer.name != "idle_barrier"
            case ir.Commit("load"):  # a later group may take in the loads
                yield repeats
            case _ if isinstance(stmt, ORDERING):
                yield True
        is_loop = isinstance(stmt, ir.For) and stmt.kind is not ir.LoopKind.UNROLLED
        for inner in ir.visit.bodies(stmt):
            yield from needed(inner, repeats or is_loop, produces or getattr(stmt, "producer", False))


def without_each(kernel):
    """Each needed statement, and the kernel that lacks it. One object may stand in several places, so they count."""
    (launch,) = kernel.launches
    found = [stmt for stmt in ir.visit.walk(launch.body) if isinstance(stmt, ORDERING)]

    def dropping(number):
        seen = iter(range(len(found)))
        return ir.visit.rewrite(launch.body, lambda s: () if isinstance(s, ORDERING) and next(seen) == number else None)

    for number, (stmt, is_needed) in enumerate(zip(found, needed(launch.body), strict=True)):
        if is_needed:
            yield stmt, attrs.evolve(kernel, launches=(attrs.evolve(launch, body=dropping(number)),))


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
    # On sm_80 each thread's results would replace only its own queries, so the barrier between them is spare.
    configs = {"tl.disable_shared_memory_reuse": (program, arch) == (attention, "sm_80")}
    configs["tilecore.cuda.disable_staged_stores"] = arch == "sm_80"  # it may reuse a stage that is long idle
    kernel = attrs.evolve(tilecore.lower(func, target, pass_configs=configs), outputs=(len(shapes),))
    arrays = [np.random.default_rng(seed).standard_normal(shape).astype("float16") for seed, shape in enumerate(shapes)]
    assert not is_reported(kernel, arrays, target)
    cases = [(stmt, is_reported(broken, arrays, target)) for stmt, broken in without_each(kernel)]
    assert len(cases) >= 4
    assert not [f"{number}: {show(stmt)}" for number, (stmt, reported) in enumerate(cases) if not reported]
