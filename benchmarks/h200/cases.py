"""The calls that are modelled, on ordinary data, and their limits."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.h200.timing import BANDWIDTH

Shape = tuple[int, ...]
MODELLED = Path(__file__).with_name("modelled.json")  # microseconds by case, from `--save`
SCANS = "cumsum", "cumprod", "cumlogsumexp"
OPS = *SCANS, *(f"segment_{name}" for name in SCANS), "linear_recurrence", "selective_scan"


def uniform(shape: Shape, dtype: Any, low: float, high: float, seed: int = 0) -> np.ndarray:
    sample = np.random.default_rng(seed).uniform(low, high, 100_003)
    return np.resize(sample.astype(jnp.dtype(dtype)), shape)


class Case(NamedTuple):
    op: str
    shape: Shape  # for the selective scan: batch, steps, channels and states
    axis: int
    dtype: str
    most_floors: float = math.inf
    most_seconds: float = math.inf

    def __str__(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.axis} {self.dtype}"

    def arrays(self) -> list[np.ndarray]:
        """`grad`, and then the op's own. Gates decay, and some are a little over 1."""
        shape = self.shape[:3] if self.op == "selective_scan" else self.shape
        grad, x = (uniform(shape, self.dtype, -2, 2, seed) for seed in (1, 2))
        if self.op == "selective_scan":
            b = uniform((*shape[:2], self.shape[3]), self.dtype, -1, 1)
            a = uniform(self.shape[2:], "float32", -16, -1)
            return [grad, x, uniform(shape, self.dtype, 0.001, 0.1), a, b, -b]
        gates = uniform(shape, self.dtype, 0.9, 1.02)
        if self.op == "linear_recurrence":
            return [grad, gates, x]
        arrays = [grad, gates if self.op.endswith("prod") else x]
        if self.op.startswith("segment"):
            starts = uniform(shape[: self.axis % len(shape) + 1], "float32", 0, 1) < 1 / 16
            arrays.append(starts.cumsum(-1, np.int32))
        return arrays

    def function(self, **options: Any) -> Callable[..., list[Any]]:
        """From the `arrays` to the result and the gradients."""
        options = {"implementation": "native", **options}
        if self.op != "selective_scan":
            options["axis"] = self.axis % len(self.shape)
        op = functools.partial(getattr(jaxops, self.op), **options)

        def with_gradients(grad: Any, *arrays: Any) -> list[Any]:
            count = len(arrays) - self.op.startswith("segment")
            result, pull = jax.vjp(lambda *xs: op(*xs, *arrays[count:]), *arrays[:count])
            return [result, *pull(grad)]

        return with_gradients

    def floor(self) -> float:
        """The seconds that it takes just to move the bytes of each pass."""
        grad, *arrays = self.arrays()
        inputs = sum(x.nbytes for x in arrays)
        gradients = sum(x.nbytes for x in arrays if x.dtype != np.int32)
        unread = grad.nbytes * self.op.endswith("cumsum")  # its gradient needs no data
        return (2 * inputs - unread + 2 * grad.nbytes + gradients) / BANDWIDTH


def all_cases() -> Iterator[Case]:
    layouts = [((4096, 4096), 1), ((4096, 4096), 0), ((8, 2048, 1024), 1)]
    for dtype, floors in (("float32", 2.2), ("bfloat16", 2.5)):
        for op in ("cumsum", "cumprod", "linear_recurrence", "cumlogsumexp"):
            most = 3 if op == "cumlogsumexp" else floors
            yield from (Case(op, shape, axis, dtype, most) for shape, axis in layouts)
    for op in SCANS:
        yield from (
            Case(f"segment_{op}", shape, 0, "float32", 3) for shape in [(1 << 18, 64), (1 << 24,)]
        )
    awkward = [
        ((1 << 22,), 0),
        ((1, 16384, 1024), 1),
        ((9, 2048, 1024), 1),
        ((3001, 4099), 0),
        ((3001, 4099), 1),
        ((1 << 20, 5), 1),
        ((5, 1 << 20), 0),
        ((1 << 21, 3), 0),
        ((4096, 33, 33), 1),
    ]
    for op, dtype in (("cumprod", "float32"), ("linear_recurrence", "bfloat16")):
        yield from (Case(op, shape, axis, dtype, 4) for shape, axis in awkward)
    for sizes, seconds in (
        ((8, 2048, 1536), 1e-3),
        ((1, 4096, 1024), 4e-4),
        ((4, 1024, 256), 1.5e-4),
    ):
        yield Case("selective_scan", (*sizes, 16), 1, "float32", most_seconds=seconds)
