// The selective scan's arrays, and how a block moves a tile of them to and from shared memory.
//
// A block takes a strip of channels, a group of their states and a chunk of time, one tile of steps
// after another. Each thread has two parts in that. As a mover, it loads and stores a few steps of
// one channel. As a walker, it keeps a few states of one channel in registers, and takes them
// through every step. So nothing is scanned across threads, and no gates are multiplied together.
#pragma once

#include "cuda/arrays.h"
#include "cuda/carries.h"

namespace jaxops::gpu {

// h -> exp(exponent) * h + offset, for a chunk.
template <class T>
struct Decay {
  T exponent, offset;

  JAXOPS_DEVICE static Decay none() { return {0, 0}; }
  JAXOPS_DEVICE Decay normalized() const { return *this; }
  // The gain of many steps may leave the range of floats where no state does. So it comes in two
  // halves, each of which is held within that range.
  JAXOPS_DEVICE Decay then(Decay later) const {
    constexpr T kLeast = sizeof(T) == 4 ? -86.8 : -707.9, kMost = sizeof(T) == 4 ? 88.2 : 709.2;
    const T own = later.exponent / 2;
    const T half = std::exp(own < kLeast ? kLeast : own > kMost ? kMost : own);
    return {exponent + later.exponent, offset * half * half + later.offset};
  }
};

constexpr int kWalkers = kBlockStates / kOwnStates;  // of a channel
constexpr int kStateThreads = kWarp * kWalkers;

template <class T>
struct StateSpace {
  using Array = Operand<Floats<T>>;
  using States = Pack<T, kOwnStates>;
  static constexpr int K = kTileSteps<T>;

  // `shares` is a result of shape (..., groups, time, channels).
  StateSpace(const Call& call, const Buffer& shares, Workspace& workspace)
      : StateSpace(call, shape_of(shares), workspace) {}

  static Shape shape_of(const Buffer& shares) {
    Shape shape(shares, 2);
    shape.dims.erase(shape.dims.begin() + shape.axis);
    return shape;
  }
  Shape of_state(const Shape& shape) const {
    return shape.with(shape.axis, channels).with(shape.axis + 1, states);
  }
  Floats<T> shares_of_groups(const Buffer& array) const {
    return {array, {outer, groups, length, channels}};
  }
  TileSpans<Decay<T>> spans(Workspace& workspace) const {
    return workspace.spans<Decay<T>>(outer, chunks, checked_product({channels, states}));
  }
  template <class... Results>
  Variant variant(const Results&... results) const {
    const Floats<T> arrays[] = {delta, wide[0], wide[1], narrow[0], narrow[1], results...};
    const auto all = [&](auto holds) {
      return std::all_of(std::begin(arrays), std::end(arrays),
                         [&](auto& array) { return !array.is_given() || holds(array); });
    };
    const bool is_whole = channels % kWarp == 0 && states == int(groups) * kBlockStates &&
                          last_steps == K && !marks.data && narrow[0].is_aligned() &&
                          narrow[1].is_aligned();
    return is_whole * kWholeTiles |
           all([](auto& array) { return array.is_bfloat16(); }) * kBfloat16 |
           all([](auto& array) { return array.item_bytes == 4; }) * kFloat32;
  }
  int64_t blocks() const { return checked_product({outer, chunks, groups, strips}); }

  int64_t outer, length, chunk_steps;
  int channels, states;
  int tiles, last_steps;  // of the last tile
  uint32_t strips, groups, chunks;
  Array delta, a;
  Array wide[2], narrow[2];  // x and grad, for each channel; b and c, for each state
  Array first, last = {};    // the state at either end of a walk
  Operand<Marks> marks;      // the steps that restart, and in the high bits, those to skip
  States* checkpoints;       // each walker's, before each tile
  TileSpans<Decay<T>> totals;

  // Only the axes of a batch may broadcast.
  void require_whole(const Array& array, int64_t columns, int64_t rows) const {
    const bool lacks_axis =
        (columns > 1 && array.inner.innermost() != 1) || (rows > 1 && array.step != columns);
    if (array.is_given() && lacks_axis) refuse("an operand", "has the wrong size");
  }

 private:
  StateSpace(const Call& call, const Shape& shape, Workspace& workspace)
      : outer(shape.view().outer),
        length(shape.view().length),
        chunk_steps(call.option<int64_t>("chunk_steps")),
        channels(shape.view().inner),
        states(call.operand("a").dim(0)),
        tiles(ceil_div(length, K)),
        last_steps((length - 1) % K + 1),
        strips(ceil_div(channels, kWarp)),
        groups(std::max<int64_t>(1, ceil_div(states, kBlockStates))),
        delta(call.operand("delta"), shape),
        a(call.operand("a"), of_state(shape)),
        wide{{call.operand("x"), shape}, Array::if_given(call, "grad", shape)},
        narrow{{call.operand("b"), shape.with(shape.axis + 1, states)},
               {call.operand("c"), shape.with(shape.axis + 1, states)}},
        first(Array::if_given(call, "initial", of_state(shape))),
        marks(Operand<Marks>::if_given(call, "marks",
                                       Marks::shape_for(shape.with(shape.axis + 1, 1)))) {
    if (chunk_steps <= 0 || chunk_steps % K) refuse("chunk_steps", "is no whole number of tiles");
    for (const Array* array : {&delta, wide, wide + 1}) require_whole(*array, channels, length);
    for (const Array& array : narrow) require_whole(array, states, length);
    require_whole(a, states, channels), require_whole(first, states, channels);
    if (call.operand("a").leading(0) > INT32_MAX / 8) refuse("a", "is too large");
    chunks = std::max<int64_t>(1, ceil_div(length, chunk_steps));
    checkpoints = workspace.take<States>(
        {outer, groups, strips, call.has_operand("grad") * tiles, kStateThreads});
    totals = spans(workspace);
  }
};

// Which steps of a tile are not plain ones. Those beyond the sequence are skipped.
struct StepMarks {
  JAXOPS_DEVICE bool restarts(int t) const { return bits >> t & 1; }
  JAXOPS_DEVICE bool skips(int t) const { return bits >> kWordSteps >> t & 1; }
  JAXOPS_DEVICE bool has_gate(int t) const { return !restarts(t) && !skips(t); }
  uint32_t bits;
  bool are_plain;  // from a vote, so the compiler knows that a warp agrees
};

// Where this block is, and this thread as a walker. Its states are in an order of its own, which
// spares the backward pass a choice at each shuffle.
template <class T, bool kIsShuffled>
struct Walker {
  using States = Pack<T, kOwnStates>;
  static constexpr int K = kTileSteps<T>;

  JAXOPS_DEVICE explicit Walker(const StateSpace<T>& problem) : problem(problem) {
    uint32_t block = block_index();
    strip = block % problem.strips, block /= problem.strips;
    group = block % problem.groups, block /= problem.groups;
    chunk = block % problem.chunks, outer = block / problem.chunks;
    first_tile = chunk * (problem.chunk_steps / K);
    end_tile = chunk + 1 == problem.chunks ? problem.tiles : first_tile + problem.chunk_steps / K;
  }

  JAXOPS_DEVICE static int own_channel() { return thread_index() / kWalkers; }
  JAXOPS_DEVICE static int rank() { return thread_index() % kWalkers; }
  JAXOPS_DEVICE static int order() { return kIsShuffled ? own_channel() % kOwnStates : 0; }
  JAXOPS_DEVICE int64_t channel() const { return int64_t(strip) * kWarp + own_channel(); }
  JAXOPS_DEVICE int state(int i) const {
    return group * kBlockStates + rank() * kOwnStates + (i ^ order());
  }
  JAXOPS_DEVICE bool has(int i) const {
    return channel() < problem.channels && state(i) < problem.states;
  }
  JAXOPS_DEVICE int64_t number(int i) const { return channel() * problem.states + state(i); }

  JAXOPS_DEVICE static States in_own_order(States states) {
    if (order() & 1) states = {states[1], states[0], states[3], states[2]};
    return order() & 2 ? States{states[2], states[3], states[0], states[1]} : states;
  }
  // a, in the units of `exp_in_units`.
  JAXOPS_DEVICE States rates() const {
    States own = load(problem.a);
    JAXOPS_UNROLL
    for (T& rate : own.items) rate *= kExpUnits<T>;
    return own;
  }
  // Zeros stand for what is not there.
  JAXOPS_DEVICE States load(const Operand<Floats<T>>& array) const {
    States own = {};
    if (!array.is_given()) return own;
    const int64_t row = array.outer.offset(outer) + channel() * array.step;
    Bits<T> bits[kOwnStates];
    array.fetch([&](int i, int) { return array.address(row + state(i)); },
                [&](int i) { return has(i); }, bits);
    array.decode(bits, own.items);
    return own;
  }
  // `row` is the index over the axes before the channels.
  JAXOPS_DEVICE void store(const Floats<T>& array, int64_t row, States own) const {
    const int64_t first = row * problem.channels * problem.states;
    array.store([&](int i, int) { return array.address(first + number(i)); },
                [&](int i) { return has(i); }, own.items);
  }
  // The states that a walk enters its chunk with. `order` counts the chunks in its direction.
  JAXOPS_DEVICE States entering(const Operand<Floats<T>>& first, const TileSpans<Decay<T>>& carries,
                                int order) const {
    States own = load(first);
    JAXOPS_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      if (order == 0 || !has(i)) continue;
      own[i] = Span<Decay<T>>{{0, own[i]}, false}
                   .then(carries.at(outer, order, number(i)))
                   .monoid.offset;
    }
    return own;
  }
  JAXOPS_DEVICE States* checkpoints() const {
    const int64_t row = (int64_t(outer) * problem.groups + group) * problem.strips + strip;
    return problem.checkpoints + row * problem.tiles * kStateThreads + thread_index();
  }

  const StateSpace<T>& problem;
  uint32_t outer, chunk, group, strip;
  int first_tile, end_tile;
};

// A tile in shared memory. Rows are padded, so that the lanes meet different banks.
template <class T, int kOrders>
struct StateTile {
  static constexpr int K = kTileSteps<T>, kOwnSteps = K / kWalkers;
  using Steps = Pack<T, kOwnSteps>;
  using ByChannel = Steps[kWarp][kWalkers + 1];
  // Each walker's part of a sum over the states.
  struct Parts {
    JAXOPS_DEVICE Steps& at(int rank, int channel, int quarter) {
      return parts[rank][channel * (kWalkers + 1) + quarter];
    }
    Steps parts[kWalkers][kWarp * (kWalkers + 1) + 2];
  };

  // Where the block's sequence starts in each array. No registers are left for these.
  struct Rows {
    char *delta, *wide[2], *narrow[2];
    const int32_t* marks;
  } rows;
  ByChannel delta, x, wide[2];  // the first holds delta * x
  Pack<T, kOwnStates> narrow[2][kOrders][K + 1][kWalkers];
};

// This thread as a mover. It moves the arrays `wide[i]` and `narrow[i]` whose bit i is set.
template <class T, Variant kVariant, int kWide, int kNarrow, int kOrders>
class Mover {
 public:
  using Tile = StateTile<T, kOrders>;
  using Steps = typename Tile::Steps;
  using Array = Operand<Floats<T>>;
  static constexpr int K = Tile::K, kOwnSteps = Tile::kOwnSteps;
  static constexpr bool kIsWhole = kVariant & kWholeTiles;

  JAXOPS_DEVICE Mover(const Walker<T, (kOrders > 1)>& block, Tile& shared)
      : problem_(block.problem),
        rows_(shared.rows),
        channel_(block.strip * kWarp + lane()),
        first_state_(block.group * kBlockStates + thread_index() % kWalkers * kOwnStates),
        share_(block.outer * problem_.groups + block.group) {
    const auto row = [&](const Array& array) {
      return array.address(array.outer.offset(block.outer));
    };
    if (thread_index() == 0) {
      shared.rows = {row(problem_.delta),
                     {row(problem_.wide[0]), row(problem_.wide[1])},
                     {row(problem_.narrow[0]), row(problem_.narrow[1])},
                     problem_.marks.data + problem_.marks.outer.offset(block.outer)};
    }
    sync_block();
  }

  // Starts to load a tile, which arrives while the one before it is at work.
  JAXOPS_DEVICE void fetch(int tile) {
    const int64_t first = int64_t(tile) * K;
    const int64_t own = (first + quarter() * kOwnSteps) * problem_.channels + channel_;
    const auto fetch_wide = [&, count = own_count(tile)](const Array& operand, char* row,
                                                         auto& bits) {
      const Floats<T> array = stored(operand);
      array.fetch(
          strided(row + own * array.item_bytes, problem_.channels),
          [&](int k) { return k < count; }, bits);
    };
    fetch_wide(problem_.delta, rows_.delta, next_delta_);
    JAXOPS_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (kWide >> i & 1) fetch_wide(problem_.wide[i], rows_.wide[i], next_wide_[i]);
    }
    if (moves_narrow()) {
      const Floats<T> array = stored(narrow_array());
      const int64_t element = (first + narrow_step()) * problem_.states + first_state_;
      const char* at = opaque(rows_.narrow[which_narrow()] + element * array.item_bytes);
      if (kIsWhole) {
        array.fetch_vector(at, next_narrow_);
      } else {
        array.fetch([&](int i, int bytes) { return at + i * bytes; },
                    [count = state_count(tile)](int i) { return i < count; }, next_narrow_);
      }
    }
    if (!kIsWhole && problem_.marks.data)
      next_marks_ = opaque(rows_.marks)[uint64_t(first) / kWordSteps * problem_.marks.step];
  }

  // Puts the fetched tile in shared memory, with zeros for the steps that are skipped.
  JAXOPS_DEVICE StepMarks share(int tile, Tile& shared) {
    constexpr uint32_t kAll = (1 << K) - 1;
    const uint32_t beyond = (kAll << steps_in(tile) & kAll) << kWordSteps;
    const uint32_t bits =
        (next_marks_ >> tile % (kWordSteps / K) * K & (kAll | kAll << kWordSteps)) | beyond;
    const StepMarks marks =
        kIsWhole ? StepMarks{0, true} : StepMarks{bits, in_all_lanes(bits == 0)};
    const auto decoded = [&](const Array& array, const auto& bits) {
      Steps steps;
      stored(array).decode(bits, steps.items);
      return marks.are_plain ? steps : without_skipped(steps, marks);
    };
    const Steps delta = shared.delta[lane()][quarter()] = decoded(problem_.delta, next_delta_);
    if (kWide & 1) {
      Steps inputs = decoded(problem_.wide[0], next_wide_[0]);
      if (kWide & 2) shared.x[lane()][quarter()] = inputs;
      JAXOPS_UNROLL
      for (int k = 0; k < kOwnSteps; ++k) inputs[k] *= delta[k];
      shared.wide[0][lane()][quarter()] = inputs;
    }
    if (kWide & 2) shared.wide[1][lane()][quarter()] = decoded(problem_.wide[1], next_wide_[1]);
    if (moves_narrow()) {
      Pack<T, kOwnStates> own;
      stored(narrow_array()).template decode<1 + kIsWhole>(next_narrow_, own.items);
      if (!marks.are_plain && marks.skips(narrow_step())) own = {};
      JAXOPS_UNROLL
      for (int order = 0; order < kOrders; ++order) {
        shared.narrow[which_narrow()][order][narrow_step()][thread_index() % kWalkers] = {
            own[order], own[1 ^ order], own[2 ^ order], own[3 ^ order]};
      }
    }
    return marks;
  }

  JAXOPS_DEVICE static Steps sum_of(typename Tile::Parts& parts) {
    Steps sums = parts.at(0, lane(), quarter());
    JAXOPS_UNROLL
    for (int rank = 1; rank < kWalkers; ++rank) {
      const Steps part = parts.at(rank, lane(), quarter());
      JAXOPS_UNROLL
      for (int k = 0; k < kOwnSteps; ++k) sums[k] += part[k];
    }
    return sums;
  }
  JAXOPS_DEVICE void store(const Floats<T>& result, int tile, StepMarks marks, Steps steps) const {
    const Floats<T> shares = stored(result);
    const int64_t row = opaque(share_) * problem_.length;
    const int64_t step = problem_.channels * shares.item_bytes;
    char* at =
        shares.address(opaque(channel_)) + (row + int64_t(tile) * K + quarter() * kOwnSteps) * step;
    if (!marks.are_plain) steps = without_skipped(steps, marks);
    shares.store(
        strided(at, int(problem_.channels)), [count = own_count(tile)](int k) { return k < count; },
        steps.items);
  }

  JAXOPS_DEVICE static Steps own_steps(const typename Tile::ByChannel& array) {
    return array[lane()][quarter()];
  }

  JAXOPS_DEVICE int steps_in(int tile) const {
    return kIsWhole || tile + 1 < problem_.tiles ? K : problem_.last_steps;
  }
  JAXOPS_DEVICE static Steps without_skipped(Steps steps, StepMarks marks) {
    JAXOPS_UNROLL
    for (int k = 0; k < kOwnSteps; ++k)
      steps[k] = marks.skips(quarter() * kOwnSteps + k) ? 0 : steps[k];
    return steps;
  }

 private:
  JAXOPS_DEVICE static Floats<T> stored(const Floats<T>& array) {
    return array.template as<kVariant>();
  }
  // A mover of b or c has a walker's states at one step.
  JAXOPS_DEVICE static int which_narrow() { return thread_index() / (K * kWalkers); }
  JAXOPS_DEVICE static bool moves_narrow() {
    return (kNarrow == 3 && 2 * K * kWalkers == kStateThreads) || kNarrow >> which_narrow() & 1;
  }
  JAXOPS_DEVICE static int narrow_step() { return thread_index() / kWalkers % K; }
  JAXOPS_DEVICE int state_count(int tile) const {
    return narrow_step() < steps_in(tile) ? problem_.states - first_state_ : 0;
  }

  JAXOPS_DEVICE static int lane() { return thread_index() % kWarp; }
  JAXOPS_DEVICE static int quarter() { return thread_index() / kWarp; }
  JAXOPS_DEVICE const Array& narrow_array() const {
    return problem_.narrow[kNarrow == 3 ? which_narrow() & 1 : kNarrow - 1];
  }
  JAXOPS_DEVICE int own_count(int tile) const {
    if (kIsWhole) return kOwnSteps;
    return channel_ < problem_.channels ? steps_in(tile) - quarter() * kOwnSteps : 0;
  }

  const StateSpace<T>& problem_;
  const typename Tile::Rows& rows_;
  const int channel_, first_state_, share_;
  Bits<T> next_delta_[kOwnSteps], next_wide_[2][kOwnSteps], next_narrow_[kOwnStates];
  uint32_t next_marks_ = 0;
};

}  // namespace jaxops::gpu
