// The rules of the reductions. Their results are those of the classes in _ops/reducers.py, and a
// backward reducer is given the output's gradient, then those results if there are several.
#pragma once

#include "rules/reducer_base.h"

namespace jaxops {

// A power of two near `magnitude` whose inverse is a normal number too; 1 for 0, inf and NaN.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> scale_of(const Lanes<T, N>& magnitude) {
  constexpr T kSmallest = std::numeric_limits<T>::min();
  const Lanes<T, N> power = reinterpret<T>(bits_of(magnitude) & bits_of(Lanes<T, N>(kInfinity<T>)));
  return select(magnitude == 0, 1, min(1 / kSmallest, max(kSmallest, power)));
}

template <class M>
struct Sum : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kResults = 1, kHazards = Reducer<M>::kIfDouble & kOverflowHazards;
  using State = Number;
  State start() const { return 0.0; }
  void add(State& sum, const X* x) const { sum = sum + M::up(x[0]); }
  void merge(State& sum, const State& other) const { sum = sum + other; }
  Nothing finish(const State& sum, const X*, X* results) const {
    results[0] = M::down(sum);
    return {};
  }
};

template <class M>
struct SumBp : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kElements = 0, kGiven = 1;
  static constexpr bool kCoefficientsAreGrad = true;
  using Coefficients = X;
  Coefficients finish(Nothing, const X* given, X*) const { return given[0]; }
  X map(const Coefficients& coefficients, const X*) const { return coefficients; }
};

template <class M>
struct Mean : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kResults = 2, kHazards = Sum<M>::kHazards;
  struct State {
    Number sum;
    Count size;
  };
  State start() const { return {0.0, 0}; }
  void add(State& state, const X* x) const { merge(state, {M::up(x[0]), 1}); }
  void merge(State& state, const State& other) const {
    state = {state.sum + other.sum, state.size + other.size};
  }
  Nothing finish(const State& state, const X*, X* results) const {
    D divisor = max(M::counted(state.size), 1);
    if (this->settings.variant == kOverRoot) divisor = sqrt(divisor);
    results[0] = M::down(state.sum / divisor);
    results[1] = convert<T>(divisor);
    return {};
  }
};

template <class M>
struct MeanBp : SumBp<M> {
  JAXOPS_USING_MATH;
  static constexpr int kGiven = 3;
  static constexpr bool kCoefficientsAreGrad = false;
  X finish(Nothing, const X* given, X*) const { return given[0] / given[2]; }
};

template <class M>
struct Product : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kResults = 1, kHazards = kRangeHazards;
  using State = Number;
  State start() const { return 1.0; }
  void add(State& product, const X* x) const { merge(product, M::factor(x[0])); }
  void merge(State& product, const State& other) const { product = M::product(other, product); }
  Nothing finish(const State& product, const X*, X* results) const {
    results[0] = M::down_quietly(product);
    return {};
  }
};

// The maximum of x, of -x for a minimum, or of abs(x).
template <class M, bool kOfMagnitude>
struct Extreme : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kResults = 2;
  static constexpr ColumnFold kColumnFold = kGathered;
  struct State {
    X peak;
    Count ties;
    auto fields() { return std::tie(peak, ties); }
  };
  State start() const { return {kOfMagnitude ? 0 : -kInfinity<T>, 0}; }
  void add(State& state, const X* x) const {
    const X value = kOfMagnitude ? abs(x[0]) : x[0] * this->sign;
    // A true mask is -1, and ORed into the peak it makes a NaN that `max` then keeps.
    state.ties = (state.ties & ~(value > state.peak)) - (value >= state.peak);
    state.peak = reinterpret<T>(bits_of(max(value, state.peak)) | is_nan(value));
  }
  void merge(State& state, const State& other) const {
    const X peak = reinterpret<T>(bits_of(max(other.peak, state.peak)) | is_nan(other.peak));
    state = {peak, (state.ties & (state.peak == peak)) + (other.ties & (other.peak == peak))};
  }
  Nothing finish(const State& state, const X*, X* results) const {
    const auto is_empty_segment = (state.ties == 0) & -Bits<T>{this->settings.of_segments()};
    const X peak = select(is_empty_segment, std::numeric_limits<T>::lowest(), state.peak);
    results[0] = select(is_nan(state.peak), kNaN<T>, peak * this->sign);
    results[1] = M::template counted<T>(state.ties);
    return {};
  }
};
template <class M>
struct Max : Extreme<M, false> {};
template <class M>
using NormMax = Extreme<M, true>;

template <class M, bool kOfMagnitude>
struct ExtremeBp : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kGiven = 3;
  struct Coefficients {
    X extreme, share;
    auto fields() { return std::tie(extreme, share); }
  };
  Coefficients finish(Nothing, const X* given, X*) const {
    const X extreme = given[1];
    const X share = given[0] / select(is_nan(extreme), extreme, max(given[2], 1));
    return {extreme, kOfMagnitude ? zero_unless(extreme != 0, share) : share};
  }
  X map(const Coefficients& coefficients, const X* x) const {
    const auto wins =
        ((kOfMagnitude ? abs(x[0]) : x[0]) == coefficients.extreme) | is_nan(coefficients.extreme);
    const auto flip = bits_of(x[0]) & (kOfMagnitude ? kSignBit<T> : 0);
    return zero_unless(wins, reinterpret<T>(bits_of(coefficients.share) ^ flip));
  }
};
template <class M>
struct MaxBp : ExtremeBp<M, false> {};
template <class M>
using NormMaxBp = ExtremeBp<M, true>;

template <class M>
struct SquaredNorm : Sum<M> {
  JAXOPS_USING_MATH;
  static constexpr int kHazards = Reducer<M>::kIfDouble;
  void add(Number& sum, const X* x) const { sum = sum + M::up(x[0]) * M::up(x[0]); }
};

template <class M>
struct SquaredNormBp : SumBp<M> {
  JAXOPS_USING_MATH;
  static constexpr int kElements = 1;
  X map(const X& grad, const X* x) const { return x[0] * grad * 2; }
};

template <class M>
struct Norm2 : SquaredNorm<M> {
  JAXOPS_USING_MATH;
  static constexpr int kResults = 3;
  Nothing finish(const Number& squares, const X*, X* results) const {
    const Number norm = sqrt(squares);
    results[0] = M::down(norm);
    results[1] = scale_of(results[0]);
    results[2] = M::down(norm / M::up(results[1]));
    return {};
  }
};

template <class M>
struct Norm2Bp : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kGiven = 4;
  struct Coefficients {
    X inverse_scale, factor;
    auto fields() { return std::tie(inverse_scale, factor); }
  };
  Coefficients finish(Nothing, const X* given, X*) const {
    return {1 / given[2], zero_unless(given[3] != 0, given[0] / given[3])};
  }
  X map(const Coefficients& coefficients, const X* x) const {
    return x[0] * coefficients.inverse_scale * coefficients.factor;
  }
};

// Sums of distances from one of the elements, so that equal elements give exactly zero.
template <class M>
struct Variance : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kResults = 5, kHazards = Reducer<M>::kIfDouble;
  struct State {
    X origin;
    Count size;
    Number sum, squares;
    auto fields() { return std::tie(origin, size, sum, squares); }
  };
  State start() const { return {0, 0, 0.0, 0.0}; }
  void add(State& state, const X* x) const {
    state.origin = select(state.size == 0, x[0], state.origin);
    const Number distance = M::up(x[0]) - M::up(state.origin);
    state = {state.origin, state.size + 1, state.sum + distance,
             state.squares + distance * distance};
  }
  static State moved_to(const State& state, const X& origin) {
    const Number shift = M::up(state.origin) - M::up(origin);
    const Number sum = state.sum + shift * M::counted(state.size);
    return {origin, state.size, sum, state.squares + shift * (state.sum + sum)};
  }
  static Number mean_distance(const State& state) {
    return state.sum / max(M::counted(state.size), 1);
  }
  void merge(State& state, const State& other) const {
    state.origin = select(state.size == 0, other.origin, state.origin);
    const State moved = moved_to(other, state.origin);
    state = {state.origin, state.size + other.size, state.sum + moved.sum,
             state.squares + moved.squares};
    if constexpr (M::kIsDouble) {  // doubles have no digits to spare for an outlying origin
      state = moved_to(state, M::down(M::up(state.origin) + mean_distance(state)));
    }
  }
  Nothing finish(const State& state, const X*, X* results) const {
    const Number distance = mean_distance(state);
    const D weight = inverse_or_zero(max(M::counted(state.size) - this->settings.option, 0));
    const Number variance = (state.squares - state.sum * distance) * weight;
    const Number stdev = sqrt(variance);
    const X mean = M::down(M::up(state.origin) + distance);
    const X scale = scale_of(max(abs(mean), M::down(stdev)));
    const bool is_stdev = this->settings.variant == kStdev;
    const T undefined = this->settings.of_segments() ? 0 : kNaN<T>;
    results[0] = select(convert<T>(weight) == 0, undefined, M::down(is_stdev ? stdev : variance));
    results[1] = scale;
    results[2] = mean / scale;
    results[3] = M::down((M::up(state.origin) - M::up(mean) + distance) / M::up(scale));
    results[4] = M::down((is_stdev ? inverse_or_zero(stdev) * M::up(scale) : 2.0) * weight);
    return {};
  }
};

template <class M>
struct VarianceBp : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kGiven = 6;
  struct Coefficients {
    X inverse_scale, center, offset, factor, grad;
    auto fields() { return std::tie(inverse_scale, center, offset, factor, grad); }
  };
  Coefficients finish(Nothing, const X* given, X*) const {
    const X unit = this->settings.variant == kStdev ? 1 : given[2];
    return {1 / given[2], given[3], given[4], given[5] * unit, given[0]};
  }
  X map(const Coefficients& s, const X* x) const {
    return (x[0] * s.inverse_scale - s.center - s.offset) * s.factor * s.grad;
  }
};

}  // namespace jaxops
