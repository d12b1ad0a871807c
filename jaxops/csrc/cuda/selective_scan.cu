// The CUDA kernels of selective_scan, in plain floats. `state_space.h` says how blocks divide it.
//
// Where time is split into chunks, a first walk finds what each does to a state of zero. What must
// be added over blocks comes out in shares, for XLA to add: atomics would add in no fixed order.
#include "cuda/state_space.h"

namespace jaxops::gpu {
namespace {

// One walker's view of a tile. Most tiles have no marked step, and are spared the tests for one.
template <class T, int kOrders, bool kIsMarked>
struct TileWalk {
  using States = Pack<T, kOwnStates>;
  using Own = Walker<T, (kOrders > 1)>;
  static constexpr int kOwnSteps = StateTile<T, kOrders>::kOwnSteps;

  JAXOPS_DEVICE T delta(int t) const { return at(tile.delta, t); }
  JAXOPS_DEVICE T input(int t) const { return at(tile.wide[0], t); }
  JAXOPS_DEVICE T grad(int t) const { return at(tile.wide[1], t); }
  JAXOPS_DEVICE States b(int t) const { return tile.narrow[0][Own::order()][t][Own::rank()]; }
  JAXOPS_DEVICE States c(int t) const { return tile.narrow[1][Own::order()][t][Own::rank()]; }
  JAXOPS_DEVICE bool has_gate(int t) const { return !kIsMarked || marks.has_gate(t); }

  // What is left of a state, or of its gradient, across step t.
  JAXOPS_DEVICE T gate(int t, int i) const {
    return has_gate(t) ? exp_in_units(delta(t) * rates[i]) : 1;
  }
  JAXOPS_DEVICE T kept(int t, T state) const { return kIsMarked && marks.restarts(t) ? 0 : state; }

  JAXOPS_DEVICE States advance(int t, States states) const {
    const States own = b(t);
    JAXOPS_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      states[i] = std::fma(gate(t, i), kept(t, states[i]), input(t) * own[i]);
    }
    return states;
  }
  // Returns the gradients of the states after step t.
  JAXOPS_DEVICE States retreat(int t, States& later) const {
    States adjoints = c(t);
    JAXOPS_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      adjoints[i] = std::fma(grad(t), adjoints[i], later[i]);
      later[i] = gate(t, i) * kept(t, adjoints[i]);
    }
    return adjoints;
  }

  const StateTile<T, kOrders>& tile;
  States rates;
  StepMarks marks;

 private:
  JAXOPS_DEVICE static T at(const typename StateTile<T, kOrders>::ByChannel& array, int t) {
    const auto steps = array[Own::own_channel()][t / kOwnSteps];
    return steps[t % kOwnSteps];
  }
};

template <class T, int kOrders, class Walk>
JAXOPS_DEVICE void walk_tile(const StateTile<T, kOrders>& tile, Pack<T, kOwnStates> rates,
                             StepMarks marks, Walk walk) {
  marks.are_plain ? walk(TileWalk<T, kOrders, false>{tile, rates, marks})
                  : walk(TileWalk<T, kOrders, true>{tile, rates, marks});
}

enum Finding { kOutputs, kStates, kAdjoints };

// One walk through a chunk. That of the adjoints goes backwards.
template <class T, Variant kVariant, Finding kFinding>
struct Sweep {
  static constexpr int kBlockThreads = kStateThreads, kResidentBlocks = sizeof(T) == 4 ? 3 : 2;
  using OwnMover = Mover<T, kVariant, kFinding == kAdjoints ? 2 : 1,
                         kFinding == kOutputs  ? 3
                         : kFinding == kStates ? 1
                                               : 2,
                         1>;
  using Tile = typename OwnMover::Tile;
  using States = Pack<T, kOwnStates>;
  static constexpr int K = Tile::K;
  struct Shared {
    Tile tile;
    typename Tile::Parts outputs;
  };

  JAXOPS_DEVICE void run(Shared& shared) const {
    const Walker<T, false> walker(problem);
    OwnMover mover(walker, shared.tile);
    const int tiles = walker.end_tile - walker.first_tile;
    const auto tile_at = [&](int turn) {
      return kFinding == kAdjoints ? walker.end_tile - 1 - turn : walker.first_tile + turn;
    };
    if (tiles) mover.fetch(tile_at(0));
    const States rates = walker.rates();
    States states =
        finds_totals ? States{} : walker.entering(problem.first, problem.totals, walker.chunk);
    States* checkpoints = walker.checkpoints();
    T elapsed = 0;
    bool restarts = false;
    JAXOPS_UNROLL_BY(1)
    for (int turn = 0; turn < tiles; ++turn) {
      const int tile = tile_at(turn);
      const StepMarks marks = mover.share(tile, shared.tile);
      if (turn + 1 < tiles) mover.fetch(tile_at(turn + 1));
      if (kFinding == kStates && !finds_totals) checkpoints[int64_t(tile) * kStateThreads] = states;
      sync_block();
      walk_tile(shared.tile, rates, marks, [&](const auto& walk) {
        if constexpr (kFinding == kOutputs) {
          find_outputs(walk, walker, states, shared.outputs);
        } else {
          elapsed += cross(walk, states);
        }
      });
      restarts |= uint16_t(marks.bits) != 0;
      sync_block();
      if (kFinding == kOutputs) mover.store(y, tile, marks, mover.sum_of(shared.outputs));
    }
    if (finds_totals) {
      save_totals(walker, elapsed, states, restarts);
    } else if (problem.last.is_given() && walker.chunk + 1 == problem.chunks) {
      walker.store(problem.last, walker.outer, states);
    }
  }

  StateSpace<T> problem;
  bool finds_totals;
  Floats<T> y = {};

 private:
  // Returns the sum of the tile's deltas.
  template <class Walk>
  JAXOPS_DEVICE static T cross(const Walk& walk, States& states) {
    T elapsed = 0;
    JAXOPS_UNROLL
    for (int t = 0; t < K; ++t) {
      elapsed += walk.delta(t);
      kFinding == kStates ? states = walk.advance(t, states) : walk.retreat(K - 1 - t, states);
    }
    return elapsed;
  }

  template <class Walk>
  JAXOPS_DEVICE static void find_outputs(const Walk& walk, const Walker<T, false>& walker,
                                         States& states, typename Tile::Parts& parts) {
    constexpr int kOwnSteps = Tile::kOwnSteps;
    typename Tile::Steps outputs;
    JAXOPS_UNROLL
    for (int t = 0; t < K; ++t) {
      states = walk.advance(t, states);
      const States c = walk.c(t);
      T output = 0;
      JAXOPS_UNROLL
      for (int i = 0; i < kOwnStates; ++i) {
        // An infinite input makes NaN of a state that is not there.
        if (OwnMover::kIsWhole || walker.state(i) < walker.problem.states)
          output = std::fma(states[i], c[i], output);
      }
      outputs[t % kOwnSteps] = output;
      if ((t + 1) % kOwnSteps == 0)
        parts.at(walker.rank(), walker.own_channel(), t / kOwnSteps) = outputs;
    }
  }

  JAXOPS_DEVICE void save_totals(const Walker<T, false>& walker, T elapsed, States states,
                                 bool restarts) const {
    const States a = walker.load(problem.a);
    const int order = kFinding == kAdjoints ? problem.chunks - 1 - walker.chunk : walker.chunk;
    JAXOPS_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      if (!walker.has(i)) continue;
      const Decay<T> total{elapsed == 0 ? 0 : elapsed * a[i], states[i]};  // it may be all padding
      problem.totals.at(walker.outer, order, walker.number(i)) = {total, restarts};
    }
  }
};

template <class T>
struct Gradients {
  Operand<Floats<T>> state_grad;
  TileSpans<Decay<T>> adjoints;  // from the last chunk to the first
  Floats<T> dx, ddelta, dinitial;
  Floats<T> da;     // (outer, chunks, channels, states)
  T* of_narrow[2];  // (outer, strips, time, states)
};

// Takes each tile forwards again from its checkpoint, holding the states, and then backwards.
template <class T, Variant kVariant>
struct Backward {
  static constexpr int kBlockThreads = kStateThreads, kResidentBlocks = sizeof(T) == 4 ? 3 : 1;
  static constexpr int kWarps = kStateThreads / kWarp;
  using OwnMover = Mover<T, kVariant, 3, 3, kOwnStates>;
  using OwnWalker = Walker<T, true>;
  using Tile = typename OwnMover::Tile;
  using States = Pack<T, kOwnStates>;
  static constexpr int K = Tile::K, kOwnSteps = Tile::kOwnSteps;
  static constexpr int kFetchAt = OwnMover::kIsWhole ? K / 4 : K / 2;  // steps before a tile's end
  struct Shared {
    Tile tile;
    typename Tile::Parts of_inputs, of_deltas;
    // Each warp's part of the gradients of b and c.
    typename Tile::Steps of_narrow[kWarps][kWalkers][2][kBlockStates];
  };

  JAXOPS_DEVICE void run(Shared& shared) const {
    const OwnWalker walker(problem);
    OwnMover mover(walker, shared.tile);
    const States* checkpoints = opaque(walker.checkpoints());
    States next_states;
    const auto fetch = [&](int tile) {
      tile = tile < walker.first_tile ? walker.first_tile
                                      : tile;  // with a test, the last would be kept
      mover.fetch(tile);
      next_states = checkpoints[int64_t(tile) * kStateThreads];
    };
    if (problem.tiles) fetch(walker.end_tile - 1);
    const States rates = walker.rates();
    States later = walker.entering(gradients.state_grad, gradients.adjoints,
                                   problem.chunks - 1 - walker.chunk),
           of_a = {};
    JAXOPS_UNROLL_BY(1)
    for (int tile = walker.end_tile - 1; tile >= walker.first_tile; --tile) {
      const StepMarks marks = mover.share(tile, shared.tile);
      States states[K + 1] = {walker.in_own_order(next_states)};
      sync_block();
      walk_tile(shared.tile, rates, marks, [&](const auto& walk) {
        JAXOPS_UNROLL
        for (int t = 0; t < K; ++t) states[t + 1] = walk.advance(t, states[t]);
        sync_warp();  // only so that the compiler finds the gates again: no registers are left for
                      // them
        differentiate<K, kFetchAt>(walk, states, later, of_a, shared);
      });
      fetch(tile - 1);  // into the registers that those states have left
      walk_tile(shared.tile, rates, marks, [&](const auto& walk) {
        differentiate<kFetchAt, 0>(walk, states, later, of_a, shared);
      });
      sync_block();
      store_wide(mover, tile, marks, shared);
      store_narrow(walker, mover, tile, marks, shared);
    }
    walker.store(gradients.da, int64_t(walker.outer) * problem.chunks + walker.chunk, of_a);
    if (gradients.dinitial.is_given() && walker.chunk == 0)
      walker.store(gradients.dinitial, walker.outer, later);
  }

  StateSpace<T> problem;
  Gradients<T> gradients;

 private:
  template <int kEnd, int kFirst, class Walk>
  JAXOPS_DEVICE static void differentiate(const Walk& walk, const States (&states)[K + 1],
                                          States& later, States& of_a, Shared& shared) {
    const int thread = thread_index(), takes_c = thread / (kWarp / 2) % 2;
    JAXOPS_UNROLL
    for (int first = kEnd - kOwnSteps; first >= kFirst; first -= kOwnSteps) {
      // These are stored together: no load from shared memory can be moved ahead of a store to it.
      typename Tile::Steps of_inputs = {}, of_deltas = {}, of_narrow;
      JAXOPS_UNROLL
      for (int k = kOwnSteps - 1, t = first + k; k >= 0; --k, --t) {
        const States adjoints = walk.retreat(t, later), b = walk.b(t);
        JAXOPS_UNROLL
        for (int i = 0; i < kOwnStates; ++i) {
          of_inputs[k] = std::fma(adjoints[i], b[i], of_inputs[k]);
          if (!walk.has_gate(t)) continue;
          const T of_exponent = later[i] * states[t][i];
          of_deltas[k] = std::fma(of_exponent, walk.rates[i], of_deltas[k]);
          of_a[i] = std::fma(of_exponent, walk.delta(t), of_a[i]);
        }
        const T of_b = over_four_channels(adjoints, walk.input(t));
        const T of_c = over_four_channels(states[t + 1], walk.grad(t));
        of_narrow[k] = (takes_c ? of_c : of_b) + shuffle(takes_c ? of_b : of_c, thread ^ kWarp / 2);
      }
      shared.of_inputs.at(OwnWalker::rank(), OwnWalker::own_channel(), first / kOwnSteps) =
          of_inputs;
      shared.of_deltas.at(OwnWalker::rank(), OwnWalker::own_channel(), first / kOwnSteps) =
          of_deltas;
      shared.of_narrow[thread / kWarp][first / kOwnSteps][takes_c]
                      [OwnWalker::rank() * kOwnStates + OwnWalker::order()] = of_narrow;
    }
  }

  // The sum of `own * factor` over four neighbouring channels, for the first of a walker's states.
  // Their orders are such that what one hands over is always what the other keeps.
  JAXOPS_DEVICE static T over_four_channels(States own, T factor) {
    const int far = thread_index() ^ 2 * kWalkers, near = thread_index() ^ kWalkers;
    const T kept = std::fma(own[0], factor, shuffle(own[2] * factor, far));
    return kept + shuffle(std::fma(own[1], factor, shuffle(own[3] * factor, far)), near);
  }

  JAXOPS_DEVICE void store_wide(const OwnMover& mover, int tile, StepMarks marks,
                                Shared& shared) const {
    const auto x = mover.own_steps(shared.tile.x), delta = mover.own_steps(shared.tile.delta);
    auto of_x = mover.sum_of(shared.of_inputs), of_delta = mover.sum_of(shared.of_deltas);
    JAXOPS_UNROLL
    for (int k = 0; k < kOwnSteps; ++k) {
      of_delta[k] = std::fma(of_x[k], x[k], of_delta[k] * (1 / kExpUnits<T>));
      of_x[k] *= delta[k];
    }
    mover.store(gradients.dx, tile, marks, of_x);
    mover.store(gradients.ddelta, tile, marks, of_delta);
  }

  JAXOPS_DEVICE void store_narrow(const OwnWalker& walker, const OwnMover& mover, int tile,
                                  StepMarks marks, const Shared& shared) const {
    const int thread = opaque(thread_index()), which = thread / kBlockStates % 2,
              first = thread / kWarp * kOwnSteps;
    auto sums = shared.of_narrow[0][thread / kWarp][which][thread % kBlockStates];
    JAXOPS_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) {
      const auto part = shared.of_narrow[warp][thread / kWarp][which][thread % kBlockStates];
      JAXOPS_UNROLL
      for (int k = 0; k < kOwnSteps; ++k) sums[k] += part[k];
    }
    if (!marks.are_plain) sums = mover.without_skipped(sums, marks);
    const int state = walker.group * kBlockStates + thread % kBlockStates, states = problem.states;
    const int count = OwnMover::kIsWhole ? kOwnSteps
                      : state < states   ? mover.steps_in(tile) - first
                                         : 0;
    const int64_t row = opaque(int(walker.outer * problem.strips + walker.strip)) * problem.length;
    T* at = opaque(gradients.of_narrow[which] + (row + int64_t(tile) * K + first) * states + state);
    JAXOPS_UNROLL
    for (int k = 0; k < kOwnSteps; ++k) {
      if (k < count) at[k * states] = sums[k];
    }
  }
};

// Calls `queue` with the first variant that serves, as a type.
template <class T, class Queue>
void with_variant(Variant variant, Queue queue) {
  using Compiled =
      std::conditional_t<sizeof(T) == 4, Variants<kWholeTiles | kFloat32, kWholeTiles, kPlain>,
                         Variants<kPlain>>;
  Compiled::take_first(variant, queue);
}

template <class T>
void forward(const Call& call) {
  Workspace workspace(call);
  const Buffer& y = call.result("y");
  StateSpace<T> problem(call, y, workspace);
  problem.last =
      problem.last.result_if_wanted(call, "state", problem.of_state(problem.shape_of(y)));
  const Floats<T> shares = problem.shares_of_groups(y);
  with_variant<T>(problem.variant(shares), [&](auto variant) {
    if (problem.chunks > 1) {
      launch(call, problem.blocks(), Sweep<T, variant, kStates>{problem, true});
      CarryScans<Decay<T>, Decay<T>>::queue(call, problem.totals, {});
    }
    launch(call, problem.blocks(), Sweep<T, variant, kOutputs>{problem, false, shares});
  });
}

template <class T>
void backward(const Call& call) {
  using Array = Operand<Floats<T>>;
  Workspace workspace(call);
  const Buffer& dx = call.result("dx");
  const StateSpace<T> problem(call, dx, workspace);
  call.operand("grad");
  const Shape of_state = problem.of_state(problem.shape_of(dx));
  const auto shares_of_strips = [&](std::string_view name) {
    return call.result(name).as<T>({problem.outer, problem.strips, problem.length, problem.states});
  };
  const Gradients<T> gradients{
      Array::if_given(call, "state_grad", of_state),
      problem.spans(workspace),
      problem.shares_of_groups(dx),
      problem.shares_of_groups(call.result("ddelta")),
      Array::result_if_wanted(call, "dinitial", of_state),
      {call.result("da"), {problem.outer, problem.chunks, problem.channels, problem.states}},
      {shares_of_strips("db"), shares_of_strips("dc")}};
  problem.require_whole(gradients.state_grad, problem.states, problem.channels);
  with_variant<T>(problem.variant(gradients.dx, gradients.ddelta), [&](auto variant) {
    if (problem.chunks > 1) {
      Sweep<T, variant, kAdjoints> adjoints{problem, true};
      adjoints.problem.totals = gradients.adjoints;
      launch(call, problem.blocks(), Sweep<T, variant, kStates>{problem, true});
      launch(call, problem.blocks(), adjoints);
      CarryScans<Decay<T>, Decay<T>>::queue(call, problem.totals, gradients.adjoints);
    }
    launch(call, problem.blocks(), Sweep<T, variant, kStates>{problem, false});
    launch(call, problem.blocks(), Backward<T, variant>{problem, gradients});
  });
}

template <Kernel kInFloats, Kernel kInDoubles>
void kernel(const Call& call) {
  call.has_array_of(Dtype::kFloat64) ? kInDoubles(call) : kInFloats(call);
}

const Registration kKernels{
    {"cuda_selective_scan", kernel<forward<float>, forward<double>>},
    {"cuda_selective_scan_bp", kernel<backward<float>, backward<double>>},
};

}  // namespace
}  // namespace jaxops::gpu
