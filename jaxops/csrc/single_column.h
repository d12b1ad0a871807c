// Vectors for segments of single values. A lane is a row, and its state or slope is gathered.
#pragma once

#include "grouping.h"
#include "rule.h"

namespace jaxops {

struct NoSingleColumn {
  bool fold(...) const { return false; }
  bool map(...) const { return false; }
};

template <class R>
class SingleColumn;

template <template <class> class RuleFor, class T, bool kCareful>
class SingleColumn<RuleFor<Math<T, 1, kCareful>>> {
  using Scalar = RuleFor<Math<T, 1, kCareful>>;
  using R = RuleFor<Math<T, kLanes, kCareful>>;
  using Ids = Lanes<uint32_t, kLanes>;

 public:
  SingleColumn(const BoundRule<Scalar>& bound, const Grouping& grouping)
      : rule_(make_rule<R>(bound.rule.settings)), bound_(bound), grouping_(grouping) {}

  // Each takes the kLanes rows from `row` on, or returns false and leaves them to scalar code.
  bool fold(int64_t row, typename Scalar::State* table) const {
    const Ids ids = ids_at(row);
    if (any((ids >= grouping_.segments) | repeats<1>(ids))) return false;
    auto state = gather<typename R::State>(table, row);
    rule_.add(state, load_each<T, kLanes>(bound_.elements, row).data());
    zip_fields(state, *table, [&](auto& lanes, auto& first) {
      unroll<kLanes>([&](auto lane) { field_at(table, first, row + lane) = lanes[lane]; });
    });
    return true;
  }
  bool map(int64_t row, typename Scalar::Slope* table, uintptr_t policy) const {
    if (any(ids_at(row) >= grouping_.segments)) return false;
    const auto elements = load_each<T, kLanes>(bound_.elements, row);
    rule_.map(gather<typename R::Slope>(table, row), elements.data())
        .store(bound_.output + row, policy);
    return true;
  }

 private:
  Ids ids_at(int64_t row) const {
    return Ids::load(reinterpret_cast<const uint32_t*>(grouping_.ids + row));
  }

  template <int kBy, size_t... I>
  static Ids rotated(Ids ids, std::index_sequence<I...>) {
    ids.r[0] = shuffle<(I + kBy) % kLanes...>(ids.r[0], ids.r[0]);
    return ids;
  }
  template <int kBy>
  static Ids repeats(const Ids& ids) {
    const Ids equal = ids == rotated<kBy>(ids, std::make_index_sequence<kLanes>());
    if constexpr (2 * kBy < kLanes) return equal | repeats<kBy + 1>(ids);
    return equal;
  }

  // The field that is `first` in table[0], in the record of this row's segment.
  template <class Record, class Field>
  Field& field_at(Record*, Field& first, int64_t row) const {
    return *reinterpret_cast<Field*>(reinterpret_cast<char*>(&first) +
                                     grouping_.ids[row] * sizeof(Record));
  }
  template <class Vector, class Record>
  Vector gather(Record* table, int64_t row) const {
    Vector vector;
    zip_fields(vector, *table, [&](auto& lanes, auto& first) {
      lanes = lanes.generate([&](int lane) { return field_at(table, first, row + lane)[0]; });
    });
    return vector;
  }

  const R rule_;
  const BoundRule<Scalar> bound_;
  const Grouping grouping_;
};

}  // namespace jaxops
