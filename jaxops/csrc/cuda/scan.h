// One template for the scans, their packed forms and the recurrence.
//
// A thread folds its steps, the block scans those totals, and the thread takes its steps again from
// what came before them. A bundle carries its sequences from tile to tile. If they are few and
// long, each tile has a block: one launch finds the tiles' totals, a small one turns those into
// carries, and a last one writes the results.
#pragma once

#include "cuda/block_scan.h"
#include "cuda/monoids.h"
#include "cuda/tile_access.h"

namespace jaxops::gpu {

// What the two passes have in common.
template <class R>
struct Scan {
  using T = typename R::T;
  using Monoid = typename R::Monoid;
  using ForwardScan = BlockScan<Monoid, kForwards>;
  static constexpr int K = kSteps<T>;

  Scan(const Call& call, const Shape& shape, Workspace& workspace)
      : tiling(Tiling::plan(shape.view(), K, true)),
        initial(Operand<Floats<T>>::if_given(call, "initial", shape.with(shape.axis, 1))),
        boundaries(Operand<Flags>::if_given(call, "boundaries", shape)),
        states(workspace.spans<Monoid>(tiling.outer, tiling.tiles, tiling.inner)),
        exclusive(call.option<bool>("exclusive")),
        reverse(call.option<bool>("reverse")) {
    for (int i = 0; i < R::kInputs; ++i) inputs[i] = {call.operand(R::kInputNames[i]), shape};
  }

  Floats<T> result(const Call& call, std::string_view name) const {
    return {call.result(name), {tiling.outer, tiling.length, tiling.inner}};
  }

  // A thread's steps of one tile.
  struct Steps {
    T inputs[R::kInputs][K];
    unsigned starts;  // bit k: a run starts at step k, which goes up to K. So does the padding.

    struct One {
      T inputs[R::kInputs];
    };
    JAXOPS_DEVICE One operator[](int k) const {
      One step;
      JAXOPS_UNROLL
      for (int i = 0; i < R::kInputs; ++i) step.inputs[i] = inputs[i][k];
      return step;
    }
    JAXOPS_DEVICE void restart_at(int k, Span<Monoid>& state) const {
      if (starts >> k & 1) state = Span<Monoid>::restart();
    }
    JAXOPS_DEVICE Span<Monoid> total() const {
      auto total = Span<Monoid>::none();
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        restart_at(k, total);
        R::advance(total.monoid, (*this)[k].inputs);
      }
      return total.normalized();
    }
  };

  template <class Storage>
  JAXOPS_DEVICE Cursor cursor(const Place& place, const Operand<Storage>& operand) const {
    return Cursor::of(operand.start_of(place.outer, place.column), operand.step, tiling.length,
                      reverse);
  }
  JAXOPS_DEVICE Cursor result_cursor(const Place& place) const {
    const int64_t start = place.outer * tiling.length * tiling.inner + place.column;
    return Cursor::of(start, tiling.inner, tiling.length, reverse);
  }

  JAXOPS_DEVICE Steps read(const Place& place, int64_t first, TileAccess<T>& access) const {
    Steps steps;
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) {
      access.fetch(place, inputs[i], cursor(place, inputs[i]), first, steps.inputs[i]);
    }
    const int count = place.steps_from(first);
    steps.starts = count > K ? 0 : ~0u << count;
    if (boundaries.data) {
      // A boundary marks the lowest index of a run. In reverse, the next step starts one.
      const Cursor marks = cursor(place, boundaries);
      JAXOPS_UNROLL
      for (int k = 0; k <= K; ++k) {
        if (k < count && first + k > 0) {
          steps.starts |= unsigned(boundaries.data[marks.at(first + k - reverse)] != 0) << k;
        }
      }
    }
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) access.arrange(place, inputs[i], steps.inputs[i]);
    return steps;
  }

  JAXOPS_DEVICE Span<Monoid>& saved(const Place& place, int64_t tile) const {
    return states.at(place.outer, tile, place.column);
  }
  JAXOPS_DEVICE static bool keeps_states(const Place& place) {
    return place.is_active && ForwardScan::keeps_carry(place);
  }
  // The carry into a tile. For any but the first, the tiles before it must have been saved.
  JAXOPS_DEVICE Span<Monoid> state_before(const Place& place, int64_t tile) const {
    auto state = Span<Monoid>::none();
    if constexpr (R::kHasInitial) {
      if (initial.is_given()) {
        const int64_t at = initial.start_of(place.outer, place.column);
        state.monoid.offset = R::Number::of(initial.load(at, place.is_active));
      }
    }
    return tile > 0 && keeps_states(place) ? state.then(saved(place, tile)) : state;
  }

  Tiling tiling;
  Operand<Floats<T>> inputs[R::kInputs], initial;
  Operand<Flags> boundaries;
  TileSpans<Monoid> states;
  bool exclusive, reverse;
  bool finds_totals = false;
};

template <class R>
struct Forward : Scan<R> {
  using Base = Scan<R>;
  using Base::K, Base::tiling, Base::finds_totals;
  using typename Base::Monoid, typename Base::T;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? 3 : 2;
  struct Shared {
    TileAccess<T> access;
    typename Base::ForwardScan scan;
  };

  explicit Forward(const Base& scan) : Base(scan) {}

  static void call(const Call& call) {
    Workspace workspace(call);
    const Shape shape(call.result("value"), call.option<int64_t>("trailing"));
    Forward scan(Base(call, shape, workspace));
    scan.value = scan.result(call, "value");
    if (scan.tiling.is_split) save_states(call, scan);
    launch(call, scan.tiling.blocks(), scan);
  }

  static void save_states(const Call& call, const Base& scan) {
    Forward totals(scan);
    totals.finds_totals = true;
    launch(call, scan.tiling.blocks(), totals);
    totals_to_carries(call, scan.states);
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    const Place place(tiling);
    auto carry = finds_totals ? Span<Monoid>::none() : this->state_before(place, place.tile);
    for (int64_t tile = place.tile; tile < place.end_tile(); ++tile) {
      const int64_t first = place.first_step(tile, K);
      const auto steps = this->read(place, first, shared.access);
      Span<Monoid> state = shared.scan.before(place, steps.total(), carry);
      if (finds_totals) {
        if (this->keeps_states(place)) this->saved(place, tile) = carry;
        return;
      }
      T values[K];
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        steps.restart_at(k, state);
        const Monoid before = state.monoid;
        R::advance(state.monoid, steps[k].inputs);
        values[k] = R::value(this->exclusive ? before : state.monoid);
      }
      shared.access.store(place, value, this->result_cursor(place), first, values);
    }
  }

  Floats<T> value;
};

// Saves the state before each tile, and takes the tiles from the last to the first.
template <class R>
struct Backward : Scan<R> {
  using Base = Scan<R>;
  using Base::K, Base::tiling, Base::finds_totals;
  using typename Base::Monoid, typename Base::T, typename Base::Steps;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? 2 : 1;
  using Carry = typename R::Carry;
  using BackwardScan = BlockScan<Carry, kBackwards>;
  struct Shared {
    TileAccess<T> access;
    typename Base::ForwardScan states;
    BackwardScan carries;
  };

  Backward(const Call& call, const Shape& shape, Workspace workspace)
      : Base(call, shape, workspace),
        grad(call.operand("grad"), shape),
        carries(workspace.spans<Carry>(tiling.outer, tiling.tiles, tiling.inner)) {
    for (int i = 0; i < R::kInputs; ++i) gradients[i] = this->result(call, R::kGradientNames[i]);
    if (call.has_result("dinitial")) {
      dinitial = {call.result("dinitial"), {tiling.outer, tiling.inner}};
    }
  }

  static void call(const Call& call) {
    const Shape shape(call.result(R::kGradientNames[0]), call.option<int64_t>("trailing"));
    const Backward scan(call, shape, Workspace(call));
    if (scan.tiling.is_split) {
      // If it can, one launch finds the totals of both directions.
      Backward totals = scan;
      totals.finds_totals = true;
      if (R::kCarryNeedsStates) Forward<R>::save_states(call, scan);
      launch(call, scan.tiling.blocks(), totals);
      if (!R::kCarryNeedsStates) totals_to_carries(call, scan.states);
      totals_to_carries(call, scan.carries);
    }
    launch(call, scan.tiling.blocks(), scan);
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    const Place place(tiling);
    auto carry = Span<Carry>::none();
    if (!tiling.is_split) {
      save_states(place, shared);
    } else if (!finds_totals && keeps_carries(place)) {
      carry = saved_carry(place);
    }
    for (int64_t tile = place.end_tile() - 1; tile >= place.tile; --tile) {
      take_tile(place, tile, shared, carry);
    }
    if (!keeps_carries(place)) return;
    if (finds_totals) {
      saved_carry(place) = carry;
    } else if constexpr (R::kHasInitial) {
      if (!dinitial.is_given() || place.tile > 0) return;
      dinitial.store(place.outer * tiling.inner + place.column, carry.monoid.offset.value());
    }
  }

  Operand<Floats<T>> grad;
  Floats<T> gradients[R::kInputs], dinitial;
  TileSpans<Carry> carries;  // from the last tile to the first

 private:
  JAXOPS_DEVICE static bool keeps_carries(const Place& place) {
    return place.is_active && BackwardScan::keeps_carry(place);
  }
  JAXOPS_DEVICE Span<Carry>& saved_carry(const Place& place) const {
    return carries.at(place.outer, tiling.tiles - 1 - place.tile, place.column);
  }

  // The thread that saves a state is the one that reads it.
  JAXOPS_DEVICE void save_states(const Place& place, Shared& shared) const {
    auto state = Span<Monoid>::none();
    for (int64_t tile = 1; tile < tiling.tiles; ++tile) {
      const Steps steps = this->read(place, place.first_step(tile - 1, K), shared.access);
      shared.states.before(place, steps.total(), state);
      if (this->keeps_states(place)) this->saved(place, tile) = state;
    }
  }

  JAXOPS_DEVICE void take_tile(const Place& place, int64_t tile, Shared& shared,
                               Span<Carry>& carry) const {
    // An exclusive scan shows a step in the next result, and the last of a run in none.
    const int64_t first = place.first_step(tile, K);
    T grads[K];
    shared.access.fetch(place, grad, this->cursor(place, grad), first + this->exclusive, grads);
    const Steps steps = this->read(place, first, shared.access);
    shared.access.arrange(place, grad, grads);
    const unsigned ends = steps.starts >> 1, unused = this->exclusive ? ends : 0;

    const bool saves_total = finds_totals && !R::kCarryNeedsStates;
    auto tile_state = saves_total ? Span<Monoid>::none() : this->state_before(place, tile);
    Span<Monoid> state = shared.states.before(place, steps.total(), tile_state);
    if (saves_total && this->keeps_states(place)) this->saved(place, tile) = tile_state;
    typename R::Residual residuals[K];
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      steps.restart_at(k, state);
      residuals[k] = R::advance(state.monoid, steps[k].inputs);
    }

    T results[R::kInputs][K];
    const auto retreat = [&](Span<Carry> later) {
      JAXOPS_UNROLL
      for (int k = K - 1; k >= 0; --k) {
        if (ends >> k & 1) later = Span<Carry>::restart();
        T of_step[R::kInputs];
        R::retreat(later.monoid, residuals[k], steps[k].inputs, grads[k], of_step);
        JAXOPS_UNROLL
        for (int i = 0; i < R::kInputs; ++i) results[i][k] = unused >> k & 1 ? 0 : of_step[i];
        if (unused >> k & 1) later = Span<Carry>::restart();
      }
      return later.normalized();
    };
    const Span<Carry> later = shared.carries.before(place, retreat(Span<Carry>::none()), carry);
    if (finds_totals) return;
    retreat(later);
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) {
      shared.access.store(place, gradients[i], this->result_cursor(place), first, results[i]);
    }
  }
};

}  // namespace jaxops::gpu
