"""On large arrays the portable rules branch between a quick form and a careful one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import assert_close

ROWS = 1024  # of four elements, so that each of four shards is large too
IDS = np.arange(4 * ROWS) // 4


def _by_rows(name, *arguments):
    return lambda x, **options: getattr(jaxops, name)(x, *arguments, axis=1, **options)


def _by_ids(name):
    return lambda x, **options: getattr(jaxops, name)(x.ravel(), IDS[: x.size], **options)


PRODUCT, SUM, NORM = [1e30, 1e30, 1e-30, 1e-30], [3e38, 3e38, -3e38, -1e38], [3e25, 4e25, 0, 1]
# Each function, and a row that only its careful form gets right.
CASES = {
    "cumprod": (_by_rows("cumprod"), PRODUCT),
    "clip_by_norm": (_by_rows("clip_by_norm", 1.0), NORM),
    "cumsum": (_by_rows("cumsum"), SUM),
    "reduce_prod": (_by_rows("reduce_prod"), PRODUCT),
    "reduce_norm2": (_by_rows("reduce_norm2"), NORM),
    "reduce_sqnorm": (_by_rows("reduce_sqnorm"), [2.0**-64] * 4),
    "segment_mean": (_by_ids("segment_mean"), SUM),
    "linear_recurrence": (
        lambda x, **o: jaxops.linear_recurrence(x, x == 0, 1, **o),
        [1e30] * 3 + [0],
    ),
}
cases = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "cumprod" else pytest.mark.medium) for n in CASES]
)


def both_passes(function, implementation):
    def run(x):
        output, pull = jax.vjp(lambda x: function(x, implementation=implementation), x)
        return output, pull(jnp.ones_like(output))[0]

    return run


def ordinary_rows():
    return np.random.default_rng(0).uniform(0.5, 1.5, (ROWS, 4)).astype(np.float32)


@cases
def test_each_branch_agrees_with_the_kernel(name):
    function, hard_row = CASES[name]
    portable, native = (jax.jit(both_passes(function, path)) for path in ("xla", "native"))
    ordinary = ordinary_rows()
    assert "stablehlo.case" in portable.lower(ordinary).as_text()
    for x in (ordinary, ordinary / 2, np.vstack([ordinary[1:], np.float32([hard_row])])):
        for got, want in zip(portable(x), native(x), strict=True):
            assert_close(got[:-4], want[:-4])
            assert_close(got[-1], want[-1])


@pytest.mark.medium
@pytest.mark.parametrize("name", ["cumprod", "clip_by_norm", "segment_mean"])
def test_the_branch_under_transforms(name):
    function, x = CASES[name][0], ordinary_rows()
    shards = x.reshape(4, -1, 4)
    expected = jax.vmap(both_passes(function, "native"))(shards)

    mapped = jax.jit(jax.vmap(both_passes(function, "xla"))).lower(shards)
    assert "stablehlo.case" in mapped.as_text()  # not a select, which would run both forms
    assert_close(mapped.compile()(shards), expected)

    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        each = jax.vmap(both_passes(function, "xla"))
        placed = jax.device_put(shards, P("batch"))
        for run in (each, jax.shard_map(each, out_specs=P("batch"))):
            compiled = jax.jit(run).lower(placed).compile()
            assert "all-gather" not in compiled.as_text()
            assert_close(compiled(placed), expected)
