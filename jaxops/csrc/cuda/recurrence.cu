// The CUDA kernels of linear_recurrence.
#include "cuda/scan.h"

namespace jaxops::gpu {
namespace {

const Registration kKernels{
    {"cuda_linear_recurrence", scan_kernel<Forward, Recurrence>},
    {"cuda_linear_recurrence_bp", scan_kernel<Backward, Recurrence>},
};

}  // namespace
}  // namespace jaxops::gpu
