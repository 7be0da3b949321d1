"""Calls out of a kernel: to the program's own CUDA source, to linked libraries, and to `printf`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tilecore.context import SANITIZE
from tilecore.errors import TileError
from tilecore.ir import Address, Assert, CallExtern, DType, Expr, Print, Scope, build
from tilecore.ir.dtypes import BOOL, FLOAT64, HANDLE, INT64, UINT64
from tilecore_cuda import isa
from tilecore_cuda.c_types import C_INTEGERS, SHORTHANDS
from tilecore_cuda.codegen.instructions import map_name
from tilecore_cuda.codegen.scalars import CTYPES, convert
from tilecore_cuda.codegen.writer import Writer, stored_type
from tilecore_passes.printing import Code, call, coerce, prefix, quote

#: The types by which other CUDA code knows the narrow floats.
_FOREIGN = {"float16": "__half", "bfloat16": "__nv_bfloat16"}
_FOREIGN |= {"float8_e4m3fn": "__nv_fp8_e4m3", "float8_e5m2": "__nv_fp8_e5m2"}

_TILELANG = "#include <tl_templates/cuda/common.h>"
#: The functions of that header. A program may define its own instead.
_HELPERS = ("smem_ptr_to_uint", "cast_smem_ptr_to_int", "__pack_half2", "__pack_nv_bfloat162")
#: What a program's source may use without saying where it comes from.
_PROVIDED = {
    r"half": "#include <cuda_fp16.h>",
    r"bfloat16": "#include <cuda_bf16.h>",
    r"__nv_fp8": "#include <cuda_fp8.h>",
    **{rf"\b{name}\b": definition for name, definition in SHORTHANDS.items()},
    r"\bu?int(8|16|32|64|ptr)_t\b": "#include <stdint.h>",
    r"\b(INFINITY|NAN|M_[A-Z\d_]+|std::)\b": "#include <cmath>",
    r"\bstd::(min|max|clamp)\b": "#include <algorithm>",
    r"\bstd::(is_|enable_if|conditional|remove_|decay|integral_constant)": "#include <type_traits>",
    r"\bstd::numeric_limits\b": "#include <limits>",
    r"\b(FLT|DBL)_[A-Z]+\b": "#include <cfloat>",
    r"\b(U?INT|U?L?LONG|SHRT)_M(AX|IN)\b": "#include <climits>",
    r"\bCUtensorMap\b": "#include <cuda.h>",
    r"\bCUDART_": "#include <math_constants.h>",
    r"\b(TL_DEVICE_NOINLINE|fp8_e[45]_t)\b": _TILELANG,
}
_FUNCTION_NAME = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>, *-]*>)?", re.ASCII)


class Externs:
    """The outside code that one module uses."""

    def __init__(self, sources: Sequence[str], linked: bool) -> None:
        self._sources = "\n".join(dict.fromkeys(sources))
        self._linked = linked
        self._mentions: list[str] = []
        self._handles: dict[Expr, Code] = {}
        self._declarations: dict[str, str] = {}

    def preamble(self) -> list[str]:
        """What stands ahead of the generated code."""
        text = " ".join([self._sources, *self._mentions])
        provided = [line for pattern, line in _PROVIDED.items() if re.search(pattern, text)]
        called = (name for name in _HELPERS if re.search(rf"\b{name}\b", text))
        if any(not re.search(rf"\b{name}\s*\([^()]*\)\s*\{{", text) for name in called):
            provided.append(_TILELANG)
        return [*provided, *self._declarations.values(), *([self._sources] if self._sources else [])]

    def write_call(self, out: Writer, stmt: CallExtern) -> None:
        if not _FUNCTION_NAME.fullmatch(stmt.name):
            raise TileError(f"{stmt.name!r} is not the name of a function", stmt.loc)
        returns = stmt.result.dtype if stmt.result else None
        if self._linked and stmt.name.isidentifier() and not stmt.name.startswith("__"):
            self._declare(stmt, returns)
        is_macro = re.search(rf"#\s*define\s+{re.escape(stmt.name)}\b", self._sources)
        args = [self._argument(out, arg, stmt.name in self._declarations) for arg in stmt.args]
        value = call(stmt.name if is_macro else f"::{stmt.name}", *args)
        if stmt.result is None:
            out.line(f"{value};")
        elif returns in _FOREIGN:
            out.declare(stmt.result, self._recast(out, value, _FOREIGN[returns], CTYPES[returns]))
        else:
            out.declare(stmt.result, coerce("u64", value) if returns == HANDLE else value)

    def name_handle(self, out: Writer, stmt: isa.NameTensorMap | isa.NameElement | isa.NameRegisters) -> None:
        """A call is given what the handle stands for. Through an integer, registers would go to memory."""
        if isinstance(stmt, isa.NameTensorMap):
            self._mentions.append("CUtensorMap")
            pointer = coerce("const CUtensorMap*", prefix("&", Code(map_name(out, stmt.map))))
            self._handles[stmt.result] = prefix("*", pointer)
        elif isinstance(stmt, isa.NameElement):
            pointer = out.temporary(HANDLE, coerce("u64", out.pointer(stmt.place)))
            self._mentions.append(ctype := _pointee(stmt.place))
            self._handles[stmt.result] = prefix("*", coerce(f"{ctype}*", pointer))
        elif stmt.fragment.scope is Scope.LOCAL:
            start = Address(stmt.fragment, (build.ZERO,) * len(stmt.fragment.shape))
            self._handles[stmt.result] = pointer = self._argument(out, start, untyped=False)
        else:
            reason = "give it one layout that serves all its uses, as a GEMM or `T.annotate_layout` does"
            raise TileError(f"`{stmt.fragment.name}` is not held in registers; {reason}", stmt.loc)
        out.declare(stmt.result, coerce("u64", pointer))

    def _declare(self, stmt: CallExtern, returns: DType | None) -> None:
        """Declare a function that a linked library must define, unless the program's source knows of it."""
        if not re.search(rf"\b{stmt.name}\b", self._sources):
            params = ", ".join(_declared_type(arg.dtype) for arg in stmt.args)
            result = _declared_type(returns) if returns else "void"
            self._declarations[stmt.name] = f'extern "C" __device__ {result} {stmt.name}({params});'

    def _argument(self, out: Writer, arg: Expr, untyped: bool) -> Code:
        if isinstance(arg, Address):
            ctype = "void" if untyped else _pointee(arg)
            self._mentions.append(ctype)
            return out.pointer(arg, ctype)
        if arg in self._handles and not untyped:
            return self._handles[arg]
        if arg.dtype in _FOREIGN:
            return self._recast(out, out.expr(arg), CTYPES[arg.dtype], _FOREIGN[arg.dtype])
        return coerce("void*", out.expr(arg)) if arg.dtype == HANDLE else out.expr(arg)

    def _recast(self, out: Writer, value: Code, source: str, result: str) -> Code:
        self._mentions += [source, result]
        definition = f"DEVICE {result} {source}_as_{result}({source} x) {{ return *({result}*)&x; }}"
        return call(out.library.define(re.sub(r"(?<= )__(?=\w+_as_)|(?<=_as_)__", "", definition)), value)


def _pointee(address: Address) -> str:
    return _FOREIGN.get(address.buffer.dtype, stored_type(address.buffer.dtype))


def _declared_type(dtype: DType) -> str:
    if dtype == HANDLE or dtype in _FOREIGN:
        return _FOREIGN.get(dtype, "void*")
    if dtype == BOOL or (dtype.is_float and dtype.bits >= 32):
        return CTYPES[dtype]
    return f"{'signed' if dtype.kind == 'int' else 'unsigned'} {C_INTEGERS[8 * dtype.bytes]}"


def write_print(out: Writer, stmt: Print) -> None:
    pattern, args = "", []
    for part in stmt.parts:
        if isinstance(part, str):
            pattern += part.replace("%", "%%")
        else:
            spec, wide = {"float": ("%f", FLOAT64), "int": ("%lld", INT64)}.get(part.dtype.kind, ("%llu", UINT64))
            pattern += spec
            args.append(convert(out.expr(part), part.dtype, wide))
    out.line(f"{call('printf', quote(pattern + chr(10)), *args)};")


def write_assert(out: Writer, stmt: Assert) -> None:
    file, line = (stmt.loc.file, stmt.loc.line) if stmt.loc else ("", 0)
    if not out.ctx[SANITIZE]:  # a cubin that names a folder is compiled again when the program moves
        file = os.path.basename(file)
    failure = call("__assertfail", quote(stmt.message), quote(file), line, quote(out.launch.name), 1)
    out.line(f"if ({prefix('!', out.expr(stmt.condition))}) {failure};")
