// A scan's arrays and options, and what its two passes have in common.
#pragma once

#include "cuda/carries.h"
#include "cuda/planning.h"
#include "cuda/quick.h"
#include "cuda/tile_access.h"

namespace jaxops::gpu {

// A pass is compiled apart for the commonest calls, which are spared the tests for the rest. Only
// the general variant takes `exclusive`, merged columns and strides of over 2 GB.
enum Variant { kPlain = 0, kPacked = 1, kReversed = 2, kGeneral = 5 };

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
    totals.ascending_turns = of_states ? turns : 0, totals.first_turn_back = of_carries ? 0 : turns;
    return totals;
  }
  Variant variant() const {
    const auto is_short = [](const Tiled<T>& array) { return array.has_short_strides(); };
    const bool are_short = std::all_of(reads, reads + kReads, is_short) &&
                           std::all_of(writes, writes + kWrites, is_short);
    if (exclusive || tiling.merging.columns > 1 || !are_short) return kGeneral;
    return Variant((run_starts.data || tiling.period) * kPacked | reverse * kReversed);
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
  // A split scan first finds its tiles' totals, and writes nothing else.
  bool finds_states = false, finds_carries = false;
  // A bundle takes a tile at each turn. In those of its sweep, a backward pass only saves states.
  int sweep = kPass == kBackwards && !tiling.is_split() ? tiling.tiles - 1 : 0;
  int turns = sweep + tiling.own_tiles, ascending_turns = sweep, first_turn_back = sweep;

 private:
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
    states = workspace.spans<typename R::Monoid>(tiling.outer, tiling.tiles, tiling.inner);
    if (kPass == kForwards) return;
    carries = workspace.spans<typename R::Carry>(tiling.outer, tiling.tiles, tiling.inner);
    if (initial.is_given()) dinitial = Array::result(call, "dinitial", shape.with(shape.axis, 1));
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

// One thread's part of a pass, a tile at a time.
template <class R, Direction kPass, Variant kVariant>
class ScanThread {
 public:
  static constexpr bool kIsPacked = kVariant & kPacked;
  using Problem = ScanProblem<R, kPass>;
  using T = typename R::T;
  using Monoid = typename R::Monoid;
  using States = Span<Monoid, kIsPacked>;
  using Carries = Span<std::conditional_t<kPass == kBackwards, typename R::Carry, char>, kIsPacked>;
  static constexpr int K = kSteps<T>, kReads = Problem::kReads;
  static constexpr bool kIsQuick = sizeof(T) == 4;
  // Beside two inputs or all the options, no registers are left for that. `grad` then arrives as
  // the states are scanned.
  static constexpr bool kFetchesGradAhead =
      kPass == kBackwards && R::kInputs == 1 && kVariant != kGeneral;
  // The careful pass is rare where there is a quick one, so its code is kept short.
  static constexpr int kCarefulUnrolling = kIsQuick ? 1 : K;

  // What a thread reads only once in a tile. The quick pass has no registers left for it.
  struct Kept {
    char *reads[kReads], *writes[Problem::kWrites];
    const int32_t* run_starts;
    int64_t first_saved;  // among the TileSpans
    States state;
    Carries carry;
  };
  struct Shared {
    Exchange exchange;
    struct {
      Kept kept;
      int64_t padding[1 + sizeof(Kept) / 8 % 2];  // so that the lanes meet different banks
    } threads[kIsQuick ? kThreads : 1];
  };

  JAXOPS_DEVICE ScanThread(const Problem& problem, Shared& shared)
      : problem(problem),
        place(problem.tiling, block_index()),
        slot(place, reverse()),
        exchange(shared.exchange),
        in_shared_(&shared.threads[kIsQuick ? thread_index() : 0].kept) {
    const int64_t dense = place.outer * problem.result_stride +
                          slot.first_of_warp * problem.writes[0].step + place.column;
    JAXOPS_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const Tiled<T>& array = problem.reads[i];
      const auto own = [&] {
        return array.start_of(place.outer * place.tiling.merging.rows, place.column) +
               slot.first_of_warp * array.step;
      };
      kept().reads[i] = array.address(problem.broadcasts[i] ? own() : dense);
    }
    if (has_marks()) {
      kept().run_starts =
          problem.run_starts.data + problem.run_starts.start_of(place.outer, place.column);
    }
    fetch(tile_at(0), goes_back(0));
    JAXOPS_UNROLL
    for (int i = 0; i < Problem::kWrites; ++i) kept().writes[i] = problem.writes[i].address(dense);
    kept().first_saved = place.outer * place.tiling.tiles * place.tiling.inner + place.column;
    kept().state = initial_state();
    if (!place.tiling.is_split() || problem.finds_states) return;
    if (kPass == kBackwards && place.tile == 0) save_state(0);
    if (tile_at(0) > 0 && keeps_states()) kept().state = saved_state(tile_at(0));
  }

  JAXOPS_DEVICE Kept& kept() const { return kIsQuick ? *in_shared_ : in_registers_; }
  JAXOPS_DEVICE bool has_marks() const {
    return kIsPacked && !R::kHasInitial && problem.run_starts.data;
  }
  JAXOPS_DEVICE bool reverse() const {
    return kVariant == kGeneral ? problem.reverse : (kVariant & kReversed) != 0;
  }
  JAXOPS_DEVICE bool exclusive() const {
    return kVariant == kGeneral && !R::kHasInitial && problem.exclusive;
  }

  // Starts to load a tile's inputs, which arrive while the tile before it is at work.
  JAXOPS_DEVICE void fetch(int tile, bool needs_grad) {
    const Piece next = piece_of(tile);
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) fetch(i, next);
    if (kFetchesGradAhead) fetch_grad(next, needs_grad);
    if (has_marks()) {
      const int64_t word = uint64_t(first_step(next)) / kWordSteps;
      next_marks_ =
          slot.own_count(next) > 0 ? opaque(kept().run_starts)[word * problem.run_starts.step] : 0;
    }
  }
  JAXOPS_DEVICE void take_fetched(int tile, bool needs_grad) {
    piece = piece_of(opaque(tile));
    starts = {kIsPacked ? fetched_starts() : 0};
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) take(i);
    if (kFetchesGradAhead) {
      if (needs_grad) return take(kReads - 1);
      for (T& grad : x[kReads - 1]) grad = 0;  // or the last tile's would be kept
    } else if (kPass == kBackwards) {
      fetch_grad(piece, needs_grad);
    }
  }
  JAXOPS_DEVICE void wait_for_grad() {
    if (!kFetchesGradAhead) take(kReads - 1);
  }
  JAXOPS_DEVICE int tile_at(int turn) const {
    const bool ascends = kPass == kForwards || turn < problem.ascending_turns;
    return place.tile + (ascends ? turn : problem.turns - 1 - turn);
  }
  JAXOPS_DEVICE bool goes_back(int turn) const { return turn >= problem.first_turn_back; }
  JAXOPS_DEVICE void store(int i, T (&results)[K]) const {
    access(piece).store(problem.writes[i], opaque(kept().writes[i]), results);
  }

  // Returns the state before this thread's steps, and moves the kept one past the tile.
  JAXOPS_DEVICE Monoid scan_states(int tile) {
    Monoid total;
    bool is_sure = false;
    if constexpr (kIsQuick) is_sure = quick.total(x, starts, total);
    if (!is_sure) total = advance(Monoid::none(), K).normalized();
    const auto own = States::of(total, starts.bits & ((1 << K) - 1));
    const Monoid before =
        BlockScan<States, kForwards>::before(place, exchange, own, kept().state).monoid;
    if (problem.finds_states) save_state(tile), kept().state = States::none();
    return before;
  }

  JAXOPS_DEVICE States initial_state() const {
    States state = States::none();
    if (place.tile > 0 || !keeps_states()) return state;
    if constexpr (R::kHasInitial) {
      const auto& initial = problem.initial;
      const char* at = initial.address(initial.start_of(place.outer, place.column));
      if (initial.is_given()) state.monoid.offset = R::Number::of(initial.load(at, true));
    }
    return state;
  }
  JAXOPS_DEVICE bool keeps_states() const {
    return place.is_active && BlockScan<States, kForwards>::keeps_carry(place);
  }
  JAXOPS_DEVICE int64_t place_of_saved(int tile) const {
    return kept().first_saved + tile * place.tiling.inner;
  }
  JAXOPS_DEVICE States saved_state(int tile) const {
    const Span<Monoid> saved = problem.states.spans[place_of_saved(tile)];
    return States::of(saved.monoid, saved.restarts);
  }
  JAXOPS_DEVICE void save_state(int tile) const {
    if (!keeps_states()) return;
    problem.states.spans[place_of_saved(tile)] = {kept().state.monoid, kept().state.restarts};
  }

  // The careful pass reads and writes one step at a time, so it needs few registers.
  JAXOPS_DEVICE Pack<T, 4> step(int k) const {
    Pack<T, 4> inputs;
    JAXOPS_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const T input =
          problem.reads[i].load(address(problem.reads[i], opaque(kept().reads[i]), k), has(k));
      inputs[i] = has(k) ? input : padding(i);
    }
    return inputs;
  }
  JAXOPS_DEVICE void store(int i, int k, T result) const {
    if (has(k))
      problem.writes[i].store(address(problem.writes[i], opaque(kept().writes[i]), k), result);
  }
  JAXOPS_DEVICE Monoid restarted(Monoid state, int k) const {
    return starts.at(k) ? Monoid::none() : state;
  }
  JAXOPS_DEVICE Monoid advance(Monoid state, int steps) const {
    JAXOPS_UNROLL_BY(kCarefulUnrolling)
    for (int k = 0; k < steps; ++k) state = R::advance(restarted(state, k), step(k).items);
    return state;
  }
  JAXOPS_DEVICE bool has(int k) const { return in_memory(k) < slot.own_count(piece); }
  JAXOPS_DEVICE bool ends_sequence(int k) const {
    return first_step(piece) + in_memory(k) == (reverse() ? 0 : place.length() - 1);
  }

  const Problem& problem;
  const Place place;
  const Slot<K> slot;
  Exchange& exchange;
  Piece piece;
  Starts starts;
  T x[kReads][K];
  Quick<R> quick;

 private:
  JAXOPS_DEVICE static T padding(int i) { return i < R::kInputs ? R::padding(i) : 0; }
  // `tile` counts in the scan's direction.
  JAXOPS_DEVICE Piece piece_of(int tile) const {
    return slot.piece(place.tiling, reverse() ? place.tiling.tiles - 1 - tile : tile);
  }
  JAXOPS_DEVICE int64_t first_step(Piece of) const {
    return int64_t(of.tile) * place.tiling.tile_steps + (slot.first_of_warp + slot.rank * K);
  }
  JAXOPS_DEVICE TileAccess<kVariant == kGeneral> access(Piece of) const {
    return {place, slot, of, reverse(), exchange};
  }
  JAXOPS_DEVICE void fetch(int i, Piece of) {
    if constexpr (kIsQuick) access(of).fetch(problem.reads[i], opaque(kept().reads[i]), bits_[i]);
  }
  JAXOPS_DEVICE void fetch_grad(Piece of, bool is_needed) {
    if (is_needed) return fetch(kReads - 1, of);
    for (uint32_t& bits : bits_[kReads - 1]) bits = 0;  // or the last tile's would be kept
  }
  JAXOPS_DEVICE void take(int i) {
    if constexpr (kIsQuick) {
      access(piece).arrange(problem.reads[i], padding(i), bits_[i], x[i]);
    }
  }
  JAXOPS_DEVICE int in_memory(int k) const { return reverse() ? K - 1 - k : k; }
  JAXOPS_DEVICE char* address(const Tiled<T>& array, char* start, int k) const {
    start += piece.tile * array.tile_bytes;
    if (kVariant == kGeneral && place.tiling.merging.columns > 1)
      return start + array.offsets[in_memory(k)];
    return start + (slot.rank * K + in_memory(k)) * array.step_bytes;
  }

  JAXOPS_DEVICE uint32_t fetched_starts() const {
    const uint32_t first = first_step(piece), period = place.tiling.period;
    uint32_t bits = next_marks_ >> first % kWordSteps;
    if (period) {
      const uint32_t next_start = period - 1 - (first + period - 1) % period;
      bits = next_start > K ? 0 : place.tiling.run_starts << next_start;
    }
    bits &= (2 << K) - 1;
    return reverse() ? reversed_bits(bits) >> (31 - K) : bits;
  }

  Kept* in_shared_;
  mutable Kept in_registers_;
  uint32_t bits_[kReads][K], next_marks_ = 0;
};

}  // namespace jaxops::gpu
