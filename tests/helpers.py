import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tests import cuda_mode

ROOT = Path(__file__).parent.parent
# "cuda" or "tpu": run on the CPU what that platform would, which is the portable path in its forms.
FORMS_OF = "cuda" if cuda_mode.IS_EMULATED else os.environ.get("JAXOPS_TEST_FORMS_OF")
TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
TOLERANCE |= {"complex128": TOLERANCE["float64"], "complex64": TOLERANCE["float32"]}


def paths():
    """The values of `implementation` that an op with a kernel has on this device."""
    has_kernels = cuda_mode.SETTING or (jax.default_backend() == "cpu" and not FORMS_OF)
    return ["xla", "native"] if has_kernels else ["xla"]


def assert_close(actual, expected, tolerance=None, of_largest=1.0):
    """Leaf by leaf, to a share of each value plus `of_largest` times that of the largest."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        wide = complex if np.iscomplexobj(got) or np.iscomplexobj(want) else float
        want = np.asarray(want, wide)
        assert got.shape == want.shape
        share = TOLERANCE.get(got.dtype.name, 0) if tolerance is None else tolerance
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(got, wide), want, share, share * largest * of_largest)


def random_like(tree, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(rng.standard_normal(x.shape)).astype(x.dtype), tree)


def value_and_vjp(function, sample, grad=None, **options):
    """A jitted `(floats, others) -> (output, gradients)`, for a seeded cotangent by default."""

    def run(floats, others):
        output, pull = jax.vjp(
            lambda f: function(**f, **others, **sample.options, **options), floats
        )
        return output, pull(random_like(output) if grad is None else grad)[0]

    return jax.jit(run)


def check_kernel_against_float64(record, sample, dtypes=("float32", "float64")):
    """The value and gradients in each dtype, beside plain JAX's on the same numbers."""
    sample = sample.astype(dtypes[0])
    double = sample.astype("float64")
    grad = random_like(
        jax.eval_shape(functools.partial(record.op, **sample.options), **sample.arrays)
    )
    wide_grad = jax.tree.map(np.float64, grad)
    expected = value_and_vjp(record.plain, double, wide_grad)(*split(double))
    for dtype in dtypes:
        typed, cotangent = (double, wide_grad) if dtype == "float64" else (sample, grad)
        run = value_and_vjp(record.op, typed, cotangent, implementation="native")
        assert_close(run(*split(typed)), expected, TOLERANCE[dtype])


def optimised(function, *args):
    """`function` compiled for `args` as it is for users. Most tests turn XLA's optimiser off."""
    options = {"xla_backend_optimization_level": 3}
    if "xla_cpu_use_fusion_emitters" in os.environ.get("XLA_FLAGS", ""):
        options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(function).lower(*args).compile(options)


def split(sample):
    """The arrays that have gradients, and the others."""
    return sample.floats, {k: v for k, v in sample.arrays.items() if k not in sample.floats}


def kernel_calls(text):
    """The native kernels that a lowered or compiled program calls."""
    names = re.findall(r'(?:custom_call @|custom_call_target=")(jaxops_\w+)', text)
    return [name.replace("cuda_", "") for name in names]


def squash(tree):
    """A scalar that depends nonlinearly on each finite value, so that cotangents vary too."""
    finite = (jnp.where(jnp.isfinite(x), x, 0) for x in jax.tree.leaves(tree))
    return sum(jnp.sin(x + 1).sum() for x in finite)  # an odd function would cancel opposite values


def _start(code, *args, cwd=ROOT, python=sys.executable, **environment):
    # gRPC would send even loopback traffic to a configured proxy.
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return subprocess.Popen(
        [python, "-c", code, *map(str, args)],
        cwd=cwd,
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _outputs(*processes):
    try:
        streams = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "".join(sum(streams, ()))
    return [output for output, _ in streams]


def run_python(code, *args, **options):
    """Run `code` in a new process, and return what it prints."""
    return _outputs(_start(code, *args, **options))[0]


def run_on_two_hosts(code, *args):
    """Run `code` twice at once, with two devices each. It is given an address and its index."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return _outputs(*(_start(code, address, i, *args, JAX_NUM_CPU_DEVICES="2") for i in range(2)))
