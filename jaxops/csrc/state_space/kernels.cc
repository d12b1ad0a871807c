// The kernels of selective_scan. They have the range of plain floats, and so no careful pass.
#include "state_space/sweeps.h"

namespace jaxops {
namespace {

template <class M>
int64_t strip_cost(const StateSpaceProblem<M>& problem) {
  return (problem.length + 1) * std::min<int64_t>(kStripChannels, problem.channels) *
         (problem.states + 1);
}

template <class M>
void forward(const Call& call) {
  const StateSpaceProblem<M> problem(call);
  const int64_t strips = problem.sequences * problem.strips_each();
  Team(call.pool, kNoHazards).run_ranges(strips, strip_cost(problem), [&](auto first, auto last) {
    ForwardSweeps<M> sweeps(problem);
    for (int64_t i = first; i < last; ++i) sweeps.run(problem.strip(i));
  });
}

// Adds the strips' shares in their order, whichever threads made them.
template <class M>
JAXOPS_LOOP void add_up_shares(const typename M::T* shares, int64_t strips, int64_t size,
                               typename M::Output total) {
  const auto add_up = [&](auto lanes, int64_t i) {
    Lanes<typename M::T, lanes> sum = 0;
    for (int64_t strip = 0; strip < strips; ++strip)
      sum = sum + load<lanes>(shares + strip * size + i);
    store(sum, total + i);
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) add_up(std::integral_constant<int, kLanes>(), i);
  for (; i < size; ++i) add_up(std::integral_constant<int, 1>(), i);
}

template <class M>
void backward(const Call& call) {
  const StateSpaceProblem<M> problem(call);
  const int64_t each = problem.strips_each(), strips = problem.sequences * each;
  const int64_t size = problem.length * problem.states, all = checked_product({strips, size});
  const Scratch<typename M::T> shares[] = {Scratch<typename M::T>(all),
                                           Scratch<typename M::T>(all)};
  Team team(call.pool, kNoHazards);
  team.run_ranges(strips, strip_cost(problem), [&](int64_t first, int64_t last) {
    BackwardSweeps<M> sweeps(problem);
    for (int64_t i = first; i < last; ++i) {
      sweeps.run(problem.strip(i), shares[0].data() + i * size, shares[1].data() + i * size);
    }
  });
  team.run_ranges(2 * problem.sequences, each * size, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const auto total = problem.output(i % 2 ? "dc" : "db", {problem.sequences, size});
      add_up_shares<M>(shares[i % 2].data() + i / 2 * each * size, each, size,
                       total + i / 2 * size);
    }
  });
}

// The loops read tiles, so one instance serves float32 and the half types at no cost.
using Float32 = Math<AnyFloat32, kLanes, false>;
using Float64 = Math<double, kLanes, false>;

template <Kernel kForFloat32, Kernel kForFloat64>
void by_dtype(const Call& call) {
  call.has_array_of(Dtype::kFloat64) ? kForFloat64(call) : kForFloat32(call);
}

const Registration kKernels{
    {"selective_scan", by_dtype<forward<Float32>, forward<Float64>>},
    {"selective_scan_bp", by_dtype<backward<Float32>, backward<Float64>>},
};

}  // namespace
}  // namespace jaxops
