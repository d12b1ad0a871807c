"""Scales each example's gradient to the bound, and adds them up."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.backends import Gradients, Portable, Residuals, Results
from jaxops._core.dtypes import compute_dtype, is_float, promoted_dtype
from jaxops._core.target import differentiating
from jaxops._ops.per_example.clipping.cancelling import Cancelling
from jaxops._ops.per_example.clipping.contract import ClippedSumOptions
from jaxops._ops.per_example.clipping.gradients import Formed, InFactors, in_factors, laid_out
from jaxops._ops.per_example.clipping.scaling import Scaling, by_group
from jaxops._ops.per_example.factoring.layouts import Block, blocks_of

_SMALL_BLOCK = 2**13  # elements


class _Part(NamedTuple):
    gradients: Formed | InFactors
    group: int
    blocks: Sequence[int]  # those that it holds, by their places among all the blocks


def _parts(blocks: Sequence[Block], groups: Sequence[int], dtype: np.dtype) -> list[_Part]:
    parts, small = [], dict[int, list[int]]()
    for place, (block, group) in enumerate(zip(blocks, groups, strict=True)):
        size = math.prod(block.shape)
        if not block.terms[0].is_formed:
            parts.append(_Part(in_factors(block, dtype=dtype), group, [place]))
        elif not jax.export.is_symbolic_dim(size) and size <= _SMALL_BLOCK:
            small.setdefault(group, []).append(place)
        else:
            parts.append(_Part(Formed.of([block], dtype), group, [place]))
    joined = (_Part(Formed.of([blocks[i] for i in xs], dtype), g, xs) for g, xs in small.items())
    return [*parts, *joined]


def _clip(parts: Sequence[_Part], bounds: Array, where: Array) -> tuple[list[Array], Array]:
    """Each part's sum, and the norms as `(examples, groups)`."""
    cancelling = [part for part in parts if part.gradients.may_cancel]
    others = [part for part in parts if not part.gradients.may_cancel]
    norms = ceilings = jnp.zeros(where.shape + bounds.shape, bounds.dtype)
    if others:
        each = jnp.stack([part.gradients.norms(bounds.dtype) for part in others], 1)
        norms = ceilings = by_group(each, [part.group for part in others], len(bounds))
    # Where one token is added in pieces, it may come out a little larger than it was measured.
    products = (p.gradients.products for p in others if isinstance(p.gradients, InFactors))
    matmuls = [each.matmul(bounds.dtype) for each in products if each]
    bounds *= 1 - max((each.rounding() for each in matmuls if each.takes_pieces), default=0)
    sums: list[Array] = []
    if cancelling:
        gradients, groups, _ = zip(*cancelling, strict=True)
        sums, norms, ceilings = Cancelling(gradients, groups, norms, bounds, where).clip()
    scaling, summed = Scaling.of(ceilings, bounds, where), iter(sums)
    return [
        next(summed) if gradients.may_cancel else gradients.sum(scaling.of_group(group))
        for gradients, group, _ in parts
    ], norms


def _sums_and_norms(
    options: ClippedSumOptions, arrays: list[Array], bounds: Array, where: Array
) -> list[Array]:
    types = options.parameter_types
    if 0 in where.shape:
        return [*(jnp.zeros(t.shape, t.dtype) for t in types), jnp.zeros((0, len(bounds)))]
    dtype = compute_dtype(promoted_dtype(bounds, *filter(is_float, arrays)))
    layouts = options.gradients.unflatten(arrays)
    blocks = blocks_of(layouts)
    groups = [g for x, g in zip(layouts, options.groups, strict=True) for _ in blocks_of(x)]
    parts = _parts(blocks, groups, dtype)
    sums, norms = _clip(parts, bounds.astype(dtype), where)
    of_blocks = {}
    for (gradients, _, places), total in zip(parts, sums, strict=True):
        if isinstance(gradients, InFactors):
            of_blocks[places[0]] = gradients.laid_out(total)
            continue
        ends = np.cumsum([math.prod(blocks[place].shape) for place in places[:-1]], dtype=int)
        for place, flat in zip(places, jnp.split(total, ends), strict=True):
            of_blocks[place] = laid_out(blocks[place], flat)
    in_order = (of_blocks[place] for place in range(len(blocks)))
    return [*(layout.assembled(in_order) for layout in layouts), norms]


class PortableClippedSum(Portable[ClippedSumOptions]):
    def forward(
        self, options: ClippedSumOptions, arrays: list[Array], bounds: Array, where: Array
    ) -> Results:
        return _sums_and_norms(options, arrays, bounds, where), {}

    def backward(
        self,
        options: ClippedSumOptions,
        grad: list[Array],
        residuals: Residuals,
        arrays: list[Array],
        bounds: Array,
        where: Array,
    ) -> Gradients:
        with differentiating():
            results, pull = jax.vjp(
                functools.partial(_sums_and_norms, options), arrays, bounds, where
            )
            return pull([g.astype(x.dtype) for g, x in zip(grad, results, strict=True)])
