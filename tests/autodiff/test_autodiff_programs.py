"""`vjp` and `split_vjp` with NumPy: their signatures, what they refuse, and a plugin's rule."""

import subprocess
import sys

import attrs
import numpy as np
import pytest
from machines import normal, programs

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import GradientWarning, TileError
from tilecore.ir import build, elements, printer
from tilecore.language.intrinsic import emit, region
from tilecore_autodiff import NotDifferentiableError, split_vjp, vjp

Row = T.Tensor((32,), "float32")
x, g = normal(32, "float32"), normal(32, "float32", seed=1)


def run(program, *args):
    return tilecore.compile(program, target="interp")(*args)


def kernel_of(work):
    """A program in which a macro computes `Y` from `X`."""
    work = T.macro(work)

    @T.prim_func
    def main(X: Row, Y: Row):
        with T.Kernel(1, threads=32):
            work(X, Y, T.get_thread_binding())

    return main


def test_the_program_changes_no_argument_and_can_be_printed_and_exported(tmp_path):
    @T.prim_func
    def update(X: Row, rate: T.float32, State: Row):
        with T.Kernel(1, threads=32):
            State[:] = State * State * rate + X

    backward, state = vjp(update, ["State", "rate"]), x + 1
    assert [param.name for param in backward.params] == ["X", "rate", "State", "dState_out", "dState", "drate"]
    assert ir.parse(printer.show(backward)) == backward
    tilecore.compile(backward, target="cpu").export(tmp_path / "backward.tile")
    d_state, d_rate = tilecore.load(tmp_path / "backward.tile")(x, 0.5, state, g)
    np.testing.assert_array_equal(state, x + 1)
    np.testing.assert_allclose(d_state, g * state, rtol=1e-6)
    np.testing.assert_allclose(d_rate, [g @ state**2], rtol=1e-5)


def test_the_two_programs_give_what_the_one_does():
    program = programs.attention(T, 1, 1, 32, 16, "float32", True, (16, 16), 2, 32)
    q, k, v, d_out = (normal((1, 1, 32, 16), "float32", seed) for seed in range(4))
    forward, backward = split_vjp(program, out_idx=3)
    known = dict(zip((param.name for param in forward.params), (q, k, v, *run(forward, q, k, v)), strict=True))
    found = run(backward, *(known[param.name] for param in backward.params if param.name in known), d_out)
    np.testing.assert_array_equal(found, run(vjp(program, out_idx=3), q, k, v, d_out))


def test_a_derivative_can_be_differentiated():
    def cube(X, Y, t):
        Y[t] = X[t] ** 3

    np.testing.assert_allclose(run(vjp(vjp(kernel_of(cube), out_idx=1), "X"), x, g, g), 6 * x * g * g, rtol=1e-5)


def test_an_output_that_is_only_added_to_starts_at_zero():
    @T.prim_func
    def main(X: Row, Total: T.Tensor(1, "float32"), Y: Row):
        with T.Kernel(1, threads=32):
            T.atomic_add(Total[0], X[T.get_thread_binding()])
        with T.Kernel(1, threads=32):
            Y[:] = X * Total[0]

    np.testing.assert_allclose(run(vjp(main, of="Y", out_idx=[1, 2]), x, g), g * x.sum() + g @ x, rtol=1e-5)


@pytest.mark.parametrize("style", ["by thread", "in a parallel loop"])
def test_random_numbers_are_those_of_the_forward_pass(style):
    def dropout(X, Y, t):
        T.rng_init(7)
        if style == "by thread":
            Y[t] = X[t] * T.cast(T.rng_rand_float() < 0.5, "float32")
        else:
            for i in T.Parallel(32):
                Y[i] = T.if_then_else(T.rng_rand_float() < 0.5, X[i], 0)

    is_kept = tilecore.compile(kernel_of(dropout), 1, "interp")(x) != 0
    assert 5 < is_kept.sum() < 27
    np.testing.assert_array_equal(run(vjp(kernel_of(dropout), out_idx=1), x, g), g * is_kept)


def test_a_small_fragment_is_each_threads_own_and_a_variable_may_be_declared_outside_its_loop():
    def work(X, Y, t):
        own, tile, spare = T.alloc_fragment(1, "float32"), T.alloc_shared(32, "float32"), T.alloc_var("float32")
        own[0] = X[t] * X[t]
        tile[t] = own[0]
        for i in T.Parallel(32):
            spare = tile[i]
            Y[i] = spare * X[i]

    np.testing.assert_allclose(run(vjp(kernel_of(work), out_idx=1), x, g), 3 * x * x * g, rtol=1e-5)


def test_the_bits_of_integers_may_be_used_and_an_atomic_count_is_recorded():
    @T.prim_func
    def main(X: Row, Packed: T.Tensor(8, "int32"), Count: T.Tensor(1, "int32"), Y: Row):
        with T.Kernel(1, threads=32):
            t, words = T.get_thread_binding(), T.alloc_shared(8, "int32")
            T.copy(Packed, words)
            Y[T.atomic_add(Count[0], 1, return_prev=True)] = X[t] * T.view(words, (32,), "int8")[t]

    weights, count = np.arange(-16, 16, dtype="int8"), np.zeros(1, "int32")
    found = run(vjp(main, out_idx=3), x, weights.view("int32"), count, np.ones(32, "float32"))
    np.testing.assert_array_equal(found, weights)


def bit_trick(X, Y, t):
    Y[t] = T.reinterpret(T.reinterpret(X[t], "int32") + (1 << 23), "float32")


def view_of_bits(X, Y, t):
    Y[t] = T.view(X, dtype="int32")[t] * 2.0**-23


def external_call(X, Y, t):
    Y[t] = T.call_extern("float32", "cube", X[t])


def numbered_barrier(X, Y, t):
    Y[t] = T.sync_threads(1, 32) or X[t]


def lock(X, Y, t):
    Y[t] = T.atomic_cas(Y[t], 0, X[t])


def order_of_atomics(X, Y, t):
    Y[t] = T.atomic_add(Y[0], X[t], return_prev=True)


def exchange(X, Y, t):
    T.atomic_exchange(Y[0], X[t])


def made_tensor(X, Y, t):
    Y[t] = T.make_tensor(T.address_of(X[0]), (32,), "float32")[t]


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (bit_trick, "bits of a float"),
        (view_of_bits, "bits of a float"),
        (external_call, "external function `cube`"),
        (numbered_barrier, "synchronisation"),
        (lock, "synchronisation"),
        (order_of_atomics, "order of the threads"),
        (exchange, "which atomic exchange comes last"),
        (made_tensor, "made from an address"),
    ],
)
def test_what_has_no_derivative_is_refused_with_its_line(work, reason):
    with pytest.raises(NotDifferentiableError, match=reason) as caught:
        vjp(kernel_of(work), "X", out_idx=1)
    assert caught.value.loc.line == work.__code__.co_firstlineno + 1


def test_a_float_that_depends_on_who_runs_an_iteration_is_refused():
    def work(X, Y, t):
        total = T.alloc_var("float32")
        for i in T.Parallel(32):
            total += X[i]
        Y[t] = total

    with pytest.raises(NotDifferentiableError, match=r"(?s)`total` is carried.*for i in T.Parallel"):
        vjp(kernel_of(work), out_idx=1)


def test_a_result_that_is_left_out_may_use_bits():
    @T.prim_func
    def main(X: Row, Y: Row, Exponents: Row):
        with T.Kernel(1, threads=32):
            Y[:], Exponents[:] = X * 2, T.reinterpret(X, "int32") >> 23

    np.testing.assert_array_equal(run(vjp(main, of="Y", out_idx=[1, 2]), x, g), 2 * g)


def test_a_gradient_that_can_only_be_zero_is_announced():
    def rounding(X, Y, t):
        Y[t] = T.floor(X[t])

    with pytest.warns(GradientWarning, match="depends smoothly on `X`"):
        assert not run(vjp(kernel_of(rounding), out_idx=1), x, g).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"wrt": "Z"}, "may name X"), ({"of": "X"}, "may name Y"), ({"out_idx": 5}, "must name tensors")],
)
def test_a_wrong_name_is_an_error(options, message):
    with pytest.raises(TileError, match=message):
        vjp(kernel_of(bit_trick), **{"out_idx": 1} | options)


@attrs.frozen
class Rounded(ir.NumpyOp):
    """Its expansion has no slope."""

    src: ir.Region
    dst: ir.Region

    def reference(self, src):
        return np.round(src)


@attrs.frozen
class StraightThrough(Rounded):
    def pullback(self, after, before):
        at = elements.counters(self.src.shape)
        is_near = build.lt(build.op("abs", elements.load(self.src, at)), 1)
        share = build.select(is_near, elements.load(after["dst"], at), 0)
        return (ir.Parallel(at, self.src.shape, (elements.store(before["src"], at, share),)),)


@attrs.frozen
class Forgetful(Rounded):
    def pullback(self, after, before):
        return ()


@attrs.frozen
class Unknown(ir.TileOp, ir.Plain):
    src: ir.Region
    dst: ir.Region


def squared(operation):
    def work(X, Y, t):
        tile = T.alloc_fragment(32, "float32")
        emit(operation(region(X), region(tile)))
        Y[:] = tile * tile + X

    return kernel_of(work)


@pytest.mark.parametrize(("operation", "slope"), [(Rounded, 0 * x), (StraightThrough, abs(x) < 1)])
def test_a_plugins_operation_has_its_own_rule_or_else_its_expansions(operation, slope):
    found = tilecore.compile(vjp(squared(operation), out_idx=1), target="cpu")(x, g)
    np.testing.assert_allclose(found, g * (2 * x.round() * slope + 1), rtol=1e-6)


@pytest.mark.parametrize(("operation", "reason"), [(Forgetful, "gives `src` no gradient"), (Unknown, "`pullback`")])
def test_a_plugins_operation_with_no_rule_is_refused(operation, reason):
    with pytest.raises(NotDifferentiableError, match=rf"(?s){reason}.*emit\(operation"):
        vjp(squared(operation), out_idx=1)


def test_importing_it_does_not_load_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, tilecore_autodiff; assert 'torch' not in sys.modules"], check=True
    )
