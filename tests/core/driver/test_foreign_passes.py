"""What happens to a stranger's mistakes: the verifier, the warnings, the reproducer, `bisect` and `reduce`."""

import shlex
import subprocess
import sys
import warnings

import attrs
import numpy as np
import pytest
from machines import Machine, ints, normal, programs, same

import tilecore
import tilecore.language as T
from tilecore import Phase, Pipeline, ir, testing
from tilecore.errors import CheckError, InternalError
from tilecore.ir import build, visit
from tilecore.ir.verify import VerifyError
from tilecore.plugins import PluginWarning

HOPPER = "cuda-sim:sm_90a"
MATMUL = programs.matmul(T, 64, 64, 128, "float16", "float32", False, (64, 64, 64), 2, 128)


@pytest.fixture(autouse=True)
def as_a_user_has_it(monkeypatch):
    monkeypatch.delenv("TILECORE_VERIFY", raising=False)


@attrs.frozen
class Edit:
    change: object
    name: str = "mine"
    phase = Phase.OPTIMIZE

    def __call__(self, kernel, ctx):
        return self.change(kernel)


def rewriting(rule, name="mine"):
    return Edit(lambda kernel: visit.map_launch_bodies(kernel, lambda launch: visit.rewrite(launch.body, rule)), name)


def placing(offsets):
    """An allocator, given the offsets of the shared buffers in order."""

    def place(launch):
        roots = dict.fromkeys(each.root for each in visit.buffers(launch.body) if each.scope is ir.Scope.SHARED)
        return attrs.evolve(launch, placement=ir.FrozenMap(zip(roots, offsets, strict=True)))

    return Pipeline.default(HOPPER).replace(
        "merge-shared-memory", Edit(lambda kernel: visit.map_launches(kernel, place))
    )


@T.prim_func
def mirrored(X: T.Tensor((3, 256), "float32"), Y: T.Tensor((3, 256), "float32")):
    with T.Kernel(1, threads=128):
        first, second = T.alloc_shared(256, "float32"), T.alloc_shared(256, "float32")
        total = T.alloc_fragment(256, "float32")
        T.copy(X[0, :], first)
        for i in T.Parallel(256):
            total[i] = first[255 - i] / 4
        T.copy(X[1, :], second)
        for i in T.Parallel(256):
            Y[1, i] = T.exp(second[255 - i]) + total[i]
        T.copy(X[2, :], first)
        for i in T.Parallel(256):
            Y[2, i] = first[255 - i] * 3 - total[i]


@T.prim_func
def summed(X: T.Tensor((2, 256), "float32"), Y: T.Tensor((256,), "float32")):
    with T.Kernel(1, threads=128):
        first, second = T.alloc_shared(256, "float32"), T.alloc_shared(256, "float32")
        T.copy(X[0, :], first)
        T.copy(X[1, :], second)
        for i in T.Parallel(256):
            Y[i] = first[255 - i] + second[255 - i]


X = normal((3, 256), "float32")


def on(kind, change):
    return rewriting(lambda stmt: change(stmt) if isinstance(stmt, kind) else None)


MISTAKES = {
    "i is used where it is not bound": on(ir.Parallel, lambda loop: loop.body),
    "bound twice": on(ir.Parallel, lambda loop: (loop, loop)),
    "int32 cannot be stored to float32": on(ir.Store, lambda store: attrs.evolve(store, value=build.ONE)),
    r"Parallel.extents must be tuple\[Expr, ...\], unlike \(256,\)": on(
        ir.Parallel, lambda s: attrs.evolve(s, extents=(256,))
    ),
    "Copy is not legal at the MACHINE level": Edit(
        lambda k: attrs.evolve(k, level=ir.Level.MACHINE, launches=summed.launches)
    ),
}


@pytest.mark.parametrize("rule", MISTAKES)
def test_invalid_ir_names_the_pass_that_left_it(rule):
    with pytest.raises(VerifyError, match=f"the pass 'mine' .* left invalid IR: .*{rule}"):
        tilecore.compile(summed, pipeline=Pipeline.default("cpu").adding(MISTAKES[rule]))


def test_a_level_cannot_go_back():
    back = Edit(lambda kernel: attrs.evolve(kernel, level=ir.Level.TILE))
    with pytest.raises(VerifyError, match=r"'mine'.*SCHEDULED level cannot go back"):
        tilecore.compile(summed, pipeline=Pipeline.default(HOPPER).insert_after("infer-layouts", back))


def test_buffers_that_are_needed_together_may_not_share_a_byte():
    with pytest.raises(VerifyError, match=r"'mine'.*`first` \(bytes 0 to 1023.*`second` \(bytes 1008 to .*lifetimes"):
        tilecore.compile(summed, pipeline=placing([0, 1008]))


def test_buffers_that_take_turns_may_share_bytes_within_their_lifetimes():
    kernel = tilecore.compile(mirrored, 1, pipeline=placing([0, 0]))
    assert kernel.report.shared_bytes == 1024
    np.testing.assert_allclose(kernel(X)[1:], testing.interpret(mirrored, X, np.zeros_like(X))["Y"][1:], 1e-5, 1e-6)


def test_a_load_may_not_be_hoisted_over_the_last_use_of_the_bytes_that_it_takes():
    def hoist(launch):
        at = [k for k, stmt in enumerate(launch.body) if isinstance(stmt, ir.Async)][1]
        return (*launch.body[: at - 1], launch.body[at], launch.body[at - 1], *launch.body[at + 1 :])

    pipeline = placing([0, 0]).insert_after("mine", Edit(lambda k: visit.map_launch_bodies(k, hoist), "hoist"))
    with pytest.raises(VerifyError, match=r"'hoist'.*lifetimes"):
        tilecore.compile(mirrored, pipeline=pipeline)


def test_a_swizzled_buffer_needs_its_alignment():
    def shift(launch):
        return attrs.evolve(launch, placement=ir.FrozenMap({b: at + 128 for b, at in launch.placement.items()}))

    shifting = Edit(lambda kernel: visit.map_launches(kernel, shift))
    with pytest.raises(VerifyError, match=r"'mine'.*swizzle needs an alignment of 1024 bytes"):
        tilecore.compile(MATMUL, pipeline=Pipeline.default(HOPPER).insert_after("merge-shared-memory", shifting))


def test_the_checks_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("TILECORE_VERIFY", "0")
    assert tilecore.compile(summed, pipeline=placing([0, 1008])).report.shared_bytes == 2032


@attrs.frozen
class Ordered:
    name = "ordered"
    phase = Phase.OPTIMIZE
    after: object

    def __call__(self, kernel, ctx):
        return kernel


@pytest.mark.parametrize("after", [("simplfy",), "simplfy"])
def test_a_constraint_that_names_no_pass_warns(after):
    with pytest.warns(PluginWarning, match=r"'ordered'.* after 'simplfy'.*Did you mean 'simplify'"):
        Pipeline.default("cpu").adding(Ordered(after))


def test_a_constraint_may_name_another_targets_pass():
    with warnings.catch_warnings(action="error"):
        assert tilecore.lower(summed, pipeline=Pipeline.default("cpu").adding(Ordered(("regroup-tiles", "simplify"))))


CRASHING = """
import attrs, tilecore
from tilecore import ir

@attrs.frozen
class Crash:
    name = "crash"
    phase = tilecore.Phase.SCHEDULE
    divisor: int = 1
    def __call__(self, kernel, ctx):
        if kernel.level is ir.Level.SCHEDULED and ctx.options.get("tl.enable_fast_math"):
            1 // self.divisor
        return kernel
"""


def test_an_internal_error_leaves_one_file_that_repeats_it(site, tmp_path):
    site.write("crashing", CRASHING)
    pipeline = Pipeline.default(HOPPER).adding(__import__("crashing").Crash(divisor=0))
    with pytest.raises(InternalError, match=r"'crash'.*ZeroDivisionError") as caught:
        tilecore.compile(MATMUL, pass_configs={"tl.enable_fast_math": True}, pipeline=pipeline)
    _, *command = shlex.split(str(caught.value).partition("To reproduce this, run: ")[2])
    assert [str(path) for path in (tmp_path / "cache" / "reproducers").iterdir()] == [command[3]]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode and "'crash' (from crashing) failed on matmul: ZeroDivisionError" in done.stderr


def test_a_reproducer_that_cannot_be_written_hides_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(InternalError, match=r"(?s)ZeroDivisionError.*No file that reproduces"):
        tilecore.lower(summed, pipeline=Pipeline.default("cpu").adding(Edit(lambda kernel: 1 // 0)))


def nudge(expr):
    """Wrong in the fourth digit."""
    return build.mul(expr.args[0], 3.001) if isinstance(expr, ir.Op) and expr.args[-1] is build.const(3.0) else None


NUDGE, HARMLESS = Edit(lambda kernel: visit.rewrite_exprs(kernel, nudge), "nudge"), Edit(attrs.evolve, "harmless")


@pytest.mark.parametrize("target", ["interp", "cpu", "cuda:sm_90a"])
def test_bisect_names_a_wrong_pass_wherever_it_stands(target):
    default = Pipeline.default(target).insert_before("sanitize", HARMLESS)
    assert testing.bisect(mirrored, X, out_idx=1, pipeline=default) is None
    for name in default.names[1::4] + default.names[-1:]:
        pipeline = default.insert_after(name, NUDGE)
        assert testing.bisect(mirrored, X, out_idx=1, pipeline=pipeline) == "nudge", name


def test_bisect_names_the_first_of_two_even_if_the_second_hides_it():
    drop = rewriting(lambda stmt: () if isinstance(stmt, ir.Store) else None, "drop")
    pipeline = Pipeline.default("cpu").insert_after("simplify", NUDGE).insert_after("find-copies", drop)
    assert testing.bisect(mirrored, X, out_idx=1, pipeline=pipeline) == "nudge"


def test_bisect_allows_for_rounding():
    attention = programs.attention(T, 1, 1, 128, 64, "float16", True, (64, 64), 2, 128)
    qkv = [normal((1, 1, 128, 64), "float16", seed) for seed in range(3)]
    pipeline = Pipeline.default("cuda:sm_90a").insert_after("lower-products", HARMLESS)
    assert testing.bisect(attention, *qkv, out_idx=3, pipeline=pipeline) is None


def test_bisect_and_check_pass_see_a_missing_barrier():
    drop = rewriting(lambda stmt: () if isinstance(stmt, ir.Sync) else None, "drop")
    pipeline = Pipeline.default("cuda:sm_90a").insert_after("place-barriers", drop).insert_after("vectorize", HARMLESS)
    assert testing.bisect(summed, X[:2], out_idx=1, pipeline=pipeline) == "drop"
    with pytest.raises(CheckError, match="after the pass 'drop'"):
        testing.check_pass(drop, summed, X[:2], out_idx=1, target="cuda:sm_90a", after="place-barriers")


def test_bisect_tells_a_sound_replacement_from_a_later_mistake():
    pipeline = placing([0, 0]).insert_after("infer-layouts", HARMLESS).insert_after("vectorize", NUDGE)
    assert testing.bisect(mirrored, X, out_idx=1, pipeline=pipeline) == "nudge"
    assert testing.bisect(summed, X[:2], out_idx=1, pipeline=placing([0, 0])) == "mine"


def test_bisect_finds_a_fault_in_one_of_the_targets_own_late_passes(monkeypatch):
    default = Pipeline.default("cuda:sm_90a")
    (own,) = (one for one in default.passes if one.name == "pack-pairs")
    monkeypatch.setattr(type(own), "__call__", lambda self, kernel, ctx: NUDGE(kernel, ctx))
    monkeypatch.setenv("TILECORE_CACHE_SIZE", "0")
    assert testing.bisect(mirrored, X, out_idx=1, pipeline=default, tolerance=1e-5) == "pack-pairs"


def test_reduce_leaves_only_what_shows_the_fault():
    pipeline = Pipeline.default("cpu").insert_after("simplify", NUDGE)
    small = testing.reduce(mirrored, X, out_idx=1, pipeline=pipeline)
    assert [type(stmt) for stmt in visit.walk(small.launches[0].body)] == [ir.Alloc, ir.Copy, ir.Parallel, ir.Store]
    assert "- total" not in ir.printer.show(small)
    assert testing.bisect(ir.parse(ir.printer.show(small)), X, pipeline=pipeline) == "nudge"
    with pytest.raises(tilecore.TileError, match="nothing to reduce"):
        testing.reduce(mirrored, X, out_idx=1, target="cpu")


def test_check_pass_takes_a_pipeline_of_ones_own():
    pipeline = placing([0, 0])
    assert (
        testing.check_pass(HARMLESS, mirrored, X, X, pipeline=pipeline, after="mine").launches[0].shared_bytes == 1024
    )
    with pytest.raises(AssertionError, match=r"'nudge' gives a different Y"):
        testing.check_pass(NUDGE, mirrored, X, X, pipeline=pipeline, after="mine")


OPERATIONS = """
from tilecore import ir
from tilecore.ir import build, elements
from tilecore.language.intrinsic import emit, region

def doubling(stmt, factor):
    position = elements.counters(stmt.dst.shape)
    value = build.mul(elements.load(stmt.src, position), factor)
    return (ir.Parallel(position, stmt.dst.shape, (elements.store(stmt.dst, position, value),)),)

@attrs.frozen
class Double(ir.BASE):
    src: ir.Region
    dst: ir.Region
    def effects(self):
        return ir.reads(self.src) + ir.writes(self.dst)
    def expand(self):
        return EXPANSION

def on_the_cpu(stmt, ctx):
    return doubling(stmt, 20) if isinstance(stmt, Double) else None

@tilecore.hookimpl
def tilecore_lowering_rules(target):
    return [on_the_cpu] if target.kind == "cpu" else []

@tilecore.hookimpl
def tilecore_intrinsics():
    return {"double_of": lambda src, dst: emit(Double(region(src), region(dst)))}
"""


def doubled(site, base="Composite", expansion="doubling(self, 2)", source=OPERATIONS):
    site.install("operations", source.replace("BASE", base).replace("EXPANSION", expansion))

    @T.prim_func
    def main(X: T.Tensor((4, 64), "float32"), Y: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment((4, 64), "float32"), T.alloc_fragment((4, 64), "float32")
            T.copy(X, x)
            T.double_of(x, y)
            T.copy(y, Y)

    return main


@pytest.mark.parametrize("base", ["Composite", "TileOp"])
@pytest.mark.parametrize(("target", "factor"), [("interp", 2), (HOPPER, 2), ("ascend-sim:a2", 2), ("cpu", 20)])
def test_an_operation_is_expanded_wherever_no_rule_lowers_it(site, base, target, factor, request):
    if target.startswith("ascend"):
        request.getfixturevalue("pto")
    x = ints((4, 64), "float32")
    same(Machine(target).run(doubled(site, base), x, out_idx=1), factor * x)


def test_a_faulty_expansion_is_named(site):
    with pytest.raises(VerifyError, match=r"the expansion of Double \(from operations-dist 1.0\) left invalid IR"):
        tilecore.compile(doubled(site, expansion="doubling(self, 2)[0].body"), target=HOPPER)


def test_bisect_names_a_lowering_rule_that_disagrees_with_the_definition(site):
    assert testing.bisect(doubled(site), ints((4, 64), "float32"), out_idx=1, target="cpu").startswith(
        "a lowering rule for Double"
    )


@pytest.mark.parametrize("expansion", ["doubling(self, 2)[0].body", "1 // 0", "(attrs.evolve(self),)"])
def test_bisect_names_a_rule_that_crashes_or_never_ends(site, expansion):
    rule = OPERATIONS.replace("doubling(stmt, 20)", expansion.replace("self", "stmt"))
    program = doubled(site, source=rule)
    assert testing.bisect(program, ints((4, 64), "float32"), out_idx=1, target="cpu").startswith("a lowering rule for")
    with pytest.raises(InternalError, match="a lowering rule for Double"):
        tilecore.compile(program, target="cpu")


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([0, 1028], "placed at byte 1028.*multiple of 8"), ([0, 1 << 20], "1049600 bytes"), (None, "no pass has placed")],
)
def test_offsets_that_a_gpu_cannot_use_are_refused_and_their_pass_is_found(offsets, message):
    pipeline = placing(offsets) if offsets else Pipeline.default(HOPPER).replace("merge-shared-memory", HARMLESS)
    with pytest.raises(tilecore.TileError, match=message):
        tilecore.compile(summed, pipeline=pipeline)
    assert testing.bisect(summed, X[:2], out_idx=1, pipeline=pipeline) == ("mine" if offsets else "harmless")
    if offsets:
        allocator = pipeline.passes[pipeline.names.index("mine")]
        with pytest.raises(tilecore.TileError, match=message):
            testing.check_pass(allocator, summed, X[:2], out_idx=1, target=HOPPER, after="balance-registers")
