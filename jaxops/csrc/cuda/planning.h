// Chooses a scan's Tiling, by a rough count of what each would cost an H200. The choice depends on
// the shapes and dtypes alone, and so do a result's bits.
#pragma once

#include <cmath>
#include <numeric>
#include <optional>

#include "cuda/tiling.h"

namespace jaxops::gpu {

struct Planner {
  Tiling plan() const {
    std::optional<Tiling> best;
    double least = 0;
    const auto consider = [&](const Tiling& tiling) {
      const double cost = cycles(tiling);
      if (!best || cost < least) best = tiling, least = cost;
    };
    const int least_slots = view.inner == 1 ? kLeastRowSlots : kLeastColumnSlots;
    for (int columns = Tiling::bits_for(view.inner, kWarpBits); columns >= 0; --columns) {
      for (int slots = 0; slots <= kThreadBits - columns; ++slots) {
        const Tiling whole(view, steps, columns, slots);
        if (whole.tiles > 1 && whole.slots < least_slots) continue;
        consider(whole);
        if (whole.tiles > 1 && slots + columns == kThreadBits) consider(split(whole));
        if (const Merging merging = merged(steps << slots); merging.rows * merging.columns > 1) {
          consider(Tiling(view, steps, columns, slots, merging));
        }
      }
    }
    return *best;
  }

  View view;
  int steps, item_bytes;
  bool may_merge_rows, may_merge_columns;
  bool is_backward;  // it then reads a sequence of several tiles twice

 private:
  static constexpr int kMultiprocessors = 132, kSectorBytes = 32;
  // In cycles of a multiprocessor, for one array.
  static constexpr double kBytesPerCycle = 16.5, kWorkOfTile = 400, kWaitOfTile = 450,
                          kWaitOfBlock = 400, kLaunches = 4500;

  // Into parts that keep every multiprocessor busy. They add up to an eighth more tiles.
  static Tiling split(const Tiling& whole) {
    const int64_t tiles = whole.blocks() * whole.tiles, most = std::max(1, whole.tiles / 8);
    return whole.split(
        std::clamp<int64_t>(ceil_div(tiles, kResidentScans * kMultiprocessors), 1, most));
  }

  Merging merged(int tile_steps) const {
    const int runs = view.length ? tile_steps / view.length : 1;
    if (runs > 1 && may_merge_columns && tile_steps == steps && view.inner >= kThreads) {
      return {1, runs};
    }
    if (runs < 2 || !may_merge_rows) return {};
    const int aligned = view.inner == 1 ? 8 / std::gcd<int64_t>(view.length, 8) : 1;
    return {int(std::min<int64_t>(view.outer, runs < aligned ? runs : runs / aligned * aligned)),
            1};
  }

  // Over the bytes that it needs: a block reads whole sectors.
  double overfetch(const Tiling& tiling) const {
    const int64_t width = kThreads >> tiling.slot_bits, bytes = width * item_bytes;
    if (width >= view.inner) return 1;
    const int64_t alignment =
        std::gcd(std::gcd(view.inner * item_bytes, bytes), int64_t{kSectorBytes});
    return std::min<double>(view.inner * item_bytes, bytes + kSectorBytes - alignment) / bytes;
  }

  double cycles(const Tiling& tiling) const {
    const double blocks = std::max<int64_t>(1, tiling.blocks());
    const double tiles = tiling.own_tiles;
    const double bytes = double(view.elements()) * item_bytes * overfetch(tiling) / blocks / tiles;
    const bool has_vectors = view.inner == 1 && tiling.length * item_bytes % 16 == 0;
    const double access = has_vectors          ? 1
                          : tiling.takes_turns ? 1.5
                                               : 1 + 0.1 * tiling.slots_in_warp;
    const double work = kWorkOfTile * access * (tiling.period ? 2 : 1);
    const double each = std::max(bytes / kBytesPerCycle, work) + work / 4;
    const double queue = std::ceil(blocks / kMultiprocessors), waves = std::ceil(queue / 2);
    const double once = tiles * (queue * each + waves * kWaitOfTile) + waves * kWaitOfBlock;
    if (tiling.is_split()) return (is_backward ? 1.8 : 1.7) * once + kLaunches;
    return once * (is_backward ? 1.45 - 0.45 / tiles : 1);
  }
};

}  // namespace jaxops::gpu
