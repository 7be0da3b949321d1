"""What the chip cannot do is refused, and the simulation and the header check can both fail."""

import attrs
import numpy as np
import pytest
from ascend_kit import DEVICE, SIMULATION, build, check_headers, needs_clang, widen_bfloat16
from machines import ints, programs

import tilecore
import tilecore.language as T
from tilecore.errors import CheckError, UnsupportedError
from tilecore_ascend.sim import runtime
from tilecore_ascend.sim.toolchain import HostCompiler
from tilecore_ascend.toolchains.header_check import HeaderCheck


@T.macro
def wide_floats(X, tx):
    wide = T.alloc_fragment((64,), "float64")
    T.copy(X[0, :64], wide)


@T.macro
def shuffles(X, tx):
    X[0, tx] = T.shfl_xor(X[1, tx], 1)


@T.macro
def fills_ub(X, tx):
    big = T.alloc_shared((256, 256), "float32")
    T.copy(X[0, 0], big)


@T.macro
def fills_l1(X, tx):
    big = T.alloc_shared((64, 4096), "float32")
    small = T.alloc_fragment((64, 64), "float32")
    T.copy(X[0, 0], big)
    T.gemm(big, big, small, transpose_B=True, clear_accum=True)


@T.macro
def fills_the_stack(X, tx):
    long = T.alloc_local((8192,), "float32")
    long[0] = X[0, 0]


@T.macro
def atomic_maximum(X, tx):
    T.atomic_max(X[0, 0], 1.0)


@T.macro
def swaps(X, tx):
    T.atomic_cas(X[0, 0], 0.0, 1.0)


@T.macro
def has_roles(X, tx):
    if tx < 32:
        T.fill(X[0, :], 1)


@T.macro
def loops_apart(X, tx):
    for k in T.serial(tx):
        X[k, tx] = 0


@T.macro
def prints(X, tx):
    T.print(X[0, 0])


@pytest.mark.parametrize(
    ("body", "line", "limit", "remedy"),
    [
        (wide_floats, "T.copy(X[0, :64], wide)", "float64", "Use one of float32, float16"),
        (shuffles, "T.shfl_xor", "no warps", "T.reduce_"),
        (
            fills_ub,
            "big = T.alloc_shared",
            "262144 bytes of UB (big 262144), and ascend:a2 has 188160",
            "smaller tiles",
        ),
        (fills_l1, "big = T.alloc_shared", "1048576 bytes of L1 (big 1048576), and ascend:a2 has 524288", "smaller"),
        (fills_the_stack, "long = T.alloc_local", "has 16384", "smaller"),
        (atomic_maximum, "T.atomic_max", "PTO only adds", "a second T.Kernel"),
        (swaps, "T.atomic_cas", "no such instruction", "one block"),
        (has_roles, "T.fill", "no threads", "threads=1"),
        (loops_apart, "for k in", "no threads", "T.Parallel"),
        (prints, "T.print", "cannot run T.print", '"interp"'),
    ],
)
def test_a_refusal_has_the_line_the_limit_and_the_remedy(body, line, limit, remedy):
    @T.prim_func
    def main(X: T.Tensor((256, 4096), "float32")):
        with T.Kernel(1, threads=64):
            body(X, T.get_thread_binding())

    with pytest.raises(UnsupportedError) as refusal:
        tilecore.lower(main, DEVICE)
    assert line in refusal.value.loc.quote() and limit in refusal.value.message and remedy in refusal.value.message


def test_other_chips_are_refused():
    assert tilecore.lower(widen_bfloat16, "ascend:910C").launches
    with pytest.raises(tilecore.TileError, match=r"A2 and A3.*not 'a5'"):
        tilecore.lower(widen_bfloat16, "ascend:a5")


def test_bfloat16_is_right_or_refused_and_never_taken_for_float16(pto):
    check_headers(widen_bfloat16)
    try:
        kernel = tilecore.compile(widen_bfloat16, -1, SIMULATION)
    except UnsupportedError as refusal:
        assert "silently compute in float16. Set CXX to GCC 14" in refusal.message
        assert refusal.loc.file.endswith("ascend_kit.py")
    else:
        assert kernel(ints(16, "bfloat16", 3, 4) / 2).tolist() == [101.5] * 16


def test_a_missing_compiler_or_header_is_named_with_its_variable(pto, monkeypatch, tmp_path):
    program = programs.add(T, 8, "float32", 8, 32)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(tilecore.TileError, match=r"no-such-compiler.*set CXX"):
        HostCompiler().identity()
    monkeypatch.setenv("PTO_INCLUDE_DIR", str(tmp_path))
    with pytest.raises(tilecore.TileError, match="Set PTO_INCLUDE_DIR"):
        tilecore.compile(program, target=SIMULATION)


def test_a_failed_assertion_is_an_error_that_leaves_the_arguments_alone(pto):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            X[0] = 5
            for i in T.Parallel(64):
                T.device_assert(X[i] >= 0, 'no "negative" counts')

    kernel, x = build(main), np.full(64, -1, "int32")
    with pytest.raises(CheckError, match=r'(?s)no "negative" counts.*T.device_assert'):
        kernel(x)
    assert x[0] == -1
    kernel(x := np.zeros(64, "int32"))
    assert x[0] == 5


def altered(kernel, old, new):
    source = kernel.artifact.source
    assert old in source.text
    return attrs.evolve(source, text=source.text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("tc::begin(flags);", 'assert(!"one of PTO\'s");', "one of PTO's"),
        ("tc::begin(flags);", "abort();", "the simulation stopped"),
        ("tc::window(A_", "tc::window(A_ + 1", "outside the tensor A"),
    ],
)
def test_the_users_process_outlives_the_simulations(pto, old, new, complaint):
    kernel = tilecore.compile(programs.add(T, 64, "float32", 64, 32), -1, SIMULATION)
    binary = HostCompiler().build(altered(kernel, old, new), kernel.recipe.ctx)
    with pytest.raises(CheckError, match=complaint):
        runtime.load(attrs.evolve(kernel.artifact, binary=binary))(ints(64, "float32"), ints(64, "float32"))


@needs_clang
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("float", "int64_t", "TADD"),
        ("float", "bfloat16_t", "TADD"),
        ("64>, 0>", "64>, 4>", "align"),
        ("64>, 0>", "64>, 196608>", "exceeds"),
        ("1, 64>", "1, 65>", "32 bytes"),
    ],
)
def test_the_header_check_holds_kernels_to_huaweis_own_rules(pto, old, new, complaint):
    configs = {"tilecore.toolchain": "header-check"}
    kernel = tilecore.compile(programs.add(T, 64, "float32", 64, 32), -1, DEVICE, configs)
    with pytest.raises(tilecore.TileError, match=f"static assertion failed.*{complaint}"):
        HeaderCheck().build(altered(kernel, old, new), kernel.recipe.ctx)
