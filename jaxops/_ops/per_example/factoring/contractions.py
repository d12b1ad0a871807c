"""The terms that a matmul, a convolution or a scatter starts."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arguments import as_int32_ids
from jaxops._ops.per_example.factoring.layouts import too_many
from jaxops._ops.per_example.factoring.terms import Factor, FormedError, Shape, Term, on_any_mesh


def _require_few(tokens: int, rows: int, columns: int) -> None:
    """More uses only add tokens, so a product that has too many now is not worth following."""
    if reason := too_many(tokens, rows, columns):
        raise FormedError(reason)


def _precision(given: Any) -> Any:
    """An algorithm is tied to the types of its own operands."""
    return given if given is None or isinstance(given, tuple) else lax.Precision.HIGHEST


def product(left: Array, right: Array, dimension_numbers: Any, precision: Any) -> Term:
    (summed, their_summed), (shared, their_shared) = dimension_numbers
    pairs = zip([*their_summed, *their_shared], [*summed, *shared], strict=True)
    common = {int(theirs): int(own) for theirs, own in pairs}
    labels = tuple(range(left.ndim)), tuple(common.get(i, left.ndim + i) for i in range(right.ndim))
    own = [label for each in labels for label in each if label not in common.values()]
    term = Term.of(
        list(map(Factor, (left, right), labels)),
        [*map(int, shared), *own],
        left.shape + right.shape,
        precision=_precision(precision),
    )
    _require_few(*map(term.size_of, (term.tokens, *term.sides[1:])))
    return term


def convolution(
    shape: Shape,
    image: Array,
    grad: Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Shape,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    is_kept: bool = True,
    **_: Any,
) -> Term:
    """The convolution that gives a filter's gradient. Its tokens are the places of the filter."""
    image_spec, grad_spec, result_spec = dimension_numbers
    inputs, outputs, *taps = (shape[axis] for axis in result_spec)
    samples, *places = (grad.shape[axis] for axis in grad_spec[1:])
    groups, tokens = feature_group_count * batch_group_count, samples * math.prod(places)
    if is_kept:
        _require_few(tokens, inputs * math.prod(taps), outputs // groups)

    def patches(x: Array) -> Array:
        """As `(groups, samples, *places, inputs, *taps)`."""
        pads = [(*edges, by - 1) for edges, by in zip(padding, lhs_dilation, strict=True)]
        x = lax.pad(x.transpose(image_spec), np.zeros((), x.dtype), [(0, 0, 0)] * 2 + pads)
        x = x.reshape(batch_group_count, inputs, feature_group_count, samples, *x.shape[2:])
        x = jnp.moveaxis(x, 1, -1).reshape(groups, samples, *x.shape[4:], inputs)
        steps = zip(places, taps, rhs_dilation, window_strides, strict=True)
        for axis, (count, width, dilation, stride) in enumerate(steps, 2):
            read = np.arange(count)[:, None] * dilation + np.arange(width) * stride
            x = jnp.moveaxis(jnp.take(x, read, axis, mode="clip"), axis + 1, -1)
        return x.reshape(groups, tokens, inputs, *taps)

    def by_group(x: Array) -> Array:
        return x.transpose(grad_spec).reshape(groups, outputs // groups, tokens)

    group, token, input_, output, *tap_labels = range(4 + len(taps))
    factors = [
        Factor(on_any_mesh(patches, image), (group, token, input_, *tap_labels)),
        Factor(on_any_mesh(by_group, grad), (group, output, token)),
    ]
    axes = [(input_,), (group, output), *((label,) for label in tap_labels)]
    result = sum((axes[index] for index in np.argsort(result_spec)), ())
    sizes = groups, tokens, inputs, outputs // groups, *taps
    return Term.of(factors, result, sizes, precision=_precision(precision))


def lookup(
    shape: Shape, indices: Array, rows: Array, numbers: lax.ScatterDimensionNumbers, clamps: bool
) -> Term:
    """`rows`, scattered into zeros. An index out of range is clamped, or else drops its row.

    Each axis that a row does not span gets ids, and what the row has of that axis becomes tokens.
    """
    tokens = tuple(axis for axis in range(rows.ndim) if axis not in numbers.update_window_dims)
    windows = map(int, numbers.update_window_dims)
    lacking = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    ids, result, flags = list[Factor](), list[int](), list[Array]()
    for axis, size in enumerate(shape):
        window = () if axis in lacking else (next(windows),)
        width = math.prod(rows.shape[label] for label in window)
        start = jnp.zeros_like(indices, np.int32, indices.shape[:-1])
        if axis in numbers.scatter_dims_to_operand_dims:
            given = indices[..., numbers.scatter_dims_to_operand_dims.index(axis)]
            clamped = jnp.clip(given, 0, min(size - width, np.iinfo(given.dtype).max))
            start = jnp.asarray(as_int32_ids(clamped))
            flags.append(clamped == given)
        elif axis in batching:
            start = lax.broadcasted_iota(np.int32, start.shape, batching[axis])
        if width == size:
            result += window
            continue
        if window:
            places = lax.broadcasted_iota(np.int32, (1,) * start.ndim + (width,), start.ndim)
            start = start[..., None] + places
        ids.append(Factor(start, tokens + window, hot=rows.ndim + axis))
        result.append(rows.ndim + axis)
    numbers_added = Factor(rows, tuple(range(rows.ndim)))
    if flags and not clamps:
        numbers_added = numbers_added.masked(Factor(jnp.stack(flags).all(0), tokens))
    return Term.of([numbers_added, *ids], result, rows.shape + shape)
