"""Compile programs that call the CUDA kernels for an H100, and count what surrounds the calls.

It needs no GPU. It fails if XLA does not know a kernel, or adds copies around one.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

import jaxops
from benchmarks.gpu_compiler import count
from benchmarks.measure import with_gradients
from benchmarks.report import table


class Case(NamedTuple):
    op: str
    label: str
    arrays: list[Any]
    options: dict[str, Any]
    most_others: int  # launches beside the two calls
    vmap_axes: tuple[int | None, ...] = ()


def _cases() -> Iterator[Case]:
    array = jax.ShapeDtypeStruct
    for dtype in ("float32", "bfloat16", "float64"):
        square, ids = array((4096, 4096), dtype), array((4096,), "int32")
        for op in ("cumsum", "cumprod", "cumlogsumexp"):
            yield from (Case(op, f"axis {i}, {dtype}", [square], {"axis": i}, 0) for i in (1, 0))
            yield Case(f"segment_{op}", dtype, [square, ids], {}, 1)  # finds where runs start
        yield Case("linear_recurrence", dtype, [square, square], {"axis": 1}, 0)
        wide, narrow = array((4, 1024, 256), dtype), array((4, 1024, 16), dtype)
        arrays = [wide, wide, array((256, 16), dtype), narrow, narrow]
        yield Case("selective_scan", dtype, arrays, {}, 5)  # they add up the shares of a, b and c
    gates, batch = array((1024, 256), "float32"), array((64, 1024, 256), "float32")
    yield Case("linear_recurrence", "vmap, shared gates", [gates, batch], {}, 1, (None, 0))


def _with_gradients(case: Case) -> tuple[Callable[..., Any], list[Any]]:
    forward: Callable[..., Any] = functools.partial(
        getattr(jaxops, case.op), **case.options, implementation="native"
    )
    forward = jax.vmap(forward, case.vmap_axes) if case.vmap_axes else forward
    return with_gradients(forward), [jax.eval_shape(forward, *case.arrays), *case.arrays]


def _row(case: Case) -> list[str]:
    function, arrays = _with_gradients(case)
    name, counts = case.op.removeprefix("segment_"), count(function, *arrays)
    others = counts.launches - len(counts.kernels)
    faults = {
        "calls": counts.kernels != [name, f"{name}_bp"],
        "launches": others > case.most_others,
    }
    return [
        f"`{case.op}`",
        case.label,
        str(others),
        f"{counts.temporary_bytes / 1e6:.0f}",
        f"{counts.compile_seconds:.2f}",
        ", ".join(fault for fault, holds in faults.items() if holds),
    ]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    if not jaxops.has_native_kernels("cuda"):
        sys.exit("The CUDA kernels did not load. Install jaxops with JAXOPS_CUDA=1.")
    rows = []
    for case in _cases():
        with jax.enable_x64(case.arrays[0].dtype == "float64"):
            rows.append(_row(case))
    headings = ["Op", "Case", "Other launches", "Temporary (MB)", "Compile (s)", "Wrong"]
    print(f"JAX {jax.__version__}, forward plus backward\n\n{table(headings, rows)}")
    if failed := sum(bool(row[-1]) for row in rows):
        sys.exit(f"{failed} of {len(rows)} cases are wrong")


if __name__ == "__main__":
    main()
