// How sequences of shape (outer, length, inner) are dealt out to threads.
//
// A bundle of threads takes a strip of neighbouring columns, and a tile of time. Each thread has
// one column and one slot of the tile, which is a few consecutive steps. Columns vary fastest from
// thread to thread, then slots. Long rows thus get a block each, shorter ones share it, and wide
// arrays get a lane for each column.
#pragma once

#include <algorithm>

#include "cuda/block.h"
#include "runtime/view.h"
#include "simd/arithmetic.h"

namespace jaxops::gpu {

// Short sequences are laid end to end, as the runs of a longer one, so that no thread idles.
struct Merging {
  int rows = 1, columns = 1;  // how many, along `outer` or along `inner`
};

struct Tiling {
  // A thread's steps in shared memory, padded so that the lanes meet different banks.
  static constexpr int kTradedRow = kSteps<float> + 4;

  Tiling(const View& view, int steps, int column_bits, int slot_bits, Merging merging = {})
      : outer(ceil_div(view.outer, merging.rows)),
        length(view.length * merging.rows * merging.columns),
        inner(ceil_div(view.inner, merging.columns)),
        strips(ceil_div(inner, 1 << column_bits)),
        column_bits(column_bits),
        slot_bits(slot_bits),
        columns(1 << column_bits),
        slots(1 << slot_bits),
        slots_in_warp(std::min(slots, kWarp / columns)),
        warp_steps(slots_in_warp * steps),
        tile_steps(slots * steps),
        takes_turns(columns < 8 && slots > 1),
        tiles(std::max<int64_t>(1, ceil_div(length, tile_steps))),
        own_tiles(tiles),
        merging(merging),
        period(merging.rows * merging.columns > 1 ? view.length : 0),
        whole_rows(view.outer / merging.rows),
        whole_columns(view.inner - (merging.columns - 1) * inner),
        short_length(merging.rows > 1 ? view.outer % merging.rows * period : length - period) {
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

  // The least number of bits that can number `count` things, up to `most`.
  static int bits_for(int64_t count, int most) {
    int bits = 0;
    while (bits < most && (int64_t{1} << bits) < count) ++bits;
    return bits;
  }

  int64_t bundles() const { return checked_product({outer, strips, parts}); }
  int64_t blocks() const { return ceil_div(bundles(), kThreads >> (column_bits + slot_bits)); }

  int64_t outer, length, inner, strips;  // of the merged sequences
  int column_bits, slot_bits;
  int columns, slots, slots_in_warp, warp_steps, tile_steps;
  // Memory is quick only if neighbouring lanes read neighbouring addresses. So where a strip is
  // narrow, the slots of a warp take its steps in turn, and then trade them.
  bool takes_turns;
  int tiles;
  int own_tiles, parts = 1;  // a split sequence has a bundle for each part
  Merging merging;
  int period;                                       // the length of a merged run, or 0
  uint32_t run_starts = 0;                          // a bit for each multiple of that
  int64_t whole_rows, whole_columns, short_length;  // those after them hold fewer runs
  int traded[kSteps<float>] = {};  // where the steps that a thread takes in turn belong
};

// Shared memory for passing things between threads, with a part for each warp. Whoever uses it
// ends with a barrier.
class Exchange {
 public:
  template <class Item, int kCount>
  JAXOPS_DEVICE Item* of_warp_with(int thread) {
    static_assert(sizeof(Item) * kCount <= sizeof(*bytes_));
    return reinterpret_cast<Item*>(bytes_[unsigned(thread) / kWarp]);
  }

 private:
  alignas(16) char bytes_[kThreads / kWarp][kWarp * Tiling::kTradedRow * sizeof(float)];
};

// This thread's part of a Tiling.
struct Place {
  JAXOPS_DEVICE Place(const Tiling& tiling, int block) : tiling(tiling) {
    const int bundle_bits = tiling.column_bits + tiling.slot_bits;
    int64_t bundle =
        (int64_t(block) << (kThreadBits - bundle_bits)) + (thread_index() >> bundle_bits);
    outer = tiling.strips == 1 ? bundle : bundle / tiling.strips;
    column = ((bundle - outer * tiling.strips) << tiling.column_bits) +
             (thread_index() & (tiling.columns - 1));
    tile = 0;
    if (tiling.is_split()) {
      const int64_t row = tiling.outer == 1 ? outer >= tiling.parts : outer / tiling.parts;
      tile = (outer - row * tiling.parts) * tiling.own_tiles, outer = row;
    }
    is_active = outer < tiling.outer && column < tiling.inner;
    is_whole = outer < tiling.whole_rows && column < tiling.whole_columns;
  }

  JAXOPS_DEVICE int slot() const {
    return thread_index() >> tiling.column_bits & (tiling.slots - 1);
  }
  JAXOPS_DEVICE int slot_in_warp() const { return slot() & (tiling.slots_in_warp - 1); }
  JAXOPS_DEVICE int64_t length() const {
    return !is_active ? 0 : is_whole ? tiling.length : tiling.short_length;
  }

  const Tiling& tiling;
  int64_t outer, column;
  int tile;        // the first
  bool is_active;  // an idle thread touches no array, but still joins shuffles and barriers
  bool is_whole;
};

}  // namespace jaxops::gpu
