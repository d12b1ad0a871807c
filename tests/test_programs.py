"""Random small programs, compiled as they are for users, beside float64.

An op's input is computed inside the program, so XLA may fuse it, repeat it and round it anew.
`--examples` sets how many programs each op is tried in.
"""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from tests import programs
from tests.records import FEW, RECORDS, each

# On both sides of what chooses a path: one element; an operand that is four times its sources
# (8 x 9); a float64 sum of 16 terms; a scan of 64 steps; a table that is 8 times its ids; gates of
# 8 and 32 lanes; 4096 elements; and a chunk of 416 tokens. Hypothesis starts with the first.
LENGTHS = [300, 1, 2, 8, 9, 15, 16, 63, 64, 65, 420]
WIDTHS = [200, 1, 2, 7, 8, 9, 31, 32, 64]
SEGMENTS = [8, 1, 3, 72, 73, 600]
TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}


def assert_near(got, want, tolerance, terms=None):
    """To a share of the largest value, or of the `terms` that cancel in it."""
    want = np.asarray(want, float)
    size = np.abs(want if terms is None else np.asarray(terms, float))
    room = tolerance * max(size[np.isfinite(size)].max(initial=0), 0.01)
    is_known = ~np.isnan(want)  # plain JAX has no derivative at a deviation of zero
    np.testing.assert_allclose(np.asarray(got, float)[is_known], want[is_known], 0, room)


def check(record, sample, name, producer, derivative, transform, implementation, rng):
    """`producer` makes the array `name` of `sample`."""
    is_tree, dtype = record.takes_tree, "bfloat16" if producer == "cast" else "float32"
    parameters, produce = programs.PRODUCERS[producer](
        sample.arrays[name][0] if is_tree else sample.arrays[name], rng
    )
    transform = programs.TRANSFORMS[transform]
    shares = [1, 0.97, 0.94, 0.91][: transform.examples]
    stacked = tuple(np.float32([share * x for share in shares]) for x in parameters)

    def call(function, sample, x, **options):
        arrays = {**sample.arrays, name: [x, *sample.arrays[name][1:]] if is_tree else x}
        return function(**arrays, **sample.options, **options)

    def ours(*parameters):
        x = produce(*parameters)
        return call(record.op, sample.astype(dtype), x, implementation=implementation)

    program = programs.differentiated(derivative, transform.over_examples(ours))
    output, derivatives = transform.run(program, *stacked)
    exact = sample.astype(dtype).astype(float)
    right_output, right_derivatives, terms = programs.in_float64(
        derivative,
        produce,
        lambda x: call(record.plain, exact, x),
        stacked,
        jax.tree.leaves(output)[0].dtype,
    )
    jax.tree.map(lambda *pair: assert_near(*pair, TOLERANCE[dtype]), output, right_output)
    jax.tree.map(
        lambda got, want, *terms: assert_near(got, want, TOLERANCE[dtype], *terms),
        derivatives,
        right_derivatives,
        *[terms] * bool(terms),
    )


@pytest.mark.slow
@each(
    [record for record in RECORDS if record.plain and not record.is_alias],
    quick=("reduce_max",),
    medium=(*FEW, "segment_max", "reduce_logsumexp", "segment_log_softmax", "linear_cross_entropy"),
)
@settings(phases=[Phase.generate])  # each step of shrinking would compile a program
@given(data=st.data())
def test_a_program_agrees_with_float64(record, data):
    def draw(choices):
        return data.draw(st.sampled_from(list(choices)))

    rng = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    sample = record.of_size(rng, draw(LENGTHS), draw(WIDTHS), draw(SEGMENTS), draw(range(4)))
    note(str((jax.tree.map(np.shape, sample.arrays), sample.options)))
    name = draw(name for name, x in sample.floats.items() if np.ndim(jax.tree.leaves(x)[0]))
    kinds = programs.PRODUCERS, ["grad", "jvp", "none"], programs.TRANSFORMS, [None, "xla"]
    check(record, sample, name, *map(draw, kinds), rng)
