// A thread's steps of a scan, in registers and in plain floats.
//
// A function that cannot vouch for what it finds says so, or asks for it `with_care`. That thread
// alone then takes those steps again, by the rule in `monoids.h`. A step's inputs are `x[i][k]`,
// and then its `grad`.
#pragma once

#include "cuda/monoids.h"

namespace jaxops::gpu {

// Bit k says that a run starts at a thread's step k. The next thread's first step counts too.
struct Starts {
  JAXOPS_DEVICE bool at(int k) const { return bits >> k & 1; }
  JAXOPS_DEVICE bool after(int k) const { return at(k + 1); }
  uint32_t bits;
};

using OwnSteps = float[kSteps<float>];

// For a rule whose own arithmetic is quick, and has all the range that it needs.
template <class R>
struct QuickByRule {
  using Monoid = typename R::Monoid;
  static constexpr int K = kSteps<float>;

  template <class WithCare>
  JAXOPS_DEVICE Monoid total(const OwnSteps* x, Starts starts, WithCare) const {
    Monoid total = Monoid::none();
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) total = R::advance(starts.at(k) ? Monoid::none() : total, &x[0][k]);
    return total;
  }

  JAXOPS_DEVICE bool values(const OwnSteps* x, Starts starts, bool exclusive, Monoid state,
                            OwnSteps& values) const {
    const auto walk = [&](bool shows_before) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        const Monoid before = starts.at(k) ? Monoid::none() : state;
        state = R::advance(before, &x[0][k]);
        values[k] = R::value(shows_before ? before : state);
      }
    };
    exclusive ? walk(true) : walk(false);
    return true;
  }
};

// h = a * h + b, or a running product, which has no b and starts from 1.
//
// An overflow or a NaN shows in the result. An underflow loses at most 2^-150, which later gates
// can raise by no more than `growth`, the product of those above 1. So states are scaled up by
// 2^32, and while the growth is less than that, what is lost lies below the range of floats.
template <class R>
class QuickAffine {
 public:
  using Monoid = typename R::Monoid;
  using Carry = typename R::Carry;

  template <class WithCare>
  JAXOPS_DEVICE Monoid total(const OwnSteps* x, Starts starts, WithCare with_care) {
    float gain = kGainUp, offset = 0;
    growth_ = 1;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      growth_ *= std::fmax(1.0f, std::fabs(x[0][k]));
      gain = (starts.at(k) ? kGainUp : gain) * x[0][k];
      offset = step(x, k, starts.at(k) ? 0 : offset);
    }
    gain_ = Number::of_normal(gain, -kGainPower);
    is_gain_sure_ = is_sure(gain);
    Monoid total = {gain_};
    if constexpr (!kIsProduct) total.offset = Number::of_normal(offset, -kPower);
    if (is_gain_sure_ & (kIsProduct | is_sure(offset))) return total;

    // Whether any of the steps comes at or after the last cut.
    const auto reaches = [](uint32_t steps, uint32_t cuts) { return steps > (cuts & ~steps); };
    const uint32_t restarts = uint16_t(starts.bits), closed = zeros_of(x[0]);
    is_gain_sure_ |= gain == 0 && reaches(closed, restarts);
    const uint32_t inputs = uint16_t(~zeros_of(x[R::kInputs - 1], kUp));
    const bool is_offset_sure =
        kIsProduct || is_sure(offset) || (offset == 0 && !reaches(inputs, restarts | closed));
    return is_gain_sure_ && is_offset_sure ? total : with_care();
  }

  JAXOPS_DEVICE bool values(const OwnSteps* x, Starts starts, bool exclusive, Monoid state,
                            OwnSteps& values) const {
    float h = scaled(state), peak = 0;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const float before = starts.at(k) ? kStart : h;
      h = step(x, k, before);
      if (starts.after(k) || k + 1 == K)
        peak = larger(peak, std::fabs(h));  // within a run, inf lasts
      values[k] = (kIsProduct && exclusive ? before : h) * kDown;
    }
    return growth_ < kUp && peak < kInfinity<float>;
  }

  template <class WithCare>
  JAXOPS_DEVICE Carry carry_total(const OwnSteps* x, Starts starts, bool exclusive, Monoid,
                                  WithCare with_care) const {
    float later = 0;
    JAXOPS_UNROLL
    for (int k = K - 1; k >= 0; --k) retreat(x, k, starts, exclusive, later);
    const Carry total = {gain_,
                         Number::of_normal(later, -kPower)};  // a run that ends here needs no gain
    if (is_gain_sure_ & is_sure(later)) return total;

    const uint32_t cuts = (starts.bits & ~1) | zeros_of(x[0]) << (kIsProduct && exclusive);
    const bool is_zero = uint16_t(~zeros_of(x[R::kInputs]) & ~cuts & (cuts - 1)) == 0;
    return is_gain_sure_ && later == 0 && is_zero ? total : with_care();
  }

  // What one factor of a gate's gradient has lost is multiplied by the other, so that counts as
  // growth too.
  JAXOPS_DEVICE bool gradients(const OwnSteps* x, Starts starts, bool exclusive, Monoid state,
                               Carry carry, OwnSteps* gradients) const {
    float h = scaled(state), later = carry.offset.shifted(kPower).value(), peak = kUp;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      gradients[0][k] = h = starts.at(k) ? kStart : h;
      peak = larger(peak, std::fabs(h));
      h = step(x, k, h);
    }
    JAXOPS_UNROLL
    for (int k = K - 1; k >= 0; --k) {
      const float adjoint = retreat(x, k, starts, exclusive, later);
      peak = larger(peak, std::fabs(adjoint));
      gradients[0][k] = gradients[0][k] * adjoint * (kDown * kDown);
      if constexpr (!kIsProduct) gradients[1][k] = adjoint * kDown;
    }
    return peak * growth_ < kUp * kUp;
  }

 private:
  using Number = typename R::Number;
  static constexpr int K = kSteps<float>, kPower = 32, kGainPower = 90;
  static constexpr bool kIsProduct = R::kInputs == 1;
  static constexpr float kUp = 0x1p32f, kDown = 0x1p-32f, kGainUp = 0x1p90f;
  static constexpr float kStart = kIsProduct ? kUp : 0;

  JAXOPS_DEVICE static float scaled(Monoid state) {
    if constexpr (kIsProduct) {
      return state.product.shifted(kPower).value();
    } else {
      return state.offset.shifted(kPower).value();
    }
  }
  JAXOPS_DEVICE static float step(const OwnSteps* x, int k, float h) {
    return kIsProduct ? x[0][k] * h : std::fma(x[0][k], h, x[R::kInputs - 1][k] * kUp);
  }
  // A bit for each. Inputs are tested at the `scale` at which they are held.
  JAXOPS_DEVICE static uint32_t zeros_of(const OwnSteps& steps, float scale = 1) {
    uint32_t zeros = 0;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) zeros |= (steps[k] * scale == 0) << k;
    return zeros;
  }
  // Returns the gradient of the state after step k.
  JAXOPS_DEVICE static float retreat(const OwnSteps* x, int k, Starts starts, bool exclusive,
                                     float& later) {
    const float grad = x[R::kInputs][k], kept = starts.after(k) ? 0 : later;
    if (kIsProduct && exclusive) {
      later = std::fma(x[0][k], kept, grad * kUp);
      return kept;
    }
    const float adjoint = std::fma(grad, kUp, kept);
    later = x[0][k] * adjoint;
    return adjoint;
  }

  // A total must keep all its digits, since any later thread's gates may raise it. So it is far
  // above what underflow can lose, unless the inputs show it to be a true zero.
  JAXOPS_DEVICE bool is_sure(float total) const {
    return (std::fabs(total) >= 0x1p-120f * growth_) & (std::fabs(total) < kInfinity<float>);
  }

  float growth_;
  Number gain_;
  bool is_gain_sure_;
};

// Its gradient holds the sum of `grad / total` in units of the running peak. That only ever falls
// on its way back, so an underflow does no harm.
//
// Early in a run, each step may bring a new peak. Once what came before outweighs a thread's own
// peak, its run is *settled*, and all of its steps are weighed against one.
template <class R>
class QuickLogSumExp : QuickByRule<R> {
 public:
  using Monoid = typename R::Monoid;
  using Carry = typename R::Carry;

  // What passes between threads is weighed against one peak. Rescaled at each step, its roundings
  // would compound where the data keeps rising.
  template <class WithCare>
  JAXOPS_DEVICE Monoid total(const OwnSteps* x, Starts starts, WithCare) {
    const auto of_last_run = [&](int k) {
      return (starts.bits & 0xffff) >> k > 1 ? R::padding(0) : x[0][k];
    };
    peak_ = Monoid::none().peak;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) peak_ = std::fmax(peak_, of_last_run(k));
    float sums[2] = {};
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      shares_[k] = quick_exp2((of_last_run(k) - peak_) * kExpUnits<float>);
      sums[k % 2] = k < 2 ? shares_[k] : sums[k % 2] + shares_[k];
    }
    if (sums[0] + sums[1] >= kOutweighs) return {peak_, sums[0] + sums[1] - 1};

    float ties = -1, below = 0;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) of_last_run(k) == peak_ ? ties += 1 : below += shares_[k];
    return {peak_, ties + below};
  }

  JAXOPS_DEVICE bool values(const OwnSteps* x, Starts starts, bool exclusive, Monoid state,
                            OwnSteps& values) const {
    Settling run(state, peak_, starts);
    if (!run.is_settled) return QuickByRule<R>::values(x, starts, exclusive, state, values);
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const float sum = run.sum_with(shares_[k], exclusive);
      values[k] = std::fma(quick_log2(sum), 1 / kExpUnits<float>, run.peak);
    }
    return true;
  }

  template <class WithCare>
  JAXOPS_DEVICE Carry carry_total(const OwnSteps* x, Starts starts, bool exclusive, Monoid state,
                                  WithCare with_care) {
    const Settling run(state, peak_, starts);
    const float later =
        run.is_settled ? retreat_settled(x, exclusive, run) : retreat(x, starts, exclusive, state);
    if (!(std::fabs(later) < kInfinity<float>)) return with_care();
    return {run.is_settled ? run.peak : state.peak, R::Number::of(later)};
  }

  JAXOPS_DEVICE bool gradients(const OwnSteps*, Starts starts, bool, Monoid, Carry carry,
                               OwnSteps* gradients) const {
    const float later =
        starts.at(K) ? 0 : float(carry.sum.value()) * R::share_between(peak_, carry.lowest);
    float peak = 0;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      gradients[0][k] = std::fma(later, shares_[k], own_[k]);
      peak = larger(peak, std::fabs(gradients[0][k]));
    }
    return peak < kInfinity<float>;
  }

 private:
  static constexpr int K = kSteps<float>;
  static constexpr float kOutweighs = 1.25f;  // the log of such a sum has no need of log1p

  struct Settling {
    JAXOPS_DEVICE Settling(Monoid state, float own_peak, Starts starts)
        : peak(std::fmax(state.peak, own_peak)),
          scale(quick_exp2((own_peak - peak) * kExpUnits<float>)),
          sum((state.rest + 1) * quick_exp2((state.peak - peak) * kExpUnits<float>)),
          is_settled(sum >= kOutweighs && uint16_t(starts.bits) == 0) {}

    // Takes a step, and returns the sum that its result shows.
    JAXOPS_DEVICE float sum_with(float share, bool exclusive) {
      const float before = sum;
      sum = std::fma(share, scale, sum);
      return exclusive ? before : sum;
    }

    float peak, scale, sum;  // the scale is that of the thread's own peak
    bool is_settled;
  };

  // These two return what the thread's results add to the gradients of all earlier steps.
  JAXOPS_DEVICE float retreat_settled(const OwnSteps* x, bool exclusive, Settling run) {
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) own_[k] = quick_reciprocal(run.sum_with(shares_[k], exclusive));
    float later = 0;
    JAXOPS_UNROLL
    for (int k = K - 1; k >= 0; --k) {
      const float with_own = std::fma(x[1][k], own_[k], later);
      own_[k] = (exclusive ? later : with_own) * (shares_[k] * run.scale);
      later = with_own;
    }
    return later;
  }
  JAXOPS_DEVICE float retreat(const OwnSteps* x, Starts starts, bool exclusive, Monoid state) {
    OwnSteps shares;  // of the step in the peak, or if negative, of the last peak in the step
    float peak = state.peak, sum = state.rest + 1;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      if (starts.at(k)) peak = Monoid::none().peak;
      const float fall = (peak - x[0][k]) * kExpUnits<float>;
      shares[k] = std::copysign(quick_exp2(-std::fabs(fall)), fall);
      peak = std::fmax(peak, x[0][k]);
    }
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const float before = starts.at(k) ? 0 : sum;
      sum = std::signbit(shares[k]) ? std::fma(before, -shares[k], 1.0f) : before + shares[k];
      const float shown = exclusive ? before : sum;
      own_[k] = quick_reciprocal(shown == 0 ? kInfinity<float> : shown);
    }
    float later = 0;
    JAXOPS_UNROLL
    for (int k = K - 1; k >= 0; --k) {
      const bool rises = std::signbit(shares[k]);
      const float own = x[1][k] * own_[k];
      const float adjoint = (starts.after(k) ? 0 : later) + (exclusive ? 0 : own);
      const float part = adjoint * std::fabs(shares[k]);
      later = (rises ? part : adjoint) + (exclusive ? own : 0);
      own_[k] = rises ? adjoint : part;
    }
    return later;
  }

  float peak_;       // of the thread's last run
  OwnSteps shares_;  // of its steps in that
  OwnSteps own_;     // what this thread's results add to its gradients
};

// float64 has no quick pass.
template <class R>
struct Quick {
  template <class Steps, class WithCare>
  JAXOPS_DEVICE auto total(const Steps*, Starts, WithCare with_care) const {
    return with_care();
  }
  template <class Steps, class WithCare>
  JAXOPS_DEVICE auto carry_total(const Steps*, Starts, bool, typename R::Monoid,
                                 WithCare with_care) const {
    return with_care();
  }
};
template <>
struct Quick<RunningSum<float>> : QuickByRule<RunningSum<float>> {};
template <>
struct Quick<RunningProduct<float>> : QuickAffine<RunningProduct<float>> {};
template <>
struct Quick<Recurrence<float>> : QuickAffine<Recurrence<float>> {};
template <>
struct Quick<RunningLogSumExp<float>> : QuickLogSumExp<RunningLogSumExp<float>> {};

}  // namespace jaxops::gpu
