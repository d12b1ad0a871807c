// Picks the instance of a kernel's template that a call needs.
#pragma once

#include "runtime/call.h"
#include "runtime/underflow.h"
#include "simd/numbers.h"

namespace jaxops {

template <class T, int N, template <class> class RuleFor, class F>
void run_carefully_if_needed(const Call& call, F& kernel) {
  using Quick = Math<T, N, false>;
  using Rule = RuleFor<Quick>;
  constexpr bool kMayUnderflow = !Quick::kIsDouble && !Rule::kFactors.empty();
  Team team(call.pool, kMayUnderflow ? Rule::kHazards & ~FE_UNDERFLOW : Rule::kHazards);
  kernel(Quick(), team);
  if constexpr (Rule::kHazards != kNoHazards) {
    if (team.met_hazard() || (kMayUnderflow && team.met_underflow() &&
                              underflow_can_show(call, Rule::kFactors, Rule::kZeroErasesNan))) {
      Team careful(call.pool, kNoHazards);
      kernel(Math<T, N, true>(), careful);
    }
  }
}

// Calls `kernel(Math(), team)` for the data's dtype: in doubles, and then in extended numbers if
// that met one of the rule's hazards. The rule is a reducer or a monoid.
template <template <class> class RuleFor, int N = kLanes, class F>
void dispatch(const Call& call, Dtype dtype, F kernel) {
  if (dtype == Dtype::kFloat32) {
    run_carefully_if_needed<float, N, RuleFor>(call, kernel);
  } else {
    run_carefully_if_needed<double, N, RuleFor>(call, kernel);
  }
}

// As `dispatch`, with one lane if rows of `width` columns cannot fill a vector.
template <template <class> class RuleFor, class F>
void dispatch_on_width(const Call& call, Dtype dtype, int64_t width, F kernel) {
  width < kLanes ? dispatch<RuleFor, 1>(call, dtype, kernel)
                 : dispatch<RuleFor>(call, dtype, kernel);
}

}  // namespace jaxops
