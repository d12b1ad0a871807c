"""Each op inside an optimised program, where XLA may recompute or round its input anew."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close, optimised, random_like
from tests.records import ALIASES, RECORDS, each

PRODUCERS = {
    "scaled": lambda x: x * 0.1,  # may be fused into a difference that follows
    "affine": lambda x: x * 0.7 + 0.1,  # may be rounded once in one pass, and twice in another
    "halved": lambda x: (x * 0.7).astype(jnp.bfloat16),  # may not be rounded at all
}
# These compare an element with the peak of its group.
_PEAKED = [r.name for r in RECORDS if r.name.endswith(("max", "min", "logsumexp"))]


@pytest.mark.parametrize(
    "producer",
    ["scaled", *(pytest.param(name, marks=pytest.mark.full) for name in ("affine", "halved"))],
)
@each(
    [record for record in RECORDS if record.name not in ALIASES],
    quick=("segment_logsumexp",),
    medium=(*_PEAKED, "reduce_stdev", "clip_by_norm", "gather_segment_reduce"),
)
def test_a_fused_producer_and_constant_ids(record, producer):
    sample = record.realistic.astype("float32")
    first, produce = next(iter(sample.floats)), PRODUCERS[producer]
    dtype = jax.eval_shape(produce, np.float32(0)).dtype
    constants = sample.astype(dtype).arrays

    def run(x, implementation):
        def apply(x):
            arrays = {**constants, first: x}
            return record.op(**arrays, **sample.options, implementation=implementation)

        if not record.plain:
            return apply(x), ()
        output, pull = jax.vjp(apply, x)
        return output, pull(random_like(output))

    ordinary = sample.floats[first]
    # At 1e9, a rounding error is large enough to overflow an exponential.
    inputs = [ordinary, *([ordinary * np.float32(1e9)] if record.name in _PEAKED else [])]
    for implementation in record.implementations:

        def fused(x, implementation=implementation):
            return run(jax.tree.map(produce, x), implementation)

        compiled = optimised(fused, ordinary)
        for x in inputs:
            output, gradient = compiled(x)
            stored = jax.tree.map(lambda x: np.asarray(produce(x), dtype), x)
            exact = sample.astype(dtype).replace(**{first: stored}).astype(np.float64)
            # The gradient of stored input is checked against finite differences elsewhere.
            assert_close(gradient, jax.jit(run, static_argnums=1)(stored, implementation)[1])
            if x is ordinary or "softmax" not in record.name:
                expected = record.reference(**exact.arrays, **exact.options)
                assert_close(output, jax.tree.map(np.float32, expected))  # a product may underflow


def test_a_peak_that_a_fused_producer_rounds_anew():
    def scaled(x):
        return jaxops.segment_logsumexp(x * 0.1, [0, 0, 0], implementation="xla")

    x = np.float32([1, 2, 3])
    assert_close(optimised(scaled, x)(x), np.array([1.3019428]))


@pytest.mark.parametrize("name", ["reduce_dot", "gather_segment_reduce"])
def test_a_constant_factor_does_not_merge_with_a_scale(name, x64):
    factors = np.array([2.0**513, -1.75 * 2.0**512])

    def dot(x):
        if name == "reduce_dot":
            return jaxops.reduce_dot(x, factors)
        ids, options = ([0, 1], [0, 0]), {"weights": factors, "implementation": "xla"}
        return jaxops.gather_segment_reduce(x, *ids, **options)[0]

    x = np.full(2, 2.0**512)
    assert optimised(dot, x)(x) == 2.0**1022
