// Gives each lane a sequence whose steps are neighbours in memory.
#pragma once

#include "simd/arrays.h"

namespace jaxops {

// Takes the lanes of `a` and `b` in turn, within each block of four.
template <class Register, size_t... I>
JAXOPS_INLINE void interleave(Register& a, Register& b, std::index_sequence<I...>) {
  const Register low = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes)...>(a, b);
  b = shuffle<(I / 4 * 4 + I % 4 / 2 + 2 + I % 2 * kLanes)...>(a, b);
  a = low;
}

template <class T, int kStride = 1>
JAXOPS_INLINE void transpose(Lanes<T, kLanes>* rows) {
  // To exchange single floats takes twice the instructions that interleaving them does.
  constexpr bool kInterleaves = sizeof(T) == 4 && kStride == 1;
  unroll<kLanes>([&](auto i) {
    if constexpr (i & kStride) {
      return;
    } else if constexpr (kInterleaves) {
      interleave(rows[i].r[0], rows[i + 1].r[0], std::make_index_sequence<kLanes>());
    } else {
      exchange<kStride>(rows[i], rows[i + kStride]);
    }
  });
  if constexpr (2 * kStride < kLanes) transpose<T, 2 * kStride>(rows);
  if constexpr (kInterleaves) {
    unroll<kLanes / 4>([&](auto i) { std::swap(rows[4 * i + 1], rows[4 * i + 2]); });
  }
}

// Two vectors hold kLanes rows of two.
template <int kColumn, class X, size_t... I>
JAXOPS_INLINE X column_of_pairs(const X* vectors, std::index_sequence<I...>) {
  X out;
  out.r[0] = shuffle<(2 * I + kColumn)...>(vectors[0].r[0], vectors[1].r[0]);
  return out;
}
template <int kHalf, class X, size_t... I>
JAXOPS_INLINE X pairs_of_columns(const X* columns, std::index_sequence<I...>) {
  X out;
  out.r[0] =
      shuffle<(kHalf * kLanes / 2 + I / 2 + I % 2 * kLanes)...>(columns[0].r[0], columns[1].r[0]);
  return out;
}

// Three vectors hold kLanes rows of three. The numbers of one column all lie in different lanes, so
// two blends collect them, and one shuffle puts them in order.
template <int kColumn, class X, size_t... I>
JAXOPS_INLINE X column_of_triples(const X* vectors, std::index_sequence<I...>) {
  X out = vectors[0];
  auto& lanes = out.r[0];
  lanes = shuffle<(I + ((I + kLanes) % 3 == kColumn) * kLanes)...>(lanes, vectors[1].r[0]);
  lanes = shuffle<(I + ((I + 2 * kLanes) % 3 == kColumn) * kLanes)...>(lanes, vectors[2].r[0]);
  lanes = shuffle<(3 * I + kColumn) % kLanes...>(lanes, lanes);
  return out;
}

// The inverse, in place. For 4 or 8 lanes, to multiply by 3 is to divide by it.
template <class X, size_t... I>
JAXOPS_INLINE void triples_of_columns(X* vectors, std::index_sequence<I...>) {
  const auto a = shuffle<3 * I % kLanes...>(vectors[0].r[0], vectors[0].r[0]);
  const auto b = shuffle<3 * (I + kLanes - 1) % kLanes...>(vectors[1].r[0], vectors[1].r[0]);
  const auto c = shuffle<3 * (I + kLanes - 2) % kLanes...>(vectors[2].r[0], vectors[2].r[0]);
  unroll<3>([&](auto v) {
    constexpr int kFirst = v * kLanes;
    const auto two = shuffle<(I + ((kFirst + I) % 3 == 1) * kLanes)...>(a, b);
    vectors[v].r[0] = shuffle<(I + ((kFirst + I) % 3 == 2) * kLanes)...>(two, c);
  });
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
