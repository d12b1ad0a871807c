"""One record for each op. Every generic test runs from these."""

from functools import partial

import jax
import numpy as np
import pytest

from tests import families, numpy_ops, plain_ops
from tests.helpers import FORMS_OF, paths
from tests.samples import Sample, state_space

HAS_FLOAT64 = "tpu" not in (FORMS_OF, jax.default_backend())
IS_GPU = FORMS_OF == "cuda" or jax.default_backend() == "gpu"
both_paths = pytest.mark.parametrize("implementation", paths())

_rng = np.random.default_rng(0)


def values(*shape):
    """Floats of either sign that are distinct, and away from zero and from overflow."""
    return np.asarray(_rng.uniform(0.5, 1.5, shape) * _rng.choice([-1, 1], shape))


def ids(*numbers):
    return np.array(numbers, np.int32)


_LIMIT = float(np.finfo(np.float32).max)
_SUM = {"is_linear": True, "takes_complex": True}
_NORM = {"is_norm": True, "over_nothing": (0, 0)}
_EXTREME = {"keeps_integers": True, "finds_peak": True, "takes_fill": True}
_DEVIATION = {"deviates": True, "over_nothing": (np.nan, 0)}
_EXPONENTIAL = {"exponentiates": True, "finds_peak": True}
_SOFTMAX = _EXPONENTIAL | {"saves_float32": True}  # its output, before rounding
_POSITION = {"keeps_integers": True, "finds_peak": True, "has_kernel": False}
# What holds of a kind of arithmetic over axes, by segment and as a scan. See `families.Record`.
_ARITHMETIC = {
    "sum": _SUM | {"keeps_integers": True, "over_nothing": (0, 0)},
    "mean": _SUM | {"over_nothing": (np.nan, 0)},
    "sqrt_n": {"is_linear": True, "over_nothing": (None, 0)},
    "prod": {"keeps_integers": True, "multiplies": True, "over_nothing": (1, 1)},
    "max": _EXTREME | {"over_nothing": (-np.inf, -_LIMIT)},
    "min": _EXTREME | {"over_nothing": (np.inf, _LIMIT)},
    "norm1": _NORM,
    "norm2": _NORM | {"takes_complex": True},
    "norm_max": _NORM | {"finds_peak": True},
    "sqnorm": _NORM | {"takes_complex": True},
    "logsumexp": _EXPONENTIAL | {"over_nothing": (-np.inf, -np.inf)},
    "variance": _DEVIATION,
    "stdev": _DEVIATION | {"needs_two_elements": True},
    "softmax": _SOFTMAX | {"without_weight": 0},
    "log_softmax": _SOFTMAX | {"without_weight": -np.inf},
    "argmax": _POSITION | {"over_nothing": (None, -1)},
    "argmin": _POSITION | {"over_nothing": (None, -1)},
}


def _traits(kind, **more):
    return {"reduces_as": (kind,), **_ARITHMETIC[kind], **more}


def _scan_traits(kind, **more):
    return _traits(kind.removeprefix("cum"), over_nothing=None, **more)


# From 4096 elements, XLA reduces with other code on a CPU.
_MATRIX, _ROWS, _SEGMENTS = (64, 72), (512, 9), 24
_large_rng = np.random.default_rng(1)


def _large(*shape):
    return _large_rng.uniform(0.5, 1.5, shape) * _large_rng.choice([-1, 1], shape)


def _padded_ids(count):
    """An id for each of the rows, a few of which are -1."""
    return _large_rng.integers(-1, count, _ROWS[0], np.int32)


def _scan(kind):
    samples = [
        Sample(x=values(4, 3), axis=1),
        Sample(x=values(2, 3, 2), axis=(2, 0), exclusive=True, reverse=True),
        Sample(x=np.array([[1.5, 0], [0, 2], [-2, 0]]), axis=-2, reverse=True),
        Sample(x=values(2, 2), exclusive=True),
        Sample(x=values(2), axis=()),
        Sample(x=values()),
        Sample(x=values(0, 3), axis=0, exclusive=True),
        Sample(x=values(0, 3), axis=1),
    ]
    references = partial(numpy_ops.scan, kind), partial(plain_ops.scan, kind)
    realistic = Sample(x=_large(*_MATRIX), axis=1)
    return families.Scan(
        kind, *references, samples, realistic, ("x",), ("x",), **_scan_traits(kind)
    )


def _segment_scan(kind):
    samples = [
        Sample(data=values(4, 2), segment_ids=ids(7, 7, 7, -2)),
        Sample(data=values(5), segment_ids=ids(1, 1, 0, 1, 1), exclusive=True, reverse=True),
        Sample(data=values(2, 2, 9), segment_ids=ids([0, 1], [1, 1]), axis=1, exclusive=True),
        Sample(data=values(0, 2), segment_ids=ids()),
        Sample(data=values(2, 0), segment_ids=ids(0, 0), reverse=True),
        Sample(data=values(2, 3), segment_ids=ids([0, 1, 1], [1, 1, 0]), axis=-1, exclusive=True),
        Sample(data=values(3, 2, 2), segment_ids=ids([0, 1], [0, 0], [1, 0]), axis=0, reverse=True),
        Sample(data=values(2, 1, 2), segment_ids=ids([0], [0]), axis=1),
    ]
    references = partial(numpy_ops.segment_scan, kind), partial(plain_ops.segment_scan, kind)
    realistic = Sample(data=_large(*_ROWS), segment_ids=np.sort(_padded_ids(_SEGMENTS)))
    arrays, traits = (("data", "segment_ids"), ("data",)), _scan_traits(kind, takes_complex=False)
    return families.SegmentScan(
        f"segment_{kind}", *references, samples, realistic, *arrays, **traits
    )


def _reduction(kind):
    traits = _traits(
        kind,
        has_kernel=kind != "norm1",
        has_bp_kernel=kind not in ("sum", "mean"),
        fuses_input=kind in ("sum", "mean", "norm2", "sqnorm"),
        masks_without_kernel=kind in ("sum", "mean", "max", "min", "variance", "stdev"),
        takes_fill=False,
    )
    ddof = {"ddof": 1} if traits.get("deviates") else {}
    samples = [
        Sample(x=values(4, 3), axis=1),
        Sample(x=values(2, 3, 2), axis=(-1, 0), keepdims=True, **ddof),
        Sample(x=values(3, 4), axis=1, where=np.array([True, False, True, True])),
        Sample(x=values(2, 3), axis=1, where=np.array([[True], [False]])),
        Sample(x=values(3, 9)),
        Sample(x=values(2), axis=()),
        Sample(x=values()),
        Sample(x=values(0, 3), axis=0),
        Sample(x=values(0, 3), axis=1),
    ]
    references = partial(numpy_ops.reduce, kind), partial(plain_ops.reduce, kind)
    realistic = Sample(x=_large(*_MATRIX), axis=1)
    return families.Reduction(
        f"reduce_{kind}", *references, samples, realistic, ("x",), ("x",), **traits
    )


def _segment_samples(**options):
    # One of four shards has a segment of three rows: the deviation of two has no curvature.
    unsorted = ids(1, 0, 1, 2, 0, 1, 0, 0, 0, 1, 1, 0)
    return [
        Sample(data=values(12, 2), segment_ids=unsorted, num_segments=2),
        Sample(data=values(6), segment_ids=ids(3, -1, 3, 0, 9, 3), num_segments=5, **options),
        Sample(data=values(2, 2, 3, 3), segment_ids=ids([0, 1], [1, 1]), num_segments=2),
        Sample(data=values(2), segment_ids=np.array(0, np.int32), num_segments=1),
        Sample(data=values(0, 2), segment_ids=ids(), num_segments=3, **options),
        Sample(data=values(2, 2), segment_ids=ids(0, 1), num_segments=0),
        Sample(data=values(2, 0), segment_ids=ids(0, 1), num_segments=2),
    ]


def _segment(name):
    kind = name.partition("segment_")[2]
    fill, ddof = {"fill_value": np.array(0.25)}, {"ddof": 1}
    options = {"max": fill, "min": fill, "variance": ddof, "stdev": ddof}.get(kind, {})
    if "softmax" in kind:
        references = getattr(numpy_ops, name), getattr(plain_ops, name)
    else:
        references = partial(numpy_ops.segment, kind), partial(plain_ops.segment, kind)
    traits = _traits(kind, is_alias=name.startswith("unsorted") and kind in _SEGMENT_KINDS)
    samples, batched = _segment_samples(**options), ("data", "segment_ids")
    if options is fill:  # a shard or an example may leave a segment empty
        samples[0] = samples[0].replace(fill_value=0.0)
        samples.append(samples[0].replace(fill_value=None))
    realistic = samples[0].replace(
        data=_large(*_ROWS), segment_ids=_padded_ids(_SEGMENTS), num_segments=_SEGMENTS
    )
    if kind.startswith("arg"):
        return families.Segment(
            name, references[0], None, samples, realistic, batched, (), **traits
        )
    return families.Segment(name, *references, samples, realistic, batched, ("data",), **traits)


def _clip(name, bound):
    samples = [
        Sample(x=values(4, 3) * [[1], [0.1], [2], [0.2]], clip_value=np.array(bound), axis=1),
        Sample(x=values(2, 3, 2), clip_value=np.array(bound / 2), axis=(0, -1)),
        Sample(x=values(3, 9), clip_value=0.1),
        Sample(x=values(3), clip_value=0.4, axis=()),
        Sample(x=values(), clip_value=0.1),
        Sample(x=values(0, 3), clip_value=np.array(1.0), axis=0),
        Sample(x=values(0, 3), clip_value=1.0, axis=1),
    ]
    references = (
        partial(ops.clip_by_norm, average="avg" in name) for ops in (numpy_ops, plain_ops)
    )
    rows = _large(*_MATRIX) * np.geomspace(0.01, 10, _MATRIX[0])[:, None]  # some are clipped
    realistic = samples[0].replace(x=rows)
    traits = {"takes_complex": True, "needs_two_elements": True}
    return families.Clip(name, *references, samples, realistic, ("x",), ("x",), **traits)


def _own(family, name, samples, large, batched, gradients, **traits):
    """`large` has what makes the first sample realistic."""
    references = getattr(numpy_ops, name), getattr(plain_ops, name)
    return family(
        name, *references, samples, samples[0].replace(**large), batched, gradients, **traits
    )


def _graph(width, num_segments=2, **arguments):
    edges = {"source_ids": ids(0, 2, 1, 1, 3, 0, 2, -1), "segment_ids": ids(1, 0, 1, 0, 0, 9, 1, 1)}
    return Sample(data=values(3, *width), **edges, num_segments=num_segments, **arguments)


def _edge_ends(*row):
    ends = {"x_ids": ids(0, 2, 1, 1, 3, 0, 2, -1), "y_ids": ids(1, 0, 3, 0, 0, 9, 1, 1)}
    return Sample(x=values(3, *row), y=values(4, *row), **ends)


def _output_layer(labels, classes, features=3, **options):
    labels, rng = np.array(labels, np.int32), np.random.default_rng(2)
    shapes = {"x": (*labels.shape, features), "w": (features, classes), "b": (classes,)}
    floats = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    weights = np.asarray(rng.uniform(0.5, 1.5, labels.shape))
    return Sample(**floats, labels=labels, weights=weights, **options)


_trees = [[values(4, 2), values(3)], [values(), values(0, 2), values(2, 1, 2)]]
_large_tree = {"tree": [_large(*_MATRIX), _large(41)]}
_SEGMENT_KINDS = ["sum", "mean", "prod", "max", "min"]
_MORE_SEGMENT_KINDS = [
    "logsumexp",
    "softmax",
    "log_softmax",
    "variance",
    "stdev",
    "argmax",
    "argmin",
]

RECORDS = [
    *map(_scan, numpy_ops.SCANS),
    *map(_segment_scan, numpy_ops.SCANS),
    *(
        _reduction(kind)
        for kind in numpy_ops.REDUCERS
        if kind not in ("sqrt_n", "argmax", "argmin")
    ),
    *(_segment(f"segment_{kind}") for kind in _SEGMENT_KINDS + _MORE_SEGMENT_KINDS),
    *(_segment(f"unsorted_segment_{kind}") for kind in [*_SEGMENT_KINDS, "sqrt_n"]),
    _clip("clip_by_norm", 0.75),
    _clip("clip_by_avg_norm", 0.25),
    _own(
        families.Dot,
        "reduce_dot",
        [
            Sample(x=values(4, 3), y=values(4, 3), axis=1),
            Sample(x=values(2, 3, 2), y=values(2, 3, 2), axis=(-1, 0), keepdims=True),
            Sample(x=values(3), y=values(3), axis=()),
            Sample(x=values(), y=values()),
            Sample(x=values(0, 2), y=values(0, 2), axis=0),
        ],
        {"x": _large(*_MATRIX), "y": _large(*_MATRIX)},
        ("x", "y"),
        ("x", "y"),
        has_bp_kernel=False,
        fuses_input=True,
        keeps_integers=True,
        reduces_as=("sum",),
        linear_in=(["x"], ["y"]),
    ),
    _own(
        families.Dense,
        "xw_plus_b",
        [
            Sample(x=values(4, 3), w=values(3, 2), b=values(2)),
            Sample(x=values(3, 4), w=values(2, 3), b=values(2), transpose_a=True, transpose_b=True),
            Sample(x=values(3, 3), w=values(3, 3), b=values(3), transpose_a=True),
            Sample(x=values(2, 2, 3), w=values(3, 3), b=values(3), transpose_b=True),
            Sample(x=values(3), w=values(3, 2), b=values(2)),
            Sample(x=values(0, 3), w=values(3, 2), b=values(2)),
            Sample(x=values(2, 0), w=values(0, 2), b=values(2)),
        ],
        {"x": _large(*_MATRIX), "w": _large(_MATRIX[1], 41), "b": _large(41)},
        ("x",),
        ("x", "w", "b"),
        has_kernel=False,
        linear_in=(["x", "b"], ["w", "b"]),
    ),
    _own(
        families.OutputLayer,
        "linear_cross_entropy",
        [
            _output_layer([0, 4, -1, 2, 2, 1, 3, 0], 5, reduction="none", z_loss=0.1),
            _output_layer([[0, -1], [2, 1]], 3, label_smoothing=0.2, soft_cap=2.0),
            _output_layer(1, 2, reduction="sum"),
            _output_layer([0, 0], 1),
            _output_layer([-1, -1], 0),
            _output_layer([], 2),
            _output_layer([1, 0], 2).replace(x=np.zeros((2, 0)), w=np.zeros((0, 2))),
        ],
        _output_layer(np.arange(512) * 7 % 42 - np.arange(512) % 2, 41, 9).arrays,
        ("x", "labels", "weights"),
        ("x", "w", "b", "weights"),
        has_kernel=False,
        returns_float32=True,
        rounds_for_matmul=True,
    ),
    _own(
        families.Recurrence,
        "linear_recurrence",
        [
            Sample(a=values(4, 2), b=values(4, 2), initial=values(1), axis=1),
            Sample(a=values(9), b=values(3, 9), initial=values(9), reverse=True),
            Sample(a=np.array([[0.5], [0], [2]]), b=values(2, 3, 2), axis=-2),
            Sample(a=values(), b=values(0, 2), initial=values(2)),
            Sample(a=values(2, 0), b=values(2, 0)),
        ],
        {"a": _large_rng.uniform(0.5, 1, _MATRIX), "b": _large(*_MATRIX)},
        ("a", "b"),
        ("a", "b", "initial"),
        takes_complex=True,
        reduces_as=("sum",),
        linear_in=(["b", "initial"],),
        multiplies=True,
        saves_float32=True,  # the gradient of `b`, for that of `initial`
    ),
    _own(
        families.Messages,
        "gather_segment_reduce",
        [
            _graph([2], weights=values(8)),
            _graph([9], 3, reduction="max", weights=values(8), fill_value=np.array(0.25)),
            _graph([], reduction="min"),
            _graph([2, 2], 3, reduction="mean", weights=values(8)),
            _graph([0], weights=values(8)),
            _graph([2], 0, weights=values(8)),
            _graph([2], weights=values(8)).replace(data=values(0, 2)),
            _graph([2]).replace(source_ids=ids(), segment_ids=ids()),
            _graph([2, 3], weights=values(8, 2)),
            _graph([3, 2], 3, reduction="max", weights=values(8, 3), fill_value=np.array(0.25)),
            _graph([2], reduction="mean", weights=values(8, 2)),
            _graph([2, 0], weights=values(8, 2)),
        ],
        {
            "data": _large(97, _ROWS[1]),
            "source_ids": _padded_ids(97),
            "segment_ids": _padded_ids(_SEGMENTS),
            "weights": _large(_ROWS[0]),
            "num_segments": _SEGMENTS,
        },
        ("source_ids", "segment_ids", "weights"),
        ("data", "weights"),
        reduces_as=("sum", "mean", "max", "min"),
        linear_in=(["data"], ["weights"]),
    ),
    _own(
        families.Tree,
        "global_norm",
        [Sample(tree=tree) for tree in _trees],
        _large_tree,
        ("tree",),
        (),
        has_bp_kernel=False,
        fuses_input=True,
        takes_complex=True,
        reduces_as=("norm2",),
        is_norm=True,
    ),
    _own(
        families.Tree,
        "clip_by_global_norm",
        [
            Sample(tree=tree, clip_value=np.array(c))
            for tree, c in zip(_trees, (1.0, 9.0), strict=True)
        ],
        _large_tree,
        ("tree",),
        (),
        takes_complex=True,
    ),
    _own(
        families.Gather,
        "gather",
        [
            Sample(data=values(3, 2), ids=ids(0, 2, 1, 1, 3, 0, 2, -1)),
            Sample(data=values(3), ids=ids(2, -1, 2, 0).reshape(2, 2)),
            Sample(data=values(2, 3, 3), ids=ids(1).reshape(())),
            Sample(data=values(0, 2), ids=ids(0, -1)),
            Sample(data=values(3, 0), ids=ids(0, 1)),
            Sample(data=values(3, 2), ids=ids()),
        ],
        {"data": _large(97, _ROWS[1]), "ids": _padded_ids(97)},
        ("ids",),
        ("data",),
        keeps_integers=True,
        **_SUM,
    ),
    _own(
        families.EdgeDot,
        "gather_dot",
        [
            _edge_ends(2),
            _edge_ends(2, 5),
            _edge_ends(2, 0),
            _edge_ends(2).replace(x_ids=ids([0, 2], [2, 5]), y_ids=ids([1, 3], [0, 0])),
            _edge_ends(2).replace(y=values(0, 2)),
            _edge_ends(2).replace(x_ids=ids(), y_ids=ids()),
        ],
        {
            "x": _large(97, 3, 5),
            "y": _large(_SEGMENTS, 3, 5),
            "x_ids": _padded_ids(97),
            "y_ids": _padded_ids(_SEGMENTS),
        },
        ("x_ids", "y_ids"),
        ("x", "y"),
        linear_in=(["x"], ["y"]),
    ),
    _own(
        families.StateSpace,
        "selective_scan",
        [
            Sample(
                **state_space(_rng, (4,), 3, 2, 2),
                segment_ids=ids([0, 0, 1], [1, -1, 1], [-1, 1, 1], [3, 2, 3]),
                initial=values(4, 2, 2),
            ),
            Sample(**state_space(_rng, (), 5, 3, 2), initial=values(2), return_state=True),
            Sample(**state_space(_rng, (2, 1), 1, 1, 1), return_state=True),
            Sample(**state_space(_rng, (1,), 0, 2, 2), initial=values(2, 2), return_state=True),
            Sample(**state_space(_rng, (0,), 2, 2, 2)),
            Sample(**state_space(_rng, (), 2, 0, 2)),
            Sample(**state_space(_rng, (), 2, 2, 0)),
        ],
        {
            **state_space(_large_rng, (4,), 37, 11, 3),
            "segment_ids": np.where(
                np.arange(37) % 11 < 9, np.sort(_large_rng.integers(3, size=(4, 37), dtype="i")), -1
            ),
            "initial": _large(4, 11, 3),
        },
        ("x", "delta", "b", "c", "segment_ids", "initial"),
        ("x", "delta", "a", "b", "c", "initial"),
        linear_in=(["x", "initial"], ["b", "initial"], ["c"]),
    ),
]
BY_NAME = {record.name: record for record in RECORDS}
DIFFERENTIABLE = [record for record in RECORDS if record.plain]
WITH_KERNELS = [record for record in RECORDS if record.has_kernel]
BY_COLUMN = [r for r in RECORDS if hasattr(r, "down_columns") and not r.is_alias]
TAKE_COMPLEX = [record for record in RECORDS if record.takes_complex]
WITH_BP = [record for record in RECORDS if record.gradients]

# At the quick depth, the slower generic tests run on these alone.
QUICK = ("clip_by_norm", "reduce_dot", "xw_plus_b", "cumprod", "unsorted_segment_max")
# One op of each class. Among them are linear ops, and ops with a tangent rule of their own.
REPRESENTATIVES = (
    *QUICK,
    "segment_cumsum",
    "linear_recurrence",
    "selective_scan",
    "linear_cross_entropy",
    "reduce_prod",
    "reduce_stdev",
    "segment_mean",
    "segment_variance",
    "segment_softmax",
    "segment_argmax",
    "gather",
    "gather_dot",
    "gather_segment_reduce",
    "global_norm",
    "clip_by_global_norm",
)
# For the costliest tests. Between them, these take each family's code.
FEW = (*QUICK, "linear_recurrence", "segment_softmax", "gather_segment_reduce")


def depth_marks(name, quick, medium):
    """The marks of a test of this op. None names every op."""
    if quick is None or name in quick:
        return []
    return pytest.mark.medium if medium is None or name in medium else pytest.mark.full


def each(records, quick=QUICK, medium=REPRESENTATIVES):
    """Parametrize over `record`. `quick` and `medium` name the ops that run at those depths."""
    cases = [pytest.param(r, id=r.name, marks=depth_marks(r.name, quick, medium)) for r in records]
    return pytest.mark.parametrize("record", cases)
