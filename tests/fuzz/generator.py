"""Whole programs, as the text of a Python module."""

import contextlib

from . import (
    alias_steps,
    control_steps,
    decoding_steps,
    everyday_steps,
    expression_steps,
    gemm_steps,
    indirect_steps,
    line_steps,
    model_steps,
    number_steps,
    python_steps,
    statement_steps,
    thread_steps,
    tile_steps,
)
from .writer import EXACT, Profile, Term, Writer

_TILE_STEPS = {
    tile_steps.reload: 2, tile_steps.save: 2, tile_steps.copy: 4, tile_steps.copy_part: 2, tile_steps.fill: 1,
    tile_steps.elementwise: 8, tile_steps.stream: 2, tile_steps.gemm: 5, tile_steps.reduce: 6,
    tile_steps.normalize: 2, control_steps.serial: 3, control_steps.pipeline: 3, control_steps.running_sum: 1,
    control_steps.matmul: 7, control_steps.attention: 3, control_steps.branch: 3, control_steps.variable: 2,
}  # fmt: skip
_OTHER_STEPS = {
    tile_steps.row_loop: 1, tile_steps.scan: 2, tile_steps.reshape: 1, tile_steps.atomic_tile: 2,
    tile_steps.histogram: 1, tile_steps.reducer: 1, control_steps.role: 1, thread_steps.divergence: 2,
    thread_steps.local_array: 1, thread_steps.shuffle: 1, thread_steps.atomic_element: 1, thread_steps.one_thread: 1,
    indirect_steps.gather: 2, indirect_steps.short_slices: 2, indirect_steps.through_memory: 2,
    indirect_steps.element_as_scalar: 2, indirect_steps.row_by_row: 1, indirect_steps.double_buffer: 1,
    indirect_steps.counted_while: 1, indirect_steps.output_tiles: 2, indirect_steps.pinned_layout: 2,
    indirect_steps.thread_shares: 1,
}  # fmt: skip
_NOT_ON_ASCEND = (
    control_steps.role, thread_steps.shuffle, thread_steps.atomic_element, indirect_steps.thread_shares,
)  # fmt: skip

_ASCEND_PRODUCTS = (
    *[("float16", "float32")] * 3, ("bfloat16", "float32"), ("float32", "float32"), ("float16", "float16"),
    ("int8", "int32"),
)  # fmt: skip
_ALL_STEPS = _TILE_STEPS | _OTHER_STEPS | {
    gemm_steps.chained: 2, gemm_steps.sliced: 1, gemm_steps.gradients: 1, gemm_steps.masked_attention: 1,
    indirect_steps.shifted_in_place: 1, indirect_steps.recast: 1, indirect_steps.carried: 1, gemm_steps.recurrence: 1,
    statement_steps.per_thread: 6, statement_steps.per_element: 8, statement_steps.per_block: 4,
    statement_steps.early_return: 3, statement_steps.promise: 3, statement_steps.nearly_a_copy: 7,
    python_steps.closure: 3, python_steps.unrolled: 2, python_steps.containers: 2, python_steps.references: 2,
    python_steps.python_state: 1, python_steps.builder_branch: 1,
    alias_steps.two_names: 3, alias_steps.pointers: 2, alias_steps.shared_arguments: 2, alias_steps.mixed_atomics: 3,
    alias_steps.tickets: 1,
    number_steps.literals: 5, number_steps.large_sizes: 2, number_steps.draws: 2, number_steps.bits: 2,
    number_steps.functions: 2,
    everyday_steps.norm: 3, everyday_steps.stencil: 3, everyday_steps.segments: 3, everyday_steps.tile_loops: 2,
    everyday_steps.tree: 2, everyday_steps.chunked_sums: 2, everyday_steps.transposed: 1,
    everyday_steps.softmax_attention: 1, everyday_steps.fused_epilogue: 2, everyday_steps.pairs: 2,
    thread_steps.neighbours: 3, thread_steps.handover: 1, thread_steps.local_view: 1, tile_steps.long_scan: 1,
    indirect_steps.replicated: 1, indirect_steps.search: 1, model_steps.optimizer: 2, model_steps.long_rows: 2,
    decoding_steps.thread_gemv: 3, decoding_steps.tile_gemv: 1, decoding_steps.short_gemm: 2,
}  # fmt: skip
_TUNED_STEPS = {
    control_steps.matmul: 5, control_steps.attention: 2, gemm_steps.masked_attention: 4, gemm_steps.epilogue: 7,
    gemm_steps.chained: 2, gemm_steps.gradients: 2, gemm_steps.sliced: 1, indirect_steps.output_tiles: 2,
    everyday_steps.softmax_attention: 8, everyday_steps.fused_epilogue: 8, gemm_steps.whole_matmul: 9,
    gemm_steps.by_hand: 1, model_steps.first_matmul: 14, gemm_steps.recurrence: 4,
}  # fmt: skip
_BEYOND_STEPS = {**line_steps.STEPS}

PROFILES = {
    "full": Profile(_ALL_STEPS, tuned=0.22, tuned_steps=_TUNED_STEPS, small=0.8, views=True),
    "tuned": Profile(_ALL_STEPS, tuned=1, tuned_steps=_TUNED_STEPS, views=True),
    # For machines that have no threads: whole-tile operations, on the types that vector units compute with.
    "tiles": Profile(
        _TILE_STEPS,
        dtypes=("float16", "float32", "int32"),
        products=(("float16", "float32"), ("float16", "float32"), ("float32", "float32")),
        irregular=False,
    ),
    # All that an Ascend chip can do: it has no warps, no 8-bit or 64-bit floats, and only sums as atomic updates.
    "ascend": Profile(
        {step: weight for step, weight in (_TILE_STEPS | _OTHER_STEPS).items() if step not in _NOT_ON_ASCEND},
        dtypes=tuple(dtype for dtype in EXACT if not dtype.startswith(("float8", "float64"))),
        products=_ASCEND_PRODUCTS,
        tensor_updates=("add",),
    ),
    # What the language has beyond TileLang's, among the commonest other steps.
    "beyond": Profile(_TILE_STEPS | _OTHER_STEPS | _BEYOND_STEPS | expression_steps.STEPS, small=0.8, views=True),
}

_TENSOR_CORE_EXTENTS = (
    [64, 64, 128, 128, 16, 32, 192],
    [64, 64, 32, 128, 16, 96, 8, 48, 176],
    [32, 64, 64, 16, 128, 48],
)
_TUNED_EXTENTS = ([1, 1, 1, 2], [64, 64, 128, 32, 96], [32, 64, 64, 128])
_ODD_EXTENTS = [1, 2, 3, 5, 8, 12, 17, 24, 33, 40, 63, 72]


class _ProgramWriter(Writer):
    def take(self, count, weights=None):
        """Take some random steps."""
        steps = [step for step, weight in (weights or self.profile.steps).items() for _ in range(weight)]
        for _ in range(count):
            any(self.attempt(self.pick(steps)) for _ in range(4))

    def any_shape(self):
        threads = self.pick([128] * 7 + [256] * 3 + [32, 64, 64, 96, 96, 384, 192, 512, 48, 1])
        grid = self.pick([(1,), (2,), (2,), (3,), (2, 2), (1, 3), (2, 1, 2), (1,), (2,), (7,), (4, 2)])
        oddness = self.pick([0, 0, 0, 0.4, 1])
        lengths = [self.pick(_ODD_EXTENTS if self.chance(oddness) else usual) for usual in _TENSOR_CORE_EXTENTS]
        return threads, grid, tuple(lengths)

    def small_shape(self):
        threads = self.pick([128, 128, 128, 64, 64, 32, 32, 256, 96, 1])
        grid = self.pick([(1,), (1,), (2,), (2,), (3,), (1, 2), (2, 2)])
        usual = [16, 16, 32, 32, 64] if self.chance(0.65) else [1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 33]
        return threads, grid, tuple(self.pick(usual) for _ in range(3))

    def tuned_shape(self):
        """Each warpgroup has one or two times 64 rows."""
        threads, (rows, *others) = self.pick([128, 128, 256, 256, 256, 384]), map(self.pick, _TUNED_EXTENTS)
        grid = self.pick([(1,), (1,), (2,), (2,), (2,), (5,), (2, 2), (2, 2), (4, 2), (3, 1, 2), (3, 2)])
        return threads, grid, (64 if self.chance(0.1) else rows * threads // 2, *others)

    def launch(self):
        tuned = self.profile.tuned and self.chance(self.profile.tuned)
        small = not tuned and self.chance(self.profile.small)
        threads, grid, extents = self.tuned_shape() if tuned else self.small_shape() if small else self.any_shape()
        axes = [Term(index, 0, extent - 1) for index, extent in zip(("bx", "by", "bz"), grid, strict=False)]
        indices = ", ".join(axis.text for axis in axes)
        is_square = small and threads % 32 == 0 and self.chance(0.1)
        block = (16, threads // 16) if is_square else threads
        self.grid = [self.count(extent) if self.chance(0.1) else str(extent) for extent in grid]
        with self.within("with T.Kernel"):  # written in full below, since a step may respell the grid
            self.begin_launch(threads, axes, extents, tuned)
            top = len(self.lines)
            if len(grid) > 1 and self.chance(0.3):
                self.emit(f"T.use_swizzle({self.number(2, 3)})")
            if tuned:
                self.take(self.chance(0.2))
                self.take(1 + self.chance(0.15), self.profile.tuned_steps)
            self.take(self.chance(0.3) if tuned else self.number(1, 3 if small else 5))
            control_steps.observe(self, self.tiles)
            if self.chance(0.1) and statement_steps.per_thread in self.profile.steps:
                statement_steps.per_thread(self, is_last=True)
            elif self.chance(0.04) and statement_steps.early_return in self.profile.steps:
                self.attempt(control_steps.retire)
            if any("tx" in line for line in self.lines[top:]):
                rows = " + T.get_thread_binding(1) * 16" if is_square else ""
                self.allocations.append(f"tx = T.get_thread_binding(){rows}")
            header = f"T.Kernel({', '.join(self.grid)}, threads={block}) as ({indices},)"
            self.lines[top - 1] = self.lines[top - 1].replace("T.Kernel", header)
            self.lines[top:top] = ["    " * self.depth + line for line in self.allocations]


def generate(random, profile="full"):
    """The text of a module that defines the kernel `main`, and the tables that `arguments` describes.

    `profile` is a `Profile`, or the name of one.
    """
    w = _ProgramWriter(random, PROFILES[profile] if isinstance(profile, str) else profile)
    for _ in range(1 + w.chance(0.1)):
        with w.within(f"if {w.parameter(w.number(0, 4))} > 0") if w.chance(0.03) else contextlib.nullcontext():
            w.launch()
    tables = {
        "VALUES": w.values, "RANGES": w.ranges, "POINTERS": w.pointers, "PLACES": w.places,
        "TOLERANCES": w.tolerances, "MAY_BE_REFUSED": "|".join(w.refusals),
    }  # fmt: skip
    imports = ["import tilecore.language as T", "from tilecore.layout import make_swizzled_layout"]
    head = [f"{name} = {table!r}" for name, table in tables.items() if table]
    sizes = [f'{name} = T.dynamic("{name}")' for name in w.sizes]
    signature = ["@T.prim_func", "def main(", *(f"    {param}," for param in w.params), "):"]
    return "\n".join([*imports, "", *head, *sizes, "", "", *w.definitions, *signature, *w.lines, ""])
