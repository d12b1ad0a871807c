// Vectors for segments of single values. A lane is a row, and its state or coefficients are
// gathered. A dropped row is folded into a spare state after the table's last, one for each lane,
// since a branch on scattered padding would be mispredicted.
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

template <template <class> class ReducerFor, class Stored, bool kCareful>
class SingleColumn<ReducerFor<Math<Stored, 1, kCareful>>> {
  using Scalar = ReducerFor<Math<Stored, 1, kCareful>>;
  using R = ReducerFor<Math<Stored, kLanes, kCareful>>;
  using X = typename R::X;
  using Ids = Lanes<uint32_t, kLanes>;

 public:
  SingleColumn(const BoundReducer<Scalar>& bound, const Segments& segments)
      : reducer_(make_reducer<R>(bound.reducer.settings)), bound_(bound), segments_(segments) {}

  // Each takes the kLanes rows from `row` on, or returns false and leaves them to scalar code.
  bool fold(int64_t row, typename Scalar::State* table) const {
    const Ids ids = ids_at(row), is_dropped = ids >= segments_.num_segments;
    if (R::kIsRare && !any(~is_dropped)) return true;
    const Ids spares = Ids::generate([&](int lane) { return segments_.num_segments + lane; });
    const Ids places = select(is_dropped, spares, ids);
    const auto slots = slots_of(places);
    auto elements = load_elements<R>(bound_.elements, row);
    for_each_field(elements, [&](int, X& values) {  // or what they hold could raise a hazard
      if (R::kHazards) values = zero_unless(~for_data(is_dropped), values);
    });
    if constexpr (R::kColumnFold == kOneByOne) {
      unroll<kLanes>([&](auto lane) {
        bound_.reducer.add(table[slots[lane]],
                           broadcast_lane<typename Scalar::Elements>(elements, lane));
      });
    } else if constexpr (R::kColumnFold == kMerged) {
      auto state = reducer_.start();
      reducer_.add(state, elements);
      unroll<kLanes>([&](auto lane) {
        bound_.reducer.merge(table[slots[lane]],
                             broadcast_lane<typename Scalar::State>(state, lane));
      });
    } else {
      if (any(repeats<1>(places))) return false;
      auto state = gather<typename R::State>(table, slots);
      reducer_.add(state, elements);
      scatter(state, table, slots);
    }
    return true;
  }
  bool map(int64_t row, const typename Scalar::Coefficients* table, uintptr_t policy) const {
    const Ids ids = ids_at(row), is_dropped = ids >= segments_.num_segments;
    if (!R::kFillsDropped && any(is_dropped)) return !any(~is_dropped);
    if (segments_.num_segments == 0) return false;
    const auto coefficients = gather<typename R::Coefficients>(table, slots_of(ids & ~is_dropped));
    const auto elements = load_elements<R>(bound_.elements, row);
    const X outputs = reducer_.map(coefficients, elements);
    if constexpr (R::kMarksRows) {
      if (const auto marked = reducer_.needs_care(coefficients, elements); any(marked)) {
        for (int lane = 0; lane < kLanes; ++lane)
          reducer_.settings.marks[row + lane] = marked[lane] & 1;
      }
    }
    store(select(for_data(is_dropped), R::kDropped, outputs), bound_.output + row, policy);
    return true;
  }

 private:
  using Slots = std::array<uint32_t, kLanes>;

  static Slots slots_of(const Ids& places) {
    auto slots = bit_cast<Slots>(places);
    asm("" : "+m"(slots));  // loading each from memory is quicker than extracting it
    return slots;
  }
  Ids ids_at(int64_t row) const {
    return Ids::load(reinterpret_cast<const uint32_t*>(segments_.ids + row));
  }
  static typename X::Mask for_data(const Ids& mask) {
    if constexpr (R::Math::kIsDouble) {
      return convert<double>(reinterpret<int32_t>(mask)) != 0;
    } else {
      return mask;
    }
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

  // The field that is `first` in table[0], in the record at `slot`.
  template <class Record, class Field>
  Field& field_at(Record*, Field& first, int64_t slot) const {
    return *reinterpret_cast<Field*>(reinterpret_cast<char*>(&first) + slot * sizeof(Record));
  }
  template <class Vector, class Record>
  Vector gather(const Record* table, const Slots& slots) const {
    if constexpr (kIsWord<Record>) {
      const Words words = Words::generate(
          [&](int word) { return bit_cast<uint64_t>(table[slots[lane_of_word(word)]]); });
      return bit_cast<Vector>(split(words, std::make_index_sequence<kLanes>()));
    } else {
      Vector vector;
      // The table is only read, but `fields()` has no const form.
      zip_fields(vector, *const_cast<Record*>(table), [&](auto& lanes, auto& first) {
        lanes = lanes.generate([&](int lane) { return field_at(table, first, slots[lane])[0]; });
      });
      return vector;
    }
  }
  template <class Vector, class Record>
  void scatter(Vector& vector, Record* table, const Slots& slots) const {
    if constexpr (kIsWord<Record>) {
      const Words words =
          joined(bit_cast<std::array<Ids, 2>>(vector), std::make_index_sequence<kLanes>());
      unroll<kLanes>(
          [&](auto word) { table[slots[lane_of_word(word)]] = bit_cast<Record>(words[word]); });
    } else {
      zip_fields(vector, *table, [&](auto& lanes, auto& first) {
        unroll<kLanes>([&](auto lane) { field_at(table, first, slots[lane]) = lanes[lane]; });
      });
    }
  }

  const R reducer_;
  const BoundReducer<Scalar> bound_;
  const Segments segments_;
};

}  // namespace jaxops
