"""A data-parallel step over two processes gives the gradients of one."""

import pickle
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import assert_close, kernel_calls, run_on_two_hosts

_rng = np.random.default_rng(0)
WEIGHTS = {"w": _rng.standard_normal((3, 5), "f"), "b": _rng.standard_normal(5, "f")}
POINTS = _rng.standard_normal((16, 3), "f")
IDS = np.arange(16, dtype=np.int32) // 4  # no segment spans two of the four devices


def loss(weights, points, ids):
    hidden = jaxops.clip_by_norm(jaxops.xw_plus_b(points, **weights), 2.0, axis=1)
    pooled = jaxops.unsorted_segment_max(jaxops.cumprod(hidden, 1), ids, 4, fill_value=0)
    return jaxops.reduce_dot(pooled, pooled)


def worker():
    address, index, folder = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
    rows = NamedSharding(mesh, P("batch"))
    batch = [
        jax.make_array_from_process_local_data(rows, np.split(x, 2)[int(index)])
        for x in (POINTS, IDS)
    ]
    by_hand = jax.shard_map(
        lambda *arguments: jax.lax.psum(loss(*arguments), "batch"),
        in_specs=(P(), P("batch"), P("batch")),
        out_specs=P(),
    )
    with jax.set_mesh(mesh):
        steps = [jax.jit(jax.grad(f)).lower(WEIGHTS, *batch) for f in (loss, by_hand)]
        results = [
            (jax.device_get(s.compile()(WEIGHTS, *batch)), kernel_calls(s.as_text())) for s in steps
        ]
    with open(f"{folder}/{index}", "wb") as file:
        pickle.dump(results, file)


@pytest.mark.medium
def test_two_processes(tmp_path):
    run_on_two_hosts("from tests.test_distributed import worker; worker()", tmp_path)
    expected = jax.jit(jax.grad(loss))(WEIGHTS, POINTS, IDS)
    for index in range(2):
        automatic, manual = pickle.loads((tmp_path / str(index)).read_bytes())
        assert_close([automatic[0], manual[0]], [expected] * 2)
        assert "jaxops_cumprod_bp" in automatic[1]
        assert "jaxops_cumprod_bp" in manual[1]
        assert "jaxops_segment_max_bp" in set(manual[1]) - set(automatic[1])  # its rows are sharded
