"""Flags and barriers: each one that the compiler places is needed, and the check misses the loss of none."""

import itertools
import re

import attrs
import numpy as np
import pytest
from ascend_kit import SIMULATION
from machines import normal, programs

import tilecore
import tilecore.language as T
from tilecore.errors import CheckError
from tilecore_ascend.sim import order, runtime
from tilecore_ascend.sim.toolchain import HostCompiler

FLAG = re.compile(r"( +)(set_flag|wait_flag|tc::signal_core<\w+>|tc::wait_core)\((.*)\);")
CASES = {
    "matmul": (
        programs.matmul(T, 40, 72, 120, "float16", "float32", False, (32, 32, 32), 2, 128),
        [normal((40, 120), "float16"), normal((120, 72), "float16")],
    ),
    "softmax": (programs.softmax(T, 15, 72, "float32", 2, 128), [normal((15, 72), "float32")]),
    "attention": (
        programs.attention(T, 1, 1, 64, 16, "float16", False, (16, 16), 2, 128),
        [normal((1, 1, 64, 16), "float16")] * 3,
    ),
}


def synchronisation(lines):
    """The numbers of the lines of each barrier and of each flag: its sets and its waits, on every core."""
    groups, raised, crossing = [], {}, {}
    for number, line in enumerate(lines):
        if "pipe_barrier" in line and "PIPE_ALL" not in line:
            groups.append([number])
        elif (found := FLAG.fullmatch(line)) and "core" in found[2]:
            crossing.setdefault(found[3], []).append(number)
        elif found:
            indent, verb, flag = found.groups()
            raised.setdefault(flag, (indent, []))[1].append(number)
            if verb == "wait_flag" and indent == raised[flag][0]:
                groups.append(raised.pop(flag)[1])
    assert not raised
    return groups + list(crossing.values())


def switchable(kernel):
    """The kernel, built once so that it leaves out the lines that $DROPPED lists, each between commas."""
    artifact, lines = kernel.artifact, kernel.get_kernel_source().split("\n")
    groups = synchronisation(lines)
    for number in (number for group in groups for number in group):
        lines[number] = f'if (!strstr(getenv("DROPPED"), ",{number},")) {lines[number]}'
    binary = HostCompiler().build(attrs.evolve(artifact.source, text="\n".join(lines)), kernel.recipe.ctx)
    return runtime.load(attrs.evolve(artifact, binary=binary)), groups


@pytest.mark.parametrize("name", CASES)
def test_the_removal_of_each_flag_pair_and_each_barrier_is_reported(pto, name, monkeypatch):
    program, args = CASES[name]
    kernel = tilecore.compile(program, -1, SIMULATION)
    (run, groups), lines = switchable(kernel), kernel.get_kernel_source().split("\n")

    def complaint(dropped):
        monkeypatch.setenv("DROPPED", f",{','.join(map(str, dropped))},")
        try:
            np.testing.assert_array_equal(run(*args), expected)
        except CheckError as error:
            assert error.loc.file.endswith("programs.py")
            return error.message
        return ""

    expected = kernel(*args)
    assert complaint([]) == "" and len(groups) >= 10
    print(f"{name}: {len(groups)} flags and barriers")
    assert [f"{group[0] + 1}: {lines[group[0]]}" for group in groups if "race in" not in complaint(group)] == []
    pair = next(group for group in groups if len(group) == 2)
    assert "deadlock" in complaint(pair[:1]) and complaint(pair[1:])


def test_the_two_reserved_events_stay_free_however_many_flags_overlap(pto):
    @T.prim_func
    def main(X: T.Tensor((12, 64), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(9):
            tiles = [T.alloc_shared((64,), "float32") for _ in range(12)]
            for row, tile in enumerate(tiles):
                T.copy(X[row, :], tile)
            for before, tile in itertools.pairwise(tiles):
                for i in T.Parallel(64):
                    tile[i] += before[i]
            T.copy(tiles[-1], Y)

    kernel, x = tilecore.compile(main, -1, SIMULATION), np.arange(768, dtype="float32").reshape(12, 64)
    np.testing.assert_array_equal(kernel(x), x.sum(0))
    assert max(map(int, re.findall(r"EVENT_ID(\d+)", kernel.get_kernel_source()))) == 5


def test_each_core_of_a_mixed_kernel_ends_by_waiting_for_its_pipes(pto):
    source = tilecore.compile(CASES["attention"][0], -1, SIMULATION).get_kernel_source()
    assert source.count("tc::begin(") == source.count("    pipe_barrier(PIPE_ALL);\n  }\n#endif") == 3


LOAD = "1 MTE2 1 issue; 1 - 1 write UB 0 64; "
USE = "1 V 4 issue; 1 - 4 read UB 32 96; "
STORE = "0 FIX 1 issue; 0 - 1 write global 0 64; "
FETCH = "1 MTE2 4 issue; 1 - 4 read global 0 8; "


@pytest.mark.parametrize(
    ("trace", "fault"),
    [
        (LOAD + "1 MTE2 2 set V 0; 1 MTE2 3 wait V 0; " + USE, None),
        (LOAD + "1 MTE2 2 set S 0; 1 MTE2 3 wait S 0; " + USE, None),
        (LOAD + "1 V 4 issue; 1 - 4 read UB 64 96; ", None),
        (LOAD + "1 MTE2 2 barrier; " + LOAD, None),
        (LOAD + LOAD, "race in UB"),
        (LOAD + USE, "race in UB: pipe V of the first vector core reads"),
        ("1 MTE2 2 set V 0; " + LOAD + "1 MTE2 3 wait V 0; " + USE, "race in UB"),
        (LOAD + "1 MTE2 2 set MTE3 0; 1 MTE2 3 wait MTE3 0; " + USE, "race in UB"),
        (LOAD + "1 MTE2 2 set V 0; ", "still set"),
        (STORE + "0 FIX 2 signal 0; 1 S 3 receive 0; 2 S 3 receive 0; " + FETCH, None),
        (STORE + "0 MTE2 2 signal 0; 1 S 3 receive 0; 2 S 3 receive 0; " + FETCH, "race in X"),
        ("1 MTE3 2 signal 0; 0 S 3 receive 0; ", "the second vector core has not sent"),
        ("0 FIX 2 signal 0; " * 16, "more than 15 times"),
        ("1 MTE2 1 issue; 1 - 1 read global 60 68; ", "outside the tensor X"),
        ("1 MTE2 2 set V 6; 1 MTE2 3 wait V 6; ", "event 6 is reserved"),
        (STORE + "1 ALL 2 barrier; ", "the cube core ends without waiting for all its pipes"),
        ("1 ALL 2 barrier; " + LOAD, "the first vector core ends without waiting"),
    ],
)
def test_the_check_on_short_traces(trace, fault):
    last_barriers = [f"{core} ALL 9 barrier" for core in range(3) if not (fault and "ends" in fault)]
    records, tensors = [*trace.split("; ")[:-1], *last_barriers, "0 - 0 end"], [order.Tensor(0, 64, "X")]
    if fault is None:
        order.check(records, tensors)
    else:
        with pytest.raises(order.Fault, match=fault):
            order.check(records, tensors)
