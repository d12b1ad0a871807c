// Picks the instance of a kernel's template that a call needs.
#pragma once

#include "runtime/call.h"
#include "simd/numbers.h"

namespace jaxops {

template <class T, int N, template <class> class Rule, class F>
void run_carefully_if_needed(const Call& call, F& kernel) {
  using Quick = Math<T, N, false>;
  constexpr int kHazards = Rule<Quick>::kHazards;
  Team team(call.pool, kHazards);
  kernel(Quick(), team);
  if constexpr (kHazards != kNoHazards) {
    if (team.met_hazard()) {
      Team careful(call.pool, kNoHazards);
      kernel(Math<T, N, true>(), careful);
    }
  }
}

// Calls `kernel(Math(), team)` for the call's dtype: in doubles, and then in Extended numbers if
// that met one of `Rule`'s hazards.
template <template <class> class Rule, int N = kLanes, class F>
void dispatch(const Call& call, F kernel) {
  if (call.inputs.at(0).dtype == Dtype::kFloat32) {
    run_carefully_if_needed<float, N, Rule>(call, kernel);
  } else {
    run_carefully_if_needed<double, N, Rule>(call, kernel);
  }
}

// As `dispatch`, with one lane if rows of `width` columns cannot fill a vector.
template <template <class> class Rule, class F>
void dispatch_on_width(const Call& call, int64_t width, F kernel) {
  width < kLanes ? dispatch<Rule, 1>(call, kernel) : dispatch<Rule>(call, kernel);
}

}  // namespace jaxops
