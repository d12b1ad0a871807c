// The CUDA kernels of cumlogsumexp, packed or not.
#include "cuda/scan.h"

namespace jaxops::gpu {
namespace {

const Registration kKernels{
    {"cuda_cumlogsumexp", scan_kernel<Forward, RunningLogSumExp>},
    {"cuda_cumlogsumexp_bp", scan_kernel<Backward, RunningLogSumExp>},
};

}  // namespace
}  // namespace jaxops::gpu
