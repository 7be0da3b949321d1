"""The C++ that generated kernels lean on. A module gets only the definitions that it mentions.

Floats narrower than 32 bits are held as their bits, in unsigned integers, and are reached only by helpers.
"""

from __future__ import annotations

import re

_TYPES = r"""
using i8 = signed char;
using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f16 = unsigned short;
using bf16 = unsigned short;
using e4m3 = unsigned char;
using e5m2 = unsigned char;
using e8m0 = unsigned char;
using e2m1 = unsigned char;
struct alignas(64) TensorMap { u64 opaque[16]; };
"""

_FUNCTIONS = r"""
DEVICE int wrap_add(int a, int b) { return (u32)a + (u32)b; }
DEVICE i64 wrap_add(i64 a, i64 b) { return (u64)a + (u64)b; }

DEVICE int wrap_sub(int a, int b) { return (u32)a - (u32)b; }
DEVICE i64 wrap_sub(i64 a, i64 b) { return (u64)a - (u64)b; }

DEVICE int wrap_mul(int a, int b) { return (u32)a * (u32)b; }
DEVICE i64 wrap_mul(i64 a, i64 b) { return (u64)a * (u64)b; }

DEVICE int negate(int x) { asm("not.b32 %0, %0; add.s32 %0, %0, 1;" : "+r"(x)); return x; }
DEVICE i64 negate(i64 x) { asm("not.b64 %0, %0; add.s64 %0, %0, 1;" : "+l"(x)); return x; }

DEVICE int at_least_zero(int x) {
  asm("{ .reg .s32 sign; shr.s32 sign, %0, 31; not.b32 sign, sign; and.b32 %0, %0, sign; }" : "+r"(x)); return x;
}

struct alignas(4) SharedBase {
  u32 address;
  __device__ SharedBase(const void* start) : address(__cvta_generic_to_shared(start)) {
    asm volatile("" : "+r"(address));
  }
  __device__ ~SharedBase() { asm volatile("" : : "r"(address)); }
};

template <class T> DEVICE T wrap_abs(T a) { return a < 0 ? wrap_sub(T(0), a) : a; }

template <class T> DEVICE T or_one(T a) { return a ? a : T(1); }

template <class T> DEVICE T floordiv(T a, T b) { return a / b - (a % b != 0 && (a % b ^ b) < 0); }

template <class T> DEVICE T floormod(T a, T b) { T r = a % b; return r != 0 && (r ^ b) < 0 ? r + b : r; }

DEVICE i8 wrap_int4(int x) { return ((x & 15) ^ 8) - 8; }

DEVICE float from_f16(f16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }

DEVICE f16 to_f16(float x) { f16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }

DEVICE f16 double_to_f16(double x) { f16 r; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(r) : "d"(x)); return r; }

DEVICE u32 pack_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 r; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r;
#else
  return to_f16(low) | (u32)to_f16(high) << 16;
#endif
}

DEVICE float from_bf16(bf16 x) { return __uint_as_float((u32)x << 16); }

DEVICE bf16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  bf16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r;
#else
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

DEVICE u32 pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r;
#else
  return to_bf16(low) | (u32)to_bf16(high) << 16;
#endif
}

// An inexact value, cut short with its last bit set, rounds to a narrower type as the exact one would.
template <class T> DEVICE float round_to_odd(T exact, float truncated) {
  return __uint_as_float(__float_as_uint(truncated) | ((T)truncated != exact));
}

DEVICE float fma_to_odd(float a, float b, float c) {
  const float below = __fmaf_rd(a, b, c);
  return __float_as_uint(below) & 1 ? below : __fmaf_ru(a, b, c);
}

// Round to a float of `M` fraction bits, saturating at `largest`. The sum leaves the result in its low bits.
template <int M, int BIAS, int SIGN> DEVICE u8 to_minifloat(float x, float largest, u8 not_a_number) {
  const float size = fminf(fabsf(x), largest);
  const u32 exponent = max(__float_as_uint(size) >> 23, 128u - BIAS), anchor = (exponent + 23 - M) << 23;
  const u32 steps = __float_as_uint(__fadd_rn(size, __uint_as_float(anchor))) - anchor;
  return x != x ? not_a_number : (steps + ((exponent + BIAS - 128) << M)) | __float_as_uint(x) >> 31 << SIGN;
}

DEVICE u16 pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 r; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high)); return r;
#else
  return to_minifloat<3, 7, 7>(low, 448.f, 0x7f) | to_minifloat<3, 7, 7>(high, 448.f, 0x7f) << 8;
#endif
}

DEVICE e4m3 to_e4m3(float x) { return pack_e4m3(x, 0.f); }

DEVICE float from_e4m3(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  u32 r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"((u16)x)); return from_f16(r);
#else
  return from_f16((x & 0x7f) == 0x7f ? 0x7fff : (x & 0x80) << 8 | (x & 0x7f) << 7) * 256.f;
#endif
}

DEVICE u16 pack_e5m2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 r; asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high)); return r;
#else
  return to_minifloat<2, 15, 7>(low, 57344.f, 0x7f) | to_minifloat<2, 15, 7>(high, 57344.f, 0x7f) << 8;
#endif
}

DEVICE e5m2 to_e5m2(float x) { return pack_e5m2(x, 0.f); }

DEVICE float from_e5m2(e5m2 x) { return from_f16(x << 8); }

DEVICE e8m0 to_e8m0(float x) {
  const u32 bits = __float_as_uint(x);
  return bits - 1 >= 0x7f800000 ? 255 : bits <= 0x400000 ? 0 : min((bits + 0x400000) >> 23, 254u);
}

DEVICE float from_e8m0(e8m0 x) { return __uint_as_float(x == 0 ? 0x400000 : x == 255 ? 0x7fffffff : x << 23); }

DEVICE u16 pack_e8m0(float low, float high) { return to_e8m0(low) | to_e8m0(high) << 8; }

DEVICE e2m1 to_e2m1(float x) { return to_minifloat<1, 1, 3>(x, 6.f, 8); }

DEVICE float from_e2m1(e2m1 x) { return from_f16((x & 8) << 12 | (x & 7) << 9) * 16384.f; }

DEVICE u8 pack_e2m1(float low, float high) { return to_e2m1(low) | to_e2m1(high) << 4; }

DEVICE float nan_minf(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }

DEVICE float nan_maxf(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }

DEVICE double nan_min(double a, double b) { return a != a || a < b ? a : b; }

DEVICE double nan_max(double a, double b) { return a != a || a > b ? a : b; }

template <class I> DEVICE u8 load_nibble(const u8* bytes, I at) { return bytes[at >> 1] >> (at & 1) * 4 & 15; }

template <class I> DEVICE void store_nibble(u8* bytes, I at, u8 value) {
  bytes[at >> 1] = (bytes[at >> 1] & 0xf0 >> (at & 1) * 4) | (value & 15) << (at & 1) * 4;
}

// Another thread may be writing the other half of the byte, or the same value to this half.
template <class I> DEVICE void store_nibble_atomically(u8* bytes, I at, u8 value) {
  const u32 offset = (u64)(bytes + (at >> 1)) & 3, shift = offset * 8 + (at & 1) * 4;
  u32* const word = (u32*)(bytes + (at >> 1) - offset);
  atomicAnd(word, ~((~value & 15u) << shift));
  atomicOr(word, (value & 15u) << shift);
}

// Replace `BITS` bits of memory by a function of them, indivisibly, and return the old ones.
template <class Word, int BITS, class F> DEVICE Word atomic_update(u8* place, int bit, F change) {
  const u32 offset = (u64)place % sizeof(Word), shift = offset * 8 + bit;
  const Word mask = ~Word(0) >> (8 * sizeof(Word) - BITS);
  Word* const word = (Word*)(place - offset);
  for (Word seen = *(volatile Word*)word;;) {
    const Word old = seen >> shift & mask, wanted = seen ^ (old ^ (change(old) & mask)) << shift;
    const Word found = wanted == seen ? seen : atomicCAS(word, seen, wanted);
    if (found == seen) return old;
    seen = found;
  }
}

// Blocks have one axis, but ptxas does not know that.
DEVICE void end_basic_block() { if (blockDim.z > 1) __trap(); }

// The same value, made by an instruction that ptxas keeps.
DEVICE float copy_of(float x) { asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(x)); return x; }

// An element, from a copy of its word that ptxas keeps.
DEVICE u16 half_of_copy(const void* halves, int index) {
  u32 word = ((const u32*)halves)[index >> 1];
  asm("xor.b32 %0, %0, %1;" : "+r"(word) : "r"(blockDim.y - 1));
  return word >> (index & 1) * 16;
}

// Some registers, which ptxas cannot tell to be constants.
template <int N> struct alignas(4) Opaque {
  u32 words[N];
  __device__ Opaque(const u32* x) {
    #pragma unroll
    for (int i = 0; i < N; ++i) words[i] = x[i] ^ (blockDim.y - 1);
  }
  __device__ operator u32*() { return words; }
};

// NVVM splits some plain vector stores into words.
DEVICE void store_uint4(uint4* place, uint4 x) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(__cvta_generic_to_global(place)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

DEVICE void store_uint2(uint2* place, uint2 x) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};"
               :: "l"(__cvta_generic_to_global(place)), "r"(x.x), "r"(x.y) : "memory");
}

DEVICE u8 load_u8_if(bool guard, const u8* place) {
  u16 x = 0;
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u8 %0, [%1]; }" : "+h"(x) : "l"(place), "r"((int)guard));
  return x;
}

DEVICE u16 load_u16_if(bool guard, const u16* place) {
  u16 x = 0;
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u16 %0, [%1]; }" : "+h"(x) : "l"(place), "r"((int)guard));
  return x;
}

DEVICE u32 load_u32_if(bool guard, const u32* place) {
  u32 x = 0;
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u32 %0, [%1]; }" : "+r"(x) : "l"(place), "r"((int)guard));
  return x;
}

DEVICE uint2 load_uint2_if(bool guard, const uint2* place) {
  uint2 x{};
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2]; }"
      : "+r"(x.x), "+r"(x.y) : "l"(place), "r"((int)guard));
  return x;
}

DEVICE uint4 load_uint4_if(bool guard, const uint4* place) {
  uint4 x{};
  asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w) : "l"(place), "r"((int)guard));
  return x;
}

DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               :: "r"(barrier), "r"(parity) : "memory");
#else
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }"
               :: "r"(barrier), "r"(parity) : "memory");
#endif
}

// True in one of the mask's lanes.
DEVICE bool elect(u32 lanes) {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen) : "r"(lanes));
  return chosen;
}

// Traps after some seconds, where a wait that never ends would hang the device. `__brkpt` is the same instruction as
// `__trap`, but no dead end to ptxas. Around those, it can leave a warp diverged at a later barrier.
DEVICE void mbarrier_wait_or_trap(u32 barrier, u32 parity) {
  const i64 start = clock64();
  for (u32 done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    if (clock64() - start > 4000000000LL) __brkpt();
  }
}

// The driver gives a cooperative launch a counter. The blocks' shares sum to 2^31, and so flip its top bit.
DEVICE void grid_sync() {
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    u32* const counter = (u32*)((u64)high << 32 | low) + 1;
    const u32 others = gridDim.x * gridDim.y * gridDim.z - 1;
    __threadfence();
    const u32 before = atomicAdd(counter, blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000 - others);
    while ((int)(before ^ *(volatile u32*)counter) >= 0) {}
    __threadfence();
  }
  __syncthreads();
}

// The low word of a wgmma descriptor: the address and the leading offset, both in units of 16 bytes.
DEVICE u32 descriptor(u32 address, u32 leading) { return (address & 0x3ffff) >> 4 | leading >> 4 << 16; }

template <int N, class T> DEVICE void pin_words(T* words) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(words[i]) :: "memory");
}

template <int N> DEVICE void pin_floats(float* values) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i]) :: "memory");
}
"""

_WORD = re.compile(r"[A-Za-z_]\w*")
_DEFINED = re.compile(r"using (\w+)|struct \S+ (\w+)|DEVICE \w+ (\w+)")


def _name_of(definition: str) -> str:
    found = _DEFINED.search(definition)
    assert found and found.lastindex
    return found[found.lastindex]


_FIXED = {_name_of(text): text for text in (*_TYPES.strip().split("\n"), *_FUNCTIONS.strip().split("\n\n"))}


class Library:
    """The fixed definitions, and those that one module adds. Each may mention only earlier ones."""

    def __init__(self) -> None:
        self._definitions = dict(_FIXED)

    def define(self, definition: str) -> str:
        """Add a function, and return its name."""
        name = _name_of(definition)
        self._definitions.setdefault(name, definition)
        return name

    def needed_by(self, code: str) -> list[str]:
        """The definitions that the code mentions, with those that they mention, in order."""
        mentioned, found = set(_WORD.findall(code)), []
        for name, definition in reversed(self._definitions.items()):
            if name in mentioned:
                mentioned.update(_WORD.findall(definition))
                found.append(definition)
        return found[::-1]
