"""Each op from its definition, in NumPy. These are the tests' ground truth for values."""

import numpy as np


def _axes(x, axis):
    return (
        tuple(range(x.ndim))
        if axis is None
        else tuple(sorted(np.arange(x.ndim)[np.ravel(axis).astype(int)]))
    )


def _as_rows(x, axis):
    """`x` as a matrix with one slice to a row, and the shape of the other axes."""
    axes = _axes(x, axis)
    others = tuple(n for i, n in enumerate(x.shape) if i not in axes)
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(
        np.prod(others, dtype=int), np.prod(moved.shape[len(others) :], dtype=int)
    ), others


def _from_rows(rows, like, axis):
    axes = _axes(like, axis)
    last = range(-len(axes), 0)
    return np.moveaxis(rows.reshape(np.moveaxis(like, axes, last).shape), last, axes)


def _variance(x, ddof=0, undefined=np.nan):
    if len(x) <= ddof:
        return np.full(x.shape[1:], undefined)
    return np.var(x, axis=0, ddof=ddof)


# Each reduces axis 0.
REDUCERS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x, undefined=np.nan: x.mean(0) if len(x) else np.full(x.shape[1:], undefined),
    "sqrt_n": lambda x: x.sum(0) / np.sqrt(max(len(x), 1)),
    "prod": lambda x: x.prod(0),
    "max": lambda x: x.max(0, initial=-np.inf),
    "min": lambda x: x.min(0, initial=np.inf),
    "norm1": lambda x: abs(x).sum(0),
    "norm2": lambda x: np.sqrt((x * x).sum(0)),
    "norm_max": lambda x: abs(x).max(0, initial=0),
    "sqnorm": lambda x: (x * x).sum(0),
    "logsumexp": lambda x: np.logaddexp.reduce(x, axis=0, initial=-np.inf),
    "variance": _variance,
    "stdev": lambda x, **options: np.sqrt(_variance(x, **options)),
    "argmax": lambda x: x.argmax(0),
    "argmin": lambda x: x.argmin(0),
}
SCANS = {
    "cumsum": (np.add, 0),
    "cumprod": (np.multiply, 1),
    "cumlogsumexp": (np.logaddexp, -np.inf),
}


def reduce(kind, x, axis=None, keepdims=False, where=True, **options):
    rows, others = _as_rows(x, axis)
    masks, _ = _as_rows(np.broadcast_to(where, x.shape), axis)
    values = [REDUCERS[kind](row[mask], **options) for row, mask in zip(rows, masks, strict=True)]
    result = np.reshape(values, others)
    return np.expand_dims(result, _axes(x, axis)) if keepdims else result


def scan(kind, x, axis=None, exclusive=False, reverse=False):
    ufunc, identity = SCANS[kind]
    rows, _ = _as_rows(x, axis)
    step = -1 if reverse else 1
    results = ufunc.accumulate(np.insert(rows[:, ::step], 0, identity, axis=1), axis=1)
    return _from_rows((results[:, :-1] if exclusive else results[:, 1:])[:, ::step], x, axis)


def _flat(data, ids):
    return data.reshape(ids.size, *data.shape[ids.ndim :]), ids.ravel()


def segment_scan(kind, data, segment_ids, axis=0, **options):
    if segment_ids.ndim > 1:
        result, axis = np.empty_like(data), axis % segment_ids.ndim
        for others in np.ndindex(*np.delete(segment_ids.shape, axis)):
            line = (*others[:axis], slice(None), *others[axis:])
            result[line] = segment_scan(kind, data[line], segment_ids[line], **options)
        return result
    rows, ids = _flat(data, segment_ids)
    runs = np.split(rows, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
    return np.concatenate([scan(kind, run, 0, **options) for run in runs]).reshape(data.shape)


def segment(kind, data, segment_ids, num_segments, fill_value=None, **options):
    rows, ids = _flat(data, segment_ids)
    if kind in ("mean", "variance", "stdev"):
        options["undefined"] = 0
    result = np.empty((num_segments, *rows.shape[1:]))
    for index in range(num_segments):
        (members,) = np.nonzero(ids == index)
        if kind.startswith("arg"):
            result[index] = members[REDUCERS[kind](rows[members])] if len(members) else -1
        elif len(members) or fill_value is None:
            result[index] = REDUCERS[kind](rows[members], **options)
        else:
            result[index] = fill_value
    return result


def segment_log_softmax(data, segment_ids, num_segments):
    rows, ids = _flat(data, segment_ids)
    result = np.full(rows.shape, -np.inf)
    for index in range(num_segments):
        result[ids == index] = rows[ids == index] - REDUCERS["logsumexp"](rows[ids == index])
    return result.reshape(data.shape)


def segment_softmax(data, segment_ids, num_segments):
    return np.exp(segment_log_softmax(data, segment_ids, num_segments))


def gather_segment_reduce(data, source_ids, segment_ids, reduction="sum", weights=None, **options):
    kept = (source_ids >= 0) & (source_ids < len(data))
    messages = data[source_ids[kept]]
    if weights is not None:
        messages = (messages.T * weights[kept].T).T
    return segment(reduction, messages, segment_ids[kept], **options)


def gather(data, ids):
    kept = (ids >= 0) & (ids < len(data))
    rows = np.zeros(ids.shape + data.shape[1:], data.dtype)
    rows[kept] = data[ids[kept]]
    return rows


def gather_dot(x, y, x_ids, y_ids):
    kept = (x_ids >= 0) & (x_ids < len(x)) & (y_ids >= 0) & (y_ids < len(y))
    scores = np.zeros(x_ids.shape + x.shape[1:-1])
    scores[kept] = (x[x_ids[kept]] * y[y_ids[kept]]).sum(-1)
    return scores


def _gated(gate, state):
    """A zero gate erases any state, and a zero state an infinite gate."""
    is_erased = (gate == 0) | ((state == 0) & np.isinf(gate))
    return np.where(is_erased, 0, gate) * np.where(is_erased, 0, state)


def linear_recurrence(a, b, axis=0, reverse=False, initial=0):
    gates, states = (
        np.moveaxis(np.broadcast_to(a, b.shape), axis, 0),
        np.moveaxis(b, axis, 0).copy(),
    )
    state = initial
    for t in range(len(states))[:: -1 if reverse else 1]:
        states[t] = state = _gated(gates[t], state) + states[t]
    return np.moveaxis(states, 0, axis)


def selective_scan(x, delta, a, b, c, segment_ids=None, initial=0, return_state=False):
    y, last = np.zeros(x.shape), np.empty(x.shape[:-2] + a.shape)
    all_ids = np.zeros(x.shape[:-1]) if segment_ids is None else segment_ids
    for i in np.ndindex(x.shape[:-2]):
        h, ids = np.broadcast_to(initial, last.shape)[i], all_ids[i]
        real = np.flatnonzero(ids >= 0)
        for before, t in zip([*real[:1], *real], real, strict=False):
            restarts = ids[t] != ids[before]
            kept = 0 if restarts else np.exp(delta[i][t, :, None] * a) * h
            h = kept + np.outer(delta[i][t] * x[i][t], b[i][t])
            y[i][t] = h @ c[i][t]
        last[i] = h
    return (y, last) if return_state else y


def clip_by_norm(x, clip_value, axis=None, average=False):
    norm = reduce("norm2", x, axis, keepdims=True)
    measure = norm / max(_as_rows(x, axis)[0].shape[1], 1) if average else norm
    return x * clip_value / np.maximum(measure, clip_value)


def global_norm(tree):
    return np.sqrt(sum((leaf * leaf).sum() for leaf in tree))


def clip_by_global_norm(tree, clip_value):
    return [leaf * clip_value / max(global_norm(tree), clip_value) for leaf in tree]


def reduce_dot(x, y, **options):
    return reduce("sum", x * y, **options)


def xw_plus_b(x, w, b, transpose_a=False, transpose_b=False):
    return (x.T if transpose_a else x) @ (w.T if transpose_b else w) + b


def linear_cross_entropy(
    x,
    w,
    labels,
    b=0,
    weights=1,
    reduction="mean",
    label_smoothing=0,
    z_loss=0,
    soft_cap=None,
    temperature=1,
):
    is_real = labels >= 0
    z = np.where(is_real[..., None], x, 0) @ w + b
    z = z if soft_cap is None else soft_cap * np.tanh(z / soft_cap)
    z = z / temperature
    lse, classes = np.logaddexp.reduce(z, -1, initial=-np.inf), w.shape[1]
    target = (labels[..., None] == np.arange(classes)) * (1 - label_smoothing)
    with np.errstate(invalid="ignore"):  # with no classes
        losses = lse - ((target + label_smoothing / max(classes, 1)) * z).sum(-1) + z_loss * lse**2
    weights = np.where(is_real, weights, 0)
    losses = weights * np.where(is_real, losses, 0)
    total = abs(weights).sum() if reduction == "mean" else 1
    return losses if reduction == "none" else np.asarray(losses.sum() / total if total else 0.0)
