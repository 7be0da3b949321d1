"""The language, imported as `T`. Names that are not here come from plugins."""

# ruff: noqa: I001
from typing import Any as _Any

# fmt: off
from tilecore.language.allocation import alloc_fragment, alloc_local, alloc_shared, alloc_var
from tilecore.language.annotations import annotate_layout, annotate_safe_value
from tilecore.language.asynchronous import async_copy, ptx_commit_group, ptx_wait_group
from tilecore.language.atomics import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_and, atomic_cas, atomic_exchange, atomic_load, atomic_max,
    atomic_min, atomic_or, atomic_store, atomic_xor,
)
from tilecore.language.checks import assume, device_assert, print
from tilecore.language.control import Else, If, Then, loop_break
from tilecore.language.copies import clear, copy, fill, im2col, transpose
from tilecore.language.creation import arange, full, zeros
from tilecore.language.dtypes import (
    bfloat16, bool, double, dtype, float, float4_e2m1fn, float8_e4m3, float8_e4m3fn, float8_e5m2, float8_e8m0fnu,
    float16, float32, float64, half, handle, int, int4, int8, int16, int32, int64, long, ptr, short, tfloat32, uint,
    uint4, uint8, uint16, uint32, uint64,
)
from tilecore.language.extern import access_ptr, address_of, call_extern, evaluate
from tilecore.language.functions import macro, prim_func
from tilecore.language.gemms import GemmWarpPolicy, gemm, gemm_sp
from tilecore.language.launch import (
    Kernel, annotate_min_blocks_per_sm, get_block_binding, get_block_bindings, get_block_extent, get_lane_idx,
    get_thread_binding, get_thread_bindings, get_thread_extent, get_warp_group_idx, get_warp_idx, import_source,
    use_swizzle, ws,
)
from tilecore.language.layouts import Fragment, Layout
from tilecore.language.loops import Parallel, Persistent, Pipelined, grid, serial, unroll, vectorized
from tilecore.language.maths import (
    And, Cast, Not, Or, Select, abs, acos, all_of, any_of, asin, atan, atan2, bitwise_and, bitwise_not, bitwise_or,
    bitwise_xor, ceil, ceildiv, clamp, clz, copysign, cos, cosh, dp4a, erf, exp, exp2, exp10, expm1, floor, floordiv,
    floormod, fma, fmod, ieee_add, ieee_fdiv, ieee_fmaf, ieee_frcp, ieee_frsqrt, ieee_fsqrt, ieee_mul, ieee_sub,
    if_then_else, index_to_coordinates, infinity, isfinite, isinf, isnan, log, log1p, log2, log10, max, max_value, min,
    min_value, nearbyint, popcount, pow, reinterpret, round, rsqrt, shift_left, shift_right, sigmoid, sin, sinh, sqrt,
    tan, tanh, trunc, truncdiv, truncmod,
)
from tilecore.language.random import rng_init, rng_rand, rng_rand_float
from tilecore.language.reductions import (
    alloc_reducer, cummax, cummin, cumprod, cumsum, finalize_reducer, reduce, reduce_absmax, reduce_abssum,
    reduce_argmax, reduce_argmin, reduce_bitand, reduce_bitor, reduce_bitxor, reduce_max, reduce_min, reduce_prod,
    reduce_sum, reducer_init, reducer_update, scan,
)
from tilecore.language.signatures import Ref, StridedTensor, Tensor, alloc_global, const, dynamic, empty, make_tensor
from tilecore.language.sorting import sort, topk
from tilecore.language.threads import (
    all_sync, any_sync, ballot_sync, match_any_sync, shfl_down, shfl_sync, shfl_up, shfl_xor, sync_threads, sync_warp,
    thread_return, warp_reduce_bitand, warp_reduce_bitor, warp_reduce_max, warp_reduce_min, warp_reduce_sum,
)
from tilecore.language.values import cast
from tilecore.language.vectors import abs2, add2, bfloat16x2, float16x2, float32x2, fma2, max2, min2, mul2, sub2
from tilecore.language.views import reshape, view

__all__ = [  # noqa: RUF022
    "And", "Buffer", "Cast", "ClusterKernel", "Else", "Fragment", "FragmentBuffer", "GemmWarpPolicy", "If", "Kernel",
    "Layout", "LocalBuffer", "Not", "Or", "Parallel", "Persistent", "Pipelined", "Ref", "Select", "Serial",
    "SharedBuffer", "StridedTensor", "Tensor", "Then", "Unroll", "Vectorized", "abs", "abs2", "access_ptr", "acos",
    "add2", "address_of", "all_of", "all_sync", "alloc_fragment", "alloc_global", "alloc_local", "alloc_reducer",
    "alloc_shared", "alloc_var", "annotate_layout", "annotate_min_blocks_per_sm", "annotate_safe_value", "any_of",
    "any_sync", "arange", "asin", "assume", "async_copy", "atan", "atan2", "atomic_add", "atomic_addx2", "atomic_addx4",
    "atomic_and", "atomic_cas", "atomic_exchange", "atomic_load", "atomic_max", "atomic_min", "atomic_or",
    "atomic_store", "atomic_xor", "ballot_sync", "bfloat16", "bfloat16x2", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "bool", "call_extern", "cast", "cdiv", "ceil", "ceildiv", "clamp", "clear", "clz", "const", "copy",
    "copysign", "cos", "cosh", "cummax", "cummin", "cumprod", "cumsum", "device_assert", "double", "dp4a", "dtype",
    "dynamic", "empty", "erf", "evaluate", "exp", "exp10", "exp2", "expm1", "fabs", "fill", "finalize_reducer", "float",
    "float16", "float16x2", "float32", "float32x2", "float4_e2m1fn", "float64", "float8_e4m3", "float8_e4m3fn",
    "float8_e5m2", "float8_e8m0fnu", "floor", "floordiv", "floormod", "fma", "fma2", "fmod", "full", "gemm", "gemm_sp",
    "get_block_binding", "get_block_bindings", "get_block_extent", "get_lane_idx", "get_thread_binding",
    "get_thread_bindings", "get_thread_extent", "get_warp_group_idx", "get_warp_idx", "grid", "half", "handle",
    "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub",
    "if_then_else", "im2col", "import_source", "index_to_coordinates", "infinity", "int", "int16", "int32", "int4",
    "int64", "int8", "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "long", "loop_break", "macro",
    "make_tensor", "match_any_sync", "max", "max2", "max_value", "min", "min2", "min_value", "mul2", "nearbyint",
    "popcount", "pow", "prim_func", "print", "ptr", "ptx_commit_group", "ptx_wait_group", "reduce", "reduce_absmax",
    "reduce_abssum", "reduce_argmax", "reduce_argmin", "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max",
    "reduce_min", "reduce_prod", "reduce_sum", "reducer_init", "reducer_update", "reinterpret", "reshape", "rng_init",
    "rng_rand", "rng_rand_float", "round", "rsqrt", "scan", "serial", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor",
    "shift_left", "shift_right", "short", "sigmoid", "sin", "sinh", "sort", "sqrt", "sub2", "symbolic", "sync_threads",
    "sync_warp", "tan", "tanh", "tfloat32", "thread_return", "topk", "transpose", "trunc", "truncdiv", "truncmod",
    "uint", "uint16", "uint32", "uint4", "uint64", "uint8", "unroll", "use_swizzle", "vectorized", "view",
    "warp_reduce_bitand", "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "ws", "zeros",
]
# fmt: on

Buffer = FragmentBuffer = LocalBuffer = SharedBuffer = Tensor
ClusterKernel = Kernel
Serial, Unroll, Vectorized = serial, unroll, vectorized
cdiv, fabs, symbolic = ceildiv, abs, dynamic

#: Names that plugins were once free to add. A plugin that does so keeps its own.
_YIELDING = {name: globals().pop(name) for name in (
    "arange", "atomic_and", "atomic_cas", "atomic_exchange", "atomic_xor", "cummin", "cumprod", "full", "reduce_argmax",
    "reduce_argmin", "reduce_prod", "scan", "sort", "topk", "zeros",
)}  # fmt: skip


def __getattr__(name: str) -> _Any:
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(name)
    from tilecore.plugins import intrinsics, registry, suggest

    if name not in intrinsics():
        if name in _YIELDING:
            return _YIELDING[name]
        nearest = suggest(name, {*__all__, *intrinsics()})
        raise AttributeError(f"the language has no `T.{name}`, and no plugin adds it.{nearest}{registry().excuses()}")
    return intrinsics()[name]
