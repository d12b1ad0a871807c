// The forward pass of a scan over one bundle. An array of states has one for each vector.
#pragma once

#include "runtime/named.h"
#include "scan/bundle.h"
#include "simd/numbers.h"

namespace jaxops {

template <class Step, class M>
JAXOPS_INLINE Step load_step(const Panel<M>& panel, int64_t at) {
  return generate_fields<Step>([&](int i) {
    const auto values = load<M::N>(panel.inputs[i] + at);
    if (M::N > 1) prefetch_near(panel.inputs[i] + at, panel.upcoming[i]);
    return values;
  });
}

template <class R, bool kWrites, class M>
JAXOPS_LOOP void advance_tile(const Panel<M> panel, int64_t width, int64_t steps,
                              typename R::State* states) {
  constexpr int N = M::N;
  const Columns<N> columns{width};
  const int64_t vectors = columns.vectors();
  const auto advance = [&](int64_t v, int64_t begin, int64_t end) {
    auto state = states[v];
    for (int64_t t = begin; t < end; ++t) {
      const int64_t at = t * panel.stride + columns.offset(v);
      R::advance(state, load_step<typename R::Inputs>(panel, at));
      if constexpr (kWrites) store(R::value(state), panel.outputs[0] + at, panel.policy);
    }
    states[v] = state;
  };
  if (N > 1 && vectors > 8) {  // wide enough to read straight through, a row at a time
    for (int64_t t = 0; t < steps; ++t) {
      for (int64_t v = 0; v < vectors; ++v) advance(v, t, t + 1);
    }
    return;
  }
  const int64_t at_once = vectors == 1 ? steps : vectors <= 2 ? 8 : 4;
  for (int64_t t = 0; t < steps; t += at_once) {
    for (int64_t v = 0; v < vectors; ++v) advance(v, t, std::min(steps, t + at_once));
  }
}

template <class R, bool kWrites, class M>
void sweep_forward(Bundle<M>& bundle, typename R::State* states) {
  const int64_t tile = bundle.is_packed() ? kPackedSteps : bundle.steps();
  for (int64_t begin = 0; begin < bundle.steps(); begin += tile) {
    const int64_t end = std::min(bundle.steps(), begin + tile);
    advance_tile<R, kWrites>(bundle.read(begin, end, kFieldCount<typename R::Inputs>),
                             bundle.width(), end - begin, states);
    if (kWrites) bundle.write(begin, end);
  }
}

}  // namespace jaxops
