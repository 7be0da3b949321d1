// The prelude of every generated kernel. One text serves Bisheng, the simulation and the header check.
#ifndef TILECORE_PTO_H
#define TILECORE_PTO_H
#include <cstdint>
#include <type_traits>

#if defined(__CPU_SIM) && !defined(__clang__) && __GNUC__ < 13
#define TCOLREDUCEIDX_CPU_HPP  // GCC 12 rejects this header of the simulation, and no kernel needs it
#endif
#include <pto/pto-inst.hpp>

// Bisheng compiles a file once for the host and once for each kind of core.
#if defined(__CPU_SIM) || defined(__DAV_CUBE__)
#define TC_CUBE 1
#endif
#if defined(__CPU_SIM) || defined(__DAV_VEC__)
#define TC_VECTOR 1
#endif
#define TC_INLINE AICORE inline

// What differs between the chip and the simulation.
#if defined(__CPU_SIM)
#include "tilecore_sim.h"
#else
extern "C" int32_t rtGetC2cCtrlAddr(uint64_t *address, uint32_t *length);
#ifndef TC_LAUNCH
#define TC_LAUNCH(kernel, cores, stream, ...) kernel<<<cores, nullptr, stream>>>(__VA_ARGS__)
#endif
#define TC_ASSERT(condition, message) ((condition) ? (void)0 : (void)trap())
#define TC_USES_BFLOAT16
// Older headers have only this form for the chip. Summing in order leaves the third tile, the scratch, alone.
#define TCOLSUM(sums, rows) pto::TCOLSUM(sums, rows, rows, false)

namespace tc {
inline int32_t find_flags(uint64_t *address) {
  uint32_t length = 0;
  return rtGetC2cCtrlAddr(address, &length);
}
#if TC_CUBE || TC_VECTOR
TC_INLINE bool on_cube() { return true; }
TC_INLINE bool on_vector() { return true; }
// Mode 2: the cube core signals both of its vector cores, and waits for both.
template <pipe_t Pipe> TC_INLINE void signal_core(int event) { ffts_cross_core_sync(Pipe, pto::getFFTSMsg(2, event)); }
TC_INLINE void wait_core(int event) { wait_flag_dev(event); }
// A core's registers hold whatever the last kernel left in them.
TC_INLINE void begin(uint64_t flags) {
  set_ffts_base_addr(flags);
  set_atomic_none();
  set_mask_norm();
#if TC_CUBE
  set_l1_3d_size(uint64_t(0));
  set_padding(uint64_t(0));
#endif
#if TC_VECTOR
  set_vector_mask(-1, -1);
#endif
}
template <class T> TC_INLINE __ubuf__ T *in_ub(uint64_t address) { return (__ubuf__ T *)address; }
template <class T> TC_INLINE T read(__ubuf__ T *element) { return *element; }
template <class T> TC_INLINE void write(__ubuf__ T *element, T value) { *element = value; }
#endif
}  // namespace tc
#define TSTORE_ADD(to, from) pto::TSTORE<std::remove_reference_t<decltype(from)>, decltype(to), pto::AtomicType::AtomicAdd>(to, from)
#endif

namespace tc {
// An argument, from the low bytes of the word that the runtime passes for it.
template <class T> inline T argument(const uint64_t &word) {
  T value;
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}
}  // namespace tc

#if TC_CUBE || TC_VECTOR
using namespace pto;

namespace tc {
// Operands. Valid extents are always given at run time. A load pads each row with zeros to a whole block.

template <class T, int R, int C>
using Rows = Tile<TileType::Vec, T, R, C, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::NoneBox, 512, PadValue::Zero>;
template <class T, int R, int C> using Column = Tile<TileType::Vec, T, R, C, BLayout::ColMajor, DYNAMIC, DYNAMIC>;
template <class T, int R, int C>
using Matrix = Tile<TileType::Mat, T, R, C, BLayout::ColMajor, DYNAMIC, DYNAMIC, SLayout::RowMajor, 512>;
template <class T, int R, int C>
using Transposed = Tile<TileType::Mat, T, R, C, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::ColMajor, 512>;
template <class T, int R, int C> using Left = TileLeft<T, R, C, DYNAMIC, DYNAMIC>;
template <class T, int R, int C> using Right = TileRight<T, R, C, DYNAMIC, DYNAMIC>;
template <class T, int R, int C> using Sum = TileAcc<T, R, C, DYNAMIC, DYNAMIC>;
template <class T> using Window = GlobalTensor<T, Shape<1, 1, 1, DYNAMIC, DYNAMIC>, Stride<1, 1, 1, DYNAMIC, 1>>;

template <class Kind, uint64_t Address> TC_INLINE Kind tile(int rows, int cols) {
  Kind result(rows, cols);
  result.SetKAligned(false);
  TASSIGN<Address>(result);
  return result;
}

template <class Kind> TC_INLINE Kind tile(uint64_t address, int rows, int cols) {
  Kind result(rows, cols);
  TASSIGN(result, address);
  return result;
}

template <class T> TC_INLINE Window<T> window(__gm__ T *first, int rows, int cols, int64_t stride) {
  return Window<T>(first, Shape<1, 1, 1, DYNAMIC, DYNAMIC>(rows, cols), Stride<1, 1, 1, DYNAMIC, 1>(stride));
}

// Scalars. The scalar unit has no 16-bit float arithmetic, so such a value is held as a float.

template <class To, class From> TC_INLINE To bit_cast(From value) {
  union {
    From from;
    To to;
  } both = {value};
  return both.to;
}

TC_INLINE float from_half(half value) { return (float)value; }
TC_INLINE half to_half(float value) { return (half)value; }
TC_INLINE float from_bfloat(bfloat16_t value) { return bit_cast<float>(uint32_t(bit_cast<uint16_t>(value)) << 16); }
TC_INLINE bfloat16_t to_bfloat(float value) {
  uint32_t bits = bit_cast<uint32_t>(value);
  bits = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return bit_cast<bfloat16_t>(uint16_t(bits >> 16));
}
TC_INLINE float round_half(float value) { return from_half(to_half(value)); }
TC_INLINE float round_bfloat(float value) { return from_bfloat(to_bfloat(value)); }

// Bisheng refuses a conversion between a float and an unsigned type or bool, so those go through a signed type.
template <class T> using Signed = std::conditional_t<std::is_signed_v<T>, T, std::conditional_t<sizeof(T) < 4, int32_t, int64_t>>;
template <class T> TC_INLINE float to_float(T value) {
  if constexpr (std::is_same_v<T, uint64_t>)
    if (value >> 63) return 2.0f * float(int64_t(value >> 1 | (value & 1)));  // the lowest bit still breaks a tie
  return float(Signed<T>(value));
}
template <class T> TC_INLINE T saturate(float value, T low, T high) {
  if (value != value) return 0;
  if (value <= to_float(low)) return low;
  if (value >= to_float(high)) return high;
  if constexpr (std::is_same_v<T, uint64_t>)
    if (value >= 0x1p63f) return T(int64_t(value * 0.5f)) << 1;
  return T(Signed<T>(value));
}
template <class T> TC_INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> TC_INLINE T max(T a, T b) { return a < b ? b : a; }
template <class T> TC_INLINE T abs(T a) { return a < 0 ? T(-a) : a; }
TC_INLINE float abs(float a) { return bit_cast<float>(bit_cast<uint32_t>(a) & 0x7fffffff); }
template <class T> TC_INLINE T truncdiv(T a, T b) { return b == 0 ? 0 : b < 0 && b == T(-1) ? T(-a) : T(a / b); }
template <class T> TC_INLINE T truncmod(T a, T b) { return b == 0 || (b < 0 && b == T(-1)) ? 0 : T(a % b); }
template <class T> TC_INLINE bool rounds_up(T a, T b) { return truncmod(a, b) != 0 && (a < 0) != (b < 0); }
template <class T> TC_INLINE T floordiv(T a, T b) { return truncdiv(a, b) - rounds_up(a, b); }
template <class T> TC_INLINE T floormod(T a, T b) { return truncmod(a, b) + (rounds_up(a, b) ? b : 0); }
template <class T> TC_INLINE T popcount(T a) {
  T count = 0;
  for (std::make_unsigned_t<T> bits = a; bits; bits >>= 1) count += bits & 1;
  return count;
}
template <class T> TC_INLINE T clz(T a) {
  T count = 8 * sizeof(T);
  for (std::make_unsigned_t<T> bits = a; bits; bits >>= 1) --count;
  return count;
}
}  // namespace tc
#endif

#if TC_VECTOR
// Scalar work that needs another pipe goes through one cell of UB, and is over when the call returns.
// That includes every access to a tensor that the launch writes: the scalar unit's own cache is not coherent
// with the other pipes or cores, and writes back whole lines.

#define TC_THROUGH(pipe, instruction)   \
  set_flag(PIPE_S, pipe, EVENT_ID0);    \
  wait_flag(PIPE_S, pipe, EVENT_ID0);   \
  instruction;                          \
  set_flag(pipe, PIPE_S, EVENT_ID0);    \
  wait_flag(pipe, PIPE_S, EVENT_ID0)

namespace tc {
constexpr uint64_t CELL = 184 * 1024 - 256;
template <class T> TC_INLINE Rows<T, 1, 32 / sizeof(T)> cell() { return tile<Rows<T, 1, 32 / sizeof(T)>, CELL>(1, 1); }

template <class T> TC_INLINE T fetch(__gm__ T *element) {
  auto near = cell<T>();
  auto far = window<T>(element, 1, 1, 1);
  TC_THROUGH(PIPE_MTE2, TLOAD(near, far));
  return read(in_ub<T>(CELL));
}

template <bool Add = false, class T> TC_INLINE void send(__gm__ T *element, T value) {
  auto near = cell<T>();
  auto far = window<T>(element, 1, 1, 1);
  write(in_ub<T>(CELL), value);
  if constexpr (Add) {
    TC_THROUGH(PIPE_MTE3, TSTORE_ADD(far, near));
  } else {
    TC_THROUGH(PIPE_MTE3, TSTORE(far, near));
  }
}

template <class T> TC_INLINE void add(__gm__ T *element, T value) { send<true>(element, value); }

#define TC_FUNCTION(name, instruction)                 \
  template <class T> TC_INLINE T name(T value) {       \
    auto near = cell<T>();                             \
    write(in_ub<T>(CELL), value);                      \
    TC_THROUGH(PIPE_V, instruction(near, near));       \
    return read(in_ub<T>(CELL));                       \
  }
TC_FUNCTION(exp, TEXP)
TC_FUNCTION(log, TLOG)
TC_FUNCTION(sqrt, TSQRT)
}  // namespace tc
#endif
#endif  // TILECORE_PTO_H
