"""What the runtimes need to know besides the binary."""

from __future__ import annotations

import attrs

from tilecore.ir import Buffer, Loc, Node, Var


@attrs.frozen
class Plan(Node):
    """`tc_launch(stream, cores, words)` takes a word for each of `params`; a float of any size is passed as float32."""

    params: tuple[Buffer | Var, ...]
    lines: tuple[Loc | None, ...]  # for each line of the text, the program's line that it came from
