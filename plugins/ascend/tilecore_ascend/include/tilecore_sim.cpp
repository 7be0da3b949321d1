// The program around a simulated kernel:  program MEMORY TRACE CORES WORD...
//
// MEMORY is a file that holds every tensor. A WORD is an argument's bits, or "@" and an offset into that file.
// Each line of TRACE is "core pipe line action operands", in an order that the flags allow.
#include "tilecore_pto.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <semaphore>
#include <thread>

extern "C" int32_t tc_launch(void *stream, uint32_t cores, const uint64_t *words);

namespace tc::sim {
thread_local int line, core;

namespace {
struct Memory {
  const char *name;
  char *first;
  int64_t bytes;
};
struct Span {
  char *low = nullptr, *high = nullptr;
};

const char *const PIPES[] = {"S", "V", "MTE1", "MTE2", "MTE3", "M", "ALL", "FIX"};
FILE *trace;
Memory global;
thread_local std::vector<Memory> memories;
thread_local std::vector<Span> scalar_spans[2];  // read and written since the trace's last line

// The three cores take turns, each running until it must wait for another.
std::binary_semaphore turn[3] = {std::binary_semaphore(0), std::binary_semaphore(0), std::binary_semaphore(0)};
bool finished[3];
int idle_turns;
std::map<int, int> signals[3][3];  // [to][from][event]

void pass_turn() {
  for (int step = 1; step <= 3; ++step)
    if (int next = (core + step) % 3; !finished[next]) return turn[next].release();
}

void flush_scalars() {
  for (bool write : {false, true}) {
    for (Span span : scalar_spans[write]) {
      fprintf(trace, "%d S %d issue\n", core, line);
      touch(span.low, span.high - span.low, write);
    }
    scalar_spans[write].clear();
  }
}

void note(int pipe, const char *action) {
  flush_scalars();
  fprintf(trace, "%d %s %d %s", core, PIPES[pipe], line, action);
}

const Memory &memory_of(char *first, int64_t bytes) {
  for (const Memory &memory : memories)
    if (memory.first <= first && first + bytes <= memory.first + memory.bytes) return memory;
  fail("an access lies outside memory");
}

void run_core(int which, uint32_t index, void (*kernel)(void *), void *closure) {
  core = which;
  turn[core].acquire();
  pto::cpu_sim::set_execution_context(index, core == 2, 2);
  auto &model = pto::NPUMemoryModel::Instance();
  memories = {{"UB", model.GetUBBase(), 192 << 10},  {"L1", model.GetL1Base(), 512 << 10},
              {"L0A", model.GetL0ABase(), 64 << 10}, {"L0B", model.GetL0BBase(), 64 << 10},
              {"L0C", model.GetL0CBase(), 128 << 10}};
  for (const Memory &memory : memories) memset(memory.first, 0xff, memory.bytes);  // NaN, until it is written
  memories.push_back(global);
  kernel(closure);
  flush_scalars();
  finished[core] = true;
  idle_turns = 0;
  pass_turn();
}
}  // namespace

void issue(int pipe) { note(pipe, "issue\n"); }

void touch(Bytes first, int64_t bytes, bool write) {
  const Memory &memory = memory_of((char *)first, bytes);
  long long low = (char *)first - memory.first;
  fprintf(trace, "%d - %d %s %s %lld %lld\n", core, line, write ? "write" : "read", memory.name, low, low + bytes);
}

void touch_scalar(Bytes element, int64_t bytes, bool write) {
  char *first = (char *)element;
  memory_of(first, bytes);
  auto &spans = scalar_spans[write];
  for (size_t i = spans.size(); i-- > 0 && spans.size() - i <= 8;)
    if (spans[i].low <= first && first <= spans[i].high) return void(spans[i].high = std::max(spans[i].high, first + bytes));
  spans.push_back({first, first + bytes});
}

void check_alignment(Bytes tile) {
  if (((char *)tile - memory_of((char *)tile, 1).first) % 32) fail("a tile does not start on a multiple of 32 bytes");
}

void flag(const char *action, int source, int target, int event) {
  note(source, action);
  fprintf(trace, " %s %d\n", PIPES[target], event);
}

void barrier(int pipe) { note(pipe, "barrier\n"); }

void signal(int pipe, int event) {
  note(pipe, "signal");
  fprintf(trace, " %d\n", event);
  for (int other = 0; other < 3; ++other)
    if ((other == 0) != (core == 0)) ++signals[other][core][event];
  idle_turns = 0;
}

void wait(int event) {
  flush_scalars();
  for (int other = 0; other < 3; ++other) {
    if ((other == 0) == (core == 0)) continue;
    while (signals[core][other][event] == 0) {
      if (++idle_turns > 3) fail("deadlock: a core waits for a flag that no other will set");
      pass_turn();
      turn[core].acquire();
    }
    --signals[core][other][event];
  }
  note(PIPE_S, "receive");
  fprintf(trace, " %d\n", event);
}

void fail(const char *message) {
  fprintf(stderr, "tilecore: line %d: %s\n", line, message);
  _exit(1);
}

void launch(uint32_t cores, void (*kernel)(void *), void *closure) {
  for (uint32_t index = 0; index < cores; ++index) {
    std::thread threads[3];
    for (int which = 0; which < 3; ++which) {
      finished[which] = false;
      for (auto &counts : signals[which]) counts.clear();
      threads[which] = std::thread(run_core, which, index, kernel, closure);
    }
    turn[0].release();
    for (auto &thread : threads) thread.join();
    fputs("0 - 0 end\n", trace);
  }
}
}  // namespace tc::sim

void tc_assertion_failed(const char *condition) {
  // The simulation refuses to divide by zero. The chip gives an infinity, and kernels rely on that.
  if (!strstr(condition, "Divider cannot be equal to zero")) tc::sim::fail(condition);
}

int main(int count, char **arguments) {
  using namespace tc::sim;
  int file = open(arguments[1], O_RDWR);
  int64_t bytes = lseek(file, 0, SEEK_END);
  global = {"global", (char *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), bytes};
  trace = fopen(arguments[2], "w");
  if (global.first == MAP_FAILED || !trace) fail("cannot open the simulation's files");
  std::vector<uint64_t> words;
  for (int i = 4; i < count; ++i) {
    bool address = arguments[i][0] == '@';
    words.push_back(strtoull(arguments[i] + address, nullptr, 10) + (address ? uint64_t(global.first) : 0));
  }
  tc_launch(nullptr, atoi(arguments[3]), words.data());
  if (fclose(trace)) fail("cannot write the simulation's trace");
}
