// The shape of every launch. `_core/cuda_library.py` sizes the workspaces by the same numbers.
#pragma once

#include <cstdint>

#include "runtime/call.h"

namespace jaxops::gpu {

constexpr int kWarpBits = 5, kWarp = 1 << kWarpBits;
constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;

// The consecutive steps that a thread holds in registers.
template <class T>
constexpr int kSteps = 32 / sizeof(T);

inline bool has_blocks(int64_t blocks) {
  if (blocks > INT32_MAX) refuse("the data", "needs more blocks than a launch can have");
  return blocks > 0;
}

}  // namespace jaxops::gpu
