// A scan's arrays and options, and the work of each of its launches.
#pragma once

#include "cuda/carries.h"
#include "cuda/monoids.h"
#include "cuda/planning.h"
#include "cuda/tile_access.h"

namespace jaxops::gpu {

// The backward pass reads the inputs and then `grad`, and writes a gradient for each input.
template <class R, Direction kPass>
struct ScanProblem {
  using T = typename R::T;
  using Array = Operand<Floats<T>>;
  static constexpr int kReads = R::kInputs + (kPass == kBackwards);
  static constexpr int kWrites = kPass == kBackwards ? R::kInputs : 1;

  explicit ScanProblem(const Call& call)
      : ScanProblem(call, Shape(call.result(result_name(0)), call.option<int64_t>("trailing"))) {}

  ScanProblem finding(bool of_states, bool of_carries) const {
    ScanProblem totals = *this;
    totals.finds_states = of_states, totals.finds_carries = of_carries;
    if (of_states) totals.turns_ahead = of_carries && !totals_parts ? 0 : tiling.own_tiles;
    if (!of_carries) totals.turns_back = 0;
    return totals;
  }
  TileSpans<typename R::Monoid> totals_of_states() const {
    return states.every(totals_parts ? tiling.own_tiles : 1);
  }
  Variant variant() const {
    const auto all = [&](auto holds) {
      return std::all_of(reads, reads + kReads, holds) &&
             std::all_of(writes, writes + kWrites, holds);
    };
    const bool are_short = all([](auto& array) { return array.has_short_strides(); });
    if (exclusive || tiling.merging.columns > 1 || !are_short) return kGeneral;
    const bool are_scalars = all([](auto& array) { return !array.has_vectors; });
    const bool are_rows = all([](auto& array) { return array.has_vectors; }) &&
                          tiling.slots_in_warp == kWarp && tiling.whole.steps % 8 == 0 &&
                          (!tiling.period || tiling.partial.steps % 8 == 0);
    return (run_starts.data || tiling.period) * kPacked | reverse * kReversed | are_rows * kRows |
           (are_scalars ? tiling.takes_turns ? kTurns : kColumns : 0) |
           all([](auto& array) { return array.is_bfloat16(); }) * kBfloat16;
  }

  Array initial, dinitial;
  Operand<Marks> run_starts;  // a word also marks the step after its own
  Tiling tiling;
  Tiled<T> reads[kReads], writes[kWrites];
  TileSpans<typename R::Monoid> states;
  TileSpans<typename R::Carry> carries = {};  // from the last tile to the first
  int64_t result_stride;                      // between the rows of the tiling
  bool broadcasts[kReads];
  bool exclusive, reverse;
  // A split scan first finds the totals of its parts, and writes nothing else.
  bool finds_states = false, finds_carries = false;
  // For those, it need only read as far as the nearest start of a run.
  bool skips_runs = tiling.is_split() && run_starts.data && do_columns_share_marks();
  // Otherwise, a backward pass finds the states' total for each tile, which spares it its sweep.
  bool totals_parts = kPass == kForwards || skips_runs || !tiling.is_split();
  // A bundle takes a tile at each turn. The turns ahead of a backward pass are its sweep.
  int turns_ahead = totals_parts ? tiling.own_tiles - (kPass == kBackwards) : 0;
  int turns_back = kPass == kBackwards ? tiling.own_tiles : 0;
  int64_t words = ceil_div(tiling.length, kWordSteps);

 private:
  bool do_columns_share_marks() const {
    return run_starts.inner.is_constant() &&
           (tiling.inner % tiling.columns == 0 || run_starts.outer.is_constant());
  }
  static const char* read_name(int i) { return i < R::kInputs ? R::kInputNames[i] : "grad"; }
  static const char* result_name(int i) {
    return kPass == kBackwards ? R::kGradientNames[i] : "value";
  }

  ScanProblem(const Call& call, const Shape& shape)
      : initial(R::kHasInitial ? Array::if_given(call, "initial", shape.with(shape.axis, 1))
                               : Array()),
        run_starts(R::kHasInitial
                       ? Operand<Marks>()
                       : Operand<Marks>::if_given(call, "run_starts", Marks::shape_for(shape))),
        tiling(plan(call, shape)),
        exclusive(!R::kHasInitial && call.option<bool>("exclusive")),
        reverse(call.option<bool>("reverse")) {
    for (int i = 0; i < kReads; ++i) {
      const Buffer& array = call.operand(read_name(i));
      reads[i] = {{array, shape}, tiling},
      broadcasts[i] = array.leading(0) != shape.view().elements();
    }
    for (int i = 0; i < kWrites; ++i)
      writes[i] = {Array::result(call, result_name(i), shape), tiling};
    result_stride = shape.view().length * shape.view().inner * tiling.merging.rows;
    Workspace workspace(call);
    if (kPass == kBackwards) {
      carries = workspace.spans<typename R::Carry>(tiling.outer, tiling.tiles, tiling.inner);
      if (initial.is_given()) dinitial = Array::result(call, "dinitial", shape.with(shape.axis, 1));
    }
    states = workspace.spans<typename R::Monoid>(tiling.outer, tiling.tiles, tiling.inner);
  }

  Tiling plan(const Call& call, const Shape& shape) const {
    const View view = shape.view();
    const bool may_merge = !initial.is_given() && !run_starts.data;
    Planner planner{view,      kSteps<T>, int(call.result(result_name(kWrites - 1)).item_bytes()),
                    may_merge, may_merge, kPass == kBackwards};
    for (int i = 0; i < kReads; ++i) {
      const Array array(call.operand(read_name(i)), shape);
      planner.may_merge_rows &=
          array.outer.is_linear() && array.outer.innermost() == view.length * array.step;
      planner.may_merge_columns &= array.inner.is_linear();
    }
    return planner.plan();
  }
};

}  // namespace jaxops::gpu
