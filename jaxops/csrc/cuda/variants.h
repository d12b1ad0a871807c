// A pass is compiled apart for the commonest calls, which are spared the tests for the rest.
#pragma once

#include <type_traits>

namespace jaxops::gpu {

using Variant = int;
enum : Variant {
  kPlain = 0,
  kPacked = 1,
  kReversed = 2,
  kGeneral = 4 | kPacked,  // it alone takes `exclusive`, merged columns and strides of over 2 GB
  kOptions = kReversed | kGeneral,
  // The rest are facts about a call, which a variant may assume.
  kRows = 8,          // a warp has one row, which it moves in vectors
  kColumns = 16,      // each thread moves its own steps, one by one
  kTurns = 32,        // a team moves its steps one by one, and trades them
  kBfloat16 = 64,     // every array of steps has that type
  kFloat32 = 128,     // or this one
  kWholeTiles = 256,  // a selective scan fills its tiles, and marks no step
};

constexpr bool serves(Variant compiled, Variant call) {
  return (compiled & kOptions) == (call & kOptions) && (compiled & ~call) == 0;
}

template <Variant... kCompiled>
struct Variants {
  template <Variant kOption>
  using With = Variants<(kCompiled | kOption)...>;

  // Gives `queue` the first that serves the call, as a constant. Returns whether one does.
  template <class Queue>
  static bool take_first(Variant call, Queue queue) {
    return (
        (serves(kCompiled, call) && (queue(std::integral_constant<Variant, kCompiled>()), true)) ||
        ...);
  }
};

using ScanVariants = Variants<kRows | kBfloat16, kColumns | kBfloat16, kTurns | kBfloat16, kRows,
                              kColumns, kPlain, kPacked | kRows, kPacked | kColumns, kPacked>;

}  // namespace jaxops::gpu
