"""Buffers that are live together get bytes of their own, each on its alignment."""

import itertools
import random

import attrs
import pytest
from core.analysis.enumeration import buffer, program
from pass_kit import HOPPER, after, small

import tilecore.language as T
from tilecore import ir
from tilecore.analysis import Lifetime
from tilecore.ir import build
from tilecore.options import CompileOptions
from tilecore_passes.analysis.shared_memory import bytes_needed, pack, placement


def test_random_lifetimes():
    numbers = random.Random(0)
    for _ in range(100):
        alignments = {buffer("tile", "shared", numbers.randint(1, 20)): numbers.choice([4, 16, 64]) for _ in range(6)}
        lives = {root: Lifetime(*sorted(numbers.choices(range(8), k=2))) for root in alignments}
        offsets = pack(lives, alignments.get)
        assert all(offset % alignments[root] == 0 for root, offset in offsets.items())
        for a, b in itertools.permutations(lives, 2):
            assert not (lives[a].meets(lives[b]) and offsets[a] <= offsets[b] < offsets[a] + a.nbytes)


def test_a_swizzled_buffer_begins_on_a_whole_period():
    large, swizzled = buffer("large", "shared", 9, 32), buffer("swizzled", "shared", 8, 32)
    _, launch = program([ir.Copy(build.whole(swizzled), build.whole(large))])
    launch = attrs.evolve(launch, swizzles=ir.FrozenMap({swizzled: ir.Swizzle(8, 128, 128)}))
    assert placement(launch, CompileOptions(None, HOPPER, None).context(), 1 << 16)[swizzled] % 1024 == 0


@pytest.mark.parametrize(("threads", "has_table"), [(32, False), (128, True)])
def test_the_room_for_a_reductions_table_is_counted_before_it_is_lowered(threads, has_table):
    def body(X, Y, n, t):
        x, total = T.alloc_fragment((1, 1024), "int32"), T.alloc_fragment((1,), "int32")
        T.copy(X, x[0, :])
        T.reduce_sum(x, total, dim=1)
        Y[t] = total[0]

    result, ctx = after("lower-reductions", small(body, threads, length=1024)), CompileOptions(None, HOPPER).context()
    before, lowered = (bytes_needed(kernel.launches[0], ctx, 1 << 16) for kernel in (result.before, result.kernel))
    assert before >= lowered and bool(before) == bool(lowered) == has_table
