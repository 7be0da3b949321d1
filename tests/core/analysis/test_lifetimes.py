"""Two buffers whose lifetimes do not meet are never in use at once."""

import attrs
import pytest
from core.analysis.enumeration import N, buffer, program

from tilecore import ir
from tilecore.analysis import lifetimes
from tilecore.ir import build
from tilecore.ir.dtypes import HANDLE

A, B = buffer("a", "shared", 8), buffer("b", "shared", 8)
USE_A, USE_B = (ir.Fill(build.whole(tile), N) for tile in (A, B))
START = ir.Async("load", (USE_A,)), ir.Commit("load")


@attrs.frozen
class Begin(ir.Plain):
    """It starts a write that no queue's wait is known to complete."""

    def effects(self):
        return (ir.Effect(ir.Mode.WRITE, build.whole(A), ir.Timing.BEGINS),)


MEET = {
    "one statement": [ir.Copy(build.whole(A), build.whole(B))],
    "a wait that leaves some pending": [*START, ir.Wait("load", 1), USE_B],
    "a wait on another queue": [*START, ir.Wait("mma", 0), USE_B],
    "a wait that may be skipped": [*START, ir.If(build.lt(0, N), (ir.Wait("load", 0),)), USE_B],
    "work outside the queues": [Begin(), ir.Wait("load", 0), USE_B],
    "an address": [ir.Let(ir.Var("pointer", HANDLE), ir.Address(A, (build.ZERO,))), USE_B],
    "a producer": [USE_B, ir.Produce(ir.Channel("a", 1), build.ZERO, (USE_A,))],
}
APART = {"one after the other": [USE_A, USE_B], "a wait for all": [*START, ir.Wait("load", 0), USE_B]}


@pytest.mark.parametrize("kind", MEET | APART)
def test_which_lifetimes_meet(kind):
    found = lifetimes(program((MEET | APART)[kind])[1], lambda root: True)
    assert found[A].meets(found[B]) == found[B].meets(found[A]) == (kind in MEET)
