// Gives each lane a slice that is shorter than a vector, for a block of slices at a time.
#pragma once

#include "runtime/view.h"
#include "simd/transposes.h"

namespace jaxops {

constexpr int kShortLength = 8;

// The first `taken` elements of each slice from `first` to `last`.
struct SliceRange {
  View view;
  int64_t first, last, taken;

  int64_t vectors() const { return ceil_div(last - first, kLanes); }

  // How many vectors can move as whole rows. A vector overhangs its row, so kLanes / 2 more rows
  // must follow in the range. Pairs and triples of floats fit, unless an exclusive scan shifts
  // them.
  template <class T>
  int64_t whole_vectors() const {
    if (view.length == 1) return taken * (last - first) / kLanes;
    if (view.inner > 1 || view.length > kLanes || taken == 0) return 0;
    const bool fits = sizeof(T) == 4 && view.length <= 3 && taken == view.length;
    const int64_t overhang = fits ? 0 : kLanes / 2;
    return std::max<int64_t>(last - first - overhang, 0) / kLanes;
  }

  // Lanes past the last slice repeat it.
  std::array<int64_t, kLanes> starts(int64_t vector) const {
    std::array<int64_t, kLanes> starts;
    for (int lane = 0; lane < kLanes; ++lane) {
      starts[lane] = view.start_of(std::min(first + vector * kLanes + lane, last - 1));
    }
    return starts;
  }
};

// The slices of a range as kMost columns. Those past its last vector hold what they held.
template <class T>
class ShortSlices {
 public:
  static constexpr int64_t kMost = 16 * kLanes;

  // Where a vector of slices has its element `t`.
  T* at(int64_t vector, int64_t t) { return items_ + t * kMost + vector * kLanes; }

  template <class Input>
  JAXOPS_LOOP void read(const Input array, const SliceRange& range) {
    const int64_t length = range.view.length, whole = range.whole_vectors<T>();
    for (int64_t v = 0, start = range.first * length; v < whole; ++v, start += kLanes * length) {
      prefetch_near(array + start, kPrefetchBytes);
      if (length == 1) {
        store(load<kLanes>(array + start), at(v, 0));
        continue;
      }
      Lanes<T, kLanes> square[kLanes];
      if constexpr (sizeof(T) == 4) {
        if (length == 2) {
          unroll<2>([&](auto i) { square[i] = load<kLanes>(array + (start + i * kLanes)); });
          unroll<2>([&](auto t) { store(column_of_pairs<t>(square, kEachLane), at(v, t)); });
          continue;
        }
        if (length == 3) {
          unroll<3>([&](auto i) { square[i] = load<kLanes>(array + (start + i * kLanes)); });
          unroll<3>([&](auto t) { store(column_of_triples<t>(square, kEachLane), at(v, t)); });
          continue;
        }
      }
      unroll<kLanes>([&](auto i) { square[i] = load<kLanes>(array + (start + i * length)); });
      transpose(square);
      unroll<kLanes>([&](auto t) {
        if (t < length) store(square[t], at(v, t));
      });
    }
    for (int64_t v = whole; v < range.vectors(); ++v) {
      const auto starts = range.starts(v);
      for (int64_t t = 0; t < range.taken; ++t) {
        store(gather(array + t * range.view.inner, [&](int i) { return starts[i]; }), at(v, t));
      }
    }
  }

  // It may overwrite the elements that are not taken.
  template <class Output>
  JAXOPS_LOOP void write(const Output array, const SliceRange& range) {
    const int64_t length = range.view.length, whole = range.whole_vectors<T>(),
                  last = std::max<int64_t>(range.taken - 1, 0);
    for (int64_t v = 0, start = range.first * length; v < whole; ++v, start += kLanes * length) {
      if (length == 1) {
        store(load<kLanes>(at(v, 0)), array + start);
        continue;
      }
      Lanes<T, kLanes> square[kLanes];
      const auto take = [&](int t) { square[t] = load<kLanes>(at(v, std::min<int64_t>(t, last))); };
      if constexpr (sizeof(T) == 4) {
        if (length == 2) {
          unroll<2>(take);
          unroll<2>([&](auto i) {
            store(pairs_of_columns<i>(square, kEachLane), array + (start + i * kLanes));
          });
          continue;
        }
        if (length == 3) {
          unroll<3>(take);
          triples_of_columns(square, kEachLane);
          unroll<3>([&](auto i) { store(square[i], array + (start + i * kLanes)); });
          continue;
        }
      }
      unroll<kLanes>(take);
      transpose(square);
      unroll<kLanes>([&](auto i) { store(square[i], array + (start + i * length)); });
    }
    for (int64_t v = whole; v < range.vectors(); ++v) {
      const auto starts = range.starts(v);
      for (int64_t t = 0; t < range.taken; ++t) {
        scatter(load<kLanes>(at(v, t)), array + t * range.view.inner,
                [&](int i) { return starts[i]; });
      }
    }
  }

 private:
  static constexpr std::make_index_sequence<kLanes> kEachLane{};

  alignas(64) T items_[kShortLength * kMost];
};

}  // namespace jaxops
