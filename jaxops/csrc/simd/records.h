// Treats a struct of vectors as one vector.
#pragma once

#include <tuple>

#include "simd/lanes.h"

namespace jaxops {

// A record is a Lanes, or a struct whose `fields()` ties records together.
template <class F, class T, int N, class Other>
JAXOPS_INLINE void zip_fields(Lanes<T, N>& a, Other& b, F&& f) {
  f(a, b);
}
template <class F, class Record, class Other>
JAXOPS_INLINE auto zip_fields(Record& a, Other& b, F&& f) -> decltype(a.fields(), void()) {
  unroll<std::tuple_size_v<decltype(a.fields())>>(
      [&](auto i) { zip_fields(std::get<i>(a.fields()), std::get<i>(b.fields()), f); });
}

// Fills `to`, a record of any number of lanes, with one lane of `from`.
template <class To, class From>
JAXOPS_INLINE To broadcast_lane(From& from, int lane) {
  To to;
  zip_fields(to, from, [lane](auto& field, auto& source) { field = source[lane]; });
  return to;
}
template <class To, class From>
JAXOPS_INLINE void set_lane(To& to, int lane, From from) {
  zip_fields(to, from, [lane](auto& field, auto& source) { field.set(lane, source[0]); });
}

}  // namespace jaxops
