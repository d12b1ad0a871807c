// Stands in for csrc/cuda/block.h, so that the CUDA kernels run on a CPU.
#pragma once

#include <cstring>
#include <memory>

#include "cuda/sizes.h"
#include "runtime/call.h"
#include "scheduler.h"

#define JAXOPS_DEVICE inline
#define JAXOPS_UNROLL
#define JAXOPS_DO_NOT_UNROLL

namespace jaxops::gpu {

using emulator::block_index, emulator::thread_index, emulator::sync_block, emulator::sync_warp;

template <class V>
V shuffle(V value, int lane) {
  emulator::exchange(&value, sizeof(V), lane & (kWarp - 1));
  return value;
}

inline float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t to_float16(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

template <class Program>
void launch(const Call&, int64_t blocks, Program program) {
  using Shared = typename Program::Shared;
  static_assert(std::is_trivially_copyable_v<Program> && sizeof(Program) <= 4096);
  static_assert(std::is_trivial_v<Shared> && sizeof(Shared) <= 48 << 10);
  if (!has_blocks(blocks)) return;
  const auto shared = std::make_unique<Shared>();
  emulator::run_grid(blocks, shared.get(), sizeof(Shared), [&] { program.run(*shared); });
}

}  // namespace jaxops::gpu
