"""What the generator prints compiles, for every operation and type, and to the instructions that were meant."""

import re

import attrs
import pytest
from gemm_programs import matmul
from machine_ir import compiled, context, kernel, local, loop, make, op, raw, shared, tensor, thread, var
from pass_kit import small

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.context import FAST_MATH
from tilecore.errors import UnsupportedError
from tilecore.ir import build
from tilecore.ir.dtypes import DTYPES
from tilecore.ir.ops import COMBINERS, OPS
from tilecore_cuda import codegen, isa

TYPES = [dtype for dtype in DTYPES.values() if dtype != "handle"]
#: The types that are spelt differently before Hopper.
OLDER = [DTYPES[name] for name in ("bfloat16", "float8_e5m2")]
#: Each family's longer functions come from one library, which is slow to compile for every type.
LIBRARY = {name for name, info in OPS.items() if not info.exact} | {"fmod"}


def everything_on(dtype, outputs):
    x, staged = tensor(f"X_{dtype}", 64, dtype), shared(f"staged_{dtype}", 64, dtype)
    a, b, got = raw(x[thread]), raw(x[thread + 32]), var("got", dtype)
    names = [name for name, info in OPS.items() if info.meaning and dtype.kind in info.kinds]
    names = [name for name in names if name not in LIBRARY or dtype in ("float32", "float64") or name == "exp"]
    values = [build.op(name, *(a, b, a)[: OPS[name].arity]) for name in names]
    values += [build.cast(a, result) for result in TYPES] + [build.const(1, dtype), got.expr]
    values += [build.bitcast(a, result) for result in TYPES if result.bits == dtype.bits]
    body = [make(ir.Shuffle, got, "xor", a, 1)]
    body += [outputs[value.dtype].set(thread + 32 * row, value) for row, value in enumerate(values)]
    for combiner in ("exchange", *(name for name in COMBINERS if dtype.kind in OPS[name].kinds)):
        body += [
            make(ir.Atomic, combiner, x, (thread,), b),
            make(ir.Atomic, combiner, staged, (1,), b, var("old", dtype)),
        ]
    return x, body


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        *(("sm_90a", t) for t in TYPES),
        *(("sm_80", t) for t in OLDER),
        *(("sm_75", DTYPES[name]) for name in ("bfloat16", "float16", "float32")),
    ],
)
def test_every_operation_compiles(arch, dtype):
    outputs = {result: tensor(f"Y_{result}", 4096, result) for result in TYPES}
    x, body = everything_on(dtype, outputs)
    assert compiled(kernel([x, *outputs.values()], body), context(arch)).contents.startswith(b"\x7fELF")


def text_of(params, body, **fields):
    program, ctx = kernel(params, body), context(**fields)
    assert compiled(program, ctx).resources["stack_bytes"] == 0
    return codegen.generate(program, ctx).text


def test_only_fast_math_approximates():
    x = tensor("X", 32, "float32")
    body = [x.set(thread, op("div", op("exp2", x[thread]), x[thread]))]
    assert "approx" not in text_of([x], body)
    fast = text_of([x], body, options=ir.FrozenMap({FAST_MATH.key: True}))
    assert "ex2.approx.ftz.f32" in fast and "rcp.approx.ftz.f32" in fast


@pytest.mark.parametrize(("dtype", "form"), [("float16", "f16x2"), ("bfloat16", "bf16x2"), ("float8_e4m3fn", "e4m3x2")])
def test_pairs_convert_at_once_and_vectors_stay_in_registers(dtype, form):
    x, y, wide, narrow = (
        tensor("X", 512, "float32"),
        tensor("Y", 512, dtype),
        local("a", 16, "float32"),
        local("b", 16, dtype),
    )
    body = [
        make(ir.Move, wide.at(), x.at(thread * 16), 16),
        loop(8, lambda i: [make(isa.PackPair, narrow.at(2 * i), wide[2 * i], wide[2 * i + 1])]),
        make(ir.Move, y.at(thread * 16), narrow.at(), 16),
    ]
    text = text_of([x, y], body)
    assert f"{form}.f32" in text and "store_uint4((uint4*)(Y_" in text and "const float* __restrict__ X_" in text


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("negated", [lambda x: op("neg", x), lambda x: op("sub", 0, x)])
def test_ptxas_is_given_no_negation_of_a_run_time_integer(dtype, negated):
    """It has misplaced one that was a loop's bound, and the loop then ran once."""
    x = tensor("X", 32, dtype)
    assert "] = negate(X_[" in text_of([x], [x.set(thread, negated(x[thread]))])


@pytest.mark.parametrize(("offset", "wraps"), [(-8, True), (8, False)])
def test_an_index_wraps_where_only_a_part_of_its_sum_may_overflow(offset, wraps):
    """C++ may assume that `n + thread` does not overflow, though only `n + thread - 8` is promised not to."""
    x, n = tensor("X", 32, "int32"), tensor("N", 1, "int32")
    size = op("max", n[0], 0)
    assert ("wrap_add(max(" in text_of([x, n], [x.set(size + thread + offset, 1)])) == wraps


def test_a_negated_counter_of_an_unrolled_loop_still_indexes_registers():
    x, held = tensor("X", 128, "int32"), local("held", 4, "int32")
    fill = loop(4, lambda i: [held.set(op("bit_and", op("neg", i), 3), x[thread + 32 * i])])
    assert "negate" not in text_of([x], [fill, x.set(thread, held[1])])


def test_an_instruction_that_the_target_lacks_is_refused_with_its_line():
    stmt = make(isa.ClusterBarrier, "arrive")
    with pytest.raises(UnsupportedError, match=rf"(?s)needs sm_90.*sm_80.*py:{stmt.loc.line}"):
        codegen.generate(kernel([], [stmt]), context("sm_80"))


def test_names_and_messages_cannot_reach_the_code():
    x, y = tensor("int", 32, "int32"), tensor("größe*/ ;", 32, "int32")
    message = '"); __trap(); //\n%s\\'
    body = [y.set(thread, x[thread]), make(ir.Assert, x[0] < 1, message), ir.Print((message, thread.expr))]
    program = kernel([x, y], body)
    assert compiled(program) and '"); __trap' not in codegen.generate(program, context()).text


@pytest.mark.parametrize("name", ['my "old" kernels', 'a\\"b', "ends in \\", "two\nlines", "é中??/"])
def test_any_file_name_stays_text(name):
    out = tensor("out", 32, "int32")
    store = attrs.evolve(out.set(thread, 1), loc=ir.Loc(f"/home/{name}", 3))
    assert compiled(kernel([out], [store])).contents.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("blocks", "threads", "is_small"), [(132, 1024, True), (133, 256, False), (264, 128, True), (265, 128, False)]
)
def test_ptxas_may_spend_registers_where_the_grid_cannot_fill_a_multiprocessor(blocks, threads, is_small):
    def body(X, Y, n, t):
        Y[t] = X[t]

    program = small(body, threads, blocks)
    bounds = f"__launch_bounds__({threads}{', 1' if is_small else ''})"
    assert bounds in tilecore.compile(program, target="cuda:sm_90a").get_kernel_source()


@pytest.mark.parametrize(("arch", "is_told"), [("sm_80", True), ("sm_90a", False)])
def test_the_toolchain_is_told_the_range_of_a_threads_index_unless_there_is_wgmma(arch, is_told):
    source = tilecore.compile(matmul(), target=f"cuda:{arch}").get_kernel_source()
    assert ("__builtin_assume(threadIdx.x < " in source) == is_told


def test_registers_whose_first_use_is_an_update_start_from_zero():
    x, summed, stored = tensor("X", 32, "int32"), local("summed", 1, "int32"), local("stored", 1, "int32")
    updates = [summed.set(0, summed[0] + x[thread]), stored.set(0, x[thread]), stored.set(0, stored[0] + summed[0])]
    text = text_of([x], [*updates, x.set(thread, stored[0])])
    assert "summed_[1]{};" in text
    assert "stored_[1];" in text


@pytest.mark.parametrize("is_early", [True, False])
def test_a_row_that_is_loaded_before_a_reduction_and_used_after_it_is_not_delayed(is_early):
    @T.prim_func
    def main(X: T.Tensor((64, 1024), "float32"), Y: T.Tensor((64, 1024), "float32"), Z: T.Tensor((64, 1024))):
        with T.Kernel(64, threads=128) as row:
            x, y = (T.alloc_fragment((1024,), "float32") for _ in "xy")
            peak = T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], x)
            if is_early:
                T.copy(Y[row, :], y)
            T.reduce_max(x, peak, dim=0)
            if not is_early:
                T.copy(Y[row, :], y)
            for i in T.Parallel(1024):
                Z[row, i] = (x[i] - peak[0]) * y[i]

    text = tilecore.compile(main, target="cuda:sm_90a").get_kernel_source().partition("__global__")[2]
    events = re.findall(r"\([XY]_ \+|end_basic_block|__syncthreads", text)
    x, y, end, barrier = "(X_ +", "(Y_ +", "end_basic_block", "__syncthreads"
    assert events == ([x, y, end, barrier] if is_early else [x, barrier, y])


@pytest.mark.parametrize(("length", "is_rolled"), [(256, False), (512, True)])
def test_loops_over_an_array_of_twice_a_threads_registers_stay_rolled(length, is_rolled):
    x, held = tensor("X", 2 * length, "int32"), local("held", length, "int32")
    load, store = loop(length, lambda i: [held.set(i, x[i])]), loop(length, lambda i: [x.set(i + length, held[i])])
    text = codegen.generate(kernel([x], [load, store], threads=1), context()).text
    assert re.findall(r"#pragma.*", text) == ["#pragma unroll 1" if is_rolled else "#pragma unroll"] * 2
