"""Exported programs, with their kernels. A graph holds only the names of its operators, which are this process's.

The file is the one that `torch.export.save` writes, with one extra file in it. That is JSON:

    {"version": 1, "operators": {name: {"kernel": `kernel.export`'s bytes in base64, "held": [...], "views": [...]}}}
"""

from __future__ import annotations

import base64
import json
import os
import zipfile
from typing import Any

import torch

from tilecore import bundle
from tilecore.compiled import CompiledKernel
from tilecore.errors import TileError
from tilecore.torch_ops import operators

VERSION = 1
_EXTRA = "tilecore-kernels.json"


def save_program(program: Any, path: str | os.PathLike[str]) -> None:
    """Write what `torch.export.export` returned, and the machine code of each kernel that it calls, to one file."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    # A functionalised graph has an operator that writes as an argument of another.
    used = {id(part) for graph in graphs for node in graph.nodes for part in (node.target, *node.args)}
    entries = {}
    for operator in [each for each in list(operators.OPERATORS.values()) if id(each.overload) in used]:
        kernel = operator.kernel()
        text = base64.b64encode(bundle.pack(kernel.artifact, kernel.report)).decode()
        entries[operator.name] = {"kernel": text, "held": operator.held, "views": operator.views}
    extra = {_EXTRA: json.dumps({"version": VERSION, "operators": entries})}
    torch.export.save(program, os.fspath(path), extra_files=extra)


def define_operators(text: str | bytes) -> None:
    """Define those of a saved program's operators that this process lacks."""
    document = json.loads(text)
    if document["version"] > VERSION:
        raise ValueError(
            f"it has format {document['version']}, and this release reads up to {VERSION}; upgrade tilecore"
        )
    for name, entry in document["operators"].items():
        kernel = CompiledKernel(*bundle.unpack(base64.b64decode(entry["kernel"])))
        with operators.LOCK.held():
            if name not in operators.OPERATORS:
                operators.define(name, kernel, tuple(entry["held"]), tuple(entry["views"]))


def load_program(path: str | os.PathLike[str]) -> Any:
    """Read what `save_program` wrote. The file holds machine code, so trust it as you would a shared library."""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if os.path.basename(name) == _EXTRA:
                    define_operators(archive.read(name))
    except (OSError, zipfile.BadZipFile, bundle.BundleError, ValueError, KeyError, TypeError) as error:
        raise TileError(f"cannot load {path}: {getattr(error, 'strerror', None) or error}") from error
    return torch.export.load(os.fspath(path))
