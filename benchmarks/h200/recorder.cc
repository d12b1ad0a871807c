// Linked with a file of kernels in place of their handler. It runs their host code, and reports
// each launch that they ask of CUDA.
#include <cuda_runtime_api.h>

#include <map>
#include <stdexcept>
#include <string>

#include "runtime/call.h"

namespace {

struct Array {
  const char* name;
  int64_t address, dtype, rank;
  const int64_t* dims;
};
struct Option {
  const char* name;
  int64_t value, is_flag;
};
using Report = void (*)(const char* function, unsigned blocks, unsigned threads, void* argument);

Report report;

auto& kernels() {
  static std::map<std::string, jaxops::Kernel> by_name;
  return by_name;
}
auto& device_names() {
  static std::map<const void*, const char*> by_function;
  return by_function;
}

}  // namespace

jaxops::Registration::Registration(std::initializer_list<std::pair<const char*, Kernel>> more) {
  kernels().insert(more.begin(), more.end());
}

extern "C" void __wrap___cudaRegisterFunction(void*, const void* function, const char* name) {
  device_names()[function] = name;
}

extern "C" cudaError_t __wrap_cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads,
                                               void** arguments) {
  report(device_names().at(function), blocks.x, threads.x, arguments[0]);
  return cudaSuccess;
}

// The results follow the operands in `arrays`. Returns an error, or null.
extern "C" const char* record(const char* kernel, const Array* arrays, int operands, int results,
                              const Option* options, int option_count, Report each_launch) {
  static std::string error;
  jaxops::Call call;
  for (int i = 0; i < operands + results; ++i) {
    const auto [name, address, dtype, rank, dims] = arrays[i];
    (i < operands ? call.operands : call.results)
        .push_back({name, reinterpret_cast<void*>(address), jaxops::Dtype(dtype), dims, int(rank)});
  }
  for (int i = 0; i < option_count; ++i) {
    call.options.push_back({options[i].name, options[i].value});
    if (options[i].is_flag) call.options.back().value = bool(options[i].value);
  }
  report = each_launch;
  try {
    kernels().at(kernel)(call);
    return nullptr;
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
}
