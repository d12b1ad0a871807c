// One template for the scans, their packed forms and the recurrence.
//
// A thread folds its steps, the block scans those totals, and the thread takes its steps again from
// what came before them. A bundle carries its sequences from tile to tile. If they are few and
// long, they are split among bundles: one launch finds the parts' totals, a small one turns those
// into carries, and a last one writes the results.
#pragma once

#include "cuda/scan_thread.h"

namespace jaxops::gpu {

template <class R, Variant kVariant>
struct Forward {
  using Thread = ScanThread<R, kForwards, kVariant>;
  using Problem = typename Thread::Problem;
  static constexpr int kBlockThreads = kThreads, K = Thread::K;
  static constexpr int kResidentBlocks = Thread::kReads == 1 && !(kVariant & (kPacked | kTurns))
                                             ? kResidentLightScans
                                             : kResidentScans;
  using Shared = typename Thread::Shared;

  static void queue(const Call& call, const Problem& problem) {
    if (problem.tiling.is_split()) {
      launch(call, problem.tiling.blocks(), Forward{problem.finding(true, false)});
      CarryScans<typename R::Monoid, typename R::Carry>::queue(call, problem.totals_of_states(),
                                                               {});
    }
    launch(call, problem.tiling.blocks(), Forward{problem});
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    const Tiling tiling = problem.tiling.template as<kVariant>();
    Thread thread(problem, tiling, shared);
    JAXOPS_UNROLL_BY(1)
    for (int turn = 0; turn < thread.turns_ahead; ++turn) {
      const int tile = thread.first_ahead + turn;
      thread.take_inputs(tile);
      if (turn + 1 < thread.turns_ahead) thread.fetch_inputs(tile + 1);
      const auto before = thread.scan_states();
      if (!problem.finds_states) write_values(thread, before);
    }
    if (problem.finds_states) thread.save_state(thread.place.tile);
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
  using BackwardScan = typename Thread::template Scan<Carries, kBackwards>;
  static constexpr int kBlockThreads = kThreads, K = Thread::K;
  static constexpr int kResidentBlocks = Thread::kIsQuick ? kResidentScans : 1;
  using Shared = typename Thread::Shared;

  static void queue(const Call& call, const Problem& problem) {
    const auto find = [&](bool states, bool carries) {
      launch(call, problem.tiling.blocks(), Backward{problem.finding(states, carries)});
      CarryScans<Monoid, Carry>::queue(
          call, states ? problem.totals_of_states() : TileSpans<Monoid>{},
          carries ? problem.carries.every(problem.tiling.own_tiles) : TileSpans<Carry>{});
    };
    if (problem.tiling.is_split()) {
      find(true, !R::kCarryNeedsStates);
      if (R::kCarryNeedsStates) find(false, true);
    }
    launch(call, problem.tiling.blocks(), Backward{problem});
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    const Tiling tiling = problem.tiling.template as<kVariant>();
    Thread thread(problem, tiling, shared);
    Carries& carry = thread.kept().carry;
    carry = Carries::none();
    if (tiling.is_split() && !problem.finds_states && !problem.finds_carries) {
      if (thread.saves(kBackwards)) carry = Carries::of(saved_carry(thread).monoid, false);
    }
    sweep(thread);
    thread.next_state = thread.kept().state;
    JAXOPS_UNROLL_BY(1)
    for (int turn = thread.turns_back - 1; turn >= 0; --turn) {
      go_back(thread, thread.place.tile + turn, turn > 0);
    }
    if (problem.finds_carries && thread.saves(kBackwards)) {
      saved_carry(thread) = {carry.monoid, carry.restarts};
    }
    if constexpr (R::kHasInitial) {
      if (problem.dinitial.is_given() && !problem.finds_carries) write_dinitial(carry.monoid);
    }
  }

  Problem problem;

 private:
  // The next tile's arrays are fetched as soon as there are registers for them.
  enum Moment { kAtOnce, kBeforeScan, kAmidStores };
  static constexpr Moment kOfInputs = Moment(R::kInputs - 1 + Thread::kIsPacked);
  static constexpr Moment kOfGrad = R::kInputs == 1 ? kOfInputs : kAmidStores;
  template <Moment kNow>
  JAXOPS_DEVICE static void fetch_next(Thread& thread, int tile, bool has_next) {
    if (kNow == kOfInputs) thread.fetch_inputs(tile - 1, has_next);
    if (kNow != kOfGrad) return;
    thread.fetch_grad(tile - 1, has_next);
    // The total of a tile starts afresh, unless from the initial state.
    const bool has_state = has_next && (!thread.problem.finds_states || tile == 1);
    thread.next_state = has_state && thread.saves(kForwards) ? thread.saved_state(tile - 1)
                                                             : Thread::States::none();
  }

  JAXOPS_DEVICE static void take_grad_and_state(Thread& thread) {
    thread.take_grad();
    thread.kept().state = thread.next_state;
  }

  JAXOPS_DEVICE void sweep(Thread& thread) const {
    JAXOPS_UNROLL_BY(1)
    for (int turn = 0; turn < thread.turns_ahead; ++turn) {
      const int tile = thread.first_ahead + turn;
      const bool is_last = turn + 1 == thread.turns_ahead;
      thread.take_inputs(tile);
      const int next = is_last ? thread.first_back() : tile + 1;
      if (!is_last || thread.turns_back) thread.fetch_inputs(next);
      if (!problem.finds_states) thread.save_state(tile);
      thread.scan_states();
      if (problem.totals_parts) continue;
      thread.save_state(tile);
      thread.kept().state = Thread::States::none();
    }
    if (problem.finds_states && problem.totals_parts) thread.save_state(thread.place.tile);
  }

  JAXOPS_DEVICE void go_back(Thread& thread, int tile, bool has_next) const {
    thread.take_inputs(tile);
    if (kOfGrad != kAmidStores) take_grad_and_state(thread);
    fetch_next<kAtOnce>(thread, tile, has_next);
    Carries& carry = thread.kept().carry;
    Monoid before = Monoid::none();
    Carry later;
    const auto own_carry = [&] {
      if (kOfGrad == kAmidStores) take_grad_and_state(thread);
      const Carries total = carry_total(thread, before);
      fetch_next<kBeforeScan>(thread, tile, has_next);
      return total;
    };
    if constexpr (R::kCarryNeedsStates) {
      before = thread.scan_states();
      const BackwardScan carries(thread.tiling, thread.exchange, own_carry(), carry);
      join_warps(thread.tiling, carries);
      later = carries.before().monoid;
    } else {
      const auto total = thread.total();  // the two scans share their barriers
      const Carries of_carry = own_carry();
      const auto states = thread.scan_of(total);
      const BackwardScan carries(thread.tiling, thread.exchange, of_carry, carry);
      join_warps(thread.tiling, states, carries);
      before = states.before().monoid, later = carries.before().monoid;
    }
    if (!problem.finds_carries) return write_gradients(thread, before, later, tile, has_next);
    fetch_next<kAmidStores>(thread, tile, has_next);
    if (problem.finds_states && !problem.totals_parts) thread.save_state(tile);
  }

  JAXOPS_DEVICE Span<Carry>& saved_carry(const Thread& thread) const {
    const int from_last = thread.tiling.tiles - thread.tiling.own_tiles - thread.place.tile;
    return problem.carries.spans[thread.place_of_saved(from_last)];
  }
  JAXOPS_DEVICE void write_dinitial(Carry carry) const {
    const Place place(problem.tiling, opaque(block_index()));  // no registers held the first
    if (!place.is_active || !problem.tiling.keeps(kBackwards) || place.tile > 0) return;
    char* at = problem.dinitial.address(place.outer * problem.tiling.inner + place.column);
    problem.dinitial.store(at, carry.offset.value());
  }

  JAXOPS_DEVICE Carries carry_total(Thread& thread, Monoid before) const {
    const Carry total = thread.quick.carry_total(
        thread.x, thread.starts, thread.exclusive(), before,
        [&] { return retreat<false>(thread, before, Carry::none()).normalized(); });
    return Carries::of(total, thread.starts.bits >> 1);
  }

  JAXOPS_DEVICE void write_gradients(Thread& thread, Monoid before, Carry later, int tile,
                                     bool has_next) const {
    bool is_sure = false;
    OwnSteps gradients[R::kInputs];
    if constexpr (Thread::kIsQuick) {
      is_sure = thread.quick.gradients(thread.x, thread.starts, thread.exclusive(), before, later,
                                       gradients);
      thread.store(0, gradients[0]);
    }
    fetch_next<kAmidStores>(thread, tile, has_next);
    if constexpr (Thread::kIsQuick && R::kInputs > 1) thread.store(1, gradients[1]);
    sync_warp();  // another lane may have stored what this one is to replace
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
  const auto queue = [&](auto variant) { Pass<R, variant>::queue(call, problem); };
  using Reversed =
      std::conditional_t<R::kGradientIsReversed, ScanVariants, Variants<kRows, kColumns>>;
  if (ScanVariants::take_first(problem.variant(), queue)) return;
  if (Reversed::template With<kReversed>::take_first(problem.variant(), queue)) return;
  Pass<R, kGeneral>::queue(call, problem);
}

}  // namespace jaxops::gpu
