"""Building a kernel for the simulation and for the header check at once, and a stand-in for CANN."""

import functools
import shutil
import warnings

import numpy as np
import pytest
from machines import programs

import tilecore
import tilecore.language as T
from tilecore.errors import UnsupportedError
from tilecore.ir import visit
from tilecore_ascend import isa
from tilecore_ascend.toolchains.header_check import CLANG

DEVICE, SIMULATION = "ascend:a2", "ascend-sim:a2"
JULY = "2026-07-30T20:53:21+08:00"
RECENT_DECLARATIONS = """
template <std::size_t Address, class Tile> void TASSIGN(Tile &);
void TSEL(Tile &dst, Mask &mask, Tile &a, Tile &b, Tile &scratch, Events &...);
"""
needs_clang = pytest.mark.skipif(not shutil.which(CLANG), reason=f"the header check needs {CLANG}")


def check_headers(func, pass_configs=None):
    """The text that the device headers have accepted, or None without Clang."""
    if not shutil.which(CLANG):
        warnings.warn(f"kernels are not checked against the device headers, for want of {CLANG}", stacklevel=1)
        return None
    configs = {"tilecore.toolchain": "header-check", **(pass_configs or {})}
    return tilecore.compile(func, target=DEVICE, pass_configs=configs).get_kernel_source()


def build(func, out_idx=None, pass_configs=None):
    kernel = tilecore.compile(func, out_idx, SIMULATION, pass_configs)
    assert check_headers(func, pass_configs) in (None, kernel.get_kernel_source())
    return kernel


def agree(func, *args, out_idx=-1, pass_configs=None):
    """Assert that the simulation gives exactly the interpreter's outputs, and return the kernel."""
    kernel = build(func, out_idx, pass_configs)
    np.testing.assert_equal(kernel(*args), tilecore.compile(func, out_idx, "interp")(*args))
    return kernel


def lowered(func, until, **options):
    """The one launch, after a pass. It needs no headers."""
    [launch] = tilecore.lower(func, DEVICE, until=until, **options).launches
    return launch


def matmul(depth=256, tile=(64, 64, 64), stages=2):
    return programs.matmul(T, 128, 128, depth, "float16", "float32", False, tile, stages, 128)


def softmax(width=512):
    return programs.softmax(T, 8, width, "float32", 2, 128)


def instructions(func, **options):
    [launch] = tilecore.lower(func, DEVICE, **options).launches
    return visit.find(launch.body, isa.Instruction)


@T.prim_func
def widen_bfloat16(X: T.Tensor((16,), "bfloat16"), Y: T.Tensor((16,), "float32")):
    with T.Kernel(1):
        for i in T.Parallel(16):
            Y[i] = X[i] + T.bfloat16(100)


@functools.cache
def simulates_bfloat16():
    try:
        tilecore.compile(widen_bfloat16, target=SIMULATION)
    except UnsupportedError:
        return False
    return True


class Toolkit:
    """A CANN installation whose compiler runs two scripts, and logs how it is called."""

    def __init__(self, root, built=JULY):
        self.root = root
        for folder in ("bin", "include/pto"):
            (root / folder).mkdir(parents=True)
        self.header = root / "include/pto/pto-inst.hpp"
        self.header.touch()
        (root / "include/pto/instructions.hpp").write_text(RECENT_DECLARATIONS)
        (root / "bin/bisheng").write_text(
            f'#!/bin/sh\necho "$@" >> {root}/log\n[ "$1" = --version ] && exec sh {root}/version\nsh {root}/build\n'
        )
        (root / "bin/bisheng").chmod(0o755)
        self.script(version=f"echo '{built} clang version 15.0.5'; echo InstalledDir: {root}/bin")
        self.script(build=f"printf %s {built} > kernel.so")

    def script(self, **texts):
        for name, text in texts.items():
            (self.root / name).write_text(text)

    @property
    def calls(self):
        return (self.root / "log").read_text().splitlines()
