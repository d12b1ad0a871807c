// The reducers of logsumexp and the softmaxes.
#pragma once

#include "rules/reducers.h"

namespace jaxops {

// x - peak for x <= peak, and 0 where both are +inf. The peak must not be -inf.
template <class X>
JAXOPS_INLINE X gap_below(const X& x, const X& peak) {
  return zero_unless(x != peak, x - peak);
}

constexpr int kExpRun = 32;  // this many terms are summed in the data's own type

// The sum of exp(x - peak), less the 1 of the peak so that log1p can keep what is far below it.
template <class M>
struct ShiftedSum {
  JAXOPS_USING_MATH;
  // A finite start makes -inf weigh nothing, with no test for it.
  static constexpr T kLowest = std::numeric_limits<T>::lowest();

  X peak;
  D rest;
  auto fields() { return std::tie(peak, rest); }

  static ShiftedSum empty() { return {kLowest, -1}; }

  // A rising peak scales the sum at every step, so a rounded decay's error would compound.
  struct Step {
    Fraction<T, M::N> decay;  // of the sum so far
    X weight;                 // of the new element
  };
  Step add(const X& x) {
    const auto share = exp_as_fraction(negative_abs(gap_below(x, peak)));
    const auto leads = x > peak;
    const auto decay = share.or_one_unless(leads);
    rest = rest * decay.in_doubles() + convert<double>(share.rounded());
    peak = max(x, peak);
    return {decay, select(leads, 1, share.rounded())};
  }
  // Finds the peak of a run first, so that each element costs little more than its exp.
  template <class Load>
  void add_run(int count, Load load) {
    X run[kExpRun], top = peak, below = 0;
    Count ties = 0;
    for (int i = 0; i < count; ++i) top = max(run[i] = load(i), top);
    for (int i = 0; i < count; ++i) {
      const auto is_below = run[i] != top;
      below = below + zero_unless(is_below, flushed_exp(run[i] - top));
      ties = ties - ~is_below;
    }
    const X old_peak = zero_unless(top > peak, X(1));  // it joins the rest, and a tie leaves it
    const D decay = exp_as_fraction(gap_below(peak, top)).in_doubles();
    rest = (rest + convert<double>(old_peak)) * decay +
           convert<double>(M::template counted<T>(ties) - old_peak + below);
    peak = top;
  }
  void merge(const ShiftedSum& other) {
    const D share = exp_as_fraction(negative_abs(gap_below(other.peak, peak))).in_doubles();
    const auto leads = convert<double>(other.peak) > convert<double>(peak);
    rest = select(leads, other.rest, rest) + (select(leads, rest, other.rest) + 1) * share;
    peak = max(other.peak, peak);
  }
  auto is_empty() const { return convert<T>(rest) == -1; }
  X log_of_sum() const { return log1p(convert<T>(rest)); }
  X value() const { return select(is_empty(), -kInfinity<T>, peak + log_of_sum()); }
};

template <class M>
struct LogSumExp : Reducer<M> {
  JAXOPS_USING_MATH;
  JAXOPS_NAMED(GroupResults, value, peak, rest);
  static constexpr int kRun = kExpRun;
  static constexpr ColumnFold kColumnFold = kGathered;
  using State = ShiftedSum<M>;
  State start() const { return State::empty(); }
  void add(State& state, const Data<X>& element) const { state.add(element.x); }
  template <class Load>
  void add_run(State& state, int count, Load load) const {
    state.add_run(count, load);
  }
  void merge(State& state, const State& other) const { state.merge(other); }
  Nothing finish(const State& state, Nothing, GroupResults& results) const {
    results.value = state.value();
    results.peak = select(state.is_empty(), -kInfinity<T>, state.peak);
    results.rest = max(0, convert<T>(state.rest));
    return {};
  }
};

// A moderate peak needs no shift until the end, so one loop finds both it and the sum.
template <class M>
struct UnshiftedLogSumExp : Reducer<M> {
  JAXOPS_USING_MATH;
  using GroupResults = typename LogSumExp<M>::GroupResults;
  static constexpr int kRun = kExpRun, kHazards = FE_OVERFLOW;
  struct State {
    X peak;
    D sum;
    auto fields() { return std::tie(peak, sum); }
  };
  State start() const { return {ShiftedSum<M>::kLowest, 0}; }
  template <class Load>
  void add_run(State& state, int count, Load load) const {
    X peak = state.peak, sum = 0;
    for (int i = 0; i < count; ++i) {
      const X x = load(i);
      peak = max(x, peak);
      sum = sum + flushed_exp(x);
    }
    state = {peak, state.sum + convert<double>(sum)};
  }
  void merge(State& state, const State& other) const {
    state = {max(other.peak, state.peak), state.sum + other.sum};
  }
  Nothing finish(const State& state, Nothing, GroupResults& results) const {
    const D own_term = convert<double>(flushed_exp(state.peak));
    const ShiftedSum<M> shifted{state.peak, max(0, state.sum / own_term - 1)};
    // Taking 1 away has cost the digits that a result near zero would need.
    const auto is_near_zero = (abs(state.peak) < 1) & (convert<T>(shifted.rest) < T(0.5));
    raise_overflow_if(is_near_zero | (state.peak < -40) | (state.peak > 64));
    return LogSumExp<M>().finish(shifted, Nothing(), results);
  }
};

template <class M>
struct SliceLogSumExp : std::conditional_t<M::kCareful, LogSumExp<M>, UnshiftedLogSumExp<M>> {};

template <class M>
struct LogSumExpBp : Reducer<M> {
  JAXOPS_USING_MATH;
  JAXOPS_NAMED(GroupInputs, grad, peak, rest);
  struct Coefficients {
    X peak, factor;
    auto fields() { return std::tie(peak, factor); }
  };
  Coefficients finish(Nothing, const GroupInputs& group, Nothing) const {
    return {max(ShiftedSum<M>::kLowest, group.peak), group.grad / (group.rest + 1)};
  }
  X map(const Coefficients& coefficients, const Data<X>& element) const {
    // `min` takes the NaN of inf - inf to zero. A NaN in the data is in the factor too.
    return flushed_exp(min(element.x - coefficients.peak, 0)) * coefficients.factor;
  }
};

// It writes only the segments that UnshiftedSoftmax has left.
template <class M>
struct ShiftedSoftmax : LogSumExp<M> {
  JAXOPS_USING_MATH;
  using GroupResults = Nothing;
  static constexpr std::string_view kOutput = "value";
  static constexpr bool kFillsDropped = false, kIsRare = true;
  using Coefficients = typename LogSumExpBp<M>::Coefficients;
  Coefficients finish(const ShiftedSum<M>& state, Nothing, Nothing) const {
    return {state.peak, convert<T>(inverse_or_zero(state.rest + 1))};
  }
  X map(const Coefficients& coefficients, const Data<X>& element) const {
    return LogSumExpBp<M>().map(coefficients, element);
  }
};

// A segment with a moderate peak needs no shift, which leaves a plain sum. A masked score, however
// low, weighs nothing beside it. Any other segment is marked.
template <class M>
struct UnshiftedSoftmax : Sum<M> {
  JAXOPS_USING_MATH;
  using GroupResults = Nothing;
  static constexpr std::string_view kOutput = "value";
  static constexpr int kHazards = kNoHazards;
  static constexpr bool kMarksRows = true;
  static constexpr ColumnFold kColumnFold = kMerged;
  using Coefficients = X;
  // Scaled up, a sum is large enough to flush the lowest term, though its peak is well below zero.
  static X term(const X& x) { return clamped_exp<kExponentBias<T> / 3>(x); }
  void add(Number& sum, const Data<X>& element) const { sum = sum + M::up(term(element.x)); }
  Coefficients finish(const Number& total, Nothing, Nothing) const {
    const X sum = M::down(total);
    return zero_unless(~((sum < 4) | (sum > std::numeric_limits<T>::max() / 4)), sum);
  }
  auto needs_care(const Coefficients& sum, const Data<X>&) const { return sum == 0; }
  // A product with the inverse would not give exactly 1 for a lone row.
  X map(const Coefficients& sum, const Data<X>& element) const { return term(element.x) / sum; }
};

// The backward rules of the softmaxes read the forward rule's result.
template <class X>
JAXOPS_NAMED(ValueAndGrad, value, grad);

// p * (grad - mean), where the mean of `grad` is weighted by p. For a row that has nearly all the
// weight, that difference cancels, so its segment is marked.
template <class M>
struct SoftmaxBp : Sum<M> {
  JAXOPS_USING_MATH;
  using Elements = ValueAndGrad<X>;
  using GroupResults = Nothing;
  static constexpr int kHazards = kNoHazards;
  static constexpr bool kMarksRows = true;
  static constexpr ColumnFold kColumnFold = kMerged;
  using Coefficients = X;  // half the mean, so that no difference overflows
  void add(Number& sum, const Elements& element) const {
    sum = sum + M::up(element.value * element.grad);
  }
  Coefficients finish(const Number& sum, Nothing, Nothing) const { return M::down(sum * 0.5); }
  auto needs_care(const Coefficients&, const Elements& element) const {
    return element.value > T(15) / 16;
  }
  X map(const Coefficients& half_mean, const Elements& element) const {
    return (element.value + element.value) * (element.grad * T(0.5) - half_mean);
  }
};

// For the segments that SoftmaxBp has left: the mean is an offset from the dominant row's `grad`.
template <class M>
struct PivotedSoftmaxBp : Reducer<M> {
  JAXOPS_USING_MATH;
  static constexpr bool kFillsDropped = false, kIsRare = true;
  using Elements = ValueAndGrad<X>;
  struct State {
    D weighted_grads, weights;  // of the other rows
    X pivot;
  };
  struct Coefficients {
    X half_pivot, half_offset;
    auto fields() { return std::tie(half_pivot, half_offset); }
  };
  State start() const { return {0, 0, 0}; }
  void add(State& state, const Elements& element) const {
    const auto dominates = element.value > T(0.75);
    const X weight = zero_unless(~dominates, element.value);
    merge(state, {convert<double>(weight * element.grad), convert<double>(weight),
                  zero_unless(dominates, element.grad)});
  }
  void merge(State& state, const State& other) const {
    state = {state.weighted_grads + other.weighted_grads, state.weights + other.weights,
             state.pivot + other.pivot};
  }
  Coefficients finish(const State& state, Nothing, Nothing) const {
    const D offset = state.weighted_grads - convert<double>(state.pivot) * state.weights;
    return {state.pivot * T(0.5), convert<T>(offset * 0.5)};
  }
  X map(const Coefficients& c, const Elements& element) const {
    return (element.value + element.value) * (element.grad * T(0.5) - c.half_pivot - c.half_offset);
  }
};

template <class M>
struct LogSoftmax : LogSumExp<M> {
  JAXOPS_USING_MATH;
  using GroupResults = Nothing;
  static constexpr std::string_view kOutput = "value";
  static constexpr T kDropped = -kInfinity<T>;
  struct Coefficients {
    X peak, log_of_sum;
    auto fields() { return std::tie(peak, log_of_sum); }
  };
  Coefficients finish(const ShiftedSum<M>& state, Nothing, Nothing) const {
    return {state.peak, zero_unless(~state.is_empty(), state.log_of_sum())};
  }
  X map(const Coefficients& coefficients, const Data<X>& element) const {
    return gap_below(element.x, coefficients.peak) - coefficients.log_of_sum;
  }
};

// grad - p * sum(grad). Where p is near 1, its whole cancels exactly, and its part remains.
template <class M>
struct LogSoftmaxBp : Reducer<M> {
  JAXOPS_USING_MATH;
  using Elements = ValueAndGrad<X>;
  static constexpr int kHazards = Sum<M>::kHazards;
  struct State {
    Number grads;
    Count has_weight;  // a mask: not all of the group is -inf
    auto fields() { return std::tie(grads, has_weight); }
  };
  using Coefficients = State;
  State start() const { return {0.0, 0}; }
  void add(State& state, const Elements& element) const {
    merge(state, {M::up(element.grad), element.value != -kInfinity<T>});
  }
  void merge(State& state, const State& other) const {
    state = {state.grads + other.grads, state.has_weight | other.has_weight};
  }
  Coefficients finish(const State& state, Nothing, Nothing) const { return state; }
  X map(const Coefficients& c, const Elements& element) const {
    const auto p = exp_as_fraction(element.value);
    const Number dx = M::up(element.grad) - c.grads * M::up(p.whole) - c.grads * M::up(p.part);
    return zero_unless(c.has_weight, M::down(dx));
  }
};

}  // namespace jaxops
