// Where the gates of a recurrence lie, when sequences or steps may share them.
#pragma once

#include "runtime/call.h"
#include "simd/columns.h"

namespace jaxops {

// Some neighbouring columns of one row, through all its steps.
struct Strip {
  int64_t first_column, width;
  int64_t start, initial;  // of its first step, and of its initial state
  int64_t gate_row;        // of its first step
};

// The inputs are (examples, outer, length, middle, inner). The gates have each axis but the first
// at that size, or at size 1. Both arrive with the last two axes merged.
struct GateLayout {
  explicit GateLayout(const Call& call)
      : examples(call.operand("b").leading(3)),
        outer(call.operand("b").dim(2)),
        length(call.operand("b").dim(1)),
        middle(call.option<int64_t>("middle")),
        inner(call.option<int64_t>("inner")),
        gate_outer(call.operand("a").dim(2) == 1 ? 1 : outer),
        gate_length(call.operand("a").dim(1) == 1 ? 1 : length),
        gate_middle(call.option<bool>("shares_middle") ? 1 : middle),
        gate_inner(call.option<bool>("shares_inner") ? 1 : inner),
        reverse(call.option<bool>("reverse")),
        strips{inner, checked_product({outer, middle}) >= 4 ? 128 : 64} {}

  // Sequences of one column would leave all lanes but one idle. So the outer axis becomes the
  // inner one, with a sequence from one of its columns to the next.
  void turn_rows_into_columns() {
    if (middle != 1 || inner != 1 || outer < kLanes) return;
    if (gate_outer != 1 && gate_length != 1) return;  // the gates' columns must be neighbours
    std::swap(outer, inner);
    std::swap(gate_outer, gate_inner);
    column_stride = length;
    strips = {inner, std::clamp<int64_t>(256 / length, 1, 16) * 8};
  }

  int64_t sequences() const { return checked_product({examples, outer, middle, inner}); }
  int64_t elements() const { return checked_product({sequences(), length}); }
  int64_t gate_rows() const {
    return checked_product({examples, gate_outer, gate_length, gate_middle});
  }
  int64_t gates() const { return checked_product({gate_rows(), gate_inner}); }

  bool shares_steps() const { return gate_length != length; }
  bool shares_columns() const { return gate_inner != inner; }
  // From one step to the next.
  int64_t stride() const { return (reverse ? -1 : 1) * (column_stride > 1 ? 1 : middle * inner); }
  int64_t gate_row_stride() const {
    return shares_steps() ? 0 : reverse ? -gate_middle : gate_middle;
  }

  // A family is the strips that share their gates.
  int64_t families() const { return examples * gate_outer * gate_middle * gate_strips(); }
  int64_t family_size() const {
    return outer / gate_outer * (middle / gate_middle) * (strips.count() / gate_strips());
  }
  Strip strip(int64_t family, int64_t member) const {
    // An axis counts among the families if it has gates of its own, and else among the members.
    const auto index = [&](int64_t size, int64_t gate_size) {
      int64_t& number = gate_size == size ? family : member;
      return std::exchange(number, number / size) % size;
    };
    const int64_t s = index(strips.count(), gate_strips()), m = index(middle, gate_middle);
    const int64_t o = index(outer, gate_outer), example = family, t = reverse ? length - 1 : 0;
    const int64_t row = example * outer + o, gate_row = example * gate_outer + o % gate_outer;
    return {strips.first(s), strips.size(s),
            (row * length * middle + m) * inner + t * std::abs(stride()) +
                strips.first(s) * column_stride,
            (row * middle + m) * inner + strips.first(s),
            (gate_row * gate_length + t % gate_length) * gate_middle + m % gate_middle};
  }
  int64_t strip_elements() const { return length * strips.widest(); }

  int64_t examples, outer, length, middle, inner;
  int64_t gate_outer, gate_length, gate_middle, gate_inner;
  int64_t column_stride = 1;
  bool reverse;
  Strips strips;

 private:
  int64_t gate_strips() const { return shares_columns() ? 1 : strips.count(); }
};

}  // namespace jaxops
