"""The conformance suite: programs on which a backend must agree with the interpreter, or which it may refuse."""

from __future__ import annotations

import pickle
from typing import Any

import attrs
import numpy as np

from tilecore.compiler import compile
from tilecore.errors import ArgumentError, UnsupportedError
from tilecore.targets import TargetLike
from tilecore.testing import programs
from tilecore.testing.comparing import Transfer, assert_same, interpret, results_of

#: The names of the cases, for `pytest.mark.parametrize`.
CASES = tuple(programs.CASES)


def _misfits(args: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    first, *rest = args
    return {
        "too few arguments": args[:-1],
        "an array of the wrong type": (first.astype("int16"), *rest),
        "an array of the wrong rank": (first[None], *rest),
    }


def check_case(
    name: str, target: TargetLike, *, to_device: Transfer = np.asarray, to_host: Transfer = np.asarray, **options: Any
) -> bool:
    """Assert that a target gets one case right. False means that it refused one that it may refuse.

    `to_device` and `to_host` carry NumPy arrays to a device and back. `options` are those of `compile`.
    """
    case = programs.CASES[name]()
    try:
        kernel = compile(case.func, case.out_idx, target, **options)
    except UnsupportedError:
        if case.is_optional:
            return False
        raise
    shipped = pickle.loads(pickle.dumps(kernel))  # as a cache hit or an exported file would give it
    if shipped.report != attrs.evolve(kernel.report, cache_hit=False):
        raise AssertionError(f"the report of {name} changes when it is stored")
    for args in case.calls:
        want = interpret(case.func, *args, out_idx=case.out_idx)
        for form, culprit in ((kernel, f"{name} on {kernel.target}"), (shipped, f"{name}, stored and loaded,")):
            assert_same(results_of(form, args, to_device, to_host), want, culprit, case.tolerance)
    for fault, args in _misfits(case.calls[0]).items():
        try:
            results_of(kernel, args, to_device, to_host)
        except ArgumentError:
            continue
        raise AssertionError(f"{name} on {kernel.target} accepts {fault}")
    return True


def check_backend(target: TargetLike, **options: Any) -> list[str]:
    """`check_case` for every case. Returns the names of those that the target refused."""
    return [name for name in CASES if not check_case(name, target, **options)]
