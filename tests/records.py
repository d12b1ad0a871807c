"""One record for each op. Every generic test runs from these."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import pytest

import jaxops
from tests import cuda_mode, numpy_ops, plain_ops
from tests.helpers import FORMS_OF, paths

HAS_FLOAT64 = "tpu" not in (FORMS_OF, jax.default_backend())
IS_GPU = FORMS_OF == "cuda" or jax.default_backend() == "gpu"
both_paths = pytest.mark.parametrize("implementation", paths())

_rng = np.random.default_rng(0)


def values(*shape):
    """Floats of either sign that are distinct, and away from zero and from overflow."""
    return np.asarray(_rng.uniform(0.5, 1.5, shape) * _rng.choice([-1, 1], shape))


def ids(*numbers):
    return np.array(numbers, np.int32)


class Sample:
    """Arguments by name. NumPy arrays, and lists of them, are data; the rest are options."""

    def __init__(self, **arguments):
        self.arrays = {k: v for k, v in arguments.items() if isinstance(v, np.ndarray | list)}
        self.options = {k: v for k, v in arguments.items() if k not in self.arrays}

    @property
    def floats(self):
        """The arrays that have gradients."""
        return {
            k: v for k, v in self.arrays.items() if jax.tree.leaves(v)[0].dtype.kind not in "iub"
        }

    def replace(self, **arguments):
        return Sample(**{**self.arrays, **self.options, **arguments})

    def astype(self, dtype):
        return self.replace(**jax.tree.map(lambda x: x.astype(dtype), self.floats))


@dataclasses.dataclass
class Record:
    name: str
    reference: Callable  # float64 NumPy
    plain: Callable | None  # plain JAX
    # All are tiny. Transforms are tried on the first: it has no kinks, and a batch of 4, 8 or
    # 12 along axis 0 of the arrays in `batched`. The others have odd and empty shapes.
    samples: list[Sample]
    # As the first sample, but so large that it takes the code that a user's data does, such as
    # scans of several levels.
    realistic: Sample
    batched: tuple[str, ...]
    gradients: tuple[str, ...]  # what the bp op returns, in order
    has_kernel: bool = True
    keeps_integers: bool = False

    def __post_init__(self):
        self.has_kernel &= "native" in paths()
        self.has_kernel &= not cuda_mode.SETTING or self.name in cuda_mode.OPS

    @property
    def op(self):
        return getattr(jaxops, self.name)

    @property
    def bp(self):
        return getattr(jaxops, f"{self.name}_bp")

    @property
    def implementations(self):
        return ["xla", "native"] if self.has_kernel else ["xla"]

    def gradients_of(self, arrays):
        return [name for name in self.gradients if name in arrays]

    def down_columns(self, x):
        """A sample in which each column of `x` is one slice, segment or sequence."""
        name, one_id = self.name, np.zeros(len(x), np.int32)
        if name == "linear_recurrence":
            return Sample(a=x, b=np.ones_like(x))
        if name == "gather_segment_reduce":
            edges = {"source_ids": np.arange(len(x), dtype=np.int32), "segment_ids": one_id}
            return Sample(data=x, **edges, num_segments=1, weights=np.full(len(x), 0.7, x.dtype))
        if name.startswith("segment_cum"):
            return Sample(data=x, segment_ids=one_id)
        if "segment" in name:
            return Sample(data=x, segment_ids=one_id, num_segments=1)
        arguments = {"y": np.full_like(x, 0.7)} if name == "reduce_dot" else {}
        return Sample(
            x=x, axis=0, **arguments, **({"clip_value": 2**-20} if "clip" in name else {})
        )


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
    return Record(
        kind,
        *references,
        samples,
        Sample(x=_large(*_MATRIX), axis=1),
        ("x",),
        ("x",),
        True,
        kind != "cumlogsumexp",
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
    batched, keeps_integers = ("data", "segment_ids"), kind != "cumlogsumexp"
    realistic = Sample(data=_large(*_ROWS), segment_ids=np.sort(_padded_ids(_SEGMENTS)))
    return Record(
        f"segment_{kind}", *references, samples, realistic, batched, ("data",), True, keeps_integers
    )


def _reduction(kind):
    ddof = {"ddof": 1} if kind in ("variance", "stdev") else {}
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
    has_kernel = kind not in ("sum", "mean", "norm1")
    keeps_integers = kind in ("sum", "prod", "max", "min")
    realistic = Sample(x=_large(*_MATRIX), axis=1)
    return Record(
        f"reduce_{kind}",
        *references,
        samples,
        realistic,
        ("x",),
        ("x",),
        has_kernel,
        keeps_integers,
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
    keeps_integers = kind in ("sum", "prod", "max", "min")
    samples, batched = _segment_samples(**options), ("data", "segment_ids")
    if options is fill:  # a shard or an example may leave a segment empty
        samples[0] = samples[0].replace(fill_value=0.0)
        samples.append(samples[0].replace(fill_value=None))
    realistic = samples[0].replace(
        data=_large(*_ROWS), segment_ids=_padded_ids(_SEGMENTS), num_segments=_SEGMENTS
    )
    if kind.startswith("arg"):
        return Record(name, references[0], None, samples, realistic, batched, (), False, True)
    return Record(name, *references, samples, realistic, batched, ("data",), True, keeps_integers)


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
    return Record(name, *references, samples, samples[0].replace(x=rows), ("x",), ("x",))


def _own(name, samples, large, batched, gradients, **traits):
    """`large` has what makes the first sample realistic."""
    references = getattr(numpy_ops, name), getattr(plain_ops, name)
    return Record(
        name, *references, samples, samples[0].replace(**large), batched, gradients, **traits
    )


def _graph(width, num_segments=2, **arguments):
    edges = {"source_ids": ids(0, 2, 1, 1, 3, 0, 2, -1), "segment_ids": ids(1, 0, 1, 0, 0, 9, 1, 1)}
    return Sample(data=values(3, *width), **edges, num_segments=num_segments, **arguments)


def _edge_ends(*row):
    ends = {"x_ids": ids(0, 2, 1, 1, 3, 0, 2, -1), "y_ids": ids(1, 0, 3, 0, 0, 9, 1, 1)}
    return Sample(x=values(3, *row), y=values(4, *row), **ends)


def state_space(rng, batch, length, channels, states):
    """Arrays for `selective_scan` whose states decay, as a model's do."""
    x, b, c = (rng.standard_normal((*batch, length, size)) for size in (channels, states, states))
    delta, a = rng.uniform(0.01, 0.5, x.shape), -rng.uniform(0.1, 2, (channels, states))
    return {"x": x, "delta": delta, "a": a, "b": b, "c": c}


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
        has_kernel=False,
        keeps_integers=True,
    ),
    _own(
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
    ),
    _own(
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
    ),
    _own(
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
    ),
    _own(
        "global_norm",
        [Sample(tree=tree) for tree in _trees],
        _large_tree,
        ("tree",),
        (),
        has_kernel=False,
    ),
    _own(
        "clip_by_global_norm",
        [
            Sample(tree=tree, clip_value=np.array(c))
            for tree, c in zip(_trees, (1.0, 9.0), strict=True)
        ],
        _large_tree,
        ("tree",),
        (),
        has_kernel=False,
    ),
    _own(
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
    ),
    _own(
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
    ),
    _own(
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
    ),
]
ALIASES = [f"unsorted_segment_{kind}" for kind in _SEGMENT_KINDS]
BY_NAME = {record.name: record for record in RECORDS}
DIFFERENTIABLE = [record for record in RECORDS if record.plain]
WITH_KERNELS = [record for record in RECORDS if record.has_kernel]
BY_COLUMN = [
    r for r in RECORDS if not re.search("global|xw_plus_b|^gather(_dot)?$|selective", r.name)
]
BY_COLUMN = [record for record in BY_COLUMN if record.name not in ALIASES]
_TAKES_COMPLEX = r"^cumsum|_(sum|mean)$|^gather$|norm2|sqnorm|global|clip|recurrence"
TAKE_COMPLEX = [r for r in RECORDS if re.search(_TAKES_COMPLEX, r.name)]
WITH_BP = [record for record in RECORDS if record.gradients]

# At the quick depth, the slower generic tests run on these alone.
QUICK = ("clip_by_norm", "reduce_dot", "xw_plus_b", "cumprod", "unsorted_segment_max")
# One op of each class. Among them are linear ops, and ops with a tangent rule of their own.
REPRESENTATIVES = (
    *QUICK,
    "segment_cumsum",
    "linear_recurrence",
    "selective_scan",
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


def depth_marks(name, quick, medium):
    """The marks of a test of this op. None names every op."""
    if quick is None or name in quick:
        return []
    return pytest.mark.medium if medium is None or name in medium else pytest.mark.full


def each(records, quick=QUICK, medium=REPRESENTATIVES):
    """Parametrize over `record`. `quick` and `medium` name the ops that run at those depths."""
    cases = [pytest.param(r, id=r.name, marks=depth_marks(r.name, quick, medium)) for r in records]
    return pytest.mark.parametrize("record", cases)
