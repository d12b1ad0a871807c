// Scans of sequences too short to be worth a bundle.
#pragma once

#include "scan/scanner.h"
#include "slices/short_slices.h"

namespace jaxops {

// Scans one vector of sequences through `read(input, step)` and `write(output, step, values)`.
template <class R, bool kBackward, class Count, class Read, class Write>
JAXOPS_INLINE void scan_few_steps(Count steps, const typename R::SequenceInputs& given, Read read,
                                  Write write) {
  using X = typename R::X;
  using Step = typename ScanProblem<R, kBackward>::Step;
  const auto step = [&](int64_t t) {
    return generate_fields<Step>([&](int i) { return read(i, t); });
  };
  const auto for_each_step = [&](auto visit) {
    if constexpr (std::is_integral_v<Count>) {
      for (int64_t t = 0; t < steps; ++t) visit(t);
    } else {
      unroll<Count::value>(visit);
    }
  };
  auto advance = [&, state = R::start(given)](int64_t t) mutable {
    if constexpr (R::kHasOpening) {
      if (t == 0) {
        if constexpr (!kBackward) write(0, 0, step(0).x);
        return R::open(state, step(0).x);
      }
    }
    const auto residual = R::advance(state, step(t));
    if constexpr (!kBackward) write(0, t, R::value(state));
    return residual;
  };
  if constexpr (kBackward) {
    typename R::Residual residuals[kShortLength];
    for_each_step([&](int64_t t) { residuals[t] = advance(t); });
    auto carry = R::seed(given);
    for_each_step([&](int64_t done) {
      const int64_t t = steps - 1 - done;
      typename R::Gradients gradients;
      R::retreat(carry, residuals[t], step(t), gradients);
      for_each_field(gradients, [&](int i, const X& values) { write(i, t, values); });
    });
  } else {
    for_each_step([&](int64_t t) { advance(t); });
  }
}

// Each lane takes a sequence of its own.
template <class R, bool kBackward>
JAXOPS_LOOP void scan_short_sequences(const ScanProblem<R, kBackward> problem, int64_t first,
                                      int64_t last) {
  using X = typename R::X;
  using Problem = ScanProblem<R, kBackward>;
  constexpr int kInputs = kFieldCount<typename Problem::Step>;
  constexpr int kOutputs = kFieldCount<typename Problem::Outputs>;
  const View& view = problem.view;
  const int64_t steps = problem.steps(view.length);
  const auto place = [&](int64_t t) { return problem.options.reverse ? steps - 1 - t : t; };
  using Block = ShortSlices<typename R::T>;
  Block inputs[kInputs], outputs[kOutputs];
  for (; first < last; first += Block::kMost) {
    const SliceRange range{view, first, std::min(last, first + Block::kMost), steps};
    for (int i = 0; i < kInputs; ++i) inputs[i].read(problem.arrays.inputs[i], range);
    const auto scan = [&](auto count) {
      for (int64_t v = 0; v < range.vectors(); ++v) {
        scan_few_steps<R, kBackward>(
            count, problem.given(first + v * kLanes, range.last),
            [&](int i, int64_t t) { return load<kLanes>(inputs[i].at(v, place(t))); },
            [&](int i, int64_t t, const X& values) { store(values, outputs[i].at(v, place(t))); });
      }
    };
    // Unrolled, the shortest keep their residuals in registers.
    if constexpr (std::is_same_v<typename R::Math, Math<float, kLanes, false>>) {
      steps == 2   ? scan(std::integral_constant<int, 2>())
      : steps == 3 ? scan(std::integral_constant<int, 3>())
                   : scan(steps);
    } else {
      scan(steps);
    }
    for (int i = 0; i < kOutputs; ++i) outputs[i].write(problem.arrays.outputs[i], range);
    for (int64_t i = first; problem.options.exclusive && i < range.last; ++i) {
      problem.fill_edge(problem.first_step(i), view.length, 1);
    }
  }
}

// Scans all the columns of `length` rows, from `row` on.
template <class R, bool kBackward>
JAXOPS_LOOP void scan_short_run(const ScanProblem<R, kBackward>& problem, int64_t row,
                                int64_t length) {
  using X = typename R::X;
  const auto& arrays = problem.arrays;
  const int64_t stride = arrays.stride;
  const Columns<R::Math::N> columns{problem.view.inner};
  const int64_t first = problem.first_step(row * columns.width, length);
  problem.fill_edge(first, length, columns.width);
  for (int64_t v = 0; v < columns.vectors(); ++v) {
    const int64_t at = first + columns.offset(v);
    scan_few_steps<R, kBackward>(
        problem.steps(length), {},
        [&](int i, int64_t t) { return load<R::Math::N>(arrays.inputs[i] + (at + t * stride)); },
        [&](int i, int64_t t, const X& values) {
          store(values, arrays.outputs[i] + (at + t * stride));
        });
  }
}

}  // namespace jaxops
