// Runs any kernel on a batch whose examples share some operands.
#pragma once

#include "runtime/call.h"

namespace jaxops {

// The first `batch_rank` axes of each array are the batch, and an operand has size 1 along those
// that share it. The kernel is called on a few examples at a time, with no operand shared.
void run_on_batch(Kernel kernel, const Call& call, int64_t batch_rank);

}  // namespace jaxops
