// Loads the kernels' code onto a GPU, and launches it.
#pragma once

#include <cstdint>

#include "runtime/call.h"

namespace jaxops::gpu {

// A static object of this type stands for one `__global__` function.
class DeviceCode {
 public:
  explicit DeviceCode(const void* function);
  void launch(const Call& call, int64_t blocks, int threads, void* argument) const;

  // CUDA would load each at its first launch. That waits for all that is running, and so can
  // deadlock beside a collective. Returns why the GPU cannot run them, or null.
  static const char* load_all(int device);

 private:
  const void* function_;
};

}  // namespace jaxops::gpu
