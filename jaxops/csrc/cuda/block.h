// All that the kernels use of CUDA. tests/cuda_emulator has a file of this name that runs them on
// a CPU, so a new primitive needs a twin there.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "cuda/launches.h"
#include "cuda/sizes.h"

#define JAXOPS_DEVICE __device__ __forceinline__
#define JAXOPS_ANYWHERE __host__ JAXOPS_DEVICE
#define JAXOPS_PRAGMA(text) _Pragma(#text)
#define JAXOPS_UNROLL JAXOPS_PRAGMA(unroll)
#define JAXOPS_UNROLL_BY(count) JAXOPS_PRAGMA(unroll(count))

namespace jaxops::gpu {

JAXOPS_DEVICE int thread_index() { return threadIdx.x; }
JAXOPS_DEVICE int block_index() { return blockIdx.x; }

// Every thread of the warp, or of the block, must reach these four.
JAXOPS_DEVICE void sync_warp() { __syncwarp(); }
JAXOPS_DEVICE void sync_block() { __syncthreads(); }
JAXOPS_DEVICE bool in_all_lanes(bool holds) { return __all_sync(~0u, holds); }
// The `value` of another lane, whose number is taken modulo the warp's size.
template <class V>
JAXOPS_DEVICE V shuffle(V value, int lane) {
  static_assert(sizeof(V) % sizeof(int) == 0);
  int words[sizeof(V) / sizeof(int)];
  memcpy(words, &value, sizeof(V));
  JAXOPS_UNROLL
  for (int& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&value, words, sizeof(V));
  return value;
}

// `x`, with its origin hidden from the compiler. That would hoist every index that a tile might
// need out of the loop, and run out of registers, or work out each address from its parts again.
JAXOPS_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}
template <class Item>
JAXOPS_DEVICE Item* opaque(Item* in_global_memory) {
  size_t address = __cvta_generic_to_global(in_global_memory);
  asm volatile("" : "+l"(address));
  return static_cast<Item*>(__cvta_global_to_generic(address));
}

JAXOPS_DEVICE uint32_t reversed_bits(uint32_t bits) { return __brev(bits); }

// A word holds two numbers of a half type, the first in its low bits.
template <int kWhich>
JAXOPS_DEVICE float from_float16(uint32_t pair) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(uint16_t(pair >> 16 * kWhich)));
  return x;
}
JAXOPS_DEVICE uint32_t to_float16(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
JAXOPS_DEVICE uint32_t to_bfloat16(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Unlike `fmax`, it keeps a NaN.
JAXOPS_DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One instruction each, within two units in the last place. They flush subnormals.
JAXOPS_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXOPS_DEVICE float quick_log2(float x) {  // near 1, its error is 2e-7 however small the result
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXOPS_DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Program>
__global__ __launch_bounds__(Program::kBlockThreads, Program::kResidentBlocks) void run_block(
    const __grid_constant__ Program program) {
  __shared__ typename Program::Shared shared;
  program.run(shared);
}

template <class Program>
const DeviceCode kDeviceCode(reinterpret_cast<const void*>(run_block<Program>));

// Queues `program.run(shared)` for each thread of each block.
template <class Program>
void launch(const Call& call, int64_t blocks, Program program) {
  if (has_blocks(blocks))
    kDeviceCode<Program>.launch(call, blocks, Program::kBlockThreads, &program);
}

}  // namespace jaxops::gpu
