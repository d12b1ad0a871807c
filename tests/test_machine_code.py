"""Runs the CUDA kernels' machine code in the model of an H200. `--machine-code` turns it on."""

import jax
import numpy as np
import pytest

from benchmarks.h200.cases import OPS, Case, uniform
from benchmarks.h200.launches import library_of
from benchmarks.h200.machine_code import functions_in
from benchmarks.h200.programs import estimates_of, results_of
from tests.helpers import assert_close
from tests.records import BY_NAME

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 1e-2, "float16": 2e-3}
# Between them they reach every variant. Each has its `reverse` and `exclusive`.
LAYOUTS = [
    ((1, 30_000), 1, "float32", False, False),
    ((2, 1032), 1, "bfloat16", False, False),
    ((2, 1032), 1, "float16", True, False),
    ((3, 1001), 1, "float16", True, True),
    ((3, 1001), 1, "float16", False, False),
    ((3, 1001), 1, "bfloat16", False, False),
    ((2, 100, 11), 1, "bfloat16", False, False),
    ((2, 100, 11), 1, "float32", False, False),
    ((2, 100, 11), 1, "float32", True, False),
    ((9000, 1), 0, "float64", True, True),
]
# A recurrence has runs only where so many short sequences are merged.
MERGED = [(70_000, 3), (20_008, 17), (5000, 3, 16)]
STATE_SPACES = [
    ((1, 200, 33, 5), "float32"),
    ((2, 21, 3, 17), "bfloat16"),
    ((1, 208, 32, 16), "float32"),
    ((1, 208, 32, 16), "bfloat16"),
    ((1, 200, 2, 16), "float64"),
]


def in_float64(case, arrays, options):
    grad, *arrays = (x if x.dtype == np.int32 else np.float64(x) for x in arrays)
    count = len(arrays) - case.op.startswith("segment")
    if case.op != "selective_scan" and (case.axis or count == len(arrays)):
        options = options | {"axis": case.axis}
    plain = BY_NAME[case.op].plain

    @jax.jit
    def run(*floats):
        result, pull = jax.vjp(lambda *xs: plain(*xs, *arrays[count:], **options), *floats)
        return [result, *pull(grad)]

    return run(*arrays[:count])


def check(case, launched, **options):
    arrays = case.arrays()
    if case.op.endswith("cumprod"):  # or every product would soon be zero
        arrays[1] = uniform(case.shape, case.dtype, 0.99, 1.01)
    if case.op.endswith(("cumprod", "recurrence")) and case.dtype == "float32":
        np.moveaxis(arrays[1], case.axis, -1)[..., 1:3] = 2.0**-40, 2.0**40  # for the careful pass
    results = results_of(case.function(**options), arrays, launched)
    expected = in_float64(case, arrays, options)
    for result, due in zip(results, expected, strict=True):
        assert_close(result, due, max(TOLERANCES[case.dtype], TOLERANCES[result.dtype.name]))


@pytest.mark.parametrize("op", [op for op in OPS if not op.startswith("segment")])
def test_every_kernel_against_float64(op, x64):
    launched = set[str]()
    if op == "selective_scan":
        for shape, dtype in STATE_SPACES:
            check(Case(op, shape, 1, dtype), launched)
    else:
        for *layout, reverse, exclusive in LAYOUTS:
            options = {"reverse": reverse}
            if op != "linear_recurrence":
                options["exclusive"] = exclusive
                check(Case(f"segment_{op}", *layout), launched, **options)
            check(Case(op, *layout), launched, **options)
    if op == "linear_recurrence":
        for shape in MERGED:
            check(Case(op, shape, 1, "float32"), launched)
    assert launched == set(functions_in(library_of(f"cuda_{op}")))


def instructions(case, arrays):
    return sum(each.instructions for _, each in estimates_of(case.function(), arrays))


@pytest.mark.parametrize("op", ["cumprod", "linear_recurrence"])
def test_ordinary_data_takes_no_careful_pass(op):
    case, rng = Case(op, (64, 4096), 1, "float32"), np.random.default_rng(0)
    grad, gates, *inputs = case.arrays()

    def sparse(x, share):
        return np.where(rng.random(x.shape) < share, x, 0)

    def cost(grad, gates, inputs):
        return instructions(case, [np.float32(x) for x in (grad, gates, *inputs)])

    usual = cost(grad, gates, inputs)
    for kind in (
        (grad, rng.random(case.shape), inputs),
        (grad, gates / 1000, inputs),
        (grad, gates + 0.04, inputs),
        (grad, rng.standard_normal(case.shape), inputs),
        (grad * 0, gates, [x * 0 for x in inputs]),
        (sparse(grad, 0.02), sparse(gates, 0.95), [sparse(x, 0.02) for x in inputs]),
    ):
        assert cost(*kind) < 1.3 * usual
    assert cost(grad, gates * np.nan, inputs) > 3 * usual
