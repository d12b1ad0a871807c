// Moves a thread's steps of a tile between memory and its registers.
#pragma once

#include "cuda/arrays.h"
#include "cuda/tiling.h"

namespace jaxops::gpu {

// An array, as the threads of a Tiling address it.
template <class T>
struct Tiled : Operand<Floats<T>> {
  static constexpr int K = kSteps<T>;

  Tiled() = default;
  Tiled(const Operand<Floats<T>>& array, const Tiling& tiling)
      : Operand<Floats<T>>(array),
        step_bytes(array.step * array.item_bytes),
        tile_bytes(step_bytes * K * tiling.slots) {
    const int spacing = tiling.team;
    const int period = tiling.merging.columns > 1 ? tiling.period : K;
    const int64_t run_bytes = tiling.inner * array.inner.innermost() * array.item_bytes;
    for (int k = 0; k < K; ++k)
      offsets[k] = k / period * run_bytes + k % period * spacing * step_bytes;
    stride = offsets[1] / array.item_bytes;

    const int vector = 16 / array.item_bytes;
    const bool rows_align = tiling.merging.rows > 1 ? tiling.length % vector == 0
                                                    : array.outer.are_multiples_of(vector);
    has_vectors = tiling.inner == 1 && array.step == 1 && rows_align && array.is_aligned();
  }

  bool has_short_strides() const { return offsets[1] <= INT32_MAX; }

  int64_t step_bytes, tile_bytes;
  int64_t offsets[K];  // of the elements that a thread loads, from its first
  int stride;          // between them, in elements, where that is even and short
  bool has_vectors;
};

// The steps of a sequence that a team has in one tile. They are counted as in memory, whichever way
// the scan runs, so a reversed scan starts with the padding.
struct Piece {
  uint32_t tile;
  int count;
  bool is_whole;  // in every lane
};

// Where a thread's steps lie within each tile.
template <int K>
struct Slot {
  JAXOPS_DEVICE Slot(const Place& place, bool reverse) {
    const Tiling& tiling = place.tiling;
    const int slot = reverse ? tiling.slots - 1 - place.slot() : place.slot();
    rank = slot & (tiling.team - 1);
    first_of_team = (slot - rank) * K;
    whole_tiles = place.extent().tiles;
    const int rest = place.extent().steps - first_of_team;
    last_count = rest < 0 ? 0 : rest < tiling.team_steps ? rest : tiling.team_steps;
  }

  JAXOPS_DEVICE Piece piece(const Tiling& tiling, int tile) const {
    const int count = tile < whole_tiles ? tiling.team_steps : tile == whole_tiles ? last_count : 0;
    return {uint32_t(tile), count, in_all_lanes(count == tiling.team_steps)};
  }
  // It may be below 0, or over K.
  JAXOPS_DEVICE int own_count(Piece piece) const { return piece.count - rank * K; }

  int first_of_team, rank;  // of this thread in its team
  int whole_tiles, last_count;
};

// `start` is where the team's steps of the first tile begin. Except in the general variant, an
// array's offsets are evenly spaced, and short.
template <Variant kVariant>
class TileAccess {
 public:
  static constexpr int K = kSteps<float>;
  using Array = Tiled<float>;

  JAXOPS_DEVICE TileAccess(const Place& place, Slot<K> slot, Piece piece, bool reverse,
                           Exchange& exchange)
      : place(place), slot(slot), piece(piece), reverse(reverse), exchange(exchange) {}

  // Starts to load. Nothing waits for the bits until `arrange`.
  JAXOPS_DEVICE void fetch(const Array& array, char* start, uint32_t (&bits)[K]) const {
    if (!takes_vectors(array)) {
      return with_scalars(array, start,
                          [&](auto at, auto is_there) { stored(array).fetch(at, is_there, bits); });
    }
    // Lanes read apart, but the cache keeps each line until all of it has been used.
    const auto load = [&](int vectors) {
      const auto* own =
          reinterpret_cast<Vector*>(start + piece.tile * array.tile_bytes) + slot.rank * vectors;
      JAXOPS_UNROLL
      for (int k = 0; k < K / 4; ++k) {
        put(k < vectors && k * (K / vectors) < slot.own_count(piece) ? own[k] : Vector{}, k, bits);
      }
    };
    stored(array).is_half() ? load(2) : load(4);
  }

  // Gives the steps in the scan's order, with `padding` beyond the sequence.
  JAXOPS_DEVICE void arrange(const Array& array, float padding, const uint32_t (&bits)[K],
                             float (&steps)[K]) const {
    if (takes_vectors(array)) {
      stored(array).template decode<2>(bits, steps);
    } else {
      stored(array).decode(bits, steps);
      if (place.tiling.takes_turns) trade_scalars<true>(steps);
    }
    if (!piece.is_whole) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) steps[k] = k < slot.own_count(piece) ? steps[k] : padding;
    }
    flip(steps);
  }

  JAXOPS_DEVICE void store(const Array& array, char* start, float (&steps)[K]) const {
    flip(steps);
    if (!takes_vectors(array)) {
      if (place.tiling.takes_turns) trade_scalars<false>(steps);
      with_scalars(array, start,
                   [&](auto at, auto is_there) { stored(array).store(at, is_there, steps); });
    } else if (stored(array).is_half()) {
      uint32_t pairs[K / 2];
      stored(array).encode(steps, pairs);
      store_vectors(start + piece.tile * array.tile_bytes, pairs);
    } else {
      store_vectors(start + piece.tile * array.tile_bytes, steps);
    }
  }

 private:
  using Vector = Pack<uint32_t, 4>;
  static constexpr int kRow = Tiling::kTradedRow;

  template <class Word, int N>
  JAXOPS_DEVICE static Vector take(int k, const Word (&words)[N]) {
    Vector vector;
    JAXOPS_UNROLL
    for (int i = 0; i < 4; ++i) vector[i] = reinterpret<uint32_t>(words[4 * k + i]);
    return vector;
  }
  template <class Word, int N>
  JAXOPS_DEVICE static void put(Vector vector, int k, Word (&words)[N]) {
    JAXOPS_UNROLL
    for (int i = 0; i < 4; ++i) words[4 * k + i] = reinterpret<Word>(vector[i]);
  }
  JAXOPS_DEVICE void flip(float (&steps)[K]) const {
    JAXOPS_UNROLL
    for (int k = 0; k < K / 2; ++k) {
      const float low = steps[k], high = steps[K - 1 - k];
      steps[k] = reverse ? high : low, steps[K - 1 - k] = reverse ? low : high;
    }
  }

  JAXOPS_DEVICE static Floats<float> stored(const Array& array) { return array.as<kVariant>(); }
  JAXOPS_DEVICE bool takes_vectors(const Array& array) const {
    if (kVariant & (kRows | kColumns | kTurns)) return (kVariant & kRows) != 0;
    return array.has_vectors && (piece.is_whole || in_all_lanes(piece.count % 8 == 0));
  }
  // Calls `use(at, is_there)`, which are functions of an element's number.
  template <class Use>
  JAXOPS_DEVICE void with_scalars(const Array& array, char* start, Use use) const {
    const int spacing = place.tiling.team, skipped = place.slot() & (spacing - 1);
    char* first = start + piece.tile * array.tile_bytes;
    const auto at = [&] {
      if constexpr (kVariant == kGeneral) {
        first = opaque(first + skipped * array.step_bytes);
        return [&](int k, int) { return first + array.offsets[k]; };
      } else {
        return strided(first + int64_t(skipped) * int(array.step_bytes), array.stride);
      }
    }();
    if (piece.is_whole) return use(at, [](int) { return true; });
    use(at, [apart = opaque(spacing), left = piece.count - skipped](int k) {
      return k * apart < left;
    });
  }

  // The slots trade their vectors first, so that each store fills whole sectors.
  template <class Word, int N>
  JAXOPS_DEVICE void store_vectors(char* first, const Word (&words)[N]) const {
    constexpr int kVectors = N / 4;
    const int in_warp = place.tiling.slots_in_warp, turn = opaque(place.slot_in_warp());
    const int of_first_slot = kVariant & kRows ? 0 : (thread_index() % kWarp - turn) * kVectors;
    const auto entry = [&](int index) -> Vector& {
      return own_warps<Vector>()[index ^
                                 (index >> 3 & 3)];  // so that eight lanes meet different banks
    };
    JAXOPS_UNROLL
    for (int k = 0; k < kVectors; ++k)
      entry(of_first_slot + slot.rank * kVectors + k) = take(k, words);
    sync_warp();
    JAXOPS_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      const int index = k * in_warp + turn;
      const Vector vector = entry(of_first_slot + index);
      if (index * (K / kVectors) < piece.count) reinterpret_cast<Vector*>(first)[index] = vector;
    }
    sync_warp();
  }

  template <bool kIsLoad>
  JAXOPS_DEVICE void trade_scalars(float (&steps)[K]) const {
    const int columns = place.tiling.columns, turn = opaque(place.slot_in_warp());
    const int of_first_slot = thread_index() % kWarp - turn * columns;
    Vector* own = own_warps<Vector>() + (of_first_slot + slot.rank * columns) * (kRow / 4);
    uint32_t* first =
        own_warps<uint32_t>() + (of_first_slot + turn / K * columns) * kRow + turn % K;
    const auto in_turn = [&](int k) -> uint32_t& { return first[place.tiling.traded[k]]; };
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      if (kIsLoad) in_turn(k) = reinterpret<uint32_t>(steps[k]);
      if (!kIsLoad && k < K / 4) own[k] = take(k, steps);
    }
    sync_warp();
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      if (!kIsLoad) steps[k] = reinterpret<float>(in_turn(k));
      if (kIsLoad && k < K / 4) put(own[k], k, steps);
    }
    sync_warp();
  }

  template <class Item>
  JAXOPS_DEVICE Item* own_warps() const {
    return exchange.of_warp<Item, kWarp * kRow * sizeof(float) / sizeof(Item)>();
  }

  const Place& place;
  Slot<K> slot;
  Piece piece;
  bool reverse;
  Exchange& exchange;
};

}  // namespace jaxops::gpu
