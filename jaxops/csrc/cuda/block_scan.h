// Scans a monoid over the slots of a bundle, in a fixed order.
#pragma once

#include "cuda/tiling.h"

namespace jaxops::gpu {

// Some steps of a packed sequence. If a run starts among them, nothing that came before counts.
template <class Monoid, bool kIsPacked = true>
struct Span {
  Monoid monoid;
  int restarts;

  JAXOPS_DEVICE static Span of(Monoid monoid, bool restarts) { return {monoid, restarts}; }
  JAXOPS_DEVICE static Span none() { return {Monoid::none(), false}; }
  JAXOPS_DEVICE Span normalized() const { return {monoid.normalized(), restarts}; }
  JAXOPS_DEVICE Span then(Span later) const {
    const Monoid both = monoid.then(later.monoid);
    return {later.restarts ? later.monoid : both, restarts | later.restarts};
  }
};

template <class Monoid>
struct Span<Monoid, false> {
  Monoid monoid;
  static constexpr int restarts = 0;

  JAXOPS_DEVICE static Span of(Monoid monoid, bool) { return {monoid}; }
  JAXOPS_DEVICE static Span none() { return {Monoid::none()}; }
  JAXOPS_DEVICE Span normalized() const { return {monoid.normalized()}; }
  JAXOPS_DEVICE Span then(Span later) const { return {monoid.then(later.monoid)}; }
};

enum Direction { kForwards, kBackwards };

template <class Steps, Direction kDirection>
class BlockScan {
 public:
  // The first slot keeps a sequence's carry from tile to tile.
  JAXOPS_DEVICE static bool keeps_carry(const Place& place) {
    return in_order(place.slot(), place.tiling.slots) == 0;
  }

  // Returns all that comes before this thread's steps, from the keeper's carry on, and appends
  // the tile to that.
  JAXOPS_DEVICE static Steps before(const Place& place, Exchange& exchange, Steps own,
                                    Steps& kept) {
    const int thread = thread_index(), in_warp = place.tiling.slots_in_warp;
    const int rank = in_order(place.slot_in_warp(), in_warp);
    const int stride = kSign * place.tiling.columns;
    const bool fits_warp = in_warp == place.tiling.slots;
    if (fits_warp && rank == 0) own = kept.then(own);
    JAXOPS_UNROLL_BY(1)
    for (int reach = 1; reach < in_warp; reach *= 2) {
      const Steps both = shuffle(own, thread - reach * stride).then(own);
      own = rank >= reach ? both : own;
    }
    // The first rank is given the total.
    const Steps earlier = shuffle(own, thread + (rank ? -1 : in_warp - 1) * stride);
    if (fits_warp) {
      const Steps before = rank ? earlier : kept;
      kept = earlier.normalized();
      return before;
    }
    const Steps before_warp = across_warps(place, exchange, earlier, rank == 0, kept);
    return rank ? before_warp.then(earlier) : before_warp;
  }

 private:
  static constexpr int kSign = kDirection == kForwards ? 1 : -1;

  JAXOPS_DEVICE static int in_order(int index, int count) {
    return kDirection == kForwards ? index : count - 1 - index;
  }

  // Each warp leaves its total, and the keeper replaces that with what comes before the warp.
  JAXOPS_DEVICE static Steps across_warps(const Place& place, Exchange& exchange, Steps of_warp,
                                          bool has_it, Steps& kept) {
    const Tiling& tiling = place.tiling;
    const auto entry = [&](int thread) -> Steps& {
      return exchange.of_warp_with<Steps, kWarp>(thread)[thread_index() & (tiling.columns - 1)];
    };
    if (tiling.slots_in_warp > 4) of_warp = of_warp.normalized();
    if (has_it) entry(thread_index()) = of_warp;
    sync_block();
    Steps carry = kept;
    if (keeps_carry(place)) {
      const int last = thread_index() + kSign * (tiling.slots * tiling.columns - kWarp);
      JAXOPS_UNROLL_BY(1)
      for (int at = thread_index(); at != last; at += kSign * kWarp) {
        const Steps next = entry(at + kSign * kWarp);
        entry(at) = carry;
        carry = carry.then(of_warp), of_warp = next;
      }
      entry(last) = carry;
    }
    sync_block();
    const Steps before = entry(thread_index());
    if (keeps_carry(place)) kept = carry.then(of_warp).normalized();
    sync_warp();
    return before;
  }
};

}  // namespace jaxops::gpu
