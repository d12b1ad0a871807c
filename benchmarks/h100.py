"""Compile each op and its gradient for an H100, beside plain JAX, and compare the counts.

It needs no GPU. It fails if an op has a branch, if it exceeds a limit on its launches, bytes moved,
roofline time or memory, or if an op that is offloaded to the host does not compile.
"""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compute_on import compute_on

import jaxops
from benchmarks import private
from benchmarks.gpu_compiler import Counts, compile_for_h100, count
from benchmarks.measure import OURS, with_gradients
from benchmarks.models import layers, sequences
from benchmarks.models.gpt2 import GPT2
from benchmarks.models.parts import Model
from benchmarks.models.private import language_model
from benchmarks.plain_jax import BASELINES
from benchmarks.report import table

_SIDE = 4096
_ROWS, _WIDTH, _SEGMENTS = 1 << 18, 64, 1 << 14
_NODES, _EDGES, _FEATURES = 50_000, 900_000, 48
_SEQUENCES, _STATES = [(4, 1024, 256), (1, 4096, 1024), (8, 2048, 1536)], 16
# The most roofline time and temporary memory, as multiples of plain JAX's, by pattern for a case.
_LIMITS = {
    "^(cumprod|linear_recurrence)": (0.65, 1.0),
    "^segment_cumprod": (1.0, 1.5),
    "^selective_scan": (1.0, 0.2),
    "^Dispatch and combine": (1.3, 1.3),
    "^Message passing": (1.1, 1.1),
    "^unsorted_segment_max.*float32": (1.0, 1.0),
    "^unsorted_segment_max.*bfloat16": (0.7, math.inf),
    "^segment_sum 1000000 x 128, float32": (1.4, math.inf),
    "^segment_sum 1000000 x 128, bfloat16": (0.5, math.inf),
    "^segment_softmax 900000": (2.0, math.inf),
    "^Three convolutions float32": (1.0, 1.0),
    "^Three convolutions bfloat16": (0.5, 1.0),
    "^Attention layer": (1.25, 1.25),
    "^Tied output layer": (1.15, 0.2),
    "^Private GPT-2": (1.3, 1.25),
}
_FURTHER_SEGMENTS = {
    "unsorted_segment_max": [(_ROWS, _WIDTH, "bfloat16")],
    "segment_sum": [(10**6, 128, "float32"), (10**6, 128, "bfloat16")],
    "segment_softmax": [(_EDGES, 8, "float32")],
}


class Case(NamedTuple):
    op: str
    label: str
    arrays: list[Any]
    options: dict[str, Any]
    model: Model | None = None  # for a whole layer


def _array(*shape: int, dtype: str = "float32") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _cases_of(op: str) -> Iterator[Case]:
    options: dict[str, Any] = {"clip_value": 1.0} if op.startswith("clip") else {}
    has_half_case = op.startswith(("reduce", "clip_", "global"))
    for dtype in ["float32"] + ["bfloat16"] * has_half_case:
        square = _array(_SIDE, _SIDE, dtype=dtype)
        if "global" in op:
            layer = [_array(_SIDE // 2, _SIDE // 2, dtype=dtype), _array(_SIDE // 2, dtype=dtype)]
            yield Case(op, f"4 layers, {dtype}", [layer * 4], options)
        elif op == "clipped_grad":
            arrays = [_array(256, _SIDE), _array(16, 100, 256), _array(16, 100, _SIDE)]
            yield Case(op, "beside an ordinary gradient", arrays, {})
        elif op == "xw_plus_b":
            yield Case(op, dtype, [square, square, _array(_SIDE)], {})
        elif op == "gather_segment_reduce":
            graph = [_array(_NODES, _FEATURES), *[_array(_EDGES, dtype="int32")] * 2]
            for reduction in ("sum", "mean", "max"):
                options = {"num_segments": _NODES, "reduction": reduction}
                yield Case(op, reduction, graph, options)
                yield Case(op, f"weighted {reduction}", [*graph, _array(_EDGES)], options)
            rows, weights = _array(_NODES, 6, _FEATURES // 6), _array(_EDGES, 6)
            for reduction in ("sum", "max"):
                options = {"num_segments": _NODES, "reduction": reduction}
                yield Case(op, f"{reduction} of 6 heads", [rows, *graph[1:], weights], options)
        elif op == "gather_dot":
            for row in [(_FEATURES,), (6, _FEATURES // 6)]:
                arrays = [_array(_NODES, *row)] * 2 + [_array(_EDGES, dtype="int32")] * 2
                yield Case(op, f"rows of {row}", arrays, {})
        elif op == "selective_scan":
            for shape in _SEQUENCES:
                wide, narrow = _array(*shape), _array(*shape[:2], _STATES)
                arrays = [wide, wide, _array(shape[2], _STATES), narrow, narrow]
                yield Case(op, " x ".join(map(str, shape)), arrays, {})
        elif op == "gather":
            yield Case(op, dtype, [_array(_SEGMENTS, _WIDTH), _array(_ROWS, dtype="int32")], {})
        elif "segment" in op:
            options = {} if "cum" in op else {"num_segments": _SEGMENTS}
            yield Case(op, dtype, [_array(_ROWS, _WIDTH), _array(_ROWS, dtype="int32")], options)
            for length, width, own in _FURTHER_SEGMENTS.get(op, []):
                arrays = [_array(length, width, dtype=own), _array(length, dtype="int32")]
                yield Case(op, f"{length} x {width}, {own}", arrays, {"num_segments": _NODES})
        else:
            arrays = [square] * (2 if op in ("reduce_dot", "linear_recurrence") else 1)
            for axis in [1, 0] + [None] * has_half_case:
                yield Case(op, f"axis {axis}, {dtype}", arrays, options | {"axis": axis})


def _cases() -> Iterator[Case]:
    for op in [*BASELINES, "clipped_grad"]:
        yield from _cases_of(op)
    for model in layers.models():
        yield Case(model.name, model.sizes.split()[-1], [], {}, model)
    for width, words in ((768, 50_304), (2048, 128_256)):
        model = sequences.tied_output_layer(16_384, width, words, dtype="bfloat16")
        yield Case(model.name, f"16384 x {width} x {words}", [], {}, model)
    for is_lora in (True, False):
        model = _private_step(is_lora)
        yield Case(model.name, model.sizes, [], {}, model)


def _private_step(is_lora: bool) -> Model:
    """Beside an ordinary gradient, in bfloat16."""
    model = language_model(
        GPT2("scan", has_checkpoints=True, layers=12, words=50_304), 48, 640, is_lora
    )
    steps = dict(private.steps_for(model))

    def make(rng: np.random.Generator) -> list[Any]:
        *weights, ids = model.make(rng)
        return [*jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights), ids.astype(np.int32)]

    return Model(
        "Private GPT-2", model.title.partition(",")[0], make, steps[OURS], [steps[private.ORDINARY]]
    )


def _bilinear(w: jax.Array, inputs: jax.Array, grad: jax.Array) -> jax.Array:
    return (inputs @ w * grad).sum()


def _measure(case: Case) -> list[Counts]:
    """Ours, then plain JAX's. Of several baselines, the last is the parallel one."""

    def counts(function: Callable[..., Any]) -> Counts:
        def forward(*arrays: Any) -> Any:
            if case.op == "gather_segment_reduce" and len(arrays) == 4:
                return function(*arrays[:3], weights=arrays[3], **case.options)
            return function(*arrays, **case.options)

        return count(with_gradients(forward), jax.eval_shape(forward, *case.arrays), *case.arrays)

    if case.model:
        arrays = case.model.make(np.random.default_rng(0))
        return [count(step, *arrays) for step in (case.model.ours, case.model.plain[-1])]
    if case.op == "clipped_grad":
        steps = jaxops.clipped_grad(_bilinear, 1.0), jax.grad(_bilinear)
        return [count(step, *case.arrays) for step in steps]
    portable = functools.partial(getattr(jaxops, case.op), implementation="xla")
    return [counts(portable), counts(BASELINES[case.op][-1])]


def _most_bytes(case: Case) -> float:
    """As a multiple of plain JAX's. Its product and log scans and its recurrence are wasteful."""
    return 1.1 if re.search("cumprod|cumlogsumexp|recurrence", case.op) else 1.4


def _excesses(case: Case, ours: Counts, plain: Counts) -> list[str]:
    excesses = {}
    limits = (each for key, each in _LIMITS.items() if re.search(key, f"{case.op} {case.label}"))
    for time, memory in limits:
        excesses["time"] = ours.roofline_seconds > time * plain.roofline_seconds
        excesses["memory"] = ours.temporary_bytes > memory * max(plain.temporary_bytes, 1)
    if case.op == "selective_scan":  # it loops, and spends launches to save memory
        excesses["stacked states"] = ours.largest_array > case.arrays[0].size
    elif case.op == "clipped_grad":  # it has branches for examples in doubt
        excesses["joined pieces"] = ours.largest_array > case.arrays[-1].size
    elif case.model:
        excesses["a branch"] = ours.branches > 0 and not re.search("output|Private", case.op)
    else:
        excesses["a branch"] = ours.branches > 0
        # An H200 showed that a sort, or a sum in float64, is worth its launches.
        if not re.search("gather|^cumsum|segment_(?!cum)", case.op):
            excesses["launches"] = ours.launches > max(plain.launches + 3, 1.25 * plain.launches)
        if case.op in ("gather_segment_reduce", "gather_dot"):
            excesses["edges by features"] = ours.largest_array >= _EDGES * _FEATURES
        elif "time" not in excesses or "cum" in case.op or "recurrence" in case.op:
            excesses["bytes"] = ours.bytes_moved > _most_bytes(case) * plain.bytes_moved
    return [name for name, exceeds in excesses.items() if exceeds]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on '<op> <case>'")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    cases = [case for case in _cases() if re.search(args.only, f"{case.op} {case.label}")]
    if not cases:
        parser.error("nothing to run: check --only")

    on_host: Any = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
    offloaded: Any = compute_on(lambda x: jaxops.cumsum(x), **on_host)  # type: ignore[arg-type]
    compile_for_h100(offloaded, _array(99))  # and the compiler is warm before it is timed
    rows = []
    for case in cases:
        ours, plain = _measure(case)
        rows.append(
            [
                case.op if case.model else f"`{case.op}`",
                case.label,
                f"{ours.launches} / {plain.launches}",
                f"{ours.bytes_moved / plain.bytes_moved:.2f}",
                f"{ours.roofline_seconds / plain.roofline_seconds:.2f}",
                f"{ours.temporary_bytes / 1e6:.0f} / {plain.temporary_bytes / 1e6:.0f}",
                f"{ours.compile_seconds:.2f} / {plain.compile_seconds:.2f}",
                ", ".join(_excesses(case, ours, plain)),
            ]
        )
        print(*rows[-1], sep="  ", file=sys.stderr)
    headings = ["Op", "Case", "Launches", "Bytes moved", "Roofline time"]
    headings += ["Temporary (MB)", "Compile (s)", "Exceeds"]
    print(f"JAX {jax.__version__}, as jaxops / plain JAX\n\n{table(headings, rows)}")
    if failed := sum(bool(row[-1]) for row in rows):
        sys.exit(f"{failed} of {len(rows)} cases exceed their bounds")


if __name__ == "__main__":
    main()
