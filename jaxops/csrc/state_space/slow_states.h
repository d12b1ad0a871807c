// Keeps a float32 state from drifting over a long sequence.
//
// A state that is slow to decay keeps the rounding of thousands of gates and sums. For those alone,
// a chunk's change is worked out again, apart from the state, and added with nothing rounded away.
#pragma once

#include "runtime/scratch.h"
#include "state_space/problem.h"

namespace jaxops {

template <class T>
class SlowStates {
 public:
  using X = Lanes<T, kLanes>;

  SlowStates(int64_t length, int64_t states)
      : can_drift_(sizeof(T) == 4 && length > kLongestWithoutDrift),
        states_(states),
        rates_(can_drift_ * kStripVectors * states),
        remainders_(can_drift_ * kStripVectors * states),
        ends_(can_drift_ * states) {}

  bool can_drift() const { return can_drift_; }

  // Before each pass over a strip. `a` has a row of states for each vector.
  void start(const X* a, const ChannelStrip& strip) {
    a_ = a;
    for (int64_t i = 0; can_drift_ && i < strip.vectors() * states_; ++i) {
      const int64_t channels = strip.width - i / states_ * kLanes;
      const auto is_channel = X::generate([&](int lane) { return lane < channels; }) != 0;
      const X rate = abs(a[i]) * select(a[i] > 0, 1 / kSlowGrowth, X(1 / kSlowDecay));
      rates_[i] = select(is_channel, rate, X(kInfinity<T>));
      remainders_[i] = 0;
    }
  }

  // Finds where the slow states `h` of vector `v` will end, from the chunk's steps in the order of
  // the pass. Step t adds `inputs[t] * factors[t][n]` to state n, and backward it does so first.
  template <bool kBackward>
  JAXOPS_LOOP void foresee(int64_t v, const X* h, int steps, const StepKind* kinds,
                           const ChannelTile<T>& delta, const ChannelTile<T>& inputs,
                           const T* factors) {
    X span = 0;
    for (int t = 0; t < steps; ++t) {
      if (kinds[t] == kRestarts) span = kInfinity<T>;
      if (kinds[t] == kContinues) span = span + abs(delta.rows[t][v]);
    }
    count_ = 0;
    for (int64_t n = 0; n < states_; ++n) {
      const auto is_slow = rates_[v * states_ + n] * span < 1;
      X& remainder = remainders_[v * states_ + n];
      X change = std::exchange(remainder, 0);
      if (!any(is_slow)) continue;
      for (int i = 0; i < steps; ++i) {
        const int t = kBackward ? steps - 1 - i : i;
        if (kinds[t] == kSkipped) continue;
        const X step = delta.rows[t][v], exponent = step * a_[v * states_ + n];
        const X growth =  // the gate, less 1
            exponent * polynomial<4>(exponent, [](int k) { return T(inverse_factorial(k + 1)); });
        const X added = inputs.rows[t][v] * factors[t * states_ + n];
        const X own = kBackward ? added + growth * (h[n] + added) : added * step + growth * h[n];
        change = change * (growth + 1) + own;
      }
      const X end = h[n] + change;
      const auto is_kept = is_slow & (abs(end) < kInfinity<T>);
      remainder = zero_unless(is_kept, change - (end - h[n]));
      ends_[count_++] = {end, is_kept, n};
    }
  }

  // After the chunk's plain pass.
  JAXOPS_LOOP void correct(X* h) const {
    for (int64_t i = 0; i < count_; ++i) {
      const End& end = ends_[i];
      h[end.state] = select(end.is_kept, end.value, h[end.state]);
    }
  }

 private:
  // Each step may be off by 1e-7, so a state should keep no more than 2,000 of them.
  static constexpr int64_t kLongestWithoutDrift = 2048;
  // The most that the logarithm of a slow state changes in one chunk.
  static constexpr T kSlowDecay = T(kChunkSteps) / 1536, kSlowGrowth = 0.125;

  struct End {
    X value;
    typename X::Mask is_kept;
    int64_t state;
  };

  const bool can_drift_;
  const int64_t states_;
  const X* a_ = nullptr;
  const Scratch<X> rates_, remainders_;
  const Scratch<End> ends_;
  int64_t count_ = 0;  // of the ends
};

}  // namespace jaxops
