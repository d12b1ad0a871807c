// Runs a rule over the rows that share an id.
//
// The rows come from a source, whose `row(problem, i)` gives a function from a vector's index and
// offset to the rule's elements there, and whose `prefetch(problem, i)` asks for them early.
#pragma once

#include "dispatch.h"
#include "grouping.h"
#include "rule.h"

namespace jaxops {

constexpr int kRowsAhead = 8;  // how early a row that is read out of order is prefetched

// The processor's own prefetcher follows a long row once its start has been read.
template <class T>
JAXOPS_INLINE void prefetch(const T* items, int64_t count) {
  const int64_t bytes = std::min<int64_t>(count * sizeof(T), 1024);
  const char* start = reinterpret_cast<const char*>(items);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at);
}

template <class R>
struct StoredRows {
  std::array<const typename R::T*, R::kElements> arrays;
  int64_t width;

  auto row(int64_t, int64_t i) const {
    return [this, start = i * width](int64_t, int64_t offset) {
      return load_each<typename R::T, R::Math::N>(arrays, start + offset);
    };
  }
  void prefetch(int64_t, int64_t i) const {
    for (const auto* array : arrays) jaxops::prefetch(array + i * width, width);
  }
};

template <class R, class Source>
class SegmentRunner {
 public:
  using State = typename R::State;
  using Slope = typename R::Slope;
  using X = typename R::X;
  static constexpr int N = R::Math::N;

  SegmentRunner(Team& team, const BoundRule<R>& bound, const Grouping& grouping,
                const Source& source)
      : team_(team),
        bound_(bound),
        grouping_(grouping),
        source_(source),
        vectors_(Columns<N>{grouping.width}.vectors()) {}

  void run() {
    if constexpr (kFolds<R> && N > 1) {
      // Beyond a core's own cache, reading rows out of order beats updating states out of order.
      const int64_t table_bytes = grouping_.segments * vectors_ * int64_t{sizeof(State)};
      if (table_bytes > kCacheBytes && grouping_.width >= 16) return run_sorted();
    }
    const Scratch<Slope> slopes = this->slopes();
    if constexpr (kMaps<R>) {
      team_.run_ranges(grouping_.all_rows(), grouping_.width, [&](int64_t first, int64_t last) {
        grouping_.by_problem(first, last, [&](int64_t problem, int64_t begin, int64_t end) {
          map_rows(problem, begin, end, slopes.data() + problem * table_size());
        });
      });
    }
  }

  // Folds the rows into tables of states, and finishes those into a slope for each vector.
  Scratch<Slope> slopes() {
    const int64_t parts = kFolds<R> ? count_parts() : 0, size = table_size();
    const Scratch<State> tables(checked_product({grouping_.batch, parts, size}));
    if constexpr (kFolds<R>) {
      const int64_t rows = grouping_.rows, share = ceil_div(rows, parts);
      const int64_t cost = share * grouping_.width + size * N;
      team_.run_ranges(grouping_.batch * parts, cost, [&](int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) {
          const int64_t problem = i / parts, begin = problem * rows + i % parts * share;
          const int64_t end = std::min(begin + share, (problem + 1) * rows);
          fold_rows(problem, begin, end, tables.data() + i * size);
        }
      });
    }
    Scratch<Slope> slopes(kMaps<R> ? grouping_.batch * size : 0);
    const int64_t cost = grouping_.width * (parts + 1);
    team_.run_ranges(grouping_.all_segments(), cost, [&](int64_t first, int64_t last) {
      finish_segments(first, last, parts, tables.data(), slopes.data());
    });
    return slopes;
  }

 private:
  static constexpr int64_t kCacheBytes = 1 << 19;

  int64_t table_size() const { return grouping_.segments * vectors_; }

  // Each part of the rows has a table of its own, which must cost far less than they do.
  int64_t count_parts() const {
    const int64_t most = std::min(grouping_.rows * grouping_.width / kTaskElements,
                                  grouping_.rows / (16 * grouping_.segments + 1));
    int64_t parts = 1;
    while (2 * parts <= std::min<int64_t>(most, 32)) parts *= 2;
    return parts;
  }

  // Calls `visit(columns)`, with a width that the compiler knows in the commonest narrow case.
  template <class F>
  void with_columns(F visit) const {
    if (N == 1 && grouping_.width == 1) return visit(Columns<N>{1});
    visit(Columns<N>{grouping_.width});
  }

  JAXOPS_LOOP void fold_rows(int64_t problem, int64_t begin, int64_t end, State* table) const {
    const R rule = bound_.rule;
    const Grouping grouping = grouping_;
    const Source source = source_;
    std::fill_n(table, table_size(), rule.start());
    with_columns([&](Columns<N> columns) {
      for (int64_t i = begin; i < end; ++i) {
        const int32_t id = grouping.ids[i];
        if (!grouping.keeps(id)) continue;
        const auto row = source.row(problem, i);
        State* states = table + id * columns.vectors();
        for (int64_t v = 0; v < columns.vectors(); ++v) {
          rule.add(states[v], row(v, columns.offset(v)).data());
        }
      }
    });
  }

  void finish_segments(int64_t first, int64_t last, int64_t parts, State* tables,
                       Slope* slopes) const {
    const Columns<N> columns{grouping_.width};
    int64_t problem = first / grouping_.segments;
    for (int64_t segment = first; segment < last; ++segment) {
      problem += segment == (problem + 1) * grouping_.segments;
      for (int64_t v = 0; v < vectors_; ++v) {
        State state{};
        if constexpr (kFolds<R>) {
          const State* own = tables + problem * (parts - 1) * table_size() + segment * vectors_ + v;
          state = *own;
          for (int64_t part = 1; part < parts; ++part)
            bound_.rule.merge(state, own[part * table_size()]);
        }
        const Slope slope = bound_.finish(state, segment * columns.width + columns.offset(v));
        if constexpr (kMaps<R>) slopes[segment * vectors_ + v] = slope;
      }
    }
  }

  JAXOPS_LOOP void map_rows(int64_t problem, int64_t begin, int64_t end, const Slope* table) const {
    const R rule = bound_.rule;
    const Grouping grouping = grouping_;
    const Source source = source_;
    typename R::T* const output = bound_.output;
    const bool prefetches = N > 1 && table_size() * int64_t{sizeof(Slope)} > kCacheBytes;
    with_columns([&](Columns<N> columns) {
      for (int64_t i = begin; i < end; ++i) {
        if (prefetches && i + kRowsAhead < end && grouping.keeps(grouping.ids[i + kRowsAhead])) {
          prefetch(table + grouping.ids[i + kRowsAhead] * columns.vectors(), columns.vectors());
        }
        const int32_t id = grouping.ids[i];
        if (grouping.keeps(id)) {
          map_row(rule, columns, table + id * columns.vectors(), source.row(problem, i),
                  output + i * columns.width);
        } else {
          std::fill_n(output + i * columns.width, columns.width, R::kDropped);
        }
      }
    });
  }

  template <class Row>
  static void map_row(const R& rule, Columns<N> columns, const Slope* slopes, const Row& row,
                      typename R::T* output) {
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      rule.map(slopes[v], row(v, columns.offset(v)).data()).store(output + columns.offset(v));
    }
  }

  void run_sorted() {
    const SortedRows sorted(team_, grouping_);
    sorted.for_each_range(team_, [&](int64_t problem, int64_t first, int64_t last) {
      const Scratch<State> states(vectors_);
      const Scratch<Slope> slopes(vectors_);
      for (int64_t segment = first; segment < last; ++segment) {
        run_segment(problem, segment, sorted.members(problem, segment), states.data(),
                    slopes.data());
      }
    });
    if constexpr (kMaps<R>) sorted.fill_dropped(team_, bound_.output, R::kDropped);
  }

  JAXOPS_LOOP void run_segment(int64_t problem, int64_t segment, Members members, State* states,
                               Slope* slopes) const {
    const R rule = bound_.rule;
    const Source source = source_;
    const Columns<N> columns{grouping_.width};
    std::fill_n(states, columns.vectors(), rule.start());
    for (const uint32_t* i = members.begin; i < members.end; ++i) {
      if (members.limit - i > kRowsAhead) {
        const int64_t ahead = members.base + i[kRowsAhead];
        source.prefetch(problem, ahead);
        if constexpr (kMaps<R>) prefetch(bound_.output + ahead * columns.width, columns.width);
      }
      const auto row = source.row(problem, members.base + *i);
      for (int64_t v = 0; v < columns.vectors(); ++v) {
        rule.add(states[v], row(v, columns.offset(v)).data());
      }
    }
    const int64_t start = (problem * grouping_.segments + segment) * columns.width;
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      slopes[v] = bound_.finish(states[v], start + columns.offset(v));
    }
    if constexpr (kMaps<R>) {
      for (const uint32_t* i = members.begin; i < members.end; ++i) {
        const int64_t row = members.base + *i;
        map_row(rule, columns, slopes, source.row(problem, row),
                bound_.output + row * columns.width);
      }
    }
  }

  Team& team_;
  const BoundRule<R>& bound_;
  const Grouping grouping_;
  const Source source_;
  const int64_t vectors_;
};

}  // namespace jaxops
