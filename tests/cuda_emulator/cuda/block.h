// Stands in for csrc/cuda/block.h, so that the CUDA kernels run on a CPU.
#pragma once

#include <cmath>
#include <cstring>
#include <memory>

#include "cuda/sizes.h"
#include "runtime/call.h"
#include "scheduler.h"

#define JAXOPS_DEVICE inline
#define JAXOPS_ANYWHERE inline
#define JAXOPS_UNROLL
#define JAXOPS_UNROLL_BY(count)

namespace jaxops::gpu {

using emulator::block_index, emulator::thread_index;
using emulator::in_all_lanes, emulator::sync_block, emulator::sync_warp;

template <class V>
V shuffle(V value, int lane) {
  emulator::exchange(&value, sizeof(V), lane & (kWarp - 1));
  return value;
}

template <class V>
V opaque(V x) {
  return x;
}

inline uint32_t reversed_bits(uint32_t bits) {
  uint32_t reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (bits >> i & 1) << (31 - i);
  return reversed;
}

template <int kWhich>
float from_float16(uint32_t pair) {
  return __builtin_bit_cast(_Float16, uint16_t(pair >> 16 * kWhich));
}
inline uint32_t to_float16(float first, float second) {
  const auto half = [](float x) -> uint32_t { return __builtin_bit_cast(uint16_t, _Float16(x)); };
  return half(first) | half(second) << 16;
}
inline uint32_t to_bfloat16(float first, float second) {
  const auto half = [](float x) -> uint32_t {
    const auto bits = __builtin_bit_cast(uint32_t, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
  };
  return half(first) | half(second) << 16;
}

inline float larger(float a, float b) { return a != a || a > b ? a : b; }

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? x * 0 : x; }
inline float quick_exp2(float x) { return flushed(std::exp2(x)); }
inline float quick_log2(float x) { return std::log2(flushed(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }

template <class Program>
void launch(const Call&, int64_t blocks, Program program) {
  using Shared = typename Program::Shared;
  static_assert(std::is_trivially_copyable_v<Program> && sizeof(Program) <= 4096);
  static_assert(std::is_trivial_v<Shared> && sizeof(Shared) <= 48 << 10);
  if (!has_blocks(blocks)) return;
  const auto shared = std::make_unique<Shared>();
  emulator::run_grid(blocks, Program::kBlockThreads, shared.get(), sizeof(Shared),
                     [&] { program.run(*shared); });
}

}  // namespace jaxops::gpu
