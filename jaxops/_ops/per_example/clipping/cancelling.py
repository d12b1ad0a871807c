"""Clips and adds the parts whose tokens may cancel.

An example is scaled by its ceiling: its norm, plus all that rounding could hide in that norm or add
to the sum. Most batches need only that. Where tokens cancel, the ceiling can be well above the
norm, and would clip too hard. Such an example is *in doubt*, as is one near the ends of the range
of floats. It gets a second look, in float64 if there is that. If it is still in doubt, its gradient
is formed, and then needs no allowance: what is measured is what is added. An example that is not
clipped takes the same steps if its norm would otherwise be *rough*.

Each step is chosen by the example's own values, so no example changes how another is scaled.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.sharding import vary_alike
from jaxops._core.steering import after
from jaxops._core.sums import has_accumulator, to_accumulator
from jaxops._core.target import current_target
from jaxops._numerics.floats import scale_of
from jaxops._ops.per_example.clipping.gradients import Formed, InFactors
from jaxops._ops.per_example.clipping.grams import Measures, measure
from jaxops._ops.per_example.clipping.scaling import Scaling, along, by_group, joint_norms

# The norm is off by no more than the ceiling is above it, so an example keeps at least 0.995.
_LEAST_SHARE_KEPT = 0.9975

# Within these, what underflows when a factor is scaled is far below the rounding of the bound.
_LONGEST_TOKEN, _LEAST_BOUND = 2.0**30, 2.0**-50
_MOST_UNDERFLOW = 2.0**-10  # as a share of the norm, which it meets as a sum of squares

Clipped = tuple[list[Array], Array, Array]  # the parts' sums, the norms and the ceilings
# Which examples are pending, whether the first of those has been measured, the sums and the norms.
_Rounds = tuple[Array, Array, list[Array], Array]


def _rounded_up(norms: Array) -> Array:
    """By more than the norm and the scaling of a formed gradient round."""
    return norms * (1 + 2 * float(jnp.finfo(norms.dtype).eps))


@dataclasses.dataclass(frozen=True)
class Cancelling:
    parts: Sequence[InFactors]
    groups: Sequence[int]  # each part's bound
    other_norms: Array  # (examples, groups), over the rest of the parameters
    bounds: Array
    where: Array

    def clip(self) -> Clipped:
        if current_target().is_differentiated:  # the derivatives are those of exact clipping
            normalised = self._normalised()
            measures = Measures(*normalised._measure(to_accumulator(self.bounds).dtype))
            norms = self._norms(measures.norms)
            return normalised._sums(norms, self.where), norms, norms

        first = self._measure(self.bounds.dtype)
        closer, wide = self._second_look(first)
        return self._with_wide(wide)._add(Measures(*closer), Measures(*first))

    def _with_wide(self, factors: list[Array]) -> "Cancelling":
        return dataclasses.replace(self, parts=list(map(InFactors.with_wide, self.parts, factors)))

    def _normalised(self) -> "Cancelling":
        parts = [part.normalised(self.bounds.dtype) for part in self.parts]
        return dataclasses.replace(self, parts=parts)

    def _measure(self, dtype: np.dtype) -> Array:
        return measure(self.parts, self.groups, self.bounds, dtype)

    def _sums(self, ceilings: Array, where: Array) -> list[Array]:
        scaling = Scaling.of(ceilings, self.bounds, where)
        pairs = zip(self.parts, self.groups, strict=True)
        return [part.sum(scaling.of_group(group)) for part, group in pairs]

    def _norms(self, own: Array) -> Array:
        return joint_norms(self.other_norms, own)

    def _ceilings(self, measures: Measures) -> Array:
        return jnp.maximum(self._norms(measures.ceilings), measures.least)

    def _is_in_range(self, first: Measures) -> Array:
        """Whether no square in the Gram matrices overflowed, and none that matters underflowed."""
        is_tiny = first.underflow > _MOST_UNDERFLOW * self._norms(first.norms)
        return (jnp.isfinite(first.ceilings) & ~(is_tiny & self.where[:, None])).all(1)

    def _is_in_doubt(self, measures: Measures, first: Measures) -> Array:
        ceilings, bounds = self._ceilings(measures), self.bounds[None]
        is_loose = _LEAST_SHARE_KEPT * ceilings > jnp.maximum(self._norms(measures.norms), bounds)
        can_scale = (first.longest <= _LONGEST_TOKEN) & ((bounds >= _LEAST_BOUND) | (bounds == 0))
        in_doubt = self.where & (is_loose | ~can_scale).any(1)
        if not has_accumulator(self.bounds):  # a look in float64 is closer than a formed gradient
            in_doubt |= self._is_rough(measures)
        return in_doubt & jnp.isfinite(ceilings).all(1)

    def _is_rough(self, measures: Measures) -> Array:
        """Whether rounding could hide a good part of the norm, whatever the bound."""
        at_most = self._norms(measures.ceilings - measures.of_sum)
        is_loose = _LEAST_SHARE_KEPT * at_most > self._norms(measures.norms)
        return (is_loose & (measures.least > 0)).any(1)

    def _second_look(self, stacked: Array) -> tuple[Array, list[Array]]:
        """Closer measures where they are needed, and the wider factors, made finite on a CPU."""
        first = Measures(*stacked)
        is_wanted = ~self._is_in_range(first)
        if has_accumulator(self.bounds):  # unless even an exact norm would leave it in doubt
            at_best = first._replace(ceilings=first.norms + first.of_sum)
            is_unsure = self._is_in_doubt(first, first) | self._is_rough(first)
            is_wanted |= is_unsure & ~self._is_in_doubt(at_best, first)

        def look(wide: list[Array]) -> Array:
            own = self._with_wide(wide)
            if has_accumulator(self.bounds):
                closer = own._measure(np.dtype(np.float64))
            else:
                closer = own._normalised()._measure(self.bounds.dtype)
            return jnp.where(is_wanted[None, :, None], closer, stacked)

        def look_and_make_finite(wide: list[Array]) -> tuple[Array, list[Array]]:
            closer = look(wide)
            is_finite = jnp.isfinite(Measures(*closer).ceilings).all(1)
            return closer, [jnp.where(along(is_finite, x, 1), x, 0) for x in wide]

        wide = [part.wide for part in self.parts]
        if current_target().platform != "cpu":
            return lax.cond(is_wanted.any(), look, lambda _: stacked, wide), wide
        # There a branch can change its own operands in place, so no factor is copied.
        return lax.cond(is_wanted.any(), look_and_make_finite, lambda xs: (stacked, xs), wide)

    def _add(self, measures: Measures, first: Measures) -> Clipped:
        in_doubt, ceilings = self._is_in_doubt(measures, first), self._ceilings(measures)
        is_summed = self.where & ~in_doubt
        add_as_formed = functools.partial(self._add_as_formed, measures, in_doubt)

        def zeros() -> list[Array]:
            arrays = [jnp.zeros(part.matrix_shape, ceilings.dtype) for part in self.parts]
            return vary_alike(arrays, [ceilings])

        if current_target().platform == "cpu":  # a branch makes an accelerator wait for its host
            sums = lax.cond(is_summed.any(), lambda: self._sums(ceilings, is_summed), zeros)
        else:
            sums = self._sums(ceilings, is_summed)
        sums, norms = lax.cond(in_doubt.any(), add_as_formed, lambda xs: (xs, measures.norms), sums)
        norms = self._norms(norms)
        return sums, norms, jnp.where(in_doubt[:, None], _rounded_up(norms), ceilings)

    def _add_as_formed(
        self, measures: Measures, chosen: Array, sums: list[Array]
    ) -> tuple[list[Array], Array]:
        """`sums` with the `chosen` examples added, and the norms with theirs as formed.

        Unless a whole gradient can be held, each example takes two rounds of the loop. One measures
        it and the next adds it. Both run the same code, so they give the same bits.
        """
        all_units = scale_of(measures.ceilings, measures.ceilings.dtype)  # so no sum overflows
        numbers, is_held = lax.iota(np.int32, chosen.shape[0]), self._can_hold_one_gradient()

        def run_round(state: _Rounds) -> _Rounds:
            is_pending, is_measured, sums, norms = state
            # An argmax or a slice would gather a sharded batch.
            number = jnp.where(is_pending, numbers, np.iinfo(np.int32).max).min(keepdims=True)
            by_example = jnp.stack([all_units, norms, self.other_norms])
            parts, (units, before, others) = jax.tree.map(
                lambda x: jnp.take(x, number, axis=1, mode="clip"), (self.parts, by_example)
            )
            formed, each = [], [jnp.zeros((), units.dtype)]
            for part, group in zip(parts, self.groups, strict=True):
                # Each part waits for the last, so few are held.
                formed.append(part.formed(after(each[-1], units[0, group])))
                each.append(Formed(formed[-1].reshape(1, 1, -1)).norms(units.dtype)[0])
            own = by_group(jnp.stack(each[1:])[None], self.groups, len(self.bounds)) * units
            ceilings = _rounded_up(joint_norms(others, own if is_held else before))
            is_own, is_done = numbers == number, is_measured | is_held
            is_added = (is_own & self.where).any(keepdims=True) & is_done
            factors = Scaling.of(ceilings, self.bounds, is_added).apply(units)[0]
            sums = [x + y * factors[g] for x, y, g in zip(sums, formed, self.groups, strict=True)]
            norms = jnp.where(is_own[:, None], own, norms)
            return is_pending & ~(is_own & is_done), ~is_done, sums, norms

        start = chosen, ~chosen.any(), sums, measures.norms
        return lax.while_loop(lambda state: state[0].any(), run_round, start)[2:]

    def _can_hold_one_gradient(self) -> bool:
        """Whether it is small beside the factors. Otherwise a part or two are held at a time."""
        gradient = sum(math.prod(part.matrix_shape) for part in self.parts) * self.bounds.itemsize
        factors = sum(x.size * x.itemsize for x in jax.tree.leaves(self.parts))
        return not jax.export.is_symbolic_dim(factors) and 2 * gradient <= factors
