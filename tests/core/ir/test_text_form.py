"""`ir.parse(show(kernel))` is the kernel, and any other text is a kernel or an error with a line and a column."""

import enum
import math
import pathlib
import random
import re
import struct
import sys

import attrs
import numpy as np
import pytest
from fuzz import trial
from fuzz.generator import generate
from machines import Machine, ints, programs, same

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.ir import build, visit
from tilecore.ir.dtypes import FLOAT32, INT32, INT64
from tilecore.ir.printer import show
from tilecore.options import CompileOptions
from tilecore.testing import programs as conformance

SAMPLE = pathlib.Path(__file__).parents[2] / "released" / "attention-v1.tir"
TARGETS = ["interp", "cpu", "cuda:sm_80", "cuda:sm_90a", "ascend:a2"]
MATMUL = programs.matmul(T, 100, 128, 192, "float16", "float32", False, (64, 64, 64), 2, 128)
ATTENTION = programs.attention(T, 1, 2, 256, 64, "float16", True, (128, 64), 2, 256)

BY_HAND = """\
tilecore ir 1
# Twice the sums of a matrix's columns.
tile kernel sums(X: global float32[n, 8], Y: global float32[8]) -> Y:
    declare n: int32
    launch sums(grid=(1,), threads=32) as blocks (block), thread t:
        alloc total: fragment float32[8]
        fill(total, 0.0)
        for i in range(n):
            for j in parallel(8):
                term = X[i, j] * 2.0
                total[j] = total[j] + term
        for j in parallel(
            8,  # a line goes on within brackets
        ):
            Y[j] = total[j]
"""


def stages(kernel, target):
    found, ctx = [kernel], CompileOptions(target=target).context()
    try:
        tilecore.Pipeline.default(target).run(kernel, ctx, lambda s: s.after is s.before or found.append(s.after))
    except tilecore.TileError:
        assert len(found) > 1 or target.startswith("ascend")
    return found


def assert_read_back(kernel):
    text = show(kernel, locations=True)
    again = ir.parse(text)
    assert again == kernel and again is not kernel
    assert again.history == kernel.history
    located = [[stmt.loc for launch in k.launches for stmt in visit.walk(launch.body)] for k in (kernel, again)]
    assert all(old in (None, new) for old, new in zip(*located, strict=True))
    assert show(again) == show(kernel)


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_is_read_back_after_every_pass(target):
    cases = [case().func for case in list(conformance.CASES.values())[:: len(TARGETS) - 2]]
    for kernel in (MATMUL, ATTENTION, *cases):
        for stage in stages(kernel, target):
            assert_read_back(stage)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_are_read_back(seed):
    kernel = trial.load(generate(random.Random(seed), "full" if seed % 2 else "tuned"))["main"]
    for stage in stages(kernel, TARGETS[1 + seed % 3])[::3]:
        assert_read_back(stage)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim:sm_90a"])
def test_the_text_after_a_pass_compiles_on_from_there(target):
    a, b = ints((100, 192), "float16"), ints((192, 128), "float16", seed=1)
    for stage in stages(MATMUL, target)[::-3]:
        same(Machine(target).run(ir.parse(show(stage)), a, b, out_idx=2), a.astype("float32") @ b.astype("float32"))


def test_lowered_text_knows_its_target():
    kernel = ir.parse(show(tilecore.lower(MATMUL, "cuda:sm_80", until="place-barriers")))
    assert str(tilecore.compile(kernel).target) == "cuda:sm_80"
    with pytest.raises(tilecore.TileError, match="was lowered for 'cuda:sm_80', not 'cpu"):
        tilecore.compile(kernel, target="cpu")


def test_the_stored_sample_opens_and_runs():
    kernel = ir.parse(SAMPLE.read_text(), str(SAMPLE))
    qkv = [ints((1, 2, 256, 64), "float16", -1, 2, seed) for seed in range(3)]
    got = Machine("cuda-sim:sm_90a").run(kernel, *qkv, out_idx=3)
    np.testing.assert_allclose(got, Machine("interp").run(ATTENTION, *qkv, out_idx=3), atol=2e-3)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t").rstrip(),
        lambda text: "\n\n" + text.replace("    ", "  ").replace("\n", " \u00a0\n\n   \n"),
    ],
)
def test_text_written_by_hand_runs_however_it_was_saved(saved):
    x = ints((5, 8), "float32")
    same(tilecore.compile(ir.parse(saved(BY_HAND)), target="cpu")(x), 2 * x.sum(0))


def test_a_statements_place_is_its_line_in_the_text(tmp_path):
    (path := tmp_path / "sums.tir").write_text(text := BY_HAND.replace("fill(total, 0.0)", "total[8] = 0.0"))
    with pytest.raises(tilecore.TileError, match=r"(?s)out of bounds.*sums.tir:7\n +total\[8\] = 0.0"):
        tilecore.compile(ir.parse(text, str(path)), target="interp")(ints((5, 8), "float32"))


@pytest.mark.parametrize(
    ("old", "new"),
    [("2.0", "3.0"), ("0.0)", "-0.0)"), ("X[i, j]", "X[j, i]"), ("= total[j] + term", "= term + total[j]"), ("Y", "Z")],
)
def test_kernels_that_differ_are_unequal(old, new):
    assert ir.parse(BY_HAND) != ir.parse(BY_HAND.replace(old, new))


def test_equal_kernels_may_name_their_variables_apart_and_stay_apart_as_keys():
    first, second = ir.parse(BY_HAND), ir.parse(BY_HAND.replace("term", "other").replace("total", "sum"))
    assert first == second and len({first, second}) == 2


class Flavour(enum.Flag):
    SWEET = 1
    SOUR = 2


@attrs.frozen(eq=False)
class Token(ir.Node):
    name: str


@attrs.frozen
class Copy(ir.Inert):
    """It has the name of one of the core's, and fields of every kind, one of them annotated wrongly."""

    tile: ir.Region
    either: ir.Region | ir.Buffer | ir.Expr
    number: ir.Expr
    _private: Flavour
    first: ir.Var = attrs.field(metadata=ir.BINDING)
    second: ir.Var = attrs.field(metadata=ir.BINDING)
    attempt: ir.Body = ()
    failing: ir.Body = ()
    zero: float = 0.0


def with_body(*body, params=()):
    launch = ir.Launch("odd launch", (build.ONE,), (ir.Var("for", INT64),), 32, ir.Var("None", INT32), body)
    return ir.Kernel("import os; os.abort()", params, (launch,), configs=ir.FrozenMap({"a\nb": (1, 2.0, None, b"\0")}))


def test_a_plugins_nodes_need_no_code_of_their_own():
    @attrs.frozen
    class Local(ir.Inert):
        things: tuple
        token: Token

    @attrs.frozen(eq=False)
    class Banked(ir.Buffer):
        bank: int = 0

    tile = Banked("tile", build.shape_of((4, 4)), FLOAT32, ir.Scope.SHARED, bank=3)
    corner, token = (build.ZERO, build.ONE), Token("a token")
    tiles = [build.whole(tile), build.point(tile, corner), ir.Region(tile, corner, (1,), (build.const(2),))]
    others = [tile, ir.Load(tile, corner), build.ONE, 1, True, build.TRUE, FLOAT32, "float32", -0.0, Flavour(3)]
    inner = (Local((*tiles, *others, ir.Sync(), (ir.Sync(),), ir.FrozenMap({tile: FLOAT32})), token), Local((), token))
    body = [
        Copy(first, second, 7, Flavour.SOUR, ir.Var("v", INT32), ir.Var("v", FLOAT32), failing=inner, zero=-0.0)
        for first in tiles
        for second in (*tiles, *others[:3])
    ]
    assert_read_back(kernel := with_body(*body))
    again = ir.parse(show(kernel)).launches[0].body[0]
    assert [type(each) for each in again.failing[0].things] == [type(each) for each in inner[0].things]
    assert again.failing[0].token is again.failing[1].token and math.copysign(1, again.zero) == -1


@pytest.mark.parametrize(
    "name", ["if", "else", "and", "inf", "float32", "view", "pass", "a b", "`", "", "é\n'#", "x_1"]
)
def test_any_name_stays_a_name(name):
    tensor, var = ir.Buffer(name, (build.ONE,), INT32, ir.Scope.GLOBAL), ir.Var(name, INT32)
    body = ir.Let(var, ir.Load(tensor, (build.ZERO,))), ir.Store(tensor, (var,), var), ir.Print((name, var))
    assert_read_back(with_body(*body, params=(tensor,)))
    assert_read_back(with_body(ir.Let(var, build.ONE), ir.Assume(build.lt(var, 2))))


def test_constants_keep_their_bits_and_nothing_is_folded():
    odd_nan = struct.unpack(">d", bytes.fromhex("fff8000020000000"))[0]
    constants = [ir.Const(number, FLOAT32) for number in (math.nan, odd_nan, -math.inf, -0.0)]
    constants += [build.const(1e-7, "float16"), build.const(-(2**63), INT64), build.const(0.1, "float64"), build.TRUE]
    unfolded = [ir.Op("cast", (build.ONE,), INT64), ir.Op("sub", (build.const(-1), build.const(-2)), INT32)]
    kernel = with_body(ir.Print((*constants, *unfolded)))
    assert ir.parse(show(kernel)).launches[0].body[0].parts == (*constants, *unfolded)


BAD = [
    ("tilecore ir 1\n", "", 2, 1, "must begin with `tilecore ir 1`"),
    ("ir 1", "ir 2 !", 1, 13, "version 2.*upgrade"),
    ("fill(", "fil(", 7, 9, "unknown statement 'fil'. Did you mean 'fill'"),
    ("+ term", "+ trem", 11, 39, "unknown name 'trem'. Did you mean 'term'"),
    ("= total[j] +", "= totl[j] +", 11, 28, "unknown buffer 'totl'. Did you mean 'total'"),
    ("* 2.0", "* 2", 10, 17, "types must agree"),
    ("* 2.0", "> 2.0", 10, 32, "has no '>'"),
    ("* 2.0", "* max(2.0)", 10, 34, "must number 2"),
    ("* 2.0", "* 2.0 2.0", 10, 38, "expected the end of the line"),
    ("* 2.0", "* __import__('os')", 10, 34, "unknown function"),
    ("X[i, j]", "X[i, j", 10, 25, "never closed"),
    ("range(n)", "range(3000000000)", 8, 24, "not a value of int32"),
    ("range(n)", "range(n, stages='2')", 8, 34, "of type int"),
    ("range(n)", "range(n, stage=2)", 8, 27, "Did you mean 'stages'"),
    ("range(n)", "range(n, kind=fast)", 8, 32, "unknown LoopKind"),
    ("range(n)", "range()", 8, 18, "needs extent"),
    ("range(n)", "range($1)", 8, 24, "never defined"),
    ("range(n)", "range(($1 := $1 + 1))", 8, 31, "in terms of itself"),
    ("fragment float32", "fragment float33", 6, 31, "Did you mean 'float32'"),
    ("        fill", "       fill", 7, 8, "indentation"),
    ("Y[j] = total[j]", "Y[j] = term", 15, 13, "term is used where it is not bound"),
    ("Y[j] = total[j]", "", 14, 11, "indented block"),
    ("Y[j] = total[j]", "print(('oops,))", 15, 20, "never closed"),
    ("# Twice", "from os import system\n#", 2, 16, "no class of IR values"),
    ("# Twice", "from antigravity import Node as N\n#", 2, 25, "no installed plugin"),
    ("# Twice", "from tilecore.__main__ import Node as N\n#", 2, 31, "no installed plugin"),
    ("2.0", "(" * 201 + "2.0" + ")" * 201, 10, 234, "limit of 200"),
    ("2.0", "2.0" + " + 1.0" * 300, 10, 1556, "256 deep"),
    ("2.0", "9" * 101, 10, 34, "100 digits"),
    ("2.0", "($0 := X[0, 0]) + " + " + ".join(f"(${k + 1} := ${k} * ${k})" for k in range(30)), 10, 462, "nodes"),
]


@pytest.mark.parametrize(("old", "new", "line", "column", "message"), BAD, ids=[case[4] for case in BAD])
def test_bad_text_gets_its_line_and_column(old, new, line, column, message):
    with pytest.raises(ir.ParseError, match=message) as caught:
        ir.parse(BY_HAND.replace(old, new, 1), "sums.tir")
    assert str(caught.value).startswith(f"sums.tir:{line}:{column}: ")
    assert "antigravity" not in sys.modules


def test_text_past_a_limit_is_refused():
    with pytest.raises(ir.ParseError, match="16,777,216 characters"):
        ir.parse(BY_HAND + "#" * (16 << 20))
    with pytest.raises(ir.ParseError, match="limit of 100"):
        ir.parse(BY_HAND + "".join(f"{' ' * depth}if True:\n" for depth in range(8, 120)))


def mutated(text, chance):
    words = re.findall(r"\w+|\s+|.", text)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(words)), chance.choice(words)
        kin = [word for word in words if word.isidentifier() == words[at].isidentifier() and word.strip()]
        odd = chance.choice(["-1", "0", "()", "None", "'x'", "1.5", "{}", "$1", "\0", "int64(1)", "exactly(1)", "1:2"])
        words[at : at + 1] = chance.choice([[], [other], [other, words[at]], [odd], *[[chance.choice(kin)]] * 3])
    return "".join(words)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "ascend:a2"])
def test_damaged_text_is_a_kernel_or_a_parse_error(target, count=250):
    chance, texts, read = random.Random(0), [BY_HAND, *map(show, stages(MATMUL, target))], 0
    for _ in range(count):
        text = mutated(chance.choice(texts), chance)
        try:
            kernel = ir.parse(text)
        except ir.ParseError as error:
            assert 1 <= error.line <= text.count("\n") + 1 and 1 <= error.column <= len(error.source) + 1
        else:
            read += 1
            assert ir.parse(show(kernel)) == kernel
    assert 0 < read < count
