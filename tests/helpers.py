import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parent.parent
TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def assert_close(actual, expected, tolerance=None, of_largest=1.0):
    """Leaf by leaf, to a share of each value plus `of_largest` times that of the largest."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        want = np.asarray(want, np.float64)
        assert got.shape == want.shape
        share = TOLERANCE.get(got.dtype.name, 0) if tolerance is None else tolerance
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(
            np.asarray(got, np.float64), want, share, share * largest * of_largest
        )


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


def split(sample):
    """The arrays that have gradients, and the others."""
    return sample.floats, {k: v for k, v in sample.arrays.items() if k not in sample.floats}


def kernel_calls(text):
    """The native kernels that a lowered or compiled program calls."""
    return re.findall(r'(?:custom_call @|custom_call_target=")(jaxops_\w+)', text)


def squash(tree):
    """A scalar that depends nonlinearly on each finite value, so that cotangents vary too."""
    return sum(jnp.sin(jnp.where(jnp.isfinite(x), x, 0)).sum() for x in jax.tree.leaves(tree))


def python_command(code, *args):
    return [sys.executable, "-c", code, *map(str, args)]


def run_python(code, *args, cwd=ROOT, **environment):
    """Run `code` in a new process, and return what it prints."""
    done = subprocess.run(
        python_command(code, *args),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
