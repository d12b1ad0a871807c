"""Scales each example's gradient to the bound, and adds them up.

An example is scaled by its ceiling: its norm, plus all that rounding could hide in that norm or add
to the sum. Where tokens cancel, the ceiling can be well above the norm, and would clip too hard.
Such an example is *in doubt*. It is measured again in float64, if there is that. If it is still in
doubt, its gradient is formed, and then needs no allowance: what is measured is what is added.

Each step is chosen by the example's own values, so no example changes how another is scaled.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import compute_dtype, is_float, promoted_dtype
from jaxops._core.sums import has_accumulator, to_accumulator
from jaxops._core.target import Target, current_target, traced_once, tracing_for
from jaxops._numerics.floats import scale_of
from jaxops._ops.per_example.contract import ClippedSumOptions
from jaxops._ops.per_example.gradients import InFactors, gradients_of
from jaxops._ops.per_example.grams import FINEST_SHARE, Measures, measure
from jaxops._ops.per_example.scaling import Scaling, joint_norms, norms_of

# The norm is off by no more than the ceiling is above it, so an example keeps at least 0.995.
_LEAST_SHARE_KEPT = 0.9975

# In the batch's matmul, a gradient counts as at least this share of its tokens' sizes. Larger
# tokens that cancel would round away the other examples' terms.
_DEEPEST_CANCELLATION = 2.0**-10


class _Clipping(NamedTuple):
    """What decides the examples' scales, beside the parameters whose tokens may cancel."""

    other_norms: Array
    bound: Array
    where: Array

    def with_others(self, norms: Array) -> Array:
        return joint_norms([self.other_norms, norms])

    def ceilings(self, measures: Measures) -> Array:
        least = measures.uncancelled * (_DEEPEST_CANCELLATION / FINEST_SHARE)
        return jnp.maximum(self.with_others(measures.ceilings), least)

    def ceilings_as_formed(self, measures: Measures) -> Array:
        """Deeper cancelling leaves mostly rounding, which is not to be scaled up to the bound."""
        return jnp.maximum(self.with_others(measures.norms), measures.uncancelled)

    def is_in_doubt(self, measures: Measures) -> Array:
        ceilings, norms = self.ceilings(measures), self.with_others(measures.norms)
        is_loose = _LEAST_SHARE_KEPT * ceilings > jnp.maximum(norms, self.bound)
        return self.where & jnp.isfinite(ceilings) & is_loose


def _measure_closely(parts: Sequence[InFactors], clipping: _Clipping) -> Measures:
    measures = measure(parts, clipping.bound.dtype)
    if not has_accumulator(clipping.bound):
        return measures
    in_doubt = clipping.is_in_doubt(measures)

    def in_float64() -> Measures:
        closer = measure(parts, np.dtype(np.float64))
        return jax.tree.map(functools.partial(jnp.where, in_doubt), closer, measures)

    return lax.cond(in_doubt.any(), in_float64, lambda: measures)


@traced_once
def _form_each(
    part: InFactors, chosen: Array, units: Array, factors: Array, total: Array
) -> tuple[Array, Array]:
    """Forms the `chosen` examples' gradients one at a time, in their `units`.

    Returns `total` with each added times its factor, and their norms.
    """
    numbers = lax.iota(np.int32, chosen.shape[0])

    def add_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        is_pending, total, norms = state
        # An argmax or a slice would gather a sharded batch.
        number = jnp.min(numbers, keepdims=True, where=is_pending, initial=np.iinfo(np.int32).max)
        pick = functools.partial(jnp.take, indices=number, axis=0, mode="clip")
        gradient = part.formed(pick, pick(units))
        return (
            is_pending & (numbers != number),
            total + gradient * pick(factors)[0],
            jnp.where(numbers == number, norms_of(gradient[None]), norms),
        )

    start = chosen, total, jnp.zeros_like(units)
    return lax.while_loop(lambda state: state[0].any(), add_next, start)[1:]


def _add_as_formed(
    parts: Sequence[InFactors],
    clipping: _Clipping,
    measures: Measures,
    chosen: Array,
    sums: list[Array],
) -> tuple[list[Array], Array]:
    """`sums` with the `chosen` examples added, and the norms with theirs as they were formed.

    One round measures and a second adds, so that only one parameter of one example is held at a
    time. Both rounds run the same code, which gives the same bits.
    """
    units = scale_of(measures.ceilings, measures.ceilings.dtype)  # so that no partial sum overflows

    def run_round(number: Array, state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        sums, norms = state
        ceilings = clipping.ceilings_as_formed(measures._replace(norms=norms))
        factors = Scaling(ceilings, clipping.bound, chosen & (number == 1)).apply(units)
        pairs = zip(parts, sums, strict=True)
        totals, each = zip(
            *(_form_each(p, chosen, units, factors, x) for p, x in pairs), strict=True
        )
        return list(totals), jnp.where(chosen, joint_norms(each) * units, norms)

    return lax.fori_loop(0, jnp.where(chosen.any(), 2, 0), run_round, (sums, measures.norms))


def _clip_cancelling(
    parts: Sequence[InFactors], clipping: _Clipping
) -> tuple[list[Array], Array, Array]:
    """The clipped sums of parameters whose tokens may cancel, then the norms and the ceilings."""
    _, bound, where = clipping
    if current_target().is_differentiated:  # the derivatives are those of exact clipping
        measures = measure(parts, to_accumulator(bound).dtype)
        ceilings = clipping.ceilings_as_formed(measures)
        sums = [part.sum(Scaling(ceilings, bound, where).apply) for part in parts]
        return sums, clipping.with_others(measures.norms), ceilings

    measures = _measure_closely(parts, clipping)
    in_doubt, ceilings = clipping.is_in_doubt(measures), clipping.ceilings(measures)
    sums = [part.sum(Scaling(ceilings, bound, where & ~in_doubt).apply) for part in parts]
    sums, norms = _add_as_formed(parts, clipping, measures, in_doubt, sums)
    as_formed = clipping.ceilings_as_formed(measures._replace(norms=norms))
    return sums, clipping.with_others(norms), jnp.where(in_doubt, as_formed, ceilings)


def _sums_and_norms(
    options: ClippedSumOptions, arrays: list[Array], bound: Array, where: Array
) -> list[Array]:
    if 0 in where.shape:
        return [*(jnp.zeros(t.shape, t.dtype) for t in options.parameter_types), jnp.zeros(0)]
    dtype = compute_dtype(promoted_dtype(bound, *filter(is_float, arrays)))
    parts = [gradients_of(each, dtype=dtype) for each in options.gradients.unflatten(arrays)]
    cancelling = [part for part in parts if isinstance(part, InFactors) and part.may_cancel]
    others = [part.norms() for part in parts if not part.may_cancel]
    norms = ceilings = joint_norms([jnp.zeros(where.shape, dtype), *others])
    bound, sums = bound.astype(dtype), list[Array]()
    if cancelling:
        sums, norms, ceilings = _clip_cancelling(cancelling, _Clipping(norms, bound, where))
    scale, summed = Scaling(ceilings, bound, where).apply, iter(sums)
    return [*(next(summed) if part.may_cancel else part.sum(scale) for part in parts), norms]


class PortableClippedSum(Portable[ClippedSumOptions]):
    def forward(
        self, options: ClippedSumOptions, arrays: list[Array], bound: Array, where: Array
    ) -> Results:
        return _sums_and_norms(options, arrays, bound, where), {}

    def backward(
        self,
        options: ClippedSumOptions,
        grad: list[Array],
        residuals: Residuals,
        arrays: list[Array],
        bound: Array,
        where: Array,
    ) -> Gradients:
        with tracing_for(Target(current_target().platform, is_differentiated=True)):
            results, pull = jax.vjp(
                functools.partial(_sums_and_norms, options), arrays, bound, where
            )
            return pull([g.astype(x.dtype) for g, x in zip(grad, results, strict=True)])
