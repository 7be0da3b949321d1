"""Finding NVRTC and nvJitLink. CUDA 12 and 13 may both be installed, and a driver runs only what is no newer than it.

Nothing is loaded to find a library or to tell its build, so a cache hit pays for neither.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tilecore.errors import TileError

if TYPE_CHECKING:
    import ctypes

#: The major releases of CUDA that are supported, newest first, and the wheels of each.
_WHEELS = {13: "nvidia-cuda-nvrtc nvidia-nvjitlink", 12: "nvidia-cuda-nvrtc-cu12 nvidia-nvjitlink-cu12"}
_IN_WHEELS = ("cu13/lib", "cuda_nvrtc/lib", "nvjitlink/lib")
_IN_SYSTEM = ("/usr/local/cuda/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")
#: Where headers lie, from NVRTC's folder: in CUDA 13's wheels and toolkits, and in CUDA 12's wheels.
_HEADERS = ("../include", "../include/cccl", *(f"../../cuda_{part}/include" for part in ("runtime", "cccl", "nvcc")))
#: The parts of the headers, which are installed one by one, and a header of each. torch brings only the first.
_PARTS = {"cudart": "cuda_fp16.h", "cccl": "cuda/std/utility", "nvcc": "crt/host_defines.h"}
_VARIABLE = "TILECORE_CUDA_VERSION"


class SharedLibrary(NamedTuple):
    path: str
    major: int

    def build(self) -> str:
        """What tells it from any other build: its size and its first pages, which hold the linker's build ID."""
        with open(self.path, "rb", buffering=0) as file:
            return hashlib.sha256(b"%d %s" % (os.fstat(file.fileno()).st_size, file.read(1 << 16))).hexdigest()[:16]

    def load(self) -> ctypes.CDLL:
        import ctypes

        try:
            return ctypes.CDLL(self.path)
        except OSError as error:
            raise TileError(f"{self.path} could not be loaded: {error}") from None


def _folders() -> Iterator[str]:
    """Where libraries are looked for: in wheels, in a conda environment, in the toolkit named, and in the system."""
    for place in sys.path:
        if os.path.isdir(wheels := os.path.join(place, "nvidia")):
            yield from (os.path.join(wheels, part) for part in _IN_WHEELS)
    yield os.path.join(sys.prefix, "lib")
    for home in filter(None, map(os.environ.get, ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"))):
        yield from (os.path.join(home, "lib64"), os.path.join(home, "lib"))
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    yield from _IN_SYSTEM


def _find(name: str, major: int) -> SharedLibrary | None:
    paths = (os.path.join(folder, f"lib{name}.so.{major}") for folder in _folders())
    return next((SharedLibrary(os.path.realpath(path), major) for path in paths if os.path.isfile(path)), None)


def _newest_for_driver() -> int:
    """The newest major release whose code the driver runs. Without a driver, any will do."""
    from tilecore_cuda.runtime import driver

    try:
        return driver.version() // 1000
    except TileError:
        return max(_WHEELS)


def _install(major: int) -> str:
    return f"`pip install {_WHEELS[major]}`"


@functools.cache
def nvrtc() -> SharedLibrary:
    """The newest installed NVRTC that suits the driver. If there is one only, `check_driver` says whether it does."""
    if (named := os.environ.get(_VARIABLE, "")) not in ("", *map(str, _WHEELS)):
        raise TileError(f"{_VARIABLE} must be {' or '.join(map(str, sorted(_WHEELS)))}, not {named!r}")
    found = [library for major in ([int(named)] if named else _WHEELS) if (library := _find("nvrtc", major))]
    if not found:
        major = int(named) if named else min(max(_newest_for_driver(), min(_WHEELS)), max(_WHEELS))
        raise TileError(f"NVRTC {major} was not found; {_install(major)} provides it")
    return next((library for library in found[:-1] if library.major <= _newest_for_driver()), found[-1])


def builtins() -> list[str]:
    """The paths of the library that NVRTC loads beside itself, whose name ends with the release, such as 12.8."""
    folder, prefix = os.path.dirname(nvrtc().path), f"libnvrtc-builtins.so.{nvrtc().major}."
    return sorted(os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(prefix))


def check_driver() -> None:
    """Refuse to build what this machine's driver could not load, unless the user chose the release."""
    if not os.environ.get(_VARIABLE) and (newest := _newest_for_driver()) < (major := nvrtc().major):
        remedy = f"{_install(newest)}, or upgrade the driver" if newest in _WHEELS else "Upgrade the driver"
        raise TileError(
            f"the NVIDIA driver runs code of CUDA {newest} at most, but the oldest NVRTC installed is {major}. "
            f"{remedy}. To compile for another machine, set {_VARIABLE}={major}"
        )


def nvjitlink(major: int) -> SharedLibrary:
    """The linker for what a compiler of some major release has built."""
    if found := _find("nvJitLink", major):
        return found
    raise TileError(f"linking needs nvJitLink {major}" + (f": {_install(major)}" if major in _WHEELS else ""))


def linker_builds() -> str:
    return ", ".join(found.build() for major in _WHEELS if (found := _find("nvJitLink", major)))


def headers() -> list[str]:
    """The folders of CUDA's headers: those installed with NVRTC, and then any that hold a missing part."""
    near = (os.path.normpath(os.path.join(os.path.dirname(nvrtc().path), place)) for place in _HEADERS)
    folders = [folder for folder in near if os.path.isdir(folder)]
    for part, header in _PARTS.items():
        if not any(os.path.isfile(os.path.join(folder, header)) for folder in folders):
            from cuda.pathfinder import find_nvidia_header_directory

            folders += filter(None, [find_nvidia_header_directory(part)])
    return folders
