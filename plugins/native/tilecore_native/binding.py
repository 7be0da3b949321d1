"""Checking a call in Python: reading its arguments, holding them to the contract, and allocating its outputs."""

from __future__ import annotations

import ctypes
import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from tilecore.backend import Signature
from tilecore.errors import AlignmentError, ArgumentError
from tilecore.ir import Buffer, Const, Expr, Var, build
from tilecore.ir.dtypes import FLOAT32, HANDLE
from tilecore_native import arrays, contract, dlpack, host, views
from tilecore_native.arrays import HOST, Array, Device, Library
from tilecore_native.contract import Bind, Contract, Fault, Require
from tilecore_native.streams import Streams
from tilecore_native.views import ArrayView

__all__ = ["Binder", "Call", "scalar_bits", "word_of"]

#: From a number of bytes, a device and a stream, to the address of new memory and the object that owns it.
Workspace = Callable[[int, Device, int], tuple[int, object]]
Reader = Callable[[Any], Array]


@attrs.frozen(eq=False)
class Call:
    """A checked call. `values` has a number, an `ArrayView` or None for each parameter, size and scratch buffer."""

    contract: Contract
    values: dict[Any, Any]
    device: Device
    library: Library
    example: Any  # the first input array, or None
    outputs: list[Any]
    #: The streams of other libraries. The launch must follow the work in each, and precede what comes later.
    other_streams: Collection[int] = ()
    #: The owners of memory whose library names no stream. It may reuse that as soon as they are gone.
    borrowed: Collection[object] = ()

    def result(self) -> Any:
        """What the call returns, once the kernel is launched."""
        outputs = [self.library.adopt(output, self.example) for output in self.outputs]
        return outputs if len(outputs) > 1 else outputs[0] if outputs else None


class Binder:
    """Checks the calls of one kernel, on devices of one DLPack type.

    `library`, if given, reads and allocates every array. Otherwise each array is read by its own library.
    `workspace`, if given, makes the scratch of a call whose arrays come from a library that cannot allocate.
    `is_capturing`, if given, says whether a CUDA stream is recording a graph. Calls are then ordered by `Streams`.
    """

    def __init__(
        self,
        signature: Signature,
        device_kind: int = dlpack.CPU,
        current_device: Callable[[], Device] = lambda: HOST,
        library: Library | None = None,
        workspace: Workspace | None = None,
        is_capturing: Callable[[Device, int], bool] | None = None,
    ) -> None:
        self._signature, self._device_kind, self._current_device = signature, device_kind, current_device
        self._library, self._workspace, self._is_capturing = library, workspace, is_capturing
        self._inputs = signature.inputs
        self._checkers: dict[tuple[Buffer, ...], _Checker] = {}
        self._find_version: Callable[[AlignmentError], Callable[..., Any]] | None = None

    @property
    def signature(self) -> Signature:
        return self._signature

    def when_misaligned(self, find: Callable[[AlignmentError], Callable[..., Any]]) -> None:
        """See `tilecore.backend.Runtime`."""
        self._find_version = find

    def version_for(self, error: AlignmentError) -> Callable[..., Any]:
        """The callable that can take the call that raised this error."""
        if self._find_version is None:
            raise error
        return self._find_version(error)

    def __call__(self, args: Sequence[Any], keywords: Collection[str] = ()) -> Call:
        if keywords or len(args) != len(self._inputs):
            takes = f"{self._signature.name}({', '.join(param.name for param in self._inputs)}) takes"
            if keywords:
                raise ArgumentError(f"{takes} its arguments by position, got {', '.join(keywords)} by keyword")
            raise ArgumentError(f"{takes} {len(self._inputs)} arguments, got {len(args)}")
        values: dict[Any, Any] = {}
        found: dict[Buffer | Var, Array] = {}
        absent: list[Buffer] = []
        streams = Streams(self._is_capturing) if self._is_capturing else None
        read = self._library.read if self._library else streams.read if streams else _read
        for param, arg in zip(self._inputs, args, strict=True):
            if isinstance(param, Var) and not (param.dtype == HANDLE and arrays.is_array(arg)):
                values[param] = self._read_scalar(param, arg)
            elif isinstance(param, Var):
                found[param] = self._read_array(param, arg, found, read)
                values[param] = found[param].address
            elif arg is None and param not in self._signature.used:
                values[param] = None
                absent.append(param)
            else:
                found[param] = self._read_array(param, arg, found, read)
                self._check_form(param, found[param])
        checker = self._checkers.get(key := tuple(absent))
        if checker is None:
            checker = self._checkers[key] = _Checker(contract.derive(self._signature, absent))
        checker.check(found, values)

        example = next((arg for param, arg in zip(self._inputs, args, strict=True) if param in found), None)
        device = next(iter(found.values())).device if found else self._current_device()
        library = self._library or (arrays.library_of(example) if found else arrays.default_library(device))
        self._separate(checker.disjoint_pairs, dict(zip(self._inputs, args, strict=True)), values, read)
        workspace = self._workspace if library is arrays.FOREIGN else None
        made = []
        for tensor in checker.contract.allocated:
            if workspace and tensor in self._signature.scratch:
                checker.reserve(tensor, lambda size: workspace(size, device, library.stream(device, example)), values)
            else:
                made.append(new := checker.allocate(tensor, library, device, values))
                array = self._read_array(tensor, new, {}, read) if library is arrays.FOREIGN else library.read(new)
                values[tensor] = checker.view(tensor, array, values)
        checker.check_overlap_within_tensors(values)
        outputs = made[: len(self._signature.outputs)]
        ordering = (streams.others, streams.borrowed) if streams else ((), ())
        return Call(checker.contract, values, device, library, example, outputs, *ordering)

    def _separate(
        self, pairs: list[tuple[Buffer, Buffer]], args: dict[Any, Any], values: dict[Any, Any], read: Reader
    ) -> None:
        """Compiled code assumes that its tensors do not overlap. Where they do, copy the input or refuse the call."""
        for written, other in pairs:
            if not views.overlap(values[written], values[other]):
                continue
            same = views.coincide(values[written], values[other])
            if same and (written, other) in self._signature.in_place:
                continue
            library, copy = self._library or arrays.library_of(args[other]), None
            if same and other not in self._signature.written and not other.strides:
                copy = library.copy(args[other])
            if copy is None or (array := read(copy)).address % self._signature.alignments.get(other, 1):
                expected = f"an array to write to that shares no memory with {other.name}"
                raise _refusal(self._signature, written, expected, f"one that overlaps {other.name}; pass a copy")
            values[other] = attrs.evolve(values[other], address=array.address, owner=copy)

    def _read_scalar(self, param: Var, arg: Any) -> int | float:
        dtype = param.dtype
        if dtype.is_float:
            if not isinstance(arg, numbers.Real) and not (getattr(arg, "ndim", 1) == 0 and hasattr(arg, "__float__")):
                raise _refusal(self._signature, param, f"a number ({dtype})", type(arg).__name__)
            try:
                number = float(arg)
            except OverflowError:
                raise _refusal(self._signature, param, f"a number ({dtype})", "an integer too large for it") from None
            return ctypes.c_float(number).value if dtype == FLOAT32 else build.const(number, dtype).value
        if arg is None and dtype == HANDLE:
            return 0
        try:
            whole = int(arg) if str(getattr(arg, "dtype", "")) == "bool" else operator.index(arg)
        except TypeError:
            raise _refusal(self._signature, param, f"an integer ({dtype})", type(arg).__name__) from None
        low, high = dtype.limits
        if not low <= whole <= high:
            raise _refusal(self._signature, param, f"a value from {low} to {high} ({dtype})", whole)
        return int(whole)

    def _read_array(self, param: Buffer | Var, arg: Any, earlier: dict[Buffer | Var, Array], read: Reader) -> Array:
        if not arrays.is_array(arg):
            got = "None, although the kernel uses it" if arg is None else type(arg).__name__
            raise _refusal(self._signature, param, "an array (NumPy, torch or any with DLPack)", got)
        try:
            array = read(arg)
        except Exception as error:
            got = f"a {type(arg).__name__} that cannot be: {error}"
            raise _refusal(self._signature, param, "an array that can be read in place", got) from error
        if array.device.kind != self._device_kind:
            places = {dlpack.CPU: "the cpu", dlpack.CUDA: "a CUDA device"}
            place = places.get(self._device_kind, Device(self._device_kind))
            raise _refusal(self._signature, param, f"an array on {place}", f"one on {array.device}")
        for other, first in earlier.items():
            if first.device != array.device:
                expected = f"an array on {first.device}, as {other.name} is"
                raise _refusal(self._signature, param, expected, f"one on {array.device}")
        return array

    def _check_form(self, tensor: Buffer, array: Array) -> None:
        types = arrays.storage_types(tensor.dtype)
        if array.dtype not in types:
            packing = f", packed two to a byte in {' or '.join(types)}" if tensor.dtype.bits < 8 else ""
            raise _refusal(self._signature, tensor, f"dtype {tensor.dtype}{packing}", array.dtype)
        if len(array.shape) != len(tensor.shape):
            expected = f"rank {len(tensor.shape)}, with shape {_spell(tensor.shape)}"
            raise _refusal(self._signature, tensor, expected, f"rank {len(array.shape)}, with shape {array.shape}")
        if not array.writable and tensor in self._signature.written:
            raise _refusal(self._signature, tensor, "an array that the kernel may write to", "a read-only one")


class _Checker:
    """A contract, with its expressions made into Python functions."""

    def __init__(self, rules: Contract) -> None:
        self.contract = rules
        self._steps = [(s, host.evaluator(s.value if isinstance(s, Bind) else s.condition)) for s in rules.steps]
        self._shapes = {tensor: host.tuple_evaluator(g.shape) for tensor, g in rules.geometry.items()}
        self._strides = {tensor: host.tuple_evaluator(g.strides) for tensor, g in rules.geometry.items()}
        self._preconditions = [(each, host.evaluator(each.condition)) for each in rules.signature.preconditions]
        self._is_nested = {t: host.evaluator(rules.geometry[t].is_nested) for t in rules.signature.non_overlapping}
        self.disjoint_pairs = rules.disjoint_pairs

    def check(self, found: dict[Buffer | Var, Array], values: dict[Any, Any]) -> None:
        """Add the sizes and the inputs' views to `values`, or refuse the call."""
        scope = dict(values)
        for tensor, seen in self.contract.seen.items():
            array = found[tensor]
            scope[seen.address] = array.address
            scope.update(zip(seen.shape + seen.strides, array.shape + array.strides, strict=True))
        for step, evaluate in self._steps:
            if isinstance(step, Bind):
                scope[step.var] = values[step.var] = evaluate(scope)
            elif not evaluate(scope):
                raise self._explain(step, found, values)
        for precondition, holds in self._preconditions:
            if not holds(values):
                variables = sorted(precondition.condition.free, key=lambda var: var.name)
                given = ", ".join(f"{var.name} = {values[var]}" for var in variables)
                message = f"{self.contract.signature.name}: {precondition.reason}"
                raise ArgumentError(f"{message}, but this call has {given}" if given else message, precondition.loc)
        for tensor in self.contract.seen:
            values[tensor] = self.view(tensor, found[tensor], values)

    def check_overlap_within_tensors(self, values: host.Values) -> None:
        """Refuse a written tensor in which two elements share an address, as those of an expanded view do."""
        for tensor, is_nested in self._is_nested.items():
            if not is_nested(values) and views.overlaps_itself(view := values[tensor]):
                expected = "an array to write to in which each element has its own address"
                got = f"shape {view.shape} with strides {view.strides}; pass a contiguous copy"
                raise _refusal(self.contract.signature, tensor, expected, got)

    def view(self, tensor: Buffer, array: Array, values: host.Values) -> ArrayView:
        shape, strides = self._shapes[tensor](values), self._strides[tensor](values)
        return ArrayView(array.address, shape, strides, tensor.dtype, array.owner)

    def reserve(self, tensor: Buffer, memory: Callable[[int], tuple[int, object]], values: dict[Any, Any]) -> None:
        """Add the view of a scratch tensor to `values`. `memory` gives the address and the owner of so many bytes."""
        shape, strides = self._shapes[tensor](values), self._strides[tensor](values)
        address, owner = memory(-(-views.span(shape, strides) * tensor.dtype.bits // 8))
        values[tensor] = ArrayView(address, shape, strides, tensor.dtype, owner)

    def allocate(self, tensor: Buffer, library: Library, device: Device, values: host.Values) -> Any:
        """Make an output or scratch array."""
        allocate = library.allocator(tensor.dtype, device, self.contract.geometry[tensor].alignment)
        shape, strides = self._shapes[tensor](values), self._strides[tensor](values)
        if tensor.dtype.bits < 8 and shape:
            shape, strides = (*shape[:-1], (shape[-1] + 1) // 2), (*(step // 2 for step in strides[:-1]), 1)
        if tensor.strides:
            return library.restride(allocate((views.span(shape, strides),)), shape, strides)
        return allocate(shape)

    def _explain(self, failed: Require, found: dict[Buffer | Var, Array], values: host.Values) -> ArgumentError:
        tensor, signature, array = failed.tensor, self.contract.signature, found.get(failed.tensor)
        packing = " (two elements to each byte of the last axis)" if tensor.dtype.bits < 8 else ""
        if failed.fault is Fault.NEGATIVE:
            got = f"shape {self._shapes[tensor](values)} and strides {self._strides[tensor](values)}"
            return _refusal(signature, tensor, "no negative extent or stride", got)
        if failed.fault is Fault.UNPACKABLE:
            got = f"shape {self._shapes[tensor](values)} with strides {self._strides[tensor](values)}"
            return _refusal(signature, tensor, f"each row of {tensor.dtype} elements to fill whole bytes", got)
        assert array is not None
        if failed.fault is Fault.ALIGNMENT:
            return self._misaligned(found)
        if failed.fault is Fault.SHAPE:
            expected = f"shape {self._with_sizes(tensor.shape, values)}{packing}"
            return _refusal(signature, tensor, expected, array.shape)
        if failed.fault is Fault.STRIDES:
            declared = f"strides {self._with_sizes(tensor.strides, values)}" if tensor.strides else ""
            expected = declared or f"a contiguous array, with strides {self._strides[tensor](values)}"
            return _refusal(signature, tensor, expected + packing, f"strides {array.strides}")
        assert failed.size is not None
        size = failed.size
        got = f"shape {array.shape} and strides {array.strides}, which make it {values[size]}"
        return _refusal(signature, tensor, f"{size.name} from 0 to {size.dtype.limits[1]} ({size.dtype})", got)

    def _misaligned(self, found: dict[Buffer | Var, Array]) -> ArgumentError:
        """An `AlignmentError` for all such tensors, unless one does not even start on a multiple of its element."""
        rules = self.contract
        odd = [t for t in rules.seen if found[t].address % rules.geometry[t].alignment and 0 not in found[t].shape]
        torn = [tensor for tensor in odd if found[tensor].address % tensor.dtype.bytes]
        tensor, alignment = (torn[0], torn[0].dtype.bytes) if torn else (odd[0], rules.geometry[odd[0]].alignment)
        got = f"one {found[tensor].address % alignment} bytes past that; pass a copy of this view"
        refusal = _refusal(rules.signature, tensor, f"an address that is a multiple of {alignment} bytes", got)
        if torn:
            return refusal
        error = AlignmentError(refusal.message, refusal.loc)
        error.positions = frozenset(map(rules.inputs.index, odd))
        return error

    def _with_sizes(self, exprs: tuple[Expr, ...], values: host.Values) -> str:
        """Such as `(n, 8) where n = 4 (from X)`."""
        sources = {s.var: f" (from {s.source.name})" for s in self.contract.steps if isinstance(s, Bind) and s.source}
        sizes = sorted({var for expr in exprs for var in expr.free}, key=lambda var: var.name)
        where = ", ".join(f"{var.name} = {values[var]}{sources.get(var, '')}" for var in sizes)
        return _spell(exprs) + (f" where {where}" if where else "")


def _read(value: Any) -> Array:
    return arrays.library_of(value).read(value)


def _spell(exprs: tuple[Expr, ...]) -> str:
    parts = [str(e.value) if isinstance(e, Const) else e.name if isinstance(e, Var) else repr(e) for e in exprs]
    return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"


def _refusal(signature: Signature, param: Buffer | Var, expected: str, got: object) -> ArgumentError:
    loc = param.loc if isinstance(param, Buffer) else None
    return ArgumentError(f"{signature.name}: argument {param.name}: expected {expected}, got {got}", loc)


def scalar_bits(var: Var, value: int | float) -> int:
    """A scalar as the 64-bit word whose low bytes hold it, in its own type."""
    if not var.dtype.is_float:
        return int(value) & (1 << 64) - 1
    from tilecore.ir import semantics

    return int.from_bytes(semantics.constant(Const(float(value), var.dtype)).tobytes(), "little")


def word_of(param: Buffer | Var, values: host.Values) -> int:
    """The 64 bits that compiled code is passed for a tensor (null if absent) or a scalar."""
    if isinstance(param, Var):
        return scalar_bits(param, values[param])
    view = values[param.root]
    return 0 if view is None else int(view.address)
