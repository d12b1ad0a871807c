// Adds up the gradient of each gate over the steps and sequences that share it.
#pragma once

#include "recurrence/fields.h"
#include "recurrence/gate_layout.h"

namespace jaxops {

template <class Field>
class GateGradient {
 public:
  using Number = typename Field::Number;
  using One = typename Field::OneLane;
  static constexpr int N = Field::N;

  GateGradient(const Call& call, const GateLayout& layout)
      : layout_(layout),
        result_(Field::template array<typename Field::Output>(call.result("da"), layout.gates(),
                                                              layout.gate_inner)),
        parts_(count_parts(layout)),
        vectors_(Columns<N>{layout.inner}.vectors()),
        is_new_(Field::of(new_lanes<typename Field::X>(layout.inner))) {
    if (layout.shares_columns()) {
      const int64_t size = checked_product({parts_, layout.gate_rows()});
      std::fill_n(of_rows_.reserve(size), size, One::of(0));
    } else if (is_shared()) {
      const int64_t size = checked_product({parts_, layout.gate_rows(), vectors_});
      std::fill_n(of_vectors_.reserve(size), size, Field::of(0));
    }
  }

  // A family is cut into this many, each with totals of its own, so that threads can take them.
  int64_t parts() const { return parts_; }

  // `terms` has a row of vectors for each of `steps` steps of the strip, from step `begin`.
  JAXOPS_LOOP void add(int64_t part, const Strip& strip, int64_t begin, int64_t steps,
                       Number* terms) const {
    const Columns<N> columns{strip.width};
    const int64_t vectors = columns.vectors(), stride = layout_.gate_row_stride();
    for (int64_t v = 0; layout_.shares_steps() && v < vectors; ++v) {
      Number sum = terms[v];
      for (int64_t t = 1; t < steps; ++t) sum = sum + terms[t * vectors + v];
      terms[v] = sum;
    }
    const bool overlaps = layout_.shares_columns() && strip.width % N;
    for (int64_t t = 0; t < (stride ? steps : 1); ++t, terms += vectors) {
      const int64_t row = strip.gate_row + (begin + t) * stride;
      const int64_t own_row = part * layout_.gate_rows() + row;
      if (layout_.shares_columns()) {
        Number sum = overlaps ? Field::gated(is_new_, terms[vectors - 1]) : terms[vectors - 1];
        for (int64_t v = 0; v + 1 < vectors; ++v) sum = sum + terms[v];
        typename One::Number total = of_rows_[own_row];
        unroll<N>([&](auto lane) { total = total + broadcast_lane<decltype(total)>(sum, lane); });
        of_rows_[own_row] = total;
      } else if (is_shared()) {
        Number* totals = &of_vectors_[own_row * vectors_ + strip.first_column / N];
        for (int64_t v = 0; v < vectors; ++v) totals[v] = totals[v] + terms[v];
      } else {
        const auto to = result_ + (row * layout_.inner + strip.first_column);
        for (int64_t v = 0; v < vectors; ++v) Field::write(terms[v], to + columns.offset(v));
      }
    }
  }

  void finish(Team& team) const {
    if (!is_shared()) return;
    const int64_t cost = parts_ * layout_.gate_inner;
    team.run_ranges(layout_.gate_rows(), cost, [&](int64_t first, int64_t last) {
      layout_.shares_columns() ? write_totals<One>(of_rows_.data(), first, last)
                               : write_totals<Field>(of_vectors_.data(), first, last);
    });
  }

 private:
  static int64_t count_parts(const GateLayout& layout) {
    const bool are_few = layout.shares_steps() || (layout.shares_columns() && layout.inner >= 16);
    return std::clamp<int64_t>(layout.family_size() / (are_few ? 1 : 4), 1, 16);
  }
  bool is_shared() const { return layout_.gates() != layout_.elements(); }

  template <class F>
  JAXOPS_LOOP void write_totals(const typename F::Number* totals, int64_t first,
                                int64_t last) const {
    const Columns<F::N> columns{layout_.gate_inner};
    const int64_t vectors = columns.vectors(), size = layout_.gate_rows() * vectors;
    for (int64_t row = first; row < last; ++row) {
      for (int64_t v = 0; v < vectors; ++v) {
        const typename F::Number* own = totals + row * vectors + v;
        typename F::Number sum = own[0];
        for (int64_t part = 1; part < parts_; ++part) sum = sum + own[part * size];
        F::write(sum, result_ + (row * columns.width + columns.offset(v)));
      }
    }
  }

  const GateLayout layout_;
  const typename Field::Output result_;
  const int64_t parts_, vectors_;
  const Number is_new_;
  Scratch<Number> of_vectors_;
  Scratch<typename One::Number> of_rows_;
};

}  // namespace jaxops
