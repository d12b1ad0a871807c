// The CUDA kernels of selective_scan, in plain floats.
//
// A block takes one tile of time for a warp's width of channels, and scans it once for each state.
// So a thread adds up its own outputs, and the states are kept only between tiles.
#include "cuda/arrays.h"
#include "cuda/block_scan.h"
#include "cuda/monoids.h"
#include "runtime/step_kind.h"

namespace jaxops::gpu {
namespace {

// h -> exp(exponent) * h + offset.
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

template <class T>
struct StateSpace {
  static constexpr int K = kSteps<T>;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? 2 : 1;
  using Map = Decay<T>;
  using ForwardScan = BlockScan<Map, kForwards>;
  using Input = Operand<Floats<T>>;

  // `shape` is (..., time, channels).
  StateSpace(const Call& call, const Shape& shape, Workspace& workspace)
      : tiling(shape.view(), K, kWarpBits, true),
        states(call.operand("a").dim(0)),
        x(call.operand("x"), shape),
        delta(call.operand("delta"), shape),
        a(call.operand("a"), of_state(shape)),
        b(call.operand("b"), shape.with(shape.axis + 1, states)),
        c(call.operand("c"), shape.with(shape.axis + 1, states)),
        initial(Input::if_given(call, "initial", of_state(shape))),
        kinds(Operand<Flags>::if_given(call, "restarts", shape.with(shape.axis + 1, 1))),
        checkpoints(spans(workspace)) {}

  Shape of_state(const Shape& shape) const {
    return shape.with(shape.axis, tiling.inner).with(shape.axis + 1, states);
  }
  TileSpans<Map> spans(Workspace& workspace) const {
    return workspace.spans<Map>(tiling.outer, tiling.tiles,
                                checked_product({states, tiling.inner}));
  }
  Floats<T> like_x(const Buffer& array) const {
    return {array, {tiling.outer, tiling.length, tiling.inner}};
  }
  Floats<T> like_state_if_wanted(const Call& call, std::string_view name) const {
    if (!call.has_result(name)) return {};
    return {call.result(name), {tiling.outer, tiling.inner, states}};
  }

  // A thread's steps, for one channel. Padding reads as zeros, and leaves a state as it is.
  struct Steps {
    JAXOPS_DEVICE Steps(const StateSpace& problem, const Place& place)
        : place(place), first(place.first_step(place.tile, K)), count(place.steps_from(first)) {
      const Operand<Flags>& kinds = problem.kinds;
      if (kinds.data) {
        const int64_t start = kinds.start_of(place.outer, 0);
        JAXOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          const uint8_t kind = k < count ? kinds.data[start + (first + k) * kinds.step] : 0;
          marks |= unsigned(kind == kRestarts) << k | unsigned(kind == kSkipped) << (K + k);
        }
      }
      read(problem.x, place.column, inputs);
      read(problem.delta, place.column, delta);
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) inputs[k] *= delta[k];
    }
    JAXOPS_DEVICE void read(const Input& input, int64_t column, T (&to)[K]) const {
      input.fetch(input.start_of(place.outer, column) + first * input.step, input.step, 1, count,
                  to);
      input.decode(to);
      clear_skipped(to);
    }
    JAXOPS_DEVICE void clear_skipped(T (&values)[K]) const {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) values[k] = skips(k) ? 0 : values[k];
    }
    JAXOPS_DEVICE void write(const Floats<T>& output, T (&values)[K]) const {
      clear_skipped(values);
      const int64_t inner = place.tiling.inner, row = place.outer * place.tiling.length + first;
      output.store(row * inner + place.column, inner, 1, count, values);
    }
    // The element for this channel and the state `n`, or zero if there is no such array.
    JAXOPS_DEVICE T of_state(const Input& input, int64_t n) const {
      if (!input.is_given()) return 0;
      return input.load(input.start_of(place.outer, n) + place.column * input.step,
                        place.is_active);
    }
    JAXOPS_DEVICE bool restarts_at(int k) const { return marks >> k & 1; }
    JAXOPS_DEVICE bool skips(int k) const { return marks >> (K + k) & 1; }
    JAXOPS_DEVICE bool has_gate(int k) const { return k < count && !restarts_at(k) && !skips(k); }

    const Place& place;
    const int64_t first;
    const int count;
    unsigned marks = 0;     // a bit for each step that restarts, then for each that is skipped
    T delta[K], inputs[K];  // the inputs are delta * x
  };

  // Those steps, for one of the channel's states.
  struct Track {
    JAXOPS_DEVICE Track(const StateSpace& problem, const Steps& steps, int64_t n)
        : steps(steps), rate(steps.of_state(problem.a, n)) {
      steps.read(problem.b, n, b);
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) gates[k] = std::exp(exponent(k));
    }
    JAXOPS_DEVICE T exponent(int k) const { return steps.has_gate(k) ? steps.delta[k] * rate : 0; }
    JAXOPS_DEVICE void advance(int k, Span<Map>& state) const {
      if (steps.restarts_at(k)) state = Span<Map>::restart();
      const auto [before, offset] = state.monoid;
      state.monoid = {before + exponent(k), gates[k] * offset + steps.inputs[k] * b[k]};
    }

    const Steps& steps;
    const T rate;
    T gates[K], b[K];
  };

  // Scans a tile from its saved carry, or saves its total. Returns what comes before this thread.
  // `tile` counts in the scan's direction, and `start` is the state before the first.
  template <class Scan>
  JAXOPS_DEVICE Span<Map> scan_tile(Scan& scan, const Place& place, const TileSpans<Map>& saved,
                                    int64_t tile, int64_t n, T start, Span<Map> own) const {
    const bool keeps = place.is_active && Scan::keeps_carry(place);
    const int64_t column = n * tiling.inner + place.column;
    Span<Map> carry{{0, finds_totals ? 0 : start}, false};
    if (!finds_totals && tile > 0 && keeps) carry = carry.then(saved.at(place.outer, tile, column));
    const Span<Map> before = scan.before(place, own, carry);
    if (finds_totals && keeps) saved.at(place.outer, tile, column) = carry;
    return before;
  }

  JAXOPS_DEVICE Span<Map> state_before(ForwardScan& scan, const Track& track, int64_t n) const {
    auto own = Span<Map>::none();
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) track.advance(k, own);
    const Place& place = track.steps.place;
    return scan_tile(scan, place, checkpoints, place.tile, n, track.steps.of_state(initial, n),
                     own);
  }

  JAXOPS_DEVICE int64_t at_state(const Place& place, int64_t n) const {
    return (place.outer * tiling.inner + place.column) * states + n;
  }

  Tiling tiling;
  int64_t states;
  Input x, delta, a, b, c, initial;
  Operand<Flags> kinds;
  TileSpans<Map> checkpoints;
  bool finds_totals = false;
};

template <class Pass>
void run_pass(const Call& call, Pass pass) {
  if (pass.tiling.is_split) {
    pass.finds_totals = true;
    launch(call, pass.tiling.blocks(), pass);
    pass.finds_totals = false;
    pass.find_carries(call);
  }
  launch(call, pass.tiling.blocks(), pass);
}

template <class T>
struct Forward : StateSpace<T> {
  using Base = StateSpace<T>;
  using Base::K, Base::tiling;
  using Shared = typename Base::ForwardScan;

  Forward(const Call& call, Workspace workspace)
      : Base(call, Shape(call.result("y"), 1), workspace),
        y(this->like_x(call.result("y"))),
        last_state(this->like_state_if_wanted(call, "state")) {}

  void find_carries(const Call& call) const { totals_to_carries(call, this->checkpoints); }

  JAXOPS_DEVICE void run(Shared& scan) const {
    const Place place(tiling);
    const typename Base::Steps steps(*this, place);
    const bool is_last = place.is_active && steps.count <= K && (steps.count || !steps.first);
    T outputs[K] = {};
    for (int64_t n = 0; n < this->states; ++n) {
      const typename Base::Track track(*this, steps, n);
      auto state = this->state_before(scan, track, n);
      if (this->finds_totals) continue;
      T c[K];
      steps.read(this->c, n, c);
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        track.advance(k, state);
        outputs[k] += state.monoid.offset * c[k];
      }
      if (is_last && last_state.is_given()) {
        last_state.store(this->at_state(place, n), state.monoid.offset);
      }
    }
    if (!this->finds_totals) steps.write(y, outputs);
  }

  Floats<T> y, last_state;
};

// Adds each of N values over a warp's lanes, in about N shuffles: at each round, a lane hands half
// of its values to another. Lane i ends with the sum of value `i % N`.
template <int N, class T>
JAXOPS_DEVICE T sum_over_lanes(const T (&values)[N], int first_lanes = N) {
  const int lane = thread_index();
  if constexpr (N == 1) {
    T sum = values[0];
    for (int away = first_lanes; away < kWarp; away *= 2) sum += shuffle(sum, lane ^ away);
    return sum;
  } else {
    struct {
      T values[N / 2];
    } kept, handed;
    const bool is_upper = lane & N / 2;
    JAXOPS_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      kept.values[i] = is_upper ? values[N / 2 + i] : values[i];
      handed.values[i] = is_upper ? values[i] : values[N / 2 + i];
    }
    handed = shuffle(handed, lane ^ N / 2);
    JAXOPS_UNROLL
    for (int i = 0; i < N / 2; ++i) kept.values[i] += handed.values[i];
    return sum_over_lanes(kept.values, first_lanes);
  }
}

// The gradients of a, b and c come out in shares, for XLA to add: atomics would add them in no
// fixed order. `da` is (outer, tiles, states, channels); `db` and `dc` are (outer, strips, states,
// time).
template <class T>
struct Backward : StateSpace<T> {
  using Base = StateSpace<T>;
  using Base::K, Base::tiling, Base::states;
  using typename Base::Map, typename Base::Input, typename Base::Steps, typename Base::Track;
  using RateSum = BlockScan<Total<Plain<T>>, kForwards>;
  struct Shared {
    typename Base::ForwardScan states;
    BlockScan<Map, kBackwards> adjoints;
    RateSum rates;
    T of_inputs[kThreads][K + 1], of_deltas[kThreads][K + 1];  // no registers are left for them
  };

  Backward(const Call& call, Workspace workspace)
      : Backward(call, Shape(call.result("dx"), 1), workspace) {}
  Backward(const Call& call, const Shape& shape, Workspace& workspace)
      : Base(call, shape, workspace),
        grad(call.operand("grad"), shape),
        state_grad(Input::if_given(call, "state_grad", this->of_state(shape))),
        dx(this->like_x(call.result("dx"))),
        ddelta(this->like_x(call.result("ddelta"))),
        dinitial(this->like_state_if_wanted(call, "dinitial")),
        da(call.result("da").as<T>({tiling.outer, tiling.tiles, states, tiling.inner})),
        db(call.result("db").as<T>({tiling.outer, tiling.strips, states, tiling.length})),
        dc(call.result("dc").as<T>({tiling.outer, tiling.strips, states, tiling.length})),
        adjoints(this->spans(workspace)) {}

  void find_carries(const Call& call) const {
    totals_to_carries(call, this->checkpoints);
    totals_to_carries(call, adjoints);
  }

  JAXOPS_DEVICE void run(Shared& shared) const {
    const Place place(tiling);
    const Steps steps(*this, place);
    T *of_inputs = shared.of_inputs[thread_index()], *of_deltas = shared.of_deltas[thread_index()];
    for (int k = 0; k < K; ++k) of_inputs[k] = of_deltas[k] = 0;
    T grads[K];
    steps.read(grad, place.column, grads);
    for (int64_t n = 0; n < states; ++n) {
      const Track track(*this, steps, n);
      T c[K];
      steps.read(this->c, n, c);
      const auto retreat = [&](int k, Span<Map>& carry) {
        const T adjoint = carry.monoid.offset + grads[k] * c[k];
        carry.monoid = {carry.monoid.exponent + track.exponent(k), track.gates[k] * adjoint};
        if (steps.restarts_at(k)) carry = Span<Map>::restart();
        return adjoint;
      };
      auto carry = Span<Map>::none();
      JAXOPS_UNROLL
      for (int k = K - 1; k >= 0; --k) retreat(k, carry);
      carry = this->scan_tile(shared.adjoints, place, adjoints, tiling.tiles - 1 - place.tile, n,
                              steps.of_state(state_grad, n), carry);
      auto state = this->state_before(shared.states, track, n);
      if (this->finds_totals) continue;

      T earlier[K], shares[K], of_rate = 0;
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        earlier[k] = state.monoid.offset;
        track.advance(k, state);
        shares[k] = grads[k] * state.monoid.offset;
      }
      add_over_channels(steps, n, shares, dc);
      JAXOPS_UNROLL
      for (int k = K - 1; k >= 0; --k) {
        const T adjoint = retreat(k, carry);
        shares[k] = adjoint * steps.inputs[k];
        of_inputs[k] += adjoint * track.b[k];
        if (steps.has_gate(k)) {
          const T of_exponent = adjoint * earlier[k] * track.gates[k];
          of_deltas[k] += of_exponent * track.rate;
          of_rate += of_exponent * steps.delta[k];
        }
      }
      add_over_channels(steps, n, shares, db);
      add_over_time(place, n, of_rate, shared.rates);
      if (place.is_active && steps.first == 0 && dinitial.is_given()) {
        dinitial.store(this->at_state(place, n), carry.monoid.offset);
      }
    }
    if (this->finds_totals) return;
    T of_x[K], of_delta[K];
    steps.read(this->x, place.column, of_delta);
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      of_delta[k] = of_delta[k] * of_inputs[k] + of_deltas[k];
      of_x[k] = of_inputs[k] * steps.delta[k];
    }
    steps.write(dx, of_x);
    steps.write(ddelta, of_delta);
  }

  // An idle lane has read only zeros, so it adds nothing.
  JAXOPS_DEVICE void add_over_channels(const Steps& steps, int64_t n, T (&shares)[K],
                                       T* sums) const {
    steps.clear_skipped(shares);
    const Place& place = steps.place;
    const T sum = sum_over_lanes(shares);
    const int64_t lane = thread_index() % kWarp, t = steps.first + lane;
    if (lane < K && t < tiling.length && place.outer < tiling.outer) {
      sums[((place.outer * tiling.strips + place.strip) * states + n) * tiling.length + t] = sum;
    }
  }

  JAXOPS_DEVICE void add_over_time(const Place& place, int64_t n, T share, RateSum& scan) const {
    auto total = RateSum::Steps::none();
    scan.before(place, {{{share}}, false}, total);
    if (place.is_active && RateSum::keeps_carry(place)) {
      const int64_t row = (place.outer * tiling.tiles + place.tile) * states + n;
      da[row * tiling.inner + place.column] = total.monoid.sum.value();
    }
  }

  Input grad, state_grad;
  Floats<T> dx, ddelta, dinitial;
  T *da, *db, *dc;
  TileSpans<Map> adjoints;  // from the last tile to the first
};

template <template <class> class Pass>
void kernel(const Call& call) {
  call.has_array_of(Dtype::kFloat64) ? run_pass(call, Pass<double>(call, Workspace(call)))
                                     : run_pass(call, Pass<float>(call, Workspace(call)));
}

const Registration kKernels{
    {"cuda_selective_scan", kernel<Forward>},
    {"cuda_selective_scan_bp", kernel<Backward>},
};

}  // namespace
}  // namespace jaxops::gpu
