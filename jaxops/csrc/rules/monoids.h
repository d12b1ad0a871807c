// The rules of the inclusive scans.
//
// `advance` takes a State one step on, and `value` is its output. Every gradient is a linear
// recurrence run backwards: `retreat` takes its carry one step back, using the Residual that
// `advance` left there, and in doing so `amplify`s the carry by `gain`. To scan chunks in parallel,
// each is first scanned as a `Summary`, which `join` appends to the State before it.
#pragma once

#include "rules/exponentials.h"
#include "simd/numbers.h"

namespace jaxops {

template <class M>
struct Monoid {
  static constexpr int kInputs = 1;          // of the forward pass
  static constexpr int kBackwardInputs = 2;  // those, then the gradient
  static constexpr int kGradients = 1;
  static constexpr bool kCarryNeedsResiduals = false;  // the gradients always do
  static constexpr bool kIsGiven = false;  // whether each sequence has an input for start and seed
  static constexpr typename M::T kIdentity = 0;
  using Number = typename M::Number;
  static Number seed(const typename M::X&) { return 0.0; }
  static Number amplify(const Number& gain, const Number& carry) { return M::product(gain, carry); }
};

template <class M>
struct RunningSum : Monoid<M> {
  JAXOPS_USING_MATH;
  static constexpr int kHazards = Sum<M>::kHazards;
  using State = Number;
  using Summary = RunningSum;
  static State start(const X&) { return 0.0; }
  static Nothing advance(State& sum, const X* x) {
    sum = sum + M::up(x[0]);
    return {};
  }
  static X value(const State& sum) { return M::down(sum); }
  static void join(State& sum, const State& chunk) { sum = sum + chunk; }
};

// The gradient is what came before, times what follows. It never divides.
template <class M>
struct RunningProduct : Monoid<M> {
  JAXOPS_USING_MATH;
  static constexpr int kHazards = kRangeHazards;
  static constexpr T kIdentity = 1;
  using State = Number;
  using Summary = RunningProduct;
  using Residual = Number;  // the product before this step
  static State start(const X&) { return 1.0; }
  static Residual advance(State& product, const X* x) {
    return std::exchange(product, M::product(M::factor(x[0]), product));
  }
  static X value(const State& product) { return M::down_quietly(product); }
  static void join(State& product, const State& chunk) { product = M::product(chunk, product); }
  static Number gain(const Residual&, const X* x) { return M::factor(x[0]); }
  static void retreat(Number& carry, const Residual& before, const X* x, X* dx) {
    const Number after = carry + M::factor(x[1]);
    dx[0] = M::down_quietly(M::product(before, after));
    carry = M::product(M::factor(x[0]), after);
  }
};

// For reduce_prod, whose gradient is given once for each sequence.
template <class M>
struct WholeProduct : RunningProduct<M> {
  JAXOPS_USING_MATH;
  static constexpr int kBackwardInputs = 1;
  static constexpr bool kIsGiven = true;
  static Number seed(const X& grad) { return M::factor(grad); }
  static void retreat(Number& after, const Number& before, const X* x, X* dx) {
    dx[0] = M::down_quietly(M::product(before, after));
    after = M::product(M::factor(x[0]), after);
  }
};

template <class M>
struct RunningLogSumExp : Monoid<M> {
  JAXOPS_USING_MATH;
  static constexpr int kHazards = kNoHazards;
  static constexpr T kIdentity = -kInfinity<T>;
  static constexpr bool kCarryNeedsResiduals = true;
  using State = ShiftedSum<M>;
  using Summary = RunningLogSumExp;
  struct Residual {
    X decay, weight, total;
  };
  static State start(const X&) { return State::empty(); }
  static Residual advance(State& sum, const X* x) {
    const auto step = sum.add(x[0]);
    return {step.decay, step.weight, convert<T>(sum.rest) + 1};
  }
  static X value(const State& sum) { return sum.value(); }
  static void join(State& sum, const State& chunk) { sum.merge(chunk); }
  static Number gain(const Residual& residual, const X*) { return M::up(residual.decay); }
  static void retreat(Number& carry, const Residual& residual, const X* x, X* dx) {
    const Number after = carry + M::up(zero_unless(residual.total != 0, x[1] / residual.total));
    dx[0] = residual.weight * M::down(after);
    carry = M::up(residual.decay) * after;
  }
};

// h = a * h + b, from a given state. A zero gate erases even a NaN.
template <class M>
struct Recurrence : Monoid<M> {
  JAXOPS_USING_MATH;
  static constexpr int kInputs = 2, kBackwardInputs = 3, kGradients = 2;
  static constexpr bool kIsGiven = true;
  // What decays below the range of doubles is lost to float32 data in any case.
  static constexpr int kHazards = M::kIsDouble ? kRangeHazards : kOverflowHazards;
  using State = Number;
  using Residual = Number;  // the state before this step
  static State start(const X& initial) { return M::up(initial); }
  static Residual advance(State& h, const X* x) {
    return std::exchange(h, erasing_product(M::up(x[0]), h) + M::up(x[1]));
  }
  static X value(const State& h) { return M::down(h); }

  struct Summary {
    static constexpr int kInputs = 2;
    using X = typename M::X;
    struct State {
      Number gain, h;
      auto fields() { return std::tie(gain, h); }
    };
    static State start(const X&) { return {1.0, 0.0}; }
    static void advance(State& state, const X* x) {
      state.gain = erasing_product(M::up(x[0]), state.gain);
      Recurrence::advance(state.h, x);
    }
  };
  static void join(State& h, const typename Summary::State& chunk) {
    h = erasing_product(chunk.gain, h) + chunk.h;
  }

  static Number gain(const Residual&, const X* x) { return M::up(x[0]); }
  static Number amplify(const Number& gain, const Number& carry) {
    return erasing_product(gain, carry);
  }
  static void retreat(Number& carry, const Residual& before, const X* x, X* gradients) {
    const Number adjoint = carry + M::up(x[2]);
    gradients[0] = M::down(product_or_zero(adjoint, before));
    gradients[1] = M::down(adjoint);
    carry = erasing_product(M::up(x[0]), adjoint);
  }
};

}  // namespace jaxops
