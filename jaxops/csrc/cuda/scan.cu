// The CUDA kernels of the scans. A packed scan is the same kernel, given `boundaries`.
#include "cuda/scan.h"

namespace jaxops::gpu {
namespace {

template <template <class> class Pass, template <class> class RuleFor>
void kernel(const Call& call) {
  call.has_array_of(Dtype::kFloat64) ? Pass<RuleFor<double>>::call(call)
                                     : Pass<RuleFor<float>>::call(call);
}

const Registration kKernels{
    {"cuda_cumsum", kernel<Forward, RunningSum>},
    {"cuda_cumsum_bp", kernel<Forward, RunningSum>},
    {"cuda_cumprod", kernel<Forward, RunningProduct>},
    {"cuda_cumprod_bp", kernel<Backward, RunningProduct>},
    {"cuda_cumlogsumexp", kernel<Forward, RunningLogSumExp>},
    {"cuda_cumlogsumexp_bp", kernel<Backward, RunningLogSumExp>},
    {"cuda_linear_recurrence", kernel<Forward, Recurrence>},
    {"cuda_linear_recurrence_bp", kernel<Backward, Recurrence>},
};

}  // namespace
}  // namespace jaxops::gpu
