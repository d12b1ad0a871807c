"""`linear_cross_entropy` in several chunks, at its edges, on several devices and in private."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import P, lax

import jaxops
from jaxops._ops.cross_entropy import chunks, sweep
from tests import numpy_ops, plain_ops
from tests.helpers import FORMS_OF, assert_close, optimised, random_like
from tests.per_example import assert_matches_vmap, factored_names, normal

ours, bp, plain = (
    jaxops.linear_cross_entropy,
    jaxops.linear_cross_entropy_bp,
    plain_ops.linear_cross_entropy,
)
slow, medium, full = pytest.mark.slow, pytest.mark.medium, pytest.mark.full
each_reduction = pytest.mark.parametrize(
    "reduction", ["mean", "none", pytest.param("sum", marks=full)]
)
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 3.0, "temperature": 0.7}


@pytest.fixture(scope="module", autouse=True)
def chunks_of_four_tokens():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_TOKENS", "_TOKENS_ON_ACCELERATOR", "_LOGITS", "_LOGITS_ON_ACCELERATOR"):
            patch.setattr(chunks, name, 4)
        patch.setattr(sweep, "_BLOCK", 5)
        jax.clear_caches()
        yield
    jax.clear_caches()


def layer(*tokens, features=6, classes=12, seed=0):
    """The floats by name, and labels with some padding."""
    rng = np.random.default_rng(seed)
    shapes = {"x": (*tokens, features), "w": (features, classes), "b": (classes,)}
    floats = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    floats["weights"] = np.asarray(rng.uniform(0.5, 2, tokens), "f")
    return floats, np.asarray(rng.integers(-2, classes, tokens), np.int32)


def value_and_gradients(function, floats, labels, **options):
    output, pull = jax.vjp(lambda xs: function(**xs, labels=labels, **options), floats)
    grad = np.cos(np.arange(output.size)).reshape(output.shape) * -3
    return output, pull(jnp.asarray(grad, output.dtype))[0]


def in_float64(function, floats, *args, **options):
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), floats)
        return jax.device_get(jax.jit(functools.partial(function, **options))(wide, *args))


def exact(floats, labels, **options):
    return in_float64(functools.partial(value_and_gradients, plain), floats, labels, **options)


def compiled(floats, labels, **options):
    return (
        jax.jit(functools.partial(value_and_gradients, ours, **options))
        .lower(floats, labels)
        .compile()
    )


@slow
@example(tokens=(11,), classes=13, left_out=set(), reduction="mean", seed=0)
@given(
    tokens=st.sampled_from([(11,), (2, 7), (3, 1, 5), (4,), ()]),
    classes=st.sampled_from([13, 2, 1]),
    left_out=st.sets(st.sampled_from(["b", "weights", *OPTIONS])),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 99),
)
def test_any_tokens_and_options(tokens, classes, left_out, reduction, seed):
    floats, labels = layer(*tokens, features=7, classes=classes, seed=seed)
    labels.flat[0] = 0
    floats, options = ({k: xs[k] for k in xs.keys() - left_out} for xs in (floats, OPTIONS))
    options["reduction"] = reduction
    result = compiled(floats, labels, **options)(floats, labels)
    due = numpy_ops.linear_cross_entropy(
        **jax.tree.map(np.float64, floats), labels=labels, **options
    )
    for got, want in zip(
        *map(jax.tree.leaves, (result, (due, exact(floats, labels, **options)[1]))), strict=True
    ):
        np.testing.assert_allclose(got, want, 2e-5, 2e-5)


@each_reduction
def test_padding_has_no_effect_whatever_it_holds(reduction):
    floats, labels = layer(11)
    expected = exact(floats, labels, reduction=reduction, **OPTIONS)
    floats["x"][labels < 0], floats["weights"][labels < 0] = np.nan, np.inf
    run = compiled(floats, labels, reduction=reduction, **OPTIONS)
    assert (labels < 0).any()
    assert_close(run(floats, labels), expected)
    assert not any(x.any() for x in jax.tree.leaves(run(floats, np.full_like(labels, -100))))


def test_a_mean_with_no_weight_is_zero():
    floats, labels = layer(3)
    floats["weights"][:] = 0
    assert not any(x.any() for x in jax.tree.leaves(value_and_gradients(ours, floats, labels)))


def test_the_mean_divides_by_the_magnitude_of_signed_weights():
    """A policy gradient's advantages add up to zero."""
    x, w, labels = np.eye(5, dtype="f"), normal(5, 3), np.array([0, 1, 2, 0, 1])
    weights = np.float32([1, 2, -1, -2, 0])
    each = np.logaddexp.reduce(np.float64(w), 1) - w[np.arange(5), labels]
    mean = weights @ each / 6
    floats = {"x": x, "w": w, "weights": weights}
    value, gradients = value_and_gradients(ours, floats, labels)
    assert_close(value, mean)
    assert_close(gradients["weights"], -3 * (each - np.array([1, 1, -1, -1, 1]) * mean) / 6)
    assert_close(gradients, exact(floats, labels)[1])
    tangent = jax.jvp(lambda s: ours(x, w, labels, weights=s), [weights], [np.ones(5, "f")])[1]
    assert_close(tangent, (each.sum() - mean) / 6)


@pytest.mark.parametrize("options", [{}, pytest.param(OPTIONS, marks=medium)])
@each_reduction
def test_a_token_of_zero_weight_adds_nothing(reduction, options):
    floats, labels = layer(11)
    floats["b"][0], labels = -np.inf, np.maximum(labels, 1)
    labels[:4], floats["weights"][:4] = -1, 0
    run = compiled(floats, labels, reduction=reduction, **options)
    expected = run(floats, labels)
    labels[:4] = 0, 99, 1, 1  # ruled out, and too large
    floats["x"][2:4] = np.float32([[np.nan], [np.inf]])
    result = run(floats, labels)
    for _, gradients in (result, expected):
        assert np.isfinite(gradients.pop("weights")).all()
    assert_close(result, expected)
    assert_close(ours(**floats, labels=labels, reduction=reduction, **options), expected[0])


@medium
def test_a_label_of_zero_weight_leaves_higher_derivatives_finite():
    floats, _ = layer(3, classes=4)
    floats["b"][0], floats["weights"][:2] = -np.inf, 0

    def derivatives(labels):
        def loss(w):
            return ours(**floats | {"w": w}, labels=labels, z_loss=0.1)

        w = floats["w"]
        return jax.jvp(loss, [w], [w])[1], jax.grad(lambda w: jax.grad(loss)(w).std())(w)

    run = jax.jit(derivatives)
    assert_close(run(np.array([0, 9, 2])), run(np.array([-1, -1, 2])))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "soft_cap": 3.0}])
def test_a_class_that_is_ruled_out_may_overflow(options):
    x, w = np.float32([[2, 2]]), np.float32([[0, 0, 3e38], [0, 0, 3e38]])
    options = {"b": np.float32([0, 0, -np.inf]), **options}
    assert_close(ours(x, w, [0], **options), np.log(2))
    slope = 0.45 if "soft_cap" in options else 0.5
    due = slope * np.array([-1, 1, 0])
    assert_close(bp(x, w, [0], 1.0, **options), (np.zeros((1, 2)), 2 * np.stack([due, due]), due))


@pytest.mark.parametrize("offset", [1e8, -3e38])
def test_smoothing_does_not_cancel_at_an_offset(offset):
    x, w = np.ones((1, 1), "f"), np.full((1, 4), offset, "f")
    assert_close(ours(x, w, [0], label_smoothing=0.1), np.log(4))


@pytest.mark.parametrize(
    "cap", [1e39, *(pytest.param(x, marks=medium) for x in (1e-50, 1e-10, 1e10, 2e38, 1e300))]
)
def test_a_cap_of_any_size(cap):
    floats = {"x": np.float32([[1, 0], [0, 1]]), "w": np.float32([[1, 2], [3e38, 1e38]])}
    labels, options = np.array([0, 1]), {"soft_cap": cap, "reduction": "none"}

    def run(floats):
        return value_and_gradients(ours, floats, labels, **options)

    value, gradients = optimised(run, floats)(floats)
    shares = np.tanh(np.float64(floats["w"]) / cap)
    gaps = cap * (shares[[0, 1], [1, 0]] - shares.diagonal())
    assert_close(value, np.logaddexp(0, gaps), of_largest=0)
    slopes = -3 * np.cos([0, 1]) / (1 + np.exp(-gaps))
    assert_close(gradients["w"], slopes[:, None] * [[-1, 1], [1, -1]] * (1 - shares**2))


def test_in_float16_an_infinite_token_leaves_the_others_their_gradients():
    x, w = normal(3, 4).astype("float16"), normal(4, 5).astype("float16")
    options = {"reduction": "sum", "z_loss": 1e-4}
    floats = {"x": x[:2], "w": w}
    due = in_float64(jax.grad(lambda xs: plain(**xs, labels=np.arange(2), **options)), floats)
    x[2, 0] = np.inf
    assert_close(bp(x, w, [0, 1, 2], 1.0, **options)[0][:2], due["x"])


def test_a_vmap_of_one_adds_its_gradient_in_blocks():
    floats, labels = layer(1, 11, features=7)
    labels[:, 0] = 1

    def gradients(function, floats):
        return jax.vmap(jax.grad(function, 1), (0, None, 0))(floats["x"], floats["w"], labels)

    assert_close(gradients(ours, floats), in_float64(functools.partial(gradients, plain), floats))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_confident_token_keeps_its_loss_and_gradient(dtype):
    """The label leads two rivals by 16, so its loss is about `2 * exp(-16)`."""
    x, w = jnp.ones((9, 1), dtype), jnp.asarray([[100, 116, 100]], dtype)
    share, grad, labels = np.exp(-16.0), 2.0**14, np.ones(9, int)
    assert_close(ours(x, w, labels), np.log1p(2 * share), 1e-5)
    dw = bp(x, w, labels, grad)[1]
    assert dw.dtype == dtype
    assert_close(dw, grad * share * np.array([[1, -2, 1]]), of_largest=0)


@slow
@each_reduction
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_over_many_chunks_and_classes(dtype, reduction, monkeypatch):
    """Each class's probability over the 400 tokens is far below the least float16."""
    monkeypatch.setattr(sweep, "_BLOCK", 700)
    floats, labels = layer(400, features=8, classes=3000)
    floats = {"x": jnp.asarray(floats["x"] + 2, dtype), "w": jnp.asarray(floats["w"] / 8, dtype)}
    scale = 2.0**12 if reduction == "mean" else 1.0

    def scaled(function, **arrays):
        return scale * function(**arrays, reduction=reduction)

    value, gradients = jax.jit(
        functools.partial(value_and_gradients, functools.partial(scaled, ours))
    )(floats, labels)
    due, expected = in_float64(
        functools.partial(value_and_gradients, functools.partial(scaled, plain)), floats, labels
    )
    assert_close(value, due)
    assert_close(gradients, expected, 2 * float(jnp.finfo(dtype).eps))
    never_labels = np.setdiff1d(np.arange(3000), labels)
    assert_close(
        gradients["w"][:, never_labels],
        expected["w"][:, never_labels],
        2 * float(jnp.finfo(dtype).eps),
    )


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_a_class_that_is_ruled_out_is_as_if_it_were_not_there(options):
    floats, labels = layer(11, classes=9)
    value, gradients = exact(floats, labels, **options)
    floats["w"], floats["b"] = np.hstack([floats["w"], normal(6, 3)]), np.pad(floats["b"], (0, 3))
    floats["b"][9:] = -np.inf
    gradients |= {
        "w": np.pad(gradients["w"], [(0, 0), (0, 3)]),
        "b": np.pad(gradients["b"], (0, 3)),
    }
    assert_close(compiled(floats, labels, **options)(floats, labels), (value, gradients))


def test_extreme_logits():
    x, w = np.float32([[1], [1], [-1]]), np.float32([[3e37, -3e37, 3e37]])
    assert_close(
        ours(x, w, [0, 1, 1], reduction="none"), np.array([np.log(2), 6e37, 0]), of_largest=0
    )
    assert_close(bp(x, w, [0, 1, 1], 1.0, reduction="sum")[1], np.array([[0, -1, 1]]))
    assert ours(x, w * 0, [0, 1, 1], b=[0, -np.inf, 0], reduction="none")[1] == np.inf


@pytest.mark.parametrize(("dtype", "label"), [("int32", 3), ("uint32", 2**31), ("int64", 2**32)])
def test_a_label_that_is_too_large(dtype, label, x64):
    x, w, labels = normal(2, 2), normal(2, 3), np.array([1, label], dtype)
    for given_labels in (labels, jnp.asarray(labels)):
        with pytest.raises(ValueError, match=f"below the 3 classes.*got {label}"):
            jax.jit(lambda x, known=given_labels: ours(x, w, known))(x)
    losses, gradients = compiled({"x": x, "w": w}, labels, reduction="none")(
        {"x": x, "w": w}, labels
    )
    assert np.isnan(losses).tolist() == np.isnan(gradients["x"]).all(1).tolist() == [False, True]


def test_weights_may_be_a_mask_and_the_types_may_differ():
    floats, labels = layer(3)
    x, mask = jnp.asarray(floats["x"], "bfloat16"), np.array([True, False, True])
    due = numpy_ops.linear_cross_entropy(np.float64(x), floats["w"], labels, weights=mask)
    assert_close(ours(x, floats["w"], labels, weights=mask), due)
    assert [y.dtype for y in bp(x, floats["w"], labels, 1, b=floats["b"])] == [x.dtype, "f", "f"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"w": np.ones((5, 2))}, r"\(features, classes\), got \(3, 2\) and \(5, 2\); pass w.T"),
        ({"x": 1.0}, r"x must be \(..., features\)"),
        ({"labels": np.eye(3, 5)}, "labels must hold integers, got float"),
        ({"labels": [0, 1]}, r"labels must have the shape .*\(3,\), got \(2,\)"),
        ({"b": np.ones(2)}, r"b must have the shape .*\(5,\), got \(2,\)"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1, got 1.5"),
        ({"z_loss": np.nan}, "z_loss must be finite and 0 or more, got nan"),
        ({"soft_cap": 0}, "soft_cap must be finite and above 0, or None, got 0"),
        ({"temperature": 0}, "temperature must be positive.*got 0"),
        ({"temperature": np.inf}, "temperature must be positive.*got inf"),
        ({"return_stats": "yes"}, "return_stats must be True or False"),
        ({"soft_cap": "30"}, "soft_cap must hold"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises((TypeError, ValueError), match=f"^linear_cross_entropy: .*{words}"):
        ours(**{"x": np.ones((3, 2)), "w": np.ones((2, 5)), "labels": [0, 1, 2], **arguments})


def matmuls(function, *arrays):
    """How many the compiled program has. A loop's body counts once."""
    return optimised(function, *arrays).as_text().count(" dot(")


@medium
@pytest.mark.parametrize(
    ("tokens", "reduction", "count"), [(12, "mean", 3), (4, "sum", 3), (12, "none", 4)]
)
def test_the_number_of_matmuls(tokens, reduction, count):
    floats, labels = layer(tokens)
    assert matmuls(lambda xs: ours(**xs, labels=labels, reduction=reduction), floats) == 1
    assert (
        matmuls(lambda xs: value_and_gradients(ours, xs, labels, reduction=reduction), floats)
        == count
    )


@medium
@each_reduction
def test_forward_mode_and_second_derivatives(reduction):
    floats, labels = layer(11)

    def derivatives(function, floats):
        def run(floats):
            return value_and_gradients(function, floats, labels, reduction=reduction, **OPTIONS)

        direction = random_like(floats)
        return jax.jvp(run, [floats], [direction])[1], jax.vjp(lambda xs: run(xs)[1], floats)[1](
            direction
        )

    expected = in_float64(functools.partial(derivatives, plain), floats)
    assert_close(jax.jit(functools.partial(derivatives, ours))(floats), expected, 5e-5)


def of_each(function, axes):
    """`function` under two `vmap`s, which share what `axes` does not name."""

    def mapped(labels, reduction, **floats):
        def one(floats, labels):
            return function(**floats, labels=labels, reduction=reduction, **OPTIONS)

        in_axes = {name: 0 if name in axes else None for name in floats}, 0
        return jax.vmap(jax.vmap(one, in_axes), in_axes)(floats, labels)

    return mapped


@medium
@each_reduction
@pytest.mark.parametrize("batched", ["", "b", pytest.param("w", marks=full)])
def test_under_vmap_a_shared_w_gets_one_gradient(batched, reduction):
    floats, labels = layer(2, 3, 7)
    labels[..., 0] = 1
    if batched:
        floats[batched] = normal(2, 3, *floats[batched].shape)
    axes = "x", "weights", batched
    expected = in_float64(
        functools.partial(value_and_gradients, of_each(plain, axes)),
        floats,
        labels,
        reduction=reduction,
    )
    run = jax.jit(functools.partial(value_and_gradients, of_each(ours, axes), reduction=reduction))
    program = run.lower(floats, labels).compile()
    assert_close(program(floats, labels), expected, 2e-5)
    assert bool(re.search(r"f32\[2,3,(1,)?(6,12|12,6)\]", program.as_text())) == (batched == "w")


@medium
def test_no_gradient_of_w_is_saved_where_it_is_shared_or_frozen():
    floats, labels = layer(3, 7)

    def saved_shapes(function, array):
        return [x.shape[-3:] for x in jax.tree.leaves(jax.vjp(function, array)[1])]

    each = functools.partial(jax.vmap(ours, (0, None, 0)), floats["x"])
    assert (3, 6, 12) not in saved_shapes(lambda w: each(w, labels), floats["w"])
    looped = functools.partial(lax.map, lambda xs: ours(xs[0], floats["w"], xs[1]))
    assert (3, 6, 12) not in saved_shapes(lambda x: looped((x, labels)), floats["x"])


@medium
def test_a_gradient_for_each_example():
    floats, labels = layer(3, 7)
    labels[:, 0] = 1

    def gradients(function, floats):
        return jax.vmap(jax.grad(function, 1), (0, None, 0))(floats["x"], floats["w"], labels)

    assert_close(gradients(ours, floats), in_float64(functools.partial(gradients, plain), floats))


# The shape of the tokens, and the mesh axes of the tokens and of the classes.
LAYOUTS = {
    "tokens": ((44,), ["a"], None),
    "classes": ((11,), [None], "a"),
    "both": ((6, 7), ["a", None], "b"),
    "sequences": ((2, 22), ["a", "b"], None),
}


def assert_nothing_is_gathered_and_w_is_combined_once(text):
    assert not re.findall("all-gather|all-to-all|collective-permute", text)
    loops = text.partition("\nENTRY ")[0]
    assert " while(" in text
    assert not re.findall(r"f32\[(?:1,)*6,(?:12|6|3)\][^=\n]* all-reduce", loops)


@medium
@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=full)])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_tokens_and_classes(layout, kind, reduction):
    shape, tokens, classes = LAYOUTS[layout]
    floats, labels = layer(*shape)
    expected = exact(floats, labels, reduction=reduction, **OPTIONS)
    sizes = (2, 2) if "b" in (*tokens, classes) else (4, 1)
    specs = {"x": P(*tokens), "w": P(None, classes), "b": P(classes), "weights": P(*tokens)}
    with jax.set_mesh(jax.make_mesh(sizes, ("a", "b"), (jax.sharding.AxisType[kind],) * 2)):
        arrays = jax.device_put((floats, labels), (specs, P(*tokens)))

        def run(floats, labels):
            def total(floats):
                losses = ours(**floats, labels=labels, reduction=reduction, **OPTIONS)
                return (
                    losses * np.float32(np.cos(np.arange(losses.size)) * -3).reshape(losses.shape)
                ).sum(), losses

            return jax.grad(total, has_aux=True)(floats)[::-1]

        program = jax.jit(run).lower(*arrays).compile()
        assert_close(program(*arrays), expected, 2e-5)
    assert_nothing_is_gathered_and_w_is_combined_once(program.as_text())


@medium
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_sharded_examples(how):
    floats, labels = layer(8, 7)
    x, w = floats["x"], floats["w"]
    expected = in_float64(jax.grad(lambda xs: plain(*xs, labels, reduction="sum")), (x, w))
    kind = jax.sharding.AxisType["Auto" if how == "shard_map" else how]

    def total(x, w, labels):
        return jax.vmap(functools.partial(ours, reduction="sum"), (0, None, 0))(x, w, labels).sum()

    specs = P("a"), P(), P("a")
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        mapped = jax.shard_map(lambda *xs: lax.psum(total(*xs), "a"), in_specs=specs, out_specs=P())
        arrays = jax.device_put((x, w, labels), specs)
        program = (
            jax.jit(jax.grad(mapped if how == "shard_map" else total, (0, 1)))
            .lower(*arrays)
            .compile()
        )
        assert_close(program(*arrays), expected)
    assert_nothing_is_gathered_and_w_is_combined_once(program.as_text())


@medium
@each_reduction
def test_export_with_any_number_of_tokens_and_classes(reduction):
    def run(floats, labels):
        return jax.value_and_grad(lambda xs: ours(**xs, labels=labels, reduction=reduction).sum())(
            floats
        )

    shapes = {"x": "n, t, _", "w": "_, c", "b": "c", "weights": "n, t"}, "n, t"
    types = jax.export.symbolic_args_specs(layer(2, 7), shapes)
    exported = jax.export.export(jax.jit(run), platforms=["cpu", "cuda", "tpu"])(*types)
    for floats, labels in (layer(2, 7), layer(1, 3, classes=5)):
        expected = in_float64(
            jax.value_and_grad(lambda xs, y: plain(**xs, labels=y, reduction=reduction).sum()),
            floats,
            labels,
        )
        assert_close(exported.call(floats, labels), expected)


@medium
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [
        ("float32", "mean"),
        *(pytest.param(*x, marks=full) for x in [("float16", "sum"), ("bfloat16", "none")]),
    ],
)
def test_a_tied_table_stays_in_factors_under_clipped_grad(dtype, reduction):
    def loss(params, tokens):
        table = params["table"].astype(dtype)
        hidden = jnp.tanh(table[tokens[:-1]])
        return ours(
            hidden, table.T, tokens[1:], b=params["b"], reduction=reduction, **OPTIONS
        ).sum()

    params = {"table": normal(300, 64) / 4, "b": normal(300)}
    tokens = np.random.default_rng(0).integers(-1, 300, (4, 7))
    assert factored_names(loss, params, tokens) == {"table"}
    assert_matches_vmap(loss, params, tokens, tolerance=1e-3 if dtype == "float32" else 0.02)


@medium
@pytest.mark.skipif(bool(FORMS_OF), reason="it is about a CPU's memory")
@pytest.mark.parametrize("examples", [None, 8])
def test_memory_does_not_follow_the_logits(examples):
    def held(tokens):
        def loss(x, w, labels):
            return (jax.vmap(ours, (0, None, 0)) if examples else ours)(x, w, labels).sum()

        shape = (examples, tokens // examples) if examples else (tokens,)
        arrays = np.zeros((*shape, 2), "f"), np.zeros((2, 5000), "f"), np.zeros(shape, np.int32)
        return (
            optimised(jax.value_and_grad(loss, (0, 1)), *arrays)
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert held(800) - held(80) < 720 * 5000 * 4 / 100
