"""Headers that stand in for what a program's C++ would find under nvcc, and in TileLang."""

from __future__ import annotations

import zlib

from tilecore_cuda.c_types import C_INTEGERS, SHORTHANDS

_INTEGERS = [
    *(
        f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
        f"namespace std {{ using ::int{bits}_t; using ::uint{bits}_t; }}\n"
        f"#define INT{bits}_MAX {2 ** (bits - 1) - 1}\n#define INT{bits}_MIN (-INT{bits}_MAX - 1)\n"
        f"#define UINT{bits}_MAX {2**bits - 1}{'u' if bits >= 32 else ''}"
        for bits, kind in C_INTEGERS.items()
    ),
    "typedef int64_t intptr_t; typedef uint64_t uintptr_t; namespace std { using ::intptr_t; using ::uintptr_t; }",
]


def _macros(**values: str) -> list[str]:
    return [f"#ifndef {name}\n#define {name} {value}\n#endif" for name, value in values.items()]


def _in_std(names: str) -> list[str]:
    return ["namespace std {", *(f"using ::{name};" for name in names.split()), "}"]


_MATH = [
    *_macros(INFINITY="__int_as_float(0x7f800000)", NAN="__int_as_float(0x7fffffff)", HUGE_VALF="INFINITY"),
    *_macros(M_PI="3.14159265358979323846", M_E="2.71828182845904523536", M_LN2="0.69314718055994530942"),
    *_macros(M_LOG2E="1.44269504088896340736", M_SQRT2="1.41421356237309504880", M_SQRT1_2="0.70710678118654752440"),
    *_macros(M_2_SQRTPI="1.12837916709551257390"),
    *_in_std(
        "abs fabs sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh "
        "tanh erf erfc floor ceil trunc round rint nearbyint fmod fmin fmax fma copysign ldexp frexp isnan isinf "
        "isfinite signbit"
    ),
]
_FLOAT = [
    *_macros(FLT_MAX="0x1.fffffep127f", FLT_MIN="0x1p-126f", FLT_EPSILON="0x1p-23f"),
    *_macros(DBL_MAX="0x1.fffffffffffffp1023", DBL_MIN="0x1p-1022", DBL_EPSILON="0x1p-52"),
]
_ALGORITHM = """namespace std {
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) { return min(max(x, low), high); }
}"""

#: NVRTC has no library. C's functions are built in, and CUDA's own C++ library can answer to `std`.
_STANDARD: dict[str, list[str]] = {
    **dict.fromkeys(("stdint.h", "cstdint"), _INTEGERS),
    **dict.fromkeys(("math.h", "cmath"), _MATH),
    **{name: _in_std("size_t ptrdiff_t") for name in ("stddef.h", "cstddef")},
    **{name: _in_std("memcpy memset") for name in ("string.h", "cstring")},
    **{name: _in_std("abs") for name in ("stdlib.h", "cstdlib")},
    **{name: [] for name in ("stdio.h", "cstdio", "assert.h", "cassert")},
    **dict.fromkeys(("float.h", "cfloat"), _FLOAT),
    **{name: ["#include <cuda/std/climits>"] for name in ("limits.h", "climits")},
    **{
        name: [f"#include <cuda/std/{name}>", "namespace std { using namespace ::cuda::std; }"]
        for name in ("array", "bit", "functional", "limits", "tuple", "type_traits", "utility")
    },
    "algorithm": [_ALGORITHM],
    # Of the driver's interface, only descriptors reach a kernel.
    "cuda.h": [
        "#include <stdint.h>",
        "typedef struct alignas(64) CUtensorMap_st { uint64_t opaque[16]; } CUtensorMap;",
    ],
}

#: What nvcc takes from the host's compiler.
_BUILT_INS = [
    "#define __asm__ asm\n#define __volatile__ volatile",
    *(
        f"#define __builtin_{name}{suffix}(x) {value.format(suffix)}"
        for name, value in {
            "clz": "__clz{}(x)",
            "ctz": "(__ffs{}(x) - 1)",
            "ffs": "__ffs{}(x)",
            "popcount": "__popc{}(x)",
            "parity": "(__popc{}(x) & 1)",
        }.items()
        for suffix in ("", "ll")
    ),
    *(f"#define __builtin_{name} {name}" for name in ("memcpy", "memset", "fabs", "fabsf", "sqrtf", "fma", "fmaf")),
    "#define __builtin_trap __trap",
    *(f"#define __builtin_{name}() __int_as_float(0x7f800000)" for name in ("inff", "huge_valf")),
    *(f"#define __builtin_{name}() ((double)__builtin_inff())" for name in ("inf", "huge_val")),
    "#define __builtin_nanf(tag) __int_as_float(0x7fc00000)",
    "#define __builtin_bswap16(x) ((unsigned short)__byte_perm(x, 0, 0x4401))",
    "#define __builtin_bswap32(x) __byte_perm(x, 0, 0x0123)",
    "inline unsigned long long tilecore_bswap64(unsigned long long x) {",
    "  return (unsigned long long)__builtin_bswap32(x) << 32 | __builtin_bswap32(x >> 32);\n}",
    "#define __builtin_bswap64 tilecore_bswap64",
]
BUILT_INS = "tilecore_built_ins.h"

#: The basics of TileLang's headers. Their GEMMs, copies and barriers belong to its compiler, and are left out.
_INCLUDES = """#include <stdint.h>
#include <math.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <math_constants.h>"""
_HELPERS = """#define TL_DEVICE_NOINLINE __device__ __noinline__
using fp8_e4_t = __nv_fp8_e4m3; using fp8_e5_t = __nv_fp8_e5m2;
TL_DEVICE uint smem_ptr_to_uint(const void* place) { return __cvta_generic_to_shared(place); }
TL_DEVICE uint cast_smem_ptr_to_int(const void* place) { return smem_ptr_to_uint(place); }
TL_DEVICE uint __pack_half2(half_t low, half_t high) {
  return __half_as_ushort(low) | (uint)__half_as_ushort(high) << 16;
}
TL_DEVICE uint __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) {
  return __bfloat16_as_ushort(low) | (uint)__bfloat16_as_ushort(high) << 16;
}
TL_DEVICE uint __pack_half2(bfloat16_t low, bfloat16_t high) { return __pack_nv_bfloat162(low, high); }"""
_TILELANG = [_INCLUDES, *SHORTHANDS.values(), _HELPERS]
_TILELANG_NAMES = ("copy", "cuda_fp8", "debug", "gemm", "ldsm", "math", "reduce", "threadblock_swizzle")

#: TileLang's two `wgmma` templates, as calls of CuTe's instructions. A program that uses them uses CuTe as well.
_WGMMA = """#include <tl_templates/cuda/common.h>
#include <cute/tensor.hpp>
#include <cute/arch/mma_sm90.hpp>
namespace tl {
enum class DataType { kInt8, kUInt8, kInt32, kFloat8_e4m3, kFloat8_e5m2, kFloat16, kBFloat16, kFloat32,
                      kTensorFloat32 };
namespace wgmma_detail {
template <DataType kind> using Element = cute::tuple_element_t<int(kind), cute::tuple<
    int8_t, uint8_t, int32_t, cute::float_e4m3_t, cute::float_e5m2_t, cute::half_t, cute::bfloat16_t, float,
    cute::tfloat32_t>>;
template <bool transposed> constexpr auto major = transposed ? cute::GMMA::Major::MN : cute::GMMA::Major::K;
template <class Op, size_t... I, class... Operands>
TL_DEVICE void apply(cute::index_sequence<I...>, uint32_t* sums, bool accumulates, Operands... operands) {
  auto* typed = reinterpret_cast<decltype(+cute::declval<typename Op::CRegisters&>())>(sums);
  Op::fma(operands..., typed[I]..., accumulates ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
}
template <class Op> using Sums = cute::make_index_sequence<sizeof(typename Op::CRegisters) / 4>;
}
#define TILECORE_WGMMA(form, first, ...) \\
  template <DataType A, DataType B, DataType C, int M, int N, int K, bool flipA, bool flipB> \\
  TL_DEVICE void wgmma_##form(first, uint64_t b, uint32_t* c, bool accumulates) { \\
    using namespace wgmma_detail; \\
    static_assert(M == 64 && K * sizeof(Element<A>) == 32, "wgmma has no such shape"); \\
    using Op = decltype(cute::GMMA::form##_op_selector<Element<A>, Element<B>, Element<C>, \\
                        cute::Shape<cute::Int<M>, cute::Int<N>, cute::Int<K>>, major<flipA>, major<flipB>>()); \\
    static_assert(sizeof(typename Op::CRegisters) * 2 == N * sizeof(Element<C>), "CuTe has no wgmma of this width"); \\
    apply<Op>(Sums<Op>{}, c, accumulates, __VA_ARGS__, b); \\
  }
TILECORE_WGMMA(ss, uint64_t a, a)
TILECORE_WGMMA(rs, const uint32_t* a, a[0], a[1], a[2], a[3])
}"""


def _guarded(lines: list[str]) -> str:
    """A header that may be included twice, under any of its names."""
    text = "\n".join(lines)
    guard = f"TILECORE_{zlib.crc32(text.encode()):08X}"
    return f"#ifndef {guard}\n#define {guard}\n{text}\n#endif\n"


#: By name, the headers that each compiler is given.
FOR_NVCC = {f"tl_templates/cuda/{name}.h": _guarded(_TILELANG) for name in ("common", *_TILELANG_NAMES)}
FOR_NVCC["tl_templates/cuda/instruction/wgmma.h"] = _guarded([_WGMMA])
FOR_NVRTC = FOR_NVCC | {name: _guarded(lines) for name, lines in (_STANDARD | {BUILT_INS: _BUILT_INS}).items()}
