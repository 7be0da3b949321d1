import html.parser
import pathlib
import pickle
import re
import runpy

import attrs
import numpy as np
import pytest

import tilecore
import tilecore.language as T
from tilecore import explain, ir
from tilecore.explain.pictures import layout_picture
from tilecore.ir import semantics
from tilecore.testing import programs

QUICKSTART = pathlib.Path(__file__).parents[3] / "examples" / "quickstart.py"


@pytest.fixture(scope="module")
def matmul():
    func = runpy.run_path(str(QUICKSTART))["matmul_relu"].get_tir(1024, 1024, 1024)
    return tilecore.compile(func, -1, "cuda:sm_90a")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_text_tells_of_layouts_roles_memory_and_registers(matmul, capsys):
    matmul.explain()
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(r"c float32\[128, 128\] threads \d+-\d+ hold 128 each", text)
    assert all(word in text for word in ("producer threads", " stages", "swizzled", "registers", "spill"))
    assert all(f"{b.name} {b.offset} " in text for b in matmul.report.shared_buffers if b.name in ("a", "b"))


def test_the_page_shows_each_pass_and_loads_nothing(matmul, tmp_path):
    matmul.explain(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert all(name in page.text for name in tilecore.Pipeline.default(matmul.target).names)
    assert {"svg", "ins", "del"} <= page.tags and "Lifetimes" in page.text and "thread 5, register 1" in page.text
    assert not {"script", "link", "img"} & page.tags and not {"src", "href"} & page.attributes


def test_user_text_is_escaped(tmp_path):
    text = '<blink title="x">'
    func = programs.softmax().func
    renamed = {b: attrs.evolve(b, name=text) for b in ir.visit.buffers(func.launches[0].body) if b not in func.params}
    func = attrs.evolve(ir.visit.substitute(func, renamed), name=text).noting([ir.Note(text, text, ir.Loc(text, 1))])
    tilecore.compile(func, target="cuda-sim:sm_80").explain(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert "blink" not in page.tags and page.text.count(text) > 5 and page.text.count("`<blink title=") > 5


def test_a_note_comes_with_its_line():
    func = programs.gather().func
    text = explain.as_text(tilecore.compile(func.noting([ir.Note("mine", "try this", func.loc)]), target="interp"))
    assert re.search(r"mine +try this\n +.*programs.py:\d+\n +(@T.prim_func|def main)", text)


def test_a_shipped_kernel_explains_what_its_report_holds(matmul):
    shipped = pickle.loads(pickle.dumps(matmul))
    assert "Shared memory" in explain.as_text(shipped) and "Passes" not in explain.as_page(shipped)


def test_a_layouts_picture_agrees_with_the_layout():
    layout = ir.Layout((6, 7), (ir.Digit(2, 0), ir.Digit(4, 2), ir.Digit(3, 16)), ((2, 1), (2, 8)), (6, 8), first=32)
    drawn = np.array(re.findall(r"thread (\d+), register (\d+)", layout_picture(layout)), int)
    at = ir.Var("i", ir.dtypes.INT32), ir.Var("j", ir.dtypes.INT32)
    values = dict(zip(at, np.indices((6, 7)).reshape(2, -1), strict=True))
    owners = [semantics.evaluate(expr, values) for expr in (layout.owner_of(at), layout.register_of(at))]
    np.testing.assert_array_equal(drawn.T, owners)


@attrs.frozen
class Unroll(ir.Decision):
    factor: int

    def __str__(self):
        return f"unroll <b>{self.factor}</b> times"


@attrs.frozen
class Decide:
    name: str
    decisions: tuple

    def __call__(self, kernel, ctx):
        return ir.visit.map_launches(kernel, lambda launch: attrs.evolve(launch, schedule=ir.Schedule(self.decisions)))


def test_a_launch_shows_the_last_schedule_that_it_had():
    passes = [Decide("plan", (Unroll(2),)), Decide("revise", (Unroll(4), Unroll(8))), Decide("forget", ())]
    pipeline = tilecore.Pipeline([*passes, *tilecore.Pipeline.default("interp").passes])
    kernel = tilecore.compile(programs.softmax().func, target="interp", pipeline=pipeline)
    assert "Schedule\n  unroll <b>4</b> times\n  unroll <b>8</b> times" in explain.as_text(kernel)
    text = Page(explain.as_page(kernel)).text
    assert "Scheduleunroll <b>4</b> timesunroll <b>8</b> times" in text.replace("\n", "")


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a"])
def test_the_launch_that_zeroes_an_output_is_shown(target):
    @T.prim_func
    def total(X: T.Tensor((64,), "float32"), Sum: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=64):
            T.atomic_add(Sum[0], X[T.get_thread_binding()])

    kernel, passed_in = tilecore.compile(total, 1, target), tilecore.compile(total, target=target)
    for text in (explain.as_text(kernel), Page(explain.as_page(kernel)).text):
        assert re.search(r"launch *total_clear_1: 1 blocks", text)
        assert "the output Sum is only added to, so the launch total_clear_1 zeroes it first" in text
    assert "total_clear" not in explain.as_text(passed_in)
