// Where a long sequence is split among blocks, turns each block's total into its carry.
#pragma once

#include "cuda/block_scan.h"

namespace jaxops::gpu {

// A Span for each tile of each sequence, as (outer, tiles, inner), in the call's workspace.
template <class Monoid>
struct TileSpans {
  Span<Monoid>* spans;
  int64_t outer, tiles, inner;
  int stride = 1;

  // Those of the first of every so many tiles.
  TileSpans every(int count) const { return {spans, outer, tiles / count, inner, count}; }
  JAXOPS_DEVICE Span<Monoid>& at(int64_t row, int64_t tile, int64_t column) const {
    return spans[(row * tiles + tile) * stride * inner + column];
  }
};

// The result that XLA allocates for a kernel to work in.
class Workspace {
 public:
  explicit Workspace(const Call& call) : buffer_(call.result("workspace")) {}

  // The most strictly aligned must be taken first.
  template <class Item>
  Item* take(std::initializer_list<int64_t> shape) {
    const int64_t size = buffer_.leading(0), first = used_;
    used_ += checked_product({checked_product(shape), sizeof(Item)});
    if (used_ > size * buffer_.item_bytes()) refuse(buffer_.name, "is too small");
    return reinterpret_cast<Item*>(static_cast<char*>(buffer_.sized({size})) + first);
  }
  template <class Monoid>
  TileSpans<Monoid> spans(int64_t outer, int64_t tiles, int64_t inner) {
    return {take<Span<Monoid>>({outer, tiles > 1 ? tiles : 0, inner}), outer, tiles, inner};
  }

 private:
  const Buffer& buffer_;
  int64_t used_ = 0;
};

// Replaces each tile's total with that of the tiles before it.
template <class Monoid>
class CarryScan {
 public:
  explicit CarryScan(const TileSpans<Monoid>& totals) : totals_(totals), tiling_(plan(totals)) {}
  int64_t blocks() const { return totals_.spans ? tiling_.blocks() : 0; }

  JAXOPS_DEVICE void run(Exchange& exchange, int block) const {
    const Place place(tiling_, block);
    auto carry = Span<Monoid>::none();
    for (int64_t first = place.slot() * kOwn, tile = 0; tile < tiling_.tiles; ++tile) {
      const auto at = [&](int k) -> auto& {
        return totals_.at(place.outer, first + k, place.column);
      };
      Span<Monoid> own[kOwn];
      JAXOPS_UNROLL
      for (int k = 0; k < kOwn; ++k)
        own[k] = first + k < place.length() ? at(k) : Span<Monoid>::none();
      Span<Monoid> total = own[0];
      JAXOPS_UNROLL
      for (int k = 1; k < kOwn; ++k) total = total.then(own[k]);
      const BlockScan<Span<Monoid>, kForwards> scan(tiling_, exchange, total.normalized(), carry);
      join_warps(tiling_, scan);
      Span<Monoid> before = scan.before().normalized();
      JAXOPS_UNROLL
      for (int k = 0; k < kOwn; ++k) {
        if (first + k < place.length()) at(k) = before;
        before = before.then(own[k]);
      }
      first += tiling_.slots * kOwn;
    }
  }

 private:
  static constexpr int kOwn = 4;

  // The totals are few, so what counts is to take them in few rounds.
  static Tiling plan(const TileSpans<Monoid>& totals) {
    const int slots = Tiling::bits_for(ceil_div(totals.tiles, kOwn), kThreadBits);
    const int columns = Tiling::bits_for(totals.inner, std::min(kWarpBits, kThreadBits - slots));
    return {View(totals.outer, totals.tiles, totals.inner), kOwn, columns, slots};
  }

  TileSpans<Monoid> totals_;
  Tiling tiling_;
};

// One launch serves the totals of both directions. Either may be `{}`.
template <class Monoid, class Carry>
struct CarryScans {
  static constexpr int kBlockThreads = kThreads, kResidentBlocks = 1;
  using Shared = Exchange;

  static void queue(const Call& call, const TileSpans<Monoid>& states,
                    const TileSpans<Carry>& carries) {
    const CarryScan<Monoid> first(states);
    const CarryScan<Carry> second(carries);
    launch(call, first.blocks() + second.blocks(), CarryScans{first, second, first.blocks()});
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    const int block = block_index();
    block < blocks_of_states ? states.run(shared, block)
                             : carries.run(shared, block - blocks_of_states);
  }

  CarryScan<Monoid> states;
  CarryScan<Carry> carries;
  int64_t blocks_of_states;
};

}  // namespace jaxops::gpu
