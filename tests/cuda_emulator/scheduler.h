// Runs the threads of a CUDA block as fibers of one CPU thread.
//
// A fiber runs until it must wait, and a warp gets as far ahead of the others as the barriers let
// it. So with a barrier missing, some order reads shared memory too early or too late.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace jaxops::emulator {

// Of the blocks of a grid, the warps of a block and the lanes of a warp.
enum class Order { kAscending, kDescending, kShuffled };

// How this CPU thread's launches are scheduled. The flaws test the emulator, and XLA's errors.
struct Schedule {
  Order order = Order::kAscending;
  enum Flaw { kNone, kSkipsBlockBarriers, kSkipsWarpBarriers, kFailsToLaunch } flaw = kNone;
};
void use(Schedule schedule);

// Calls `body` in each thread of each block. A block finds `shared` filled with NaN.
void run_grid(int64_t blocks, int threads, void* shared, size_t shared_bytes,
              const std::function<void()>& body);

int thread_index();
int block_index();
void sync_warp();
void sync_block();
bool in_all_lanes(bool holds);
// Replaces `value` with the one that `lane` passes here.
void exchange(void* value, size_t bytes, int lane);

}  // namespace jaxops::emulator
