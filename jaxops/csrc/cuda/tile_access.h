// Moves a thread's steps of a tile between memory and its registers.
#pragma once

#include "cuda/arrays.h"
#include "cuda/tiling.h"

namespace jaxops::gpu {

// One sequence of an array, in the order of the scan.
struct Cursor {
  JAXOPS_DEVICE static Cursor of(int64_t start, int64_t step, int64_t length, bool reverse) {
    return reverse ? Cursor{start + (length - 1) * step, -step} : Cursor{start, step};
  }
  JAXOPS_DEVICE int64_t at(int64_t t) const { return start + t * step; }

  int64_t start, step;
};

// A thread computes on consecutive steps, but memory is quick only if consecutive lanes read
// consecutive addresses. So the slots of a warp take its steps in turn, and trade them here, in
// shared memory.
template <class T>
class TileAccess {
 public:
  static constexpr int K = kSteps<T>;

  // `first` is the thread's first step. `arrange` must follow.
  JAXOPS_DEVICE static void fetch(const Place& place, const Floats<T>& array, Cursor cursor,
                                  int64_t first, T (&steps)[K]) {
    const int64_t turn = first_in_turn(place, first);
    const int spacing = place.slots_in_warp();
    array.fetch(cursor.at(turn), cursor.step * spacing, spacing, place.steps_from(turn), steps);
  }

  JAXOPS_DEVICE void arrange(const Place& place, const Floats<T>& array, T (&steps)[K]) {
    array.decode(steps);
    if (place.slots_in_warp() == 1) return;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) in_turn(place, k) = steps[k];
    sync_warp();
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) steps[k] = steps_[thread_index()][k];
    sync_warp();
  }

  JAXOPS_DEVICE void store(const Place& place, const Floats<T>& array, Cursor cursor, int64_t first,
                           T (&steps)[K]) {
    const int spacing = place.slots_in_warp();
    if (spacing > 1) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) steps_[thread_index()][k] = steps[k];
      sync_warp();
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) steps[k] = in_turn(place, k);
      sync_warp();
    }
    const int64_t turn = first_in_turn(place, first);
    array.store(cursor.at(turn), cursor.step * spacing, spacing, place.steps_from(turn), steps);
  }

 private:
  JAXOPS_DEVICE static int64_t first_in_turn(const Place& place, int64_t first) {
    return first - place.slot_in_warp() * (K - 1);
  }
  JAXOPS_DEVICE T& in_turn(const Place& place, int k) {
    const unsigned step = k * place.slots_in_warp() + place.slot_in_warp();
    const int slots_away = int(step / K) - place.slot_in_warp();
    return steps_[thread_index() + slots_away * place.columns()][step % K];
  }

  T steps_[kThreads][K + 1];  // padded, so that the lanes meet different banks
};

}  // namespace jaxops::gpu
