"""Every scalar operation, for every type, on edge values: per thread, in vector loops, and with constants."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest

import tilecore.language as T
from tilecore import ir
from tilecore.ir import build, semantics
from tilecore.ir.dtypes import BOOL, DTYPES, FLOAT64, INT32
from tilecore.ir.ops import OPS

INTEGERS = [DTYPES[f"{sign}int{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [DTYPES[name] for name in ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")]
TYPES = [*INTEGERS, *FLOATS, BOOL]
WIDER_THAN_FLOAT32 = ["int32", "uint32", "int64", "uint64", "float64"]
THREADS, COUNT = 256, 16  # every pair of a type's edge values gets a thread


def edges(dtype):
    if dtype.is_float:
        info = ml_dtypes.finfo(semantics.numpy_dtype(dtype))
        large, small, step = float(info.max), float(info.smallest_subnormal), float(info.eps)
        numbers = [
            0.0,
            -0.0,
            1,
            -1,
            0.5,
            -1.5,
            2.5,
            3,
            1 + step,
            0.3,
            -200,
            large,
            small,
            math.inf,
            -math.inf,
            math.nan,
        ]
        return semantics.cast(np.array(numbers), FLOAT64, dtype)
    low, high = dtype.limits
    numbers = [0, 1, -1, 2, 3, -3, 7, -7, 8, -8, 100, dtype.bits - 1, low, low + 1, high - 1, high]
    return np.array([build.const(number, dtype).value for number in numbers], semantics.numpy_dtype(dtype))


def operands(dtype):
    """Three arrays, of which the first two hold every pair of edge values."""
    values = edges(dtype)
    return np.repeat(values, COUNT), np.tile(values, COUNT), np.roll(np.repeat(values, COUNT), 37)


def operations(dtype):
    return [name for name, info in OPS.items() if info.meaning and dtype.kind in info.kinds]


def is_specified(name, args, dtype):
    """For which operands the result is defined."""
    if name in ("floordiv", "floormod", "truncdiv", "truncmod"):
        return args[1] != 0
    if name in ("shl", "shr"):
        return (args[1] >= 0) & (args[1] < dtype.bits)
    if name == "fma" and dtype == FLOAT64:  # the table's product is rounded
        with np.errstate(all="ignore"):
            return (np.abs(args[0] * args[1]) < 1e300) & (np.abs(args[0] * args[1]) > 1e-300)
    return np.ones(len(args[0]), bool)


def faults(name, args, got, source, result):
    """Descriptions of the wrong results, if any."""
    want = semantics.apply(name, args, source, result)
    right = got == want
    if result.is_float:
        with np.errstate(all="ignore"):
            a, b = got.astype(np.float64), want.astype(np.float64)
            info = ml_dtypes.finfo(want.dtype)
            right = (a == b) & ((np.signbit(a) == np.signbit(b)) | name.endswith(("min", "max")))
            right |= np.isnan(a) & np.isnan(b)
            if not OPS[name].exact or name == "fma":
                ulp = np.maximum(np.abs(b) * float(info.eps), float(info.smallest_subnormal))
                right |= np.isfinite(b) & (np.abs(a - b) <= ulp * (4 if result.bits >= 32 else 1))
    wrong = np.flatnonzero(~right & is_specified(name, args, source))[:2]
    return [f"{name}({', '.join(str(arg[at]) for arg in args)}) is {result} {got[at]}, not {want[at]}" for at in wrong]


def evaluate(machine, arrays, dtype, make):
    """What the expressions `make(*elements)` give for each element: thread by thread, and then in a parallel loop."""

    def tensor(name, shape, element):
        return ir.Buffer(name, build.shape_of(shape), element, ir.Scope.GLOBAL)

    inputs = [tensor(f"X{n}", (THREADS,), dtype) for n in range(len(arrays))]
    thread = ir.Var("tx", INT32)
    exprs = make(*(ir.Load(x, (thread,)) for x in inputs))
    groups = {t: [expr for expr in exprs if expr.dtype == t] for t in dict.fromkeys(expr.dtype for expr in exprs)}
    outputs = {t: tensor(f"Y_{t}", (2, len(group), THREADS), t) for t, group in groups.items()}

    def stores(form):
        rows = ((outputs[t], row, expr) for t, group in groups.items() for row, expr in enumerate(group))
        return tuple(ir.Store(y, (*build.shape_of((form, row)), thread), expr) for y, row, expr in rows)

    index = ir.Var("i", INT32)
    loop = ir.Parallel((index,), build.shape_of((THREADS,)), ir.visit.substitute(stores(1), {thread: index}))
    launches = (
        ir.Launch("each", (build.ONE,), (ir.Var("bx", INT32),), THREADS, thread, stores(0)),
        ir.Launch("vector", (build.ONE,), (ir.Var("bx", INT32),), THREADS // 4, ir.Var("tx", INT32), (loop,)),
    )
    params = (*inputs, *outputs.values())
    results = machine.run(ir.Kernel("main", params, launches), *arrays, out_idx=list(range(len(inputs), len(params))))
    by_type = dict(zip(outputs, results if isinstance(results, list) else [results], strict=True))
    return [(expr.dtype, by_type[expr.dtype][:, groups[expr.dtype].index(expr)]) for expr in exprs]


@pytest.mark.parametrize("dtype", TYPES)
def test_operations_and_casts_on_every_pair_of_edge_values(machine, dtype):
    arrays, names = operands(dtype), operations(dtype)

    def make(*args):
        casts = [build.cast(args[0], result) for result in TYPES]
        return [*(build.op(name, *args[: OPS[name].arity]) for name in names), *casts]

    found = [
        fault
        for name, (result, forms) in zip(
            names + ["cast"] * len(TYPES), evaluate(machine, arrays, dtype, make), strict=True
        )
        for got in forms
        for fault in faults(name, arrays[: OPS[name].arity], got, dtype, result)
    ]
    assert not found, "\n".join(dict.fromkeys(found))


@pytest.mark.parametrize("dtype", [*INTEGERS[::2], INTEGERS[3], *FLOATS[:4]])
def test_a_constant_operand_means_what_a_loaded_one_does(machine, dtype):
    names = ("mul", "div", "max") if dtype.is_float else ("floordiv", "floormod", "truncdiv", "shr")
    values, constants = operands(dtype)[0], edges(dtype)[[1, 2, 5, 8, 12, 15]]
    cases = [(name, np.full(THREADS, constant)) for name in names for constant in constants]
    cases = [(name, right) for name, right in cases if is_specified(name, (values, right), dtype).all()]

    def make(value):
        return [build.op(name, value, (float if dtype.is_float else int)(right[0])) for name, right in cases]

    results = zip(cases, evaluate(machine, [values], dtype, make), strict=True)
    found = [
        f for (name, b), (_, forms) in results for got in forms for f in faults(name, (values, b), got, dtype, dtype)
    ]
    assert not found, "\n".join(dict.fromkeys(found))


@pytest.mark.parametrize("dtype", TYPES)
def test_the_folder_agrees_with_the_table(dtype):
    arrays, number = [array[::3] for array in operands(dtype)], float if dtype.is_float else int
    constants = [[build.const(number(value), dtype) for value in array] for array in arrays]
    cases = [(name, BOOL if OPS[name].predicate else dtype) for name in operations(dtype)]
    found = []
    for name, result in cases + [("cast", result) for result in TYPES]:
        rows = zip(*constants[: OPS[name].arity], strict=True)
        folded = np.array([semantics.constant(build.make(name, row, result)) for row in rows])
        found += faults(name, arrays[: OPS[name].arity], folded, dtype, result)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_the_table_agrees_with_pythons_integers(dtype):
    def toward_zero(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    meanings = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")}
    meanings |= {"floormod": operator.mod, "shl": operator.lshift, "shr": operator.rshift, "min": min, "max": max}
    meanings |= {"truncdiv": toward_zero, "truncmod": lambda a, b: a - b * toward_zero(a, b)}
    left, right, _ = operands(dtype)
    for name, meaning in meanings.items():
        chosen = is_specified(name, (left, right), dtype)
        pairs = zip(left[chosen].tolist(), right[chosen].tolist(), strict=True)
        want = [build.const(value, dtype).value for value in itertools.starmap(meaning, pairs)]
        assert semantics.apply(name, (left[chosen], right[chosen]), dtype, dtype).tolist() == want, name


def check_rounding_to_bfloat16(machine, dtype):
    """At each size: just below a tie, the tie, and just above it. By way of float32, all three would be the tie."""
    tops = range(25, {"int32": 31, "uint32": 32, "int64": 63, "uint64": 64, "float64": 52}[dtype])
    cases = [
        (2**top + 2 ** (top - 8) + nudge, 2**top + (nudge > 0) * 2 ** (top - 7)) for top in tops for nudge in (-1, 0, 1)
    ]
    cases += [(2**top + 3 * 2 ** (top - 8) - 1, 2**top + 2 ** (top - 7)) for top in tops]
    cases += [(-number, -nearest) for number, nearest in cases if dtype[0] != "u"]

    @T.prim_func
    def main(X: T.Tensor((len(cases),), dtype), Y: T.Tensor((len(cases),), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(len(cases)):
                Y[i] = X[i].astype("bfloat16")

    numbers, nearest = zip(*cases, strict=True)
    assert machine.run(main, np.array(numbers, dtype), out_idx=1).tolist() == list(nearest)


@pytest.mark.parametrize("dtype", WIDER_THAN_FLOAT32)
def test_a_conversion_to_bfloat16_rounds_once(machine, dtype):
    check_rounding_to_bfloat16(machine, dtype)
