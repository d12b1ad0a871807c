// Gives each lane a sequence whose steps are neighbours in memory.
#pragma once

#include "simd/arrays.h"

namespace jaxops {

template <class T, int kStride = 1>
JAXOPS_INLINE void transpose(Lanes<T, kLanes>* rows) {
  unroll<kLanes>([&](auto i) {
    if constexpr (!(i & kStride)) exchange<kStride>(rows[i], rows[i + kStride]);
  });
  if constexpr (2 * kStride < kLanes) transpose<T, 2 * kStride>(rows);
}

// Calls `map(i, values)` for each step of kLanes sequences that start `apart`, and may write what
// it returns. Their steps are neighbours in memory, in a `direction` of 1 or -1.
template <bool kWrites, class Input, class Output, class F>
JAXOPS_INLINE void map_transposed(Input inputs, Output outputs, int64_t apart, int64_t direction,
                                  int64_t steps, F map) {
  decltype(load<kLanes>(inputs)) square[kLanes];
  for (int64_t done = 0; done < steps; done += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, steps - done);
    const int64_t lowest = direction > 0 ? done : 1 - done - count;
    const auto at = [=](int64_t t) { return [=](int lane) { return lane * apart + lowest + t; }; };
    if (count == kLanes) {
      unroll<kLanes>([&](auto lane) { square[lane] = load<kLanes>(inputs + at(0)(lane)); });
      transpose(square);
    } else {
      for (int64_t t = 0; t < count; ++t) square[t] = gather(inputs, at(t));
    }
    for (int64_t i = 0; i < count; ++i) {
      auto& values = square[direction > 0 ? i : count - 1 - i];
      const auto mapped = map(done + i, values);
      if (kWrites) values = mapped;
    }
    if (kWrites && count == kLanes) {
      transpose(square);
      unroll<kLanes>([&](auto lane) { store(square[lane], outputs + at(0)(lane)); });
    } else if (kWrites) {
      for (int64_t t = 0; t < count; ++t) scatter(square[t], outputs, at(t));
    }
  }
}

}  // namespace jaxops
