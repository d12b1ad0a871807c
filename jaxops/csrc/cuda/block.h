// All that the kernels use of CUDA. tests/cuda_emulator has a file of this name that runs them on
// a CPU, so a new primitive needs a twin there.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/sizes.h"
#include "runtime/call.h"

#define JAXOPS_DEVICE __device__ __forceinline__
#define JAXOPS_UNROLL _Pragma("unroll")
#define JAXOPS_DO_NOT_UNROLL _Pragma("unroll 1")

namespace jaxops::gpu {

JAXOPS_DEVICE int thread_index() { return threadIdx.x; }
JAXOPS_DEVICE int64_t block_index() { return blockIdx.x; }

// Every thread of the warp, or of the block, must reach these three.
JAXOPS_DEVICE void sync_warp() { __syncwarp(); }
JAXOPS_DEVICE void sync_block() { __syncthreads(); }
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

JAXOPS_DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
JAXOPS_DEVICE uint16_t to_float16(float x) { return __half_as_ushort(__float2half_rn(x)); }

// A program asks for as many blocks on a multiprocessor as leave it registers enough.
template <class Program>
__global__ __launch_bounds__(kThreads, Program::kResidentBlocks) void run_block(
    const __grid_constant__ Program program) {
  __shared__ typename Program::Shared shared;
  program.run(shared);
}

// Queues `program.run(shared)` for each thread of each block.
template <class Program>
void launch(const Call& call, int64_t blocks, Program program) {
  if (!has_blocks(blocks)) return;
  void* arguments[] = {&program};
  const cudaError_t status = cudaLaunchKernel(run_block<Program>, dim3(blocks), dim3(kThreads),
                                              arguments, 0, static_cast<cudaStream_t>(call.stream));
  if (status != cudaSuccess) {
    cudaGetLastError();  // or the next call would be blamed too
    throw std::runtime_error(std::string("the launch failed: ") + cudaGetErrorString(status));
  }
}

}  // namespace jaxops::gpu
