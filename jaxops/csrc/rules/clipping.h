// The rules of clipping. Each slice is given its bound.
#pragma once

#include "rules/reducers.h"

namespace jaxops {

// What clipping does to a slice with this sum of squares.
template <class M>
struct ClipFactors {
  JAXOPS_USING_MATH;

  ClipFactors(const Number& squares, const X& bound, const Settings& settings) {
    const Number norm = sqrt(squares);
    divisor = settings.option ? std::max(settings.length, 1.0) : 1;
    // Compared once rounded, as a caller would see it.
    const X measure = M::down(settings.option ? norm / divisor : norm);
    const X zero_if_finite = M::down(squares * 0.0);
    const auto faulty = (is_nan(zero_if_finite) & (bound != kInfinity<T>)) | ~(bound >= 0);
    fault = zero_unless(faulty, X(kNaN<T>));
    inverse_norm = inverse_or_zero(norm);
    is_clipped = (measure > bound) | ((bound == 0) & (M::down(norm * inverse_norm) != 0));
    // bound / norm may underflow where its product with an element does not, so split it.
    const Number ratio = M::up(bound) * divisor * inverse_norm;
    constexpr T kSmallest = std::numeric_limits<T>::min();
    const X whole = M::down(ratio);
    const auto is_split = is_clipped & (whole < kSmallest);
    first =
        select(is_clipped, M::down(ratio * M::up(select(is_split, 1 / kSmallest, X(1)))), X(1)) +
        fault;
    second = select(is_split, kSmallest, X(1));
  }

  double divisor;
  Number inverse_norm;
  typename X::Mask is_clipped;
  X fault;  // NaN or 0
  X first, second;
};

template <class M>
struct ClipByNorm : SquaredNorm<M> {
  JAXOPS_USING_MATH;
  static constexpr int kGiven = 1, kResults = 0;
  struct Coefficients {
    X first, second;
    auto fields() { return std::tie(first, second); }
  };
  Coefficients finish(const Number& squares, const X* bound, X*) const {
    const ClipFactors<M> factors(squares, bound[0], this->settings);
    return {factors.first, factors.second};
  }
  X map(const Coefficients& coefficients, const X* x) const {
    return x[0] * coefficients.first * coefficients.second;
  }
};

// Its elements are the data and the gradient, and its result is the gradient of the bound.
template <class M>
struct ClipByNormBp : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr int kElements = 2, kGiven = 1, kResults = 1, kHazards = Reducer<M>::kIfDouble;
  struct State {
    Number squares, dot;
    auto fields() { return std::tie(squares, dot); }
  };
  struct Coefficients {
    Count is_clipped;
    X inverse_scale, along, first, second;
    auto fields() { return std::tie(is_clipped, inverse_scale, along, first, second); }
  };
  State start() const { return {0.0, 0.0}; }
  void add(State& state, const X* x) const {
    const Number data = M::up(x[0]);
    state = {state.squares + data * data, state.dot + data * M::up(x[1])};
  }
  void merge(State& state, const State& other) const {
    state = {state.squares + other.squares, state.dot + other.dot};
  }
  Coefficients finish(const State& state, const X* bound, X* results) const {
    const ClipFactors<M> factors(state.squares, bound[0], this->settings);
    const Number along = state.dot * factors.inverse_norm;
    results[0] = zero_unless(factors.is_clipped, M::down(along * factors.divisor)) + factors.fault;
    const X scale = scale_of(M::down(state.squares * factors.inverse_norm));
    const X scaled_along = M::down(along * factors.inverse_norm * M::up(scale));
    return {factors.is_clipped, 1 / scale, scaled_along, factors.first, factors.second};
  }
  X map(const Coefficients& s, const X* x) const {
    const X projection = zero_unless(s.is_clipped, x[0] * s.inverse_scale * s.along);
    return (x[1] - projection) * s.first * s.second;
  }
};

}  // namespace jaxops
