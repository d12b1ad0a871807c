// Which segment each row belongs to.
#pragma once

#include "runtime/call.h"
#include "simd/arrays.h"

namespace jaxops {

// `batch` independent examples of `rows` rows and `num_segments` segments, numbered straight
// through.
struct Segments {
  const int32_t* ids;
  int64_t batch, rows, num_segments, width;

  int64_t all_rows() const { return batch * rows; }
  int64_t all_segments() const { return checked_product({batch, num_segments}); }
  // The one bounds check of ids. A negative one becomes too large.
  bool keeps(int32_t id) const { return static_cast<uint32_t>(id) < num_segments; }

  // The first row from `row` on that is kept, or `end`. It is quick where few are.
  int64_t next_kept(int64_t row, int64_t end) const {
    using Ids = Lanes<uint32_t, kLanes>;
    const auto* numbers = reinterpret_cast<const uint32_t*>(ids);
    while (row + kLanes <= end && !any(Ids::load(numbers + row) < num_segments)) row += kLanes;
    while (row < end && !keeps(ids[row])) ++row;
    return row;
  }

  bool keeps_all() const {
    using Ids = Lanes<uint32_t, kLanes>;
    if (all_rows() < kLanes)
      return std::all_of(ids, ids + all_rows(), [&](int32_t id) { return keeps(id); });
    const Columns<kLanes> columns{all_rows()};
    Ids dropped = 0;
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      dropped = dropped | (Ids::load(reinterpret_cast<const uint32_t*>(ids) + columns.offset(v)) >=
                           num_segments);
    }
    return !any(dropped);
  }
};

// Calls `visit(example, begin, end)` for each example's part of a range of items, `size` to each.
template <class F>
void for_each_example(int64_t first, int64_t last, int64_t size, F visit) {
  while (first < last) {
    const int64_t example = first / size, end = std::min(last, (example + 1) * size);
    visit(example, first, end);
    first = end;
  }
}

inline Segments segments_by(const Buffer& ids, int64_t num_segments, int64_t width) {
  const int64_t batch = ids.leading(1), rows = ids.dim(0);
  if (num_segments < 0 || num_segments > INT32_MAX || rows > INT32_MAX) {
    refuse(ids.name, "must have fewer than 2**31 segments and rows");
  }
  return {ids.as<int32_t>({batch, rows}), batch, rows, num_segments, width};
}

// Keeps the work in proportion to the rows. If there are far more segments than rows,
// each that has a row takes the number of its first one, and the others are left out.
class CompactSegments : public Segments {
 public:
  CompactSegments(Team& team, const Segments& original, bool needs_tables = true)
      : Segments(original),
        original_(original),
        is_renumbered_(needs_tables && original.num_segments > 3 * original.rows) {
    if (!is_renumbered()) return;
    num_segments = rows;
    ids = numbers_.reserve(all_rows());
    team.run_ranges(batch, rows, [&](int64_t first, int64_t last) {
      Scratch<int32_t> table;
      for (int64_t example = first; example < last; ++example) renumber(example, table);
    });
  }

  bool is_renumbered() const { return is_renumbered_; }
  int64_t all_original_segments() const { return original_.all_segments(); }
  // A segment's original number, counted through the batch, or -1 if this number is not used.
  int64_t original(int64_t example, int64_t segment) const {
    if (!is_renumbered()) return example * num_segments + segment;
    const int64_t row = example * rows + segment;
    return ids[row] == segment ? example * original_.num_segments + original_.ids[row] : -1;
  }

 private:
  // `table` hashes an id to the first row that has it.
  void renumber(int64_t example, Scratch<int32_t>& table) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const int32_t* old_ids = original_.ids + example * rows;
    const int shift = __builtin_clzll(2 * rows + 1);
    const uint64_t mask = ~uint64_t{0} >> shift;
    std::fill_n(table.reserve(mask + 1), mask + 1, -1);
    for (int64_t row = 0; row < rows; ++row) {
      int32_t& number = numbers_[example * rows + row] = -1;
      if (!original_.keeps(old_ids[row])) continue;
      uint64_t slot = old_ids[row] * kGoldenRatio >> shift;
      while (table[slot] >= 0 && old_ids[table[slot]] != old_ids[row]) slot = (slot + 1) & mask;
      number = table[slot] = table[slot] < 0 ? row : table[slot];
    }
  }

  const Segments original_;
  const bool is_renumbered_;
  Scratch<int32_t> numbers_;
};

}  // namespace jaxops
