"""TileLang's host-side helpers: compiling under a forced target, asking about the device, and testing."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import logging
import operator
import os
import pathlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tilecore
from tilecore.compat.cutlass import with_cutlass
from tilecore.compiled import Param
from tilecore.errors import TileError
from tilecore.ir.dtypes import DTYPES
from tilecore.language.promotion import element_type
from tilecore.layout import make_swizzled_layout

_forced: list[Any] = [None]


def force_target(target: Any) -> None:
    if target is not None:
        determine_target(target)  # a misspelt target is reported here, not at the first kernel
    _forced[0] = target


def forced_target() -> Any:
    return _forced[0]


def targeted(options: dict[str, Any]) -> dict[str, Any]:
    """A program's options as they take effect."""
    return with_cutlass(options if _forced[0] is None else {**options, "target": _forced[0]})


def compile(func: Any, out_idx: Any = None, execution_backend: Any = None, target: Any = None, **options: Any) -> Any:
    return tilecore.compile(func, out_idx, **targeted({"target": target, **options}))


def jit(func: Any = None, **options: Any) -> Any:
    return tilecore.jit(func, **targeted(options))


def _show_source(kernel: Any, which: str = "kernel") -> None:
    print(kernel.get_kernel_source())


def _export_sources(kernel: Any, kernel_path: str) -> None:
    pathlib.Path(kernel_path).write_text(kernel.get_kernel_source(), encoding="utf-8")


#: What a `JITKernel` has beyond a `CompiledKernel`.
KERNEL_ATTRIBUTES = {
    "export_sources": _export_sources,
    "kernel_source": property(lambda kernel: kernel.get_kernel_source()),
    "print_source_code": _show_source,
    "run_once": lambda kernel, func=None: kernel.get_profiler().run_once(func),
    "show_source": _show_source,
}


def get_tensor_supply(*args: Any, **named: Any) -> Callable[[Any], Any]:
    """As the profiler's, for anything that has a `shape` and a `dtype`."""
    from tilecore import profiler

    supply = profiler.get_tensor_supply(*args, **named)

    def for_any(param: Any) -> Any:
        if not isinstance(param, Param):
            param = Param("the tensor", tuple(param.shape), element_type(param.dtype), is_scalar=False)
        return supply(param)

    return for_any


@contextlib.contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    from tilecore.targets import resolve_target

    resolved = resolve_target(target if _forced[0] is None or target not in (None, "auto") else _forced[0])
    return resolved if return_object else resolved.kind


def get_target_compute_version(target: Any = None) -> str:
    """Such as "9.0". A target that is not NVIDIA's stands in for an H100, whose kernels it is being asked to run."""
    arch = determine_target(_forced[0] or target, return_object=True).arch
    digits = arch.removeprefix("sm_").rstrip("af") if arch.startswith("sm_") else "90"
    return f"{digits[:-1]}.{digits[-1]}"


def parse_compute_version(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def _torch() -> Any:
    return importlib.import_module("torch")


def get_num_sms(device_id: int = 0) -> int:
    if determine_target() == "cuda" and _torch().cuda.is_available():
        return int(_torch().cuda.get_device_properties(device_id).multi_processor_count)
    return os.cpu_count() or 1


def get_current_device() -> Any:
    return _torch().cuda.current_device() if determine_target() == "cuda" else "cpu"


def determine_fp8_type(fp8_format: str = "e4m3") -> Any:
    return tilecore.language.dtype(f"float8_{fp8_format}")


def set_log_level(level: Any) -> None:
    logging.getLogger("tilecore").setLevel(level.upper() if isinstance(level, str) else level)


class _Environment:
    @property
    def CUDA_HOME(self) -> str:
        return os.environ.get("CUDA_HOME", "")

    @property
    def TILELANG_CACHE_DIR(self) -> str:
        return str(tilecore.cache.root())


env = _Environment()


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Any:
    return make_swizzled_layout(shared_buf)


#: For each type, how many elements `T.gemm_sp` keeps of a group of how many.
SPARSE_GROUPS = {name: (1, 2) if dtype.bits == 32 else (2, 4) for name, dtype in DTYPES.items()}


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many elements along K one element of the metadata describes."""
    return SPARSE_GROUPS[element_type(a_dtype)][1] * element_type(meta_dtype).bits // 4


class _TorchNames:
    def __getitem__(self, torch_dtype: Any) -> str:
        return element_type(torch_dtype)


TORCH_NAMES = _TorchNames()


def unchanged(function: Any) -> Any:
    return function


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    importlib.import_module("numpy").random.seed(seed)
    _torch().manual_seed(seed)


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    equal_nan: bool = True,
    **_: Any,
) -> bool:
    """Raise if more than a given share of the elements differ by more than the tolerances."""
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"the shapes differ: {tuple(tensor_a.shape)} and {tuple(tensor_b.shape)}")
    close = _torch().isclose(tensor_a.cpu().double(), tensor_b.cpu().double(), rtol, atol, equal_nan)
    if (wrong := int((~close).sum())) > max_mismatched_ratio * close.numel():
        raise AssertionError(f"{wrong} of {close.numel()} elements differ by more than rtol={rtol}, atol={atol}")
    return True


def main() -> None:
    """Run the main script's tests with pytest."""
    sys.exit(importlib.import_module("pytest").main([sys.argv[0], *sys.argv[1:]]))


def _skip_unless(condition: bool, reason: str) -> Any:
    return importlib.import_module("pytest").mark.skipif(not condition, reason=reason)


def requires_cuda(function: Any) -> Any:
    """With a forced target, the test runs there."""
    return _skip_unless(_forced[0] is not None or determine_target() == "cuda", "needs an NVIDIA GPU")(function)


def requires_other_device(function: Any) -> Any:
    return _skip_unless(False, "needs a device that tilecore has no target for")(function)


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Callable[[Any], Any]:
    if mode not in ("ge", "gt", "le", "lt", "eq"):
        raise TileError(f"`mode` is ge, gt, le, lt or eq, not {mode!r}")
    holds = getattr(operator, mode)(parse_compute_version(get_target_compute_version()), (major_version, minor_version))
    mark = _skip_unless(holds, f"needs a compute capability {mode} {major_version}.{minor_version}")
    return lambda function: mark(requires_cuda(function))


def requires_package(*packages: str) -> Any:
    return _skip_unless(all(importlib.util.find_spec(name) for name in packages), f"needs {', '.join(packages)}")
