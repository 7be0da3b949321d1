"""A kernel means the same wherever its source stands, and whatever its names are."""

import ast
import functools
import gc
import linecache
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tracing import imported, refused, run

import tilecore
import tilecore.language as T
from tilecore.language import sources

X = np.arange(8, dtype="float32")
FILE = '''
import tilecore.language as T

def make(n):
    @T.prim_func
    def main(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        """A docstring
that leaves the margin."""
        with T.Kernel(1):
# a comment that leaves it too
            for i in T.Parallel(n):
                B[i] = A[i] * \\
                    2
    return main
'''


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(FILE.encode(), id="plain"),
        pytest.param(FILE.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(FILE.replace("    ", "\t").encode(), id="tabs"),
        pytest.param(FILE.encode("utf-8-sig"), id="byte-order-mark"),
        pytest.param(f"# coding: latin-1\n# caf\xe9{FILE}".encode("latin-1"), id="latin-1"),
        pytest.param(FILE.replace("def make", "\f\n# \u2028\ndef make").encode(), id="form-feed"),
        pytest.param(f"from __future__ import annotations{FILE}".encode(), id="postponed-annotations"),
        pytest.param(FILE.rstrip().encode(), id="no-last-newline"),
    ],
)
def test_a_file_saved_in_any_way(saved, tmp_path):
    assert run(imported(tmp_path / "saved.py", saved).make(8), X).tolist() == (2 * X).tolist()


def test_postponed_annotations_in_eager_functions_and_macros(tmp_path):
    source = """
from __future__ import annotations
from typing import TYPE_CHECKING
import tilecore, tilecore.language as T
if TYPE_CHECKING:
    from nowhere import Number

@T.macro
def bump(place: T.Ref, amount: Number):
    place += amount

@tilecore.jit(target="interp")
def add(A, scale: T.float32, amount: Number):
    N = T.const("N")
    A: T.Tensor((N,), "float32")
    B = T.empty((N,), "float32")
    with T.Kernel(1):
        for i in T.Parallel(N):
            B[i] = A[i] * scale
            bump(B[i], amount)
    return B
"""
    assert imported(tmp_path / "later.py", source).add(X, 2.0, 3).tolist() == (2 * X + 3).tolist()


def cell(number, text, names, monkeypatch):
    """Run text as IPython does: from no file, with its lines left in `linecache`."""
    name = f"<ipython-input-{number}>"
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
    exec(compile(text, name, "exec"), names)


def test_a_notebook_cell_that_is_edited_and_run_again(monkeypatch):
    names = {}
    cell(1, FILE, names, monkeypatch)
    first = names["make"]
    cell(2, FILE.replace("    2", "    3"), names, monkeypatch)
    assert run(first(8), X).tolist() == (2 * X).tolist()
    assert run(names["make"](8), X).tolist() == (3 * X).tolist()


def test_a_file_that_is_edited_after_its_import_is_not_traced_in_its_new_form(tmp_path):
    module = imported(tmp_path / "edited.py", FILE)
    (tmp_path / "edited.py").write_text(FILE.replace("    2", "    30"))
    with pytest.raises(tilecore.TileError, match="has changed since"):
        module.make(8)
    assert run(imported(tmp_path / "edited.py", FILE.replace("    2", "    30")).make(8), X)[1] == 30


@pytest.mark.parametrize(
    ("old", "new"),
    [("    2", "    3"), ("A[i] *", "A[i] +"), ("B[i] = A[i]", "A[i] = B[i]"), ("def make", "\ndef make"), (":\n", "")],
    ids=["constant", "operator", "names", "moved", "broken"],
)
def test_a_file_that_a_deploy_replaces_with_an_older_one(old, new, tmp_path):
    module = imported(tmp_path / "live.py", FILE)
    (tmp_path / "live.py").write_text(FILE.replace(old, new))
    os.utime(tmp_path / "live.py", (1e9, 1e9))
    with pytest.raises(tilecore.TileError, match="has changed since"):
        module.make(8)


@pytest.mark.parametrize("deploy", [lambda path: path.write_text("# gone"), lambda path: path.unlink()])
def test_a_jit_function_keeps_the_text_that_it_was_defined_by(deploy, tmp_path):
    text = FILE.replace("def make", "import tilecore\n@tilecore.jit(target='interp', out_idx=1)\ndef make")
    module = imported(tmp_path / "kept.py", text)
    deploy(tmp_path / "kept.py")
    linecache.clearcache()
    assert module.make(8)(X).tolist() == (2 * X).tolist()


def test_a_cell_whose_statements_are_compiled_one_by_one(monkeypatch):
    names, name = {}, "<cell>"
    monkeypatch.setitem(linecache.cache, name, (len(FILE), None, FILE.splitlines(keepends=True), name))
    for stmt in ast.parse(FILE).body:
        exec(compile(ast.Module([stmt], []), name, "exec"), names)
    assert run(names["make"](8), X).tolist() == (2 * X).tolist()


def test_a_macro_within_a_kernel_in_a_new_file(tmp_path):
    macro = "@T.macro\n            def twice(x):\n                return 2 * x\n            for i in"
    module = imported(tmp_path / "inner.py", FILE.replace("for i in", macro).replace("A[i] *", "twice(A[i]) *"))
    assert run(module.make(8), X).tolist() == (4 * X).tolist()


def test_an_eager_function_with_no_source_says_so():
    names = {"tilecore": tilecore, "T": T}
    exec("@tilecore.jit\ndef clear(X: T.Tensor(8)):\n with T.Kernel(1): T.clear(X)", names)
    with pytest.raises(tilecore.TileError, match="the source of `clear` cannot be read"):
        names["clear"](X.copy())


def test_a_function_with_no_source_says_what_to_do():
    names = {}
    exec(FILE, names)
    with pytest.raises(tilecore.TileError, match="in a file or a notebook"):
        names["make"](8)


def test_methods_see_their_instance_and_its_private_names():
    class Scaler:
        def __init__(self, factor):
            self.__factor = factor

        @T.macro
        def scaled(self, value):
            return value * self.__factor

        @tilecore.jit(target="interp", out_idx=1)
        def lazy(self, n):
            @T.prim_func
            def main(A: T.Tensor((n,)), B: T.Tensor((n,))):
                with T.Kernel(1):
                    for i in T.Parallel(n):
                        B[i] = self.scaled(A[i]) + self.__factor

            return main

        @tilecore.jit(target="interp")
        def eager(self, A: T.Tensor((8,))):
            B = T.empty(8)
            with T.Kernel(1):
                for i in T.Parallel(8):
                    B[i] = self.scaled(A[i])
            return B

    for factor in (2, 5):
        assert Scaler(factor).lazy(8)(X).tolist() == (factor * X + factor).tolist()
        assert Scaler(factor).eager(X).tolist() == (factor * X).tolist()


def test_closures_of_one_definition_stay_apart():
    def make(function):
        @T.prim_func
        def main(A: T.Tensor((8,)), B: T.Tensor((8,))):
            with T.Kernel(1):
                for i in T.Parallel(8):
                    B[i] = function(A[i])

        return main

    kernels = [make(lambda x, k=k: x + k) for k in range(3)] + [make(functools.partial(T.max, 4))]
    assert [run(kernel, X)[0] for kernel in kernels] == [0, 1, 2, 4]


def test_a_macro_defined_within_a_kernel_reads_the_names_around_it():
    @T.prim_func
    def main(A: T.Tensor((8,)), B: T.Tensor((8,))):
        with T.Kernel(1, threads=1):
            total = T.alloc_var("float32")

            @T.macro
            def take(i):
                nonlocal total
                total += A[i]
                B[i] = total

            for i in T.serial(8):
                take(i)

    assert run(main, X).tolist() == X.cumsum().tolist()


NAMED = """
import tilecore.language as T
SIZE = T.dynamic({size!r})

@T.prim_func
def {0}({1}: T.Tensor((SIZE,)), {2}: T.Tensor((SIZE,))):
    with T.Kernel(1, threads=32) as {3}:
        {4} = T.alloc_shared((8,), "float32")
        T.copy({1}[0], {4})
        for {5} in T.Parallel(8):
            {6} = {4}[7 - {5}] + {3}
            {2}[{5}] = {6} * {6}
        T.device_assert(SIZE > 0, {size!r})
"""


@pytest.mark.parametrize(
    ("names", "size"),
    [
        ("größe 输入 выход β ñ ι λ", "长度"),  # noqa: RUF001
        ("main int float threadIdx asm const blockIdx", "void"),
        ("memcpy smem thread f16 i i_1 u32", "thread"),
        ("expf __frame__ __1__ _ __ frame b", 'n);exit(1);//"%s*/\\'),
    ],
    ids=["non-ascii", "keywords", "generated", "hostile"],
)
def test_names_cannot_collide_with_generated_code(names, size, target, tmp_path):
    module = imported(tmp_path / "named.py", NAMED.format(*names.split(), size=size))
    kernel = getattr(module, names.split()[0])
    if target.startswith("cuda"):
        assert tilecore.compile(kernel, target="cuda:sm_90a").binary
    if not target.startswith("cuda:") and target != "cuda":
        assert run(kernel, X, target=target).tolist() == (X[::-1] ** 2).tolist()


def test_the_name_of_an_external_function_cannot_carry_code():
    with refused("not the name of a function"):

        @T.prim_func
        def main():
            with T.Kernel(1):
                T.call_extern("void", "f(); g")  # here


def test_threads_at_different_depths_may_parse_while_the_collector_lets_others_run():
    def parsed(depth):
        return parsed(depth - 1) if depth else len(sources.parse("x = [(a + 1) * 2]\n" * 50).body)

    def give_way(phase, _):
        time.sleep(1e-4)

    usual = gc.get_threshold()
    gc.set_threshold(700)
    gc.callbacks.append(give_way)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(parsed, range(24))) == [50] * 24
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*usual)
