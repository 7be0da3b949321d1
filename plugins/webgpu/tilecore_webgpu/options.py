"""What a compile knows of the adapter. The defaults are what WebGPU promises of every adapter."""

from __future__ import annotations

from typing import Any

from tilecore.context import Option, PassContext

KIND, PORTABLE = "webgpu", "portable"
DLPACK_WEBGPU = 15

INT64, FLOAT64, SUBGROUPS = "shader-int64", "shader-f64", "subgroup"
FLOAT_ATOMICS, INT64_ATOMICS = "shader-float32-atomic", "shader-int64-atomic-all-ops"
#: The features of wgpu that generated code may use.
WGPU_FEATURES = (FLOAT64, FLOAT_ATOMICS, INT64, INT64_ATOMICS, SUBGROUPS)
#: A store to one component of a vector leaves the others alone. WGSL does not promise that, and SPIR-V does.
COMPONENT_STORES = "component-stores"
#: Loops run to their end. Some releases of Mesa's CPU driver cut a thread's loops short after 65,535 iterations.
LONG_LOOPS = "long-loops"
#: The adapter is a CPU. It divides and takes roots as IEEE 754 says, and is slow to compile long shaders.
SOFTWARE = "software"

FEATURES = Option("tilecore.webgpu.features", "", "The adapter's features that a kernel may use, between spaces.")
WORKGROUP_BYTES = Option("tilecore.webgpu.workgroup_bytes", 16384, "The shared memory that a block may have.")
THREADS = Option("tilecore.webgpu.threads", 256, "The threads that a block may have.")
BINDINGS = Option("tilecore.webgpu.bindings", 8, "The storage buffers that a launch may use.")

ALL: tuple[Option[Any], ...] = (FEATURES, WORKGROUP_BYTES, THREADS, BINDINGS)


def has(ctx: PassContext, feature: str) -> bool:
    return feature in ctx[FEATURES].split()
