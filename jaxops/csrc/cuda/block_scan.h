// Scans a monoid over the slots of a bundle, and over the tiles of a split scan, in a fixed order.
#pragma once

#include "cuda/tiling.h"

namespace jaxops::gpu {

// Some steps of a packed sequence. If a run starts among them, nothing that came before counts.
template <class Monoid>
struct Span {
  Monoid monoid;
  int restarts;

  JAXOPS_DEVICE static Span none() { return {Monoid::none(), false}; }
  JAXOPS_DEVICE static Span restart() { return {Monoid::none(), true}; }
  JAXOPS_DEVICE Span normalized() const { return {monoid.normalized(), restarts}; }
  JAXOPS_DEVICE Span then(Span later) const {
    return later.restarts ? later : Span{monoid.then(later.monoid), restarts};
  }
};

enum Direction { kForwards, kBackwards };

// It lives in shared memory.
template <class Monoid, Direction kDirection>
class BlockScan {
 public:
  using Steps = Span<Monoid>;

  // The last slot keeps a sequence's carry from tile to tile.
  JAXOPS_DEVICE static bool keeps_carry(const Place& place) {
    return in_order(place.slot(), place.slots()) == place.slots() - 1;
  }

  // Returns all that comes before this thread's steps, from `carry` on, and appends the tile to
  // the keeper's carry. For a sequence of one tile, every slot must be given the carry.
  JAXOPS_DEVICE Steps before(const Place& place, Steps own, Steps& carry) {
    const int thread = thread_index(), in_warp = place.slots_in_warp();
    const int rank = in_order(place.slot_in_warp(), in_warp);
    const int stride = kDirection == kForwards ? place.columns() : -place.columns();
    for (int reach = 1; reach < in_warp; reach *= 2) {
      const Steps earlier = shuffle(own, thread - reach * stride);
      if (rank >= reach) own = earlier.then(own);
    }
    const Steps before_warp =
        in_warp == place.slots() ? carry : across_warps(place, own, rank == in_warp - 1, carry);
    if (in_warp == place.slots()) carry = carry.then(own);
    if (in_warp == 1) return before_warp;
    const Steps within_warp = shuffle(own, thread - stride);
    return rank == 0 ? before_warp : before_warp.then(within_warp);
  }

 private:
  JAXOPS_DEVICE static int in_order(int index, int count) {
    return kDirection == kForwards ? index : count - 1 - index;
  }

  JAXOPS_DEVICE Steps across_warps(const Place& place, Steps of_warp, bool has_it, Steps& carry) {
    const int own = thread_index() - place.slot_in_warp() * place.columns();
    if (has_it) warps_[own] = of_warp;
    sync_block();
    if (keeps_carry(place)) {
      const int warps = place.slots() * place.columns() / kWarp;
      JAXOPS_DO_NOT_UNROLL
      for (int behind = warps - 1; behind >= 0; --behind) {
        Steps& entry = warps_[own - behind * (kDirection == kForwards ? kWarp : -kWarp)];
        const Steps steps = entry;
        entry = carry;
        carry = carry.then(steps);
      }
    }
    sync_block();
    const Steps before_warp = warps_[own];
    sync_warp();  // the next tile overwrites it
    return before_warp;
  }

  Steps warps_[kThreads];
};

// A Span for each tile of each sequence, as (outer, tiles, inner), in the call's workspace.
template <class Monoid>
struct TileSpans {
  Span<Monoid>* spans;
  int64_t outer, tiles, inner;

  JAXOPS_DEVICE Span<Monoid>& at(int64_t row, int64_t tile, int64_t column) const {
    return spans[(row * tiles + tile) * inner + column];
  }
};

// The result that XLA allocates for a kernel to work in.
class Workspace {
 public:
  explicit Workspace(const Call& call) : buffer_(call.result("workspace")) {}

  template <class Monoid>
  TileSpans<Monoid> spans(int64_t outer, int64_t tiles, int64_t inner) {
    constexpr int64_t kBytes = sizeof(Span<Monoid>);
    const int64_t size = buffer_.leading(0), first = used_;
    if (tiles > 1) used_ += checked_product({outer, tiles, inner, kBytes});
    if (used_ > size * buffer_.item_bytes()) refuse(buffer_.name, "is too small");
    return {reinterpret_cast<Span<Monoid>*>(static_cast<char*>(buffer_.sized({size})) + first),
            outer, tiles, inner};
  }

 private:
  const Buffer& buffer_;
  int64_t used_ = 0;
};

template <class Monoid>
struct CarryScan {
  static constexpr int kOwn = 4, kResidentBlocks = 1;
  using Shared = BlockScan<Monoid, kForwards>;

  JAXOPS_DEVICE void run(Shared& scan) const {
    const Place place(tiling);
    auto carry = Span<Monoid>::none();
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      const int64_t first = place.first_step(tile, kOwn);
      const int count = place.steps_from(first);
      Span<Monoid> own[kOwn], total = Span<Monoid>::none();
      JAXOPS_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        own[k] = k < count ? totals.at(place.outer, first + k, place.column) : Span<Monoid>::none();
        total = total.then(own[k]);
      }
      Span<Monoid> before = scan.before(place, total, carry);
      JAXOPS_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        if (k < count) totals.at(place.outer, first + k, place.column) = before;
        before = before.then(own[k]);
      }
    }
  }

  Tiling tiling;
  TileSpans<Monoid> totals;
};

// Replaces each tile's total with that of the tiles before it.
template <class Monoid>
void totals_to_carries(const Call& call, const TileSpans<Monoid>& totals) {
  const View view(totals.outer, totals.tiles, totals.inner);
  const Tiling tiling = Tiling::plan(view, CarryScan<Monoid>::kOwn, false);
  launch(call, tiling.blocks(), CarryScan<Monoid>{tiling, totals});
}

}  // namespace jaxops::gpu
