"""What `explain()` says of code that the CPU runs slowly."""

import pytest
from cpu_kit import matmul, softmax

import tilecore
import tilecore.language as T


def gathering(X, Y, Rows, Nibbles):
    for i in T.Parallel(512):
        Y[i] = X[Rows[i], 0]


def scattering(X, Y, Rows, Nibbles):
    for i in T.Parallel(512):
        X[i, 0] = Y[i]


def updating(X, Y, Rows, Nibbles):
    for i in T.Parallel(512):
        T.atomic_add(Y[i], 1)


def halving(X, Y, Rows, Nibbles):
    for i in T.Parallel(512):
        Nibbles[i] = Rows[i]


def doubling(X, Y, Rows, Nibbles):
    for i in T.Parallel(512):
        Y[i] = T.exp(T.cast(Y[i], "float64"))


def chaining(X, Y, Rows, Nibbles):
    for i in T.serial(511):
        Y[i + 1] += Y[i]


def program(body, blocks=2):
    @T.prim_func
    def main(
        X: T.Tensor((512, 512)), Y: T.Tensor((512,)), Rows: T.Tensor((512,), "int32"), Z: T.Tensor((512,), "int4")
    ):
        with T.Kernel(blocks, threads=1):
            T.macro(body)(X, Y, Rows, Z)

    return main


@pytest.mark.parametrize(
    ("body", "words", "line"),
    [
        (gathering, "`X` is read one element at a time", 2),
        (scattering, "`X` is written one element at a time", 2),
        (updating, "each update of `Y` locks", 2),
        (halving, "`Z` is written half a byte at a time", 2),
        (doubling, "`exp` of float64 calls the C library", 2),
        (chaining, "this loop runs without vectors", 1),
    ],
)
def test_a_slow_path_is_named_with_its_line(body, words, line, capsys):
    kernel = tilecore.compile(program(body), target="cpu")
    [note] = kernel.report.notes
    assert note.message.startswith(words)
    assert 1 <= note.loc.line - body.__code__.co_firstlineno <= line
    kernel.explain()
    assert words in capsys.readouterr().out


def test_so_is_a_grid_of_one_block():
    assert any("runs on one core" in note.message for note in tilecore.lower(program(gathering, 1), "cpu").notes)


@pytest.mark.parametrize("func", [softmax(64, 1000), matmul((256,) * 3, (64,) * 3, "float16", "float32", True, True)])
def test_plain_tile_code_gets_no_note(func):
    assert tilecore.lower(func, "cpu").notes == ()
