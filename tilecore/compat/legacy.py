"""Spellings of the language that come from TVM, or that TileLang has dropped."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import tilecore.language as T
from tilecore import ir
from tilecore.errors import TileError, UnsupportedError
from tilecore.ir import WARP, build, visit
from tilecore.language import intrinsic, loops
from tilecore.language.builder import current
from tilecore.options import CompileOptions, PassConfigKey


def const(value: Any, dtype: Any = None) -> intrinsic.Value:
    return intrinsic.Value(intrinsic.expr(value, dtype))


def typed_const(dtype: Any, value: Any) -> intrinsic.Value:
    return const(value, dtype)


class _VariableClass(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, intrinsic.Value) and isinstance(value.expr, ir.Var)

    def __call__(cls, name: str, dtype: Any = "int32") -> Any:
        return T.dynamic(name, dtype)


class Var(metaclass=_VariableClass):
    """TVM's class of variables, by which programs tell a dynamic size from a number. Calling it makes such a size."""


def align_up(x: Any, y: Any) -> Any:
    return T.ceildiv(x, y) * y


def fast_rcp(x: Any) -> Any:
    """The reciprocal, which is approximate under `tl.enable_fast_math`."""
    return 1 / x


def _ignoring(function: Callable[..., Any], *hints: str) -> Callable[..., Any]:
    """The function, taking further keywords that only guide TileLang's own passes."""

    @functools.wraps(function)
    def lenient(*args: Any, **named: Any) -> Any:
        return function(*args, **{key: value for key, value in named.items() if key not in hints})

    return lenient


def _as_tile_operation(atomic: Callable[..., Any]) -> Callable[..., Any]:
    """To TileLang, a whole buffer of one element is a tile, which the block updates once."""

    @functools.wraps(atomic)
    def update(dst: Any, value: Any, memory_order: Any = None, return_prev: bool = False, **named: Any) -> Any:
        is_tile = isinstance(dst, intrinsic.Array) and dst.scope() != "local" and {*dst.buffer.shape} == {build.ONE}
        if not is_tile or return_prev or current().in_parallel:
            return atomic(dst, value, memory_order, return_prev, **named)
        term = value[(0,) * len(value.shape)] if isinstance(value, intrinsic.Array | intrinsic.Slice) else value
        _, finish = T.Parallel(1).begin()
        atomic(dst[(0,) * len(dst.shape)], term, memory_order)
        return finish()

    return update


def thread_binding(start: Any, stop: Any = None, thread: str = "") -> intrinsic.Value:
    """The index of a thread or a block, named as in CUDA."""
    kind, _, axis = thread.partition(".")
    if kind not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
        raise TileError(f"`thread` names an index such as 'threadIdx.x', not {thread!r}")
    extent = (T.get_thread_extent if kind == "threadIdx" else T.get_block_extent)("xyz".index(axis))
    if not (extent == (start if stop is None else stop - start)):
        raise TileError(f"T.thread_binding must span all {extent} values of {thread}")
    index = (T.get_thread_binding if kind == "threadIdx" else T.get_block_binding)("xyz".index(axis))
    return _Bound((index if stop is None else index + start).expr)


class _Bound(intrinsic.Value):
    """An index that a program may also write a `for` over, as TVM does."""

    def __iter__(self) -> Iterator[intrinsic.Value]:
        yield intrinsic.Value(self.expr)


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global") -> intrinsic.Array:
    return T.alloc_global(shape, dtype) if scope == "global" else intrinsic.allocate(shape, dtype, scope)


def parallel(start: Any, stop: Any = None) -> loops.Loop:
    """TVM's loop for CPU threads, which a GPU runs in order."""
    return T.serial(start, stop)


def tvm_warp_shuffle(mask: Any, value: Any, lane: Any, width: int, warp_size: int) -> intrinsic.Value:
    return T.shfl_sync(value, lane, width, mask)


def tvm_warp_shuffle_up(mask: Any, value: Any, offset: Any, width: int, warp_size: int) -> intrinsic.Value:
    return T.shfl_up(value, offset, width, mask)


def tvm_warp_shuffle_down(mask: Any, value: Any, offset: Any, width: int, warp_size: int) -> intrinsic.Value:
    return T.shfl_down(value, offset, width, mask)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any) -> intrinsic.Value:
    return T.access_ptr(intrinsic.Array(intrinsic.address(data).buffer), offset=offset)


def tvm_storage_sync(scope: str = "shared") -> None:
    T.sync_warp() if scope == "warp" else T.sync_threads()


def hint(*args: Any, **named: Any) -> None:
    """Takes what only guides TVM's scheduler."""


class comm_reducer:
    """How `tvm_thread_allreduce` combines two values."""

    def __init__(self, combiner: Callable[[Any, Any], Any], identity: Any) -> None:
        self.combine = combiner


@contextlib.contextmanager
def _async_scope() -> Iterator[None]:
    """Note the counters of the loops within, whose loads a backend may then start early."""
    before = len(stmts := current().block.stmts)
    yield
    counters = (loop.var for loop in visit.find(stmts[before:], ir.For))
    intrinsic.launch().memory.setdefault("async_scope", set()).update(counters)


def attr(node: Any, attr_key: str, value: Any) -> contextlib.AbstractContextManager[None]:
    if attr_key == "reduce_scope":
        intrinsic.launch().memory[comm_reducer] = node  # it may also stand alone, for the rest of the body
        return contextlib.nullcontext()
    if attr_key == "async_scope":
        return _async_scope()
    if attr_key.startswith("pragma_unroll"):
        return contextlib.nullcontext()
    raise UnsupportedError(f"T.attr with the key {attr_key!r} is not supported on any target")


def tvm_thread_allreduce(count: Any, value: Any, predicate: Any, result: Any, *over: Any, dtype: Any = None) -> None:
    """Combine a value over the threads that differ only in the given indices, and give each of them the result."""
    launch = intrinsic.launch()
    axes = [axis for axis in range(3) for index in over if T.get_thread_binding(axis).expr is intrinsic.expr(index)]
    if comm_reducer not in launch.memory or int(count) != 1 or predicate is not True or not axes:
        raise TileError("T.tvm_thread_allreduce takes one value, True and thread indices, under a 'reduce_scope'")
    is_narrow = (dtype := intrinsic.element_type(result.dtype)).is_float and dtype.bits < 32  # rounded only once
    combine, total = launch.memory[comm_reducer].combine, T.alloc_var("float32" if is_narrow else dtype, init=value)
    for axis in sorted(set(axes)):
        extent, step = T.get_thread_extent(axis), math.prod(launch.thread_shape[:axis])
        if WARP % (extent * step) == 0 and launch.header.threads % WARP == 0:
            for bit in range(extent.bit_length() - 1):
                total.store(combine(total.read(), T.shfl_xor(total, step << bit)))
        else:
            _through_shared_memory(total, combine, T.get_thread_binding(axis), extent, step)
    result.store(total)


def _through_shared_memory(total: Any, combine: Callable[[Any, Any], Any], index: Any, extent: int, step: int) -> None:
    header = intrinsic.launch().header
    thread, parts = intrinsic.Value(header.thread), T.alloc_shared(header.threads, total.dtype)
    parts[thread] = total
    T.sync_threads()
    total.store(parts[thread - index * step])
    peer, finish = T.serial(1, extent).begin()
    total.store(combine(total.read(), parts[thread + (peer - index) * step]))
    finish()
    T.sync_threads()


def _call_intrinsic(dtype: Any, name: str, *args: Any) -> Any:
    return T.cast(getattr(T, name.rpartition(".")[2])(*args), dtype)


def _as_in_cuda(arg: Any) -> Any:
    """TileLang's external code sees a fragment as one thread's registers, and takes an mbarrier by reference."""
    if isinstance(arg, intrinsic.Element) and arg.array.scope() == "shared.barrier":
        return T.reference_to(arg)
    is_pointer = isinstance(arg, intrinsic.Value) and isinstance(arg.expr, ir.Address)
    is_place = is_pointer or isinstance(arg, intrinsic.Array | intrinsic.Slice)
    if is_place and intrinsic.address(arg).buffer.scope is ir.Scope.FRAGMENT and not current().in_parallel:
        return T.registers_of(arg)
    return arg


def call_extern(*args: Any, **named: Any) -> Any:
    return T.call_extern(*map(_as_in_cuda, args), **named)


def annotate_pass_configs(configs: Any) -> None:
    """Set options from within a program. Those that `jit` or `compile` is given come first."""
    current().configs |= CompileOptions(pass_configs=configs).pass_configs


def annotate_compile_flags(flags: Any) -> None:
    given = CompileOptions(compile_flags=flags).compile_flags
    annotate_pass_configs({PassConfigKey.TL_DEVICE_COMPILE_FLAGS: given})


LANGUAGE: dict[str, Any] = {
    **{f.__name__: f for f in (annotate_compile_flags, annotate_pass_configs)},
    **{f.__name__: f for f in (alloc_buffer, attr, comm_reducer, parallel, thread_binding, tvm_access_ptr)},
    **{f.__name__: f for f in (tvm_storage_sync, tvm_thread_allreduce)},
    **{f.__name__: f for f in (tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up)},
    **{f.__name__: f for f in (Var, align_up, fast_rcp)},
    **{name: _ignoring(getattr(T, name), "annotations") for name in T.__all__ if name.startswith(("reduce_", "cum"))},
    **{name: _as_tile_operation(getattr(T, name)) for name in ("atomic_add", "atomic_max", "atomic_min")},
    **dict.fromkeys(("func_attr", "block_attr", "reads", "writes", "type_annotation"), hint),
    **dict.fromkeys(("annotate_l2_hit_ratio", "annotate_restrict_buffers"), hint),
    **{f"__{name}": getattr(T, name) for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan")},
    "__ldg": lambda element: element,
    "c2d_im2col": T.im2col,
    "call_intrin": _call_intrinsic,
    **dict.fromkeys(("call_extern", "call_pure_extern"), call_extern),
    "gemm_v1": T.gemm,
    "gemm_v2": T.gemm,
    "likely": lambda condition: condition,
    "match_buffer": _ignoring(T.make_tensor, "align", "offset_factor"),
    "FloorDiv": T.floordiv,
    "FloorMod": T.floormod,
    "Max": T.max,
    "Min": T.min,
    "PrimExpr": intrinsic.Value,
}

TIR: dict[str, Any] = {
    **{name: getattr(T, name) for name in ("And", "Or", "Not", "Cast", "Select", "reinterpret", "if_then_else")},
    **{name: getattr(T, name) for name in ("min", "max", "floordiv", "floormod", "ceildiv")},
    **{name: LANGUAGE[name] for name in ("Min", "Max", "PrimExpr", "Var", "call_extern", "call_intrin")},
    "all": T.And,
    "any": T.Or,
    "const": const,
    "FloatImm": typed_const,
    "IntImm": typed_const,
}
