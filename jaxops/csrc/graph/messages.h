// The messages of a graph: each kept edge's row of the data, times its weights.
#pragma once

#include "graph/edges.h"
#include "segment/runner.h"

namespace jaxops {

template <class M>
class SortedMessages;

template <class M>
struct Messages {
  JAXOPS_USING_MATH;
  using Input = typename M::Input;
  using Reader = SortedMessages<M>;

  Messages(const Call& call, const Edges& edges, Scratch<int32_t>& scratch)
      : sources(edges.by_source),
        data(pointer_to<Input>(edges.data, edges.source_elements(), sources.width)),
        weights(call, sources, scratch) {}

  Input source_row(int64_t example, int64_t edge) const {
    return data + (example * sources.num_segments + sources.ids[edge]) * sources.width;
  }
  auto row(int64_t example, int64_t edge) const {
    return [row = source_row(example, edge), weigh = weights.of(edge)](int64_t v, int64_t offset) {
      return weigh(v, load<M::N>(row + offset));
    };
  }
  template <class Loop>
  void with_known_form(Loop loop) const {
    if constexpr (M::N == 1 && M::kIsFlexible && !M::kCareful && kHasPlainFloat32) {
      const auto with_weights = [&](const Weights<M>& known_weights) {
        Messages known = *this;
        known.sources.width = 1, known.data = {data.data}, known.weights = known_weights;
        loop(known);
      };
      const bool is_plain = sources.width == 1 && data.format == Format::kFloat32;
      if (is_plain && weights.with_known_form(with_weights)) return;
    }
    loop(*this);
  }
  void prefetch(int64_t example, int64_t edge) const {
    jaxops::prefetch(source_row(example, edge), sources.width);
  }

  Segments sources;
  Input data;
  Weights<M> weights;
};

// Reads one thread's messages in the order of their segments. It looks up a block of edges at a
// time, so that a segment's states can then stay in registers, a few vectors at a time.
template <class M>
class SortedMessages {
 public:
  JAXOPS_USING_MATH;
  static constexpr int N = M::N;

  // `all` has the edges of all the segments that will be folded.
  SortedMessages(const Messages<M>& messages, int64_t example, Members all)
      : messages_(messages),
        data_(messages.data + example * messages.sources.num_segments * messages.sources.width),
        all_(all),
        columns_{messages.sources.width},
        stride_(messages.weights.wide_per_edge()),
        block_(std::min<int64_t>(all.end - all.begin,
                                 std::clamp<int64_t>(1024 / (stride_ + 1), 4, 128))),
        starts_(block_ + kAhead),
        weights_(block_ * stride_ + 1) {
    weights_[0] = 1;  // for every edge, if there are no weights
  }

  template <class R>
  void fold(const R& reducer, Columns<N>, Members members, typename R::State* states) {
    for (const uint32_t* i = members.begin; i < members.end;) {
      if (i >= staged_end_) stage(i);
      const uint32_t* end = std::min(members.end, staged_end_);
      // What the next block will look up is asked for a little at a time, while there is work to
      // do.
      for (int64_t ahead = block_; ahead < std::min<int64_t>(block_ + (end - i), all_.end - i);
           ++ahead) {
        prefetch_near(messages_.sources.ids + all_.base + i[ahead], 0);
        messages_.weights.prefetch(all_.base + i[ahead]);
      }
      fold_staged(reducer, i - staged_begin_, end - staged_begin_, states);
      i = end;
    }
  }

 private:
  static constexpr int kAhead = 2 * kRowsAhead;
  static constexpr int kVectorsAtOnce = M::kCareful || M::kIsDouble ? 1 : 4;

  JAXOPS_LOOP void stage(const uint32_t* first) {
    const int64_t count = std::min<int64_t>(block_, all_.end - first), width = columns_.width;
    const int64_t known = std::min<int64_t>(count + kAhead, all_.end - first);
    staged_begin_ = first, staged_end_ = first + count;
    const int32_t* ids = messages_.sources.ids + all_.base;
    int64_t* starts = starts_.data();
    for (int64_t i = 0; i < known; ++i) starts[i] = ids[first[i]] * width;
    std::fill(starts + known, starts + count + kAhead, starts[known - 1]);
    if (stride_) messages_.weights.widen(all_.base, first, count, weights_.data());
  }

  template <class R>
  void fold_staged(const R& reducer, int64_t begin, int64_t end, typename R::State* states) const {
    const int64_t vectors = columns_.vectors();
    int64_t v = 0;
    if constexpr (N > 1) {
      if (messages_.weights.lie_as_columns()) {
        for (; v + kVectorsAtOnce <= vectors; v += kVectorsAtOnce) {
          fold_weighted_columns<kVectorsAtOnce>(reducer, begin, end, v, states);
        }
        for (; v < vectors; ++v) fold_weighted_columns<1>(reducer, begin, end, v, states);
      }
    }
    if (N > 1 && messages_.weights.vectors_span_heads()) {
      for (; v < vectors; ++v) fold_vectors<1, N != 1>(reducer, begin, end, v, states);
    }
    if constexpr (kVectorsAtOnce > 1 && N > 1) {
      for (; v + kVectorsAtOnce <= vectors; v += kVectorsAtOnce) {
        fold_vectors<kVectorsAtOnce, false>(reducer, begin, end, v, states);
      }
    }
    for (; v < vectors; ++v) fold_vectors<1, false>(reducer, begin, end, v, states);
  }

  template <int kCount, bool kWeightForEachLane, class R>
  void fold_vectors(const R& reducer, int64_t begin, int64_t end, int64_t first,
                    typename R::State* states) const {
    typename R::State own[kCount];
    int64_t places[kCount];
    unroll<kCount>([&](auto k) {
      own[k] = states[first + k];
      places[k] = messages_.weights.wide_place(first + k);
    });
    const auto data = data_ + columns_.offset(first);
    const int64_t last_offset = columns_.offset(first + kCount - 1) - columns_.offset(first);
    const int64_t* starts = starts_.data();
    const double* weights = weights_.data() + begin * stride_;
    for (int64_t i = begin; i < end; ++i, weights += stride_) {
      const auto row = data + starts[i], upcoming = data + starts[i + kAhead];
      unroll<(kCount + 1) / 2>([&](auto line) { prefetch_near(upcoming, 64 * line); });
      unroll<kCount>([&](auto k) {
        const D wide = kWeightForEachLane ? D::load(weights + places[k]) : D(weights[places[k]]);
        const X values = load<N>(row + (k + 1 == kCount ? last_offset : k * N));
        reducer.add(own[k], Weighted<M>{values, convert<T>(wide), wide});
      });
    }
    unroll<kCount>([&](auto k) { states[first + k] = own[k]; });
  }

  // The weights are as large as all the messages, so they are read only once, where they lie.
  template <int kCount, class R>
  void fold_weighted_columns(const R& reducer, int64_t begin, int64_t end, int64_t first,
                             typename R::State* states) const {
    typename R::State own[kCount];
    int64_t places[kCount], offsets[kCount];
    unroll<kCount>([&](auto k) {
      own[k] = states[first + k];
      places[k] = messages_.weights.wide_place(first + k), offsets[k] = columns_.offset(first + k);
    });
    const int64_t* starts = starts_.data();
    const int64_t last = all_.end - staged_begin_ - 1;
    const auto weights_of = [&](int64_t i) {
      return messages_.weights.row(all_.base + staged_begin_[i]);
    };
    for (int64_t i = begin; i < end; ++i) {
      const auto row = data_ + starts[i], weights = weights_of(i);
      unroll<(kCount + 1) / 2>([&](auto line) {
        prefetch_near(data_ + (starts[i + kAhead] + offsets[0]), 64 * line);
        prefetch_near(weights_of(std::min(i + kAhead, last)) + places[0], 64 * line);
      });
      unroll<kCount>([&](auto k) {
        const X factors = load<N>(weights + places[k]);
        reducer.add(own[k],
                    Weighted<M>{load<N>(row + offsets[k]), factors, convert<double>(factors)});
      });
    }
    unroll<kCount>([&](auto k) { states[first + k] = own[k]; });
  }

  const Messages<M>& messages_;
  const typename M::Input data_;
  const Members all_;
  const Columns<N> columns_;
  const int64_t stride_, block_;
  const uint32_t *staged_begin_ = all_.begin, *staged_end_ = all_.begin;
  const Scratch<int64_t> starts_;  // of the staged edges' rows, and of a few more to prefetch
  const Scratch<double> weights_;
};

}  // namespace jaxops
