"""`clipped_grad` on pretrained distilgpt2, beside each example's whole gradient."""

import jax
import numpy as np
import pytest

import jaxops
from tests import gpt2
from tests.helpers import ROOT, optimised
from tests.per_example import norm_of, normal


@pytest.fixture(scope="module")
def weights():
    return jax.device_put(gpt2.pretrained_weights())


@pytest.fixture(scope="module")
def tokens():
    return gpt2.tokenize(" ".join((ROOT / "LICENSE").read_text().split()))


def shares_kept(loss, weights, examples):
    """Of what exact clipping would add: for each example clipped, and just under the bound."""

    def step(bound, where, *arrays):
        return jaxops.clipped_grad(loss, bound)(*arrays, where=where).grads

    flags = np.eye(len(examples), dtype=bool)
    run = optimised(step, np.float32(1), flags[0], weights, examples)
    gradient = optimised(jax.grad(loss), weights, examples[0])
    for where, example in zip(flags, examples, strict=True):
        exact = gradient(weights, example)
        norm = norm_of(exact)
        for bound in np.float32([norm / 10, norm * 1.01]):
            grads, due = run(bound, where, weights, examples), min(float(bound), norm)
            assert norm_of(grads) <= bound * (1 + 1e-6)
            errors = jax.tree.map(lambda x, y, k=due / norm: x - k * y, grads, exact)
            print(f"keeps {norm_of(grads) / due:.5f}, and is off by {norm_of(errors) / due:.5f}")
            yield 1 - norm_of(errors) / due


def test_an_example_of_256_tokens(weights, tokens):
    examples = tokens[: 3 * 257].reshape(3, 257)
    assert min(shares_kept(gpt2.next_token_loss, weights, examples)) > 0.995


@pytest.mark.parametrize("pool", [lambda h: h[-1], lambda h: h.mean(0)], ids=["last", "mean"])
def test_a_reward_loss_on_two_texts_one_word_apart(pool, weights, tokens):
    head, (word,) = normal(768) / 28, gpt2.tokenize(" good")

    def loss(weights, pair):
        rewards = jax.vmap(lambda text: pool(gpt2.hidden_states(weights, text)) @ head)(pair)
        return -jax.nn.log_sigmoid(rewards[0] - rewards[1])

    pairs = np.tile(tokens[300:428], (3, 2, 1))
    pairs[range(3), 1, [3, 64, 126]] = word
    assert min(shares_kept(loss, weights, pairs)) > 0.99
