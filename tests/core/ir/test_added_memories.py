"""A plugin's own memories, and nodes stored before a field such as `Buffer.memory` existed."""

import pickle

import pytest

from tilecore import ir
from tilecore.ir import build, serialize
from tilecore.ir.printer import show


class Bank(ir.Memory):
    PLAIN = "plain"
    PAGED = "paged"

    def footprint(self, buffer, spanned):
        return -(-spanned // 4096) * 4096 if self is Bank.PAGED else spanned


def tile(memory):
    return ir.Buffer("tile", build.shape_of((3, 5)), ir.dtypes.FLOAT32, ir.Scope.SHARED, memory=memory)


def test_a_memory_decides_the_padding_of_its_buffers():
    assert [tile(memory).nbytes for memory in (None, Bank.PLAIN, Bank.PAGED)] == [60, 60, 4096]


def test_a_buffers_memory_is_printed_and_stored():
    assert show(tile(Bank.PAGED)) == "tile: shared float32[3, 5] in Bank.PAGED"
    assert serialize.loads(serialize.dumps(tile(Bank.PAGED))).memory is Bank.PAGED


def test_a_pickle_that_lacks_a_field_gets_its_default():
    state = tile(None).__getstate__()
    del state["memory"]
    old = ir.Buffer.__new__(ir.Buffer)
    old.__setstate__(state)
    assert (old.memory, pickle.loads(pickle.dumps(old)).nbytes) == (None, 60)
    with pytest.raises(AttributeError, match="'Buffer' object has no attribute 'count'"):
        _ = old.count
