"""A lane that gathers pages by TMA by itself elects itself, so that ptxas knows it to be alone."""

import re

import numpy as np
import pytest
from gemm_programs import matmul
from numpy.testing import assert_array_equal

import tilecore
import tilecore.language as T

PAGES = 6
#: Who loads, given a thread's index and the number of pages; how many threads that is; and the elections' masks.
LOADERS = {
    "the first thread": (lambda thread, count: thread == 0, 1, [1]),
    "a thread within a warp": (lambda thread, count: thread == 37, 1, [1 << 5]),
    "the last thread": (lambda thread, count: thread > 62, 1, [1 << 31]),
    "a thread, if there is work": (lambda thread, count: T.And(count > 0, thread == 3), 1, [1 << 3]),
    "two lanes of a warp": (lambda thread, count: thread < 2, 2, []),
}


def gather(is_loader, loaders):
    """The loaders fetch the pages of a table, while the other lanes of their warp already wait for them."""

    @T.prim_func
    def main(
        X: T.Tensor((64, 32), "int32"), Table: T.Tensor((PAGES + 1,), "int32"), Y: T.Tensor((PAGES, 8, 32), "int32")
    ):
        with T.Kernel(1, threads=64):
            pages, full = T.alloc_shared((PAGES, 8, 32), "int32"), T.alloc_barrier(loaders)
            if is_loader(T.get_thread_binding(), Table[PAGES]):
                for page in T.serial(Table[PAGES]):
                    T.tma_copy(X[Table[page] * 8, 0], pages[page, :, :], barrier=full)
                T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(pages, Y)

    return main


def masks(program, target="cuda:sm_90a"):
    source = tilecore.compile(program, target=target).get_kernel_source()
    return [int(mask) for mask in re.findall(r"&& elect\((\d+)u\)", source)]


@pytest.mark.parametrize("case", LOADERS)
def test_only_a_lane_that_is_known_to_be_alone_is_elected(case):
    is_loader, loaders, expected = LOADERS[case]
    assert masks(gather(is_loader, loaders)) == expected


@pytest.mark.parametrize("case", LOADERS)
def test_the_elected_lane_is_the_one_that_the_program_chose(hopper, case):
    x, table = np.arange(64 * 32, dtype="int32").reshape(64, 32), np.array([5, 0, 7, 7, 2, 1, PAGES], "int32")
    kernel = tilecore.compile(
        gather(*LOADERS[case][:2]), [-1], hopper.target, pass_configs={"tilecore.cuda.watchdog": True}
    )
    assert_array_equal(hopper.get(kernel(hopper.put(x), hopper.put(table))), x.reshape(8, 8, 32)[table[:PAGES]])


def paged_matmul(first_column):
    def before(s):
        g, h = (T.alloc_shared((64, 32), "float16") for _ in "gh")
        for k in T.Pipelined(3, num_stages=2):
            column = first_column(s, k) * 32
            T.copy(s.A[0, column], g)
            T.copy(s.B[0, column], h)
            T.gemm(g, h, s.c, transpose_B=True)

    return matmul(64, 64, 256, before=before)


@pytest.mark.parametrize(("arch", "expected"), [("sm_90a", [1]), ("sm_120", [1]), ("sm_80", [])])
def test_a_generated_producer_is_elected_only_if_it_reads_a_table(arch, expected):
    assert masks(paged_matmul(lambda s, k: s.Flags[k]), f"cuda:{arch}") == expected
    assert masks(paged_matmul(lambda s, k: k), f"cuda:{arch}") == []


def test_there_is_no_election_in_every_iteration():
    """The producer's threads gather `g` together, and one of them starts TMA in each iteration."""

    def before(s):
        g, h = (T.alloc_shared((64, 32), "float16") for _ in "gh")
        for k in T.Pipelined(3, num_stages=2):
            T.copy(s.B[0, s.Flags[k] * 32], h)
            for i, j in T.Parallel(64, 32):
                g[i, j] = s.A[s.Flags[i] % 64, k * 32 + j]
            T.gemm(g, h, s.c, transpose_B=True)

    source = tilecore.compile(matmul(64, 64, 256, before=before), target="cuda:sm_90a").get_kernel_source()
    assert "tma_load" in source and "elect(" not in source
