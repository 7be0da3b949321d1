"""Finding nvcc, and compiling one file with it."""

from __future__ import annotations

import os
import pathlib
import shutil
import tempfile
from collections.abc import Sequence

from cuda.pathfinder import find_nvidia_binary_utility

from tilecore.errors import TileError
from tilecore.tools import run_tool
from tilecore_cuda.toolchains import headers
from tilecore_cuda.toolchains.compiler import VIRTUAL_FOLDER, Form, Output, Unit, failure

#: Variables through which nvcc would take options that no cache key has seen.
_HIDDEN_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_FORM_FLAGS = {
    Form.CUBIN: ("--cubin",),
    Form.PTX: ("--ptx", "-rdc=true"),
    Form.LTOIR: ("--ltoir", "-rdc=true", "-dlto"),
}


def version() -> str:
    done = run_tool([_find(), "--version"])
    if done.returncode:
        raise failure("`nvcc --version` failed", done.stderr)
    return "; ".join(done.stdout.splitlines()[-2:])


def _find() -> str:
    homes = [os.path.join(home, "bin") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    path = shutil.which("nvcc", path=os.pathsep.join([*homes, *os.get_exec_path()]))
    if found := path or find_nvidia_binary_utility("nvcc"):
        return str(found)
    raise TileError("nvcc was not found. Install the CUDA toolkit and set CUDA_HOME, or use the default toolchain.")


def compile_unit(flags: Sequence[str], unit: Unit, form: Form) -> Output:
    if form is Form.LTOIR:  # `-dlto` chooses the code to generate
        flags = [f.replace("--gpu-code=", "--gpu-architecture=") for f in flags if "--gpu-architecture=" not in f]
    includes = [f"-I{unit.folder}"] if unit.folder else []
    environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_FLAGS}
    with tempfile.TemporaryDirectory(prefix="tilecore-") as folder:
        source, result = pathlib.Path(folder, "unit.cu"), pathlib.Path(folder, "result")
        name = "".join(letter if letter.isalnum() else "_" for letter in unit.name.removesuffix(".cu"))
        source.write_text(f'#line 1 "{VIRTUAL_FOLDER}/{name}.cu"\n{unit.text}', encoding="utf-8")
        for header, text in headers.FOR_NVCC.items():
            pathlib.Path(folder, header).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(folder, header).write_text(f'#line 1 "{VIRTUAL_FOLDER}/{header}"\n{text}', encoding="utf-8")
        options = [*flags, *includes, f"-I{folder}", *_FORM_FLAGS[form], f"--frandom-seed={name}"]
        # The names of static symbols hash the main file's path, so that file is one whose path never changes.
        inputs = ["-x", "cu", f"--pre-include={source}", os.devnull]
        done = run_tool([_find(), *options, "-o", os.fspath(result), *inputs], env=environment)
        if done.returncode:
            raise failure(f"nvcc could not compile {unit.name}", done.stdout + done.stderr)
        return Output(result.read_bytes(), done.stdout + done.stderr)
