"""Every scalar operation on edge values, on the vector unit and on the scalar unit."""

import numpy as np
import pytest
from ascend_kit import build as build_kernel
from ascend_kit import simulates_bfloat16
from conformance.test_scalar_operations import faults, operands, operations

from tilecore import ir
from tilecore.ir import build
from tilecore.ir.dtypes import DTYPES, INT32
from tilecore.ir.ops import OPS
from tilecore_ascend import chip, maths

pytestmark = pytest.mark.usefixtures("pto")


def evaluate(arrays, dtype, make):
    """Each of `make(*elements)` for every element, from a parallel loop and from a serial one."""
    count = build.const(len(arrays[0]))
    inputs = [ir.Buffer(f"X{n}", (count,), dtype, ir.Scope.GLOBAL) for n in range(len(arrays))]
    i, j, block, thread = (ir.Var(name, INT32) for name in ("i", "j", "block", "thread"))
    exprs = make(*(ir.Load(x, (i,)) for x in inputs))
    outputs = [ir.Buffer("Y", (build.const(2), count), expr.dtype, ir.Scope.GLOBAL) for expr in exprs]
    pairs = list(zip(outputs, exprs, strict=True))
    vector = [
        ir.visit.duplicate((ir.Parallel((i,), (count,), (ir.Store(y, (build.ZERO, i), e),)),))[0] for y, e in pairs
    ]
    scalar = ir.For(j, count, tuple(ir.Store(y, (build.ONE, j), ir.visit.substitute(e, {i: j})) for y, e in pairs))
    launch = ir.Launch("main", (build.ONE,), (block,), 1, thread, (*vector, scalar))
    kernel = ir.Kernel("main", (*inputs, *outputs), (launch,))
    results = build_kernel(kernel, list(range(len(inputs), len(kernel.params))))(*arrays)
    return [(expr.dtype, forms) for expr, forms in zip(exprs, results, strict=True)]


@pytest.mark.parametrize("name", ["float32", "float16", "int8", "int32", "uint64", "bool"])
def test_exact_operations_and_casts_on_every_pair_of_edge_values(name):
    dtype = DTYPES[name]
    arrays, x = operands(dtype), ir.Var("x", dtype)
    names = [n for n in operations(dtype) if OPS[n].exact and maths.is_available(ir.Op(n, (x,) * OPS[n].arity, dtype))]
    types = [DTYPES[each] for each in chip.DTYPES if each != "bfloat16" or simulates_bfloat16()]

    def make(*args):
        return [*(build.op(n, *args[: OPS[n].arity]) for n in names), *(build.cast(args[0], t) for t in types)]

    results = zip(names + ["cast"] * len(types), evaluate(arrays, dtype, make), strict=True)
    found = [
        f"{unit}: {fault}"
        for n, (result, forms) in results
        for unit, got in zip(("vector", "scalar"), forms, strict=True)
        for fault in faults(n, arrays[: OPS[n].arity], got, dtype, result)
    ]
    assert not found, "\n".join(found)


def test_approximate_functions_are_close_and_keep_their_special_values():
    dtype, rng = DTYPES["float32"], np.random.default_rng(0)
    usual = [rng.choice([-1, 1], 256) * 10 ** rng.uniform(-4, rng.choice([1, 7.2], 256)) for _ in range(2)]
    arrays = [np.concatenate(both).astype("float32") for both in zip(operands(dtype), usual, strict=False)]
    arrays[0][arrays[0] == np.finfo("float32").max] = 1e38  # its first power may round to infinity
    names = [name for name in operations(dtype) if not OPS[name].exact]
    results = evaluate(arrays, dtype, lambda *args: [build.op(name, *args[: OPS[name].arity]) for name in names])
    for name, (_, forms) in zip(names, results, strict=True):
        want = ir.semantics.apply(name, arrays[: OPS[name].arity], dtype, dtype)
        is_periodic = name in ("sin", "cos", "tan")
        want = np.where(is_periodic & (np.abs(arrays[0]) > 2**24), np.nan, want)
        for got in forms:
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7 if is_periodic else 1e-37, err_msg=name)
