// The backward pass of a scan over one bundle. An array of carries has one for each vector.
#pragma once

#include "forward_sweep.h"

namespace jaxops {

// What a chunk does to the carry that enters it: `gain * carry + own`.
template <class Number>
struct Response {
  Number gain, own;
  auto fields() { return std::tie(gain, own); }
};

// Keeps the state at the start of each tile, and takes the tiles from the last to the first, so
// that its memory barely grows with the length. A tile is run forward, to leave a note for each
// block of steps, and then backward, with a block's links in registers.
template <class R>
class BackwardSweep {
 public:
  using T = typename R::T;
  using X = typename R::X;
  using Number = typename R::Number;
  using State = typename R::State;
  static constexpr int N = R::Math::N;

  // Writes the gradients.
  void run(Bundle<T>& bundle, const State* starts, Number* carries) {
    if (bundle.steps() == 0) return;
    const int64_t width = bundle.width(), vectors = Columns<N>{width}.vectors();
    const int64_t tile = tile_steps(bundle);
    const int64_t tiles = tile == bundle.steps() ? 1 : ceil_div(bundle.steps(), tile);
    State* checkpoints = checkpoints_.reserve(tiles * vectors);
    std::copy_n(starts, vectors, checkpoints);
    for (int64_t i = 1; i < tiles; ++i) {
      State* states = checkpoints + i * vectors;
      std::copy_n(states - vectors, vectors, states);
      advance_tile<R, N, false>(bundle.read((i - 1) * tile, i * tile, R::kInputs), width, tile,
                                states);
    }
    for (int64_t i = tiles - 1; i >= 0; --i) {
      const int64_t begin = i * tile, end = std::min(bundle.steps(), begin + tile);
      Panel<T> panel = bundle.read(begin, end, R::kBackwardInputs);
      if (!bundle.is_packed()) panel.upcoming.fill(rows_ahead<T>(width, panel.stride, kBlock));
      take_notes(panel, width, end - begin, checkpoints + i * vectors);
      if (!bundle.is_packed()) panel.upcoming.fill(rows_ahead<T>(width, -panel.stride, kBlock));
      retreat(panel, width, end - begin, carries);
      bundle.write(begin, end);
    }
  }

  // Measures one tile's responses. Unless the carry needs links, it takes no states.
  void respond(const Panel<T>& panel, int64_t width, int64_t steps, const State* starts,
               Response<Number>* responses) {
    const int64_t vectors = Columns<N>{width}.vectors();
    if constexpr (R::kCarryNeedsLinks) {
      std::copy_n(starts, vectors, checkpoints_.reserve(vectors));
      take_notes(panel, width, steps, checkpoints_.data());
    }
    std::fill_n(responses, vectors, Response<Number>{1.0, 0.0});
    retreat(panel, width, steps, responses);
  }

 private:
  // A cheap step is taken again from the state before its block. A costly one's link is kept.
  static constexpr bool kReplays = !R::kCarryNeedsLinks;
  static constexpr int kBlock = kReplays && !R::Math::kCareful ? 4 : 1;
  using Note = std::conditional_t<kReplays, State, typename R::Link>;

  static int64_t tile_steps(const Bundle<T>& bundle) {
    constexpr int64_t kElements = kBlock > 1 ? 1 << 20 : 1 << 14;
    if (bundle.is_packed()) return std::min<int64_t>(kPackedSteps, bundle.steps());
    if (bundle.steps() * bundle.width() <= kElements) return bundle.steps();
    return std::min(bundle.steps(), std::max<int64_t>(16, kElements / bundle.width()));
  }

  // Calls `visit(size, block, t)` for each block, which starts at step `t`. Those at the end that
  // would be partial are single steps.
  template <bool kBackwards, class F>
  static void for_each_block(int64_t steps, F visit) {
    const int64_t whole = steps / kBlock, blocks = whole + steps % kBlock;
    for (int64_t i = 0; i < blocks; ++i) {
      const int64_t block = kBackwards ? blocks - 1 - i : i;
      if (kBlock == 1 || block < whole) {
        visit(std::integral_constant<int, kBlock>(), block, block * kBlock);
      } else {
        visit(std::integral_constant<int, 1>(), block, whole * kBlock + block - whole);
      }
    }
  }

  JAXOPS_LOOP void take_notes(const Panel<T> panel, int64_t width, int64_t steps, State* states) {
    const Columns<N> columns{width};
    Note* const all_notes = notes_.reserve((steps / kBlock + kBlock) * columns.vectors());
    for_each_block<false>(steps, [&](auto size, int64_t block, int64_t t) {
      Note* notes = all_notes + block * columns.vectors();
      for (int64_t v = 0; v < columns.vectors(); ++v) {
        State state = states[v];
        if constexpr (kReplays) notes[v] = state;
        unroll<size>([&](auto i) {
          const int64_t at = (t + i) * panel.stride + columns.offset(v);
          [[maybe_unused]] const auto link =
              R::advance(state, load_step<X, R::kInputs>(panel, at).data());
          if constexpr (!kReplays) notes[v] = link;
        });
        states[v] = state;
      }
    });
  }

  template <class Carry>
  JAXOPS_LOOP void retreat(const Panel<T> panel, int64_t width, int64_t steps,
                           Carry* carries) const {
    constexpr bool kWrites = std::is_same_v<Carry, Number>;
    const Columns<N> columns{width};
    const Note* const notes = notes_.data();
    for_each_block<true>(steps, [&](auto size, int64_t block, int64_t t) {
      constexpr int kSize = size;
      for (int64_t v = 0; v < columns.vectors(); ++v) {
        const auto at = [&](int i) { return (t + i) * panel.stride + columns.offset(v); };
        std::array<X, R::kBackwardInputs> inputs[kSize];
        unroll<kSize>([&](auto i) { inputs[i] = load_step<X, R::kBackwardInputs>(panel, at(i)); });
        typename R::Link links[kSize] = {};
        if constexpr (!kReplays) {
          links[0] = notes[block * columns.vectors() + v];
        } else if constexpr (kWrites) {
          State state = notes[block * columns.vectors() + v];
          unroll<kSize>([&](auto i) { links[i] = R::advance(state, inputs[i].data()); });
        }
        Carry carry = carries[v];
        unroll<kSize>([&](auto done) {
          constexpr int i = kSize - 1 - done;
          X gradients[R::kGradients];
          if constexpr (kWrites) {
            R::retreat(carry, links[i], inputs[i].data(), gradients);
            unroll<R::kGradients>(
                [&](auto k) { gradients[k].store(panel.outputs[k] + at(i), panel.policy); });
          } else {
            R::retreat(carry.own, links[i], inputs[i].data(), gradients);
            carry.gain = R::amplify(R::gain(links[i], inputs[i].data()), carry.gain);
          }
        });
        carries[v] = carry;
      }
    });
  }

  Scratch<State> checkpoints_;
  Scratch<Note> notes_;
};

}  // namespace jaxops
