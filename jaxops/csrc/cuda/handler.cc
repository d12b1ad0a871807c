// The entry points of the CUDA library.
#include "runtime/handler.h"

#include <cuda_runtime_api.h>

#include "cuda/launches.h"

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

// The versions of CUDA that the library was built with, and that the driver has (0 for none), as
// 1000 * major + 10 * minor.
extern "C" int jaxops_built_with_cuda() { return CUDART_VERSION; }
extern "C" int jaxops_driver_has_cuda() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

// Why the GPU with this number cannot run the kernels, or null.
extern "C" const char* jaxops_load_onto(int device) {
  return jaxops::gpu::DeviceCode::load_all(device);
}

// The GPUs that the library has machine code for, such as "sm_80,sm_90".
extern "C" const char* jaxops_machine_code() { return JAXOPS_CUDA_CODE; }

#pragma GCC visibility pop
