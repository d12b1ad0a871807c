// Structs of vectors whose fields are named after a call's arrays.
#pragma once

#include <array>
#include <tuple>

#include "runtime/call.h"
#include "simd/arrays.h"

namespace jaxops {

// Declares a struct with a field of type X for each name. The names also pick the operands that
// the fields are loaded from, or the results that they are stored to.
#define JAXOPS_NAMED(Struct, ...)                            \
  struct Struct {                                            \
    X __VA_ARGS__;                                           \
    static constexpr std::string_view kNames = #__VA_ARGS__; \
    auto fields() { return std::tie(__VA_ARGS__); }          \
  }

struct Nothing {
  static constexpr std::string_view kNames = "";
  auto fields() { return std::tie(); }
};

template <class X>
JAXOPS_NAMED(Data, x);
template <class X>
JAXOPS_NAMED(Grad, grad);
template <class X>
JAXOPS_NAMED(DataAndGrad, x, grad);
template <class X>
JAXOPS_NAMED(Value, value);

template <class Named>
constexpr int kFieldCount = std::tuple_size_v<decltype(std::declval<Named&>().fields())>;

template <class Named>
constexpr std::string_view field_name(int index) {
  constexpr std::string_view kSeparator = ", ";
  std::string_view rest = Named::kNames;
  for (; index > 0; --index) rest.remove_prefix(rest.find(kSeparator) + kSeparator.size());
  return rest.substr(0, rest.find(kSeparator));
}

template <class Named, class F, size_t... I>
JAXOPS_INLINE Named generate_fields(F& field, std::index_sequence<I...>) {
  return {field(int{I})...};
}
// The struct whose field i is `field(i)`.
template <class Named, class F>
JAXOPS_INLINE Named generate_fields(F field) {
  return generate_fields<Named>(field, std::make_index_sequence<kFieldCount<Named>>());
}

// Calls `visit(i, field)` for each field.
template <class Named, class F>
JAXOPS_INLINE void for_each_field(Named& named, F visit) {
  unroll<kFieldCount<Named>>([&](auto i) { visit(int{i}, std::get<i>(named.fields())); });
}

inline Format format_of(const Buffer& array) {
  if (array.dtype == Dtype::kFloat32) return Format::kFloat32;
  if (!array.is_half()) refuse(array.name, "has the wrong dtype");
  return array.dtype == Dtype::kBfloat16 ? Format::kBfloat16 : Format::kFloat16;
}

// A Math's Input or Output for an array of `size` floats. A vector is read within a row of `width`.
template <class Pointer>
Pointer pointer_to(const Buffer& array, int64_t size, int64_t width = kLanes) {
  if constexpr (std::is_pointer_v<Pointer>) {
    return array.as<std::remove_const_t<std::remove_pointer_t<Pointer>>>({size});
  } else {
    const Format format = format_of(array);
    return {array.sized({size}), format, width};
  }
}

// An array for each field.
template <class Named, class Pointer>
using ArraysOf = std::array<Pointer, kFieldCount<Named>>;

template <class Named, class M>
auto operands_of(const Call& call, int64_t size, int64_t width) {
  ArraysOf<Named, typename M::Input> arrays;
  for (size_t i = 0; i < arrays.size(); ++i) {
    arrays[i] = pointer_to<typename M::Input>(call.operand(field_name<Named>(i)), size, width);
  }
  return arrays;
}

template <class Named, class M>
auto results_of(const Call& call, int64_t size, int64_t width) {
  ArraysOf<Named, typename M::Output> arrays;
  for (size_t i = 0; i < arrays.size(); ++i) {
    arrays[i] = pointer_to<typename M::Output>(call.result(field_name<Named>(i)), size, width);
  }
  return arrays;
}

}  // namespace jaxops
