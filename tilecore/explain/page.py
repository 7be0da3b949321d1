"""An explanation as one web page, which has no script and loads nothing. All text in it goes through `escape`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from attrs import evolve

from tilecore.compiled import CompiledKernel
from tilecore.explain.pictures import layout_picture, lifetimes_picture
from tilecore.explain.sections import Section, decided, layouts_in_use, replay, sections, tile_type
from tilecore.ir import Layout
from tilecore.ir.printer import show
from tilecore.pipeline import Step

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2rem 0 .5rem; font-size: 1.2rem; border-bottom: 1px solid #8885; }
th, td { text-align: left; vertical-align: top; padding: .15rem 1.5rem .15rem 0; white-space: pre-wrap; }
td { overflow-wrap: anywhere; }
td:first-child:not(:only-child) { white-space: nowrap; }
td:first-child:not(:only-child), th, .aside { opacity: .7; font-weight: normal; }
pre { font: 12px/1.4 ui-monospace, monospace; overflow-x: auto; background: #8881; padding: .6rem; }
ins, del { text-decoration: none; display: inline-block; min-width: 100%; }
ins { background: #2a53; }
del { background: #e443; }
summary { cursor: pointer; padding: .1rem 0; }
.cell { display: inline-block; width: 16rem; }
.time { display: inline-block; width: 5rem; text-align: right; margin-right: 1rem; }
meter { width: 10rem; margin-right: 1rem; }
svg { max-width: 100%; display: block; margin: .4rem 0 1rem; font: 11px ui-monospace, monospace; }
text { pointer-events: none; }
.inside { fill: #111; }
.axis { fill: currentColor; }
</style>
"""


def _table(section: Section) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', section.columns)}{''.join(row('td', cells) for cells in section.rows)}</table>"


def _folded(summary: str, body: str, is_open: bool = False) -> str:
    return f"<details{' open' if is_open else ''}><summary>{summary}</summary>{body}</details>"


def _pass(step: Step, slowest: float) -> str:
    before, after = (show(evolve(k, notes=(), history=None)).splitlines() for k in (step.before, step.after))
    diff = list(difflib.unified_diff(before, after, lineterm=""))[2:]
    tags = [{"+": "ins", "-": "del"}.get(line[0], "span") for line in diff]
    lines = "\n".join(f"<{tag}>{escape(line)}</{tag}>" for tag, line in zip(tags, diff, strict=True))
    change = f"+{tags.count('ins')} -{tags.count('del')} lines" if diff else "no change"
    summary = (
        f'<span class="cell">{escape(step.name)}</span><span class="time">{step.seconds * 1000:.1f} ms</span>'
        f'<meter value="{step.seconds:.6f}" max="{slowest:.6f}"></meter><span class="aside">{change}</span>'
    )
    return _folded(summary, f"<pre>{lines or 'The IR is as it was.'}</pre>")


def _pictures(steps: Sequence[Step]) -> Iterator[str]:
    if placed := [launch for launch in decided(steps) if launch.placement]:
        yield "<h2>Lifetimes in shared memory</h2>"
        yield '<p class="aside">Each buffer from its first use to its last. Point at a dark band for the line.</p>'
        yield from map(lifetimes_picture, placed)
    holders: dict[Layout, list[str]] = {}
    for launch in decided(steps):
        for buffer, layout in layouts_in_use(launch).items():
            holders.setdefault(layout, []).append(f"{buffer.name}: {tile_type(buffer)}")
    if holders:
        yield "<h2>Who holds each element</h2>"
        yield '<p class="aside">The first thread that holds it, in a corner of the tile. Each warp has a hue.</p>'
        for number, (layout, names) in enumerate(holders.items()):
            yield _folded(escape("; ".join(names)), layout_picture(layout), is_open=number == 0)


def as_page(kernel: CompiledKernel) -> str:
    steps = replay(kernel)
    overview, *others = sections(kernel, steps)
    parts = [_HEAD, f"<title>{escape(overview.title)}</title><h1>{escape(overview.title)}</h1>", _table(overview)]
    parts += [f"<h2>{escape(section.title)}</h2>{_table(section)}" for section in others]
    parts += _pictures(steps)
    if steps:
        parts += ["<h2>Passes</h2>", _folded("as traced", f"<pre>{escape(show(steps[0].before))}</pre>")]
        parts += [_pass(step, max(other.seconds for other in steps)) for step in steps]
    parts += ["<h2>Generated source</h2>", _folded("show", f"<pre>{escape(kernel.get_kernel_source())}</pre>")]
    return "\n".join(parts) + "\n</html>\n"
