// How sequences of shape (outer, length, inner) are dealt out to threads.
//
// A bundle of threads takes a strip of neighbouring columns, and a tile of time. Each thread has
// one column and one slot of the tile, which is a few consecutive steps. Columns vary fastest from
// thread to thread, then slots. Long rows thus get a block each, shorter ones share it, and wide
// arrays get a lane for each column. A strip may run on into the next row of columns.
#pragma once

#include <algorithm>

#include "cuda/block.h"
#include "cuda/variants.h"
#include "runtime/view.h"
#include "simd/arithmetic.h"

namespace jaxops::gpu {

// Short sequences are laid end to end, as the runs of a longer one, so that no thread idles.
struct Merging {
  int rows = 1, columns = 1;  // how many, along `outer` or along `inner`
};

enum Direction { kForwards, kBackwards };

// The length of a sequence, as whole tiles and the steps that are left.
struct Extent {
  static Extent of(int64_t length, int tile_steps) {
    return {int(length / tile_steps), int(length % tile_steps)};
  }
  int tiles, steps;
};

struct Tiling {
  // A thread's steps in shared memory, padded so that the lanes meet different banks.
  static constexpr int kTradedRow = kSteps<float> + 4;

  Tiling(const View& view, int steps, int column_bits, int slot_bits, Merging merging = {})
      : outer(ceil_div(view.outer, merging.rows)),
        length(view.length * merging.rows * merging.columns),
        inner(ceil_div(view.inner, merging.columns)),
        sequences(checked_product({outer, inner})),
        strips(ceil_div(sequences, 1 << column_bits)),
        column_bits(column_bits),
        slot_bits(slot_bits),
        columns(1 << column_bits),
        slots(1 << slot_bits),
        slots_in_warp(std::min(slots, kWarp / columns)),
        warps(slots / slots_in_warp),
        slot_mask((slots - 1) * columns),
        lane_mask(slot_mask % kWarp),
        keepers{slot_mask - lane_mask, lane_mask},
        takes_turns(columns < 8 && slots > 1),
        team(takes_turns ? slots_in_warp : 1),
        team_steps(team * steps),
        tile_steps(slots * steps),
        tiles(std::max<int64_t>(1, ceil_div(length, tile_steps))),
        own_tiles(tiles),
        merging(merging),
        period(merging.rows * merging.columns > 1 ? view.length : 0),
        whole_rows(view.outer / merging.rows),
        whole_columns(view.inner - (merging.columns - 1) * inner),
        whole(Extent::of(length, tile_steps)),
        partial(Extent::of(merging.rows > 1 ? view.outer % merging.rows * period : length - period,
                           tile_steps)) {
    for (int k = 0; period && k <= steps; k += period) run_starts |= 1 << k;
    for (int k = 0; k < steps; ++k) {
      const int step = k * slots_in_warp;
      traded[k] = step / steps * columns * kTradedRow + step % steps;
    }
  }

  Tiling split(int tiles_each) const {
    Tiling split = *this;
    split.own_tiles = tiles_each, split.parts = ceil_div(tiles, tiles_each);
    split.tiles = split.parts * tiles_each;
    return split;
  }
  JAXOPS_ANYWHERE bool is_split() const { return parts > 1; }

  // The same, where the compiler is to know what a variant assumes.
  template <Variant kVariant>
  JAXOPS_DEVICE Tiling as() const {
    Tiling known = *this;
    if (kVariant & kRows) {
      known.inner = known.whole_columns = known.columns = 1, known.column_bits = 0;
      known.slots_in_warp = known.team = kWarp, known.lane_mask = kWarp - 1;
      known.team_steps = kWarp * kSteps<float>;
    }
    if (kVariant & kColumns)
      known.takes_turns = false, known.team = 1, known.team_steps = kSteps<float>;
    if (kVariant & kTurns) known.takes_turns = true;
    return known;
  }

  // The first slot of the last warp, going that way, keeps a sequence's carry from tile to tile.
  JAXOPS_DEVICE bool keeps(Direction carry) const {
    return (thread_index() & slot_mask) == keepers[carry];
  }

  // The least number of bits that can number `count` things, up to `most`.
  static int bits_for(int64_t count, int most) {
    int bits = 0;
    while (bits < most && (int64_t{1} << bits) < count) ++bits;
    return bits;
  }

  int64_t bundles() const { return checked_product({strips, parts}); }
  int64_t blocks() const { return ceil_div(bundles(), kThreads >> (column_bits + slot_bits)); }

  int64_t outer, length, inner, sequences, strips;  // of the merged sequences
  int column_bits, slot_bits;
  int columns, slots, slots_in_warp, warps;  // of a bundle
  int slot_mask, lane_mask;  // the slot's bits in a thread's index, and those within a warp
  int keepers[2];            // those bits of the thread that keeps a carry, by Direction
  // Memory is quick only if neighbouring lanes read neighbouring addresses. So where a strip is
  // narrow, the slots of a warp take its steps in turn, and then trade them.
  bool takes_turns;
  int team;  // the slots that move their steps together
  int team_steps, tile_steps;
  int tiles;
  int own_tiles, parts = 1;  // a split sequence has a bundle for each part
  Merging merging;
  int period;                         // the length of a merged run, or 0
  uint32_t run_starts = 0;            // a bit for each multiple of that
  int64_t whole_rows, whole_columns;  // those after them hold fewer runs
  Extent whole, partial;
  int traded[kSteps<float>] = {};  // where the steps that a thread takes in turn belong
};

// Shared memory for passing things between threads, with a part for each warp. Whoever uses it
// ends with a barrier.
class Exchange {
 public:
  template <class Item, int kCount, int kFromHalf = 0>
  JAXOPS_DEVICE Item* of_warp(int warps_on = 0) {
    constexpr int kFirst = kFromHalf * sizeof(*bytes_) / 2;
    static_assert(kFirst + sizeof(Item) * kCount <= sizeof(*bytes_));
    return reinterpret_cast<Item*>(bytes_[(thread_index() >> kWarpBits) + warps_on] + kFirst);
  }

 private:
  alignas(16) char bytes_[kThreads / kWarp][kWarp * Tiling::kTradedRow * sizeof(float)];
};

// This thread's part of a Tiling.
struct Place {
  JAXOPS_DEVICE Place(const Tiling& tiling, uint32_t block, bool may_be_merged = false)
      : tiling(tiling) {
    const int bundle_bits = tiling.column_bits + tiling.slot_bits;
    const int64_t bundle =
        (int64_t(block) << (kThreadBits - bundle_bits)) + (thread_index() >> bundle_bits);
    int64_t strip = bundle;
    tile = 0;
    if (tiling.is_split()) {  // a bundle is then a block
      const uint32_t part = block / uint32_t(tiling.strips);
      strip = block - part * uint32_t(tiling.strips), tile = part * tiling.own_tiles;
    }
    int64_t sequence = (strip << tiling.column_bits) + (thread_index() & (tiling.columns - 1));
    is_active = sequence < tiling.sequences;
    if (!is_active) sequence = 0;
    outer = tiling.inner == 1 ? sequence : tiling.outer == 1 ? 0 : sequence / tiling.inner;
    column = sequence - outer * tiling.inner;
    is_whole = !may_be_merged || (outer < tiling.whole_rows) & (column < tiling.whole_columns);
  }

  JAXOPS_DEVICE int slot() const {
    return (thread_index() & tiling.slot_mask) >> tiling.column_bits;
  }
  JAXOPS_DEVICE int slot_in_warp() const {
    return (thread_index() & tiling.lane_mask) >> tiling.column_bits;
  }
  JAXOPS_DEVICE Extent extent() const {
    const Extent whole = tiling.whole, partial = tiling.partial;
    if (!is_active) return {0, 0};
    return {is_whole ? whole.tiles : partial.tiles, is_whole ? whole.steps : partial.steps};
  }
  JAXOPS_DEVICE int64_t length() const {
    return int64_t(extent().tiles) * tiling.tile_steps + extent().steps;
  }

  const Tiling& tiling;
  int64_t outer, column;
  int tile;        // the first
  bool is_active;  // an idle thread touches no array, but still joins shuffles and barriers
  bool is_whole;
};

}  // namespace jaxops::gpu
