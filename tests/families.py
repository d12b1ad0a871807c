"""What a record holds, and how each family of ops is given data of any shape."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxops
from tests import cuda_mode
from tests.helpers import paths
from tests.samples import Sample, state_space

# (outer, length, inner), scanned or reduced along the middle axis.
VIEWS = [
    (301, 5, 1),  # rows shorter than a vector, in several blocks
    (45, 2, 3),
    (21, 1, 3),
    (11, 4203, 1),  # several bundles of several tiles, with tails
    (1, 77, 1),
    (3, 70_001, 1),  # few and long: chunks, pieces and threads
    (2, 2077, 3),  # narrower than a vector: interleaved, in two pieces
    (9, 70, 2),  # and gathered
    (3, 33, 11),  # an overlapping last vector
    (1, 150, 2051),  # strips, with pieces and checkpoints
]
# (rows, width, segments)
TABLES = [
    (140_000, 1, 700),  # private tables, and vectors of rows with and without repeats
    (5000, 3, 6000),  # more segments than rows
    (9000, 19, 5),
    (12_000, 35, 4000),  # too large a table, so the rows are sorted
]
# (batch, length, channels, states): tails of chunks, vectors and strips
STATE_SPACES = [(3, 16, 64, 16), (2, 211, 139, 5), (9, 33, 3, 1), (1, 1, 72, 40)]
SIZES = st.sampled_from([5, 9, 1, 2, 3, 17, 0])


@dataclasses.dataclass
class Record:
    """A family may define these, and the tests that need one run on the families that do.

    `down_columns(x)`: a sample in which each column of `x` is one slice, segment or sequence.
    `large_samples(rng)`: samples that reach every loop of the kernels.
    `layout(draw, x)`: a sample around `x` with random options. Its arrays are yet to be filled.
    `of_size(rng, length, width, count, turn)`: a sample whose slices, sequences or ids have that
    `length`, with `count` segments or classes. `turn`, from 0 to 3, chooses among its options.
    `reduce_rows(x, kind, implementation)`: the reduction `kind` of the rows of `x`. Where the op
    can leave rows out, it is given some of NaN too.
    """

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
    has_bp_kernel: bool = True  # if not, XLA fuses its gradient into whatever reads it
    keeps_integers: bool = False
    takes_complex: bool = False
    returns_float32: bool = False  # for half types too
    is_alias: bool = False  # it differs from another op in name alone

    # Its arithmetic.
    reduces_as: tuple[str, ...] = ()  # the kinds that `reduce_rows` takes
    over_nothing: tuple[float | None, float] | None = None  # an empty slice, and an empty segment
    is_linear: bool = False
    linear_in: tuple[list[str], ...] = ()  # if not in all its arrays, then in each of these sets
    is_norm: bool = False
    multiplies: bool = False
    exponentiates: bool = False
    finds_peak: bool = False  # it compares each element with the peak of its group
    deviates: bool = False  # from the mean; it takes `ddof`
    needs_two_elements: bool = False  # with one, its gradient is zero and plain JAX's is not
    takes_fill: bool = False
    without_weight: float | None = None  # what a softmax gives an element that has no weight
    # Its code.
    rounds_for_matmul: bool = False  # each share of a half-precision gradient, before it is added
    fuses_input: bool = False  # an input that is computed, or transposed, takes the portable path
    masks_without_kernel: bool = False  # a `where` takes the portable path
    saves_float32: bool = False  # its kernel holds a whole float32 array for half-precision data

    # Its family.
    by_segment = False
    is_scan = False
    clips = False
    takes_tree = False
    loops = False  # on the portable path
    splits_on_auto_mesh = False  # its kernel does
    longest_reference = np.inf  # the most steps that its NumPy reference takes in good time

    def _repr_pretty_(self, printer, cycle):
        printer.text(self.name)  # in Hypothesis's reports

    def __post_init__(self):
        self.has_kernel &= "native" in paths()
        self.has_kernel &= not cuda_mode.SETTING or self.name in cuda_mode.OPS
        self.has_bp_kernel &= self.has_kernel

    @property
    def op(self):
        return getattr(jaxops, self.name)

    @property
    def bp(self):
        return getattr(jaxops, f"{self.name}_bp")

    @property
    def implementations(self):
        return ["xla", "native"] if self.has_kernel else ["xla"]

    @property
    def is_softmax(self):
        return self.without_weight is not None

    @property
    def has_constant_slope(self):
        """Whether the gradient of its first array is the same whatever that holds."""
        return self.is_linear or [next(iter(self.realistic.floats))] in self.linear_in

    def gradients_of(self, arrays):
        return [name for name in self.gradients if name in arrays]

    def data(self, rng, *shape):
        """Normal values, or factors whose products stay in range."""
        normal = rng.standard_normal(shape)
        return np.exp(normal / 300) if self.multiplies else normal

    def options(self, draw):
        if self.is_scan:
            return {"exclusive": draw(st.booleans()), "reverse": draw(st.booleans())}
        return {"ddof": draw(st.integers(0, 2))} if self.deviates else {}


def _an_axis_of(x):
    return st.integers(0, x.ndim - 1)


def _after_nans(x):
    """`x` after two rows of NaN, and ids that put only its own rows in segment 0."""
    return jnp.concatenate([jnp.full_like(x[:2], np.nan), x]), np.array([-1, 1] + [0] * len(x))


class Reduction(Record):
    def down_columns(self, x):
        return Sample(x=x, axis=0)

    def over_view(self, rng, view, exclusive, reverse):
        return Sample(x=self.data(rng, *view), axis=1)

    def of_size(self, rng, length, width, count, turn):
        view = (width, length) if turn < 2 else (3, length, width)
        return self.over_view(rng, view, exclusive=turn % 2 == 1, reverse=turn in (1, 2))

    def large_samples(self, rng):
        views = [view for view in VIEWS if view[1] > 1 or not self.needs_two_elements]
        for i, view in enumerate(views):
            yield self.over_view(rng, view, exclusive=i % 3 != 1, reverse=i % 2 == 1)

    def layout(self, draw, x):
        options = self.options(draw)
        return Sample(x=x, axis=tuple(draw(st.sets(_an_axis_of(x), min_size=1))), **options)

    def reduce_rows(self, x, kind, implementation):
        if implementation != "xla":
            return self.op(x.T, 1, implementation=implementation)
        padded, ids = _after_nans(x)
        return self.op(padded, 0, where=(ids == 0)[:, None], implementation=implementation)


class Dot(Record):
    def of_size(self, rng, length, width, count, turn):
        x, y = self.data(rng, 2, width, length)
        return Sample(x=x, y=y, axis=1 - turn % 2)

    def large_samples(self, rng):
        for view in VIEWS:
            yield Sample(x=self.data(rng, *view), y=self.data(rng, *view), axis=1)

    def layout(self, draw, x):
        return Sample(x=x, y=x, axis=tuple(draw(st.sets(_an_axis_of(x), min_size=1))))

    def down_columns(self, x):
        return Sample(x=x, y=np.full_like(x, 0.7), axis=0)

    def reduce_rows(self, x, kind, implementation):
        return self.op(x, jnp.ones_like(x), 0, implementation=implementation)


class Dense(Record):
    def of_size(self, rng, length, width, count, turn):
        x, w = self.data(rng, length, width), self.data(rng, width, count) / width**0.5
        return Sample(x=x, w=w, b=self.data(rng, count))


class OutputLayer(Dense):
    def of_size(self, rng, length, width, count, turn):
        options = [{}, {"label_smoothing": 0.1}, {"soft_cap": 2.0}, {"reduction": "none"}][turn]
        labels = np.append(np.int32(0), rng.integers(-1, count, length - 1, np.int32))
        layer = super().of_size(rng, length, width, count, turn)
        return layer.replace(labels=labels, weights=rng.uniform(0.5, 1.5, length), **options)


class Clip(Reduction):
    clips = True

    def down_columns(self, x):
        return Sample(x=x, axis=0, clip_value=2**-20)

    def over_view(self, *args, **flags):
        return super().over_view(*args, **flags).replace(clip_value=np.array(0.003))

    def options(self, draw):
        return {"clip_value": draw(st.sampled_from([1.1, 0.0, 0.3, np.inf]))}


class Tree(Record):
    takes_tree = True

    def of_size(self, rng, length, width, count, turn):
        return self.samples[0].replace(tree=[self.data(rng, width, length), self.data(rng, count)])

    def large_samples(self, rng):
        """Leaves that share one of the kernel's pieces, and leaves that span several."""
        for shapes in [(3,), (0, 2), (), (41, 9)], [(7,), (40_001,), (0,), (130, 129), (5,), (33,)]:
            yield self.samples[0].replace(tree=[self.data(rng, *shape) for shape in shapes])

    def reduce_rows(self, x, kind, implementation):
        return jax.vmap(lambda x: self.op([x[:1], x[1:]], implementation=implementation), 1)(x)


class Scan(Reduction):
    is_scan = splits_on_auto_mesh = True

    def over_view(self, rng, view, exclusive, reverse):
        return Sample(x=self.data(rng, *view), axis=1, exclusive=exclusive, reverse=reverse)

    def reduce_rows(self, x, kind, implementation):
        return self.op(x, 0, implementation=implementation)[-1]


class Recurrence(Scan):
    longest_reference = 2049

    def down_columns(self, x):
        return Sample(a=x, b=np.ones_like(x))

    def over_view(self, rng, view, exclusive, reverse):
        a, b = rng.uniform(-1, 1.1, view), rng.standard_normal(view)
        return Sample(a=a, b=b, initial=rng.standard_normal(view[::2]), axis=1, reverse=reverse)

    def layout(self, draw, x):
        return Sample(a=x, b=x, axis=draw(_an_axis_of(x)), reverse=draw(st.booleans()))

    def reduce_rows(self, x, kind, implementation):
        return self.op(1.0, x, implementation=implementation)[-1]


class StateSpace(Record):
    loops = True  # over chunks, which spares it the states of all steps

    def of_size(self, rng, length, width, count, turn):
        arrays = state_space(rng, (1 + turn,), length, width % 40, 1 + count % 19)
        return Sample(**arrays, return_state=turn % 2 == 1)

    def large_samples(self, rng):
        for batch, length, channels, states in STATE_SPACES:
            yield Sample(
                **state_space(rng, (batch,), length, channels, states),
                segment_ids=np.sort(rng.integers(4, size=(batch, length), dtype=np.int32)),
                initial=rng.standard_normal((channels, states)),
            )


class ByIds(Record):
    def of_size(self, rng, length, width, count, turn):
        ids = rng.integers(-1, count, length, np.int32)
        return self.over_ids(rng, ids, width, count + 1, 3 - turn)

    def large_samples(self, rng):
        for turn, (rows, width, count) in enumerate(TABLES):
            yield self.over_ids(
                rng, rng.integers(-1, count + 1, rows, np.int32), width, count, turn
            )


class Gather(ByIds):
    def over_ids(self, rng, ids, width, count, turn=0):
        return Sample(data=self.data(rng, count, width), ids=ids)

    def layout(self, draw, x):
        return Sample(data=x, ids=np.empty(draw(SIZES), np.int32))


class EdgeDot(ByIds):
    def over_ids(self, rng, ids, width, count, turn=0):
        ends = {"x_ids": rng.permutation(ids), "y_ids": ids}
        return Sample(x=self.data(rng, count, width), y=self.data(rng, count - 1, width), **ends)

    def layout(self, draw, x):
        table, edges = x if x.ndim > 1 else x[:, None], np.empty(draw(SIZES), np.int32)
        return Sample(x=table, y=table, x_ids=edges, y_ids=edges)


class Segment(ByIds):
    by_segment = True

    def down_columns(self, x):
        return Sample(data=x, segment_ids=np.zeros(len(x), np.int32), num_segments=1)

    def over_ids(self, rng, ids, width, count, turn=0):
        fill = {"fill_value": 0.0} if self.takes_fill else {}
        data = self.data(rng, len(ids), width)
        return Sample(data=data, segment_ids=ids, num_segments=count, **fill)

    def options(self, draw):
        count = {} if self.is_scan else {"num_segments": draw(st.sampled_from([3, 1, 20]))}
        return super().options(draw) | count

    def layout(self, draw, x):
        return Sample(data=x, segment_ids=np.empty(len(x), np.int32), **self.options(draw))

    def reduce_rows(self, x, kind, implementation):
        return self.op(*_after_nans(x), 2, implementation=implementation)[0]


class SegmentScan(Segment):
    is_scan = True

    def down_columns(self, x):
        return Sample(data=x, segment_ids=np.zeros(len(x), np.int32))

    def over_ids(self, rng, ids, width, count, turn=0):
        flags = {"exclusive": turn % 2 == 0, "reverse": turn > 1}
        return Sample(data=self.data(rng, len(ids), width), segment_ids=np.sort(ids), **flags)

    def over_view(self, rng, view, exclusive, reverse):
        data = self.data(rng, *view)
        # Runs of one step, and runs of many tiles.
        starts = rng.random(view[:2]) < np.where(np.arange(view[1]) < 40, 0.3, 2 / view[1])
        ids = starts.cumsum(1, np.int32)
        return Sample(data=data, segment_ids=ids, axis=1, exclusive=exclusive, reverse=reverse)

    def reduce_rows(self, x, kind, implementation):
        return self.op(*_after_nans(x), reverse=True, implementation=implementation)[2]


class Messages(Segment):
    def down_columns(self, x):
        sources, weights = np.arange(len(x), dtype=np.int32), np.full(len(x), 0.7, x.dtype)
        return super().down_columns(x).replace(source_ids=sources, weights=weights)

    def over_ids(self, rng, ids, width, count, turn=0):
        edges = {"source_ids": rng.permutation(ids), "weights": self.data(rng, len(ids))}
        reduction = ["sum", "min", "mean", "max"][turn]
        fill = {"fill_value": 0.0} if reduction in ("max", "min") else {}
        options = {"num_segments": count, "reduction": reduction, **fill}
        return Sample(data=self.data(rng, count, width), segment_ids=ids, **edges, **options)

    def layout(self, draw, x):
        options, edges = self.options(draw), np.empty(draw(SIZES), np.int32)
        weights = np.empty(edges.shape + x.shape[1 : 1 + draw(_an_axis_of(x))], np.float32)
        options["reduction"] = draw(st.sampled_from(["max", "sum", "mean", "min"]))
        return Sample(data=x, source_ids=edges, segment_ids=edges, weights=weights, **options)

    def reduce_rows(self, x, kind, implementation):
        padded, ids = _after_nans(x)
        options = {"reduction": kind, "implementation": implementation}
        return self.op(padded, np.arange(len(ids)), ids, 2, **options)[0]
