// The edges of a graph, and the weight that each gives to each column of a row.
#pragma once

#include "runtime/named.h"
#include "segment/segments.h"
#include "simd/numbers.h"

namespace jaxops {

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

// A vector of a row, and its weights. Their product may overflow where a sum of them does not.
template <class M>
struct Weighted {
  JAXOPS_USING_MATH;
  // Both forms are given, and the compiler drops the one that a reducer does not use.
  Weighted(const X& values, const X& weights, const D& wide_weights)
      : term(M::up(values) * wide_weights), product(values * weights) {}
  operator Data<X>() const { return {product}; }

  Number term;
  X product;
};

// A weight for each edge and head, or none. The heads share a row's columns equally, and may do
// so several times over: a row is then (repeats, heads, a head's columns).
template <class M>
class Weights {
 public:
  JAXOPS_USING_MATH;

  // `heads_of_lanes` must outlast this and its copies.
  Weights(const Call& call, const Segments& edges, Scratch<int32_t>& heads_of_lanes) {
    if (!call.has_operand("weights")) return;
    const Buffer& weights = call.operand("weights");
    heads_ = weights.dim(0);
    const int64_t repeats = call.has_option("repeats") ? call.option<int64_t>("repeats") : 1;
    if (heads_ == 0 || repeats < 1 || edges.width % checked_product({heads_, repeats}))
      refuse("weights", "has heads that do not divide a row");
    weights_ = pointer_to<typename M::Input>(weights, checked_product({edges.all_rows(), heads_}));
    if (heads_ == 1) return;
    const int64_t head_width = edges.width / (heads_ * repeats);
    lanes_ = Columns<M::N>{edges.width}.vectors() * M::N;
    lie_as_columns_ =
        M::N > 1 && head_width == 1 && heads_ >= M::N && (repeats == 1 || heads_ % M::N == 0);
    vectors_span_heads_ = !lie_as_columns_ && head_width % M::N;
    heads_of_lanes_ = heads_of_lanes.reserve(lanes_);
    for (int64_t i = 0; i < lanes_; ++i) {
      heads_of_lanes[i] = column_of<M::N>(edges.width, i / M::N, i % M::N) / head_width % heads_;
    }
  }

  int64_t heads() const { return heads_; }

  // As a source's `with_known_form`, for a single column. Returns whether it has called `loop`.
  template <class Loop>
  bool with_known_form(Loop loop) const {
    if (heads_ > 1 || (heads_ && weights_.format != Format::kFloat32)) return false;
    Weights known = *this;
    known.weights_ = {weights_.data};
    heads_ ? (known.heads_ = 1, loop(known)) : (known.heads_ = 0, loop(known));
    return true;
  }

  // A function that joins an edge's weights to the values of the row's vector `v`.
  auto of(int64_t edge) const {
    const T first = heads_ ? load<1>(weights_ + edge * heads_)[0] : 1;
    return [this, edge, first](int64_t v, const X& values) -> Weighted<M> {
      if (heads_ <= 1) return {values, first, first};
      const int32_t* heads = heads_of_lanes_ + v * M::N;
      if constexpr (M::N > 1) {
        if (lie_as_columns_ || vectors_span_heads_) {
          const X own =
              lie_as_columns_ ? load<M::N>(row(edge) + *heads) : gathered(row(edge), heads);
          return {values, own, convert<double>(own)};
        }
      }
      const T own = load<1>(weights_ + (edge * heads_ + *heads))[0];
      return {values, own, own};
    };
  }

  // Whether the weights of a vector are neighbours, from its `wide_place` on. Those are not
  // widened.
  bool lie_as_columns() const { return lie_as_columns_; }
  typename M::Input row(int64_t edge) const { return weights_ + edge * heads_; }

  // As doubles, an edge has a weight for each head, or for each lane if a vector spans heads.
  bool vectors_span_heads() const { return vectors_span_heads_; }
  int64_t wide_per_edge() const {
    return lie_as_columns_ ? 0 : vectors_span_heads_ ? lanes_ : heads_;
  }
  int64_t wide_place(int64_t v) const {
    return vectors_span_heads_ ? v * M::N : heads_ > 1 ? heads_of_lanes_[v * M::N] : 0;
  }
  // Writes those of `count` edges, whose numbers are `base + edges[i]`.
  JAXOPS_LOOP void widen(int64_t base, const uint32_t* edges, int64_t count, double* to) const {
    const Weights self = *this;
    for (int64_t i = 0; i < count; ++i, to += self.wide_per_edge()) {
      const auto own = self.weights_ + (base + edges[i]) * self.heads_;
      int64_t done = 0;
      if constexpr (M::N > 1) {
        for (; self.vectors_span_heads_ && done < self.lanes_; done += M::N) {
          const int32_t* heads = self.heads_of_lanes_ + done;
          convert<double>(gather(own, [&](int lane) { return heads[lane]; })).store(to + done);
        }
        for (; done + M::N <= self.heads_; done += M::N) {
          convert<double>(load<M::N>(own + done)).store(to + done);
        }
      }
      for (; done < self.heads_; ++done) to[done] = load<1>(own + done)[0];
    }
  }

  void prefetch(int64_t edge) const {
    if (heads_) prefetch_near(weights_ + edge * heads_, 0);
  }

 private:
  JAXOPS_LOOP static X gathered(typename M::Input weights, const int32_t* heads) {
    return gather(weights, [&](int lane) { return heads[lane]; });
  }

  int64_t heads_ = 0, lanes_ = 0;
  typename M::Input weights_{};
  const int32_t* heads_of_lanes_ = nullptr;
  bool lie_as_columns_ = false, vectors_span_heads_ = false;
};

}  // namespace jaxops
