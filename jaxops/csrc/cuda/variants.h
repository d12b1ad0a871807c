// A pass is compiled apart for the commonest calls, which are spared the tests for the rest.
#pragma once

namespace jaxops::gpu {

using Variant = int;
enum : Variant {
  kPlain = 0,
  kPacked = 1,
  kReversed = 2,
  kGeneral = 4 | kPacked,  // it alone takes `exclusive`, merged columns and strides of over 2 GB
  kOptions = kReversed | kGeneral,
  // The rest are facts about a call, which a variant may assume.
  kRows = 8,       // a warp has one row, which it moves in vectors
  kColumns = 16,   // each thread moves its own steps, one by one
  kTurns = 32,     // a team moves its steps one by one, and trades them
  kBfloat16 = 64,  // every array has that type
};

template <Variant...>
struct Variants {};
// The first that serves a call takes it. If none does, the general one will.
using Compiled = Variants<kRows | kBfloat16, kColumns | kBfloat16, kTurns | kBfloat16, kRows, kColumns, kPlain,
                          kPacked | kRows, kPacked | kColumns, kPacked, kReversed | kRows, kReversed | kColumns>;

constexpr bool serves(Variant compiled, Variant call) {
  return (compiled & kOptions) == (call & kOptions) && (compiled & ~call) == 0;
}

}  // namespace jaxops::gpu
