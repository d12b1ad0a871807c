// The two number types that kernels accumulate in.
//
// A kernel runs in doubles first. If the processor's status flags then show that a value left
// their range, it runs again in Extended numbers, which have an exponent of their own.
#pragma once

#include "simd/arrays.h"
#include "simd/elementary.h"
#include "simd/records.h"

namespace jaxops {

template <int N>
using Doubles = Lanes<double, N>;

// mantissa * 2^exponent. A zero factor can erase a NaN in the mantissa, but none in the exponent.
template <int N>
struct Extended {
  using D = Doubles<N>;
  static constexpr double kZeroExponent = -1e18;  // below any other, so that sums align right

  D mantissa, exponent;
  auto fields() { return std::tie(mantissa, exponent); }

  Extended() = default;
  Extended(double value) : Extended(D(value)) {}
  Extended(const D& value) : Extended(of_any(value, 0)) {}
  // `value` is not subnormal.
  Extended(const D& value, const D& shift) {
    constexpr uint64_t kField = uint64_t{0x7ff} << kMantissaBits<double>;
    const auto bits = bits_of(value), field = bits & kField;
    const auto is_zero = value == 0;
    const auto is_special = is_zero | (reinterpret<double>(field) == kInfinity<double>);
    mantissa = select(is_special, value, reinterpret<double>((bits ^ field) | bits_of(D(1))));
    exponent = select(is_zero, min(kZeroExponent, shift), shift + exponent_field<double>(field));
  }

  static Extended of_any(const D& value, const D& shift) {
    const auto is_subnormal = abs(value) < std::numeric_limits<double>::min();
    return {value * select(is_subnormal, 0x1p64, D(1)), shift - zero_unless(is_subnormal, D(64))};
  }

  static D power_of_two(const D& exponent) {
    const D biased = min(1023, max(-1022, exponent)) + (kRounder<double> + kExponentBias<double>);
    return reinterpret<double>(bits_of(biased) << kMantissaBits<double>);
  }
  D value() const {
    const D first = min(1000, max(-1000, exponent));
    // The last term passes on a NaN in the exponent.
    return mantissa * power_of_two(first) * power_of_two(exponent - first) + exponent * 0;
  }

  friend Extended operator*(const Extended& a, const Extended& b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }
  friend Extended operator/(const Extended& a, const Extended& b) {
    return {a.mantissa / b.mantissa, a.exponent - b.exponent};
  }
  friend Extended operator+(const Extended& a, const Extended& b) {
    const D gap = a.exponent - b.exponent;
    const auto a_leads = gap > 0;
    const D trailing = select(a_leads, b.mantissa, a.mantissa) * power_of_two(negative_abs(gap));
    return {select(a_leads, a.mantissa, b.mantissa) + trailing,
            max(a.exponent, b.exponent) + gap * 0};
  }
  friend Extended operator-(const Extended& a, Extended b) {
    b.mantissa = 0 - b.mantissa;
    return a + b;
  }
  friend Extended sqrt(const Extended& a) {
    const D half = (a.exponent * 0.5 + kRounder<double>)-kRounder<double>;
    return {sqrt(a.mantissa * power_of_two(a.exponent - 2 * half)), half};
  }
};

// 1 / a, or 0 for 0.
template <int N>
JAXOPS_INLINE Doubles<N> inverse_or_zero(const Doubles<N>& a) {
  return zero_unless(a != 0, 1 / select(a == 0, 1, a));
}
template <int N>
JAXOPS_INLINE Extended<N> inverse_or_zero(const Extended<N>& a) {
  return {inverse_or_zero(a.mantissa), 0 - a.exponent};
}

// a * b, where a zero `a` erases any `b`, and a zero `b` erases an infinite `a`.
template <int N>
JAXOPS_INLINE Extended<N> erasing_product(const Extended<N>& a, const Extended<N>& b) {
  const auto erased = (a.mantissa == 0) | ((b.mantissa == 0) & ~is_nan(a.mantissa));
  return {zero_unless(~erased, a.mantissa * b.mantissa), a.exponent + b.exponent};
}
// In doubles, an infinite `a` times zero raises a flag, and the kernel starts again.
template <int N>
JAXOPS_INLINE Doubles<N> erasing_product(const Doubles<N>& a, const Doubles<N>& b) {
  return zero_unless(a != 0, a * b);
}

// a * b, where either zero erases anything.
template <int N>
JAXOPS_INLINE Doubles<N> product_or_zero(const Doubles<N>& a, const Doubles<N>& b) {
  return zero_unless((a != 0) & (b != 0), a * b);
}
template <int N>
JAXOPS_INLINE Extended<N> product_or_zero(const Extended<N>& a, const Extended<N>& b) {
  return {product_or_zero(a.mantissa, b.mantissa), a.exponent + b.exponent};
}

// In place of a type of data: each array is float32 or of a half type, and its rows may be narrow.
struct AnyFloat32;

#ifdef JAXOPS_SHORT_BUILD
constexpr bool kHasPlainFloat32 = false;
#else
constexpr bool kHasPlainFloat32 = true;  // an instance that need not ask how arrays are stored
#endif

// The types of one run of a kernel: N lanes of some data, in doubles or with care.
template <class Stored, int N_, bool kCareful_>
struct Math {
  static constexpr bool kIsFlexible = std::is_same_v<Stored, AnyFloat32>;
  using T = std::conditional_t<kIsFlexible, float, Stored>;
  using Input = std::conditional_t<kIsFlexible, Flexible<const float>, const T*>;
  using Output = std::conditional_t<kIsFlexible, Flexible<float>, T*>;
  static constexpr int N = N_;
  static constexpr bool kCareful = kCareful_;
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  using X = Lanes<T, N>;
  using Count = Lanes<Bits<T>, N>;
  using Number = std::conditional_t<kCareful, Extended<N>, Doubles<N>>;
  using OneLane = Math<Stored, 1, kCareful>;

  static Number up(const X& x) { return convert<double>(x); }
  static X down(const Number& number) {
    if constexpr (kCareful) {
      return convert<T>(number.value());
    } else {
      return convert<T>(number);
    }
  }
  // Counts are below 2^31, and signed numbers convert far more quickly.
  template <class To = double>
  static Lanes<To, N> counted(const Count& count) {
    return convert<To>(reinterpret<std::make_signed_t<Bits<T>>>(count));
  }

  // In a product, a zero wins over an infinity, but a NaN outlasts a zero.
  static Number factor(const X& x) {
    const Doubles<N> wider = convert<double>(x);
    if constexpr (kCareful) {
      return Number::of_any(wider, zero_unless(is_nan(wider), wider));
    } else {
      return wider;
    }
  }
  static Number product(const Number& a, const Number& b) {
    if constexpr (kCareful) {
      return erasing_product(a, b);
    } else {
      return a * b;
    }
  }
};

// Gives a struct that is templated on a Math `M` its names.
#define JAXOPS_USING_MATH            \
  using Math = M;                    \
  using T = typename M::T;           \
  using X = typename M::X;           \
  using Count = typename M::Count;   \
  using Number = typename M::Number; \
  using D = Doubles<M::N>

}  // namespace jaxops
