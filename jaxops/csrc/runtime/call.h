// What a kernel is given, and how it is registered. Only handler.cc knows XLA.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/team.h"

namespace jaxops {

enum class Dtype { kFloat32, kFloat64, kInt32, kBool, kOther };

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float>     ? Dtype::kFloat32
                           : std::is_same_v<T, double>  ? Dtype::kFloat64
                           : std::is_same_v<T, int32_t> ? Dtype::kInt32
                           : std::is_same_v<T, uint8_t> ? Dtype::kBool
                                                        : Dtype::kOther;

inline int64_t checked_product(std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(product, size, &product)) {
      throw std::invalid_argument("a size is out of range");
    }
  }
  return product;
}

struct Buffer {
  void* data;
  Dtype dtype;
  const int64_t* dims;
  int rank;

  // The size of the axis that has `trailing` axes after it.
  int64_t dim(int trailing) const {
    if (trailing >= rank) throw std::invalid_argument("an array has too few axes");
    return dims[rank - 1 - trailing];
  }
  // The product of all axes but the last `trailing`.
  int64_t leading(int trailing) const {
    int64_t product = 1;
    for (int axis = 0; axis < rank - trailing; ++axis) {
      product = checked_product({product, dims[axis]});
    }
    return product;
  }
  // The only way to the data: the kernel says how much of it it will touch.
  template <class T>
  T* as(std::initializer_list<int64_t> shape) const {
    if (dtype != kDtypeOf<T>) throw std::invalid_argument("an array has the wrong dtype");
    if (leading(0) != checked_product(shape)) {
      throw std::invalid_argument("an array has the wrong size");
    }
    return static_cast<T*>(data);
  }
};

struct Call {
  std::vector<Buffer> inputs, results;
  std::vector<int64_t> options;
  Pool pool;
};

using Kernel = void (*)(const Call&);

// A static object of this type adds its kernels to the library.
struct Registration {
  Registration(std::initializer_list<std::pair<const char*, Kernel>> kernels);
};

}  // namespace jaxops
