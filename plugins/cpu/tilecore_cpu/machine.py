"""The processors that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import sys

import attrs

from tilecore.errors import TileError

CACHE_LINE = 64  # bytes
LARGEST_TABLE = 16  # elements that a permutation of registers can look up
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's auxvec.h and, for arm64, hwcap.h

_AVX2 = ("avx", "avx2", "bmi", "bmi2", "cx16", "f16c", "fma", "lzcnt", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_AVX512 = (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

#: Each named architecture's family and features.
ARCHITECTURES = {
    "sse2": ("x86_64", ()),
    "avx2": ("x86_64", _AVX2),
    "avx512": ("x86_64", _AVX512),
    "avxvnni": ("x86_64", (*_AVX2, "avxvnni")),
    "avx512bf16": ("x86_64", (*_AVX512, "avx512bf16", "avx512vnni")),
    "neon": ("aarch64", ("neon",)),
    "dotprod": ("aarch64", ("dotprod", "neon")),
}

# Code for the host uses no feature but these, so that an exported kernel asks no more of a processor than it needs.
USEFUL = (*_AVX512, "avx512bf16", "avx512vbmi", "avx512vnni", "avx512vpopcntdq", "avxvnni", "dotprod", "neon", "lse")


def family_of(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


@attrs.frozen
class Machine:
    triple: str
    features: tuple[str, ...]
    tuning: str = "generic"  # the processor that instructions are scheduled for

    @property
    def family(self) -> str:
        return family_of(self.triple)

    @property
    def has_avx512(self) -> bool:
        return set(_AVX512) <= set(self.features)

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction multiplies a register of unsigned bytes by signed ones, and sums them in fours."""
        return ("avx512vnni" if self.has_avx512 else "avxvnni") in self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether `vdpbf16ps` is to be used. On Intel's processors it is slower than widening to float32."""
        return self.has_avx512 and "avx512bf16" in self.features and self.tuning.startswith(("generic", "znver"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.features else 16

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a vector register."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.family == "aarch64" else 16

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.family == "aarch64"

    @property
    def atomic_bytes(self) -> int:
        """The most that one instruction can compare and exchange."""
        return 16 if "cx16" in self.features or "lse" in self.features else 8

    @property
    def flags(self) -> str:
        return ",".join(f"+{feature}" for feature in self.features)


def resolve_arch(arch: str) -> str:
    if arch not in ("", "native", *ARCHITECTURES):
        known = ", ".join(f"cpu:{name}" for name in ARCHITECTURES)
        raise TileError(f"there is no CPU architecture {arch!r}: use cpu for this machine, or one of {known}")
    return "" if arch == "native" else arch


@functools.cache
def host() -> Machine:
    import llvmlite.binding as llvm

    try:
        present = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on this system, so only the family's baseline is safe
        present = {}
    triple = llvm.get_process_triple()
    present["neon"] = family_of(triple) == "aarch64"  # part of the baseline, whatever the system says
    if present["neon"] and sys.platform == "linux":  # LLVM does not report this one
        present["dotprod"] = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    features = tuple(sorted(feature for feature in USEFUL if present.get(feature)))
    return Machine(triple, features, llvm.get_host_cpu_name())


def machine_of(arch: str) -> Machine:
    """The machine of a resolved architecture. One of another family runs the host's operating system."""
    if not arch:
        return host()
    family, features = ARCHITECTURES[arch]
    triple = host().triple if family == host().family else f"{family}-{host().triple.partition('-')[2]}"
    return Machine(triple, tuple(sorted(features)))
