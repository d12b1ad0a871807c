// A thread's steps of a scan, in registers and in plain floats.
//
// Each function says whether it can vouch for what it gives. If not, that thread alone takes those
// steps again, by the rule in `monoids.h`. A step's inputs are `x[i][k]`, and then its `grad`.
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

  JAXOPS_DEVICE bool total(const OwnSteps* x, Starts starts, Monoid& total) const {
    total = Monoid::none();
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) total = R::advance(starts.at(k) ? Monoid::none() : total, &x[0][k]);
    return true;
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

  JAXOPS_DEVICE bool total(const OwnSteps* x, Starts starts, Monoid& total) {
    float gain = kGainUp, offset = 0;
    growth_ = 1;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      growth_ *= std::fmax(1.0f, std::fabs(x[0][k]));
      gain = (starts.at(k) ? kGainUp : gain) * x[0][k];
      offset = step(x, k, starts.at(k) ? 0 : offset);
    }
    gain_ = Number::of_normal(gain, -kGainPower);
    is_gain_sure_ = is_sure(gain, [&] {
      bool is_zero = false;
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) is_zero = (is_zero & !starts.at(k)) | (x[0][k] == 0);
      return is_zero;
    });
    if constexpr (kIsProduct) {
      total = {gain_};
      return is_gain_sure_;
    } else {
      total = {gain_, Number::of_normal(offset, -kPower)};
      return is_gain_sure_ & is_sure(offset, [&] {
               bool is_zero = true;
               JAXOPS_UNROLL
               for (int k = 0; k < K; ++k) {
                 is_zero = (is_zero | starts.at(k) | (x[0][k] == 0)) & (x[1][k] == 0);
               }
               return is_zero;
             });
    }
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

  JAXOPS_DEVICE bool carry_total(const OwnSteps* x, Starts starts, bool exclusive, Monoid,
                                 Carry& total) const {
    const OwnSteps& grad = x[R::kInputs];
    float later = 0;
    JAXOPS_UNROLL
    for (int k = K - 1; k >= 0; --k) retreat(x, k, starts, exclusive, later);
    total = {gain_, Number::of_normal(later, -kPower)};  // a run that ends here needs no gain
    return is_gain_sure_ & is_sure(later, [&] {
             const bool is_exclusive = kIsProduct && exclusive;
             bool is_zero = true;
             JAXOPS_UNROLL
             for (int k = K - 1; k >= 0; --k) {
               const bool is_cut = (x[0][k] == 0) & (!is_exclusive | (grad[k] == 0));
               is_zero = ((is_zero | starts.after(k)) & (grad[k] == 0)) | is_cut;
             }
             return is_zero;
           });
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
  // above what underflow can lose, or is a true zero.
  template <class IsTrueZero>
  JAXOPS_DEVICE bool is_sure(float total, IsTrueZero is_true_zero) const {
    if (total == 0) return is_true_zero();
    return std::fabs(total) >= 0x1p-120f * growth_ && std::fabs(total) < kInfinity<float>;
  }

  float growth_;
  Number gain_;
  bool is_gain_sure_;
};

// Its gradient holds the sum of `grad / total` in units of the running peak. That only ever falls
// on its way back, so an underflow does no harm.
template <class R>
class QuickLogSumExp : public QuickByRule<R> {
 public:
  using Monoid = typename R::Monoid;
  using Carry = typename R::Carry;

  // What passes between threads is weighed against one peak. Rescaled at each step, its roundings
  // would compound where the data keeps rising.
  JAXOPS_DEVICE bool total(const OwnSteps* x, Starts starts, Monoid& total) const {
    const auto of_last_run = [&](int k) {
      return (starts.bits & 0xffff) >> k > 1 ? R::padding(0) : x[0][k];
    };
    total = Monoid::none();
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) total.peak = std::fmax(total.peak, of_last_run(k));
    float below = 0;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const float share = quick_exp2((of_last_run(k) - total.peak) * kExpUnits<float>);
      const bool ties = of_last_run(k) == total.peak;
      total.rest += ties, below += ties ? 0 : share;
    }
    total.rest += below;
    return true;
  }

  JAXOPS_DEVICE bool carry_total(const OwnSteps* x, Starts starts, bool exclusive, Monoid state,
                                 Carry& total) {
    const float first_peak = state.peak;
    OwnSteps shares;  // of the step in the peak, or if negative, of the last peak in the step
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const Monoid before = starts.at(k) ? Monoid::none() : state;
      state = R::advance(before, &x[0][k]);
      const float share = R::share_between(before.peak, x[0][k]);
      const float sum = (exclusive ? before : state).rest + 1;
      shares[k] = x[0][k] > before.peak ? -share : share;
      own_[k] = sum == 0 ? 0 : x[1][k] * quick_reciprocal(sum);
    }
    float later = 0;
    JAXOPS_UNROLL
    for (int k = K - 1; k >= 0; --k) {
      const bool rises = reinterpret<int32_t>(shares[k]) < 0;
      const float adjoint = (starts.after(k) ? 0 : later) + (exclusive ? 0 : own_[k]);
      const float part = adjoint * std::fabs(shares[k]);
      later = (rises ? part : adjoint) + (exclusive ? own_[k] : 0);
      own_[k] = rises ? adjoint : part;
    }
    total = {first_peak, R::Number::of(later)};
    return std::fabs(later) < kInfinity<float>;
  }

  JAXOPS_DEVICE bool gradients(const OwnSteps* x, Starts starts, bool, Monoid, Carry carry,
                               OwnSteps* gradients) const {
    const float later = carry.sum.value();
    float peak = 0;
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const float with_later = std::fma(later, R::share_between(x[0][k], carry.lowest), own_[k]);
      gradients[0][k] = starts.bits >> k > 1 ? own_[k] : with_later;
      peak = larger(peak, std::fabs(gradients[0][k]));
    }
    return peak < kInfinity<float>;
  }

 private:
  static constexpr int K = kSteps<float>;
  OwnSteps own_;  // what this thread's results add to its gradients
};

// float64 has no quick pass.
template <class R>
struct Quick {};
template <>
struct Quick<RunningSum<float>> : QuickByRule<RunningSum<float>> {};
template <>
struct Quick<RunningProduct<float>> : QuickAffine<RunningProduct<float>> {};
template <>
struct Quick<Recurrence<float>> : QuickAffine<Recurrence<float>> {};
template <>
struct Quick<RunningLogSumExp<float>> : QuickLogSumExp<RunningLogSumExp<float>> {};

}  // namespace jaxops::gpu
