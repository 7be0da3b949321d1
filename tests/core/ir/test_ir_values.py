"""The verifier, the printer and the serialiser."""

import json
import math

import attrs
import pytest
import toy

from tilecore import ir
from tilecore.errors import InternalError
from tilecore.ir import Digit, Level, Scope, build, serialize
from tilecore.ir.build import ONE, TRUE, ZERO, const, whole
from tilecore.ir.dtypes import FLOAT32, INT32
from tilecore.ir.printer import show
from tilecore.ir.verify import VerifyError, verify

BASE = toy.fill()
[OUT], [LAUNCH] = BASE.params, BASE.launches
i, half = ir.Var("i", INT32), const(0.5)


def tile(*dims, scope=Scope.SHARED):
    return ir.Buffer("tile", build.shape_of(dims), FLOAT32, scope)


def kernel_of(*body, level=Level.TILE, **fields):
    return attrs.evolve(BASE, level=level, launches=(attrs.evolve(LAUNCH, body=body, **fields),))


def store(index=ZERO, value=half):
    return ir.Store(OUT, (index,), value)


def parallel(*body, layout=None):
    return ir.Parallel((i,), (const(8),), body, layout)


square, row, fragment = tile(8, 8), tile(8), tile(8, scope=Scope.FRAGMENT)
BROKEN = {
    "i is used where it is not bound": kernel_of(ir.If(TRUE, (ir.Let(i, ONE),)), store(i)),
    "not bound": kernel_of(ir.For(i, ONE, ()), store(i)),
    "bound twice": kernel_of(ir.Let(i, ONE), ir.Let(i, ONE)),
    "cannot be bound to float32": kernel_of(ir.Let(i, half)),
    "int32 cannot be stored to float32": kernel_of(store(value=ONE)),
    "an index for each axis": kernel_of(store(value=ir.Load(square, (ZERO,)))),
    "an index must be an integer": kernel_of(store(half)),
    "types must agree": kernel_of(store(value=ir.Op("add", (half, ONE), FLOAT32))),
    "exp does not take int32": kernel_of(store(ir.Op("exp", (ONE,), INT32))),
    "no such operation": kernel_of(store(ir.Op("cube", (ONE,), INT32))),
    "a constant must fit": kernel_of(store(ir.Const(2**31, INT32))),
    "must be a bool": kernel_of(ir.If(ONE, ())),
    "needs a serial loop": kernel_of(ir.While(TRUE, (parallel(ir.Jump("break")),))),
    "no collective statement": kernel_of(parallel(ir.Fill(whole(row), half))),
    "Fill is not legal at the MACHINE level": kernel_of(ir.Fill(whole(row), half), level=Level.MACHINE),
    "Receive is not legal at the TILE level": kernel_of(ir.Receive(ir.Channel("ring", 2), ZERO)),
    "has no fragments": kernel_of(ir.Store(fragment, (ZERO,), half), level=Level.MACHINE),
    "within the threads around it": kernel_of(ir.Threads(0, 16, (ir.Threads(8, 16, ()),))),
    "shapes of a product": kernel_of(ir.Gemm(whole(square), whole(tile(4, 8)), whole(square))),
    "lacks just its axis": kernel_of(ir.Reduce("add", whole(square), whole(tile(4)), 0)),
    "cannot combine by sub": kernel_of(ir.Reduce("sub", whole(square), whole(row), 0)),
    "as many axes": kernel_of(ir.Copy(whole(square), whole(row))),
    "ascending axis": kernel_of(ir.Fill(attrs.evolve(whole(square), axes=(1, 0)), half)),
    "exactly once": kernel_of(parallel(layout=ir.Layout((8,), (Digit(4, 1),), (Digit(2, 1),)))),
    "cover its padded shape": kernel_of(layouts=ir.FrozenMap({fragment: ir.Layout((8,), (Digit(4, 1),), ())})),
    "within the launch": kernel_of(parallel(layout=ir.Layout((8,), (Digit(8, 1), Digit(8, 0)), ()))),
    "has no place": kernel_of(ir.Fill(whole(row), half), placement=ir.FrozenMap({square: 0})),
    "misaligned": kernel_of(placement=ir.FrozenMap({square: 2})),
    "a parameter, scratch or made": kernel_of(ir.Fill(whole(tile(8, scope=Scope.GLOBAL)), half)),
    "must be immutable": kernel_of(ir.If(TRUE, [store()])),
    "thread is used": kernel_of(grid=(LAUNCH.thread,)),
    "output 1 is not a tensor": attrs.evolve(BASE, outputs=(1,)),
}
SOUND = kernel_of(
    ir.Alloc(row),
    parallel(ir.Store(row, (i,), build.mul(ir.Load(OUT, (i,)), -0.0)), layout=ir.Layout((8,), (Digit(8, 1),), ())),
    ir.Let(other := ir.Var("i", INT32), build.mul(build.add(LAUNCH.thread, 1), 2)),
    ir.If(build.lt(other, 8), (store(other, const(math.inf)),), (ir.Sync(),)),
    ir.Copy(whole(row), whole(OUT), loc=ir.Loc("kernel.py", 3)),
    placement=ir.FrozenMap({row: 16}),
)


@pytest.mark.parametrize("rule", BROKEN)
def test_the_verifier_names_the_broken_rule(rule):
    with pytest.raises(VerifyError, match=rule):
        verify(BROKEN[rule])


def test_a_sound_kernel_verifies_and_prints():
    verify(SOUND)
    assert show(SOUND).splitlines()[3:] == [
        "        offset tile = 16",
        "        alloc tile: shared float32[8]",
        "        for i in parallel(8, layout=Layout(shape=(8,), threads=(8:1,), registers=(), padded=(8,))):",
        "            tile[i] = Out[i] * -0.0",
        "        i_1: int32 = (thread + 1) * 2",
        "        if i_1 < 8:",
        "            Out[i_1] = inf",
        "        else:",
        "            sync()",
        "        copy(tile, Out)",
    ]


def test_a_shared_graph_is_never_walked_as_a_tree():
    value = LAUNCH.thread
    for _ in range(60):
        value = build.mul(value, value)
    kernel = kernel_of(store(value))
    verify(kernel)
    assert len(show(kernel)) < 5000 and len(serialize.dumps(kernel)) < 5000


def test_serialising_keeps_identity_locations_and_bits():
    text = serialize.dumps((SOUND, SOUND.params[0], b"\0\xff", Level.TILE | Level.MACHINE))
    kernel, param, data, levels = serialize.loads(text)
    verify(kernel)
    assert (show(kernel), data, levels) == (show(SOUND), b"\0\xff", Level.TILE | Level.MACHINE)
    assert param is kernel.params[0] and kernel.launches[0].body[-1].loc == ir.Loc("kernel.py", 3)
    assert serialize.dumps((kernel, param, data, levels)) == text


def test_values_that_python_holds_equal_are_written_apart():
    assert len({serialize.dumps(value) for value in (0, False, 0.0, -0.0, "int32", INT32)}) == 6


def test_a_class_may_gain_a_field_with_a_default():
    old = {"classes": [["tilecore.ir.kernel", "Note", "source", "message"]], "shared": [], "value": ["n", 0, "a", "b"]}
    assert serialize.loads(json.dumps(old)) == ir.Note("a", "b")


@pytest.mark.parametrize("origin", [["os", "system"], ["pathlib", "Path"], ["this", "s"]])
def test_only_ir_values_are_ever_built(origin):
    with pytest.raises(serialize.DecodeError):
        serialize.loads(json.dumps({"classes": [origin], "shared": [], "value": ["n", 0]}))
    with pytest.raises(InternalError, match="not an IR value"):
        serialize.dumps(origin)
