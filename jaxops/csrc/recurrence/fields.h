// The numbers that a recurrence runs in: real ones with the range of a Math, or complex ones.
#pragma once

#include <complex>

#include "runtime/named.h"
#include "simd/numbers.h"

namespace jaxops {

template <class M>
struct Reals {
  static constexpr int N = M::N;
  static constexpr bool kTransposes = N > 1;
  using OneLane = Reals<typename M::OneLane>;
  using X = typename M::X;
  using Number = typename M::Number;
  using Input = typename M::Input;
  using Output = typename M::Output;

  template <class Pointer>
  static Pointer array(const Buffer& buffer, int64_t size, int64_t width) {
    return pointer_to<Pointer>(buffer, size, width);
  }
  static Number read(const Input& from) { return M::up(load<N>(from)); }
  static void write(const Number& number, const Output& to) { store(M::down(number), to); }
  static Number of(const X& real) { return M::up(real); }
  static X rounded(const Number& number) { return M::down(number); }
  static Number gated(const Number& gate, const Number& h) {
    // One lane waits for each step in turn, and a mask would lengthen that wait.
    if constexpr (N == 1 && !M::kCareful) return gate[0] != 0 ? gate * h : 0;
    return erasing_product(gate, h);
  }
};

template <class T, int N>
struct Complex {
  Lanes<T, N> real, imag;
  auto fields() { return std::tie(real, imag); }

  typename Lanes<T, N>::Mask is_nonzero() const { return (real != 0) | (imag != 0); }
  Complex zero_unless(const typename Lanes<T, N>::Mask& mask) const {
    return {jaxops::zero_unless(mask, real), jaxops::zero_unless(mask, imag)};
  }
  friend Complex operator+(const Complex& a, const Complex& b) {
    return {a.real + b.real, a.imag + b.imag};
  }
  friend Complex operator*(const Complex& a, const Complex& b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  friend Complex product_or_zero(const Complex& a, const Complex& b) {
    return (a * b).zero_unless(a.is_nonzero() & b.is_nonzero());
  }
};

// Stored in T, and computed in `Wide`. A vector's lanes hold the first and the second half of its
// numbers in turn.
template <class T, class Wide, int N_>
struct Complexes {
  static constexpr int N = N_;
  static constexpr bool kTransposes = false;
  using OneLane = Complexes<T, Wide, 1>;
  using X = Lanes<T, N>;
  using Number = Complex<Wide, N>;
  using Input = const std::complex<T>*;
  using Output = std::complex<T>*;

  template <class Pointer>
  static Pointer array(const Buffer& buffer, int64_t size, int64_t) {
    return buffer.as<std::complex<T>>({size});
  }
  static Number read(Input from) {
    const T* parts = reinterpret_cast<const T*>(from);
    const Complex<T, N> stored = exchanged({X::load(parts), X::load(parts + N)});
    return {convert<Wide>(stored.real), convert<Wide>(stored.imag)};
  }
  static void write(const Number& number, Output to) {
    const Complex<T, N> stored = exchanged({convert<T>(number.real), convert<T>(number.imag)});
    stored.real.store(reinterpret_cast<T*>(to));
    stored.imag.store(reinterpret_cast<T*>(to) + N);
  }
  static Number of(const X& real) {
    const auto in_turn = [&](int lane) { return real[lane / 2 + lane % 2 * (N / 2)]; };
    return {Lanes<Wide, N>::generate(in_turn), 0};
  }
  static Number gated(const Number& gate, const Number& h) {
    if constexpr (N == 1) return any(gate.is_nonzero()) ? gate * h : Number{0, 0};
    return (gate * h).zero_unless(gate.is_nonzero());
  }

 private:
  static Complex<T, N> exchanged(Complex<T, N> number) {
    if constexpr (N > 1) exchange<1>(number.real, number.imag);
    return number;
  }
};

}  // namespace jaxops
