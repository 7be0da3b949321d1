"""Install tilecore with the oldest dependencies that it declares, and run a quick share of the tests.

python tests/install/oldest.py FOLDER
"""

import os
import pathlib
import re
import subprocess
import sys
import tomllib

ROOT = pathlib.Path(__file__).resolve().parents[2]
TOOLS = ["pytest", "pytest-timeout", "hypothesis"]
PINNED_BY_TORCH = ["cuda-bindings==12.9.4"]  # by torch 2.10; the plugin must be able to sit beside it
FOR_EACH_NVRTC = ["tests/cuda/toolchains", "tests/cuda/codegen", "tests/core/driver/test_cache_moves.py"]
ONCE = [
    "tests/conformance/test_tile_programs.py",
    "tests/core/driver/test_plugins.py",
    "tests/core/driver/test_shipping.py",
    "tests/core/tools/test_explain.py",
    "tests/core/torch_ops",
    "tests/cuda/runtime",
    "tests/native",
    "--target=cpu",
]


def oldest(folder, *extras, required=True):
    """A project's requirements on other projects, each pinned to its lower bound."""
    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    listed = [each for extra in extras for each in project["optional-dependencies"][extra]]
    listed += project["dependencies"] if required else []
    return [re.sub(r">=([\d.]+).*", r"==\1", each) for each in listed if not each.startswith("tilecore")]


def main(folder):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def python(*arguments, **variables):
        return subprocess.run([folder / "bin/python", *arguments], cwd=ROOT, env=clean | variables).returncode

    def install(*arguments):
        if python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments):
            sys.exit("the oldest versions could not be installed")

    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pins = [*oldest(".", "torch"), *oldest("plugins/cuda", "headers"), *PINNED_BY_TORCH]
    install("-e", ".", "-e", "plugins/cuda", "-e", "plugins/ascend", *pins, *TOOLS)
    # torch pins a later NVRTC 12 than the oldest, which therefore has a folder to itself.
    cu12 = oldest("plugins/cuda", "cu12", "headers-cu12", required=False)
    install("--upgrade", "--no-deps", "--target", folder / "cu12", *cu12)
    failures = [
        python("-m", "pytest", "-q", *FOR_EACH_NVRTC, *ONCE, TILECORE_CUDA_VERSION="13"),
        python("-m", "pytest", "-q", *FOR_EACH_NVRTC, TILECORE_CUDA_VERSION="12", PYTHONPATH=str(folder / "cu12")),
    ]
    sys.exit(max(failures))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
