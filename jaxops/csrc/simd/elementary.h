// exp and log1p on vectors, to within a few units in the last place.
#pragma once

#include "simd/lanes.h"

namespace jaxops {

// Whether a * b + c is sure to be rounded once. Clang fuses nothing while it keeps status flags.
#if defined(__FMA__) && defined(__OPTIMIZE__) && !defined(__clang__)
constexpr bool kFusesProducts = true;
#else
constexpr bool kFusesProducts = false;
#endif

constexpr double kLn2 = 0.693147180559945309417;

// The unbiased exponent of a number whose sign bit is clear.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> exponent_field(const Lanes<Bits<T>, N>& bits) {
  const auto rounder = bits_of(Lanes<T, N>(kRounder<T>));
  return reinterpret<T>((bits >> kMantissaBits<T>) | rounder) - (kRounder<T> + kExponentBias<T>);
}

// The sum of `coefficient(kFirst + i) * x^i` for i below kCount. Halving it, as Estrin does, gives
// a far shorter chain of dependent steps than Horner's rule, and that chain is what limits speed.
template <int kCount, int kFirst = 0, class X, class F>
JAXOPS_INLINE X polynomial(const X& x, F coefficient) {
  if constexpr (kCount == 1) {
    return coefficient(std::integral_constant<int, kFirst>());
  } else {
    constexpr int kLow = kCount > 8 ? 8 : kCount > 4 ? 4 : kCount > 2 ? 2 : 1;
    X power = x;
    unroll<kLow == 8 ? 3 : kLow / 2>([&](auto) { power = power * power; });
    return polynomial<kCount - kLow, kFirst + kLow>(x, coefficient) * power +
           polynomial<kLow, kFirst>(x, coefficient);
  }
}

constexpr double inverse_factorial(int n) { return n ? inverse_factorial(n - 1) / n : 1; }
// Minimises the largest relative error of exp, 1e-7, within half of ln 2 from zero.
constexpr double kExpFit[] = {1,           0.999999707,  0.499991492,
                              0.166676366, 0.0418979763, 0.00829030612};

template <class T, int kPower>
constexpr T kExpCoefficient = sizeof(T) == 4 ? kExpFit[kPower] : inverse_factorial(kPower);

template <class T>
constexpr int kExpTerms = sizeof(T) == 4 ? 6 : 14;
template <class T>
constexpr T kExpRounder = kRounder<T> + kExponentBias<T>;

// x, less the nearest multiple of ln 2. `biased` is x / ln 2 + kExpRounder + kScale.
template <int kScale = 0, class T, int N>
JAXOPS_INLINE Lanes<T, N> reduced_for_exp(const Lanes<T, N>& x, const Lanes<T, N>& biased) {
  constexpr T kLn2High = 0.693145751953125;  // few bits, so that its multiples are exact
  constexpr T kLn2Low = 1.42860682030941723212e-6;
  const Lanes<T, N> n = biased - (kExpRounder<T> + kScale);
  return kFusesProducts && sizeof(T) == 4 ? x - n * T(kLn2) : x - n * kLn2High - n * kLn2Low;
}

// exp(x) * 2^kScale where that is a normal number, or NaN.
template <int kScale = 0, class T, int N>
JAXOPS_INLINE Lanes<T, N> exp_from(const Lanes<T, N>& x, const Lanes<T, N>& biased) {
  const Lanes<T, N> series = polynomial<kExpTerms<T>>(reduced_for_exp<kScale>(x, biased),
                                                      [](auto i) { return kExpCoefficient<T, i>; });
  return series * reinterpret<T>(bits_of(biased) << kMantissaBits<T>);
}

// exp(x) for x <= 64 or NaN. What would be subnormal is zero.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> flushed_exp(const Lanes<T, N>& x) {
  // Clamped there, the exponent's field is all zeros, and so is the result. NaN passes `max`.
  const Lanes<T, N> clamped = max(T(-kExponentBias<T> * kLn2), x);
  return exp_from(clamped, clamped * T(1 / kLn2) + kExpRounder<T>);
}

// exp(x) for any x. It is zero from a little above the smallest normal number.
template <class T, int N>
JAXOPS_INLINE Lanes<T, N> overflowing_exp(const Lanes<T, N>& x) {
  constexpr T kLow = (1 - kExponentBias<T>)*kLn2, kHigh = (2 + kExponentBias<T>)*kLn2;
  const Lanes<T, N> clamped = min(kHigh, max(kLow, x));
  const Lanes<T, N> half = exp_from<-1>(clamped, clamped * T(1 / kLn2) + (kExpRounder<T> - 1));
  return half + half;
}

// A number from 0 to 1, as `whole + part`. Near 1, the whole is 1 and the part is negative, and
// keeps the digits that the sum would round away. Elsewhere the whole is 0.
template <class T, int N>
struct Fraction {
  Lanes<T, N> whole, part;

  Lanes<T, N> rounded() const { return whole + part; }
  Lanes<double, N> in_doubles() const { return convert<double>(whole) + convert<double>(part); }
  // This where `mask` is set, and 1 elsewhere.
  Fraction or_one_unless(const Lanes<Bits<T>, N>& mask) const {
    return {select(mask, whole, Lanes<T, N>(1)), zero_unless(mask, part)};
  }
};

// `flushed_exp(x)` for x <= 0 or NaN.
template <class T, int N>
JAXOPS_INLINE Fraction<T, N> exp_as_fraction(const Lanes<T, N>& x) {
  using X = Lanes<T, N>;
  const X clamped = max(T(-kExponentBias<T> * kLn2), x);
  const X biased = clamped * T(1 / kLn2) + kExpRounder<T>, r = reduced_for_exp(clamped, biased);
  const X tail =
      r * polynomial<kExpTerms<T> - 1, 1>(r, [](auto i) { return kExpCoefficient<T, i>; });
  const X power = reinterpret<T>(bits_of(biased) << kMantissaBits<T>);
  const X whole = zero_unless(power == 1, power);
  return {whole, tail * power + (power - whole)};
}

// exp(x) * 2^kScale, or NaN. It is held between the smallest normal number and the largest power
// of two, or a little above them.
template <int kScale, class T, int N>
JAXOPS_INLINE Lanes<T, N> clamped_exp(const Lanes<T, N>& x) {
  constexpr T kLow = (1.25 - kExponentBias<T> - kScale) * kLn2;
  constexpr T kHigh = (0.25 + kExponentBias<T> - kScale) * kLn2;
  const Lanes<T, N> clamped = min(kHigh, max(kLow, x));
  const Lanes<T, N> biased = clamped * T(1 / kLn2) + (kExpRounder<T> + kScale);
  return exp_from<kScale>(clamped, biased);
}

// Has the kernel start again on its careful pass, if overflow is one of its hazards.
template <class T, int N>
JAXOPS_INLINE void raise_overflow_if(const Lanes<T, N>& mask) {
  if (any(mask)) {
    volatile float largest = std::numeric_limits<float>::max();
    largest = largest * 2;
  }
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
  const X s = f / (f + 2);
  return k * T(kLn2) + s * polynomial<kTerms>(s * s, [](int i) { return T(2) / (2 * i + 1); });
}

}  // namespace jaxops
