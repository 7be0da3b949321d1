"""What the generator tells the runtime. Exports and pickles hold these nodes.

A shader's bindings are numbered in this order: its uniform parameters, each of `tensors`, the slab of spilled tiles
if it has any, and the log if it has any `messages`.

The uniform words are the first block's three indices, a zero that the driver cannot see through, and then `scalars`:
one word each, or two for 64 bits. For a pointer, the word is the length of its array in bytes.

The log's first word is one more than the number of a message that failed, or zero. Its second counts the words that
prints have asked for. Each print's record follows: the message's number, and then the words of its values.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from tilecore.ir import Buffer, DType, Expr, Loc, Node, Var
from tilecore_webgpu.options import BINDINGS, FEATURES, THREADS, WORKGROUP_BYTES

VERSION = 1
LOG_HEADER_WORDS = 2


@attrs.frozen
class Message(Node):
    """An assertion, a print, or the check that the driver has not cut a loop short. A type stands for a value."""

    kind: Literal["assert", "print", "loops"]
    parts: tuple[tuple[str, DType | None], ...]
    loc: Loc | None


@attrs.frozen
class Shader(Node):
    """One launch. Its text is `start` to `stop` of the kernel's source."""

    start: int
    stop: int
    when: Expr
    grid: tuple[Expr, ...]
    scalars: tuple[Var, ...]
    #: Each tensor or pointer, and whether the launch writes it.
    tensors: tuple[tuple[Buffer | Var, bool], ...]
    spilled_bytes: int  # for each block
    messages: tuple[Message, ...]
    #: What it needs of an adapter.
    features: tuple[str, ...]
    threads: int
    workgroup_bytes: int
    loc: Loc | None

    def misfit(self, adapter: Mapping[str, Any]) -> str | None:
        """Why an adapter cannot run it, given the values of the options that describe that."""
        if missing := sorted({*self.features} - {*adapter[FEATURES.key].split()}):
            return f"it needs the feature {missing[0]!r}"
        bindings = len(self.tensors) + bool(self.spilled_bytes) + bool(self.messages)
        needs = (
            (THREADS, self.threads, "threads in a block"),
            (WORKGROUP_BYTES, self.workgroup_bytes, "bytes of workgroup memory"),
            (BINDINGS, bindings, "storage buffers, which is one for each tensor and up to two more"),
        )
        short = ((n, what, adapter[option.key]) for option, n, what in needs if n > adapter[option.key])
        return next((f"it needs {n} {what}, and the limit is {limit}" for n, what, limit in short), None)


@attrs.frozen
class Plan(Node):
    shaders: tuple[Shader, ...]
    version: int


def words_of(dtype: DType) -> int:
    """How many words a scalar takes among the uniform parameters, or in the log."""
    return 2 if dtype.bits == 64 and dtype != "handle" else 1
