"""Checks that the model still gives the times that an H200 measured.

Those are of the kernels of an earlier commit, so this needs the project's history.
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.h200.cases import Case, uniform
from benchmarks.h200.launches import CACHE, ROOT, Launch, launches_of
from benchmarks.h200.timing import estimate

_COMMIT = "9067746"
_LAYOUTS = (
    ((4096, 4096), 1, "float32"),
    ((4096, 4096), 0, "float32"),
    ((8, 2048, 1024), 1, "bfloat16"),
)
_BY_LAYOUT = {
    "cumsum": (205, 231, 200),
    "cumprod": (495, 516, 462),
    "cumlogsumexp": (619, 623, 574),
    "linear_recurrence": (749, 797, 709),
}
# Forward plus backward, in microseconds.
MEASURED = {
    **{
        Case(op, *layout): time
        for op, times in _BY_LAYOUT.items()
        for layout, time in zip(_LAYOUTS, times, strict=True)
    },
    Case("segment_cumsum", (1 << 18, 64), 0, "float32"): 506,
    Case("segment_cumprod", (1 << 18, 64), 0, "float32"): 902,
    Case("selective_scan", (4, 1024, 256, 16), 1, "float32"): 551,
    Case("selective_scan", (8, 2048, 1536, 16), 1, "float32"): 11600,
}


def tolerance(case: Case) -> float:
    """The H200 took from 1.14 to 1.46 times the bare estimates, against the fitted 1.33."""
    return 0.17 if case.op == "selective_scan" else 0.09


def timed_sources() -> Path:
    folder = CACHE / _COMMIT
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", f"{_COMMIT}:jaxops/csrc"], cwd=ROOT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def _launches(kernel: str, operands: Any, results: Any, **options: Any) -> list[Launch]:
    return launches_of(f"cuda_{kernel}", operands, results, options, timed_sources())


def _of_scan(case: Case) -> Iterator[Launch]:
    op, shape, dtype = case.op.removeprefix("segment_"), case.shape, case.dtype
    names = "ab" if op == "linear_recurrence" else "x"
    operands = {
        name: uniform(shape, dtype, *((0.98, 1.02) if name == "a" or op == "cumprod" else (-2, 2)))
        for name in names
    }
    if op != case.op:
        operands["boundaries"] = (uniform((shape[0], 1), "f", 0, 1) < 1 / 16).astype(np.uint8)
    work = {"workspace": np.zeros(1 << 22, "f")}
    value = {"value": uniform(shape, dtype, 0, 0), **work}
    options = {"trailing": len(shape) - 1 - case.axis, "exclusive": False}
    yield from _launches(op, operands, value, **options, reverse=False)
    if op == "cumsum":
        yield from _launches(op, operands, value, **options, reverse=True)
    else:
        operands["grad"] = uniform(shape, dtype, -2, 2)
        results = {f"d{name}": uniform(shape, dtype, 0, 0) for name in names} | work
        yield from _launches(f"{op}_bp", operands, results, **options, reverse=False)


def _of_selective_scan(case: Case) -> Iterator[Launch]:
    batch, steps, channels, states = case.shape
    grad, x, delta, a, b, c = case.arrays()
    operands = {"x": x, "delta": delta, "a": a[None], "b": b, "c": c}
    work = {"workspace": np.zeros(x.size * states // 64 * 6, "f")}
    yield from _launches(case.op, operands, {"y": np.zeros_like(x), **work})
    shapes = dict.fromkeys(["dx", "ddelta"], x.shape) | {
        "da": (batch, steps // 64, states, channels)
    }
    shapes |= dict.fromkeys(["db", "dc"], (batch, channels // 32, states, steps))
    results = {name: np.zeros(shape, "f") for name, shape in shapes.items()} | work
    yield from _launches(f"{case.op}_bp", operands | {"grad": grad}, results)


def modelled_seconds(case: Case) -> float:
    launches = _of_selective_scan(case) if case.op == "selective_scan" else _of_scan(case)
    return sum(estimate(launch).seconds for launch in launches)
