"""Every scalar operation, for every type, against the table that defines it."""

import random

import numpy as np
import pytest
from conformance.test_scalar_operations import (
    FLOATS,
    INTEGERS,
    THREADS,
    TYPES,
    WIDER_THAN_FLOAT32,
    check_rounding_to_bfloat16,
    faults,
    operands,
    operations,
)
from machines import Machine

import tilecore.language as T
from tilecore import ir
from tilecore.errors import UnsupportedError
from tilecore.ir import build, semantics
from tilecore.ir.dtypes import DTYPES, FLOAT32, FLOAT64, INT32
from tilecore.ir.ops import OPS


def evaluate(machine, arrays, dtype, make, **options):
    """What the expressions `make(*elements)` give for each element of some arrays."""
    count, (block, thread) = len(arrays[0]), (ir.Var(name, INT32) for name in ("block", "tx"))
    at = (build.add(build.mul(block, THREADS), thread),)

    def tensor(name, shape, element):
        return ir.Buffer(name, build.shape_of(shape), element, ir.Scope.GLOBAL)

    inputs = [tensor(f"X{n}", (count,), dtype) for n in range(len(arrays))]
    exprs = make(*(ir.Load(x, at) for x in inputs))
    outputs = {t: tensor(f"Y_{t}", (len(exprs), count), t) for t in dict.fromkeys(expr.dtype for expr in exprs)}
    body = tuple(ir.Store(outputs[expr.dtype], (build.const(row), *at), expr) for row, expr in enumerate(exprs))
    launch = ir.Launch("each", (build.const(-(-count // THREADS)),), (block,), THREADS, thread, body)
    kernel = ir.Kernel("main", (*inputs, *outputs.values()), (launch,))
    results = machine.run(kernel, *arrays, out_idx=list(range(len(inputs), len(kernel.params))), **options)
    by_type = dict(zip(outputs, results if isinstance(results, list) else [results], strict=True))
    return [(expr.dtype, by_type[expr.dtype][row]) for row, expr in enumerate(exprs)]


def flushed_faults(name, args, got, source, result):
    """As `faults`, apart from where a wide float is subnormal: WGSL lets an adapter take that for zero."""
    with np.errstate(all="ignore"):
        numbers = [*args, semantics.apply(name, args, source, result)]
        sizes = [np.abs(array.astype(np.float64)) for array in numbers]
    least = 2.0**-1022 if source == result == FLOAT64 else 2.0**-126
    kept = ~np.any([(size > 0) & (size < least) for size in sizes], axis=0)
    return faults(name, [arg[kept] for arg in args], got[kept], source, result)


def fuses(machine):
    """Whether `fma` rounds once. WGSL does not promise it, and the last bits of `exp`, `pow` and `div` rest on it."""
    arrays = np.float32([[1 + 2**-12], [1 + 2**-12], [-1 - 2**-11]])
    return evaluate(machine, list(arrays), FLOAT32, lambda *args: [build.op("fma", *args)])[0][1][0] == 2**-24


@pytest.mark.parametrize("dtype", TYPES)
def test_operations_and_casts_on_every_pair_of_edge_values(webgpu, dtype):
    names = [name for name in operations(dtype) if OPS[name].exact or dtype in (FLOAT32, "float16")]
    if dtype == FLOAT32 and not fuses(webgpu):
        names.remove("pow")
    arrays = operands(dtype)

    def make(*args):
        return [*(build.op(name, *args[: OPS[name].arity]) for name in names), *(build.cast(args[0], t) for t in TYPES)]

    results = zip(names + ["cast"] * len(TYPES), evaluate(webgpu, arrays, dtype, make), strict=True)
    found = [f for name, (t, got) in results for f in flushed_faults(name, arrays[: OPS[name].arity], got, dtype, t)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("dtype", [INTEGERS[0], INTEGERS[2], INTEGERS[3], FLOATS[0], FLOAT32])
def test_a_constant_operand_means_what_a_loaded_one_does(webgpu, dtype):
    """WGSL has no literal for infinity or NaN, and refuses a constant divisor of zero or a constant shift too far."""
    names = ("add", "mul", "div", "max", "lt", "ne") if dtype.is_float else ("floordiv", "floormod", "shr", "mul")
    values, others, _ = operands(dtype)
    cases = [(name, np.full(THREADS, others[at])) for name in names for at in (0, 1, 2, 5, 12, 14, 15)]

    def make(value):
        return [build.op(name, value, (float if dtype.is_float else int)(right[0])) for name, right in cases]

    results = zip(cases, evaluate(webgpu, [values], dtype, make), strict=True)
    found = [f for (name, b), (t, got) in results for f in flushed_faults(name, (values, b), got, dtype, t)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("portable", [False, True])
def test_functions_of_float32_are_within_four_units_and_quotients_are_exact(webgpu, portable):
    if not fuses(webgpu):
        pytest.skip("this adapter's fma rounds twice")
    random, count = np.random.default_rng(0), 1 << 14
    scales = np.exp2(np.concatenate([random.uniform(-4, 5, count), random.uniform(-60, 60, count)]))
    x = (scales * random.choice([-1, 1], 2 * count)).astype("float32")
    y = random.permutation(np.tile(x[:count], 2))
    names = [name for name in operations(FLOAT32) if not OPS[name].exact] + ["div", "sqrt", "fmod"]

    def make(*args):
        return [build.op(name, *args[: OPS[name].arity]) for name in names]

    results = evaluate(Machine("webgpu:portable") if portable else webgpu, [x, y], FLOAT32, make)
    pairs = zip(names, results, strict=True)
    found = [f for name, (t, got) in pairs for f in flushed_faults(name, [x, y][: OPS[name].arity], got, t, t)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_narrow_floats_decode_exactly_and_round_to_even(webgpu, name):
    dtype = DTYPES[name]
    codes = np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}")
    values = codes.view(semantics.numpy_dtype(dtype))
    unsigned = DTYPES[f"uint{dtype.bits}"]
    (_, wide), (_, bits) = evaluate(
        webgpu, [values], dtype, lambda x: [build.cast(x, FLOAT32), build.bitcast(x, unsigned)]
    )
    assert not flushed_faults("cast", [values], wide, dtype, FLOAT32)
    assert (bits == codes).all()  # even a NaN's

    exact = np.unique(wide[np.isfinite(wide)]).astype("float64")
    ties = ((exact[1:] + exact[:-1]) / 2).astype("float32")
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([65520, 3e38])])
    [(_, rounded)] = evaluate(webgpu, [near], FLOAT32, lambda x: [build.cast(x, dtype)])
    assert not flushed_faults("cast", [near], rounded, FLOAT32, dtype)


def test_the_correcting_step_of_a_quotient_on_edge_values(webgpu):
    """A CPU adapter's own kernels do not take that step."""
    if not fuses(webgpu):
        pytest.skip("this adapter's fma rounds twice")
    x, y, _ = operands(FLOAT32)

    def make(a, b):
        return [build.op("div", a, b), build.op("div", a, -1.5)]

    cases = ("div", [x, y]), ("div", [x, np.full_like(x, -1.5)])
    results = zip(cases, evaluate(Machine("webgpu:portable"), [x, y], FLOAT32, make), strict=True)
    assert not [fault for (name, args), (t, got) in results for fault in flushed_faults(name, args, got, t, t)]


def test_sums_are_not_regrouped(webgpu):
    """Drivers simplify `(x + y) - x` to `y`, which would undo compensated sums and rounding by a large constant."""
    x, y = np.full(THREADS, 2.0**24, "float32"), np.linspace(0, 9, THREADS, dtype="float32")

    def make(a, b):
        return [build.sub(build.add(a, b), a), build.add(build.add(b, 12582912.0), -12582912.0)]

    (_, lost), (_, whole) = evaluate(webgpu, [x, y], FLOAT32, make)
    assert (lost == (x + y) - x).all() and (whole == np.rint(y)).all()


@pytest.mark.parametrize("dtype", WIDER_THAN_FLOAT32)
def test_a_conversion_to_bfloat16_rounds_once(webgpu, dtype):
    check_rounding_to_bfloat16(webgpu, dtype)


def random_formula(chooser, leaves, depth):
    """Few leaves and constants, so that the laws of real numbers often apply."""
    dtype = leaves[0].dtype
    if not depth or chooser.random() < 0.15:
        large = 1e20 if dtype != "float16" else 2048
        return chooser.choice([*leaves, *leaves, build.const(chooser.choice([0, 1, -1, 3, large, 1 / large]), dtype)])
    a = random_formula(chooser, leaves, depth - 1)
    b = a if chooser.random() < 0.15 else random_formula(chooser, leaves, depth - 1)
    name, test = (
        chooser.choice(["add", "sub", "mul"] * 3 + ["neg", "abs", "select", "mask"]),
        build.op(chooser.choice(["lt", "le", "eq", "ne"]), a, b),
    )
    test = build.negate(test) if chooser.random() < 0.3 else test
    if name in ("select", "mask"):
        return build.select(test, a, b) if name == "select" else build.mul(leaves[0], build.cast(test, dtype))
    return build.op(name, *(a, b)[: OPS[name].arity])


def parts_of(formula):
    return [*(part for arg in (formula.args if isinstance(formula, ir.Op) else ()) for part in parts_of(arg)), formula]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_no_formula_is_rewritten_by_the_laws_of_real_numbers(webgpu, dtype):
    edges = [0.0, -0.0, 1, -1, -2.5, 2**-12, 2**15, np.inf, -np.inf, np.nan] + (
        [1e-9, 1e9, 1e30] if dtype != "float16" else []
    )
    arrays, formulas = [grid.ravel().astype(dtype) for grid in np.meshgrid(edges, edges)], []

    def make(x, y):
        chooser, root = random.Random(0), build.op("sqrt", x)
        formulas.extend([build.mul(build.op("div", x, y), y), build.op("div", x, x), build.mul(root, root)])
        formulas.append(build.op("neg", build.op("sub", x, y)))
        formulas.extend(random_formula(chooser, [x, y], 3) for _ in range(80))
        return formulas

    wrong = []
    for (_, got), formula in zip(evaluate(webgpu, arrays, DTYPES[dtype], make), formulas, strict=True):
        values, is_normal = {}, True
        for part in parts_of(formula):
            if isinstance(part, ir.Op):
                values[part] = semantics.apply(
                    part.name, [values[x] for x in part.args], part.args[-1].dtype, part.dtype
                )
            else:
                values[part] = (
                    semantics.constant(part) if isinstance(part, ir.Const) else arrays[int(part.buffer.name[1])]
                )
            is_normal &= (values[part] == 0) | ~(np.abs(values[part].astype("float64")) < 2.0**-126)
        wanted = values[formula]
        is_same = (got == wanted) & (np.signbit(got) == np.signbit(wanted)) | np.isnan(got) & np.isnan(wanted)
        if not (is_same | ~np.asarray(is_normal)).all():
            wrong.append(str(formula))
    assert not wrong, "\n".join(wrong)


def test_a_zero_that_reaches_a_product_through_a_tile_or_a_mask_keeps_nan(webgpu):
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Short: T.Tensor((4,), "bfloat16"), Y: T.Tensor((2, 8), "float32")):
        with T.Kernel(1, threads=32):
            padded = T.alloc_fragment((8,), "bfloat16")
            T.copy(Short[0], padded)
            Y[0, :], Y[1, :] = T.zeros((8,)) * X, padded * X

    y = webgpu.run(main, np.full(8, np.inf, "float32"), np.ones(4, "bfloat16"), out_idx=2)
    np.testing.assert_equal(y, [[np.nan] * 8, [np.inf] * 4 + [np.nan] * 4])


@pytest.mark.parametrize(
    ("target", "dtype", "name", "reason"),
    [
        ("webgpu:portable", "int64", "neg", "int64 needs the feature 'shader-int64'"),
        ("webgpu:portable", "float64", "neg", "float64 needs the feature"),
        ("webgpu", "float64", "exp", "no exp of float64"),
    ],
)
def test_what_an_adapter_cannot_compute_is_refused(webgpu, target, dtype, name, reason):
    with pytest.raises(UnsupportedError, match=reason):
        evaluate(Machine(target), [np.ones(4, dtype)], DTYPES[dtype], lambda x: [build.op(name, x)])
