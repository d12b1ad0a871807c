// The kernels of gather_segment_reduce, which compute each message where it is used.
#include "rules/reducers.h"
#include "segment/runner.h"

namespace jaxops {
namespace {

// The edges, grouped either way. An edge with either id out of range is dropped from both.
class Edges {
 public:
  explicit Edges(const Call& call) : data(call.operand("data")) {
    const Buffer& source_ids = call.operand("source_ids");
    by_source = segments_by(source_ids, data.dim(1), data.dim(0));
    by_target =
        segments_by(call.operand("segment_ids"), call.option<int64_t>("num_segments"), data.dim(0));
    if (by_source.batch != by_target.batch || by_source.rows != by_target.rows) {
      refuse("source_ids", "and segment_ids differ in shape");
    }
    if (by_source.keeps_all() && by_target.keeps_all()) return;
    const int64_t count = by_source.all_rows();
    int32_t *sources = sources_.reserve(count), *targets = targets_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      const int32_t source = by_source.ids[i], target = by_target.ids[i];
      const bool is_kept = by_source.keeps(source) && by_target.keeps(target);
      sources[i] = is_kept ? source : -1;
      targets[i] = is_kept ? target : -1;
    }
    by_source.ids = sources;
    by_target.ids = targets;
  }

  int64_t source_elements() const {
    return checked_product({by_source.all_segments(), by_source.width});
  }
  int64_t target_elements() const {
    return checked_product({by_target.all_segments(), by_target.width});
  }

  const Buffer& data;
  Segments by_source, by_target;

 private:
  Scratch<int32_t> sources_, targets_;
};

// A vector of a row, and its edge's weight. Their product may overflow where a sum of them does
// not.
template <class M>
struct Weighted {
  JAXOPS_USING_MATH;
  X values;
  T weight;

  Number term() const { return M::up(values) * D(weight); }
  operator Data<X>() const { return {values * weight}; }
};

template <class M>
struct WeightedSum : Sum<M> {
  JAXOPS_USING_MATH;
  void add(Number& sum, const Weighted<M>& message) const { sum = sum + message.term(); }
};

template <class M>
struct WeightedMean : Mean<M> {
  void add(typename Mean<M>::State& state, const Weighted<M>& message) const {
    this->merge(state, {message.term(), 1});
  }
};

// Each kept edge's row of the data, times its weight.
template <class M>
struct Messages {
  JAXOPS_USING_MATH;
  using Input = typename M::Input;

  Messages(const Call& call, const Edges& edges)
      : sources(edges.by_source),
        data(pointer_to<Input>(edges.data, edges.source_elements(), sources.width)),
        has_weights(call.has_operand("weights")),
        weights(has_weights ? pointer_to<Input>(call.operand("weights"), sources.all_rows())
                            : Input()) {}

  Input source_row(int64_t example, int64_t edge) const {
    return data + (example * sources.num_segments + sources.ids[edge]) * sources.width;
  }
  T weight(int64_t edge) const { return has_weights ? load<1>(weights + edge)[0] : 1; }

  auto row(int64_t example, int64_t edge) const {
    return [row = source_row(example, edge), weight = weight(edge)](int64_t, int64_t offset) {
      return Weighted<M>{load<M::N>(row + offset), weight};
    };
  }
  void prefetch_ids(int64_t edge) const {
    prefetch_near(sources.ids + edge, 0);
    if (has_weights) prefetch_near(weights + edge, 0);
  }
  void prefetch(int64_t example, int64_t edge) const {
    jaxops::prefetch(source_row(example, edge), sources.width);
  }

  Segments sources;
  Input data;
  bool has_weights;
  Input weights;
};

// What each kept edge sends back to its source: its message's gradient, times its weight.
template <class R>
struct MessageGradients {
  using X = typename R::X;

  const typename R::Coefficients* coefficients_of(int64_t example, int64_t edge) const {
    return coefficients + (example * targets.num_segments + targets.ids[edge]) * vectors;
  }
  auto gradient(int64_t example, int64_t edge) const {
    return [this, own = coefficients_of(example, edge), message = messages.row(example, edge)](
               int64_t v, int64_t offset) {
      if constexpr (kElementArrays<R> > 0) {
        return reducer.map(own[v], message(v, offset));
      } else {
        return reducer.map(own[v], Nothing());
      }
    };
  }
  auto row(int64_t example, int64_t edge) const {
    return
        [of = gradient(example, edge), weight = messages.weight(edge)](int64_t v, int64_t offset) {
          return Weighted<typename R::Math>{of(v, offset), weight};
        };
  }
  void prefetch_ids(int64_t edge) const {
    prefetch_near(targets.ids + edge, 0);
    messages.prefetch_ids(edge);
  }
  void prefetch(int64_t example, int64_t edge) const {
    jaxops::prefetch(coefficients_of(example, edge), vectors);
    if constexpr (kElementArrays<R> > 0) messages.prefetch(example, edge);
  }

  R reducer;
  Messages<typename R::Math> messages;
  Segments targets;
  const typename R::Coefficients* coefficients;
  int64_t vectors;
};

// Adds up the gradients that the edges send back to each row of the data.
template <class M>
struct DataGradientSum : WeightedSum<M> {
  JAXOPS_USING_MATH;
  JAXOPS_NAMED(GroupResults, ddata);
  Nothing finish(const Number& sum, Nothing, GroupResults& results) const {
    results.ddata = M::down(sum);
    return {};
  }
};

template <template <class> class ReducerFor>
void gather_and_reduce(const Call& call, Variant variant) {
  const Edges edges(call);
  dispatch_on_width<ReducerFor>(call, edges.by_target.width, [&](auto math, Team& team) {
    using M = decltype(math);
    const BoundReducer<ReducerFor<M>> bound(call, {variant, kSegments}, kNotStored,
                                            edges.target_elements(), edges.by_target.width);
    SegmentRunner(team, bound, edges.by_target, Messages<M>(call, edges)).run();
  });
}

template <class R, class F>
void with_message_gradients(const Call& call, const Edges& edges, Team& team, F use) {
  const BoundReducer<R> bound(call, {kUsual, kSegments}, kNotStored, edges.target_elements(),
                              edges.by_target.width);
  const Messages<typename R::Math> messages(call, edges);
  SegmentRunner runner(team, bound, edges.by_target, messages);
  const int64_t vectors = Columns<R::Math::N>{edges.by_target.width}.vectors();
  use(MessageGradients<R>{bound.reducer, messages, runner.segments(), runner.coefficients(),
                          vectors});
}

template <template <class> class ReducerFor>
void data_gradient(const Call& call) {
  const Edges edges(call);
  dispatch_on_width<DataGradientSum>(call, edges.by_target.width, [&](auto math, Team& team) {
    using M = decltype(math);
    const BoundReducer<DataGradientSum<M>> sum(call, {kUsual, kSegments}, kNotStored,
                                               edges.source_elements(), edges.by_source.width);
    with_message_gradients<ReducerFor<M>>(call, edges, team, [&](const auto& dmessages) {
      SegmentRunner(team, sum, edges.by_source, dmessages).run();
    });
  });
}

// The sum of the products of each `factors(v)`, a pair of vectors, even if they overflow.
template <class T, int N, class Factors>
__attribute__((noinline)) T careful_dot(int64_t vectors, Factors factors) {
  using M = Math<T, N, true>;
  Extended<N> sum = 0.0;
  for (int64_t v = 0; v < vectors; ++v) {
    const auto [a, b] = factors(v);
    sum = sum + M::up(a) * M::up(b);
  }
  Extended<1> total = 0.0;
  for (int lane = 0; lane < N; ++lane) total = total + broadcast_lane<Extended<1>>(sum, lane);
  return total.value()[0];
}

template <class T, int N, class Factors>
JAXOPS_INLINE T dot(int64_t vectors, Factors factors) {
  constexpr int64_t kRun = 32;  // this many terms are summed in the data's own type
  double total = 0;
  for (int64_t first = 0; first < vectors; first += kRun) {
    Lanes<T, N> sum = 0;
    for (int64_t v = first; v < std::min(vectors, first + kRun); ++v) {
      const auto [a, b] = factors(v);
      sum = sum + a * b;
    }
    T run = 0;
    unroll<N>([&](auto lane) { run += sum[lane]; });
    total += run;
  }
  return std::isfinite(total) ? total : careful_dot<T, N>(vectors, factors);
}

template <class R>
JAXOPS_LOOP void dot_with_sources(const MessageGradients<R> dmessages, int64_t example,
                                  int64_t begin, int64_t end, typename R::Math::Output dweights) {
  using X = typename R::X;
  using Total = Lanes<typename R::T, 1>;
  constexpr int N = R::Math::N;
  const Columns<N> columns{dmessages.targets.width};
  const int64_t vectors = columns.vectors(), overlap = vectors * N - columns.width;
  // In a narrow row, the pair at the end of an odd width has one new column, and later pairs none.
  const X lanes = X::generate([](int lane) { return lane; });
  const int64_t whole_pairs = columns.width / 2 * 2;
  const auto is_new = columns.width >= N ? lanes >= overlap
                                         : (lanes < whole_pairs) |
                                               (lanes == (columns.width % 2 ? columns.width : -1));
  for (int64_t edge = begin; edge < end; ++edge) {
    if (N > 1 && edge + kRowsAhead < end && dmessages.targets.ids[edge + kRowsAhead] >= 0) {
      dmessages.prefetch(example, edge + kRowsAhead);
      if constexpr (kElementArrays<R> == 0) dmessages.messages.prefetch(example, edge + kRowsAhead);
    }
    if (dmessages.targets.ids[edge] < 0) {
      store(Total(0), dweights + edge);
      continue;
    }
    const auto gradient = dmessages.gradient(example, edge);
    const auto source = dmessages.messages.source_row(example, edge);
    const Total total = dot<typename R::T, N>(vectors, [=](int64_t v) {
      X share = gradient(v, columns.offset(v)), row = load<N>(source + columns.offset(v));
      // An edge that falls short of the extreme may be infinite.
      if constexpr (kElementArrays<R> > 0) row = zero_unless(share != 0, row);
      if (v + 1 == vectors) share = zero_unless(is_new, share), row = zero_unless(is_new, row);
      return std::pair(share, row);
    });
    store(total, dweights + edge);
  }
}

template <template <class> class ReducerFor>
void weights_gradient(const Call& call) {
  const Edges edges(call);
  const Segments& segments = edges.by_target;
  dispatch_on_width<ReducerFor>(call, segments.width, [&](auto math, Team& team) {
    using M = decltype(math);
    const auto dweights =
        pointer_to<typename M::Output>(call.result("dweights"), segments.all_rows());
    with_message_gradients<ReducerFor<M>>(call, edges, team, [&](const auto& dmessages) {
      team.run_ranges(segments.all_rows(), segments.width, [&](int64_t first, int64_t last) {
        for_each_example(first, last, segments.rows,
                         [&](int64_t example, int64_t begin, int64_t end) {
                           dot_with_sources(dmessages, example, begin, end, dweights);
                         });
      });
    });
  });
}

template <template <class> class ReducerFor, Variant kVariant = kUsual>
void kernel(const Call& call) {
  gather_and_reduce<ReducerFor>(call, kVariant);
}

const Registration kKernels{
    {"gather_segment_sum", kernel<WeightedSum>},
    {"gather_segment_sum_bp", data_gradient<SumBp>},
    {"gather_segment_sum_weights_bp", weights_gradient<SumBp>},
    {"gather_segment_mean", kernel<WeightedMean>},
    {"gather_segment_mean_bp", data_gradient<MeanBp>},
    {"gather_segment_mean_weights_bp", weights_gradient<MeanBp>},
    {"gather_segment_max", kernel<Max>},
    {"gather_segment_max_bp", data_gradient<MaxBp>},
    {"gather_segment_max_weights_bp", weights_gradient<MaxBp>},
    {"gather_segment_min", kernel<Max, kMinimum>},
    {"gather_segment_min_bp", data_gradient<MaxBp>},
    {"gather_segment_min_weights_bp", weights_gradient<MaxBp>},
};

}  // namespace
}  // namespace jaxops
