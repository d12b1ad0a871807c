// The entry points of the CUDA library.
#include "runtime/handler.h"

#include <cuda_runtime_api.h>

namespace jaxops {

struct Cuda {
  using Requested = ffi::PlatformStream<cudaStream_t>;
  using Context = cudaStream_t;
  // These kernels broadcast their operands, so the axes of a batch are like any others.
  static void run(Kernel kernel, Call& call, int64_t, Context stream) {
    call.stream = stream;
    kernel(call);
  }
};

}  // namespace jaxops

#pragma GCC visibility push(default)

// It only launches kernels, so XLA may record it in a CUDA graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_handler, jaxops::handle<jaxops::Cuda>,
                              jaxops::binding<jaxops::Cuda>(), {ffi::Traits::kCmdBufferCompatible});

// The major versions of CUDA that the library was built with, and that the driver has (0 for none).
extern "C" int jaxops_built_with_cuda() { return CUDART_VERSION / 1000; }
extern "C" int jaxops_driver_has_cuda() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version / 1000;
}

#pragma GCC visibility pop
