// The arrays of a selective scan, and the tiles that its loops read them from.
#pragma once

#include "runtime/named.h"
#include "runtime/step_kind.h"
#include "simd/numbers.h"

namespace jaxops {

constexpr int kChunkSteps = 16;  // between checkpoints; what they leave fits the first cache
constexpr int kStripChannels = 64;
constexpr int kStripVectors = kStripChannels / kLanes;

// Some neighbouring channels of one sequence: the work of one task.
struct ChannelStrip {
  int64_t sequence, first, width;
  int64_t vectors() const { return ceil_div(width, kLanes); }
};

template <class M>
struct StateSpaceProblem {
  using Input = typename M::Input;

  explicit StateSpaceProblem(const Call& call)
      : call(call),
        sequences(call.operand("x").leading(2)),
        batch(call.operand("x").dim(2)),
        length(call.operand("x").dim(1)),
        channels(call.operand("x").dim(0)),
        states(call.operand("a").dim(0)),
        x(input("x", {sequences, length, channels})),
        delta(input("delta", {sequences, length, channels})),
        a(input("a", {call.operand("x").leading(3), channels, states})),
        b(input("b", {sequences, length, states})),
        c(input("c", {sequences, length, states})),
        kinds(call.has_operand("restarts")
                  ? call.operand("restarts").template as<uint8_t>({sequences, length})
                  : nullptr) {}

  Input input(std::string_view name, std::initializer_list<int64_t> shape) const {
    return pointer_to<Input>(call.operand(name), checked_product(shape));
  }
  typename M::Output output(std::string_view name, std::initializer_list<int64_t> shape) const {
    return pointer_to<typename M::Output>(call.result(name), checked_product(shape));
  }

  int64_t strips_each() const { return ceil_div(channels, kStripChannels); }
  ChannelStrip strip(int64_t index) const {
    const int64_t first = index % strips_each() * kStripChannels;
    return {index / strips_each(), first, std::min<int64_t>(kStripChannels, channels - first)};
  }
  // Where a strip starts, in an array like `x`, and in one like the state.
  int64_t at_step(const ChannelStrip& strip, int64_t t) const {
    return (strip.sequence * length + t) * channels + strip.first;
  }
  int64_t at_state(const ChannelStrip& strip) const {
    return (strip.sequence * channels + strip.first) * states;
  }

  const Call& call;
  const int64_t sequences, batch, length, channels, states;  // `a` serves `batch` sequences
  const Input x, delta, a, b, c;
  const uint8_t* const kinds;
};

// A chunk of a strip of an array like `x`. The lanes past the strip's end hold zeros.
template <class T>
struct ChannelTile {
  using X = Lanes<T, kLanes>;

  // `ahead` is how many steps away the next chunk is.
  template <class Input>
  JAXOPS_LOOP void read(Input from, int64_t stride, int64_t steps, int64_t width, int64_t ahead) {
    const int64_t whole = width / kLanes, bytes = ahead * stride * item_bytes(from);
    for (int64_t t = 0; t < steps; ++t) {
      const Input row = from + t * stride;
      for (int64_t v = 0; v < whole; ++v) {
        prefetch_near(row + v * kLanes, bytes);
        rows[t][v] = load<kLanes>(row + v * kLanes);
      }
      if (width % kLanes) rows[t][whole] = 0;
      for (int64_t i = whole * kLanes; i < width; ++i) {
        rows[t][whole].set(i % kLanes, load<1>(row + i)[0]);
      }
    }
  }
  template <class Output>
  JAXOPS_LOOP void write(Output to, int64_t stride, int64_t steps, int64_t width) const {
    const int64_t whole = width / kLanes;
    for (int64_t t = 0; t < steps; ++t) {
      const Output row = to + t * stride;
      for (int64_t v = 0; v < whole; ++v) store(rows[t][v], row + v * kLanes);
      for (int64_t i = whole * kLanes; i < width; ++i) {
        store(Lanes<T, 1>(rows[t][whole][i % kLanes]), row + i);
      }
    }
  }

  X rows[kChunkSteps][kStripVectors];
};

// From (channels, states) to a vector of channels for each state, and back.
template <class Input, class X>
JAXOPS_LOOP void read_by_state(Input from, int64_t width, int64_t states, X* to) {
  for (int64_t first = 0; first < width; first += kLanes) {
    const int last = std::min<int64_t>(kLanes, width - first) - 1;
    const auto is_channel = X::generate([&](int lane) { return lane <= last; }) != 0;
    for (int64_t n = 0; n < states; ++n) {
      const auto offset_of = [&](int lane) { return (first + std::min(lane, last)) * states + n; };
      *to++ = zero_unless(is_channel, gather(from, offset_of));
    }
  }
}
template <class Output, class X>
JAXOPS_LOOP void write_by_state(const X* from, int64_t width, int64_t states, Output to) {
  for (int64_t first = 0; first < width; first += kLanes) {
    const int last = std::min<int64_t>(kLanes, width - first) - 1;
    for (int64_t n = 0; n < states; ++n) {
      scatter(*from++, to, [&](int lane) { return (first + std::min(lane, last)) * states + n; });
    }
  }
}

}  // namespace jaxops
