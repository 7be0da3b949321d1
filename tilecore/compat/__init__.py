"""Run programs written for TileLang, unchanged.

    import tilecore.compat

    tilecore.compat.install(target="cpu")
    import tilelang  # tilecore, under TileLang's names

This module is also a pytest plugin: `pytest -p tilecore.compat --tilecore-target cpu`.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import multiprocessing.spawn
import os
import runpy
import sys
import types
from collections.abc import Sequence
from typing import Any

from tilecore.compat import host, modules, parallel, tir
from tilecore.compiled import CompiledKernel
from tilecore.errors import TileError
from tilecore.ir import Kernel, Region
from tilecore.jit import JitFunction

__all__ = ["install", "run", "uninstall"]

_ROOTS = ("tilelang", "tvm")
#: What TileLang's classes have beyond ours.
_ATTRIBUTES: dict[type, dict[str, Any]] = {
    CompiledKernel: host.KERNEL_ATTRIBUTES,
    JitFunction: {"par_compile": parallel.compile_configs},
    Kernel: tir.PROGRAM_ATTRIBUTES,
    Region: {"__iter__": tir.ranges},
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not modules.exists(name):
            return None
        return importlib.machinery.ModuleSpec(name, self, origin=__file__, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return modules.StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        module.__file__ = __file__


_FINDER = _Finder()


class _Installation:
    """Unpickling it installs the finder."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (host.forced_target(),)


_plain_preparation_data = multiprocessing.spawn.get_preparation_data


def _preparation_data(name: str) -> dict[str, Any]:
    """What `multiprocessing` sends to a spawned process, which unpickles it before it imports the main script."""
    return {**_plain_preparation_data(name), __name__: _Installation()}


def _imported() -> list[str]:
    return [name for name in sys.modules if name.partition(".")[0] in _ROOTS]


def install(target: Any = None) -> None:
    """Make `import tilelang` give tilecore, here and in spawned workers. A `target` overrides the program's."""
    if real := [name for name in _imported() if not isinstance(sys.modules[name], modules.StandIn)]:
        raise TileError(f"`{real[0]}` is already imported; call tilecore.compat.install() before anything imports it")
    host.force_target(target)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        multiprocessing.spawn.get_preparation_data = _preparation_data
        for owner, attributes in _ATTRIBUTES.items():
            for name, attribute in attributes.items():
                setattr(owner, name, attribute)


def uninstall() -> None:
    """Undo `install`. Programs that have already imported `tilelang` keep what they were given."""
    host.force_target(None)
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
        multiprocessing.spawn.get_preparation_data = _plain_preparation_data
        for owner, attributes in _ATTRIBUTES.items():
            for name in attributes:
                delattr(owner, name)
        for name in _imported():
            del sys.modules[name]


def run(script: str, target: Any = None, arguments: Sequence[str] = ()) -> None:
    """Run a script as the main program, after `install(target)`."""
    if not os.path.isfile(script):
        raise TileError(f"there is no script {script}")
    install(target)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    runpy.run_path(script, run_name="__main__")


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--tilecore-target", help="compile every TileLang kernel for this target")


def pytest_load_initial_conftests(early_config: Any) -> None:
    install(early_config.known_args_namespace.tilecore_target)
