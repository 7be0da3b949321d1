"""A program that prints a file of LLVM IR or bitcode as PTX: `llvm_to_ptx.py FILE ARCH`.

It has a process to itself because LLVM ends the process when it meets code that a GPU cannot run.
"""

import pathlib
import re
import sys

import llvmlite.binding as llvm

_HOST_ATTRIBUTES = re.compile(r'"(?:target-cpu|target-features|tune-cpu)"="[^"]*"')


def translate(path: pathlib.Path, arch: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    text = str(llvm.parse_bitcode(path.read_bytes())) if path.suffix == ".bc" else path.read_text(encoding="utf-8")
    module = llvm.parse_assembly(_HOST_ATTRIBUTES.sub('"portable"', text))
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=arch, opt=3)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return str(machine.emit_assembly(module))


if __name__ == "__main__":
    try:
        print(translate(pathlib.Path(sys.argv[1]), sys.argv[2]))
    except (RuntimeError, UnicodeError) as error:
        sys.exit(str(error))
