"""LLVM, through llvmlite: links the kernel's IR with the user's libraries, optimises it, and makes an object file."""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Mapping

import attrs
import llvmlite

from tilecore import cache
from tilecore.backend import Binary, Source
from tilecore.context import PassContext
from tilecore.errors import TileError
from tilecore.ir import FrozenMap
from tilecore_cpu.machine import ARCHITECTURES, USEFUL, machine_of

_LEVEL = 2
#: The lines of /proc/cpuinfo that say what a processor is and can do, on x86-64 and on AArch64.
_PROCESSOR = ("vendor_id", "cpu family", "model", "stepping", "flags", "CPU ", "Features")


def _ask_llvm(arch: str) -> str:
    import llvmlite.binding as llvm

    machine, version = machine_of(arch), ".".join(map(str, llvm.llvm_version_info))
    found = {"llvm": version, "llvmlite": llvmlite.__version__, "triple": machine.triple, "cpu": machine.tuning}
    return json.dumps(found | {"features": machine.flags})


@functools.cache
def _identity(arch: str) -> dict[str, str]:
    """LLVM takes longer to load than a hit of the cache, so the cache keeps what it says of each kind of processor."""
    try:
        with open("/proc/cpuinfo") as lines:
            processor = [line for line in itertools.takewhile(str.strip, lines) if line.startswith(_PROCESSOR)]
        size = os.path.getsize(os.path.join(llvmlite.__path__[0], "binding", "libllvmlite.so"))
    except OSError:
        processor, size = [], 0
    question = repr(("llvm", llvmlite.__version__, size, arch, processor, ARCHITECTURES, USEFUL))
    ask = functools.partial(_ask_llvm, arch)
    return dict(json.loads(cache.remembered(question, ask) if processor else ask()))


@attrs.frozen
class Llvm:
    name = "llvm"

    arch: str

    def identity(self) -> Mapping[str, str]:
        return _identity(self.arch)

    def flags(self, ctx: PassContext) -> tuple[str, ...]:
        known = _identity(self.arch)
        return f"-O{_LEVEL}", f"-mtriple={known['triple']}", f"-mtune={known['cpu']}", f"-mattr={known['features']}"

    def build(self, source: Source, ctx: PassContext) -> Binary:
        import llvmlite.binding as llvm

        from tilecore_cpu.interface import Plan
        from tilecore_cpu.toolchains.linking import link
        from tilecore_native.jit import Modules

        machine = machine_of(self.arch)
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        try:
            target = llvm.Target.from_triple(machine.triple)
        except RuntimeError as error:
            raise TileError(f"this build of llvmlite cannot generate code for {machine.triple}") from error
        emitter = target.create_target_machine(features=machine.flags, opt=_LEVEL, reloc="pic", codemodel="small")
        tuning = llvm.create_pipeline_tuning_options(speed_level=_LEVEL)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        with Modules() as modules:
            module = modules.parse(source.text)
            module.data_layout = str(emitter.target_data)
            link(module, ctx.libraries, modules)
            module.verify()
            with llvm.create_pass_builder(emitter, tuning) as passes, passes.getModulePassManager() as manager:
                manager.run(module, passes)
                # Closing it frees nothing in llvmlite 0.50, where another base class's empty `_dispose` comes first.
                llvm.NewPassManager._dispose(manager)
                manager.detach()
            code = emitter.emit_object(module)
        return Binary(code, FrozenMap({"arena_bytes": Plan.restored(source.plan).arena_bytes}))
