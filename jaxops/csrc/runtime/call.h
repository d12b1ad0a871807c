// What a kernel is given, and how it is registered. Only the handlers know XLA.
#pragma once

#include <atomic>
#include <complex>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "runtime/team.h"

namespace jaxops {

enum class Dtype {
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat16,
  kComplex64,
  kComplex128,
  kInt32,
  kByte,  // a boolean too
  kOther
};

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float>     ? Dtype::kFloat32
                           : std::is_same_v<T, double>  ? Dtype::kFloat64
                           : std::is_same_v<T, int32_t> ? Dtype::kInt32
                           : std::is_same_v<T, uint8_t> ? Dtype::kByte
                                                        : Dtype::kOther;
template <class T>
constexpr Dtype kDtypeOf<std::complex<T>> = sizeof(T) == 4 ? Dtype::kComplex64 : Dtype::kComplex128;

// Ends the call with the error "<subject> <fault>", which XLA passes on to Python.
[[noreturn]] void refuse(std::string_view subject, std::string_view fault);

inline int64_t checked_product(std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(product, size, &product)) {
      refuse("a size", "is out of range");
    }
  }
  return product;
}

// Set once a kernel has asked for an array or an option. Their copies share it.
using IsKnown = std::atomic<bool>*;

struct Buffer {
  std::string_view name;
  void* data;
  Dtype dtype;
  const int64_t* dims;
  int rank;
  IsKnown is_known = nullptr;

  // The size of the axis that has `trailing` axes after it.
  int64_t dim(int trailing) const;
  // The product of all axes but the last `trailing`.
  int64_t leading(int trailing) const;

  int64_t item_bytes() const;
  bool is_half() const { return dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16; }

  // The only ways to the data: the kernel says how much of it it will touch.
  void* sized(std::initializer_list<int64_t> shape) const {
    if (leading(0) != checked_product(shape)) refuse(name, "has the wrong size");
    return data;
  }
  template <class T>
  T* as(std::initializer_list<int64_t> shape) const {
    if (dtype != kDtypeOf<T>) refuse(name, "has the wrong dtype");
    return static_cast<T*>(sized(shape));
  }
};

struct Option {
  std::string_view name;
  std::variant<bool, int64_t, double> value;
  IsKnown is_known = nullptr;
};

// Everything goes by the name that `call_kernel` gave it in Python. A missing name is an error,
// and so is one that the kernel never asks for.
struct Call {
  std::vector<Buffer> operands, results;
  std::vector<Option> options;
  Pool pool;               // on a CPU
  void* stream = nullptr;  // on a GPU

  bool has_array_of(Dtype dtype) const;
  bool has_operand(std::string_view name) const;
  bool has_result(std::string_view name) const;
  bool has_option(std::string_view name) const;
  const Buffer& operand(std::string_view name) const;
  const Buffer& result(std::string_view name) const;
  // T is bool, int64_t or double.
  template <class T>
  T option(std::string_view name) const;
};

using Kernel = void (*)(const Call&);

// A static object of this type adds its kernels to the library.
struct Registration {
  Registration(std::initializer_list<std::pair<const char*, Kernel>> kernels);
};

}  // namespace jaxops
