// Lets a loop use plain pointers, by converting a half type a block at a time.
#pragma once

#include "simd/arrays.h"

namespace jaxops {

constexpr int64_t kStagedItems = 1024;  // a few such blocks fit the first cache

template <Format kFormat>
JAXOPS_LOOP void widen(const uint16_t* from, int64_t count, float* to) {
  const Flexible<const float> halves(from, kFormat);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    prefetch_near(from + i, kPrefetchBytes);
    store(load<kLanes>(halves + i), to + i);
  }
  for (; i < count; ++i) store(load<1>(halves + i), to + i);
}

template <Format kFormat>
JAXOPS_LOOP void narrow(const float* from, int64_t count, uint16_t* to) {
  const Flexible<float> halves(to, kFormat);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(load<kLanes>(from + i), halves + i);
  for (; i < count; ++i) store(load<1>(from + i), halves + i);
}

// Room for up to kStagedItems of an array. An array that is already plain is used where it lies.
template <class T>
struct Stage {
  const T* read(const T* array, int64_t) { return array; }
  const float* read(const Flexible<const float>& array, int64_t count) {
    if (array.format == Format::kFloat32) return array.as<float>();
    const bool is_bfloat16 = array.format == Format::kBfloat16;
    (is_bfloat16 ? widen<Format::kBfloat16> : widen<Format::kFloat16>)(array.as<uint16_t>(), count,
                                                                       items);
    return items;
  }

  // Where to write, until `close`. If `keeps_old`, that starts with what the array holds.
  T* open(T* array, int64_t, bool) { return array; }
  float* open(const Flexible<float>& array, int64_t count, bool keeps_old) {
    if (array.format == Format::kFloat32) return array.as<float>();
    if (keeps_old) read({array.data, array.format}, count);
    return items;
  }
  void close(T*, int64_t) {}
  void close(const Flexible<float>& array, int64_t count) {
    if (array.format == Format::kFloat32) return;
    const bool is_bfloat16 = array.format == Format::kBfloat16;
    (is_bfloat16 ? narrow<Format::kBfloat16> : narrow<Format::kFloat16>)(items, count,
                                                                         array.as<uint16_t>());
  }
  bool holds(const T* pointer) const { return pointer == items; }

  alignas(64) T items[kStagedItems];
};

}  // namespace jaxops
