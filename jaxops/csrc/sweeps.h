// The passes of a scan over one bundle. Each array of states or carries has one for each vector.
#pragma once

#include "bundle.h"
#include "numbers.h"

namespace jaxops {

template <class X, int kCount, class T>
JAXOPS_INLINE std::array<X, kCount> load_step(const Panel<T>& panel, int64_t at) {
  std::array<X, kCount> values;
  unroll<kCount>([&](auto i) {
    values[i] = X::load(panel.inputs[i] + at);
    if (sizeof(X) >= kVectorBytes) prefetch_near(panel.inputs[i] + at, panel.upcoming[i]);
  });
  return values;
}

// Calls `step(state, index, at)` for each step and vector, with the state in registers for a few
// steps at a time. `index` counts them from zero, and `at` is their place in the panel.
template <int N, bool kBackwards, class State, class F>
JAXOPS_INLINE void for_each_step(int64_t stride, int64_t width, int64_t steps, State* states,
                                 F step) {
  const Columns<N> columns{width};
  const int64_t vectors = columns.vectors();
  if (N > 1 && vectors > 8) {  // wide enough to read straight through, a row at a time
    for (int64_t i = 0; i < steps; ++i) {
      const int64_t t = kBackwards ? steps - 1 - i : i;
      for (int64_t v = 0; v < vectors; ++v) {
        State state = states[v];
        step(state, t * vectors + v, t * stride + columns.offset(v));
        states[v] = state;
      }
    }
    return;
  }
  const int64_t at_once = vectors == 1 ? steps : vectors <= 2 ? 8 : 4;
  for (int64_t done = 0; done < steps; done += at_once) {
    const int64_t last = std::min(steps, done + at_once);
    for (int64_t v = 0; v < vectors; ++v) {
      State state = states[v];
      for (int64_t i = done; i < last; ++i) {
        const int64_t t = kBackwards ? steps - 1 - i : i;
        step(state, t * vectors + v, t * stride + columns.offset(v));
      }
      states[v] = state;
    }
  }
}

template <class R, int N, bool kWrites, class T>
JAXOPS_LOOP void advance_tile(const Panel<T> panel, int64_t width, int64_t steps,
                              typename R::State* states) {
  for_each_step<N, false>(panel.stride, width, steps, states,
                          [&](auto& state, int64_t, int64_t at) {
                            R::advance(state, load_step<Lanes<T, N>, R::kInputs>(panel, at).data());
                            if constexpr (kWrites)
                              R::value(state).store(panel.outputs[0] + at, panel.policy);
                          });
}

template <class R, int N, bool kWrites, class T>
void sweep_forward(Bundle<T>& bundle, typename R::State* states) {
  const int64_t tile = bundle.tile_steps();
  for (int64_t begin = 0; begin < bundle.steps(); begin += tile) {
    const int64_t end = std::min(bundle.steps(), begin + tile);
    advance_tile<R, N, kWrites>(bundle.read(begin, end, R::kInputs), bundle.width(), end - begin,
                                states);
    if (kWrites) bundle.write(begin, end);
  }
}

// What a chunk does to the carry that enters it: `gain * carry + own`.
template <class Number>
struct Response {
  Number gain, own;
  auto fields() { return std::tie(gain, own); }
};

// Keeps the state at the start of each tile, and replays the tiles from the last to the first, so
// that its memory does not grow with the length.
template <class R>
class BackwardSweep {
 public:
  using T = typename R::T;
  using X = typename R::X;
  using Number = typename R::Number;
  using State = typename R::State;
  static constexpr int N = R::Math::N;

  // With Numbers for carries it writes the gradients. With Responses it only measures them.
  template <class Carry>
  void run(Bundle<T>& bundle, const State* starts, Carry* carries) {
    if (bundle.steps() == 0) return;
    const int64_t width = bundle.width(), vectors = Columns<N>{width}.vectors();
    const int64_t tile = std::min(bundle.tile_steps(), bundle.steps());
    const int64_t tiles = tile == bundle.steps() ? 1 : ceil_div(bundle.steps(), tile);
    State* checkpoints = checkpoints_.reserve(tiles * vectors);
    links_.reserve(tile * vectors);
    std::copy_n(starts, vectors, checkpoints);
    for (int64_t i = 1; i < tiles; ++i) {
      State* states =
          std::copy_n(checkpoints + (i - 1) * vectors, vectors, checkpoints + i * vectors) -
          vectors;
      advance_tile<R, N, false>(bundle.read((i - 1) * tile, i * tile, R::kInputs), width, tile,
                                states);
    }
    for (int64_t i = tiles - 1; i >= 0; --i) {
      const int64_t begin = i * tile, end = std::min(bundle.steps(), begin + tile);
      Panel<T> panel = bundle.read(begin, end, R::kBackwardInputs);
      if (!bundle.is_packed() && tiles > 1)
        panel.upcoming.fill(-tile * panel.stride * int64_t{sizeof(T)});
      if constexpr (kLinks<Carry>) link(panel, width, end - begin, checkpoints + i * vectors);
      if (!bundle.is_packed()) panel.upcoming.fill(-bundle.read(0, 0, 0).upcoming[0]);
      retreat(panel, width, end - begin, carries);
      if (std::is_same_v<Carry, Number>) bundle.write(begin, end);
    }
  }

 private:
  template <class Carry>
  static constexpr bool kLinks = std::is_same_v<Carry, Number> || R::kCarryNeedsLinks;

  JAXOPS_LOOP void link(const Panel<T> panel, int64_t width, int64_t steps, State* states) const {
    auto* links = links_.data();
    for_each_step<N, false>(
        panel.stride, width, steps, states, [&](State& state, int64_t i, int64_t at) {
          links[i] = R::advance(state, load_step<X, R::kInputs>(panel, at).data());
        });
  }

  template <class Carry>
  JAXOPS_LOOP void retreat(const Panel<T> panel, int64_t width, int64_t steps,
                           Carry* carries) const {
    const auto* links = links_.data();
    for_each_step<N, true>(
        panel.stride, width, steps, carries, [&](Carry& carry, int64_t i, int64_t at) {
          const auto inputs = load_step<X, R::kBackwardInputs>(panel, at);
          X gradients[R::kGradients];
          if constexpr (std::is_same_v<Carry, Number>) {
            R::retreat(carry, links[i], inputs.data(), gradients);
            unroll<R::kGradients>(
                [&](auto k) { gradients[k].store(panel.outputs[k] + at, panel.policy); });
          } else {
            const auto link = kLinks<Carry> ? links[i] : typename R::Link{};
            R::retreat(carry.own, link, inputs.data(), gradients);
            carry.gain = R::amplify(R::gain(link, inputs.data()), carry.gain);
          }
        });
  }

  Scratch<State> checkpoints_;
  Scratch<typename R::Link> links_;
};

}  // namespace jaxops
