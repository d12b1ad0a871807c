// The CUDA kernels of cumsum, packed or not.
#include "cuda/scan.h"

namespace jaxops::gpu {
namespace {

const Registration kKernels{
    {"cuda_cumsum", scan_kernel<Forward, RunningSum>},
    {"cuda_cumsum_bp", scan_kernel<Forward, RunningSum>},
};

}  // namespace
}  // namespace jaxops::gpu
