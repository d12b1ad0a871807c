// The form of a reduction's reducer, which serves slices, segments and messages alike.
//
// A reducer folds the elements of a group into a State (`start`, `add`, `merge`), turns that into
// results for the group and a Coefficients (`finish`), and gives each element an output from its
// group's Coefficients (`map`). Forward rules mostly have no map, and backward rules no fold.
#pragma once

#include <array>

#include "runtime/call.h"
#include "simd/caches.h"
#include "simd/columns.h"
#include "simd/numbers.h"

namespace jaxops {

enum Variant { kUsual, kMinimum, kOverRoot, kStdev };

// How a single column of rows is folded: row by row, or with a vector of rows at a time, which is
// added to their gathered states, or to fresh ones that are then merged in.
enum ColumnFold { kOneByOne, kGathered, kMerged };

struct Settings {
  Variant variant;
  double option;  // ddof, or whether to clip the average norm
  double length;  // of a slice; negative for segments
  bool of_segments() const { return length < 0; }
};

struct Nothing {
  auto fields() { return std::tie(); }
};

template <class M>
struct Reducer {
  static constexpr int kElements = 1;  // inputs with a value for each element
  static constexpr int kGiven = 0;     // inputs with a value for each group
  static constexpr int kResults = 0;   // outputs with a value for each group
  static constexpr int kHazards = kNoHazards;
  // Doubles have room for the sums and squares of float32 data, but not for those of float64.
  static constexpr int kIfDouble = M::kIsDouble ? kRangeHazards : kNoHazards;
  static constexpr typename M::T kDropped = 0;  // the output of an element in no group
  static constexpr int kRun = 0;  // if not 0, `add_run` takes up to this many vectors of a slice
  static constexpr ColumnFold kColumnFold = kOneByOne;
  static constexpr bool kCoefficientsAreGrad =
      false;  // whether `finish` only copies the first input
  using State = Nothing;
  using Coefficients = Nothing;

  Settings settings;
  typename M::T sign;  // -1 for a minimum

  State start() const { return {}; }
};

template <class R>
R make_reducer(const Settings& settings) {
  R reducer;
  reducer.settings = settings;
  reducer.sign = settings.variant == kMinimum ? -1 : 1;
  return reducer;
}

template <class R>
constexpr bool kFolds = !std::is_same_v<typename R::State, Nothing>;
template <class R>
constexpr bool kMaps = !std::is_same_v<typename R::Coefficients, Nothing>;

template <class T, int N, size_t kCount>
JAXOPS_INLINE std::array<Lanes<T, N>, kCount> load_each(const std::array<const T*, kCount>& arrays,
                                                        int64_t at,
                                                        int64_t upcoming = kPrefetchBytes) {
  std::array<Lanes<T, N>, kCount> values;
  unroll<kCount>([&](auto i) {
    values[i] = Lanes<T, N>::load(arrays[i] + at);
    if (N > 1) prefetch_near(arrays[i] + at, upcoming);
  });
  return values;
}

// Folds the elements that `load(i)` gives, for each i below `count`.
template <class R, class Load>
JAXOPS_INLINE void add_each(const R& reducer, typename R::State& state, int64_t count, Load load) {
  if constexpr (R::kRun == 0) {
    for (int64_t i = 0; i < count; ++i) reducer.add(state, load(i).data());
  } else {
    for (int64_t done = 0; done < count; done += R::kRun) {
      reducer.add_run(state, std::min<int64_t>(R::kRun, count - done),
                      [&](int i) { return load(done + i)[0]; });
    }
  }
}

// A reducer with its arrays. A call's inputs are those for elements, then those for groups, and its
// results are in the same order.
template <class R>
struct BoundReducer {
  using T = typename R::T;
  using X = typename R::X;

  BoundReducer(const Call& call, const Settings& settings, int64_t n_elements, int64_t n_groups,
               int first_given = R::kElements)
      : reducer(make_reducer<R>(settings)) {
    if (n_elements >= 0) {
      for (int i = 0; i < R::kElements; ++i)
        elements[i] = call.inputs.at(i).template as<T>({n_elements});
      if (kMaps<R>) output = call.results.at(0).as<T>({n_elements});
    }
    for (int i = 0; i < R::kGiven; ++i)
      given[i] = call.inputs.at(first_given + i).template as<T>({n_groups});
    for (int i = 0; i < R::kResults; ++i)
      results[i] = call.results.at(kMaps<R> + i).template as<T>({n_groups});
  }

  auto load(int64_t at, int64_t upcoming = kPrefetchBytes) const {
    return load_each<T, R::Math::N>(elements, at, upcoming);
  }

  // Finishes the groups from `at` on, of which only the first `count` need exist.
  typename R::Coefficients finish(const typename R::State& state, int64_t at,
                                  int count = R::Math::N) const {
    const bool is_whole = count == R::Math::N;
    std::array<X, R::kGiven> inputs;
    unroll<R::kGiven>([&](auto i) {
      const auto lane = [&](int lane) { return given[i][at + std::min(lane, count - 1)]; };
      inputs[i] = is_whole ? X::load(given[i] + at) : X::generate(lane);
    });
    std::array<X, R::kResults> outputs;
    const auto coefficients = reducer.finish(state, inputs.data(), outputs.data());
    unroll<R::kResults>([&](auto i) {
      if (is_whole) return outputs[i].store(results[i] + at);
      for (int lane = 0; lane < count; ++lane) results[i][at + lane] = outputs[i][lane];
    });
    return coefficients;
  }

  // Finishes a row of groups from `start` on. A reducer with no fold or map needs no states or
  // coefficients.
  JAXOPS_LOOP void finish_row(int64_t start, Columns<R::Math::N> columns,
                              const typename R::State* states,
                              typename R::Coefficients* coefficients) const {
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      const auto coefficients =
          finish(kFolds<R> ? states[v] : typename R::State{}, start + columns.offset(v));
      if constexpr (kMaps<R>) coefficients[v] = coefficients;
    }
  }

  // Gives the groups from `first` to `last` the results of having no elements.
  void finish_empty(int64_t first, int64_t last) const {
    std::array<X, R::kResults> outputs;
    reducer.finish(reducer.start(), nullptr, outputs.data());
    for (int i = 0; i < R::kResults; ++i) fill(results[i] + first, last - first, outputs[i][0]);
  }

  R reducer;
  std::array<const T*, R::kElements> elements{};
  T* output = nullptr;
  std::array<const T*, R::kGiven> given{};
  std::array<T*, R::kResults> results{};
};

}  // namespace jaxops
