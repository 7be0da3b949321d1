"""Reading a launch's log, whose form `plan.py` gives: printing its lines, and raising its failure."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilecore.errors import TileError, UnsupportedError
from tilecore.ir import DType
from tilecore.ir.semantics import numpy_dtype
from tilecore_webgpu.options import FEATURES, LONG_LOOPS
from tilecore_webgpu.plan import LOG_HEADER_WORDS, Shader, words_of
from tilecore_webgpu.runtime.adapter import adapter

_PRINTED_WORDS = 1 << 20


def new_log(shader: Shader) -> Any:
    prints = any(message.kind == "print" for message in shader.messages)
    return adapter().allocate(4 * (LOG_HEADER_WORDS + (_PRINTED_WORDS if prints else 0)))


def report(shader: Shader, log: Any) -> None:
    """Wait for the launch, unless its log can have nothing to say."""
    if {message.kind for message in shader.messages} == {"loops"} and LONG_LOOPS in adapter().options[FEATURES.key]:
        return
    failed, count = adapter().download(log, 4 * LOG_HEADER_WORDS).view(np.uint32).tolist()
    if count:
        kept = min(count, _PRINTED_WORDS)
        _print(shader, adapter().download(log, 4 * (LOG_HEADER_WORDS + kept))[4 * LOG_HEADER_WORDS :].tobytes())
        if count > kept:
            print(f"(more was printed than the {4 * _PRINTED_WORDS} bytes that a launch can keep)")
    if not failed:
        return
    message = shader.messages[failed - 1]
    if message.kind == "assert":
        raise TileError(f"assertion failed: {message.parts[0][0]}", message.loc)
    raise UnsupportedError(
        f"{adapter().info['device']} ended a thread's loops early, as it does after 65,535 iterations in all; "
        "give each thread less to do, or use a later Mesa",
        message.loc,
    )


def _print(shader: Shader, data: bytes) -> None:
    at = 0
    while at < len(data):
        parts = shader.messages[int.from_bytes(data[at : at + 4], "little")].parts
        line, at = "", at + 4
        for text, dtype in parts:
            size = 4 * words_of(dtype) if dtype else 0
            if at + size > len(data):
                return
            line, at = line + (_spelt(data[at : at + dtype.bytes], dtype) if dtype else text), at + size
        print(line)


def _spelt(data: bytes, dtype: DType) -> str:
    value = np.frombuffer(data, numpy_dtype(dtype))[0]
    return f"{float(value):f}" if dtype.is_float else str(int(value))
