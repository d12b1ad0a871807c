// The CUDA kernels of cumprod, packed or not.
#include "cuda/scan.h"

namespace jaxops::gpu {
namespace {

const Registration kKernels{
    {"cuda_cumprod", scan_kernel<Forward, RunningProduct>},
    {"cuda_cumprod_bp", scan_kernel<Backward, RunningProduct>},
};

}  // namespace
}  // namespace jaxops::gpu
