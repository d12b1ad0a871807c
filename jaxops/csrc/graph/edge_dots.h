// A dot product for each edge and head.
//
// The factors come from a source. It says whether it `keeps(edge)`, and can `prefetch(edge)`. Its
// `factors(edge)` is a function from a vector's index in its head, and its offset in the row, to a
// pair of vectors.
#pragma once

#include "segment/runner.h"

namespace jaxops {

template <class M, class Source>
class EdgeDots {
 public:
  JAXOPS_USING_MATH;
  static constexpr int N = M::N;

  EdgeDots(const Source& source, int64_t heads, int64_t width, typename M::Output dots)
      : source_(source),
        heads_(heads),
        columns_{width},
        dots_(dots),
        is_new_(new_lanes<X>(width) != 0) {}

  void run(int64_t begin, int64_t end) const {
    columns_.vectors() == 1 ? run_edges<true>(begin, end) : run_edges<false>(begin, end);
  }

 private:
  static constexpr int kPending = 16 * N;

  // Each dot product is first a vector, and the lanes of many are added up together.
  template <bool kIsOneVector>
  JAXOPS_LOOP void run_edges(int64_t begin, int64_t end) const {
    const EdgeDots self = *this;
    const int64_t heads = heads_, width = columns_.width;
    X pending[kPending];
    int64_t count = 0, done = begin * heads;
    for (int64_t edge = begin; edge < end; ++edge) {
      if (edge + kRowsAhead < end && self.source_.keeps(edge + kRowsAhead)) {
        self.source_.prefetch(edge + kRowsAhead);
      }
      for (int64_t head = 0; head < heads;) {
        const int64_t taken = std::min(heads - head, kPending - count);
        if (self.source_.keeps(edge)) {
          const auto factors = self.source_.factors(edge);
          for (int64_t i = 0; i < taken; ++i) {
            pending[count + i] = self.template by_lane<kIsOneVector>(factors, (head + i) * width);
          }
        } else {
          std::fill_n(pending + count, taken, X(0));
        }
        head += taken, count += taken;
        if (count < kPending) continue;
        write(pending, done, kPending);
        done += std::exchange(count, 0);
      }
    }
    std::fill(pending + count, pending + ceil_div(count, N) * N, X(0));
    write(pending, done, count);
  }

  template <bool kIsOneVector, class Factors>
  X by_lane(const Factors& factors, int64_t start) const {
    constexpr int64_t kRun = 32;  // this many terms are summed in the data's own type
    const int64_t last = kIsOneVector ? 0 : columns_.vectors() - 1;
    const auto [a, b] = factors(last, start + (kIsOneVector ? 0 : columns_.width - N));
    const auto add_run = [&](X sum, int64_t first, int64_t end) {
      for (int64_t v = first; v < end; ++v) {
        const auto [a, b] = factors(v, start + v * N);
        sum = sum + a * b;
      }
      return sum;
    };
    const X sum = add_run(zero_unless(is_new_, a * b), 0, std::min(last, kRun));
    if (last <= kRun) return sum;
    D total = convert<double>(sum);
    for (int64_t first = kRun; first < last; first += kRun) {
      total = total + convert<double>(add_run(0, first, std::min(last, first + kRun)));
    }
    return convert<T>(total);
  }

  JAXOPS_LOOP void write(const X* pending, int64_t first, int64_t count) const {
    const auto dots = dots_ + first;
    for (int64_t done = 0; done < count; done += N) {
      const X sums = sums_of_lanes<N>(pending + done);
      if (done + N <= count && !any(is_nan(sums - sums))) {
        store(sums, dots + done);
        continue;
      }
      for (int64_t i = done; i < std::min(count, done + N); ++i) {
        const T sum = sums[i - done];
        store(Lanes<T, 1>(std::isfinite(sum) ? sum : with_care(first + i)), dots + i);
      }
    }
  }

  // The products may overflow, and still cancel.
  __attribute__((noinline)) T with_care(int64_t index) const {
    using Careful = jaxops::Math<T, N, true>;
    const auto factors = source_.factors(index / heads_);
    Extended<N> sum = 0.0;
    for (int64_t v = 0; v < columns_.vectors(); ++v) {
      auto [a, b] = factors(v, index % heads_ * columns_.width + columns_.offset(v));
      if (v + 1 == columns_.vectors()) a = zero_unless(is_new_, a), b = zero_unless(is_new_, b);
      sum = sum + Careful::up(a) * Careful::up(b);
    }
    Extended<1> total = 0.0;
    for (int lane = 0; lane < N; ++lane) total = total + broadcast_lane<Extended<1>>(sum, lane);
    return total.value()[0];
  }

  Source source_;
  int64_t heads_;
  Columns<N> columns_;
  typename M::Output dots_;
  typename X::Mask is_new_;
};

// `source_of(example)` gives the source of that example's edges. `width` is that of one head.
template <class M, class SourceOf>
void dot_edges(Team& team, const Segments& edges, int64_t heads, int64_t width,
               const Buffer& result, SourceOf source_of) {
  const int64_t size = checked_product({edges.all_rows(), heads});
  const auto dots = pointer_to<typename M::Output>(result, size);
  if (width == 0) return fill(dots, size, typename M::T{0});
  team.run_ranges(edges.all_rows(), heads * width, [&](int64_t first, int64_t last) {
    for_each_example(first, last, edges.rows, [&](int64_t example, int64_t begin, int64_t end) {
      EdgeDots<M, decltype(source_of(0))>(source_of(example), heads, width, dots).run(begin, end);
    });
  });
}

}  // namespace jaxops
