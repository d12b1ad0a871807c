#include "scheduler.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>

#include "cuda/sizes.h"

// Saves the registers that a call preserves, and resumes another stack. `swapcontext` would make a
// system call each time. This is why the emulator needs x86-64.
extern "C" void jaxops_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden jaxops_switch_stacks
jaxops_switch_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

namespace jaxops::emulator {
namespace {

using gpu::kThreads, gpu::kWarp;

enum class Waiting { kForWarp, kForExchange, kForVote, kForBlock, kFinished };

struct Fiber {
  static constexpr size_t kStackWords = (1 << 14) + 8;  // uneven, to spread them over the cache
  static constexpr size_t kMostBytes = 64;              // in an exchange

  std::unique_ptr<void*[]> stack{new void*[kStackWords]};
  void* top;
  Waiting waiting;
  void* value;
  size_t bytes;
  int lane;
  bool vote;
};

struct Machine {
  Schedule schedule;
  std::minstd_rand random;
  std::array<Fiber, kThreads> fibers;
  const std::function<void()>* body;
  void* scheduler;
  int thread;
  int block;
};

Machine& machine() {
  static thread_local const auto own = std::make_unique<Machine>();
  return *own;
}

void wait(Waiting waiting) {
  Machine& m = machine();
  Fiber& fiber = m.fibers[m.thread];
  fiber.waiting = waiting;
  jaxops_switch_stacks(&fiber.top, m.scheduler);
}

void fiber_main() {
  (*machine().body)();
  wait(Waiting::kFinished);
}

void reset(Fiber& fiber) {
  // Six registers, where to go, and a return address that is never used.
  void** top = fiber.stack.get() + Fiber::kStackWords - 8;
  top[6] = reinterpret_cast<void*>(fiber_main);
  fiber.top = top;
}

template <class Indices>
Indices in_order(Indices indices) {
  std::iota(indices.begin(), indices.end(), 0);
  Machine& m = machine();
  if (m.schedule.order == Order::kDescending) std::reverse(indices.begin(), indices.end());
  if (m.schedule.order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), m.random);
  return indices;
}

void trade_values(Fiber* lanes) {
  char offered[kWarp][Fiber::kMostBytes];
  const size_t bytes = lanes->bytes;
  for (int lane = 0; lane < kWarp; ++lane) {
    if (lanes[lane].bytes != bytes || bytes > Fiber::kMostBytes) {
      throw std::runtime_error("the lanes of a warp are in different shuffles");
    }
    std::memcpy(offered[lane], lanes[lane].value, bytes);
  }
  for (int i = 0; i < kWarp; ++i) std::memcpy(lanes[i].value, offered[lanes[i].lane], bytes);
}

// Runs a warp until it needs the rest of the block, or ends.
Waiting run_warp(int warp) {
  Machine& m = machine();
  Fiber* lanes = &m.fibers[warp * kWarp];
  const auto order = in_order(std::array<int, kWarp>());
  while (true) {
    for (const int lane : order) {
      m.thread = warp * kWarp + lane;
      jaxops_switch_stacks(&m.scheduler, lanes[lane].top);
    }
    const Waiting waiting = lanes->waiting;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (lanes[lane].waiting != waiting) throw std::runtime_error("a warp diverges at a barrier");
    }
    if (waiting == Waiting::kForExchange) trade_values(lanes);
    if (waiting == Waiting::kForVote) {
      const bool all = std::all_of(lanes, lanes + kWarp, [](Fiber& lane) { return lane.vote; });
      for (int lane = 0; lane < kWarp; ++lane) lanes[lane].vote = all;
    }
    if (waiting == Waiting::kForBlock || waiting == Waiting::kFinished) return waiting;
  }
}

void run_block(int warps) {
  for (Fiber& fiber : machine().fibers) reset(fiber);
  for (int finished = 0; finished < warps;) {
    for (const int warp : in_order(std::vector<int>(warps))) {
      finished += run_warp(warp) == Waiting::kFinished;
    }
    if (finished % warps) throw std::runtime_error("a block diverges at a barrier");
  }
}

}  // namespace

void use(Schedule schedule) { machine().schedule = schedule; }

void run_grid(int64_t blocks, int threads, void* shared, size_t shared_bytes,
              const std::function<void()>& body) {
  Machine& m = machine();
  if (m.schedule.flaw == Schedule::kFailsToLaunch) throw std::runtime_error("the launch failed");
  m.body = &body;
  for (const int64_t block : in_order(std::vector<int64_t>(blocks))) {
    m.block = block;
    std::memset(shared, 0xff, shared_bytes);
    run_block(threads / kWarp);
  }
}

int thread_index() { return machine().thread; }
int block_index() { return machine().block; }

void sync_warp() {
  if (machine().schedule.flaw != Schedule::kSkipsWarpBarriers) wait(Waiting::kForWarp);
}
void sync_block() {
  if (machine().schedule.flaw != Schedule::kSkipsBlockBarriers) wait(Waiting::kForBlock);
}

bool in_all_lanes(bool holds) {
  Fiber& fiber = machine().fibers[thread_index()];
  fiber.vote = holds;
  wait(Waiting::kForVote);
  return fiber.vote;
}

void exchange(void* value, size_t bytes, int lane) {
  Fiber& fiber = machine().fibers[thread_index()];
  fiber.value = value, fiber.bytes = bytes, fiber.lane = lane;
  wait(Waiting::kForExchange);
}

}  // namespace jaxops::emulator
