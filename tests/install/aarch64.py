"""Run tests on an emulated AArch64 host: Debian's arm64 Python under QEMU, with arm64 wheels.

    python tests/install/aarch64.py FOLDER [ARGUMENTS OF PYTEST]

With no arguments it runs a quick share. It needs Debian, but not root: packages are unpacked into the folder, whose
`bin/python` is then the emulated interpreter.
"""

import os
import pathlib
import shlex
import subprocess
import sys
import tomllib

ROOT = pathlib.Path(__file__).resolve().parents[2]
TOOLS = ["pytest", "pytest-timeout", "hypothesis"]
PLATFORMS = ["manylinux2014_aarch64", "manylinux_2_27_aarch64", "manylinux_2_28_aarch64"]
#: A Neoverse N1, as Linux describes it. LLVM reads this file, and QEMU would show it the real processor's.
CPUINFO = """processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1
"""
QUICK = [
    "tests/native/test_argument_checks.py",
    "tests/cpu/codegen/test_cpu_maths.py::test_the_error_is_within_its_bound_at_edges_and_over_the_whole_range",
    "tests/cpu/codegen/test_cpu_generated_code.py::test_blocks_that_add_tiles_to_one_place_lose_nothing",
    "tests/cpu/codegen/test_cpu_generated_code.py::test_the_host_has_single_instruction_atomics_if_linux_says_so",
    "tests/cpu/passes/test_cpu_lower_tiles.py::test_gemms_of_any_tile[native-tile2-float16-float16-False-True]",
    "tests/cpu/codegen/test_cpu_narrow_types.py::test_sums_of_byte_products[dotprod-types4-True]",
    "tests/cpu/runtime/test_cpu_pool.py::test_python_threads_launch_at_once_with_tiles_of_different_sizes",
    "tests/cpu/runtime/test_cpu_pool.py::test_a_forked_child_starts_a_pool_of_its_own",
]


def unpack(packages, architecture, folder):
    """Unpack Debian's packages and what they depend on into a folder, with an apt state of its own."""
    state = folder.with_suffix(".apt")
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True, exist_ok=True)
    settings = {"Dir::State": state, "Dir::State::status": os.devnull, "Dir::Cache": state}
    settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, folder], check=True)


def install(folder):
    system, emulator, python = folder / "arm64", folder / "qemu", folder / "bin/python"
    native = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    unpack(["qemu-user-static"], native, emulator)
    unpack(["python3", "libstdc++6"], "arm64", system)
    real = (system / "usr/bin/python3").resolve()
    site = folder / "lib" / real.name / "site-packages"
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--target", site]
    foreign = [f"--python-version={real.name.removeprefix('python')}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*pip, "--upgrade", "--only-binary=:all:", *foreign, *required, *TOOLS], check=True)
    projects = [f"--editable={ROOT / each}" for each in (".", "plugins/cuda")]  # which adds names to the language
    subprocess.run([*pip, "--upgrade", "--no-deps", *projects], check=True)
    # Emulated, compiling the standard library would take longer than the tests.
    subprocess.run([sys.executable, "-m", "compileall", "-q", system / "usr/lib" / real.name], check=True)
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text(CPUINFO)
    (folder / "pyvenv.cfg").write_text(f"home = {real.parent}\n")
    # Python takes the script for its own executable, so that the interpreters which tests start are emulated too.
    command = [emulator / "usr/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", system, "-0", python, real]
    python.parent.mkdir(exist_ok=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)


def main(folder, *arguments):
    folder = pathlib.Path(folder).resolve()
    os.environ.pop("PYTHONPATH", None)
    python, recipes = folder / "bin/python", (__file__, ROOT / "pyproject.toml")
    if not python.exists() or os.path.getmtime(python) < max(map(os.path.getmtime, recipes)):
        install(folder)
    os.chdir(ROOT)
    os.execv(python, ["python", "-m", "pytest", "-q", "--target=cpu", *(arguments or QUICK)])


if __name__ == "__main__":
    main(*sys.argv[1:])
