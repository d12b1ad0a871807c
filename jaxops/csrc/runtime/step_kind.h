// What a step of a selective scan does to the state, as `_ops/state_space/steps.py` marks it in the
// operand "restarts". That may be boolean, if no step is skipped.
#pragma once

#include <cstdint>

namespace jaxops {

enum StepKind : uint8_t { kContinues, kRestarts, kSkipped };

}  // namespace jaxops
