// The kernels of linear_recurrence for gates that broadcast, and for complex data.
#include "dispatch/dispatch.h"
#include "recurrence/gate_gradient.h"
#include "rules/monoids.h"
#include "simd/transposes.h"

namespace jaxops {
namespace {

// One thread's passes over a strip.
template <class Field>
class StripScan {
 public:
  using Number = typename Field::Number;
  using Input = typename Field::Input;
  using Output = typename Field::Output;
  static constexpr int N = Field::N;

  StripScan(const Call& call, const GateLayout& layout, bool is_backward)
      : layout_(layout),
        a_(array<Input>(call.operand("a"), layout.gates())),
        b_(array<Input>(call.operand("b"), layout.elements())),
        initial_(array<Input>(call.operand("initial"), layout.sequences())),
        grad_(is_backward ? array<Input>(call.operand("grad"), layout.elements()) : b_),
        result_(array<Output>(call.result(is_backward ? "db" : "value"), layout.elements())) {}

  void forward(const Strip& strip) {
    advance<Keeps::kOutputs>(strip, 0, layout_.length, start(strip, 1));
  }

  // The states are kept at the start of each tile of steps, and computed again from there.
  void backward(const Strip& strip, const GateGradient<Field>& gate_gradient, int64_t part) {
    const int64_t vectors = Columns<N>{strip.width}.vectors();
    const int64_t tile = std::max<int64_t>(16, 256 / vectors);
    const int64_t tiles = ceil_div(layout_.length, tile);
    Number* checkpoints = start(strip, tiles + 1);
    for (int64_t i = 1; i < tiles; ++i) {
      std::copy_n(checkpoints + (i - 1) * vectors, vectors, checkpoints + i * vectors);
      advance<Keeps::kNothing>(strip, (i - 1) * tile, tile, checkpoints + i * vectors);
    }
    Number* carries = checkpoints + tiles * vectors;
    std::fill_n(carries, vectors, Field::of(0));
    tile_.reserve(tile * vectors);
    for (int64_t i = tiles - 1; i >= 0; --i) {
      const int64_t begin = i * tile, steps = std::min(tile, layout_.length - begin);
      advance<Keeps::kEarlierStates>(strip, begin, steps, checkpoints + i * vectors);
      retreat(strip, begin, steps, carries);
      gate_gradient.add(part, strip, begin, steps, tile_.data());
    }
  }

 private:
  enum class Keeps { kNothing, kOutputs, kEarlierStates };

  template <class Pointer>
  Pointer array(const Buffer& buffer, int64_t size) const {
    return Field::template array<Pointer>(buffer, size, layout_.inner);
  }

  // Room for `rows` of states, of which the first is the initial one.
  Number* start(const Strip& strip, int64_t rows) {
    const Columns<N> columns{strip.width};
    Number* states = states_.reserve(rows * columns.vectors());
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      states[v] = Field::read(initial_ + (strip.initial + columns.offset(v)));
    }
    return states;
  }

  // Calls `visit(state, gate, input, slot)` on each vector of each step, where `slot` is its place
  // in a tile, and may write what that returns. A few steps at a time keep a state in its
  // registers, and still read along the rows.
  template <bool kBackward, bool kWrites, class Visit>
  void sweep(const Strip& strip, int64_t begin, int64_t steps, Number* states, const Input inputs,
             int64_t ahead, Visit visit) const {
    const Columns<N> columns{strip.width};
    const int64_t vectors = columns.vectors(), apart = layout_.column_stride;
    const int64_t at_once = vectors == 1 || apart > 1 ? steps : 4;
    const int64_t stride = layout_.stride(), start = strip.start + begin * stride;
    const int64_t gate_stride = layout_.gate_row_stride() * layout_.gate_inner;
    const bool shares_columns = layout_.shares_columns();
    const Input gates = a_ + (strip.gate_row * layout_.gate_inner + begin * gate_stride);
    const Output outputs = result_;
    const auto step = [&](int64_t i) { return kBackward ? steps - 1 - i : i; };
    for (int64_t done = 0; done < steps; done += at_once) {
      for (int64_t v = 0; v < vectors; ++v) {
        const int64_t offset = columns.offset(v), column = strip.first_column + offset;
        const auto gate_at = [&](int64_t t) {
          if (!shares_columns) return Field::read(gates + (t * gate_stride + column));
          auto gate = Field::OneLane::read(gates + t * gate_stride);
          return broadcast_lane<Number>(gate, 0);
        };
        Number state = states[v], gate = gate_at(0);
        const auto take = [&](int64_t t, const Number& input) {
          if (gate_stride) gate = gate_at(t);
          return visit(state, gate, input, t * vectors + v);
        };
        if constexpr (Field::kTransposes) {
          if (apart > 1) {
            const int64_t first = start + offset * apart + step(0) * stride;
            map_transposed<kWrites>(inputs + first, outputs + first, apart,
                                    kBackward ? -stride : stride, steps,
                                    [&](int64_t i, const auto& x) {
                                      return Field::rounded(take(step(i), Field::of(x)));
                                    });
          }
        }
        for (int64_t i = done; apart == 1 && i < std::min(steps, done + at_once); ++i) {
          const int64_t at = start + step(i) * stride + offset;
          if (N > 1) prefetch_near(inputs + at, ahead);
          const Number output = take(step(i), Field::read(inputs + at));
          if (kWrites) Field::write(output, outputs + at);
        }
        states[v] = state;
      }
    }
  }

  int64_t steps_ahead_in_bytes(const Input& array) const {
    const int64_t bytes = layout_.stride() * item_bytes(array);
    return bytes * std::max<int64_t>(8, kPrefetchBytes / std::abs(bytes));
  }

  template <Keeps kKeeps>
  JAXOPS_LOOP void advance(const Strip strip, int64_t begin, int64_t steps, Number* states) const {
    const int64_t ahead = kKeeps == Keeps::kEarlierStates
                              ? -steps * layout_.stride() * item_bytes(b_)
                              : steps_ahead_in_bytes(b_);
    sweep<false, kKeeps == Keeps::kOutputs>(
        strip, begin, steps, states, b_, ahead,
        [tile = tile_.data()](Number& h, const Number& gate, const Number& b, int64_t slot) {
          if (kKeeps == Keeps::kEarlierStates) tile[slot] = h;
          return h = Field::gated(gate, h) + b;
        });
  }

  // Turns the tile's states into the terms of the gates' gradients.
  JAXOPS_LOOP void retreat(const Strip strip, int64_t begin, int64_t steps, Number* carries) const {
    sweep<true, true>(
        strip, begin, steps, carries, grad_, -steps_ahead_in_bytes(grad_),
        [tile = tile_.data()](Number& carry, const Number& gate, const Number& grad, int64_t slot) {
          const Number adjoint = carry + grad;
          tile[slot] = product_or_zero(adjoint, tile[slot]);
          carry = Field::gated(gate, adjoint);
          return adjoint;
        });
  }

  const GateLayout layout_;
  const Input a_, b_, initial_, grad_;
  const Output result_;
  Scratch<Number> states_, tile_;
};

template <class Field>
void scan(const Call& call, const GateLayout& layout, Team& team, bool is_backward) {
  const int64_t members = layout.family_size();
  if (!is_backward) {
    return team.run_ranges(layout.families() * members, layout.strip_elements(),
                           [&](int64_t first, int64_t last) {
                             StripScan<Field> scanner(call, layout, false);
                             for (int64_t i = first; i < last; ++i) {
                               scanner.forward(layout.strip(i / members, i % members));
                             }
                           });
  }
  const GateGradient<Field> gate_gradient(call, layout);
  const int64_t parts = gate_gradient.parts(), cost = members / parts * layout.strip_elements();
  team.run_ranges(layout.families() * parts, cost, [&](int64_t first, int64_t last) {
    StripScan<Field> scanner(call, layout, true);
    for (int64_t i = first; i < last; ++i) {
      const int64_t part = i % parts;
      for (int64_t member = members * part / parts; member < members * (part + 1) / parts;) {
        scanner.backward(layout.strip(i / parts, member++), gate_gradient, part);
      }
    }
  });
  gate_gradient.finish(team);
}

// Within this many steps, a float32 state drifts by less than 2e-4, and is quicker.
constexpr int64_t kLongestInFloat32 = 8192;

template <class T, class Wide = T>
void scan_complex(const Call& call, const GateLayout& layout, bool is_backward) {
  Team team(call.pool, kNoHazards);
  layout.inner < kLanes ? scan<Complexes<T, Wide, 1>>(call, layout, team, is_backward)
                        : scan<Complexes<T, Wide, kLanes>>(call, layout, team, is_backward);
}

void recurrence(const Call& call, bool is_backward) {
  GateLayout layout(call);
  if (layout.elements() == 0) refuse("b", "is empty");
  if (call.has_array_of(Dtype::kComplex64)) {
    return layout.length <= kLongestInFloat32
               ? scan_complex<float>(call, layout, is_backward)
               : scan_complex<float, double>(call, layout, is_backward);
  }
  if (call.has_array_of(Dtype::kComplex128)) return scan_complex<double>(call, layout, is_backward);
  layout.turn_rows_into_columns();
  dispatch_on_width<Recurrence, true>(call, layout.inner, [&](auto math, Team& team) {
    scan<Reals<decltype(math)>>(call, layout, team, is_backward);
  });
}

const Registration kKernels{
    {"broadcast_recurrence", [](const Call& call) { recurrence(call, false); }},
    {"broadcast_recurrence_bp", [](const Call& call) { recurrence(call, true); }},
};

}  // namespace
}  // namespace jaxops
