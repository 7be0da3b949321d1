"""Running cubins on NVIDIA GPUs: on the device of a call's arrays, in the caller's context and stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilecore.backend import Artifact
from tilecore_cuda.runtime.driver import device_arch, is_usable, multiprocessors

__all__ = ["device_arch", "is_usable", "load", "multiprocessors"]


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
    )
    return calling.entry(bind, CudaLauncher(artifact))
