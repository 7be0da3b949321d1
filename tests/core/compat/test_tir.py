"""What a library may do with a program's body, and what reaches too far into TVM."""

import importlib

import pytest
from machines import same

import tilecore
from tilecore.errors import UnsupportedError


@pytest.fixture
def tir(tilelang):
    return importlib.import_module("tvm.tirx")


@pytest.fixture
def marked(T):
    @T.prim_func
    def main(Y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            for k in T.serial(4):
                T.evaluate(T.call_extern("handle", "mark", 7, k))
                Y[k] = k

    return main


def test_marker_calls_can_be_seen_and_stripped(tir, marked):
    from tvm.tirx.stmt_functor import ir_transform, post_order_visit

    seen = []
    post_order_visit(marked.body, seen.append)
    (call,) = (node for node in seen if isinstance(node, tir.Call))
    assert call.args[0].value == "mark" and int(call.args[1]) == 7

    def strip(node):
        return tir.Evaluate(tir.IntImm("int32", 0)) if isinstance(node, tir.Evaluate) else node

    body = ir_transform(marked.body, None, strip)
    plain = tir.PrimFunc(list(marked.params), body, marked.ret_type, dict(marked.buffer_map), marked.attrs)
    assert isinstance(plain, tir.PrimFunc) and "mark" in marked.script() and "mark" not in plain.script()
    same(tilecore.compile(plain, 0, "interp")(), range(4))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda tir, f: tir.post_order_visit(f.body, lambda node: isinstance(node, tir.For)),
        lambda tir, f: tir.ir_transform(f.body, None, lambda node: tir.Evaluate(node)),
        lambda tir, f: tir.ir_transform(f.body, print, print),
        lambda tir, f: tir.PrimFunc([], f.body),
        lambda tir, f: f.body.block,
    ],
    ids=["another node", "a new statement", "preorder", "other parameters", "a field"],
)
def test_any_other_rewriting_is_refused_with_the_alternative(tir, marked, misuse):
    with pytest.raises(UnsupportedError, match="write a tilecore pass"):
        misuse(tir, marked)


def test_a_slice_lists_its_ranges(T):
    seen = []

    @T.prim_func
    def main(X: T.Tensor((4, 8, 16), "int32")):
        with T.Kernel(1):
            seen.extend((axis.min, axis.extent) for axis in X[1, 2:7, :].region)

    assert seen == [(1, 1), (2, 5), (0, 16)]


def test_a_program_sets_its_own_options(tilelang, T):
    fast = tilelang.PassConfigKey.TL_ENABLE_FAST_MATH

    @T.prim_func
    def main(Y: T.Tensor((4,), "int32")):
        T.annotate_pass_configs({fast: True})
        T.annotate_compile_flags("-DA=1 -DB")
        with T.Kernel(1):
            T.fill(Y, 1)

    assert main.attrs["tilelang_pass_configs"] == {fast: True}
    own = tilelang.compile(main, compile_flags=["-DC"]).recipe.ctx
    assert (own.options[fast], own.flags) == (True, ("-DA=1", "-DB", "-DC"))
    assert fast not in tilelang.compile(main, pass_configs={fast: False}).recipe.ctx.options
