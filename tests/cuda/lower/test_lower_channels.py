"""lower-channels: each slot of a channel gets two mbarriers, which say that it is full and that it is empty."""

import pytest
from gemm_programs import attention, matmul, multiply
from pass_kit import after, kinds

import tilecore.language as T
from tilecore import ir
from tilecore_cuda import isa
from tilecore_cuda.nodes import EndBasicBlock


def lowered(func, configs=None):
    result = after("lower-channels", func, configs).simulated()
    assert not result.find(ir.Handover)
    return result


def arrivals(result):
    """The arrivals that make a slot full, and that make it empty."""
    return [ir.int_of(init.count) for init in result.find(isa.BarrierInit)]


@pytest.mark.parametrize(("configs", "empty"), [({}, 2), ({"tl.disable_wgmma": True}, 8)], ids=["wgmma", "mma.sync"])
def test_each_warpgroup_or_else_each_warp_releases_a_slot(configs, empty):
    assert arrivals(lowered(matmul(128, 32, 192, tile=(128, 32, 32), threads=256), configs)) == [1, empty]


def test_a_tile_that_threads_also_read_is_released_by_each_warp():
    def work(s):
        multiply(s)
        for i, j in T.Parallel(64, 64):
            s.c[i, j] += s.a[j, 0]

    assert 4 in arrivals(lowered(matmul(64, 64, work=work)))[1::2]


def test_only_the_threads_that_fill_a_slot_wait_for_it():
    """The producer's threads gather `g`, and one of them starts TMA for the rest. The others could fall behind."""

    def before(s):
        g = T.alloc_shared((64, 32), "float16")
        for k in T.Pipelined(3, num_stages=2):
            for i, j in T.Parallel(64, 32):
                g[i, j] = s.A[s.Flags[i] % 64, k * 32 + j]
            T.gemm(g, g, s.c, transpose_B=True)

    result = lowered(matmul(64, 64, 256, before=before))
    assert sorted(arrivals(result)[::2]) == [1, 257]
    assert sum(kinds(branch.then) == ["BarrierWait"] for branch in result.find(ir.If)) == 1


@pytest.mark.parametrize("use", ["skipped", "of no iterations"])
def test_a_warp_cannot_fall_behind_where_no_gemm_holds_its_warpgroup_together(use):
    def work(s):
        if use == "skipped":
            if s.k % 4 == s.n:
                multiply(s)
        else:
            for _ in T.serial(s.k % 2):
                multiply(s)

    assert arrivals(lowered(matmul(64, 64, 512, work=work))) == [1, 4]


def test_the_end_of_a_basic_block_is_a_wait_at_a_barrier_that_stands_still():
    def between(s):
        peak = T.alloc_fragment((64,), "float32")
        T.reduce_max(s.logits, peak, dim=1)
        for i, j in T.Parallel(64, 32):
            s.logits[i, j] -= peak[i]

    result = after("lower-channels", attention(between=between)).simulated(4)
    before = result.before.launches[0].body
    assert (len(ir.visit.find(before, ir.Receive)), len(ir.visit.find(before, EndBasicBlock))) == (5, 1)
    assert not result.find(EndBasicBlock)
    assert [wait.barrier.buffer.name for wait in result.find(isa.BarrierWait)].count("idle_barrier") == 1


def test_a_multicast_slot_waits_for_both_blocks_and_neither_leaves_early():
    result = lowered(matmul(64, 128, 136))
    assert arrivals(result) == [1, 2]
    assert kinds(result.launch.body[-2:]) == ["ClusterBarrier"] * 2


def test_the_barriers_lie_after_every_other_buffer():
    result = lowered(matmul(64, 64, stages=3))
    (barriers,) = result.launch.placement.keys() - result.before.launches[0].placement.keys()
    assert barriers.dims == (2, 3) and result.launch.placement[barriers] >= result.before.launches[0].shared_bytes


def test_a_launch_without_a_producer_is_left():
    assert not after("lower-channels", matmul(stages=0)).changed
