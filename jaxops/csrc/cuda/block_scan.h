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

// It is made in three moves, so that the scans of both directions can share their barriers: the
// constructor, `join_warps` and `before`.
template <class Steps, Direction kDirection, Variant kVariant = kGeneral>
class BlockScan {
 public:
  JAXOPS_DEVICE BlockScan(const Tiling& tiling, Exchange& exchange, Steps own, Steps& kept)
      : tiling_(tiling), exchange_(exchange), kept_(kept), earlier_(own) {
    if (tiling.slots_in_warp == 1) return;
    const int thread = thread_index();
    JAXOPS_UNROLL_BY((kVariant & (kRows | kPacked)) == kRows ? kWarpBits : 1)
    for (int reach = tiling.columns; reach <= tiling.lane_mask; reach *= 2) {
      const Steps both = shuffle(own, thread - kSign * reach).then(own);
      own = rank() >= reach ? both : own;
    }
    earlier_ = shuffle(own, thread + kSign * (rank() ? -tiling.columns : tiling.lane_mask));
  }

  JAXOPS_DEVICE void leave_total() const {
    const Steps total =
        !(kVariant & kColumns) && tiling_.slots_in_warp > 4 ? earlier_.normalized() : earlier_;
    if (rank() == 0) entry(0) = total;
  }
  // The keeper replaces each warp's total with what comes before the warp.
  JAXOPS_DEVICE void scan_totals() const {
    if (!tiling_.keeps(kDirection)) return;
    const int first = 1 - tiling_.warps;
    Steps carry = kept_;
    JAXOPS_UNROLL
    for (int warp = 0; warp + 1 < kThreads / kWarp; ++warp) {
      if ((warp == 1 || warp == 3) && warp + 1 == tiling_.warps) break;
      const Steps total = entry(first + warp);
      entry(first + warp) = carry;
      carry = carry.then(total);
    }
    entry(0) = carry;
  }

  // Returns all that comes before this thread's steps, from the keeper's carry on, and appends
  // the tile to that.
  JAXOPS_DEVICE Steps before() const {
    const Steps before_warp =
        tiling_.warps > 1 ? entry(0) : shuffle(kept_, thread_index() - kSign * rank());
    sync_warp();
    const Steps both = before_warp.then(earlier_);
    if (tiling_.keeps(kDirection)) kept_ = both.normalized();
    return rank() ? both : before_warp;
  }

 private:
  static constexpr int kSign = kDirection == kForwards ? 1 : -1;

  // How many lanes it is from the first slot of this warp.
  JAXOPS_DEVICE int rank() const {
    const int thread = kDirection == kForwards ? thread_index() : ~thread_index();
    return thread & tiling_.lane_mask;
  }
  JAXOPS_DEVICE Steps& entry(int warps_on) const {
    Steps* entries = exchange_.of_warp<Steps, kWarp, kDirection>(kSign * warps_on);
    return entries[thread_index() & (tiling_.columns - 1)];
  }

  const Tiling& tiling_;
  Exchange& exchange_;
  Steps& kept_;
  Steps earlier_;  // within the warp. The first slot has the warp's total instead.
};

template <class... Scans>
JAXOPS_DEVICE void join_warps(const Tiling& tiling, const Scans&... scans) {
  if (tiling.warps == 1) return;
  (scans.leave_total(), ...);
  sync_block();
  (scans.scan_totals(), ...);
  sync_block();
}

}  // namespace jaxops::gpu
