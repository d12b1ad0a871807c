// The sizes of every launch. None has been tuned on a GPU: each comes from `benchmarks.h200`.
// `_core/cuda_library.py` sizes the working memory by those that say so.
#pragma once

#include <cstdint>

#include "runtime/call.h"

namespace jaxops::gpu {

constexpr int kWarpBits = 5, kWarp = 1 << kWarpBits;

// The scans. A thread holds `kSteps` consecutive steps, which share the cost of the block's scan.
constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;
template <class T>
constexpr int kSteps = sizeof(T) == 4 ? 16 : 4;
// A sequence of several tiles has at least so many threads, which bounds its working memory.
constexpr int kLeastRowSlots = 32, kLeastColumnSlots = 8;
// The blocks on a multiprocessor, which share its registers. A light pass reads one array, has no
// runs, and takes no turns.
constexpr int kResidentScans = 2, kResidentLightScans = 3;

// The selective scan, whose Python knows all of these. A block takes `kWarp` channels.
constexpr int kOwnStates = 4, kBlockStates = 16;
template <class T>
constexpr int kTileSteps = sizeof(T) == 4 ? 16 : 8;  // the backward pass holds their states

// Bits that mark steps come in one word for so many.
constexpr int kWordSteps = 16;
// A packed scan that is split looks through so many from a part's end for the start of a run.
constexpr int kNearWords = 256;

inline bool has_blocks(int64_t blocks) {
  if (blocks > INT32_MAX) refuse("the data", "needs more blocks than a launch can have");
  return blocks > 0;
}

}  // namespace jaxops::gpu
