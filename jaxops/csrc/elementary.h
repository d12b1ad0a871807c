// exp and log1p on vectors, to within a few units in the last place.
#pragma once

#include "lanes.h"

namespace jaxops {

template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
// Adding this leaves the nearest whole number in the low bits of the mantissa.
template <class T>
constexpr T kRounder = T{1.5} * (Bits<T>{1} << kMantissaBits<T>);

constexpr double kLn2 = 0.693147180559945309417;

// 2 to the power of `rounded - kRounder`, which must be the exponent of a normal number.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> power_of_rounded(const Lanes<T, N>& rounded) {
  return reinterpret<T>((bits_of(rounded) + kExponentBias<T>) << kMantissaBits<T>);
}

// The unbiased exponent of a number whose sign bit is clear.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> exponent_field(const Lanes<Bits<T>, N>& bits) {
  const auto rounder = bits_of(Lanes<T, N>(kRounder<T>));
  return reinterpret<T>((bits >> kMantissaBits<T>) | rounder) - (kRounder<T> + kExponentBias<T>);
}

constexpr double inverse_factorial(int n) { return n ? inverse_factorial(n - 1) / n : 1; }

// exp(x) for x <= 0 or NaN. What would be subnormal is zero.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> exp_of_gap(const Lanes<T, N>& x) {
  using X = Lanes<T, N>;
  constexpr int kDegree = sizeof(T) == 4 ? 6 : 13;
  constexpr T kLn2High = 0.693145751953125;  // few bits, so that its multiples are exact
  constexpr T kLn2Low = 1.42860682030941723212e-6;
  const X rounded = x * T(1 / kLn2) + kRounder<T>;
  const X n = rounded - kRounder<T>;
  const X r = x - n * kLn2High - n * kLn2Low;
  X series = T(inverse_factorial(kDegree));
  unroll<kDegree>([&](auto i) {
    constexpr T kCoefficient = inverse_factorial(kDegree - 1 - i);
    series = series * r + kCoefficient;
  });
  return zero_unless(~(x < T((1 - kExponentBias<T>)*kLn2)), series * power_of_rounded(rounded));
}

// log(1 + x) for finite x >= 0, or NaN.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> log1p(const Lanes<T, N>& x) {
  using X = Lanes<T, N>;
  constexpr int kTerms = sizeof(T) == 4 ? 5 : 11;
  // 1 + x = 2^k * (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const auto root_half = bits_of(X(T(0.707106781186547524401)));
  const auto bits = bits_of(x + 1) + (bits_of(X(1)) - root_half);
  const X k = exponent_field<T>(bits);
  const X mantissa = reinterpret<T>((bits & ((Bits<T>{1} << kMantissaBits<T>)-1)) + root_half);
  const X f = select(x >= T(0.4), mantissa - 1, x);
  const X s = f / (f + 2), square = s * s;
  X series = T(2) / (2 * kTerms - 1);
  unroll<kTerms - 1>([&](auto i) { series = series * square + T(2) / (2 * (kTerms - i) - 3); });
  return k * T(kLn2) + s * series;
}

}  // namespace jaxops
