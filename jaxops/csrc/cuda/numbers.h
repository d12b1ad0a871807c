// The number types that the CUDA kernels scan in. They follow `_numerics/extended.py`.
#pragma once

#include <cmath>

#include "cuda/block.h"
#include "simd/arithmetic.h"

namespace jaxops::gpu {

template <class To, class From>
JAXOPS_DEVICE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// `exp(x)` is `exp_in_units(x * kExpUnits<T>)`.
template <class T>
constexpr T kExpUnits = sizeof(T) == 4 ? 1.4426950408889634 : 1;
JAXOPS_DEVICE float exp_in_units(float x) { return quick_exp2(x); }
JAXOPS_DEVICE double exp_in_units(double x) { return std::exp(x); }

// For -1, and for 0 or more.
JAXOPS_DEVICE double log_of_one_plus(double x) { return std::log1p(x); }
JAXOPS_DEVICE float log_of_one_plus(float x) {
  // A least-squares fit, within 2e-8 from 0 to 1/4.
  const float tail =
      -0.49999809f + x * (0.33322456f + x * (-0.24793109f + x * (0.18231119f - x * 0.09322674f)));
  const float of_large = quick_log2(1 + x) * 0.69314718f;
  return std::fabs(x) < 0.25f ? x + x * (x * tail) : of_large;
}

template <class T>
struct Plain {
  T number;

  JAXOPS_DEVICE static Plain of(T x) { return {x}; }
  JAXOPS_DEVICE static Plain lasting(T x) { return {x}; }
  JAXOPS_DEVICE static Plain zero() { return {0}; }
  // Zero times an infinity is zero, as in Extended.
  JAXOPS_DEVICE Plain times_or_zero(Plain other) const {
    const bool erases = (number == 0) & (std::fabs(other.number) == kInfinity<T>);
    return {number * (erases ? 0 : other.number)};
  }
  JAXOPS_DEVICE Plain times_plus(Plain earlier, Plain other) const {
    return times_or_zero(earlier).plus(other);
  }
  JAXOPS_DEVICE Plain plus(Plain other) const { return {number + other.number}; }
  JAXOPS_DEVICE Plain normalized() const { return *this; }
  JAXOPS_DEVICE T value() const { return number; }
};

// mantissa * 2^exponent. The products that pass from thread to thread are in these, since they
// outgrow even float64.
//
// A zero is marked in the exponent, so it erases whatever the mantissa holds. Nothing erases a NaN
// in the exponent. The mantissa may drift for a few dozen products, and must then be `normalized`.
template <class T>
struct Extended {
  T mantissa, exponent;

  JAXOPS_DEVICE static Extended zero() { return {1, kZeroExponent}; }
  JAXOPS_DEVICE static Extended one() { return {1, 0}; }

  JAXOPS_DEVICE static Extended of(T x) {
    const bool is_subnormal = std::fabs(x) < kSmallestNormal<T>;
    const auto bits = reinterpret<Bits<T>>(is_subnormal ? x * T(Bits<T>{1} << kDigits) : x);
    const Bits<T> field = bits & kField;
    const T exponent = exponent_of(field, is_subnormal ? -kDigits : 0);
    return {field == kField ? x : reinterpret<T>((bits ^ field) | kOne),
            x == 0 ? kZeroExponent : exponent};
  }
  // `x * 2^shift`, where x is normal or zero.
  JAXOPS_DEVICE static Extended of_normal(T x, int shift) {
    const auto bits = reinterpret<Bits<T>>(x);
    return {reinterpret<T>((bits & ~kField) | kOne),
            x == 0 ? kZeroExponent : exponent_of(bits & kField, shift)};
  }
  // As `of`, but a NaN outlasts a zero factor.
  JAXOPS_DEVICE static Extended lasting(T x) {
    const Extended number = of(x);
    return {number.mantissa, x != x ? x : number.exponent};
  }

  // An `earlier` zero does not erase a NaN.
  JAXOPS_DEVICE Extended times(Extended earlier) const {
    return {mantissa * earlier.mantissa,
            mantissa != mantissa ? exponent : exponent + earlier.exponent};
  }
  // A last product, in which either zero erases a NaN.
  JAXOPS_DEVICE Extended times_or_zero(Extended other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  // `times(earlier).plus(other)`, rounded once.
  JAXOPS_DEVICE Extended times_plus(Extended earlier, Extended other) const {
    const Extended product = times(earlier);
    const T gap = product.exponent - other.exponent;
    const bool leads = gap > 0;
    const T scale = power_of_two(std::fmax(-std::fabs(gap), T(1 - kBias)));
    const T addend = other.live() * (leads ? scale : 1);
    const T total = product.is_zero()
                        ? addend
                        : std::fma(mantissa * (leads ? 1 : scale), earlier.mantissa, addend);
    const T level = total == 0 ? kZeroExponent : leads ? product.exponent : other.exponent;
    return {total, level + gap * 0};  // the last term passes on a NaN
  }
  JAXOPS_DEVICE Extended plus(Extended other) const { return one().times_plus(*this, other); }
  JAXOPS_DEVICE Extended normalized() const {
    const Extended part = of(mantissa);
    return is_zero() ? zero() : Extended{part.mantissa, part.exponent + exponent};
  }
  JAXOPS_DEVICE Extended shifted(int power) const { return {mantissa, exponent + power}; }
  JAXOPS_DEVICE T value() const {
    const T first = clamped(exponent);
    return live() * power_of_two(clamped(exponent - first)) * power_of_two(first) + exponent * 0;
  }

 private:
  static constexpr int kDigits = kMantissaBits<T>, kBias = kExponentBias<T>;
  static constexpr T kZeroExponent = -1e27;
  static constexpr Bits<T> kField = Bits<T>(2 * kBias + 1) << kDigits;
  static constexpr Bits<T> kOne = Bits<T>(kBias) << kDigits;

  JAXOPS_DEVICE static T exponent_of(Bits<T> field, int shift) {
    return reinterpret<T>(field >> kDigits | reinterpret<Bits<T>>(kRounder<T>)) -
           (kRounder<T> + kBias - shift);
  }
  JAXOPS_DEVICE bool is_zero() const { return exponent < kZeroExponent / 2; }
  JAXOPS_DEVICE T live() const { return is_zero() ? 0 : mantissa; }
  JAXOPS_DEVICE static T clamped(T power) {
    return std::fmin(std::fmax(power, T(1 - kBias)), T(kBias));
  }
  JAXOPS_DEVICE static T power_of_two(T power) {
    return reinterpret<T>(reinterpret<Bits<T>>(power + (kRounder<T> + kBias)) << kDigits);
  }
};

// No sum of T overflows in it.
template <class T>
using Sum = std::conditional_t<sizeof(T) == 4, Plain<double>, Extended<double>>;

}  // namespace jaxops::gpu
