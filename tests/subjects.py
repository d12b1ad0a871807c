"""Each op and bp op as one function of a dict of arrays, beside its plain-JAX version."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pytest

from tests.helpers import random_like
from tests.records import ALIASES, DIFFERENTIABLE, QUICK, Sample


@dataclasses.dataclass
class Subject:
    name: str
    ours: Callable
    plain: Callable
    sample: Sample
    batched: tuple[str, ...]
    has_kernel: bool


def _forward(record):
    sample = record.samples[0]
    return Subject(
        record.name,
        lambda arrays: record.op(**arrays, **sample.options),
        lambda arrays: record.plain(**arrays, **sample.options),
        sample,
        record.batched,
        record.has_kernel,
    )


def _backward(record):
    forward, options = _forward(record), record.samples[0].options
    output = np.asarray(record.reference(**forward.sample.arrays, **options))
    names = record.gradients_of(forward.sample.arrays)

    def plain(arrays):
        inputs = {k: v for k, v in arrays.items() if k != "grad"}

        def function(*floats):
            return forward.plain({**inputs, **dict(zip(names, floats, strict=True))})

        return list(jax.vjp(function, *(inputs[name] for name in names))[1](arrays["grad"]))

    has_batch = len(output) == len(forward.sample.arrays[record.batched[0]])
    return Subject(
        f"{record.name}_bp",
        lambda arrays: jax.tree.leaves(record.bp(**arrays, **options)),
        plain,
        forward.sample.replace(grad=random_like(output)),
        record.batched + ("grad",) * has_batch,
        record.has_kernel,
    )


# The other `unsorted_` names are second instances of one class and reducer, as a test checks.
_DISTINCT = [r for r in DIFFERENTIABLE if r.name not in ALIASES or r.name in QUICK]
SUBJECTS = [*map(_forward, _DISTINCT), *(_backward(r) for r in _DISTINCT if r.gradients)]


def each_subject(wide=(), quick=QUICK):
    """Parametrize over `subject`. `wide` names the kinds that run at that depth: "op" and "bp"."""

    def marks(name):
        if name in quick:
            return []
        is_wide = (
            name.removesuffix("_bp") in QUICK or ("bp" if name.endswith("_bp") else "op") in wide
        )
        return pytest.mark.wide if is_wide else pytest.mark.full

    cases = [pytest.param(s, id=s.name, marks=marks(s.name)) for s in SUBJECTS]
    return pytest.mark.parametrize("subject", cases)
