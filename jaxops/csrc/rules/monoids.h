// The monoids of the inclusive scans.
//
// `advance` takes a State one step on, and `value` is its output. Every gradient is a linear
// recurrence run backwards: `retreat` takes its carry one step back, using the Residual that
// `advance` left there, and in doing so `amplify`s the carry by `gain`. To scan chunks in parallel,
// each is first scanned as a `Summary`, which `join` appends to the State before it.
#pragma once

#include "rules/exponentials.h"
#include "simd/numbers.h"

namespace jaxops {

template <class X>
JAXOPS_NAMED(DataGradient, dx);

template <class M>
struct Monoid {
  using Inputs = Data<typename M::X>;                 // of one forward step
  using BackwardInputs = DataAndGrad<typename M::X>;  // those, then the gradient if steps have one
  using Gradients = DataGradient<typename M::X>;
  // The operands that have a value for each sequence. `start` and `seed` are given them.
  using SequenceInputs = Nothing;
  static constexpr bool kCarryNeedsResiduals = false;  // the gradients always do
  // If so, `open` is a quicker `advance` for the first step, whose value is its input.
  static constexpr bool kHasOpening = false;
  static constexpr typename M::T kIdentity = 0;
  using Number = typename M::Number;
  template <class Given>
  static Number seed(const Given&) {
    return 0.0;
  }
  static Number amplify(const Number& gain, const Number& carry) { return M::product(gain, carry); }
  static constexpr std::string_view kFactors = "";  // these three as in a reducer
  static constexpr bool kZeroErases = false, kIsRare = false;
};

template <class M>
struct RunningSum : Monoid<M> {
  JAXOPS_USING_MATH;
  static constexpr int kHazards = Sum<M>::kHazards;
  using State = Number;
  using Summary = RunningSum;
  static State start(Nothing) { return 0.0; }
  template <class Step>
  static Nothing advance(State& sum, const Step& step) {
    sum = sum + M::up(step.x);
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
  static constexpr std::string_view kFactors = "x";
  static constexpr T kIdentity = 1;
  using State = Number;
  using Summary = RunningProduct;
  using Residual = Number;  // the product before this step
  template <class Given>
  static State start(const Given&) {
    return 1.0;
  }
  template <class Step>
  static Residual advance(State& product, const Step& step) {
    return std::exchange(product, M::product(M::factor(step.x), product));
  }
  static X value(const State& product) { return M::down(product); }
  static void join(State& product, const State& chunk) { product = M::product(chunk, product); }
  template <class Step>
  static Number gain(const Residual&, const Step& step) {
    return M::factor(step.x);
  }
  static void retreat(Number& carry, const Residual& before, const DataAndGrad<X>& step,
                      DataGradient<X>& gradients) {
    const Number after = carry + M::factor(step.grad);
    gradients.dx = M::down(M::product(before, after));
    carry = M::product(M::factor(step.x), after);
  }
};

// For reduce_prod, whose gradient is given once for each sequence.
template <class M>
struct WholeProduct : RunningProduct<M> {
  JAXOPS_USING_MATH;
  using BackwardInputs = Data<X>;
  using SequenceInputs = Grad<X>;
  static Number seed(const Grad<X>& given) { return M::factor(given.grad); }
  static void retreat(Number& after, const Number& before, const Data<X>& step,
                      DataGradient<X>& gradients) {
    gradients.dx = M::down(M::product(before, after));
    after = M::product(M::factor(step.x), after);
  }
};

template <class M>
struct RunningLogSumExp : Monoid<M> {
  JAXOPS_USING_MATH;
  static constexpr int kHazards = M::kIsDouble ? FE_OVERFLOW : kNoHazards;  // in sums of `grad`
  static constexpr T kIdentity = -kInfinity<T>;
  static constexpr bool kCarryNeedsResiduals = true;
  using State = ShiftedSum<M>;
  using Summary = RunningLogSumExp;
  struct Residual {
    Fraction<T, M::N> decay;
    X weight, total;
  };
  static State start(Nothing) { return State::empty(); }
  template <class Step>
  static Residual advance(State& sum, const Step& step) {
    const auto shares = sum.add(step.x);
    return {shares.decay, shares.weight, convert<T>(sum.rest) + 1};
  }
  static X value(const State& sum) { return sum.value(); }
  static constexpr bool kHasOpening = true;
  static Residual open(State& sum, const X& x) {
    const X weight = select(x >= State::kLowest, 1, zero_unless(x != x, x));
    sum = {max(x, sum.peak), convert<double>(weight - 1)};
    return {{0, 0}, weight, weight};
  }
  static void join(State& sum, const State& chunk) { sum.merge(chunk); }
  template <class Step>
  static Number gain(const Residual& residual, const Step&) {
    return residual.decay.in_doubles();
  }
  static void retreat(Number& carry, const Residual& residual, const DataAndGrad<X>& step,
                      DataGradient<X>& gradients) {
    const Number after =
        carry + M::up(zero_unless(residual.total != 0, step.grad / residual.total));
    gradients.dx = M::down(M::up(residual.weight) * after);
    carry = gain(residual, step) * after;
  }
};

// h = a * h + b, from a given state. A zero gate erases even a NaN.
template <class M>
struct Recurrence : Monoid<M> {
  JAXOPS_USING_MATH;
  JAXOPS_NAMED(Inputs, a, b);
  JAXOPS_NAMED(BackwardInputs, a, b, grad);
  JAXOPS_NAMED(Gradients, da, db);
  JAXOPS_NAMED(SequenceInputs, initial);
  static constexpr int kHazards = kRangeHazards;
  static constexpr std::string_view kFactors = "a";
  static constexpr bool kZeroErases = true;
  using State = Number;
  using Residual = Number;  // the state before this step
  static State start(const SequenceInputs& given) { return M::up(given.initial); }
  template <class Step>
  static Residual advance(State& h, const Step& step) {
    return std::exchange(h, erasing_product(M::up(step.a), h) + M::up(step.b));
  }
  static X value(const State& h) { return M::down(h); }

  struct Summary {
    using Inputs = typename Recurrence::Inputs;
    using X = typename M::X;
    struct State {
      Number gain, h;
      auto fields() { return std::tie(gain, h); }
    };
    static State start(Nothing) { return {1.0, 0.0}; }
    template <class Step>
    static void advance(State& state, const Step& step) {
      state.gain = erasing_product(M::up(step.a), state.gain);
      Recurrence::advance(state.h, step);
    }
  };
  static void join(State& h, const typename Summary::State& chunk) {
    h = erasing_product(chunk.gain, h) + chunk.h;
  }

  template <class Step>
  static Number gain(const Residual&, const Step& step) {
    return M::up(step.a);
  }
  static Number amplify(const Number& gain, const Number& carry) {
    return erasing_product(gain, carry);
  }
  static void retreat(Number& carry, const Residual& before, const BackwardInputs& step,
                      Gradients& gradients) {
    const Number adjoint = carry + M::up(step.grad);
    gradients.da = M::down(product_or_zero(adjoint, before));
    gradients.db = M::down(adjoint);
    carry = erasing_product(M::up(step.a), adjoint);
  }
};

}  // namespace jaxops
