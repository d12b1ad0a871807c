// A scan of sequences too short to be worth packing. Each lane gathers its own.
#pragma once

#include "scanner.h"

namespace jaxops {

constexpr int kShortLength = 8;

template <class R, bool kBackward>
JAXOPS_LOOP void scan_short(const ScanProblem<R, kBackward> problem, int64_t first, int64_t last) {
  using X = typename R::X;
  constexpr int kInputs = kBackward ? R::kBackwardInputs : R::kInputs;
  const auto& arrays = problem.arrays;
  const int64_t steps = problem.steps(problem.view.length);
  for (; first < last; first += kLanes) {
    // Lanes past the last sequence repeat it.
    const auto sequence = [&](int lane) { return std::min(first + lane, last - 1); };
    int64_t starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      starts[lane] = problem.first_step(sequence(lane));
      problem.fill_edge(starts[lane], problem.view.length, 1);
    }
    const auto write = [&](int output, int64_t t, const X& values) {
      auto* row = arrays.outputs[output] + t * arrays.stride;
      unroll<kLanes>([&](auto lane) { row[starts[lane]] = values[lane]; });
    };
    X inputs[kShortLength][kInputs];
    for (int64_t t = 0; t < steps; ++t) {
      unroll<kInputs>([&](auto i) {
        const auto* row = arrays.inputs[i] + t * arrays.stride;
        inputs[t][i] = X::generate([&](int lane) { return row[starts[lane]]; });
      });
    }

    const X given = X::generate([&](int lane) { return problem.given_for(sequence(lane)); });
    auto state = R::start(given);
    if constexpr (kBackward) {
      typename R::Link links[kShortLength];
      for (int64_t t = 0; t < steps; ++t) links[t] = R::advance(state, inputs[t]);
      auto carry = R::seed(given);
      for (int64_t t = steps - 1; t >= 0; --t) {
        X gradients[R::kGradients];
        R::retreat(carry, links[t], inputs[t], gradients);
        unroll<R::kGradients>([&](auto i) { write(i, t, gradients[i]); });
      }
    } else {
      for (int64_t t = 0; t < steps; ++t) {
        R::advance(state, inputs[t]);
        write(0, t, R::value(state));
      }
    }
  }
}

}  // namespace jaxops
