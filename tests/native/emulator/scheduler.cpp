// Runs each warp as far ahead of the others as barriers allow, which is what exposes a missing one.
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

dim3 threadIdx, blockIdx;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr unsigned kMostThreads = 1024;

// The compiler's own jumps switch stacks with no system call, and no sanitizer intercepts them.
struct Context {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

void leave_for([[maybe_unused]] const Context& next) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, next.stack, next.stack_bytes);
#endif
}

Context host;

void arrive([[maybe_unused]] bool from_host) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, from_host ? &host.stack : nullptr,
                                  from_host ? &host.stack_bytes : nullptr);
#endif
}

__attribute__((noipa, no_sanitize_address)) void jump(Context& to) {
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noipa, no_sanitize_address)) void switch_to(Context& from, Context& to) {
  leave_for(to);
  if (!__builtin_setjmp(from.registers)) jump(to);
  arrive(&to == &host);
}

// Results alternate between two buffers, since a fast thread may reach the next barrier while a
// slow one has yet to read the last.
struct Barrier {
  unsigned round = 0, arrived = 0;
  uint64_t values[2][32] = {};
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  bool done = true, paused = false;
  const Barrier* waits_at = nullptr;
  unsigned waits_for = 0;

  bool can_run() const { return !done && !paused && !(waits_at && waits_at->round == waits_for); }
};

Fiber fibers[kMostThreads];
Barrier block, warps[kMostThreads / 32];
unsigned thread_count, order_seed;
int launch_count;
std::mt19937 shuffler;
const std::function<void()>* running;

void yield() { switch_to(fibers[threadIdx.x].context, host); }

void arrive_and_wait(Barrier& barrier, unsigned expected) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_at = &barrier, self.waits_for = barrier.round;
  if (++barrier.arrived == expected) barrier.arrived = 0, ++barrier.round;
  yield();
}

void fiber_main() {
  arrive(true);
  for (;;) {
    (*running)();
    fibers[threadIdx.x].done = true;
    yield();
  }
}

__attribute__((noipa, no_sanitize_address)) void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  threadIdx.x = thread;
  fiber.waits_at = nullptr;
  if (fiber.stack) return switch_to(host, fiber.context);
  fiber.stack.reset(new char[kStackBytes]);
  fiber.context.stack = fiber.stack.get(), fiber.context.stack_bytes = kStackBytes;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  leave_for(fiber.context);
  if (!__builtin_setjmp(host.registers)) setcontext(&start);
  arrive(false);
}

std::vector<unsigned> in_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0u);
  if (order_seed == 1) std::reverse(order.begin(), order.end());
  if (order_seed > 1) std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

// Returns whether any lane ran.
bool run_warp(unsigned warp, const std::vector<unsigned>& lanes) {
  bool ran = false;
  for (bool again = true; again; ran |= again) {
    again = false;
    for (const unsigned lane : lanes) {
      if (fibers[warp * 32 + lane].can_run()) resume(warp * 32 + lane), again = true;
    }
  }
  return ran;
}

bool run_block() {
  constexpr int kMostRounds = 1 << 22;
  block = {};
  std::fill_n(warps, thread_count / 32, Barrier{});
  for (unsigned i = 0; i < thread_count; ++i) fibers[i].done = false, fibers[i].waits_at = nullptr;
  for (int round = 0, ran = true; ran && round < kMostRounds; ++round) {
    ran = false;
    for (unsigned i = 0; i < thread_count; ++i) fibers[i].paused = false;
    const auto lanes = in_order(32);
    for (const unsigned warp : in_order(thread_count / 32)) ran |= run_warp(warp, lanes);
  }
  return std::all_of(fibers, fibers + thread_count, [](const Fiber& fiber) { return fiber.done; });
}

}  // namespace

void set_order(unsigned seed) { shuffler.seed(order_seed = seed); }
int launches() { return launch_count; }

cudaError_t run(dim3 blocks, unsigned threads, const std::function<void()>& kernel) {
  ++launch_count;
  running = &kernel;
  thread_count = threads;
  for (const unsigned position : in_order(blocks.x * blocks.y)) {
    blockIdx = {position % blocks.x, position / blocks.x};
    if (run_block()) continue;
    for (Fiber& fiber : fibers) fiber.stack.reset();
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

int block_barrier(bool flag) {
  uint64_t& count = block.values[block.round % 2][0];
  count = (block.arrived ? count : 0) + flag;
  arrive_and_wait(block, thread_count);
  return static_cast<int>(count);
}

const uint64_t* warp_exchange(uint64_t value) {
  Barrier& warp = warps[threadIdx.x / 32];
  uint64_t* values = warp.values[warp.round % 2];
  values[threadIdx.x % 32] = value;
  arrive_and_wait(warp, 32);
  return values;
}

void pause() {
  fibers[threadIdx.x].paused = true;
  yield();
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) void emulator_set_order(unsigned seed) {
  emulator::set_order(seed);
}

extern "C" __attribute__((visibility("default"))) int emulator_launches() {
  return emulator::launches();
}
