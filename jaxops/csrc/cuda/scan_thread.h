// One thread's part of a scan, a tile at a time: what its two passes have in common.
#pragma once

#include "cuda/quick.h"
#include "cuda/scan_problem.h"

namespace jaxops::gpu {

template <class R, Direction kPass, Variant kVariant>
class ScanThread {
 public:
  static constexpr bool kIsPacked = kVariant & kPacked;
  // A rule that takes no ids has runs only where sequences are merged, and those fill one tile.
  static constexpr bool kIsOneTile = R::kHasInitial && kIsPacked && kVariant != kGeneral;
  using Problem = ScanProblem<R, kPass>;
  using T = typename R::T;
  using Monoid = typename R::Monoid;
  using States = Span<Monoid, kIsPacked>;
  using Carries = Span<std::conditional_t<kPass == kBackwards, typename R::Carry, char>, kIsPacked>;
  template <class Steps, Direction kDirection>
  using Scan = BlockScan<Steps, kDirection, kVariant>;
  static constexpr int K = kSteps<T>, kReads = Problem::kReads;
  static constexpr bool kIsQuick = sizeof(T) == 4;
  // The careful pass is rare where there is a quick one, so its code is kept short.
  static constexpr int kCarefulUnrolling = kIsQuick ? 1 : K;

  // What a thread reads only once in a tile. The quick pass has no registers left for it.
  struct Kept {
    char *reads[kReads], *writes[Problem::kWrites];
    const int32_t* run_starts;
    int64_t first_saved;  // among the TileSpans, or -1 for an idle thread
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

  JAXOPS_DEVICE ScanThread(const Problem& problem, const Tiling& tiling, Shared& shared)
      : problem(problem),
        tiling(tiling),
        place(tiling, block_index(), kIsPacked),
        slot(place, reverse()),
        exchange(shared.exchange),
        in_shared_(&shared.threads[kIsQuick ? thread_index() : 0].kept) {
    const int64_t dense = place.outer * problem.result_stride +
                          slot.first_of_team * (kVariant & kRows ? 1 : problem.writes[0].step) +
                          place.column;
    JAXOPS_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const Tiled<T>& array = problem.reads[i];
      const auto own = [&] {
        return array.start_of(place.outer * tiling.merging.rows, place.column) +
               slot.first_of_team * array.step;
      };
      kept().reads[i] =
          array.template as<kVariant>().address(problem.broadcasts[i] ? own() : dense);
    }
    if (has_marks()) {
      kept().run_starts =
          problem.run_starts.data + problem.run_starts.start_of(place.outer, place.column);
    }
    plan_turns();
    const int first = kPass == kForwards || turns_ahead ? first_ahead : first_back();
    fetch_inputs(first);
    if (kPass == kBackwards) fetch_grad(first_back(), turns_back > 0);
    JAXOPS_UNROLL
    for (int i = 0; i < Problem::kWrites; ++i)
      kept().writes[i] = problem.writes[i].template as<kVariant>().address(dense);
    kept().state = initial_state();
    if (tiling.tiles == 1) return;
    kept().first_saved =
        place.is_active ? place.outer * tiling.tiles * tiling.inner + place.column : -1;
    if (!tiling.is_split()) return;
    if (kPass == kBackwards && place.tile == 0) save_state(0);
    if (first > 0 && saves(kForwards))
      kept().state = problem.finds_states ? States::none() : saved_state(first);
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
  JAXOPS_DEVICE void fetch_inputs(int tile, bool is_needed = true) {
    if (!is_needed) return forget(0, R::kInputs);
    const Piece next = piece_of(tile);
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) fetch(i, next);
    if (has_marks()) {
      const int64_t word = uint64_t(first_step(next)) / kWordSteps;
      next_marks_ =
          slot.own_count(next) > 0 ? opaque(kept().run_starts)[word * problem.run_starts.step] : 0;
    }
  }
  JAXOPS_DEVICE void take_inputs(int tile) {
    piece = piece_of(opaque(tile));
    starts = {kIsPacked ? fetched_starts() : 0};
    JAXOPS_UNROLL
    for (int i = 0; i < R::kInputs; ++i) take(i);
  }
  JAXOPS_DEVICE void fetch_grad(int tile, bool is_needed) {
    is_needed ? fetch(kReads - 1, piece_of(tile)) : forget(kReads - 1, kReads);
  }
  JAXOPS_DEVICE void take_grad() { take(kReads - 1); }
  JAXOPS_DEVICE int first_back() const { return place.tile + turns_back - 1; }
  JAXOPS_DEVICE void store(int i, T (&results)[K]) const {
    access(piece).store(problem.writes[i], opaque(kept().writes[i]), results);
  }

  JAXOPS_DEVICE States total() {
    const auto with_care = [&] { return advance(Monoid::none(), K).normalized(); };
    return States::of(quick.total(x, starts, with_care), starts.bits & ((1 << K) - 1));
  }
  JAXOPS_DEVICE Scan<States, kForwards> scan_of(States total) const {
    return {tiling, exchange, total, kept().state};
  }
  // Returns the state before this thread's steps, and moves the kept one past the tile.
  JAXOPS_DEVICE Monoid scan_states() {
    const auto scan = scan_of(total());
    join_warps(tiling, scan);
    return scan.before().monoid;
  }

  JAXOPS_DEVICE States initial_state() const {
    States state = States::none();
    if (place.tile > 0 || !place.is_active || !tiling.keeps(kForwards)) return state;
    if constexpr (R::kHasInitial) {
      const auto& initial = problem.initial;
      const char* at = initial.address(initial.start_of(place.outer, place.column));
      if (initial.is_given()) state.monoid.offset = R::Number::of(initial.load(at, true));
    }
    return state;
  }
  // For a sequence of several tiles.
  JAXOPS_DEVICE bool saves(Direction carry) const {
    return tiling.keeps(carry) && kept().first_saved >= 0;
  }
  JAXOPS_DEVICE int64_t place_of_saved(int tile) const {
    return kept().first_saved + tile * tiling.inner;
  }
  JAXOPS_DEVICE States saved_state(int tile) const {
    const Span<Monoid> saved = problem.states.spans[place_of_saved(tile)];
    return States::of(saved.monoid, saved.restarts);
  }
  JAXOPS_DEVICE void save_state(int tile) const {
    if (!saves(kForwards)) return;
    problem.states.spans[place_of_saved(tile)] = {kept().state.monoid, kept().state.restarts};
  }

  // The careful pass reads and writes one step at a time, so it needs few registers.
  JAXOPS_DEVICE Pack<T, 4> step(int k) const {
    Pack<T, 4> inputs;
    JAXOPS_UNROLL
    for (int i = 0; i < kReads; ++i) {
      const T input = problem.reads[i].template as<kVariant>().load(
          address(problem.reads[i], opaque(kept().reads[i]), k), has(k));
      inputs[i] = has(k) ? input : padding(i);
    }
    return inputs;
  }
  JAXOPS_DEVICE void store(int i, int k, T result) const {
    if (has(k))
      problem.writes[i].template as<kVariant>().store(
          address(problem.writes[i], opaque(kept().writes[i]), k), result);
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
  const Tiling& tiling;
  const Place place;
  const Slot<K> slot;
  Exchange& exchange;
  int first_ahead, turns_ahead, turns_back;
  States next_state;  // on the way back
  Piece piece;
  Starts starts;
  T x[kReads][K];
  Quick<R> quick;

 private:
  JAXOPS_DEVICE static T padding(int i) { return i < R::kInputs ? R::padding(i) : 0; }
  JAXOPS_DEVICE void plan_turns() {
    first_ahead = place.tile, turns_ahead = problem.turns_ahead, turns_back = problem.turns_back;
    if (kIsOneTile) turns_ahead = kPass == kForwards, turns_back = kPass == kBackwards;
    if (!has_marks() || !problem.skips_runs) return;
    if (problem.finds_states) {
      turns_ahead = tiles_to_restart(kBackwards);
      first_ahead += tiling.own_tiles - turns_ahead;
    }
    if (kPass == kBackwards && problem.finds_carries) {
      turns_back = tiles_to_restart(kForwards);
      if (!problem.finds_states) turns_ahead = turns_back - 1;
    }
  }
  // How many tiles it takes to meet the start of a run, going that way through this part. If none
  // is near, that is all of them.
  JAXOPS_DEVICE int tiles_to_restart(Direction direction) const {
    const bool ascends = (direction == kForwards) != reverse();
    const int tile_words = tiling.tile_steps / kWordSteps, most = tiling.own_tiles * tile_words;
    const int lowest_tile = reverse() ? tiling.tiles - tiling.own_tiles - place.tile : place.tile;
    int nearest = most - 1;
    JAXOPS_UNROLL
    for (int turn = 0; turn < kNearWords / kWarp; ++turn) {
      const int distance = turn * kWarp + thread_index() % kWarp;
      const int64_t word =
          int64_t(lowest_tile) * tile_words + (ascends ? distance : most - 1 - distance);
      const bool is_there = distance < most && word < problem.words;
      const int32_t marks =
          is_there ? opaque(kept().run_starts)[word * problem.run_starts.step] : 0;
      if (uint16_t(marks >> ascends) && distance < nearest) nearest = distance;
    }
    JAXOPS_UNROLL
    for (int reach = 1; reach < kWarp; reach *= 2) {
      const int other = shuffle(nearest, thread_index() ^ reach);
      nearest = other < nearest ? other : nearest;
    }
    return shuffle(nearest / tile_words + 1, 0);  // so the compiler knows that a warp agrees
  }
  // `tile` counts in the scan's direction.
  JAXOPS_DEVICE Piece piece_of(int tile) const {
    return slot.piece(tiling, reverse() ? tiling.tiles - 1 - tile : tile);
  }
  JAXOPS_DEVICE int64_t first_step(Piece of) const {
    return int64_t(of.tile) * tiling.tile_steps + (slot.first_of_team + slot.rank * K);
  }
  JAXOPS_DEVICE TileAccess<kVariant> access(Piece of) const {
    return {place, slot, of, reverse(), exchange};
  }
  JAXOPS_DEVICE void fetch(int i, Piece of) {
    if constexpr (kIsQuick) access(of).fetch(problem.reads[i], opaque(kept().reads[i]), bits_[i]);
  }
  // Or the last tile's bits would be kept in registers until now.
  JAXOPS_DEVICE void forget(int first, int end) {
    JAXOPS_UNROLL
    for (int k = first * K; k < end * K; ++k) bits_[k / K][k % K] = 0;
  }
  JAXOPS_DEVICE void take(int i) {
    if constexpr (kIsQuick) {
      access(piece).arrange(problem.reads[i], padding(i), bits_[i], x[i]);
    }
  }
  JAXOPS_DEVICE int in_memory(int k) const { return reverse() ? K - 1 - k : k; }
  JAXOPS_DEVICE char* address(const Tiled<T>& array, char* start, int k) const {
    start += piece.tile * array.tile_bytes;
    if (kVariant == kGeneral && tiling.merging.columns > 1)
      return start + array.offsets[in_memory(k)];
    return start + (slot.rank * K + in_memory(k)) * array.step_bytes;
  }

  JAXOPS_DEVICE uint32_t fetched_starts() const {
    const uint32_t first = first_step(piece), period = tiling.period;
    uint32_t bits = next_marks_ >> first % kWordSteps;
    if (period) {
      const uint32_t next_start = period - 1 - (first + period - 1) % period;
      bits = next_start > K ? 0 : tiling.run_starts << next_start;
    }
    bits &= (2 << K) - 1;
    return reverse() ? reversed_bits(bits) >> (31 - K) : bits;
  }

  Kept* in_shared_;
  mutable Kept in_registers_;
  uint32_t bits_[kReads][K], next_marks_ = 0;
};

}  // namespace jaxops::gpu
