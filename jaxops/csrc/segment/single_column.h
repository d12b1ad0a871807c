// Vectors for segments of single values. A lane is a row, and its state or coefficients are
// gathered.
#pragma once

#include "rules/bound_reducer.h"
#include "segment/segments.h"

namespace jaxops {

struct NoSingleColumn {
  bool fold(...) const { return false; }
  bool map(...) const { return false; }
};

template <class R>
class SingleColumn;

template <template <class> class ReducerFor, class T, bool kCareful>
class SingleColumn<ReducerFor<Math<T, 1, kCareful>>> {
  using Scalar = ReducerFor<Math<T, 1, kCareful>>;
  using R = ReducerFor<Math<T, kLanes, kCareful>>;
  using Ids = Lanes<uint32_t, kLanes>;

 public:
  SingleColumn(const BoundReducer<Scalar>& bound, const Segments& segments)
      : reducer_(make_reducer<R>(bound.reducer.settings)), bound_(bound), segments_(segments) {}

  // Each takes the kLanes rows from `row` on, or returns false and leaves them to scalar code.
  bool fold(int64_t row, typename Scalar::State* table) const {
    const Ids ids = ids_at(row);
    const auto elements = load_elements<R>(bound_.elements, row);
    if (any(ids >= segments_.num_segments)) return false;
    if constexpr (R::kColumnFold == kMerged) {
      auto state = reducer_.start();
      reducer_.add(state, elements);
      unroll<kLanes>([&](auto lane) {
        bound_.reducer.merge(table[segments_.ids[row + lane]],
                             broadcast_lane<typename Scalar::State>(state, lane));
      });
    } else {
      if (any(repeats<1>(ids))) return false;
      auto state = gather<typename R::State>(table, row);
      reducer_.add(state, elements);
      scatter(state, table, row);
    }
    return true;
  }
  bool map(int64_t row, const typename Scalar::Coefficients* table, uintptr_t policy) const {
    if (any(ids_at(row) >= segments_.num_segments)) return false;
    const auto elements = load_elements<R>(bound_.elements, row);
    reducer_.map(gather<typename R::Coefficients>(table, row), elements)
        .store(bound_.output + row, policy);
    return true;
  }

 private:
  Ids ids_at(int64_t row) const {
    return Ids::load(reinterpret_cast<const uint32_t*>(segments_.ids + row));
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

  // A record of two 32-bit fields moves as one word.
  template <class Record>
  static constexpr bool kIsWord = sizeof(Record) == 8 && alignof(Record) == 4;
  using Words = Lanes<uint64_t, kLanes>;
  // The lane of a record's word, such that `split` shuffles within blocks of 16 bytes.
  static constexpr int lane_of_word(int word) {
    return word % (kLanes / 2) / 2 * 4 + word / (kLanes / 2) * 2 + word % 2;
  }
  template <size_t... I>
  static std::array<Ids, 2> split(const Words& words, std::index_sequence<I...>) {
    const auto a = bit_cast<Ids::Register>(words.r[0]), b = bit_cast<Ids::Register>(words.r[1]);
    std::array<Ids, 2> fields;
    fields[0].r[0] = shuffle<(I / 4 * 4 + I % 2 * 2 + I % 4 / 2 * kLanes)...>(a, b);
    fields[1].r[0] = shuffle<(I / 4 * 4 + I % 2 * 2 + I % 4 / 2 * kLanes + 1)...>(a, b);
    return fields;
  }
  template <size_t... I>
  static Words joined(const std::array<Ids, 2>& fields, std::index_sequence<I...>) {
    const auto a = fields[0].r[0], b = fields[1].r[0];
    Words words;
    JAXOPS_EACH_REGISTER(words,
                         bit_cast<Words::Register>(
                             shuffle<(I / 4 * 4 + I % 4 / 2 + 2 * k + I % 2 * kLanes)...>(a, b)))
    return words;
  }

  // The field that is `first` in table[0], in the record of this row's segment.
  template <class Record, class Field>
  Field& field_at(Record*, Field& first, int64_t row) const {
    return *reinterpret_cast<Field*>(reinterpret_cast<char*>(&first) +
                                     segments_.ids[row] * sizeof(Record));
  }
  template <class Vector, class Record>
  Vector gather(const Record* table, int64_t row) const {
    if constexpr (kIsWord<Record>) {
      const Words words = Words::generate([&](int word) {
        return bit_cast<uint64_t>(table[segments_.ids[row + lane_of_word(word)]]);
      });
      return bit_cast<Vector>(split(words, std::make_index_sequence<kLanes>()));
    } else {
      Vector vector;
      // The table is only read, but `fields()` has no const form.
      zip_fields(vector, *const_cast<Record*>(table), [&](auto& lanes, auto& first) {
        lanes = lanes.generate([&](int lane) { return field_at(table, first, row + lane)[0]; });
      });
      return vector;
    }
  }
  template <class Vector, class Record>
  void scatter(Vector& vector, Record* table, int64_t row) const {
    if constexpr (kIsWord<Record>) {
      const Words words =
          joined(bit_cast<std::array<Ids, 2>>(vector), std::make_index_sequence<kLanes>());
      int32_t ids[kLanes];
      unroll<kLanes>([&](auto word) { ids[word] = segments_.ids[row + lane_of_word(word)]; });
      unroll<kLanes>([&](auto word) { table[ids[word]] = bit_cast<Record>(words[word]); });
    } else {
      zip_fields(vector, *table, [&](auto& lanes, auto& first) {
        unroll<kLanes>([&](auto lane) { field_at(table, first, row + lane) = lanes[lane]; });
      });
    }
  }

  const R reducer_;
  const BoundReducer<Scalar> bound_;
  const Segments segments_;
};

}  // namespace jaxops
