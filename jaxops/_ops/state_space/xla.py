"""The portable path of the selective scan, which never holds all the states.

A scan finds the state before each block of steps. A loop then takes a chunk of blocks at a time,
steps through them side by side, and sums their states into the results. The gradient of the
states is the same scan, run backwards. That of `a` is summed within each block as it steps, and
over the blocks after the loop. Gates are multiplied by adding their exponents, and their product is
applied in two halves, since the whole might be out of range.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.sharding import vary_alike
from jaxops._core.sums import summed_to
from jaxops._core.target import current_target, differentiating
from jaxops._numerics.floats import unshared
from jaxops._numerics.scan_axis import ScanAxis, Steps, each
from jaxops._ops.state_space.chunks import Chunks
from jaxops._ops.state_space.contract import StateSpaceOptions, state_shape
from jaxops._ops.state_space.steps import CONTINUES, RESTARTS, SKIPPED, step_kinds

_TIME, _STATES, _CHANNELS = -3, -2, -1


class _Step(NamedTuple):
    """Each has the axes (..., time, states, channels), with size 1 for those that it lacks."""

    x: Array
    delta: Array
    b: Array
    c: Array
    grad: Any  # None in the forward direction
    kinds: Array | None

    def widened(self, dtype: np.dtype) -> "_Step":
        """With zeros for padding, whatever it holds."""
        floats = self._replace(kinds=None)
        floats = jax.tree.map(lambda x: self.unless_skipped(x.astype(dtype)), floats)
        return floats._replace(kinds=self.kinds)

    def unless_skipped(self, x: Array) -> Array:
        return x if self.kinds is None else jnp.where(self.kinds == SKIPPED, 0, x)

    def gated(self, x: Array) -> Array:
        """`x` at the steps that have a gate. A restart has none, and nor has padding."""
        return x if self.kinds is None else jnp.where(self.kinds == CONTINUES, x, 0)

    @property
    def input(self) -> Array:
        return self.delta * self.x * self.b


class _Map(NamedTuple):
    """`state -> exp(exponent) * state + offset`, or `offset` alone where it restarts."""

    restarts: Any
    exponent: Any
    offset: Any

    def kept(self, x: Array) -> Array:
        return x if self.restarts is None else jnp.where(self.restarts, 0, x)

    def decayed(self, state: Array) -> Array:
        # Many steps' gain may leave the range of floats where no state does. So it comes in two
        # halves, each of which is held within that range.
        info = jnp.finfo(state.dtype)
        limits = math.log(info.tiny) + 0.5, math.log(info.max) - 0.5
        half = jnp.exp(jnp.clip(self.exponent / 2, *limits))
        halfway = self.kept(state) * half
        if current_target().platform != "cpu":
            return halfway * half
        # In a window, LLVM may multiply the halves first, unless `halfway` has another use.
        return jnp.where(jnp.isnan(halfway), halfway, halfway * half)


def _apply(state: Array, later: _Map) -> Array:
    return later.decayed(state) + later.offset


def _compose(earlier: _Map, later: _Map) -> _Map:
    restarts = None if later.restarts is None else earlier.restarts | later.restarts
    exponent = later.kept(earlier.exponent) + later.exponent
    return _Map(restarts, exponent, _apply(earlier.offset, later))


class _Scan:
    def __init__(self, options: StateSpaceOptions, grad: Array | None, *operands: Any) -> None:
        x, delta, a, b, c, self.initial, ids = operands
        self.dtype, self.state_shape = options.state_dtype, state_shape(x, a)
        self.chunks = chunks = Chunks.of(x.ndim - 2, x.shape[-2], math.prod(self.state_shape))
        self._rates = _flat(a.astype(self.dtype).T)  # or each trip of a loop would transpose them
        kinds = None if ids is None else step_kinds(ids)
        if kinds is None and chunks.time.length != chunks.length:
            kinds = jnp.full(x.shape[:-1], CONTINUES)

        def lay_out(array: Array | None, *lacking: int, fill: Any = 0) -> Any:
            return None if array is None else chunks.padded(jnp.expand_dims(array, lacking), fill)

        self.steps = _Step(
            x=lay_out(x, _STATES),
            delta=lay_out(delta, _STATES),
            b=lay_out(b, _CHANNELS),
            c=lay_out(c, _CHANNELS),
            grad=lay_out(grad, _STATES),
            kinds=lay_out(kinds, _STATES, _CHANNELS, fill=SKIPPED),
        )

    @property
    def rates(self) -> Array:
        *batch, channels, states = self.state_shape
        return self._rates.reshape(*(1 for _ in batch), 1, states, channels)

    def forward_map(self, step: _Step) -> _Map:
        restarts = None if step.kinds is None else step.kinds == RESTARTS
        return _Map(restarts, step.gated(step.delta * self.rates), step.input)

    def backward_map(self, step: _Step) -> _Map:
        """From the gradient that later steps send to a state, to that of the state before."""
        gate = self.forward_map(step)
        return gate._replace(offset=gate.decayed(step.grad * step.c))

    def maps(self, time: ScanAxis, steps: _Step) -> Steps[_Map]:
        map_of: Callable[[_Step], _Map] = self.backward_map if time.reverse else self.forward_map
        read = time.read(steps if time.reverse else steps._replace(grad=None), 0)
        return each(lambda step: map_of(step.widened(self.dtype)), read)

    def carries(self, time: ScanAxis, start: Array | None) -> tuple[Array, Array]:
        """The state before each block, and after them all."""
        identity, first = _Map(None if self.steps.kinds is None else False, 0, 0), None
        if start is not None:
            start = jnp.broadcast_to(start, self.state_shape).astype(self.dtype)
            first = identity._replace(offset=jnp.expand_dims(_row_major(start.mT), _TIME))
        before, totals = time.carries(_compose, self.maps(time, self.steps), identity, first)

        def last(x: Array) -> Array:
            return x[..., 0 if time.reverse else -1, :, :]

        end = _apply(last(before.offset), jax.tree.map(last, totals))
        return before.offset, _row_major(end).mT

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return vary_alike([jnp.zeros(shape, dtype)], [self.steps.x])[0]

    def outputs(self, time: ScanAxis, steps: _Step, before: Array) -> tuple[list[Array], None]:
        states = time.continued(_apply, self.maps(time, steps), before, exclusive=False)
        step = steps.widened(self.dtype)
        y = _summed(time.write(states, self.dtype) * step.c, _STATES)
        return [step.unless_skipped(y).squeeze(_STATES)], None

    def gradients(
        self, time: ScanAxis, steps: _Step, before: Array, after: Array
    ) -> tuple[list[Array], Array]:
        """Those of x, of delta, and of b beside c. Then each block's share in that of a."""
        maps, backwards = self.maps(time, steps), time.backwards()
        previous = time.continued(_apply, maps, before, exclusive=True)
        sent = backwards.continued(_apply, self.maps(backwards, steps), after, exclusive=True)

        def at_step(step: _Step, gate: _Map, previous: Array, sent: Array) -> tuple[Array, ...]:
            step = step.widened(self.dtype)
            decayed, dstate = gate.decayed(previous), sent + step.grad * step.c
            return decayed, dstate, step.gated(dstate * decayed * step.delta)

        places = time.places(each(at_step, time.read(steps, 0), maps, previous, sent))
        *held, shares = zip(*places, strict=True)
        da = functools.reduce(lax.add, shares)  # while the block's states are in registers

        # Each of three passes stacks the places for itself, or XLA would write out the stacks.
        step = steps.widened(self.dtype)
        _, dstate = map(time.stacked, held)
        dproduct = _summed(dstate * step.b, _STATES)
        dx = step.delta * dproduct

        held = unshared(held)
        decayed, dstate = map(time.stacked, held)
        ddelta = step.x * dproduct + step.gated(_summed(dstate * decayed * self.rates, _STATES))

        decayed, dstate = map(time.stacked, unshared(held))
        db = _summed(dstate * (step.delta * step.x), _CHANNELS)
        dc = _summed((decayed + step.input) * step.grad, _CHANNELS)
        wide = [step.unless_skipped(x).squeeze(_STATES) for x in (dx, ddelta)]
        narrow = step.unless_skipped(jnp.concatenate([db, dc], _CHANNELS))
        return [*wide, narrow], da


def _flat(x: Array) -> Array:
    """An array with one axis has no layout to pass on. But XLA would gather the shards of one."""
    return x if current_target().devices > 1 else lax.optimization_barrier(x.ravel())


def _row_major(x: Array) -> Array:
    """To spare a state its transpose, XLA would transpose the sequences."""
    return _flat(x).reshape(x.shape)


def _summed(x: Array, axis: int) -> Array:
    return x.sum(axis, keepdims=True)


class PortableStateSpace(Portable[StateSpaceOptions]):
    def forward(self, options: StateSpaceOptions, *operands: Any) -> Results:
        scan = _Scan(options, None, *operands)
        before, state = scan.carries(scan.chunks.time, scan.initial)
        empty = scan.zeros(operands[0].shape, options.dtypes.each[0])
        (y,), _ = scan.chunks.loop(scan.outputs, scan.steps, [before], [empty])
        return [y, state] if options.return_state else y, {}

    def backward(
        self, options: StateSpaceOptions, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        x, delta, a, b, _, initial, _ = operands
        grad, state_grad = grad if options.return_state else (grad, None)
        scan = _Scan(options, grad, *operands)
        time = scan.chunks.time
        before, _ = scan.carries(time, initial)
        after, dstart = scan.carries(time.backwards(), state_grad)
        empty = [scan.zeros(x.shape, x.dtype), scan.zeros(x.shape, delta.dtype)]
        empty.append(scan.zeros((*b.shape, 2), scan.dtype))
        *batch, channels, states = scan.state_shape
        shares = scan.zeros((*batch, scan.chunks.blocks, states, channels), scan.dtype)
        (dx, ddelta, narrow), shares = scan.chunks.loop(
            scan.gradients, scan.steps, [before, after], empty, shares
        )
        dinitial = None if initial is None else summed_to(dstart, initial.shape)
        da = summed_to(_row_major(shares.sum(_TIME)).mT, a.shape)
        return dx, ddelta, da, *jnp.unstack(narrow, axis=-1), dinitial, None

    def tangent(self, options: StateSpaceOptions, tangents: Sequence[Any], *operands: Any) -> Any:
        live = [index for index, tangent in enumerate(tangents) if tangent is not None]

        def of_live(*arrays: Array) -> Any:
            moved = dict(enumerate(operands)) | dict(zip(live, arrays, strict=True))
            return self.forward(options, *moved.values())[0]

        with differentiating():
            return jax.jvp(of_live, [operands[i] for i in live], [tangents[i] for i in live])[1]
