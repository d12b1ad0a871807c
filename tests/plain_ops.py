"""Each op in plain JAX, for ordinary values. Autodiff of these is the transforms' ground truth."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _logaddexp(a, b):
    """In a loop, the second derivative of `jnp.logaddexp` is wrong at a tie."""
    return jax.nn.logsumexp(jnp.stack([a, b]), 0)


SCANS = {
    "cumsum": (jnp.add, 0),
    "cumprod": (jnp.multiply, 1),
    "cumlogsumexp": (_logaddexp, -1e30),  # finite, since -inf has NaN second derivatives
}


def _loop(kind, rows, starts, exclusive=False, reverse=False):
    combine, identity = SCANS[kind]

    def step(state, inputs):
        before = jnp.where(inputs[1], identity, state)
        after = combine(before, inputs[0])
        return after, before if exclusive else after

    result = lax.scan(step, jnp.full_like(rows[0], identity), (rows, starts), reverse=reverse)[1]
    return jnp.where(result == -1e30, -jnp.inf, result)


def scan(kind, x, axis, **options):
    rows = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(_loop(kind, rows, np.zeros(len(rows), bool), **options), 0, axis)


def segment_scan(kind, data, segment_ids, axis=None, exclusive=False, reverse=False):
    if axis == 1 == segment_ids.ndim - 1:
        each_row = partial(segment_scan, kind, exclusive=exclusive, reverse=reverse)
        return jax.vmap(each_row)(data, segment_ids)
    assert axis is None
    starts = segment_ids != jnp.roll(segment_ids, -1 if reverse else 1)
    return _loop(kind, data, starts, exclusive, reverse)


def _product(x, axis, where):
    rows = jnp.moveaxis(x if where is None else jnp.where(where, x, 1), axis, 0)
    return _loop("cumprod", rows, np.zeros(len(rows), bool))[-1]


def reduce(kind, x, axis, where=None, **options):
    return {
        "sum": lambda: jnp.sum(x, axis, where=where),
        "mean": lambda: jnp.mean(x, axis, where=where),
        "prod": lambda: _product(x, axis, where),
        "max": lambda: jnp.max(x, axis, where=where, initial=-jnp.inf),
        "min": lambda: jnp.min(x, axis, where=where, initial=jnp.inf),
        "norm1": lambda: jnp.sum(abs(x), axis, where=where),
        "norm2": lambda: jnp.sqrt(jnp.sum(x * x, axis, where=where)),
        "norm_max": lambda: jnp.max(abs(x), axis, where=where, initial=0),
        "sqnorm": lambda: jnp.sum(x * x, axis, where=where),
        "logsumexp": lambda: jnp.log(jnp.sum(jnp.exp(x), axis, where=where)),
        "variance": lambda: jnp.var(x, axis, where=where, **options),
        "stdev": lambda: jnp.std(x, axis, where=where, **options),
    }[kind]()


def segment(kind, data, segment_ids, num_segments, fill_value=0.0, ddof=0):
    ids = jnp.where(segment_ids < 0, num_segments, segment_ids)

    def total(x):
        return jax.ops.segment_sum(x, ids, num_segments)

    size = total(jnp.ones_like(data))
    if kind in ("max", "min"):
        extreme = getattr(jax.ops, f"segment_{kind}")(data, ids, num_segments)
        return jnp.where(size > 0, extreme, fill_value)
    if kind in ("variance", "stdev"):
        deviations = data - segment("mean", data, ids, num_segments)[ids]
        variance = total(deviations**2) / jnp.maximum(size - ddof, 1)
        root = jnp.where(size > 1, jnp.sqrt(jnp.where(size > 1, variance, 1)), 0)
        return variance if kind == "variance" else root
    return {
        "sum": lambda: total(data),
        "mean": lambda: total(data) / jnp.maximum(size, 1),
        "sqrt_n": lambda: total(data) / jnp.sqrt(jnp.maximum(size, 1)),
        "prod": lambda: jnp.exp(total(jnp.log(abs(data)))) * (1 - 2 * (total((data < 0) * 1) % 2)),
        "logsumexp": lambda: jnp.where(
            size > 0, jnp.log(total(jnp.exp(data)) + (size == 0)), -jnp.inf
        ),
    }[kind]()


def segment_log_softmax(data, segment_ids, num_segments):
    kept = (segment_ids >= 0) & (segment_ids < num_segments)
    logs = data - segment("logsumexp", data, segment_ids, num_segments)[segment_ids]
    return jnp.where(kept[:, None], logs, -jnp.inf)


def segment_softmax(data, segment_ids, num_segments):
    return jnp.exp(segment_log_softmax(data, segment_ids, num_segments))


def gather_segment_reduce(data, source_ids, segment_ids, reduction="sum", weights=None, **options):
    kept = (source_ids >= 0) & (source_ids < len(data))
    messages = (data[source_ids].T * (1 if weights is None else weights.T)).T
    return segment(reduction, messages, jnp.where(kept, segment_ids, -1), **options)


def gather(data, ids):
    kept = (ids >= 0) & (ids < len(data))
    return jnp.where(kept.T, data[ids].T, 0).T


def gather_dot(x, y, x_ids, y_ids):
    return (gather(x, x_ids) * gather(y, y_ids)).sum(-1)


def linear_recurrence(a, b, axis=0, reverse=False, initial=0.0):
    gates, inputs = (jnp.moveaxis(jnp.broadcast_to(x, b.shape), axis, 0) for x in (a, b))
    start = jnp.zeros_like(inputs[0]) + initial
    states = lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, start, (gates, inputs), reverse=reverse)
    return jnp.moveaxis(states[1], 0, axis)


def selective_scan(x, delta, a, b, c, segment_ids=None, initial=0.0, return_state=False):
    """With the states of all steps."""
    gates = jnp.exp(delta[..., None] * a.reshape((1,) * (x.ndim - 1) + a.shape))
    if segment_ids is not None:

        def step(last, ids):
            return jnp.where(ids < 0, last, ids), (last >= 0) & (ids != last)

        by_time = jnp.moveaxis(segment_ids, -1, 0)
        restarts = jnp.moveaxis(lax.scan(step, jnp.full_like(by_time[0], -1), by_time)[1], 0, -1)
        is_padding = (segment_ids < 0)[..., None]
        gates = jnp.where(is_padding[..., None], 1, jnp.where(restarts[..., None, None], 0, gates))
        x, c = jnp.where(is_padding, 0, x), jnp.where(is_padding, 0, c)
    h = linear_recurrence(gates, (delta * x)[..., None] * b[..., None, :], -3, initial=initial)
    y = (h * c[..., None, :]).sum(-1)
    return (y, h[..., -1, :, :]) if return_state else y


def clip_by_norm(x, clip_value, axis, average=False):
    norm = jnp.sqrt((x * x).sum(axis, keepdims=True)) / (x.shape[axis] if average else 1)
    return x * clip_value / jnp.maximum(norm, clip_value)


def global_norm(tree):
    return jnp.sqrt(sum((leaf * leaf).sum() for leaf in tree))


def clip_by_global_norm(tree, clip_value):
    return [leaf * clip_value / jnp.maximum(global_norm(tree), clip_value) for leaf in tree]


def reduce_dot(x, y, axis):
    return (x * y).sum(axis)


def xw_plus_b(x, w, b):
    return x @ w + b


def linear_cross_entropy(
    x,
    w,
    labels,
    b=None,
    weights=1,
    reduction="mean",
    label_smoothing=0,
    z_loss=0,
    soft_cap=None,
    temperature=1,
):
    z = x @ w if b is None else x @ w + b
    z = z if soft_cap is None else soft_cap * jnp.tanh(z / soft_cap)
    z /= temperature
    lse, chosen = (
        jax.nn.logsumexp(z, -1),
        (jax.nn.one_hot(labels, w.shape[1], dtype=z.dtype) * z).sum(-1),
    )
    losses = lse - (1 - label_smoothing) * chosen - label_smoothing * z.mean(-1) + z_loss * lse**2
    weights = jnp.where(labels >= 0, weights, 0)
    if reduction == "none":
        return weights * losses
    total = jnp.where(weights < 0, -weights, weights).sum() if reduction == "mean" else 1
    return (weights * losses).sum() / total
