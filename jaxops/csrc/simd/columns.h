// Cuts a row into vectors and strips.
#pragma once

#include "simd/lanes.h"

namespace jaxops {

// A row of `width` columns as whole vectors. The last one overlaps the one before, and
// computes the same values for the columns that they share, so no access needs a mask. A narrower
// row is one vector, which only a Flexible pointer can read.
template <int N>
struct Columns {
  int64_t width;
  int64_t vectors() const { return static_cast<uint64_t>(width + N - 1) / N; }
  int64_t offset(int64_t vector) const {
    return N == 1 ? vector : std::min(vector * N, std::max<int64_t>(width - N, 0));
  }
};

// Cuts `width` columns into strips of whole vectors. The last strip takes the remainder.
struct Strips {
  int64_t width, most;
  int64_t count() const { return std::max<int64_t>(1, ceil_div(width - kLanes + 1, most)); }
  int64_t first(int64_t strip) const { return strip * most; }
  int64_t size(int64_t strip) const { return strip + 1 == count() ? width - first(strip) : most; }
  int64_t widest() const { return std::min(width, most + kLanes - 1); }
};

}  // namespace jaxops
