// One thread's passes of a selective scan over a strip. A vector's lanes are channels.
#pragma once

#include "state_space/problem.h"
#include "state_space/slow_states.h"

namespace jaxops {

template <class M>
class ForwardSweeps {
 public:
  using T = typename M::T;
  using X = typename M::X;

  explicit ForwardSweeps(const StateSpaceProblem<M>& problem)
      : problem_(problem),
        states_(problem.states),
        a_(kStripVectors * states_),
        b_(kChunkSteps * states_),
        c_(kChunkSteps * states_),
        h_(kStripVectors * states_),
        slow_(problem.length, states_) {}

  void run(const ChannelStrip& strip) {
    const auto& p = problem_;
    const auto y = p.output("y", {p.sequences, p.length, p.channels});
    start(strip);
    for (int64_t begin = 0; begin < p.length; begin += kChunkSteps) {
      read_chunk(begin, kChunkSteps);
      for (int64_t v = 0; v < strip.vectors(); ++v) advance_state<Keeps::kOutputs>(v);
      y_.write(y + p.at_step(strip, begin), p.channels, steps_, strip.width);
    }
    if (p.call.has_result("state")) write_states(h_.data(), "state");
  }

 protected:
  enum class Keeps { kNothing, kOutputs, kDecays };
  struct Decay {
    X gate, state;  // the state before a step, times that step's gate
  };

  void start(const ChannelStrip& strip) {
    strip_ = strip;
    const ChannelStrip shared{strip.sequence / problem_.batch, strip.first, strip.width};
    read_by_state(problem_.a + problem_.at_state(shared), strip.width, states_, a_.data());
    read_states_or_zeros("initial", h_.data());
    slow_.start(a_.data(), strip);
  }
  void read_states_or_zeros(std::string_view name, X* to) const {
    const auto& p = problem_;
    if (!p.call.has_operand(name)) return void(std::fill_n(to, strip_.vectors() * states_, X(0)));
    const auto from = p.input(name, {p.sequences, p.channels, states_});
    read_by_state(from + p.at_state(strip_), strip_.width, states_, to);
  }
  void write_states(const X* from, std::string_view name) const {
    const auto to = problem_.output(name, {problem_.sequences, problem_.channels, states_});
    write_by_state(from, strip_.width, states_, to + problem_.at_state(strip_));
  }

  void read_chunk(int64_t begin, int64_t ahead) {
    const auto& p = problem_;
    steps_ = std::min<int64_t>(kChunkSteps, p.length - begin);
    const int64_t at = p.at_step(strip_, begin), step = strip_.sequence * p.length + begin;
    x_.read(p.x + at, p.channels, steps_, strip_.width, ahead);
    delta_.read(p.delta + at, p.channels, steps_, strip_.width, ahead);
    copy(p.b + step * states_, b_.data());
    copy(p.c + step * states_, c_.data());
    for (int t = 0; t < steps_; ++t) kinds_[t] = p.kinds ? StepKind(p.kinds[step + t]) : kContinues;
  }

  template <Keeps kKeeps>
  void advance_state(int64_t v) {
    X* h = &h_[v * states_];
    if (slow_.can_drift())
      slow_.template foresee<false>(v, h, steps_, kinds_, delta_, x_, b_.data());
    advance<kKeeps>(v, h);
    if (slow_.can_drift()) slow_.correct(h);
  }

  template <Keeps kKeeps>
  JAXOPS_LOOP void advance(int64_t v, X* __restrict h, Decay* __restrict decays = nullptr) {
    const int64_t states = states_;
    const X* a = &a_[v * states];
    for (int t = 0; t < steps_; ++t) {
      if (kinds_[t] == kSkipped) {
        if constexpr (kKeeps == Keeps::kOutputs) y_.rows[t][v] = 0;
        continue;
      }
      const T *b = &b_[t * states], *c = &c_[t * states];
      const X delta = delta_.rows[t][v], input = delta * x_.rows[t][v];
      X y = 0;
      const auto take = [&](int64_t n, const Decay& decay) {
        if constexpr (kKeeps == Keeps::kDecays) decays[t * states + n] = decay;
        h[n] = decay.state + input * b[n];
        if constexpr (kKeeps == Keeps::kOutputs) y = y + h[n] * c[n];
      };
      if (kinds_[t] == kRestarts) {
        for (int64_t n = 0; n < states; ++n) take(n, {0, 0});
      } else {
        for (int64_t n = 0; n < states; ++n) {
          const X gate = overflowing_exp(delta * a[n]);
          take(n, {gate, gate * h[n]});
        }
      }
      if constexpr (kKeeps == Keeps::kOutputs) y_.rows[t][v] = y;
    }
  }

  const StateSpaceProblem<M>& problem_;
  const int64_t states_;
  ChannelStrip strip_;
  int steps_;  // of the chunk
  StepKind kinds_[kChunkSteps];
  ChannelTile<T> x_, delta_, y_;
  const Scratch<X> a_;
  const Scratch<T> b_, c_;
  const Scratch<X> h_;
  SlowStates<T> slow_;

 private:
  JAXOPS_LOOP void copy(typename M::Input from, T* to) const {
    const int64_t count = steps_ * states_;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(load<kLanes>(from + i), to + i);
    for (; i < count; ++i) store(load<1>(from + i), to + i);
  }
};

// A first pass keeps the state at the start of each chunk. The chunks are then taken last to
// first, and each is scanned again from there.
template <class M>
class BackwardSweeps : ForwardSweeps<M> {
  using Base = ForwardSweeps<M>;
  using Base::a_, Base::b_, Base::c_, Base::delta_, Base::h_, Base::x_, Base::y_;
  using Base::problem_, Base::kinds_, Base::slow_, Base::states_, Base::steps_;
  using typename Base::Decay, typename Base::Keeps;

 public:
  using T = typename M::T;
  using X = typename M::X;

  explicit BackwardSweeps(const StateSpaceProblem<M>& problem)
      : Base(problem),
        decays_(kChunkSteps * states_),
        db_(kChunkSteps * states_),
        dc_(kChunkSteps * states_),
        carries_(kStripVectors * states_),
        da_of_chunk_(states_),
        da_(kStripVectors * states_) {}

  // `db` and `dc` get this strip's share of those gradients.
  void run(const ChannelStrip& strip, T* db, T* dc) {
    const auto& p = problem_;
    const auto grad = p.input("grad", {p.sequences, p.length, p.channels});
    const auto dx = p.output("dx", {p.sequences, p.length, p.channels});
    const auto ddelta = p.output("ddelta", {p.sequences, p.length, p.channels});
    const int64_t chunks = ceil_div(p.length, kChunkSteps), size = strip.vectors() * states_;
    this->start(strip);
    keep_checkpoints(chunks, strip.vectors());
    this->read_states_or_zeros("state_grad", carries_.data());
    slow_.start(a_.data(), strip);
    std::fill_n(da_.data(), size, Doubles<kLanes>(0));
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t begin = chunk * kChunkSteps, at = p.at_step(strip, begin);
      this->read_chunk(begin, -kChunkSteps);
      y_.read(grad + at, p.channels, steps_, strip.width, -kChunkSteps);
      std::fill_n(db_.data(), kChunkSteps * states_, X(0));
      std::fill_n(dc_.data(), kChunkSteps * states_, X(0));
      for (int64_t v = 0; v < strip.vectors(); ++v) {
        X* h = &checkpoints_[chunk * size + v * states_];
        this->template advance<Keeps::kDecays>(v, h, decays_.data());
        X* carries = &carries_[v * states_];
        if (slow_.can_drift()) {
          slow_.template foresee<true>(v, carries, steps_, kinds_, delta_, y_, c_.data());
        }
        retreat(v, carries, da_of_chunk_.data(), db_.data(), dc_.data());
        if (slow_.can_drift()) slow_.correct(carries);
      }
      x_.write(dx + at, p.channels, steps_, strip.width);
      delta_.write(ddelta + at, p.channels, steps_, strip.width);
      add_up_lanes(db_.data(), db + begin * states_);
      add_up_lanes(dc_.data(), dc + begin * states_);
    }
    std::transform(da_.data(), da_.data() + size, h_.data(), M::down);
    this->write_states(h_.data(), "da");
    if (p.call.has_result("dinitial")) this->write_states(carries_.data(), "dinitial");
  }

 private:
  void keep_checkpoints(int64_t chunks, int64_t vectors) {
    const int64_t size = vectors * states_;
    checkpoints_.reserve(chunks * size);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::copy_n(h_.data(), size, checkpoints_.data() + chunk * size);
      if (chunk + 1 == chunks) break;
      this->read_chunk(chunk * kChunkSteps, kChunkSteps);
      for (int64_t v = 0; v < vectors; ++v) {
        this->template advance_state<Keeps::kNothing>(v);
      }
    }
  }

  // The gradients of x and delta take their places in the tiles.
  JAXOPS_LOOP void retreat(int64_t v, X* __restrict carries, X* __restrict da, X* __restrict db,
                           X* __restrict dc) {
    const int64_t states = states_;
    const X* a = &a_[v * states];
    std::fill_n(da, states, X(0));
    for (int t = steps_ - 1; t >= 0; --t) {
      if (kinds_[t] == kSkipped) {
        x_.rows[t][v] = delta_.rows[t][v] = 0;
        continue;
      }
      const int64_t at = t * states;
      const T *b = &b_[at], *c = &c_[at];
      const Decay* decays = &decays_[at];
      const X x = x_.rows[t][v], delta = delta_.rows[t][v], grad = y_.rows[t][v], input = delta * x;
      X dinput = 0, ddelta = 0;
      const auto adjoint_of = [&](int64_t n) {
        const X adjoint = carries[n] + grad * c[n];
        dc[at + n] = dc[at + n] + grad * (decays[n].state + input * b[n]);
        db[at + n] = db[at + n] + adjoint * input;
        dinput = dinput + adjoint * b[n];
        return adjoint;
      };
      if (kinds_[t] == kRestarts) {
        for (int64_t n = 0; n < states; ++n) adjoint_of(n), carries[n] = 0;
      } else {
        for (int64_t n = 0; n < states; ++n) {
          const X adjoint = adjoint_of(n), dexponent = adjoint * decays[n].state;
          ddelta = ddelta + dexponent * a[n];
          da[n] = da[n] + dexponent * delta;
          carries[n] = adjoint * decays[n].gate;
        }
      }
      x_.rows[t][v] = dinput * delta;
      delta_.rows[t][v] = ddelta + dinput * x;
    }
    for (int64_t n = 0; n < states; ++n) da_[v * states + n] = da_[v * states + n] + M::up(da[n]);
  }

  JAXOPS_LOOP void add_up_lanes(const X* vectors, T* sums) const {
    const int64_t count = steps_ * states_;
    for (int64_t i = 0; i < count; i += kLanes) {
      const X some = sums_of_lanes<kLanes>(vectors + i);
      if (i + kLanes <= count) {
        some.store(sums + i);
      } else {
        for (int64_t k = i; k < count; ++k) sums[k] = some[k - i];
      }
    }
  }

  const Scratch<Decay> decays_;
  const Scratch<X> db_, dc_, carries_, da_of_chunk_;
  const Scratch<Doubles<kLanes>> da_;
  Scratch<X> checkpoints_;
};

}  // namespace jaxops
