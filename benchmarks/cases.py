"""What is measured: each op's main shapes, uses in models, and searches for cliffs."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Maker = Callable[[np.random.Generator], list[Any]]


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    label: str
    make: Maker
    options: dict[str, Any]
    dtype: str = "float32"
    vmapped: bool = False  # over the first axis of every array but those that are `shared`
    shared: tuple[int, ...] = ()
    mesh: str | None = None  # "Auto" or "Explicit": the first axis is sharded over every device
    last_is_named: str | None = None  # for an array that goes by keyword

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of the case's arrays alone."""

        def bound(*arrays: Any) -> Any:
            if not self.last_is_named:
                return function(*arrays, **self.options)
            return function(*arrays[:-1], **{self.last_is_named: arrays[-1]}, **self.options)

        return bound

    @property
    def title(self) -> str:
        return f"{self.op} {self.label}"


_MAIN_OPS = [
    "cumprod",
    "cumsum",
    "cumlogsumexp",
    "linear_recurrence",
    "segment_cumprod",
    "unsorted_segment_max",
    "unsorted_segment_min",
    "segment_softmax",
    "segment_mean",
    "segment_sum",
    "gather_segment_reduce",
    "reduce_prod",
    "reduce_max",
    "reduce_min",
    "reduce_norm_max",
    "reduce_stdev",
    "reduce_variance",
    "reduce_logsumexp",
    "clip_by_norm",
    "reduce_norm2",
    "reduce_sqnorm",
    "reduce_norm1",
    "reduce_sum",
    "reduce_mean",
    "reduce_dot",
    "xw_plus_b",
    "clip_by_global_norm",
]

_SCANS = [((16384, 192), 1), ((1024, 4096), 0), ((1 << 22,), 0), ((64, 256, 256), 1)]
_SLICES = [((4096, 1024), 1), ((4096, 1024), 0), ((4096, 1024), None), ((65536, 64), 1)]
_RECURRENCES = [((4096, 768), 0), ((16, 2048, 128), 1), ((2048, 2048), 1)]
_SEGMENTS = [((200_000, 64), 10_000), ((250_000, 32), 128), ((4_000_000,), 50_000)]


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _data(op: str, rng: np.random.Generator, shape: Shape, length: int) -> np.ndarray:
    """Normal values, but factors whose product over `length` of them stays near 1."""
    normal = rng.standard_normal(shape)
    return np.exp(normal / np.sqrt(length)) if "prod" in op else normal


def _over_axis(op: str, shape: Shape, axis: int | None, vmapped: bool = False) -> Case:
    def make(rng: np.random.Generator) -> list[Any]:
        length = int(np.prod(shape)) if axis is None else shape[axis + vmapped]
        if op == "linear_recurrence":
            return [rng.uniform(0.5, 1, shape), rng.standard_normal(shape)]
        return [_data(op, rng, shape, length) for _ in range(2 if op == "reduce_dot" else 1)]

    options = {"axis": axis} | ({"clip_value": 1.0} if op == "clip_by_norm" else {})
    label = f"{'vmap ' * vmapped}{_text(shape)} axis {axis}"
    return Case(op, label, make, options, vmapped=vmapped)


def _over_ids(op: str, shape: Shape, segments: int, ids: str = "random") -> Case:
    vmapped, is_scan = ids == "vmap", op == "segment_cumprod"
    rows = shape[: 1 + vmapped]

    def make(rng: np.random.Generator) -> list[Any]:
        labels = rng.integers(1 if ids == "equal" else segments, size=rows, dtype=np.int32)
        labels = np.sort(labels) if is_scan or ids == "sorted" else labels
        length = rows[-1] if ids == "equal" else 1 + rows[-1] // segments
        return [_data(op, rng, shape, length), labels]

    label = f"{_text(shape)} to {segments}" + ("" if ids == "random" else f", {ids}")
    return Case(op, label, make, {} if is_scan else {"num_segments": segments}, vmapped=vmapped)


def _graph(nodes: int, edges: int, width: int, reduction: str) -> Case:
    def make(rng: np.random.Generator) -> list[Any]:
        sources, targets = rng.integers(nodes, size=(2, edges), dtype=np.int32)
        return [rng.standard_normal((nodes, width)), sources, targets]

    options = {"num_segments": nodes, "reduction": reduction}
    return Case(
        "gather_segment_reduce", f"{nodes}x{width}, {edges} edges, {reduction}", make, options
    )


def _normals(op: str, label: str, shapes: list[Shape]) -> Case:
    def make(rng: np.random.Generator) -> list[Any]:
        arrays = [rng.standard_normal(shape) for shape in shapes]
        return [arrays] if op == "clip_by_global_norm" else arrays

    return Case(op, label, make, {"clip_value": 1.0} if op == "clip_by_global_norm" else {})


def main_cases() -> Iterator[Case]:
    for op in _MAIN_OPS:
        if op.startswith("cum"):
            yield from (_over_axis(op, *shape) for shape in _SCANS)
        elif op == "linear_recurrence":
            yield from (_over_axis(op, *shape) for shape in _RECURRENCES)
        elif op == "gather_segment_reduce":
            yield from (_graph(20_000, 250_000, 64, reduction) for reduction in ("sum", "max"))
        elif "segment" in op:
            yield from (_over_ids(op, *shape) for shape in _SEGMENTS)
        elif op == "xw_plus_b":
            for m, k, n in [(1024, 1024, 1024), (8192, 256, 256)]:
                yield _normals(op, _text((m, k, n)), [(m, k), (k, n), (n,)])
        elif op == "clip_by_global_norm":
            yield _normals(op, "4 layers of 1024x1024", [(1024, 1024), (1024,)] * 4)
        else:
            yield from (_over_axis(op, *shape) for shape in _SLICES)


def _in_other_dtypes(case: Case) -> Iterator[Case]:
    for dtype in ("bfloat16", "float64"):
        yield dataclasses.replace(case, label=f"{case.label}, {dtype}", dtype=dtype)


def cliff_cases() -> Iterator[Case]:
    awkward = [((100,), 0), ((30, 33), 1), ((10_000,), 0), ((100, 1000), 1), ((300_000, 1), 1)]
    awkward += [((100_000, 3), 1), ((100_000, 3), 0), ((10_000, 33), 1), ((10_000, 33), 0)]
    awkward += [((100, 1000, 3), 1), ((100, 100, 33), 1)]
    over_axes = ["cumsum", "cumprod", "cumlogsumexp", "linear_recurrence", "clip_by_norm"]
    over_axes += [f"reduce_{name}" for name in ("sum", "dot", "prod", "max", "norm2", "stdev")]
    for op in [*over_axes, "reduce_logsumexp"]:
        # Plain JAX's gradient of the deviation of one element is NaN, so there is no contest.
        shapes = [s for s in awkward if op != "reduce_stdev" or s[0][s[1]] > 1]
        yield from (_over_axis(op, *shape) for shape in shapes)
        yield _over_axis(op, (1000, 256), 0, vmapped=True)
        yield from _in_other_dtypes(_over_axis(op, (1000, 256), 1))
    for op in ("cumprod", "reduce_prod"):
        for shape in [(4096, 256), (256, 4096)]:
            label = f"{_text(shape)} axis 1, decaying"
            yield Case(op, label, lambda rng, shape=shape: [rng.uniform(size=shape)], {"axis": 1})  # type: ignore[misc]

    spread = [((100,), 10), ((1000, 3), 100), ((100_000,), 1000), ((100_000, 3), 1000)]
    spread += [((10_000, 33), 1000), ((1000, 33), 100_000), ((10_000,), 1_000_000)]
    for op in (
        "segment_sum",
        "segment_mean",
        "unsorted_segment_max",
        "segment_softmax",
        "segment_cumprod",
    ):
        yield from (_over_ids(op, *shape) for shape in spread)
        yield _over_ids(op, (300_000,), 1000, "equal")
        yield _over_ids(op, (30_000, 32), 10_000, "equal")
        yield _over_ids(op, (300_000,), 10_000, "sorted")
        yield _over_ids(op, (100, 300, 16), 30, "vmap")
        yield from _in_other_dtypes(_over_ids(op, (30_000, 32), 1000))
    for reduction in ("sum", "max"):
        for size in [(30, 100, 3), (10_000, 100_000, 1), (1000, 10_000, 33), (100_000, 1000, 33)]:
            yield _graph(*size, reduction)


def _spoiled(case: Case, label: str, index: int, value: float) -> Case:
    """`case`, with `value` in a tenth of one array."""

    def make(rng: np.random.Generator) -> list[Any]:
        arrays = case.make(rng)
        arrays[index][rng.random(arrays[index].shape) < 0.1] = value
        return arrays

    return dataclasses.replace(case, label=f"{case.label}, {label}", make=make)


def usage_cases() -> Iterator[Case]:
    """Data as models have it: decaying, masked, padded, narrow, half, batched and sharded."""
    yield Case(
        "cumprod", "4096x1000 axis 1, uniform", lambda rng: [rng.random((4096, 1000))], {"axis": 1}
    )
    yield from (_over_ids("segment_softmax", (200_000, width), 20_000) for width in range(1, 9))
    for shape in _SEGMENTS:
        yield _spoiled(_over_ids("segment_softmax", *shape), "a tenth masked", 0, -1e9)
    yield _spoiled(_over_ids("segment_sum", *_SEGMENTS[2]), "a tenth padding", 1, -1)
    for op, layout in [("cumsum", _SCANS[0]), ("cumsum", _SCANS[1]), ("clip_by_norm", _SLICES[0])]:
        yield next(_in_other_dtypes(_over_axis(op, *layout)))
    for op in ("reduce_sum", "reduce_mean", "reduce_dot"):
        yield from (next(_in_other_dtypes(_over_axis(op, *layout))) for layout in _SLICES)
    yield _normals("clip_by_global_norm", "300 leaves", [(128, 384), (384,)] * 150)

    def bags(rng: np.random.Generator) -> list[Any]:
        ids = [rng.integers(count, size=(64, 50), dtype=np.int32) for count in (100_000, 8)]
        return [rng.standard_normal((100_000, 64)), *ids]

    label, options = "vmap 64 bags of 50, one table", {"num_segments": 8, "reduction": "sum"}
    yield Case("gather_segment_reduce", label, bags, options, vmapped=True, shared=(0,))
    for mesh in ("Auto", "Explicit"):
        case = _over_axis("linear_recurrence", *_RECURRENCES[1])
        yield dataclasses.replace(case, label=f"{case.label}, {mesh} mesh", mesh=mesh)


def _attention(op: str, nodes: int, edges: int, heads: int, width: int, is_sorted: bool) -> Case:
    def make(rng: np.random.Generator) -> list[Any]:
        sources, targets = rng.integers(nodes, size=(2, edges), dtype=np.int32)
        ids = sources, np.sort(targets) if is_sorted else targets
        x, y = rng.standard_normal((2, nodes, heads, width))
        return [x, y, *ids] if op == "gather_dot" else [x, *ids, rng.random((edges, heads))]

    label = f"{nodes}x{heads}x{width}, {edges} edges" + ", sorted" * is_sorted
    if op == "gather_dot":
        return Case(op, label, make, {})
    options = {"num_segments": nodes, "reduction": "sum"}
    return Case(op, f"{label}, weighted", make, options, last_is_named="weights")


def graph_cases() -> Iterator[Case]:
    """The steps of graph attention, and a graph too large for the caches."""
    for op in ("gather_segment_reduce", "gather_dot"):
        for layout in [(8, 8, False), (4, 32, False), (8, 8, True), (8, 4, False)]:
            yield _attention(op, 20_000, 200_000, *layout)
    for features in (64, 128):  # a weight for each, as in SchNet
        yield _attention("gather_segment_reduce", 20_000, 200_000, features, 1, False)
    for width in (8, 64):

        def rows(rng: np.random.Generator, width: int = width) -> list[Any]:
            return [rng.standard_normal((20_000, width)), rng.integers(20_000, size=200_000)]

        yield Case("gather", f"20000x{width}, 200000 edges", rows, {})
    yield _graph(100_000, 1_000_000, 64, "sum")


def _state_space(batch: int, length: int, channels: int, states: int) -> Case:
    def make(rng: np.random.Generator) -> list[Any]:
        """Step sizes and rates as Mamba starts with them."""
        x, b, c = (rng.standard_normal((batch, length, n)) for n in (channels, states, states))
        a = -np.tile(np.arange(1.0, states + 1), (channels, 1))
        return [x, 10 ** rng.uniform(-3, -1, x.shape), a, b, c]

    return Case("selective_scan", _text((batch, length, channels, states)), make, {})


def _shared_gates(gates: Shape, shape: Shape, axis: int, dtype: str) -> Case:
    def make(rng: np.random.Generator) -> list[Any]:
        a, b = rng.uniform(0.9, 0.999, gates), rng.standard_normal(shape)
        turns = [np.exp(1j * rng.uniform(0, 2 * np.pi, size)) for size in (gates, shape)]
        return [a * turns[0], b * turns[1]] if "complex" in dtype else [np.asarray(a), b]

    label = f"{_text(shape)} axis {axis}, gates of {_text(gates) or 'one number'}, {dtype}"
    return Case("linear_recurrence", label, make, {"axis": axis}, dtype)


def sequence_cases() -> Iterator[Case]:
    """The scans of Mamba, of an LRU, and of moving averages and discounts."""
    yield from (_state_space(*sizes) for sizes in [(4, 512, 256, 16), (1, 4096, 768, 16)])
    batch = 8, 1024, 128
    yield from (_shared_gates(gates, batch, 1, "complex64") for gates in [(128,), batch])
    yield from (_shared_gates(gates, batch, 1, "float32") for gates in [(128,), (1024, 1)])
    yield _shared_gates((), (1024, 1024), 1, "float32")
    yield _shared_gates((), (1 << 20,), 0, "float32")


def growth_cases() -> Iterator[Case]:
    """Pairs, the second ten times the first. Both are too large for the caches."""
    for rows in (32_000, 320_000):
        for op in ("cumprod", "cumlogsumexp", "linear_recurrence", "clip_by_norm", "reduce_prod"):
            yield _over_axis(op, (rows, 256), 1)
        # Plain JAX's cumprod drifts too far to be compared on one row this long.
        yield _over_axis("linear_recurrence", (rows * 256,), 0)
        for op in ("segment_sum", "unsorted_segment_max", "segment_softmax", "segment_cumprod"):
            yield _over_ids(op, (rows * 4, 64), rows // 4)
        yield _graph(rows, rows * 4, 64, "sum")


SUITES = {
    "main": main_cases,
    "usage": usage_cases,
    "graphs": graph_cases,
    "sequences": sequence_cases,
    "cliffs": cliff_cases,
    "growth": growth_cases,
}
