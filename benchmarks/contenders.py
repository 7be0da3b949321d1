"""The compilers that are compared, and variants of tilecore with options set or passes left out."""

import importlib
from dataclasses import dataclass, replace

from suites import ROWS

from tilecore.errors import TileError


@dataclass(frozen=True)
class Contender:
    compiler: str
    arch: str
    options: tuple[tuple[str, object], ...] = ()
    without: tuple[str, ...] = ()
    label: str = ""
    #: The module to take the rows' programs from, if not their own.
    module: str = ""

    def __str__(self):
        return self.label or self.compiler

    def compile(self, row, config):
        package = importlib.import_module(self.compiler)
        options = {"target": {"kind": "cuda", "arch": self.arch}}
        options["pass_configs"] = {"tl.enable_fast_math": True, **dict(self.options)}
        for name in self.without:
            options["pipeline"] = (options.get("pipeline") or package.Pipeline.default(options["target"])).without(name)
        written = replace(ROWS[row], module=self.module) if self.module else ROWS[row]
        return package.compile(written.program(self.compiler, config), **options)


def imitating(generation, arch, peers):
    """Contenders on a GPU of `arch` that keep to the instructions of a generation with no `wgmma`.

    tilecore plans for that generation, so its shared memory is the limit. A peer has no such limit, and runs both with
    and without TMA and producer warps.
    """
    no_wgmma = (("tl.disable_wgmma", True),)
    no_tma = (*no_wgmma, ("tl.disable_tma_lower", True), ("tl.disable_warp_specialized", True))
    ours = Contender("tilecore", generation, (("tilecore.cuda.binary_arch", arch),))
    ways = (("", no_wgmma), ("-tma", no_tma))
    return [ours, *(Contender(peer, arch, options, label=peer + mark) for peer in peers for mark, options in ways)]


def precompile(contender, row, config):
    """Fill the compiler's disk cache. Returns the toolchain's figures, or why there is no kernel."""
    try:
        kernel = contender.compile(row, config)
    except Exception as error:  # a refusal, as for too much shared memory, is no fault
        return {"error": f"{type(error).__name__}: {error}".strip(), "refused": isinstance(error, TileError)}
    return dict(kernel.artifact.binary.resources) if contender.compiler == "tilecore" else {}


def in_worker(function, *args):
    """Call a function of `measure`, so that only the process that measures imports torch."""
    return getattr(importlib.import_module("measure"), function)(*args)
