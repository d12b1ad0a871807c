// The kernels of the segment ops.
#include "rules/exponentials.h"
#include "rules/reducers.h"
#include "segment/runner.h"

namespace jaxops {
namespace {

// `rows` is any array in the layout of the data, or of the segments' results.
Segments segments_of(const Call& call, const Buffer& rows) {
  return segments_by(call.operand("segment_ids"), call.option<int64_t>("num_segments"),
                     rows.dim(0));
}

template <template <class> class ReducerFor>
void reduce_segments(const Call& call, Variant variant) {
  const Buffer& rows = call.operand(call.has_operand("x") ? "x" : "grad");
  const Segments segments = segments_of(call, rows);
  dispatch_on_width<ReducerFor>(call, rows.dtype, segments.width, [&](auto math, Team& team) {
    using R = ReducerFor<decltype(math)>;
    const BoundReducer<R> bound(call, {variant, kSegments},
                                checked_product({segments.all_rows(), segments.width}),
                                checked_product({segments.all_segments(), segments.width}));
    SegmentRunner(team, bound, segments, StoredRows<R>{bound.elements, segments.width}).run();
  });
}

// What came before, times what follows: dividing the product by x would fail at a zero.
template <class M, class T = typename M::T>
JAXOPS_LOOP void leave_one_out(Members members, int64_t width, const T* x, const T* grad, T* dx,
                               Scratch<typename M::Number>& scratch) {
  using X = typename M::X;
  using Number = typename M::Number;
  const Columns<M::N> columns{width};
  const int64_t size = members.end - members.begin;
  Number* before = scratch.reserve(size);
  for (int64_t v = 0; v < columns.vectors(); ++v) {
    const auto at = [&](int64_t i) {
      return (members.base + members.begin[i]) * width + columns.offset(v);
    };
    Number product = 1.0;
    for (int64_t i = 0; i < size; ++i) {
      before[i] = product;
      product = M::product(M::factor(X::load(x + at(i))), product);
    }
    product = M::factor(X::load(grad + columns.offset(v)));
    for (int64_t i = size - 1; i >= 0; --i) {
      M::down_quietly(M::product(before[i], product)).store(dx + at(i));
      product = M::product(M::factor(X::load(x + at(i))), product);
    }
  }
}

void segment_prod_bp(const Call& call) {
  const Buffer& rows = call.operand("x");
  const Segments segments = segments_of(call, rows);
  const int64_t width = segments.width;
  dispatch_on_width<Product>(call, rows.dtype, width, [&](auto math, Team& team) {
    using M = decltype(math);
    using T = typename M::T;
    const T* x = rows.as<T>({segments.all_rows(), width});
    const T* grad = call.operand("grad").as<T>({segments.all_segments(), width});
    T* dx = call.result("dx").as<T>({segments.all_rows(), width});
    const SortedRows sorted(team, segments);
    sorted.for_each_range(team, [&](int64_t example, int64_t first, int64_t last) {
      Scratch<typename M::Number> scratch;
      for (int64_t segment = first; segment < last; ++segment) {
        const T* own_grad = grad + (example * segments.num_segments + segment) * width;
        leave_one_out<M>(sorted.members(example, segment), width, x, own_grad, dx, scratch);
      }
    });
    sorted.fill_dropped(team, dx, T{0});
  });
}

template <template <class> class ReducerFor, Variant kVariant = kUsual>
void kernel(const Call& call) {
  reduce_segments<ReducerFor>(call, kVariant);
}

const Registration kKernels{
    {"segment_sum", kernel<Sum>},
    {"segment_sum_bp", kernel<SumBp>},
    {"segment_mean", kernel<Mean>},
    {"segment_mean_bp", kernel<MeanBp>},
    {"segment_sqrt_n", kernel<Mean, kOverRoot>},
    {"segment_sqrt_n_bp", kernel<MeanBp>},
    {"segment_prod", kernel<Product>},
    {"segment_prod_bp", segment_prod_bp},
    {"segment_max", kernel<Max>},
    {"segment_max_bp", kernel<MaxBp>},
    {"segment_min", kernel<Max, kMinimum>},
    {"segment_min_bp", kernel<MaxBp>},
    {"segment_logsumexp", kernel<LogSumExp>},
    {"segment_logsumexp_bp", kernel<LogSumExpBp>},
    {"segment_softmax", kernel<Softmax>},
    {"segment_softmax_bp", kernel<SoftmaxBp>},
    {"segment_log_softmax", kernel<LogSoftmax>},
    {"segment_log_softmax_bp", kernel<LogSoftmaxBp>},
    {"segment_variance", kernel<Variance>},
    {"segment_variance_bp", kernel<VarianceBp>},
    {"segment_stdev", kernel<Variance, kStdev>},
    {"segment_stdev_bp", kernel<VarianceBp, kStdev>},
};

}  // namespace
}  // namespace jaxops
