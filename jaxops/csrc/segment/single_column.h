// Vectors for segments of single values. A lane is a row, and its state or coefficients are
// gathered. The rows go in blocks, which are first made plain: half types are converted, and a
// dropped row is given a slot, since a branch on scattered padding would be mispredicted.
#pragma once

#include "rules/bound_reducer.h"
#include "segment/segments.h"
#include "simd/staging.h"
#include "simd/transposes.h"

namespace jaxops {

// A dropped row is folded into one of these, which follow a table's last state.
constexpr int kSpareStates = kLanes;

// A block's own ids, unless it drops a row. That row's slot is then 0 if `first_spare` is, and
// otherwise a spare state.
JAXOPS_LOOP inline const uint32_t* slots_of(Segments block, uint32_t first_spare,
                                            uint32_t* buffer) {
  using Ids = Lanes<uint32_t, kLanes>;
  const auto* ids = reinterpret_cast<const uint32_t*>(block.ids);
  if (block.keeps_all()) return ids;
  const Ids limit = block.num_segments;
  const Ids spares = Ids::generate([&](int lane) { return first_spare ? first_spare + lane : 0; });
  int64_t i = 0;
  for (; i + kLanes <= block.rows; i += kLanes) {
    select(Ids::load(ids + i) >= limit, spares, Ids::load(ids + i)).store(buffer + i);
  }
  for (; i < block.rows; ++i) buffer[i] = block.keeps(ids[i]) ? ids[i] : first_spare;
  return buffer;
}

template <class R>
class SingleColumn;

template <template <class> class ReducerFor, class Stored, bool kCareful>
class SingleColumn<ReducerFor<Math<Stored, 1, kCareful>>> {
  using Scalar = ReducerFor<Math<Stored, 1, kCareful>>;
  using R = ReducerFor<Math<Stored, kLanes, kCareful>>;
  using T = typename R::T;
  using X = typename R::X;
  using Ids = Lanes<uint32_t, kLanes>;

 public:
  SingleColumn(const BoundReducer<Scalar>& bound, const Segments& segments)
      : bound_(bound), segments_(segments) {}

  void fold(int64_t begin, int64_t end, typename Scalar::State* table) {
    for (int64_t first = begin; first < end; first += kStagedItems) {
      fold_block(stage(first, end, segments_.num_segments), table);
    }
  }

  void map(int64_t begin, int64_t end, const typename Scalar::Coefficients* table,
           uintptr_t policy) {
    for (int64_t first = begin; first < end; first += kStagedItems) {
      const Block block = stage(first, end, 0);
      const auto output = bound_.output + first;
      T* plain = outputs_.open(output, block.size, !R::kFillsDropped);
      map_block(block, table, plain, outputs_.holds(plain) ? kNeverStream : policy);
      outputs_.close(output, block.size);
    }
  }

 private:
  using Slots = const uint32_t*;

  struct Block {
    int64_t first, size;
    Slots ids, slots;  // they differ if a row is dropped
    int64_t ids_left;
    std::array<const T*, kElementArrays<R>> elements;

    template <class Reducer>
    typename Reducer::Elements load(int64_t i) const {
      return generate_fields<typename Reducer::Elements>([&](int field) {
        if (Reducer::Math::N > 1) prefetch_near(elements[field] + i, kPrefetchBytes);
        return jaxops::load<Reducer::Math::N>(elements[field] + i);
      });
    }
    template <class Item>
    void prefetch(int64_t i, const Item* table, bool is_large) const {
      prefetch_near(ids + i, kPrefetchBytes);
      if (!is_large || i + 5 * kLanes > ids_left) return;
      unroll<kLanes>([&](auto lane) {
        prefetch_near(table, int32_t(ids[i + 4 * kLanes + lane]) * int64_t{sizeof(Item)});
      });
    }
  };

  Block stage(int64_t first, int64_t end, uint32_t first_spare) {
    const int64_t size = std::min(kStagedItems, end - first);
    const Segments rows{segments_.ids + first, 1, size, segments_.num_segments, 1};
    Block block{first, size, Slots(rows.ids), slots_of(rows, first_spare, slots_), end - first, {}};
    for (int i = 0; i < kElementArrays<R>; ++i) {
      block.elements[i] = inputs_[i].read(bound_.elements[i] + first, size);
      if (R::kHazards && block.slots != block.ids) {  // what a dropped row holds could raise one
        T* kept = inputs_[i].items;
        for (int64_t row = 0; row < size; ++row) {
          const typename Scalar::Count is_kept = -Bits<T>{rows.keeps(rows.ids[row])};
          store(zero_unless(is_kept, load<1>(block.elements[i] + row)), kept + row);
        }
        block.elements[i] = kept;
      }
    }
    return block;
  }

  template <class Item>
  bool is_large() const {
    return !R::kIsRare && segments_.num_segments * sizeof(Item) > 1 << 16;
  }

  JAXOPS_LOOP void fold_block(const Block block, typename Scalar::State* table) const {
    const Scalar scalar = bound_.reducer;
    const R reducer = make_reducer<R>(scalar.settings);
    const Ids limit = segments_.num_segments;
    const bool prefetches = is_large<typename Scalar::State>();
    const auto add = [&](int64_t i) {
      scalar.add(table[block.slots[i]], block.template load<Scalar>(i));
    };
    int64_t i = 0;
    for (; i + kLanes <= block.size; i += kLanes) {
      const Slots slots = block.slots + i;
      block.prefetch(i, table, prefetches);
      if (R::kIsRare && !any(Ids::load(slots) < limit)) continue;
      if constexpr (R::kColumnFold == kOneByOne) {
        for (const T* elements : block.elements) prefetch_near(elements + i, kPrefetchBytes);
        unroll<kLanes>([&](auto lane) { add(i + lane); });
      } else if constexpr (R::kColumnFold == kMerged) {
        auto state = reducer.start();
        reducer.add(state, block.template load<R>(i));
        unroll<kLanes>([&](auto lane) {
          scalar.merge(table[slots[lane]], broadcast_lane<typename Scalar::State>(state, lane));
        });
      } else if (any(repeats<1>(Ids::load(slots)))) {
        for (int lane = 0; lane < kLanes; ++lane) add(i + lane);
      } else {
        auto state = gather<typename R::State>(table, slots);
        reducer.add(state, block.template load<R>(i));
        scatter(state, table, slots);
      }
    }
    for (; i < block.size; ++i) add(i);
  }

  JAXOPS_LOOP void map_block(const Block block, const typename Scalar::Coefficients* table,
                             T* output, uintptr_t policy) const {
    const Scalar scalar = bound_.reducer;
    const R reducer = make_reducer<R>(scalar.settings);
    const Ids limit = segments_.num_segments;
    const bool prefetches = is_large<typename Scalar::Coefficients>();
    int64_t i = 0;
    for (; segments_.num_segments > 0 && i + kLanes <= block.size; i += kLanes) {
      block.prefetch(i, table, prefetches);
      if (!R::kFillsDropped && !any(Ids::load(block.ids + i) < limit)) continue;
      const auto coefficients = gather<typename R::Coefficients>(table, block.slots + i);
      const auto elements = block.template load<R>(i);
      X outputs = reducer.map(coefficients, elements);
      if constexpr (R::kMarksRows) {
        if (const auto marked = reducer.needs_care(coefficients, elements); any(marked)) {
          uint8_t* marks = reducer.settings.marks + block.first + i;
          for (int lane = 0; lane < kLanes; ++lane) marks[lane] = marked[lane] & 1;
        }
      }
      if (block.slots != block.ids) {
        const X dropped = R::kFillsDropped ? R::kDropped : X::load(output + i);
        outputs = select(for_data(Ids::load(block.ids + i) >= limit), dropped, outputs);
      }
      store(outputs, output + i, R::kFillsDropped ? policy : kNeverStream);
    }
    for (; i < block.size; ++i) {
      if (segments_.keeps(block.ids[i])) {
        const auto elements = block.template load<Scalar>(i);
        store(scalar.map(table[block.ids[i]], elements), output + i);
        if constexpr (R::kMarksRows) {
          scalar.settings.marks[block.first + i] =
              any(scalar.needs_care(table[block.ids[i]], elements));
        }
      } else if (R::kFillsDropped) {
        output[i] = R::kDropped;
      }
    }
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
  static Words joined(std::array<Ids, 2> fields) {
    interleave(fields[0].r[0], fields[1].r[0], std::make_index_sequence<kLanes>());
    return bit_cast<Words>(fields);
  }

  // The field that is `first` in table[0], in the record at `slot`.
  template <class Record, class Field>
  Field& field_at(Record*, Field& first, int64_t slot) const {
    return *reinterpret_cast<Field*>(reinterpret_cast<char*>(&first) + slot * sizeof(Record));
  }
  template <class Vector, class Record>
  Vector gather(const Record* table, Slots slots) const {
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
  void scatter(Vector& vector, Record* table, Slots slots) const {
    if constexpr (kIsWord<Record>) {
      const Words words = joined(bit_cast<std::array<Ids, 2>>(vector));
      unroll<kLanes>(
          [&](auto word) { table[slots[lane_of_word(word)]] = bit_cast<Record>(words[word]); });
    } else {
      zip_fields(vector, *table, [&](auto& lanes, auto& first) {
        unroll<kLanes>([&](auto lane) { field_at(table, first, slots[lane]) = lanes[lane]; });
      });
    }
  }

  const BoundReducer<Scalar>& bound_;
  const Segments segments_;
  uint32_t slots_[kStagedItems];
  std::array<Stage<T>, kElementArrays<R>> inputs_;
  Stage<T> outputs_;
};

}  // namespace jaxops
