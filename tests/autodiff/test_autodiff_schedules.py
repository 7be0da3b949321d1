"""What the backward programs are made of: which paths are taken, and what they keep."""

import math

import pytest
from machines import programs

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import visit
from tilecore_autodiff import split_vjp

pytest.importorskip("torch")
import attention_cases
import language_cases
from autodiff_kit import imported


def gemms(backward):
    """The number of GEMMs in each launch that has any."""
    return [count for launch in backward.launches if (count := len(visit.find(launch.body, ir.Gemm)))]


def added_atomically(backward):
    effects = [effect for launch in backward.launches for effect in visit.effects(launch.body)]
    return {effect.region.buffer.root.name for effect in effects if effect.mode is ir.Mode.UPDATE}


def has_checkpoints(backward):
    return any(tensor.name.endswith("_history") for tensor in backward.scratch)


def attention(length, causal=True):
    return split_vjp(programs.attention(T, 1, 16, length, 128, "bfloat16", causal, (128, 128), 2, 256), out_idx=3)


def test_attention_has_five_gemms_and_adds_only_to_the_queries_gradient_atomically():
    forward, backward = attention(1024)
    assert gemms(backward) == [5] and added_atomically(backward) == {"d_q_sum"}
    assert [saved.dims for saved in forward.params[4:]] == [(1, 16, 1024)] * 2


def test_attention_takes_memory_in_proportion_to_its_length():
    def extra_bytes(forward, backward):
        return sum(tensor.nbytes for tensor in (*forward.params[4:], *backward.scratch))

    assert extra_bytes(*attention(4096)) == 4 * extra_bytes(*attention(1024))


def test_a_causal_block_visits_only_the_tiles_that_reach_it():
    (launch,) = (launch for launch in attention(1024)[1].launches if visit.find(launch.body, ir.Gemm))
    (loop,) = visit.find(launch.body, ir.For)
    counts = [visit.substitute(loop.extent, {launch.blocks[0]: ir.build.const(k)}) for k in range(8)]
    assert list(map(ir.static, counts)) == [16, 14, 12, 10, 8, 6, 4, 2]


def test_attention_fits_the_registers_and_stores_under_two_gemms():
    lowered = tilecore.lower(attention(1024)[1], "cuda:sm_90a", until="overlap-products")
    (loop,) = (
        loop
        for launch in lowered.launches
        for loop in visit.find(launch.body, ir.For)
        if any(isinstance(s, ir.Async) for s in loop.body)
    )
    order = [getattr(stmt, "pending", "store") for stmt in loop.body if type(stmt).__name__ in ("Wait", "StagedStore")]
    assert order[-3:] == [2, "store", 0]
    assert sum(math.prod(gemm.c.dims) for gemm in visit.find(loop, ir.Gemm)) <= 224 * 256


@pytest.mark.parametrize("name", attention_cases.VARIANTS)
def test_each_spelling_of_an_online_softmax_telescopes(name):
    backward = split_vjp(
        attention_cases.attention(**attention_cases.VARIANTS[name]).program, ["Q", "K", "V"], out_idx=[5, 6]
    )[1]
    assert gemms(backward) == [5] and not has_checkpoints(backward)
    is_exchanged = not {"dK_sum", "dV_sum"} & added_atomically(backward)
    assert is_exchanged == (name != "scaled_query"), "only a loop of loaded length has no grid to become"


@pytest.mark.parametrize("second", ["goes on", "starts again"])
def test_a_softmax_over_two_loops_telescopes(second):
    assert not has_checkpoints(split_vjp(language_cases.pooling(second).program, out_idx=2)[1])


@pytest.mark.parametrize("name", attention_cases.DEPENDENT)
def test_a_maximum_that_does_not_cancel_is_checkpointed(name):
    program = attention_cases.attention(**attention_cases.DEPENDENT[name]).program
    assert has_checkpoints(split_vjp(program, ["Q", "K", "V"], out_idx=[5, 6])[1])


@pytest.mark.parametrize(("wrt", "count"), [("A", 1), ("B", 1), (None, 2)])
def test_a_matmul_gets_one_plain_gemm_for_each_gradient_that_is_wanted(wrt, count):
    program = programs.matmul(T, 512, 512, 512, "float16", "float16", True, (128, 256, 64), 3, 256)
    forward, backward = split_vjp(program, wrt, out_idx=2)
    assert gemms(backward) == [1] * count == [1] * len(backward.launches)
    assert not backward.scratch and not added_atomically(backward) and len(forward.params) == 3


@pytest.mark.parametrize("rows", [5000, T.dynamic("rows")])
def test_a_weights_gradient_is_summed_over_many_rows_before_it_is_added(rows):
    backward = split_vjp(programs.rms_norm(T, rows, 1024, "bfloat16", 1, 128), out_idx=2)[1]
    assert [tensor.name for tensor in backward.scratch] == ["dW_sum"] and len(backward.launches) == 3
    assert ir.static(backward.launches[1].grid[0]) <= 528


def test_a_gathered_element_joins_the_store_of_its_row():
    program = imported("benchmarks", "model.logits").cross_entropy(T, 64, 9000, (1, 4096), 256)
    (launch,) = split_vjp(program, of="Loss", out_idx=[2, 3])[1].launches
    assert len([store for store in visit.find(launch.body, ir.Store) if store.buffer.name == "dLogits"]) == 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_86"])
def test_the_blocks_fit_the_targets_shared_memory(arch):
    program = imported("benchmarks", "model.attention").linear_attention(T, 1, 2, 256, 128, (64, 64), 2, 128)
    for each in (program, programs.attention(T, 1, 2, 512, 128, "float16", True, (64, 64), 2, 128)):
        backward = split_vjp(each, out_idx=3, target=f"cuda:{arch}")[1]
        tilecore.lower(backward, f"cuda:{arch}", until="merge-shared-memory")  # which refuses a block that does not
