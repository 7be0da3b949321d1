"""One checker serves every runtime. Each case runs in Python, and again behind a native launcher."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import attrs
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from native.handmade import signature, size, tensor, went_native

from tilecore.errors import ArgumentError, TileError
from tilecore.ir import build
from tilecore_native import calling, dlpack, readers

n, m = size("n"), size("m")
X, Y = tensor("X", (n, 8)), tensor("Y", (n, 8))


class Recorder:
    """A kernel whose machine code only notes the words that it is given."""

    def __init__(self, calling_convention, *extra):
        self.params, self.words, self.status = [*calling_convention.params, *extra], None, 0
        self._code = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))(self._note)
        address = ctypes.cast(self._code, ctypes.c_void_p).value
        self.call = calling.compiled_entry(calling_convention, address, self.params, self._fail)

    def _note(self, context, words):
        self.words = words[: len(self.params)]
        return self.status

    def _fail(self, status):
        raise TileError(f"status {status}")


@pytest.fixture(params=["python", "native"])
def load(request, monkeypatch):
    """Makes a `Recorder`. For "native", the good arguments have earned it a launcher."""
    if request.param == "python":
        monkeypatch.setattr(calling, "CALLS_BEFORE_NATIVE", 0)

    def make(calling_convention, good, *extra):
        kinds = [type(each) for each in good if type(each).__module__ == "torch"]
        if request.param == "native" and not all(map(dlpack.exchange_of, kinds)):
            pytest.skip("this torch lacks DLPack's C interface, so its calls stay in Python")
        kernel = Recorder(calling_convention, *extra)
        assert went_native(kernel.call, *good) == (request.param == "native")
        return kernel

    return make


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def shifted(nbytes, *shape):
    memory = zeros(4096, dtype="uint8")
    return np.ndarray(shape, "float32", memory, -memory.ctypes.data % 64 + nbytes)


REFUSALS = {
    "rank 2, with shape .n, 8., got rank 3": zeros(4, 8, 1),
    r"shape \(n, 8\) where n = 4 \(from X\), got \(4, 9\)": zeros(4, 9),
    r"n = 4 \(from X\), got \(5, 8\)": zeros(5, 8),
    "dtype float32, got int32": zeros(4, 8, dtype="int32"),
    "dtype float32, got >f4": zeros(4, 8, dtype=">f4"),
    r"contiguous array, with strides \(8, 1\), got strides \(1, 4\)": zeros(8, 4).T,
    r"got strides \(-8, 1\)": zeros(4, 8)[::-1],
    "not whole elements": np.ndarray((4, 8), "float32", zeros(64), 0, (34, 4)),
    "multiple of 16 bytes, got one 4 bytes past": shifted(4, 4, 8),
    "read-only": read_only(zeros(4, 8)),
    "None, although the kernel uses it": None,
    "got list": [[0.0] * 8] * 4,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_an_array_that_does_not_fit_is_refused_by_name(load, message):
    kernel = load(signature(X, Y, written=[Y], alignments={Y: 16}), (zeros(4, 8), zeros(4, 8)))
    kernel.words = None
    with pytest.raises(ArgumentError, match=f"argument Y: .*{message}"):
        kernel.call(zeros(4, 8), REFUSALS[message])
    assert kernel.words is None


def test_the_wrong_number_of_arguments_is_refused(load):
    kernel = load(signature(X, Y, outputs=[1]), (zeros(4, 8),))
    for args in ((), (zeros(4, 8), zeros(4, 8))):
        with pytest.raises(ArgumentError, match=r"main\(X\) takes 1 argument"):
            kernel.call(*args)
    with pytest.raises(ArgumentError, match="by position, got Y by keyword"):
        kernel.call(zeros(4, 8), Y=1)


def test_strides_that_reach_no_address_are_ignored(load):
    kernel = load(signature(X), (zeros(4, 8),), n)
    for array in (zeros(3, 100)[:1, :8], zeros(8, 0).T, zeros(0, 8)):
        kernel.call(array)
        assert kernel.words[1] == len(array)


def test_sizes_are_solved_from_extents_and_strides(load):
    pitch = size("pitch")
    A = tensor("A", (build.add(n, 1), build.mul(m, 2)), strides=(pitch, 1))
    kernel = load(signature(A), (zeros(3, 10)[:, :4],), n, m, pitch)
    kernel.call(zeros(8, 20)[:, :6])
    assert kernel.words[1:] == [7, 3, 20]
    for shape, message in {(3, 5): "expected shape", (0, 4): "n from 0 to"}.items():
        with pytest.raises(ArgumentError, match=message):
            kernel.call(zeros(*shape))


def test_a_size_must_fit_its_type(load):
    kernel = load(signature(tensor("A", (n,), strides=(0,))), (np.broadcast_to(zeros(1), (5,)),))
    with pytest.raises(ArgumentError, match="n from 0 to 2147483647"):
        kernel.call(np.broadcast_to(zeros(1), (2**31,)))


def test_scalars_arrive_in_their_own_types(load):
    params = [size("a", "int8"), size("b", "float32"), size("c", "float64"), size("d", "bool"), size("e", "uint64")]
    kernel = load(signature(*params), (1, 1.0, 1, False, 1))
    kernel.call(-3, 0.1, 2, True, 2**64 - 1)
    assert kernel.words == [2**64 - 3, np.float32(0.1).view("u4"), np.float64(2).view("u8"), 1, 2**64 - 1]
    refusals = {
        "a: .* -128 to 127": (128, 1.0, 1),
        "a: .* integer": (1.5, 1.0, 1),
        "c: .* too large": (1, 1.0, 10**400),
    }
    for message, args in refusals.items():
        with pytest.raises(ArgumentError, match=message):
            kernel.call(*args, True, 1)


def test_an_unused_tensor_may_be_none(load):
    kernel = load(signature(X, Y, unused=[X]), (None, zeros(4, 8)), n)
    kernel.call(None, y := zeros(6, 8))
    assert kernel.words == [0, y.ctypes.data, 6]


def test_a_pointer_takes_an_array_or_an_address(load):
    kernel = load(signature(size("p", "handle")), (x := zeros(4),))
    for arg, word in ((x, x.ctypes.data), (4096, 4096), (None, 0)):
        kernel.call(arg)
        assert kernel.words == [word]


def test_outputs_are_allocated_aligned_and_returned_in_order(load):
    P, Q = tensor("P", (build.mul(n, 2),), "bfloat16"), tensor("Q", (n, 8), "int4")
    kernel = load(signature(P, X, Q, outputs=[2, 0], alignments={P: 256}), (zeros(4, 8),))
    q, p = kernel.call(zeros(3, 8))
    assert (p.shape, p.dtype, q.shape, q.dtype) == ((6,), ml_dtypes.bfloat16, (3, 4), np.int8)
    assert kernel.words[::2] == [p.ctypes.data, q.ctypes.data] and p.ctypes.data % 256 == 0


def test_a_failing_kernel_raises_and_nothing_leaks(load):
    kernel = load(signature(X, Y, outputs=[1], scratch=[tensor("S", (n,))]), (x := zeros(4, 8),))
    gc.collect()
    references = sys.getrefcount(x)
    output = weakref.ref(kernel.call(x))
    kernel.status = 7
    with pytest.raises(TileError, match="status 7"):
        kernel.call(x)
    gc.collect()
    assert output() is None and sys.getrefcount(x) == references


def test_a_written_array_may_not_partly_overlap_another(load):
    kernel, memory = load(signature(X, Y, written=[Y]), (zeros(4, 8), zeros(4, 8))), zeros(8, 8)
    kernel.call(memory[:4], memory[4:])
    for args in ((memory[:4], memory[3:7]), (memory[3:7], memory[:4])):
        with pytest.raises(ArgumentError, match=r"Y: .* overlaps X"):
            kernel.call(*args)


def test_interleaved_views_do_not_overlap(load):
    A, B = (tensor(name, (n, 8), strides=(m, 1)) for name in "AB")
    kernel, memory = load(signature(A, B, written=[B]), (zeros(4, 8), zeros(4, 8))), zeros(4, 16)
    kernel.call(memory[:, :8], memory[:, 8:])
    assert kernel.words[1] - kernel.words[0] == 32


def test_one_array_twice_runs_in_place_only_where_that_is_safe(load):
    plain, x = signature(X, Y, written=[Y]), zeros(4, 8)
    safe = load(attrs.evolve(plain, in_place=((Y, X),)), (x, x))
    unsafe = load(plain, (x, zeros(4, 8)))
    unsafe.call(x, x)
    assert safe.words == [x.ctypes.data] * 2 and unsafe.words[0] != unsafe.words[1] == x.ctypes.data
    with pytest.raises(ArgumentError, match="overlaps"):
        load(signature(X, Y, written=[X, Y]), (x, zeros(4, 8))).call(x, x)


def test_torch_tensors_come_and_go_as_torch_tensors(load):
    torch = pytest.importorskip("torch")
    A, B = tensor("A", (n, 8), "bfloat16"), tensor("B", (n,), "float8_e4m3fn")
    a = torch.ones(4, 8, dtype=torch.bfloat16, requires_grad=True)
    kernel = load(signature(A, B, outputs=[1]), (a,))
    b = kernel.call(a[1:])
    assert (b.shape, b.dtype, kernel.words) == ((3,), torch.float8_e4m3fn, [a[1:].data_ptr(), b.data_ptr()])
    for bad in (a.half(), a.T.contiguous().T, a.to("meta"), a[0], a.detach().to_sparse()):
        with pytest.raises(ArgumentError, match="argument A"):
            kernel.call(bad)
    assert isinstance(kernel.call(zeros(4, 8, dtype=ml_dtypes.bfloat16)), np.ndarray)


@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_a_torch_view_that_is_negated_lazily_is_refused(load, shape):
    torch = pytest.importorskip("torch")
    z = torch.ones(shape, dtype=torch.complex64)
    kernel = load(signature(tensor("A", shape, strides=(m,) if shape == (4,) else None)), (z.imag,))
    with pytest.raises(ArgumentError, match=r"argument A.*resolve_neg"):
        kernel.call(z.conj().imag)


@pytest.mark.parametrize("flag_is_found", [True, False])
def test_a_negated_view_is_refused_whatever_its_strides(load, monkeypatch, flag_is_found):
    torch = pytest.importorskip("torch")
    assert readers._negation_flag(), "this torch hides its dispatch keys, so every launch would call is_neg"
    if not flag_is_found:
        monkeypatch.setattr(readers, "_negation_flag", lambda: None)
    kernel = load(signature(tensor("A", (4,))), (torch.ones(4),))
    with pytest.raises(ArgumentError, match=r"argument A.*resolve_neg"):
        kernel.call(torch._neg_view(torch.ones(4)))


def test_any_dlpack_array_is_read_in_place():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def run(values):
        values[Y].numpy()[...] = values[X].numpy() + 1

    y = zeros(2, 8)
    calling.host_entry(signature(X, Y, written=[Y]), run)(Foreign(zeros(2, 8)), Foreign(y))
    assert (y == 1).all()


def test_threads_may_share_a_kernel_while_it_turns_native():
    kernel = Recorder(signature(X, Y, outputs=[1]))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda rows: len(kernel.call(zeros(rows, 8))), range(200))) == list(range(200))


def test_a_size_that_no_argument_gives_is_explained():
    with pytest.raises(ArgumentError, match="no argument gives the size m, which Z needs"):
        Recorder(signature(X, tensor("Z", (m,)), outputs=[1])).call(zeros(4, 8))


OPERATIONS = ["add", "sub", "mul", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max", "bit_xor", "bit_and"]
a64, b64 = size("a", "int64"), size("b", "int64")
expressions = st.recursive(
    st.sampled_from([a64, b64, *(build.const(k, a64.dtype) for k in (-3, 2, 7))]),
    lambda inner: st.one_of(
        st.builds(build.op, st.sampled_from(OPERATIONS), inner, inner),
        st.builds(lambda x, y: build.select(build.negate(build.lt(x, y)), build.op("neg", x), y), inner, inner),
        st.builds(lambda x, name: build.op(name, x, 2), inner, st.sampled_from(["shl", "shr"])),
    ),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(expressions, st.lists(st.tuples(*[st.integers(-9, 9) | st.integers(-(2**62), 2**62)] * 2), min_size=8))
def test_native_host_expressions_agree_with_pythons(expr, pairs):
    out = tensor("Out", (build.add(build.op("bit_and", build.minimum(expr, 1000), 63), 1),))
    convention = signature(a64, b64, out, outputs=[2])
    native, portable = Recorder(convention).call, calling.host_entry(convention, lambda values: None)
    for pair in pairs:
        assert native(*pair).shape == portable(*pair).shape


@pytest.mark.parametrize(("name", "expected"), [("floordiv", -3), ("floormod", 3), ("truncdiv", -2), ("truncmod", -1)])
def test_a_negative_dividend_stays_native(name, expected):
    """`T.ceildiv(n, 4)` of an unbounded size is `-(-n // 4)`, so most dynamic grids have one."""
    out = tensor("Out", (build.add(build.op(name, build.op("neg", a64), 4), 10),))
    call = Recorder(signature(a64, out, outputs=[1])).call
    assert went_native(call, 9) and call(9).shape == (10 + expected,)
