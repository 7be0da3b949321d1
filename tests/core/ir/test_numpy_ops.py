"""A plugin's operation, defined once by a reference in NumPy, on every target."""

import attrs
import numpy as np
import pytest
from machines import Machine, ints, normal

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import UnsupportedError
from tilecore.language.intrinsic import emit, expr, region


def bumped(x):
    y = x.copy()
    y[1, 2:5] = 7
    y[y < 0] = 0.5
    y += 1
    return y


REFERENCES = {
    "logsumexp": lambda x: np.log(np.exp(x - x.max(1, keepdims=True)).sum(1)) + x.max(1),
    "standardised": lambda x: (x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + 1e-5),
    "total": lambda x: np.linalg.norm(x) + np.abs(x).sum() + x.std(),
    "moves": lambda x: np.roll(x, 3, 1)[::-1] + np.flip(x, 1) + x.T.reshape(6, 20) + np.repeat(x[:, ::2], 2, 1),
    "joined": lambda x: np.concatenate([x[:, 1:] - x[:, :-1], np.zeros((6, 1), x.dtype)], 1) + np.stack([x, -x])[1],
    "masks": lambda x: np.tril(x, 2) + np.where(np.arange(20) % 3 == 1, x, 2) * np.linspace(0, 1, 20),
    "positions": lambda x: x.argmax(1) * 100 + np.argmin(x, 1) + np.argmax(x),
    "gathers": lambda x: (
        np.take_along_axis(x, (x > 0).cumsum(1) - 1, 1) + x[:, (x[0] > 0) * 3] + x[np.arange(6), x.argmax(1)][:, None]
    ),
    "products": lambda x: (x @ x.T) @ x + np.outer(x[:, 0], x[0]) + x[0] @ x[1],
    "scans": lambda x: np.maximum.accumulate(x, 1) + np.cumsum(x, 0) + np.cumprod(np.clip(x, 0.9, 1.1), 1),
    "sorts": lambda x: np.sort(x, 0) + np.round(x).argsort(kind="stable") + np.sort(x, None)[:20],
    "tests": lambda x: (x > 1).any(1) + 2 * (x > -2).all(1).astype("int32") + np.count_nonzero(x > 0, 1) // 2,
    "functions": lambda x: np.sign(x) * np.tanh(x) ** 2 + np.logaddexp(x, 0) + np.round(x) + 2.0**x + np.diff(x).max(),
    "assignments": bumped,
    "without NaN": lambda x: np.fmax.accumulate(x, 1) + np.fmin.reduce(x, 1, keepdims=True),
    "divisions": lambda x: x % 0.3 + x // -0.7 + (x * 9).astype("int32") // (x > 0).astype("int32"),
    "shifts": lambda x: (np.uint8(1) << np.abs(x * 6).astype("uint8")) + (-100 >> (x * 30).astype("int32")),
}
UNTRACEABLE = {
    "numpy.median": lambda x: x - np.median(x),
    "needs the value of an element": lambda x: x if x.sum() > 0 else -x,
    "depends on the data": lambda x: x + x[x > 0].sum(),
    "OverflowError": lambda x: x + (np.abs(x).astype("uint8") == -1),
    "arguments that are not supported": lambda x: x + np.sum(x, where=x > 0),
}


@attrs.frozen
class Apply(ir.NumpyOp):
    name: str
    src: ir.Region
    dst: ir.Region

    def reference(self, src):
        return (REFERENCES | UNTRACEABLE)[self.name](src)


def applying(name, shape, dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((6, 20), dtype), Y: T.Tensor(shape or (1,), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared((6, 20), dtype)
            T.copy(X, x)
            emit(Apply(name, region(x), region(Y)))

    return main


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_runs_on_every_target(name, machine):
    x = normal((6, 20), "float32")
    with np.errstate(all="ignore"):
        want = np.asarray(REFERENCES[name](x))
    np.testing.assert_allclose(
        machine.run(applying(name, want.shape), x, out_idx=1), want.reshape(want.shape or 1), 1e-4, 1e-4
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_a_reference_gets_narrow_floats_as_float32_and_integers_as_they_are(dtype, machine):
    x = ints((6, 20), dtype, 0, 200)
    want = REFERENCES["standardised"](x.astype("float32"))
    np.testing.assert_allclose(machine.run(applying("standardised", (6, 20), dtype), x, out_idx=1), want, 1e-4, 1e-4)


def test_nan_counts_as_numpy_counts_it(machine):
    x = normal((6, 20), "float32")
    x[1, [4, 9]], x[2, :], x[3, 5], x[4, :], x[5, :3] = np.nan, -np.inf, np.inf, np.nan, np.nan
    for name in ("positions", "scans", "without NaN"):
        with np.errstate(all="ignore"):
            want = REFERENCES[name](x)
        np.testing.assert_allclose(machine.run(applying(name, want.shape), x, out_idx=1), want, 1e-4, 1e-4)


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_cannot_be_traced_still_runs_on_the_interpreter(reason):
    x, program = normal((6, 20), "float32"), applying(reason, (6, 20))
    np.testing.assert_array_equal(Machine("interp").run(program, x, out_idx=1), UNTRACEABLE[reason](x))
    with pytest.raises(UnsupportedError, match=rf"(?s)reference of Apply.*{reason}.*lowering rule.*emit\(Apply"):
        tilecore.compile(program, 1, "cpu")


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_a_result_of_the_wrong_shape_is_refused_with_both_shapes(target):
    with pytest.raises(tilecore.TileError, match=r"(?s)shape \(6,\), and its `dst` has \(6, 20\).*emit\(Apply"):
        Machine(target).run(applying("logsumexp", (6, 20)), normal((6, 20), "float32"), out_idx=1)


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_a_fault_of_the_references_own_gets_the_line(target, monkeypatch):
    monkeypatch.setitem(REFERENCES, "faulty", lambda x: x.sum(2))
    with pytest.raises(tilecore.TileError, match=r"(?s)reference of Apply raised AxisError.*emit\(Apply"):
        Machine(target).run(applying("faulty", (6,)), normal((6, 20), "float32"), out_idx=1)


@attrs.frozen
class Rotate(ir.NumpyOp):
    """Two results, which replace the operands, and a scalar that is known only at run time."""

    results = ("a", "b")

    a: ir.Region
    b: ir.Region
    angle: ir.Expr

    def reference(self, a, b, angle):
        return a * np.cos(angle) - b[::-1] * np.sin(angle), a * np.sin(angle) + b * np.cos(angle)


@T.prim_func
def rotating(X: T.Tensor((2, 50), "float32"), angle: T.float32):
    with T.Kernel(2, threads=32) as block:
        for k in range(2):
            emit(
                Rotate(
                    region(X[0, block * 25 : block * 25 + 25]),
                    region(X[1, block * 25 : block * 25 + 25]),
                    expr(angle * k),
                )
            )


def test_all_operands_are_read_before_any_result_is_stored(machine):
    x = normal((2, 50), "float32")
    want = x.copy()
    for half in (slice(25), slice(25, 50)):
        want[0, half], want[1, half] = Rotate.reference(None, x[0, half], x[1, half], np.float32(0.7))
    np.testing.assert_allclose(machine.run(rotating, x, 0.7)[0], want, 1e-5, 1e-5)


def test_ascend_runs_a_reference(pto):
    x = normal((6, 20), "float32")
    got = Machine("ascend-sim:a2").run(applying("logsumexp", (6,)), x, out_idx=1)
    np.testing.assert_allclose(got, REFERENCES["logsumexp"](x), 1e-4)
