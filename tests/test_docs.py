"""The examples in the docs and docstrings run."""

import doctest
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import ROOT, assert_close, run_on_two_hosts
from tests.records import RECORDS, each

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The README's command does not install these.
CLIENTS = re.compile("from flax|import dp_accounting")


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert results.attempted
    assert not results.failed


@each(RECORDS)
def test_docstrings(record):
    run_examples(record.op.__doc__, record.name, {"jax": jax, "jnp": jnp, "jaxops": jaxops})


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "pycon")], ids=lambda p: p.name)
def test_pages(page):
    own = (block for block in blocks(page, "pycon") if not CLIENTS.search(block))
    run_examples("\n".join(own), page.name, {})


@pytest.mark.medium
@pytest.mark.parametrize(("client", "other"), [("dp_accounting", "nnx"), ("flax.nnx", "dp_acc")])
def test_private_training_with_other_libraries(client, other):
    pytest.importorskip(client, exc_type=ImportError)  # NNX often lags behind the newest JAX
    page = ROOT / "docs" / "per-example-clipping.md"
    run_examples("\n".join(x for x in blocks(page, "pycon") if other not in x), page.name, {})


@pytest.mark.medium
def test_the_script_for_several_hosts():
    (script,) = (block for page in PAGES for block in blocks(page, "python"))
    assert all("gradient 3.25\n" in output for output in run_on_two_hosts(script))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cross_entropy_recipe(dtype):
    names, text = {}, "\n".join(blocks(ROOT / "docs" / "recipes.md", "pycon")[:2])
    for example in doctest.DocTestParser().get_examples(text)[:2]:
        exec(example.source, names)
    logits, labels = np.random.default_rng(0).standard_normal((6, 50)), np.arange(6) - 1
    logits[range(6), labels] += [np.nan, 0, 12, 25, 60, -200]
    logits = jnp.asarray(logits, dtype)
    gaps = np.float64(logits[1:]) - np.float64(logits)[range(1, 6), labels[1:], None]
    rivals = np.exp(gaps) * (np.arange(50) != labels[1:, None])
    total = rivals.sum(1, keepdims=True)
    run = jax.jit(jax.value_and_grad(names["cross_entropy"]))
    for row, (rest, shares) in enumerate(zip(total[:, 0], rivals / (1 + total), strict=True), 1):
        shares[labels[row]] = -rest / (1 + rest)
        expected = np.log1p(rest), np.stack([0 * shares, shares])
        assert_close(run(logits[np.array([0, row])], labels[[0, row]]), expected, of_largest=0)
    assert run(logits[:1], labels[:1])[0] == 0


@pytest.mark.skipif(not (ROOT / "jaxops").exists(), reason="it needs a checkout")
def test_quoted_cpp_is_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "jaxops" / "csrc").rglob("*.h"))
    (quoted,) = (block for page in PAGES for block in blocks(page, "cpp"))
    assert quoted in source
