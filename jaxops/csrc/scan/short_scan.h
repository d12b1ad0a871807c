// Scans of sequences too short to be worth a bundle.
#pragma once

#include "scan/scanner.h"

namespace jaxops {

constexpr int kShortLength = 8;

// Scans one vector of sequences through `read(array, offset)` and `write(array, offset, values)`.
// The offset is from the first step, and is negative in reverse.
template <class R, bool kBackward, class Read, class Write>
JAXOPS_INLINE void scan_few_steps(const ScanProblem<R, kBackward>& problem, int64_t steps,
                                  const typename R::X& sequence_input, Read read, Write write) {
  using X = typename R::X;
  using Step = typename ScanProblem<R, kBackward>::Step;
  const auto& arrays = problem.arrays;
  Step inputs[kShortLength];
  auto advance = [&, state = R::start(sequence_input)](int64_t t) mutable {
    inputs[t] =
        generate_fields<Step>([&](int i) { return read(arrays.inputs[i], t * arrays.stride); });
    const auto residual = R::advance(state, inputs[t]);
    if constexpr (!kBackward) write(arrays.outputs[0], t * arrays.stride, R::value(state));
    return residual;
  };
  if constexpr (kBackward) {
    typename R::Residual residuals[kShortLength];
    for (int64_t t = 0; t < steps; ++t) residuals[t] = advance(t);
    auto carry = R::seed(sequence_input);
    for (int64_t t = steps - 1; t >= 0; --t) {
      typename R::Gradients gradients;
      R::retreat(carry, residuals[t], inputs[t], gradients);
      for_each_field(gradients, [&](int i, const X& values) {
        write(arrays.outputs[i], t * arrays.stride, values);
      });
    }
  } else {
    for (int64_t t = 0; t < steps; ++t) advance(t);
  }
}

// Each lane gathers a sequence of its own.
template <class R, bool kBackward>
JAXOPS_LOOP void scan_short_sequences(const ScanProblem<R, kBackward> problem, int64_t first,
                                      int64_t last) {
  using X = typename R::X;
  for (; first < last; first += kLanes) {
    // Lanes past the last sequence repeat it.
    const auto sequence = [&](int lane) { return std::min(first + lane, last - 1); };
    int64_t starts[kLanes];
    unroll<kLanes>([&](auto lane) { starts[lane] = problem.first_step(sequence(lane)); });
    for (int lane = 0; problem.options.exclusive && lane < kLanes; ++lane) {
      problem.fill_edge(starts[lane], problem.view.length, 1);
    }
    scan_few_steps(
        problem, problem.steps(problem.view.length),
        X::generate([&](int lane) { return problem.sequence_input(sequence(lane)); }),
        [&](const auto& array, int64_t offset) {
          return gather(array, [&](int lane) { return starts[lane] + offset; });
        },
        [&](const auto& array, int64_t offset, const X& values) {
          scatter(values, array, [&](int lane) { return starts[lane] + offset; });
        });
  }
}

// Scans all the columns of `length` rows, from `row` on.
template <class R, bool kBackward>
JAXOPS_LOOP void scan_short_run(const ScanProblem<R, kBackward>& problem, int64_t row,
                                int64_t length) {
  using X = typename R::X;
  const Columns<R::Math::N> columns{problem.view.inner};
  const int64_t first = problem.first_step(row * columns.width, length);
  problem.fill_edge(first, length, columns.width);
  for (int64_t v = 0; v < columns.vectors(); ++v) {
    const int64_t at = first + columns.offset(v);
    scan_few_steps(
        problem, problem.steps(length), 0,
        [&](const auto& array, int64_t offset) { return load<R::Math::N>(array + (at + offset)); },
        [&](const auto& array, int64_t offset, const X& values) {
          store(values, array + (at + offset));
        });
  }
}

}  // namespace jaxops
