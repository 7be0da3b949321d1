"""Loading machine code into this process, through llvmlite."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from tilecore import forking
from tilecore.errors import TileError

__all__ = ["Loaded", "Modules", "compile_and_load", "host_machine", "initialize", "load"]

_LIBRARIES_OF_AN_ENGINE = 32
_library_numbers = itertools.count()
forking.hold_during_fork(llvm.ffi.lib._lock)  # llvmlite holds it for each call, even those of a finaliser


@functools.cache
def initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


def host_machine(opt: int = 3, cpu: str = "", features: str = "") -> Any:
    """A new target machine whose objects `load` takes. Without `cpu`, its code runs on any processor of the family."""
    initialize()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=opt, reloc="pic", codemodel="small")


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """An engine keeps 9 kB for each library that it ever linked, so it serves only a few, and dies with them."""
    initialize()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Modules(contextlib.ExitStack):
    """LLVM modules in a context of their own, all freed at the end of a `with` block.

    Left to the collector, as they are when a traceback holds them, the context may go first, which crashes LLVM.
    """

    def __init__(self) -> None:
        super().__init__()
        self._context = self.enter_context(llvm.create_context())

    def parse(self, code: str | bytes) -> Any:
        """A module from LLVM IR, or from bitcode."""
        parse = llvm.parse_assembly if isinstance(code, str) else llvm.parse_bitcode
        return self.enter_context(parse(code, self._context))


class Loaded:
    """Linked machine code, which stays in memory while this object lives. `loaded[name]` is a symbol's address."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])


def load(code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Loaded:
    """Link an object file. Its undefined symbols come from `imports`, or else from the process (libc, libm, Python)."""
    number = next(_library_numbers)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    try:
        return Loaded(builder.link(_engine(number // _LIBRARIES_OF_AN_ENGINE), f"tilecore{number}"))
    except RuntimeError as error:
        raise TileError(f"machine code could not be loaded: {error}") from error


def compile_and_load(
    text: str, exports: Iterable[str], imports: Mapping[str, int] | None = None, opt: int = 0
) -> Loaded:
    """`load` LLVM IR, with no pass run over it. It suits small helpers, where compile time matters most."""
    with Modules() as modules:
        machine, module = host_machine(opt), modules.parse(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return load(machine.emit_object(module), exports, imports)
