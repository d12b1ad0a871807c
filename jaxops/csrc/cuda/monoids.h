// The arithmetic of the scans, with care for every range. `quick.h` has shortcuts to the same.
//
// A monoid says what some consecutive steps do to a sequence: `none` is no steps, `then` appends
// more, and a rule's `advance` appends one. A gradient is a scan of a second monoid, the Carry, run
// backwards: `admit` adds the gradient of one result to it, and `retreat` takes it back over a
// step.
#pragma once

#include "cuda/numbers.h"

namespace jaxops::gpu {

// h -> gain * h + offset.
template <class Number>
struct Affine {
  Number gain, offset;

  JAXOPS_DEVICE static Affine none() { return {Number::one(), Number::zero()}; }
  JAXOPS_DEVICE Affine normalized() const { return {gain.normalized(), offset.normalized()}; }
  JAXOPS_DEVICE Affine then(Affine later) const {
    return {later.gain.times(gain), later.gain.times_plus(offset, later.offset)};
  }
  JAXOPS_DEVICE Affine times(Number gate) const { return {gate.times(gain), gate.times(offset)}; }
};

// The defaults of the rules, each of which binds a monoid to the arrays of one op.
template <class T_>
struct Rule {
  using T = T_;
  static constexpr int kInputs = 1;
  static constexpr const char *kInputNames[] = {"x"}, *kGradientNames[] = {"dx"};
  static constexpr bool kHasInitial = false;  // if so, it takes no ids and is never exclusive
  static constexpr bool kGradientIsReversed = false;
  static constexpr bool kCarryNeedsStates = false;  // the gradients always do
};

// Its gradient is the same scan, the other way round.
template <class T>
struct RunningSum : Rule<T> {
  static constexpr bool kGradientIsReversed = true;
  using Number = Sum<T>;
  struct Monoid {
    Number sum;
    JAXOPS_DEVICE static Monoid none() { return {Number::zero()}; }
    JAXOPS_DEVICE Monoid normalized() const { return {sum.normalized()}; }
    JAXOPS_DEVICE Monoid then(Monoid later) const { return {sum.plus(later.sum)}; }
  };
  using Carry = Monoid;

  JAXOPS_DEVICE static T padding(int) { return 0; }  // an input that changes nothing
  JAXOPS_DEVICE static Monoid advance(Monoid state, const T* x) {
    return state.then({Number::of(*x)});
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
    JAXOPS_DEVICE Monoid then(Monoid later) const { return {later.product.times_or_zero(product)}; }
  };
  using Carry = Affine<Number>;

  JAXOPS_DEVICE static T padding(int) { return 1; }
  JAXOPS_DEVICE static Monoid advance(Monoid state, const T* x) {
    return state.then({Number::lasting(*x)});
  }
  JAXOPS_DEVICE static T value(Monoid state) { return state.product.value(); }
  JAXOPS_DEVICE static Carry admit(Carry carry, Monoid, T grad) {
    return {carry.gain, carry.offset.plus(Number::lasting(grad))};
  }
  JAXOPS_DEVICE static Carry retreat(Carry carry, Monoid before, const T* x, T* dx) {
    *dx = before.product.times_or_zero(carry.offset).value();
    return carry.times(Number::lasting(*x));
  }
};

template <class T>
struct RunningLogSumExp : Rule<T> {
  using Number = Sum<T>;
  static constexpr bool kCarryNeedsStates = true;
  JAXOPS_DEVICE static T share_between(T a, T b) {
    return exp_in_units(a == b ? 0 : -std::fabs(a - b) * kExpUnits<T>);
  }

  // The sum of exp(x - peak), less the 1 of the peak so that log1p can keep what is far below it.
  struct Monoid {
    T peak, rest;
    // A finite start makes -inf weigh nothing, with no test for it.
    JAXOPS_DEVICE static Monoid none() { return {kLowest<T>, -1}; }
    JAXOPS_DEVICE Monoid normalized() const { return *this; }
    JAXOPS_DEVICE Monoid then(Monoid later) const {
      const T share = share_between(peak, later.peak);
      const bool rises = later.peak > peak;
      return {rises ? later.peak : peak,
              (rises ? later.rest : rest) + ((rises ? rest : later.rest) + 1) * share};
    }
  };
  // The sum of grad / total * exp(lowest - peak). A product of each step's decay would do as well,
  // but for its roundings, which compound where the data keeps rising.
  struct Carry {
    T lowest;
    Number sum;
    JAXOPS_DEVICE static Carry none() { return {kInfinity<T>, Number::zero()}; }
    JAXOPS_DEVICE Carry normalized() const { return {lowest, sum.normalized()}; }
    JAXOPS_DEVICE Carry then(Carry other) const {
      const Number share = Number::of(share_between(lowest, other.lowest));
      const bool falls = other.lowest < lowest;
      const Carry leading = falls ? other : *this;
      return {leading.lowest, share.times_plus(falls ? sum : other.sum, leading.sum)};
    }
  };

  JAXOPS_DEVICE static T padding(int) { return -kInfinity<T>; }
  JAXOPS_DEVICE static Monoid advance(Monoid state, const T* x) {
    const T share = share_between(state.peak, *x);
    return *x > state.peak ? Monoid{*x, state.rest * share + share}
                           : Monoid{state.peak, state.rest + share};
  }
  JAXOPS_DEVICE static T value(Monoid state) { return state.peak + log_of_one_plus(state.rest); }
  JAXOPS_DEVICE static Carry admit(Carry carry, Monoid shown, T grad) {
    const T total = shown.rest + 1;
    return carry.then({shown.peak, Number::lasting(total == 0 ? 0 : grad / total)});
  }
  JAXOPS_DEVICE static Carry retreat(Carry carry, Monoid, const T* x, T* dx) {
    *dx = Number::lasting(share_between(*x, carry.lowest)).times_or_zero(carry.sum).value();
    return carry;
  }
};

// h = a * h + b, from a given state. A zero gate erases even a NaN.
template <class T>
struct Recurrence : Rule<T> {
  using Number = Extended<T>;
  using Monoid = Affine<Number>;
  using Carry = Affine<Number>;
  static constexpr int kInputs = 2;
  static constexpr const char *kInputNames[] = {"a", "b"}, *kGradientNames[] = {"da", "db"};
  static constexpr bool kHasInitial = true;

  JAXOPS_DEVICE static T padding(int input) { return input == 0; }
  JAXOPS_DEVICE static Monoid advance(Monoid state, const T* step) {
    return state.then({Number::of(step[0]), Number::of(step[1])});
  }
  JAXOPS_DEVICE static T value(Monoid state) { return state.offset.value(); }
  JAXOPS_DEVICE static Carry admit(Carry carry, Monoid, T grad) {
    return {carry.gain, carry.offset.plus(Number::of(grad))};
  }
  JAXOPS_DEVICE static Carry retreat(Carry carry, Monoid before, const T* step, T* gradients) {
    gradients[0] = carry.offset.times_or_zero(before.offset).value();
    gradients[1] = carry.offset.value();
    return carry.times(Number::of(step[0]));
  }
};

}  // namespace jaxops::gpu
