"""Running cubins on NVIDIA GPUs: on the device of a call's arrays, in the caller's context and stream."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tilecore.backend import Artifact

__all__ = ["device_arch", "is_usable", "load", "multiprocessors"]


def is_usable() -> bool:
    from tilecore_cuda.runtime import driver

    return driver.is_usable()


def device_arch() -> str:
    """The architecture of the current device, such as "sm_90a"."""
    from tilecore_cuda.runtime import driver

    return driver.device_arch()


def multiprocessors(arch: str) -> int | None:
    """How many the current device has, if it is of this architecture. It never starts the driver just to ask."""
    driver = sys.modules.get("tilecore_cuda.runtime.driver")
    if not driver or not driver.start.cache_info().currsize or not is_usable() or device_arch() != arch:
        return None
    return int(driver.attribute(driver.current_device(), driver.Attribute.MULTIPROCESSOR_COUNT))


def load(artifact: Artifact) -> Callable[..., Any]:
    from tilecore_cuda.runtime import contexts, driver
    from tilecore_cuda.runtime.launch import CudaLauncher
    from tilecore_native import arrays, binding, calling, dlpack

    driver.start()
    bind = binding.Binder(
        artifact.signature,
        dlpack.CUDA,
        lambda: arrays.Device(dlpack.CUDA, driver.current_device()),
        workspace=lambda size, device, stream: contexts.allocate(size, device.number, stream),
        is_capturing=lambda device, stream: contexts.is_capturing_on(device.number, stream),
    )
    return calling.entry(bind, CudaLauncher(artifact))
