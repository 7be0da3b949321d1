"""Calling a kernel. Arrays on the host are copied to the device, and those that it writes are copied back."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from tilecore.backend import Artifact, Signature
from tilecore.errors import ArgumentError, TileError, UnsupportedError
from tilecore.ir import Buffer, FrozenMap, Var
from tilecore.ir.dtypes import HANDLE
from tilecore_native import arrays, host, views
from tilecore_native.binding import Binder, Call, scalar_bits
from tilecore_native.views import ArrayView
from tilecore_webgpu.plan import VERSION, Shader, words_of
from tilecore_webgpu.runtime import messages
from tilecore_webgpu.runtime.adapter import Dispatch, adapter
from tilecore_webgpu.runtime.arrays import LIBRARY, Array, buffer_of, require_room, view_of

#: The most memory for spilled tiles. A grid that needs more runs in parts.
_SLAB_BYTES = 128 << 20


def load(artifact: Artifact) -> Callable[..., Any]:
    plan, name = artifact.source.plan, artifact.signature.name
    if plan.version > VERSION:
        raise TileError(f"{name} was built by a later tilecore-webgpu; upgrade that package")
    for shader in plan.shaders:
        if reason := shader.misfit(adapter().options):
            remedy = "compile it here, or for 'webgpu:portable'"
            raise UnsupportedError(f"{name} cannot run on {adapter().info['device']}: {reason}; {remedy}", shader.loc)
    launches = [_Launch(shader, artifact.source.text[shader.start : shader.stop]) for shader in plan.shaders]
    # Each tensor gets a buffer of its own, so it is aligned on the device wherever it lies on the host.
    signature = attrs.evolve(artifact.signature, alignments=FrozenMap())
    on_host, on_device = Binder(signature), Binder(signature, library=LIBRARY)

    def run(*args: Any, **keywords: Any) -> Any:
        call = (on_device if any(isinstance(arg, Array) for arg in args) else on_host)(args, keywords)
        running = [launch for launch in launches if launch.runs(call.values)]
        memory = _Memory(signature, call, args, [use for launch in running for use in launch.shader.tensors])
        for launch in running:
            launch.run(call.values, memory)
        memory.copy_back()
        return call.result()

    return run


class _Memory:
    """The buffers of one call, for the tensors and pointers that its launches use."""

    def __init__(
        self, signature: Signature, call: Call, args: Sequence[Any], uses: list[tuple[Buffer | Var, bool]]
    ) -> None:
        self._name, given = signature.name, dict(zip(signature.inputs, args, strict=True))
        self._written = {tensor for tensor, is_written in uses if is_written}
        self.views = {
            tensor: call.values[tensor] if isinstance(tensor, Buffer) else self._pointed_at(tensor, given[tensor])
            for tensor, _ in uses
        }
        for tensor, view in self.views.items():
            loc = tensor.loc if isinstance(tensor, Buffer) else None
            require_room(view.nbytes, f"{self._name}: {tensor.name}", loc)
            if (count := views.span(view.shape, view.strides)) > 1 << 31:
                raise ArgumentError(f"{self._name}: {tensor.name} spans {count} elements, of at most 2**31", loc)
        self._refuse_shared_pointers()
        self.buffers = {tensor: self._buffer(tensor, tensor in given) for tensor in self.views}
        self._results = [x for x in self.views if x in self._written and x not in signature.scratch]

    def _refusal(self, pointer: Var, expected: str, got: str) -> ArgumentError:
        return ArgumentError(f"{self._name}: argument {pointer.name}: expected {expected}, got {got}")

    def _pointed_at(self, pointer: Var, arg: Any) -> ArrayView:
        if not arrays.is_array(arg):
            raise self._refusal(pointer, "an array, since WebGPU has no addresses", repr(arg))
        if pointer in self._written and not LIBRARY.read(arg).writable:
            raise self._refusal(pointer, "an array that the kernel may write to", "a read-only one")
        view = view_of(arg)
        if min(view.strides, default=0) < 0:
            raise self._refusal(pointer, "an array with no negative stride", f"strides {view.strides}")
        return attrs.evolve(view, shape=(views.span(view.shape, view.strides),), strides=(1,))

    def _refuse_shared_pointers(self) -> None:
        """WebGPU cannot bind one memory twice if either binding is written. The shared checks leave pointers out."""
        for pointer, other in itertools.permutations(self.views, 2):
            may_clash = isinstance(pointer, Var) and not self._written.isdisjoint((pointer, other))
            if may_clash and isinstance(pointer, Var) and views.overlap(self.views[pointer], self.views[other]):
                raise self._refusal(pointer, f"an array that shares no memory with {other.name}", "one that does")

    def _buffer(self, tensor: Buffer | Var, has_contents: bool) -> Any:
        view = self.views[tensor]
        if not isinstance(view.owner, Array):
            return adapter().upload(view.raw()) if has_contents else adapter().allocate(view.nbytes)
        is_also_written = any(self.views[other].address == view.address for other in self._written)
        return buffer_of(view.owner.copy() if is_also_written and tensor not in self._written else view.owner)

    def copy_back(self) -> None:
        """Only a tensor's own elements are written: the gaps between its rows may be another's."""
        for tensor in self._results:
            if not isinstance((view := self.views[tensor]).owner, Array) and view.nbytes:
                data = adapter().download(self.buffers[tensor], view.nbytes)
                view.opaque()[...] = attrs.evolve(view, address=data.ctypes.data, owner=data).opaque()


class _Launch:
    def __init__(self, shader: Shader, text: str) -> None:
        self.shader, self._text = shader, text
        self._when, self._grid = host.evaluator(shader.when), host.tuple_evaluator(shader.grid)

    def runs(self, values: host.Values) -> bool:
        return bool(self._when(values)) and min(self._grid(values), default=1) > 0

    @functools.cached_property
    def _pipeline(self) -> tuple[Any, Any]:
        """The driver compiles a launch when it first runs, which its version for odd rows may never do."""
        shader = self.shader
        extra = [True for has in (shader.spilled_bytes, shader.messages) if has]
        return adapter().pipeline(self._text, [*(is_written for _, is_written in shader.tensors), *extra])

    def run(self, values: host.Values, memory: _Memory) -> None:
        shader, (pipeline, layout) = self.shader, self._pipeline
        lengths = {tensor: view.nbytes for tensor, view in memory.views.items()}
        scalars = b"".join(_words(x, lengths.get(x, 0) if x.dtype == HANDLE else values[x]) for x in shader.scalars)
        buffers = [memory.buffers[tensor] for tensor, _ in shader.tensors]
        most = max(min(_SLAB_BYTES, adapter().largest) // shader.spilled_bytes, 1) if shader.spilled_bytes else 1 << 62
        parts = list(_parts((*self._grid(values), 1, 1, 1)[:3], most))
        if shader.spilled_bytes:
            nbytes = shader.spilled_bytes * math.prod(parts[0][1])
            require_room(nbytes, "a block's shared memory", shader.loc)
            buffers.append(adapter().allocate(nbytes))
        if shader.messages:
            buffers.append(messages.new_log(shader))
        dispatches = [
            Dispatch(pipeline, adapter().bind(layout, struct.pack("<4I", *first, 0) + scalars, buffers), extents)
            for first, extents in parts
        ]
        adapter().submit(adapter().encode(dispatches))
        if shader.messages:
            messages.report(shader, buffers[-1])


def _words(var: Var, value: int | float) -> bytes:
    bits = scalar_bits(var, value) & (1 << var.dtype.bits) - 1
    return bits.to_bytes(4 * words_of(var.dtype), "little")


def _parts(grid: tuple[int, ...], most_blocks: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Boxes that cover a grid, within the adapter's limit on an axis: each one's first block, and its extents."""
    steps = []
    for extent in grid:
        steps.append(min(extent, adapter().limits["max-compute-workgroups-per-dimension"], most_blocks))
        most_blocks //= steps[-1]
    for first in itertools.product(*map(range, (0, 0, 0), grid, steps)):
        yield first, tuple(min(step, extent - at) for step, extent, at in zip(steps, grid, first, strict=True))
