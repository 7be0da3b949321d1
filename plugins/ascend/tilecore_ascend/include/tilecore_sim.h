// The prelude's other half, for Huawei's CPU simulation.
//
// Every instruction, flag and barrier is written to a trace, which order.py checks afterwards. Huawei's code
// computes the results, except at the five places marked below, where it departs from the A2/A3 headers.
#pragma once

namespace tc::sim {
using Bytes = const volatile void *;

extern thread_local int line;  // of the kernel's text
extern thread_local int core;  // 0 is the cube core; 1 and 2 are the vector cores

void issue(int pipe);
void touch(Bytes first, int64_t bytes, bool write);
void touch_scalar(Bytes first, int64_t bytes, bool write);
void check_alignment(Bytes tile);
void flag(const char *action, int source, int target, int event);
void barrier(int pipe);
void signal(int pipe, int event);
void wait(int event);
[[noreturn]] void fail(const char *message);
void launch(uint32_t cores, void (*kernel)(void *), void *closure);

// An instruction within the prelude counts as part of the kernel's line before it.
inline void at(int number, int depth) {
  if (depth == 0) line = number;
}

template <class T> void use(T &operand, bool write) {
  if constexpr (pto::is_global_data_v<T>) {
    int64_t span = (operand.GetShape(3) - 1) * operand.GetStride(3) + operand.GetShape(4);
    touch(operand.data(), span * sizeof(typename T::DType), write);
  } else if constexpr (pto::is_tile_data_v<T>) {
    unsigned rows = operand.GetValidRow(), cols = operand.GetValidCol();
    if (rows < 1 || rows > T::Rows || cols < 1 || cols > T::Cols) fail("a tile is empty, or fuller than its capacity");
    check_alignment(operand.data());
    touch(operand.data(), (pto::GetTileElementOffset<T>(rows - 1, cols - 1) + 1) * sizeof(typename T::DType), write);
  }
}

template <class Dst, class... Sources> void record(int pipe, Dst &dst, Sources &&...sources) {
  issue(pipe);
  (use(sources, false), ...);
  use(dst, true);
}

template <class... Operands> void record_with_scratch(int pipe, Operands &...operands) {
  record(pipe, operands...);
  use((operands, ...), true);
}

// 1. Huawei's load clears the whole tile. The chip writes only the valid rows, each to the end of a block.
template <class Tile, class Window> void load(Tile &tile, Window &window) {
  auto *memory = tile.data();
  std::vector<char> loaded(Tile::Numel * sizeof *memory);
  tile.data() = (typename Tile::DType *)loaded.data();
  pto::TLOAD(tile, window);
  for (unsigned r = 0; r < tile.GetValidRow(); ++r)
    for (unsigned c = 0; c < tile.GetValidCol() || c * sizeof *memory % 32; ++c) {
      size_t i = pto::GetTileElementOffset<Tile>(r, c);
      memory[i] = tile.data()[i];
    }
  tile.data() = memory;
}

// 2 and 3. Huawei's store neither adds nor converts.
template <bool Add, class Window, class Tile> void store(Window &window, Tile &tile) {
  using T = typename Window::DType;
  if constexpr (!Add && std::is_same_v<T, typename Tile::DType>) {
    pto::TSTORE(window, tile);
  } else {
    for (unsigned r = 0; r < tile.GetValidRow(); ++r)
      for (unsigned c = 0; c < tile.GetValidCol(); ++c) {
        T &element = window.data()[r * window.GetStride(3) + c];
        T value = T(tile.data()[pto::GetTileElementOffset<Tile>(r, c)]);
        element = Add ? T(element + value) : value;
      }
  }
}

// 4. Huawei's comparisons do not lay their masks out as its own TSEL reads them.
template <class Mask, class Tile, class Other> void compare(Mask &mask, Tile &left, Other &&right, pto::CmpMode mode) {
  for (unsigned r = 0; r < left.GetValidRow(); ++r)
    for (unsigned c = 0; c < left.GetValidCol(); ++c) {
      typename Tile::DType a = left.data()[r * Tile::Cols + c], b;
      if constexpr (pto::is_tile_data_v<std::decay_t<Other>>) b = right.data()[r * Tile::Cols + c];
      else b = right;
      using enum pto::CmpMode;
      bool holds = mode == EQ ? a == b : mode == LT ? a < b : mode == LE ? a <= b : mode == GT ? a > b : a >= b;
      uint8_t &bits = mask.data()[r * Mask::Cols + c / 8];
      bits = (c % 8 ? bits : 0) | holds << c % 8;
    }
}

// 5. Huawei's absolute value keeps the sign of a zero.
template <class Tile> void absolute(Tile &dst, Tile &src) { pto::TABS(dst, src), pto::TADDS(dst, dst, 0); }
}  // namespace tc::sim

namespace tc {
inline int32_t find_flags(uint64_t *) { return 0; }
inline void begin(uint64_t) {}
inline bool on_cube() { return sim::core == 0; }
inline bool on_vector() { return sim::core != 0; }
template <int Pipe> void signal_core(int event, int line = __builtin_LINE()) { sim::line = line, sim::signal(Pipe, event); }
inline void wait_core(int event, int line = __builtin_LINE()) { sim::line = line, sim::wait(event); }
template <class T> T *in_ub(uint64_t address) { return (T *)(pto::NPUMemoryModel::Instance().GetUBBase() + address); }
template <class T> T read(T *element) { return sim::touch_scalar(element, sizeof(T), false), *element; }
template <class T> void write(T *element, T value) { sim::touch_scalar(element, sizeof(T), true), *element = value; }
template <class F> void run(uint32_t cores, F kernel) { sim::launch(cores, [](void *f) { (*(F *)f)(); }, &kernel); }
}  // namespace tc

#ifndef EVENT_ID1  // later headers have them
enum { EVENT_ID1 = 1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
#endif

#define TC_HERE tc::sim::at(__LINE__, __INCLUDE_LEVEL__)
#define TC_LAUNCH(kernel, cores, stream, ...) tc::run(cores, [&] { kernel(__VA_ARGS__); })
#define TC_ASSERT(condition, message) ((condition) ? (void)0 : (TC_HERE, tc::sim::fail(message)))
#define TC_USES_BFLOAT16 static_assert(!std::is_same_v<bfloat16_t, half>, "tilecore: no bfloat16");

#undef set_flag
#undef wait_flag
#define set_flag(source, target, event) (TC_HERE, tc::sim::flag("set", source, target, event))
#define wait_flag(source, target, event) (TC_HERE, tc::sim::flag("wait", source, target, event))
#define pipe_barrier(pipe) (TC_HERE, tc::sim::barrier(pipe))

#define TC_ON(pipe, function, ...) (TC_HERE, tc::sim::record(pipe, __VA_ARGS__), function(__VA_ARGS__))
#define TC_SCRATCH(function, ...) (TC_HERE, tc::sim::record_with_scratch(PIPE_V, __VA_ARGS__), function(__VA_ARGS__))
// Older headers simulate only the form that takes no scratch tile.
#define TC_BY_ROWS(function, dst, a, b, scratch) \
  (TC_HERE, tc::sim::record_with_scratch(PIPE_V, dst, a, b, scratch), function(dst, a, b))
#define TC_STORE_PIPE (tc::on_cube() ? PIPE_FIX : PIPE_MTE3)
#define TLOAD(...) TC_ON(PIPE_MTE2, tc::sim::load, __VA_ARGS__)
#define TSTORE(...) TC_ON(TC_STORE_PIPE, tc::sim::store<false>, __VA_ARGS__)
#define TSTORE_ADD(...) TC_ON(TC_STORE_PIPE, tc::sim::store<true>, __VA_ARGS__)
#define TEXPANDS(...) TC_ON(tc::on_cube() ? PIPE_MTE2 : PIPE_V, pto::TEXPANDS, __VA_ARGS__)
#define TEXTRACT(...) TC_ON(PIPE_MTE1, pto::TEXTRACT, __VA_ARGS__)
#define TMATMUL(...) TC_ON(PIPE_M, pto::TMATMUL, __VA_ARGS__)
#define TMATMUL_ACC(...) TC_ON(PIPE_M, pto::TMATMUL_ACC, __VA_ARGS__)
#define TCMP(...) TC_ON(PIPE_V, tc::sim::compare, __VA_ARGS__)
#define TCMPS(...) TC_ON(PIPE_V, tc::sim::compare, __VA_ARGS__)
#define TSEL(...) TC_SCRATCH(pto::TSEL, __VA_ARGS__)
#define TROWSUM(...) TC_SCRATCH(pto::TROWSUM, __VA_ARGS__)
#define TROWMAX(...) TC_SCRATCH(pto::TROWMAX, __VA_ARGS__)
#define TROWMIN(...) TC_SCRATCH(pto::TROWMIN, __VA_ARGS__)
#define TADD(...) TC_ON(PIPE_V, pto::TADD, __VA_ARGS__)
#define TSUB(...) TC_ON(PIPE_V, pto::TSUB, __VA_ARGS__)
#define TMUL(...) TC_ON(PIPE_V, pto::TMUL, __VA_ARGS__)
#define TDIV(...) TC_ON(PIPE_V, pto::TDIV, __VA_ARGS__)
#define TMIN(...) TC_ON(PIPE_V, pto::TMIN, __VA_ARGS__)
#define TMAX(...) TC_ON(PIPE_V, pto::TMAX, __VA_ARGS__)
#define TADDS(...) TC_ON(PIPE_V, pto::TADDS, __VA_ARGS__)
#define TMULS(...) TC_ON(PIPE_V, pto::TMULS, __VA_ARGS__)
#define TABS(...) TC_ON(PIPE_V, tc::sim::absolute, __VA_ARGS__)
#define TEXP(...) TC_ON(PIPE_V, pto::TEXP, __VA_ARGS__)
#define TLOG(...) TC_ON(PIPE_V, pto::TLOG, __VA_ARGS__)
#define TSQRT(...) TC_ON(PIPE_V, pto::TSQRT, __VA_ARGS__)
#define TCVT(...) TC_ON(PIPE_V, pto::TCVT, __VA_ARGS__)
#define TROWEXPAND(...) TC_ON(PIPE_V, pto::TROWEXPAND, __VA_ARGS__)
#define TROWEXPANDADD(...) TC_BY_ROWS(pto::TROWEXPANDADD, __VA_ARGS__)
#define TROWEXPANDSUB(...) TC_BY_ROWS(pto::TROWEXPANDSUB, __VA_ARGS__)
#define TROWEXPANDMUL(...) TC_BY_ROWS(pto::TROWEXPANDMUL, __VA_ARGS__)
#define TROWEXPANDDIV(...) TC_BY_ROWS(pto::TROWEXPANDDIV, __VA_ARGS__)
#define TCOLEXPAND(...) TC_ON(PIPE_V, pto::TCOLEXPAND, __VA_ARGS__)
#define TCOLSUM(...) TC_ON(PIPE_V, pto::TCOLSUM, __VA_ARGS__)
#define TCOLMAX(...) TC_ON(PIPE_V, pto::TCOLMAX, __VA_ARGS__)
#define TCOLMIN(...) TC_ON(PIPE_V, pto::TCOLMIN, __VA_ARGS__)
