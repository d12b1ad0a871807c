"""What a training loop needs of `clipped_grad`: its options, and `explain`."""

import dataclasses
import enum
import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.helpers import assert_close, optimised
from tests.per_example import (
    bilinear,
    cancelling,
    clipped_sum,
    gradients_and_losses,
    kinds,
    norm_of,
    normal,
)
from tests.test_clipped_grad import IDS, X, model

medium, full = pytest.mark.medium, pytest.mark.full


def test_aux_and_shared_arguments():
    def loss(w, frozen, x, is_training, key):
        hidden = jnp.tanh(x @ frozen["w"]) * frozen["scale"]
        return hidden @ w if is_training else None, {"hidden": hidden, "key": key}

    frozen, x = {"w": normal(3, 2), "scale": 0.5}, normal(5, 3)
    keys, hidden = jax.random.split(jax.random.key(0), 5), np.tanh(x @ frozen["w"]) / 2
    step = jaxops.clipped_grad(
        loss, 0.3, has_aux=True, in_axes=(None, 0, None, 0), microbatch_size=2
    )
    result, aux = step(np.ones(2), frozen, x, True, keys)
    assert_close(result, (clipped_sum(list(hidden), 0.3), np.hypot(*hidden.T), hidden.sum(1)))
    assert_close(aux["hidden"], hidden)
    assert (aux["key"] == keys).all()


def _changing_settings():
    """Objects whose `scale` is 1, each beside what doubles that."""

    @dataclasses.dataclass
    class Unhashable:
        scale: float = 1.0

    class InItsClass:
        scale = 1.0

    class Hashable:
        def __init__(self, **attributes):
            vars(self).update(attributes)

    own = [
        types.SimpleNamespace(scale=1.0, activation=lambda x: x),
        Unhashable(),
        Hashable(scale=jnp.ones(())),
        Hashable(scale=1.0, lock=threading.Lock()),  # which cannot be pickled
    ]
    yield from ((x, lambda x=x: setattr(x, "scale", x.scale * 2)) for x in own)
    yield InItsClass(), lambda: setattr(InItsClass, "scale", 2.0)
    in_place = Hashable(scale=np.ones((), "f"))
    yield in_place, lambda: in_place.scale.fill(2)


@pytest.mark.parametrize(("settings", "double"), list(_changing_settings()))
def test_a_shared_object_is_read_afresh(settings, double):
    step = jaxops.clipped_grad(lambda w, own, x: own.scale * w @ x, 9.0, in_axes=(None, 0))
    before = step(np.zeros(1), settings, [[1.0]]).grads
    double()
    assert (before, step(np.zeros(1), settings, [[1.0]]).grads) == (1, 2)


def test_shared_objects_that_have_not_changed_are_traced_once():
    traces, markers = [], [object(), object()]

    def loss(w, shared, marker, x):
        traces.append(marker)
        return w @ x * markers.index(marker)

    step = jaxops.clipped_grad(loss, 9.0, in_axes=(None, None, 0))
    kinds = enum.Enum("Kinds", "a b")
    constants = [jax.nn.relu, jnp.tanh, jax.nn.gelu, np.sum, jnp.float32, np.dtype("f"), kinds.a]
    constants += [functools.partial(jax.nn.gelu, approximate=False), "name", lambda x: x]
    for index in (0, 1, 0, 1):
        shared = *constants, types.SimpleNamespace(widths=[3, 4], mask=np.ones(3))
        assert step(np.zeros(1), shared, markers[index], [[1.0]]).grads == index
    assert traces == markers


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, *(pytest.param(n, marks=full) for n in (1, 2, 6, 7, 9))])
def test_microbatches_give_the_same_result(size):
    loss, params = model("one token")
    x, ids, where = normal(7, 1, 48), np.resize(IDS, (7, 6)), np.arange(7) != 2
    grads, losses = gradients_and_losses(loss, params, x, ids)
    x[2] = np.nan
    result = jaxops.clipped_grad(loss, 3.0, microbatch_size=size)(params, x, ids, where=where)
    assert_close(result.grads, clipped_sum(grads[:2] + grads[3:], 3.0), 5e-5)
    norms = np.array(list(map(norm_of, grads)))
    assert_close((result.norms[where], result.losses[where]), (norms[where], losses[where]), 5e-5)


@medium
def test_microbatches_can_be_exported_for_any_batch():
    step, x = jaxops.clipped_grad(jnp.dot, 1.0, microbatch_size=2), normal(5, 3)
    types = jax.export.symbolic_args_specs((x[0], x), (None, "b, 3"))
    result = jax.export.export(jax.jit(step))(*types).call(x[0], x)
    assert_close(result, (clipped_sum(list(x), 1.0), np.linalg.norm(x, axis=1), x @ x[0]))


def temporary_bytes(step, *arrays):
    return optimised(step, *arrays).memory_analysis().temp_size_in_bytes


@medium
def test_memory_follows_the_microbatch():
    def loss(w, x):
        return jnp.sin(x * w).sum()

    arrays = normal(5000), normal(400, 1)
    whole, parts = (
        temporary_bytes(jaxops.clipped_grad(loss, 1.0, microbatch_size=size), *arrays)
        for size in (None, 10)
    )
    assert parts < whole / 10


@medium
@pytest.mark.parametrize("layers", [1, 3])
def test_a_formed_gradient_is_held_once(layers):
    def loss(w, x):
        return lax.scan(lambda x, w: (x * w, None), x, w)[0].sum() if layers > 1 else x @ w[0]

    w, x = normal(layers, 40_000), normal(16, 40_000)
    due = temporary_bytes(jax.vmap(jax.grad(loss), (None, 0)), w, x) + 16 * w.nbytes
    step = jaxops.clipped_grad(lambda w, x: jnp.sin(loss(w, x)), 1.0)
    assert temporary_bytes(step, w, x) < 1.1 * due
    x[3, 5] = np.nan
    grads, _ = gradients_and_losses(loss, w, x[4:])
    assert_close(jaxops.clipped_grad(loss, 1.0)(w, x[3:]).grads, clipped_sum(grads, 1.0))


def test_a_parameter_with_no_gradient_costs_nothing():
    def loss(params, x):
        return (x @ lax.stop_gradient(params["frozen"])) @ params["w"]

    params, x = {"frozen": normal(30, 40), "unused": normal(30, 40), "w": normal(40)}, normal(7, 30)
    assert kinds(loss, params, x) == {"frozen": "zero", "unused": "zero", "w": "formed"}
    step = jax.jit(jaxops.clipped_grad(loss, 1.0))
    assert "7x30x40x" not in step.lower(params, x).as_text()
    grads = step(params, x).grads
    assert norm_of([grads["frozen"], grads["unused"]]) == 0
    assert_close(grads["w"], clipped_sum(list(x @ params["frozen"]), 1.0))


@pytest.mark.slow
def test_a_bound_for_each_layer():
    """The third example is in doubt in one layer, and the last is NaN in another."""

    def loss(params, left, right, x):
        first, (second, bias) = params["a"], params["b"]
        return bilinear(first, left, right) + bilinear(second, left, right**2) + x @ bias

    left, right = cancelling(4, 48, 60, [0.1, 0.2, 2e-4, 0.1])
    params = {"a": normal(48, 60), "b": (normal(48, 60), normal(5)), "none": {}}
    x, wide = normal(4, 5), left.mT.astype(float)
    x[3, 0] = np.nan
    each = {"a": list(wide @ right), "b": list(zip(wide @ right**2, x, strict=True))}
    bounds = {"a": 0.01, "b": norm_of(each["b"][1]), "none": 1.0}
    result = jaxops.clipped_grad(loss, bounds)(params, left, right, x)
    for name, grads in each.items():
        assert_close(result.grads[name], clipped_sum(grads[:3], bounds[name]), 2e-3)
        assert_close(result.norms[name], np.array(list(map(norm_of, grads))), 2e-3, of_largest=0)
    assert result.norms["none"].tolist() == [0] * 4


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("in a branch", "lax.cond"),
        ("many tokens", "36 tokens for each example"),
        ("many steps", "24 tokens for each example"),
        ("decayed", "weight decay in the optimiser"),
        ("masked", "masked"),
        ("rows and columns", "different axes"),
    ],
)
def test_explain_says_why(name, words):
    loss, params = model(name)
    lines = jaxops.clipped_grad(loss, 1.0).explain(params, X, IDS).splitlines()
    assert lines[2].split()[:2] == ["['w']", "formed"]
    assert words in lines[2]


def test_explain_counts_memory_from_types_alone():
    def loss(params, x):
        return jnp.tanh(x @ params["w"] + params["b"]).sum()

    params = {
        "b": jax.ShapeDtypeStruct((50_000,), "f"),
        "w": jax.ShapeDtypeStruct((50_000,) * 2, "f"),
    }
    step = jaxops.clipped_grad(loss, 1.0, microbatch_size=10)
    lines = step.explain(params, jax.ShapeDtypeStruct((1000, 7, 50_000), "f")).splitlines()
    assert lines[0].split()[:7] == ["['b']", "formed", "2", "MB", "it", "is", "a"]
    assert lines[1].split() == ["['w']", "factored", "28", "MB"]
    assert lines[2].endswith(" 30 MB  with microbatch_size=10")


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (TypeError, "has_aux must be True or False", {"has_aux": "yes"}),
        (TypeError, r"must return \(scalar, aux\), got an array", {"has_aux": True}),
        (ValueError, "in_axes must be 0, or a tuple", {"in_axes": 1}),
        (ValueError, "in_axes must be 0, or a tuple", {"in_axes": None}),
        (ValueError, "in_axes must be 0, or a tuple", {"in_axes": [{"x": 0}]}),
        (ValueError, "in_axes must have a 0", {"in_axes": (None,)}),
        (ValueError, "each argument after params, got 2 for 1", {"in_axes": (None, 0)}),
        (ValueError, "microbatch_size must be 1 or more", {"microbatch_size": 0}),
        (TypeError, "microbatch_size must be None or an integer", {"microbatch_size": 2.5}),
    ],
)
def test_refusals(error, words, options):
    with pytest.raises(error, match=f"^clipped_grad: .*{words}"):
        jaxops.clipped_grad(jnp.multiply, 1.0, **options)(1.0, [1.0, 2.0])
