#include "cuda/launches.h"

#include <cuda_runtime_api.h>

#include <future>
#include <stdexcept>
#include <string>

namespace jaxops::gpu {
namespace {

std::vector<const void*>& functions() {
  static std::vector<const void*> all;
  return all;
}

}  // namespace

DeviceCode::DeviceCode(const void* function) : function_(function) {
  functions().push_back(function);
}

void DeviceCode::launch(const Call& call, int64_t blocks, int threads, void* argument) const {
  const cudaError_t status = cudaLaunchKernel(function_, dim3(blocks), dim3(threads), &argument, 0,
                                              static_cast<cudaStream_t>(call.stream));
  if (status != cudaSuccess) {
    cudaGetLastError();  // or the next call would be blamed too
    throw std::runtime_error(std::string("the launch failed: ") + cudaGetErrorString(status));
  }
}

const char* DeviceCode::load_all(int device) {
  const auto load = [device] {
    cudaError_t status = cudaSetDevice(device);
    cudaFuncAttributes attributes;
    for (const void* function : functions()) {
      if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, function);
    }
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  };
  return std::async(std::launch::async, load).get();  // so the caller keeps its current device
}

}  // namespace jaxops::gpu
