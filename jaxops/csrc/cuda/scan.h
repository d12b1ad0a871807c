// One template for the scans, their packed forms and the recurrence.
//
// A thread folds its steps, the block scans those totals, and the thread takes its steps again from
// what came before them. A bundle carries its sequences from tile to tile. If they are few and
// long, they are split among bundles: one launch finds the tiles' totals, a small one turns those
// into carries, and a last one writes the results.
#pragma once

#include "cuda/scan_problem.h"

namespace jaxops::gpu {

template <class R, Variant kVariant>
struct Forward {
  using Thread = ScanThread<R, kForwards, kVariant>;
  using Problem = typename Thread::Problem;
  static constexpr int kBlockThreads = kThreads, K = Thread::K;
  static constexpr int kResidentBlocks =
      Thread::kReads == 1 && !Thread::kIsPacked ? kResidentLightScans : kResidentScans;
  using Shared = typename Thread::Shared;

  static void queue(const Call& call, const Problem& problem) {
    if (problem.tiling.is_split()) {
      launch(call, problem.tiling.blocks(), Forward{problem.finding(true, false)});
      CarryScans<typename R::Monoid, typename R::Carry>::queue(call, problem.states, {});
    }
    launch(call, problem.tiling.blocks(), Forward{problem});
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    Thread thread(problem, shared);
    JAXOPS_UNROLL_BY(1)
    for (int turn = 0; turn < problem.turns; ++turn) {
      thread.take_fetched(thread.tile_at(turn), false);
      if (turn + 1 < problem.turns) thread.fetch(thread.tile_at(turn + 1), false);
      const auto before = thread.scan_states(thread.tile_at(turn));
      if (!problem.finds_states) write_values(thread, before);
    }
  }

  Problem problem;

 private:
  JAXOPS_DEVICE void write_values(const Thread& thread, typename R::Monoid state) const {
    if constexpr (Thread::kIsQuick) {
      OwnSteps values;
      const bool is_sure =
          thread.quick.values(thread.x, thread.starts, thread.exclusive(), state, values);
      thread.store(0, values);
      sync_warp();  // another lane may have stored what this one is to replace
      if (is_sure) return;
    }
    state = state.normalized();
    JAXOPS_UNROLL_BY(Thread::kCarefulUnrolling)
    for (int k = 0; k < K; ++k) {
      const auto before = thread.restarted(state, k);
      state = R::advance(before, thread.step(k).items);
      thread.store(0, k, R::value(thread.exclusive() ? before : state));
    }
  }
};

// A first sweep saves the state before each tile. The second takes them from the last to the first.
template <class R, Variant kVariant>
struct Backward {
  using Thread = ScanThread<R, kBackwards, kVariant>;
  using Problem = typename Thread::Problem;
  using Monoid = typename R::Monoid;
  using Carry = typename R::Carry;
  using Carries = typename Thread::Carries;
  using BackwardScan = BlockScan<Carries, kBackwards>;
  static constexpr int kBlockThreads = kThreads, K = Thread::K;
  static constexpr int kResidentBlocks = Thread::kIsQuick ? kResidentScans : 1;
  using Shared = typename Thread::Shared;

  static void queue(const Call& call, const Problem& problem) {
    const auto find = [&](bool states, bool carries) {
      launch(call, problem.tiling.blocks(), Backward{problem.finding(states, carries)});
      CarryScans<Monoid, Carry>::queue(call, states ? problem.states : TileSpans<Monoid>{},
                                       carries ? problem.carries : TileSpans<Carry>{});
    };
    if (problem.tiling.is_split()) {
      find(true, !R::kCarryNeedsStates);
      if (R::kCarryNeedsStates) find(false, true);
    }
    launch(call, problem.tiling.blocks(), Backward{problem});
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    Thread thread(problem, shared);
    Carries& carry = thread.kept().carry;
    carry = first_carry(thread);
    JAXOPS_UNROLL_BY(1)
    for (int turn = 0; turn < problem.turns; ++turn) {
      const auto next = [&] { return turn + 1 < problem.turns ? thread.tile_at(turn + 1) : -1; };
      thread.take_fetched(thread.tile_at(turn), thread.goes_back(turn));
      if (turn + 1 < problem.turns) thread.fetch(next(), thread.goes_back(turn + 1));
      if (turn < problem.sweep) thread.save_state(turn);
      const Monoid before = thread.scan_states(thread.tile_at(turn));
      if (!thread.goes_back(turn)) continue;
      thread.wait_for_grad();
      const Carry later =
          BackwardScan::before(thread.place, thread.exchange, carry_total(thread, before), carry)
              .monoid;
      if (!problem.finds_carries) {
        write_gradients(thread, before, later, next());
        continue;
      }
      if (keeps_carries(thread.place))
        saved_carry(thread, thread.tile_at(turn)) = {carry.monoid, carry.restarts};
      carry = Carries::none();
      if (R::kCarryNeedsStates) thread.kept().state = state_before(thread, next());
    }
    if constexpr (R::kHasInitial) {
      if (problem.dinitial.is_given() && !problem.finds_carries) write_dinitial(carry.monoid);
    }
  }

  Problem problem;

 private:
  JAXOPS_DEVICE static bool keeps_carries(const Place& place) {
    return place.is_active && BackwardScan::keeps_carry(place);
  }
  JAXOPS_DEVICE Span<Carry>& saved_carry(const Thread& thread, int tile) const {
    return problem.carries.spans[thread.place_of_saved(problem.tiling.tiles - 1 - tile)];
  }
  JAXOPS_DEVICE Carries first_carry(const Thread& thread) const {
    const bool has_one =
        problem.tiling.is_split() && !problem.finds_states && !problem.finds_carries;
    if (!has_one || !keeps_carries(thread.place)) return Carries::none();
    return Carries::of(saved_carry(thread, thread.tile_at(0)).monoid, false);
  }
  JAXOPS_DEVICE static auto state_before(const Thread& thread, int tile) {
    return tile >= 0 && thread.keeps_states() ? thread.saved_state(tile) : Thread::States::none();
  }
  JAXOPS_DEVICE void write_dinitial(Carry carry) const {
    const Place place(problem.tiling, opaque(block_index()));  // no registers held the first
    if (!keeps_carries(place) || place.tile > 0) return;
    char* at = problem.dinitial.address(place.outer * problem.tiling.inner + place.column);
    problem.dinitial.store(at, carry.offset.value());
  }

  JAXOPS_DEVICE Carries carry_total(Thread& thread, Monoid before) const {
    Carry total;
    bool is_sure = false;
    if constexpr (Thread::kIsQuick) {
      is_sure =
          thread.quick.carry_total(thread.x, thread.starts, thread.exclusive(), before, total);
    }
    if (!is_sure) total = retreat<false>(thread, before, Carry::none()).normalized();
    return Carries::of(total, thread.starts.bits >> 1);
  }

  // It also keeps the state before the `next` tile, if there is one.
  JAXOPS_DEVICE void write_gradients(const Thread& thread, Monoid before, Carry later,
                                     int next) const {
    bool is_sure = false;
    OwnSteps gradients[R::kInputs];
    if constexpr (Thread::kIsQuick) {
      is_sure = thread.quick.gradients(thread.x, thread.starts, thread.exclusive(), before, later,
                                       gradients);
    }
    const auto state = state_before(thread, next);
    if constexpr (Thread::kIsQuick) {
      JAXOPS_UNROLL
      for (int i = 0; i < R::kInputs; ++i) thread.store(i, gradients[i]);
      sync_warp();  // another lane may have stored what this one is to replace
    }
    thread.kept().state = state;
    if (!is_sure) retreat<true>(thread, before, later.normalized());
  }

  // The careful pass. It finds each state anew, and so holds none.
  template <bool kWrites>
  JAXOPS_DEVICE Carry retreat(const Thread& thread, Monoid first, Carry carry) const {
    first = first.normalized();
    JAXOPS_UNROLL_BY(Thread::kCarefulUnrolling)
    for (int k = K - 1; k >= 0; --k) {
      if (!thread.has(k)) continue;
      const auto step = thread.step(k);
      const auto grad = step[R::kInputs];
      const Monoid before =
          kWrites || R::kCarryNeedsStates ? thread.restarted(thread.advance(first, k), k) : first;
      if (thread.starts.after(k)) carry = Carry::none();
      if (!thread.exclusive()) carry = R::admit(carry, R::advance(before, step.items), grad);
      // An exclusive scan shows a step in the next result, and the last of a run in none.
      const bool is_shown =
          !thread.exclusive() || !(thread.starts.after(k) || thread.ends_sequence(k));
      typename R::T gradients[R::kInputs] = {};
      carry = is_shown ? R::retreat(carry, before, step.items, gradients) : Carry::none();
      if (thread.exclusive()) carry = R::admit(carry, before, grad);
      JAXOPS_UNROLL
      for (int i = 0; kWrites && i < R::kInputs; ++i) thread.store(i, k, gradients[i]);
    }
    return carry;
  }
};

// The kernel of a pass.
template <template <class, Variant> class Pass, template <class> class RuleFor>
void scan_kernel(const Call& call) {
  if (call.has_array_of(Dtype::kFloat64)) {
    using InDoubles = Pass<RuleFor<double>, kGeneral>;
    return InDoubles::queue(call, typename InDoubles::Problem(call));
  }
  using R = RuleFor<float>;
  const typename Pass<R, kGeneral>::Problem problem(call);
  const Variant variant = problem.variant();
  if (variant == kPlain) return Pass<R, kPlain>::queue(call, problem);
  if (variant == kPacked) return Pass<R, kPacked>::queue(call, problem);
  if constexpr (R::kGradientIsReversed) {
    constexpr auto kBoth = Variant(kPacked | kReversed);
    if (variant == kReversed) return Pass<R, kReversed>::queue(call, problem);
    if (variant == kBoth) return Pass<R, kBoth>::queue(call, problem);
  }
  Pass<R, kGeneral>::queue(call, problem);
}

}  // namespace jaxops::gpu
