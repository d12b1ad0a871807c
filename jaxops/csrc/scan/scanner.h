// A scan's arrays, and the scan of whole sequences by one thread.
#pragma once

#include "runtime/view.h"
#include "scan/backward_sweep.h"

namespace jaxops {

struct ScanOptions {
  bool exclusive, reverse;
};

template <bool kBackward, class R>
using SweepIf = std::conditional_t<kBackward, BackwardSweep<R>, std::tuple<>>;

// A scan's arrays. An exclusive scan is the inclusive scan of all steps but the last, with the
// output, or its gradient, one step further on. That leaves one step of the result to fill.
template <class R, bool kBackward>
struct ScanProblem {
  using T = typename R::T;

  ScanProblem(const Call& call, ScanOptions options) : view(call.inputs.at(0)), options(options) {
    arrays.n_inputs = kBackward ? R::kBackwardInputs : R::kInputs;
    arrays.n_outputs = kBackward ? R::kGradients : 1;
    arrays.stride = options.reverse ? -view.inner : view.inner;
    arrays.policy = store_policy<T>(view.elements(), view.inner == 1 ? view.length : view.inner);
    for (int i = 0; i < arrays.n_inputs; ++i)
      arrays.inputs[i] = call.inputs.at(i).template as<T>({view.elements()});
    for (int i = 0; i < arrays.n_outputs; ++i)
      arrays.outputs[i] = call.results.at(i).template as<T>({view.elements()});
    if (R::kIsGiven) given = call.inputs.at(arrays.n_inputs).template as<T>({view.slices()});
    result = arrays.outputs[0];
    if (options.exclusive && view.length > 1) {
      if (kBackward) {
        arrays.inputs[arrays.n_inputs - 1] += arrays.stride;
      } else {
        arrays.outputs[0] += arrays.stride;
      }
    }
  }

  int64_t steps(int64_t length) const { return length - options.exclusive; }
  // The first step of a sequence of `length` whose lowest element is at `lowest`.
  int64_t first_step(int64_t lowest, int64_t length) const {
    return options.reverse ? lowest + (length - 1) * view.inner : lowest;
  }
  int64_t first_step(int64_t sequence) const {
    return first_step(view.start_of(sequence), view.length);
  }
  T given_for(int64_t sequence) const { return R::kIsGiven ? given[sequence] : 0; }

  void fill_edge(int64_t first_step, int64_t length, int64_t width) const {
    if (!options.exclusive) return;
    T* edge = result + first_step + (kBackward ? (length - 1) * arrays.stride : 0);
    std::fill_n(edge, width, kBackward ? 0 : R::kIdentity);
  }

  const View view;
  const ScanOptions options;
  Panel<T> arrays{};
  const T* given = nullptr;
  T* result;
};

// One thread's means to scan whole sequences.
template <class R, bool kBackward>
class Scanner {
 public:
  using X = typename R::X;
  static constexpr int N = R::Math::N;

  explicit Scanner(const ScanProblem<R, kBackward>& problem)
      : problem_(problem), bundle_(problem.arrays) {}

  // Scans `width` neighbouring columns, the first of which is `sequence`.
  void scan_columns(int64_t lowest, int64_t length, int64_t width, int64_t sequence) {
    const int64_t first = problem_.first_step(lowest, length);
    problem_.fill_edge(first, length, width);
    bundle_.point_at_columns(first, width, problem_.steps(length));
    scan([&](int64_t column) { return sequence + column; });
  }

  void scan_sequences(int64_t first, int count) {
    const int64_t length = problem_.view.length;
    bundle_.point_at_sequences(count, problem_.steps(length), [&](int i) {
      const int64_t start = problem_.first_step(first + i);
      problem_.fill_edge(start, length, 1);
      return start;
    });
    scan([&](int64_t lane) { return first + std::min<int64_t>(lane, count - 1); });
  }

 private:
  template <class F>
  void scan(F sequence_of) {
    const Columns<N> columns{bundle_.width()};
    auto* states = states_.reserve(columns.vectors());
    auto* carries = carries_.reserve(kBackward ? columns.vectors() : 0);
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      const X given = X::generate(
          [&](int lane) { return problem_.given_for(sequence_of(columns.offset(v) + lane)); });
      states[v] = R::start(given);
      if constexpr (kBackward) carries[v] = R::seed(given);
    }
    if constexpr (kBackward) {
      backward_.run(bundle_, states, carries);
    } else {
      sweep_forward<R, N, true>(bundle_, states);
    }
  }

  const ScanProblem<R, kBackward>& problem_;
  Bundle<typename R::T> bundle_;
  Scratch<typename R::State> states_;
  Scratch<typename R::Number> carries_;
  SweepIf<kBackward, R> backward_;
};

}  // namespace jaxops
