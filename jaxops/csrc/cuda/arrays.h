// A call's arrays in device memory: their formats, and how an operand broadcasts.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/numbers.h"
#include "cuda/variants.h"
#include "runtime/view.h"

namespace jaxops::gpu {

// The axes of a result, around the one that is scanned.
struct Shape {
  Shape(const Buffer& array, int64_t trailing)
      : dims(array.dims, array.dims + array.rank), axis(array.rank - 1 - trailing) {
    if (trailing < 0 || trailing >= array.rank) refuse(array.name, "has too few axes");
  }
  Shape with(int at, int64_t size) const {
    Shape changed = *this;
    changed.dims[at] = size;
    return changed;
  }
  View view() const { return {product(0, axis), dims[axis], product(axis + 1, dims.size())}; }

  std::vector<int64_t> dims;
  int axis;

 private:
  int64_t product(int first, int end) const {
    int64_t size = 1;
    for (int at = first; at < end; ++at) size = checked_product({size, dims[at]});
    return size;
  }
};

// From a row-major index over some axes to an offset in an array that may lack some of them.
class Strides {
 public:
  // From the innermost axis out. Neighbours merge if the array has both or neither.
  void add_axis(const Buffer& array, int64_t size, int64_t stride) {
    if (size == 1) return;
    if (rank_ && stride == strides_[rank_ - 1] * sizes_[rank_ - 1]) {
      sizes_[rank_ - 1] *= size;
      return;
    }
    if (rank_ == kMostAxes) refuse(array.name, "is broadcast along too many separate axes");
    sizes_[rank_] = size, strides_[rank_++] = stride;
  }

  // Whether the offset is the index times `innermost()`.
  bool is_linear() const { return rank_ <= 1; }
  bool is_constant() const { return is_linear() && !innermost(); }
  int64_t innermost() const { return strides_[0]; }
  bool are_multiples_of(int64_t size) const {
    return std::all_of(strides_, strides_ + rank_, [size](int64_t x) { return x % size == 0; });
  }

  JAXOPS_DEVICE int64_t offset(int64_t index) const {
    int64_t offset = 0;
    int axis = 0;
    JAXOPS_UNROLL_BY(1)
    for (; axis < rank_ - 1; ++axis) {
      const int64_t above = index / sizes_[axis];
      offset += (index - above * sizes_[axis]) * strides_[axis];
      index = above;
    }
    return offset + index * strides_[axis];
  }

 private:
  static constexpr int kMostAxes = 8;
  int64_t sizes_[kMostAxes] = {}, strides_[kMostAxes] = {};
  int rank_ = 0;
};

template <class V, int N>
struct alignas(sizeof(V) * N < 16 ? sizeof(V) * N : 16) Pack {
  JAXOPS_DEVICE V& operator[](int i) { return items[i]; }
  JAXOPS_DEVICE V operator[](int i) const { return items[i]; }
  V items[N];
};

// The addresses of elements that lie `stride` apart. Each takes one instruction.
JAXOPS_DEVICE auto strided(char* first, int stride) {
  return [first = opaque(first), stride](int k, int item_bytes) {
    return first + int64_t(opaque(stride)) * (k * item_bytes);
  };
}

// An array of T. If that is float, it may be stored as a half type.
template <class T>
class Floats {
 public:
  Floats() = default;
  Floats(const Buffer& array, std::initializer_list<int64_t> shape)
      : data(static_cast<char*>(array.sized(shape))),
        item_bytes(array.item_bytes()),
        is_float16_(array.dtype == Dtype::kFloat16) {
    if (array.dtype != kDtypeOf<T> && !(kMayBeHalf && array.is_half())) {
      refuse(array.name, "has the wrong dtype");
    }
  }

  JAXOPS_ANYWHERE bool is_given() const { return item_bytes; }
  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }
  bool is_bfloat16() const { return item_bytes == 2 && !is_float16_; }
  // The same, where the compiler is to know how it is stored.
  template <Variant kVariant>
  JAXOPS_DEVICE Floats as() const {
    Floats known = *this;
    if (kVariant & kBfloat16) known.item_bytes = 2, known.is_float16_ = false;
    if (kVariant & kFloat32) known.item_bytes = 4, known.one_ = 1;
    return known;
  }
  JAXOPS_DEVICE bool is_half() const { return kMayBeHalf && item_bytes == 2; }
  JAXOPS_DEVICE char* address(int64_t element) const { return data + element * item_bytes; }

  // Loads the element at `at(k, item bytes)` wherever `is_there(k)`, and zero elsewhere. The bits
  // are left for `decode`, so that nothing need wait for them yet.
  template <int K, class At, class IsThere>
  JAXOPS_DEVICE void fetch(At at, IsThere is_there, Bits<T> (&bits)[K]) const {
    const auto load = [&](auto stored) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        const char* place = at(k, sizeof(stored));
        bits[k] = is_there(k) ? *reinterpret_cast<const decltype(stored)*>(place) : 0;
        if (sizeof(stored) == 2) bits[k] = opaque(int(bits[k]));  // or it would be widened later
      }
    };
    is_half() ? load(uint16_t()) : load(Bits<T>());
  }
  // The same for neighbours, whose address is a multiple of their size. They are for `decode<2>`.
  template <int K>
  JAXOPS_DEVICE void fetch_vector(const char* at, Bits<T> (&bits)[K]) const {
    const auto load = [&](auto words) {
      words = *reinterpret_cast<const decltype(words)*>(at);
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) bits[k] = k * sizeof(T) < sizeof(words) ? words[k] : 0;
    };
    is_half() ? load(Pack<Bits<T>, K / 2>()) : load(Pack<Bits<T>, K>());
  }
  // Each word of a half type holds `kEach` elements.
  template <int kEach = 1, int K>
  JAXOPS_DEVICE void decode(const Bits<T> (&bits)[K], T (&values)[K]) const {
    const auto convert = [&](auto element) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) values[k] = element(k, bits[k / kEach]);
    };
    if (!is_half()) {
      convert([&](int k, Bits<T>) { return reinterpret<T>(bits[k]) * one_; });
    } else if (is_float16_) {
      convert(
          [](int k, uint32_t x) { return k % kEach ? from_float16<1>(x) : from_float16<0>(x); });
    } else {
      convert(
          [](int k, uint32_t x) { return reinterpret<float>(k % kEach ? x & ~0xffff : x << 16); });
    }
  }
  JAXOPS_DEVICE T load(const char* at, bool is_there) const {
    Bits<T> bits[1];
    T value[1];
    fetch([at](int, int) { return at; }, [is_there](int) { return is_there; }, bits);
    decode(bits, value);
    return value[0];
  }

  // For a half type, two to a word.
  template <int K>
  JAXOPS_DEVICE void encode(const T (&values)[K], uint32_t (&pairs)[K / 2]) const {
    const auto convert = [&](auto pair) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; k += 2) pairs[k / 2] = pair(values[k], values[k + 1]);
    };
    if (is_float16_) {
      convert([](float x, float y) { return to_float16(x, y); });
    } else {
      convert([](float x, float y) { return to_bfloat16(x, y); });
    }
  }
  template <int K, class At, class IsThere>
  JAXOPS_DEVICE void store(At at, IsThere is_there, const T (&values)[K]) const {
    const auto write = [&](auto element) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        char* place = at(k, sizeof(element(k)));
        if (is_there(k)) *reinterpret_cast<decltype(element(k))*>(place) = element(k);
      }
    };
    if (!is_half()) return write([&](int k) { return values[k]; });
    uint32_t pairs[K / 2];
    encode(values, pairs);
    write([&](int k) { return uint16_t(pairs[k / 2] >> k % 2 * 16); });
  }
  JAXOPS_DEVICE void store(char* at, T value) const {
    const T pair[] = {value, value};
    store([at](int, int) { return at; }, [](int k) { return k == 0; }, pair);
  }

  char* data = nullptr;
  int item_bytes = 0;

 private:
  static constexpr bool kMayBeHalf = sizeof(T) == 4;
  bool is_float16_ = false;
  T one_ = 1;  // a plain copy would be made before the test, for half types too
};

// Bits that mark steps, `kWordSteps` of them to a word.
struct Marks {
  Marks() = default;
  Marks(const Buffer& array, std::initializer_list<int64_t> shape)
      : data(array.as<int32_t>(shape)) {}

  static Shape shape_for(const Shape& steps) {
    return steps.with(steps.axis, ceil_div(steps.dims[steps.axis], kWordSteps));
  }

  const int32_t* data = nullptr;
};

// An operand has each axis of a Shape whole, or at size 1. It is read where it lies, which serves
// shared gates, ids, and whatever the examples of a `vmap` share. One that is absent has no data.
template <class Storage>
struct Operand : Storage {
  Operand() = default;
  Operand(const Buffer& array, const Shape& shape) : Storage(array, {array.leading(0)}) {
    if (array.rank != int(shape.dims.size())) refuse(array.name, "has the wrong rank");
    int64_t stride = 1;
    for (int axis = array.rank - 1; axis >= 0; stride *= array.dims[axis--]) {
      const int64_t size = shape.dims[axis], own = array.dims[axis] == 1 ? 0 : stride;
      if (array.dims[axis] != size && array.dims[axis] != 1)
        refuse(array.name, "has the wrong size");
      if (axis == shape.axis) {
        step = own;
      } else {
        (axis < shape.axis ? outer : inner).add_axis(array, size, own);
      }
    }
  }
  static Operand if_given(const Call& call, std::string_view name, const Shape& shape) {
    return call.has_operand(name) ? Operand(call.operand(name), shape) : Operand();
  }

  static Operand result(const Call& call, std::string_view name, const Shape& shape) {
    const View view = shape.view();
    call.result(name).sized({view.outer, view.length, view.inner});
    return {call.result(name), shape};
  }
  static Operand result_if_wanted(const Call& call, std::string_view name, const Shape& shape) {
    return call.has_result(name) ? result(call, name, shape) : Operand();
  }

  // Where a sequence starts. Its elements are `step` apart.
  JAXOPS_DEVICE int64_t start_of(int64_t row, int64_t column) const {
    return outer.offset(row) + inner.offset(column);
  }

  int64_t step = 0;
  Strides outer, inner;
};

}  // namespace jaxops::gpu
