"""SVG pictures of register layouts and of shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from html import escape

from tilecore.ir import Buffer, Digit, Launch, Layout, visit
from tilecore.text import size_of

_ROWS, _COLUMNS = 32, 32  # of the corner of a tile that is drawn
_CELL_WIDTH, _CELL_HEIGHT, _LETTER_WIDTH = 30, 17, 7


def _svg(width: float, height: float, shapes: Iterable[str]) -> str:
    return f'<svg role="img" width="{width}" viewBox="0 0 {width} {height}">{"".join(shapes)}</svg>'


def _box(x: float, y: float, width: float, height: float, fill: str, tip: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{fill}"><title>{escape(tip)}</title></rect>'


def _label(x: float, y: float, text: object, anchor: str = "middle", style: str = "inside") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{style}">{escape(str(text))}</text>'


def _number(position: int, digits: tuple[Digit, ...]) -> int:
    weights = itertools.accumulate((digit.extent for digit in digits), int.__mul__, initial=1)
    return sum(position // d.stride % d.extent * weight for d, weight in zip(digits, weights, strict=False) if d.stride)


def layout_picture(layout: Layout) -> str:
    """The thread that holds each element of a tile's corner. Each warp has a hue."""
    width, pitch = (layout.shape[-1], layout.padded[-1]) if len(layout.shape) > 1 else (_COLUMNS, _COLUMNS)
    count = math.prod(layout.shape[-2:])
    rows, columns = min(-(-count // width), _ROWS), min(width, count, _COLUMNS)
    shapes = []
    for row, column in itertools.product(range(rows), range(columns)):
        if row * width + column < count:
            position = row * pitch + column
            thread, register = layout.first + _number(position, layout.threads), _number(position, layout.registers)
            fill = f"hsl({(210 + thread // 32 * 137) % 360} 65% {90 - thread % 32 // 4 * 3 - thread % 2 * 5}%)"
            x, y = column * _CELL_WIDTH, row * _CELL_HEIGHT
            shapes.append(_box(x, y, _CELL_WIDTH - 1, _CELL_HEIGHT - 1, fill, f"thread {thread}, register {register}"))
            shapes.append(_label(x + _CELL_WIDTH / 2, y + 12, thread))
    return _svg(columns * _CELL_WIDTH, rows * _CELL_HEIGHT, shapes)


def _uses(launch: Launch) -> tuple[int, dict[Buffer, dict[int, str]]]:
    """The number of statements that touch memory, and for each placed buffer which of them, with their lines."""
    touching = [(stmt, effects) for stmt in visit.walk(launch.body) if (effects := visit.own_effects(stmt))]
    uses: dict[Buffer, dict[int, str]] = {buffer: {} for buffer in launch.placement}
    for moment, (stmt, effects) in enumerate(touching):
        for effect in effects:
            if effect.region and effect.region.buffer.root in uses:
                uses[effect.region.buffer.root][moment] = f"{effect.mode.value} at {stmt.loc or type(stmt).__name__}"
    return max(len(touching), 1), uses


def lifetimes_picture(launch: Launch) -> str:
    """Addresses run down, and the program runs across. A buffer spans from its first use to its last."""
    left, top, width, height = 70, 10, 890, max(120, min(36 * len(launch.placement), 600))
    moments, uses = _uses(launch)
    step, scale = width / moments, height / max(launch.shared_bytes, 1)
    shapes, names = [_box(left, top, width, height, "#8882", "unused")], []
    for number, (buffer, offset) in enumerate(launch.placement.items()):
        first, last = min(uses[buffer], default=0), max(uses[buffer], default=moments - 1)
        y, tall, hue = top + offset * scale, max(buffer.nbytes * scale - 1, 2), (210 + number * 137) % 360
        name = f"{buffer.name}, {size_of(buffer.nbytes)}"
        shapes.append(_box(left + first * step, y, (last - first + 1) * step, tall, f"hsl({hue} 65% 85%)", name))
        for moment, use in uses[buffer].items():
            shapes.append(_box(left + moment * step, y, step - 1, tall, f"hsl({hue} 60% 70%)", f"{name}: {use}"))
        if tall >= 10:
            margin = len(name) * _LETTER_WIDTH / 2
            middle = max(margin, min((first + last + 1) * step / 2, width - margin))
            names.append(_label(left + middle, y + tall / 2 + 4, name))
    for address in (0, launch.shared_bytes):
        shapes.append(_label(left - 6, top + address * scale + 4, size_of(address), "end", "axis"))
    shapes.append(_label(left + width, top + height + 16, "statements, in program order →", "end", "axis"))
    return _svg(left + width, top + height + 24, shapes + names)
