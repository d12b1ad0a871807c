// The kernels of gather_segment_reduce and gather_dot, which read each row where it is used.
#include "dispatch/dispatch.h"
#include "graph/edge_dots.h"
#include "graph/messages.h"
#include "rules/reducers.h"

namespace jaxops {
namespace {

template <class M>
struct WeightedSum : Sum<M> {
  JAXOPS_USING_MATH;
  void add(Number& sum, const Weighted<M>& message) const { sum = sum + message.term; }
};

template <class M>
struct WeightedMean : Mean<M> {
  void add(typename Mean<M>::State& state, const Weighted<M>& message) const {
    this->merge(state, {message.term, 1});
  }
};

template <template <class> class ReducerFor, Variant kVariant = kUsual>
void gather_and_reduce(const Call& call) {
  const Edges edges(call);
  dispatch_on_width<ReducerFor>(call, edges.by_target.width, [&](auto math, Team& team) {
    using M = decltype(math);
    const BoundReducer<ReducerFor<M>> bound(call, {kVariant, kSegments}, kNotStored,
                                            edges.target_elements(), edges.by_target.width);
    Scratch<int32_t> scratch;
    SegmentRunner(team, bound, edges.by_target, Messages<M>(call, edges, scratch)).run();
  });
}

// What each kept edge sends back to its source: its share of an extreme's gradient, times its
// weight. The gradient of a sum needs no such thing, since it is a sum along the reversed edges.
template <class M>
struct Shares {
  using Reader = RowByRow<Shares>;

  const auto* coefficients_of(int64_t example, int64_t edge) const {
    return coefficients + (example * targets.num_segments + targets.ids[edge]) * vectors;
  }
  auto unweighted(int64_t example, int64_t edge) const {
    return [this, own = coefficients_of(example, edge), message = messages.row(example, edge)](
               int64_t v, int64_t offset) { return reducer.map(own[v], message(v, offset)); };
  }
  auto row(int64_t example, int64_t edge) const {
    return [share = unweighted(example, edge), weigh = messages.weights.of(edge)](
               int64_t v, int64_t offset) { return weigh(v, share(v, offset)); };
  }
  template <class Loop>
  void with_known_form(Loop loop) const {
    messages.with_known_form([&](const Messages<M>& known) {
      const int64_t known_vectors = Columns<M::N>{known.sources.width}.vectors();
      loop(Shares{reducer, known, targets, coefficients, known_vectors});
    });
  }
  void prefetch_ids(int64_t edge) const {
    prefetch_near(targets.ids + edge, 0);
    prefetch_near(messages.sources.ids + edge, 0);
    messages.weights.prefetch(edge);
  }
  void prefetch(int64_t example, int64_t edge) const {
    jaxops::prefetch(coefficients_of(example, edge), vectors);
    messages.prefetch(example, edge);
  }

  MaxBp<M> reducer;
  Messages<M> messages;
  Segments targets;
  const typename MaxBp<M>::Coefficients* coefficients;
  int64_t vectors;
};

template <class M, class F>
void with_shares(const Call& call, const Edges& edges, Team& team, F use) {
  const BoundReducer<MaxBp<M>> bound(call, {kUsual, kSegments}, kNotStored, edges.target_elements(),
                                     edges.by_target.width);
  Scratch<int32_t> scratch;
  const Messages<M> messages(call, edges, scratch);
  SegmentRunner runner(team, bound, edges.by_target, messages);
  const int64_t vectors = Columns<M::N>{edges.by_target.width}.vectors();
  use(Shares<M>{bound.reducer, messages, runner.segments(), runner.coefficients(), vectors});
}

template <class M>
struct SumOfShares : WeightedSum<M> {
  JAXOPS_USING_MATH;
  JAXOPS_NAMED(GroupResults, ddata);
  Nothing finish(const Number& sum, Nothing, GroupResults& results) const {
    results.ddata = M::down(sum);
    return {};
  }
};

void extreme_data_gradient(const Call& call) {
  const Edges edges(call);
  dispatch_on_width<SumOfShares>(call, edges.by_target.width, [&](auto math, Team& team) {
    using M = decltype(math);
    const BoundReducer<SumOfShares<M>> sum(call, {kUsual, kSegments}, kNotStored,
                                           edges.source_elements(), edges.by_source.width);
    with_shares<M>(call, edges, team, [&](const auto& shares) {
      SegmentRunner(team, sum, edges.by_source, shares).run();
    });
  });
}

// For the gradient of an extreme's weights: each message's gradient, and its source's row.
template <class M>
struct SharesAndRows {
  bool keeps(int64_t edge) const { return shares.targets.ids[edge] >= 0; }
  void prefetch(int64_t edge) const { shares.prefetch(example, edge); }
  auto factors(int64_t edge) const {
    return [share_at = shares.unweighted(example, edge),
            row = shares.messages.source_row(example, edge)](int64_t v, int64_t offset) {
      const auto share = share_at(v, offset);
      // An edge that falls short of the extreme may be infinite.
      return std::pair(share, zero_unless(share != 0, load<M::N>(row + offset)));
    };
  }

  Shares<M> shares;
  int64_t example;
};

void extreme_weights_gradient(const Call& call) {
  const Edges edges(call);
  const int64_t width = edges.by_target.width;
  dispatch_on_width<MaxBp>(call, width, [&](auto math, Team& team) {
    using M = decltype(math);
    with_shares<M>(call, edges, team, [&](const auto& shares) {
      if (shares.messages.weights.heads() != 1) refuse("weights", "must have one head");
      dot_edges<M>(team, edges.by_target, 1, width, call.result("dweights"),
                   [&](int64_t example) { return SharesAndRows<M>{shares, example}; });
    });
  });
}

// One side of gather_dot: a table of (rows, heads, width), and the row that each edge reads.
template <class M>
struct GatheredRows {
  GatheredRows(const Buffer& table, const Buffer& ids)
      : edges(segments_by(ids, table.dim(2), checked_product({table.dim(1), table.dim(0)}))),
        rows(pointer_to<typename M::Input>(
            table, checked_product({edges.all_segments(), edges.width}), table.dim(0))) {}

  GatheredRows of_example(int64_t example) const {
    GatheredRows own = *this;
    own.rows += example * edges.num_segments * edges.width;
    return own;
  }
  auto row(int64_t edge) const { return rows + edges.ids[edge] * edges.width; }

  Segments edges;
  typename M::Input rows;
};

template <class M>
struct BothEnds {
  bool keeps(int64_t edge) const {
    return x.edges.keeps(x.edges.ids[edge]) && y.edges.keeps(y.edges.ids[edge]);
  }
  void prefetch(int64_t edge) const {
    jaxops::prefetch(x.row(edge), x.edges.width);
    jaxops::prefetch(y.row(edge), y.edges.width);
  }
  auto factors(int64_t edge) const {
    return [a = x.row(edge), b = y.row(edge)](int64_t, int64_t offset) {
      return std::pair(load<M::N>(a + offset), load<M::N>(b + offset));
    };
  }

  GatheredRows<M> x, y;
};

// Sums the products of each edge's two rows over their heads, and keeps their columns apart.
template <class M>
JAXOPS_LOOP void multiply_rows(const BothEnds<M> ends, int64_t heads, const Columns<M::N> columns,
                               const typename M::Output products, int64_t begin, int64_t end) {
  using X = typename M::X;
  for (int64_t edge = begin; edge < end; ++edge) {
    if (edge + kRowsAhead < end && ends.keeps(edge + kRowsAhead)) ends.prefetch(edge + kRowsAhead);
    const auto own = products + edge * columns.width;
    const bool is_kept = ends.keeps(edge);
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      const int64_t offset = columns.offset(v);
      if (is_kept && heads == 1) {
        const auto [a, b] = ends.factors(edge)(v, offset);
        store(X(a * b), own + offset);
        continue;
      }
      typename M::Number sum = 0.0;
      for (int64_t head = 0; is_kept && head < heads; ++head) {
        const auto [a, b] = ends.factors(edge)(v, head * columns.width + offset);
        sum = sum + M::up(a) * M::up(b);
      }
      store(M::down(sum), own + offset);
    }
  }
}

// The sum is over the last axis of the tables' rows, or if `kKeepsColumns`, over the one before.
template <bool kKeepsColumns>
void gather_dot(const Call& call) {
  const Buffer &x = call.operand("x"), &y = call.operand("y");
  const int64_t heads = x.dim(1), width = x.dim(0);
  dispatch_on_width<SumBp>(call, width, [&](auto math, Team& team) {
    using M = decltype(math);
    const GatheredRows<M> left(x, call.operand("x_ids")), right(y, call.operand("y_ids"));
    if (y.dim(1) != heads || y.dim(0) != width) refuse("x", "and y differ in their rows");
    if (left.edges.batch != right.edges.batch || left.edges.rows != right.edges.rows) {
      refuse("x_ids", "and y_ids differ in shape");
    }
    const auto ends_of = [&](int64_t example) {
      return BothEnds<M>{left.of_example(example), right.of_example(example)};
    };
    const Buffer& value = call.result("value");
    if constexpr (kKeepsColumns) {
      const int64_t edges = left.edges.all_rows();
      const auto products =
          pointer_to<typename M::Output>(value, checked_product({edges, width}), width);
      team.run_ranges(edges, heads * width, [&](int64_t first, int64_t last) {
        for_each_example(first, last, left.edges.rows,
                         [&](int64_t example, int64_t begin, int64_t end) {
                           multiply_rows<M>(ends_of(example), heads, {width}, products, begin, end);
                         });
      });
    } else {
      dot_edges<M>(team, left.edges, heads, width, value, ends_of);
    }
  });
}

// The dot and the sum are each other's gradients. Their other names are for profiles.
const Registration kKernels{
    {"gather_dot", gather_dot<false>},
    {"gather_dot_x_bp", gather_and_reduce<WeightedSum>},
    {"gather_dot_y_bp", gather_and_reduce<WeightedSum>},
    {"gather_segment_sum", gather_and_reduce<WeightedSum>},
    {"gather_segment_sum_bp", gather_and_reduce<WeightedSum>},
    {"gather_segment_sum_weights_bp", gather_dot<false>},
    {"gather_products", gather_dot<true>},
    {"gather_segment_mean", gather_and_reduce<WeightedMean>},
    {"gather_segment_max", gather_and_reduce<Max>},
    {"gather_segment_max_bp", extreme_data_gradient},
    {"gather_segment_max_weights_bp", extreme_weights_gradient},
    {"gather_segment_min", gather_and_reduce<Max, kMinimum>},
    {"gather_segment_min_bp", extreme_data_gradient},
    {"gather_segment_min_weights_bp", extreme_weights_gradient},
};

}  // namespace
}  // namespace jaxops
