// The arithmetic of the scans.
//
// A monoid says what some consecutive steps do to a sequence: `none` is no steps, `then` appends
// more, and a rule's `advance` appends one. A gradient is a scan of a second monoid, the Carry, run
// backwards: `retreat` appends one step to it, using the Residual that `advance` left there.
#pragma once

#include "cuda/numbers.h"

namespace jaxops::gpu {

// h -> gain * h + offset.
template <class Number>
struct Affine {
  Number gain, offset;

  JAXOPS_DEVICE static Affine none() { return {Number::one(), Number::zero()}; }
  JAXOPS_DEVICE Affine step(Number gate, Number input) const {
    return {gate.times(gain), gate.times_plus(offset, input)};
  }
  JAXOPS_DEVICE Affine normalized() const { return {gain.normalized(), offset.normalized()}; }
  JAXOPS_DEVICE Affine then(Affine later) const {
    return step(later.gain, later.offset).normalized();
  }

  // A step of a gradient. Returns its adjoint.
  JAXOPS_DEVICE Number retreat(Number gate, Number source) {
    const Number adjoint = offset.plus(source);
    *this = {gate.times(gain), gate.times(adjoint)};
    return adjoint;
  }
};

template <class Number>
struct Total {
  Number sum;

  JAXOPS_DEVICE static Total none() { return {Number::zero()}; }
  JAXOPS_DEVICE Total normalized() const { return {sum.normalized()}; }
  JAXOPS_DEVICE Total then(Total later) const { return {sum.plus(later.sum).normalized()}; }
};

// The defaults of the rules, each of which binds a monoid to the arrays of one op.
template <class T_>
struct Rule {
  using T = T_;
  static constexpr int kInputs = 1;
  static constexpr const char *kInputNames[] = {"x"}, *kGradientNames[] = {"dx"};
  static constexpr bool kHasInitial = false;
  static constexpr bool kCarryNeedsStates = false;  // the gradients always do
};

// Its gradient is the same scan, the other way round.
template <class T>
struct RunningSum : Rule<T> {
  using Number = std::conditional_t<sizeof(T) == 4, Plain<double>, Extended<double>>;
  using Monoid = Total<Number>;

  JAXOPS_DEVICE static void advance(Monoid& state, const T* x) {
    state.sum = state.sum.plus(Number::of(*x));
  }
  JAXOPS_DEVICE static T value(Monoid state) { return state.sum.value(); }
};

// The gradient is what came before, times what follows. It never divides.
template <class T>
struct RunningProduct : Rule<T> {
  using Number = Extended<T>;
  struct Monoid {
    Number product;
    JAXOPS_DEVICE static Monoid none() { return {Number::one()}; }
    JAXOPS_DEVICE Monoid normalized() const { return {product.normalized()}; }
    JAXOPS_DEVICE Monoid then(Monoid later) const {
      return {later.product.times_or_zero(product).normalized()};
    }
  };
  using Carry = Affine<Number>;
  using Residual = Number;  // the product before this step

  JAXOPS_DEVICE static Residual advance(Monoid& state, const T* x) {
    const Number before = state.product;
    state.product = Number::lasting(*x).times_or_zero(before);
    return before;
  }
  JAXOPS_DEVICE static T value(Monoid state) { return state.product.value(); }
  JAXOPS_DEVICE static void retreat(Carry& carry, Residual before, const T* x, T grad, T* dx) {
    *dx = before.times_or_zero(carry.retreat(Number::lasting(*x), Number::lasting(grad))).value();
  }
};

template <class T>
struct RunningLogSumExp : Rule<T> {
  using Number = Extended<T>;
  static constexpr bool kCarryNeedsStates = true;
  struct Residual {
    T peak, weight, total;  // the weights are those of this step and of all so far
  };
  JAXOPS_DEVICE static T share_between(T a, T b) {
    return std::exp(a == b ? 0 : -std::fabs(a - b));
  }

  // The sum of exp(x - peak), less the 1 of the peak so that log1p can keep what is far below it.
  struct Monoid {
    T peak, rest;
    // A finite start makes -inf weigh nothing, with no test for it.
    JAXOPS_DEVICE static Monoid none() { return {kLowest<T>, -1}; }
    JAXOPS_DEVICE Monoid normalized() const { return *this; }
    JAXOPS_DEVICE Residual absorb(Monoid later) {
      const T share = share_between(peak, later.peak);
      const bool rises = later.peak > peak;
      rest = (rises ? later.rest : rest) + ((rises ? rest : later.rest) + 1) * share;
      peak = rises ? later.peak : peak;
      return {peak, rises ? 1 : share, rest + 1};
    }
    JAXOPS_DEVICE Monoid then(Monoid later) const {
      Monoid both = *this;
      both.absorb(later);
      return both;
    }
  };
  // The sum of grad / total * exp(lowest - peak). A product of each step's decay would do as well,
  // but for its roundings, which compound where the data keeps rising.
  struct Carry {
    T lowest;
    Number sum;
    JAXOPS_DEVICE static Carry none() { return {kInfinity<T>, Number::zero()}; }
    JAXOPS_DEVICE Carry normalized() const { return {lowest, sum.normalized()}; }
    JAXOPS_DEVICE Carry joined(Carry other) const {
      const Number share = Number::of(share_between(lowest, other.lowest));
      const bool falls = other.lowest < lowest;
      const Carry leading = falls ? other : *this;
      return {leading.lowest, share.times_plus(falls ? sum : other.sum, leading.sum)};
    }
    JAXOPS_DEVICE Carry then(Carry later) const { return joined(later).normalized(); }
  };

  JAXOPS_DEVICE static Residual advance(Monoid& state, const T* x) { return state.absorb({*x, 0}); }
  JAXOPS_DEVICE static T value(Monoid state) { return state.peak + std::log1p(state.rest); }
  JAXOPS_DEVICE static void retreat(Carry& carry, Residual step, const T*, T grad, T* dx) {
    carry = carry.joined({step.peak, Number::lasting(step.total == 0 ? 0 : grad / step.total)});
    *dx = Number::lasting(step.weight).times_or_zero(carry.sum).value();
  }
};

// h = a * h + b, from a given state. A zero gate erases even a NaN.
template <class T>
struct Recurrence : Rule<T> {
  using Number = Extended<T>;
  using Monoid = Affine<Number>;
  using Carry = Affine<Number>;
  using Residual = Number;  // the state before this step
  static constexpr int kInputs = 2;
  static constexpr const char *kInputNames[] = {"a", "b"}, *kGradientNames[] = {"da", "db"};
  static constexpr bool kHasInitial = true;

  JAXOPS_DEVICE static Residual advance(Monoid& state, const T* step) {
    const Number before = state.offset;
    state = state.step(Number::of(step[0]), Number::of(step[1]));
    return before;
  }
  JAXOPS_DEVICE static T value(Monoid state) { return state.offset.value(); }
  JAXOPS_DEVICE static void retreat(Carry& carry, Residual before, const T* step, T grad,
                                    T* gradients) {
    const Number adjoint = carry.retreat(Number::of(step[0]), Number::of(grad));
    gradients[0] = adjoint.times_or_zero(before).value();
    gradients[1] = adjoint.value();
  }
};

}  // namespace jaxops::gpu
