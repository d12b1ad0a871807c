# Written by .ci/stub.py from the docstrings. Do not edit.
"""JAX ops with explicit backward ("bp") ops: right at the edges, and fast."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, type_check_only

from jax import Array

from jaxops._core.arguments import ArrayLike, Axis
from jaxops._core.op import Implementation
from jaxops._ops.clip.api import Tree
from jaxops._ops.cross_entropy.api import Reduction
from jaxops._ops.graph.api import ReductionName

__version__: str

class ClippedGrad(NamedTuple):
    """What the function from `clipped_grad` returns.

    Attributes:
        grads: The sum of the clipped gradients, like `params`. Half types give float32.
        norms: Each example's norm before clipping, of shape `(examples,)`, for each bound.
        losses: Each example's loss. Like `norms`, it is private: no noise protects it.
    """

    grads: Any
    norms: Any
    losses: Array

class TokenStats(NamedTuple):
    """What `linear_cross_entropy` knows of each token's softmax. Each has the shape of `labels`.

    Weights, smoothing and z-loss do not change them. Padding has zeros, and the prediction -1.

    Attributes:
        log_probs: The log of the label's probability.
        entropy: That of the softmax, in nats.
        logsumexp: That of the logits.
        predictions: The class of the first largest logit, as int32. It alone has no derivative.
    """

    log_probs: Array
    entropy: Array
    logsumexp: Array
    predictions: Array

def clip_by_avg_norm(
    x: ArrayLike, clip_value: ArrayLike, axis: Axis = None, *, implementation: Implementation = None
) -> Array:
    """`clip_by_norm`, on the norm divided by the number of elements in the slice.

    Args:
        x: The data.
        clip_value: A scalar from 0 to inf. It may be traced, and `jax.grad` gives it a gradient.
        axis: The axes of one slice. None is all of them, and an empty sequence is none.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jaxops.clip_by_avg_norm([6.0, 8.0], 2.5)
        Array([3., 4.], dtype=float32)
    """

def clip_by_avg_norm_bp(
    x: ArrayLike,
    grad: ArrayLike,
    clip_value: ArrayLike,
    axis: Axis = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `clip_by_avg_norm`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `clip_by_avg_norm`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def clip_by_global_norm(
    tree: Tree, clip_value: ArrayLike, *, implementation: Implementation = None
) -> Tree:
    """`clip_by_norm`, with all the leaves of a pytree as one slice.

    For Optax, use `optax.stateless(lambda updates, _: clip_by_global_norm(updates, 1.0))`. To clip
    each example's gradient, use `clipped_grad`.

    Args:
        tree: A pytree of arrays. A float0 leaf, which `jax.grad` gives for an integer, passes
            through.
        clip_value: A scalar from 0 to inf. It may be traced, and `jax.grad` gives it a gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        A pytree like `tree`, in which each leaf keeps its shape and its float type.

    Example:
        >>> jaxops.clip_by_global_norm({"w": jnp.array([6.0]), "b": jnp.array(8.0)}, 5.0)
        {'b': Array(4., dtype=float32), 'w': Array([3.], dtype=float32)}
    """

def clip_by_norm(
    x: ArrayLike, clip_value: ArrayLike, axis: Axis = None, *, implementation: Implementation = None
) -> Array:
    """Scales each slice whose L2 norm is above `clip_value` down to that norm.

    A norm equal to it is not clipped, and passes its gradient through. A slice that holds inf or
    NaN comes out all NaN, unless `clip_value` is inf, which turns clipping off. Half types round
    toward zero, so a clipped norm exceeds the bound by no more than float32 rounding.

    Args:
        x: The data.
        clip_value: A scalar from 0 to inf. It may be traced, and `jax.grad` gives it a gradient.
        axis: The axes of one slice. None is all of them, and an empty sequence is none.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jaxops.clip_by_norm([[3e25, 4e25], [0.5, 0.5]], 5.0, axis=1).round(2)
        Array([[3. , 4. ],
               [0.5, 0.5]], dtype=float32)
    """

def clip_by_norm_bp(
    x: ArrayLike,
    grad: ArrayLike,
    clip_value: ArrayLike,
    axis: Axis = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `clip_by_norm`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `clip_by_norm`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def clipped_grad(
    loss: Callable[..., Any],
    clip_value: Any,
    *,
    has_aux: bool = False,
    in_axes: int | Sequence[int | None] = 0,
    microbatch_size: int | None = None,
) -> ClippedStep:
    """Returns a function that sums the examples' gradients, each clipped by its own global norm.

    The gradients of matmuls, lookups and convolutions are not formed for each example, so it costs
    about as much as one ordinary gradient. No example adds more than `clip_value`, to float32
    rounding, or less than 0.995 of what exact clipping would add. One whose norm is not finite adds
    nothing. It adds no noise, and keeps no privacy budget.

    Args:
        loss: Any JAX function `loss(params, *example)` that gives a scalar for one example. It may
            not hold a collective over an outer axis, such as a `psum` under `shard_map`. It
            must not close over the batch, or one example would change the others' gradients.
        clip_value: A scalar from 0 to inf, which may be traced. Or a prefix tree of `params` with
            such scalars, to clip each subtree to a bound of its own.
        has_aux: Whether `loss` returns `(scalar, aux)`.
        in_axes: 0 or None for each argument after `params`, or one 0 for all. None marks what all
            the examples share, such as frozen weights.
        microbatch_size: How many examples to take at a time. None chooses from the shapes, so that
            memory does not grow with the batch. With 1, `loss` need not work under `jax.vmap`.

    Returns:
        A function `(params, *batch, where=None)`. `params` is a pytree of arrays, and each array in
        `batch` has the examples along axis 0. `where` has a flag for each example, and one that is
        left out adds nothing. The result is the named tuple `(grads, norms, losses)`. `grads` is
        the sum, with the shapes and dtypes of `params`, but float32 for half types. `losses` has
        the shape `(examples,)`. So has `norms`, from before clipping, for each bound. With
        `has_aux`, the result is `((grads, norms, losses), aux)`, with `aux` stacked by example.

        The function's `explain(params, *batch)` says which gradients are formed, and why. Its
        `sensitivity` is the most that adding or removing one example can move `grads`.

    Example:
        >>> step = jaxops.clipped_grad(lambda w, x: w @ x, 5.0)
        >>> result = step(jnp.zeros(2), jnp.array([[6.0, 8.0], [1.0, 0.0]]))
        >>> result.grads, result.norms
        (Array([4., 4.], dtype=float32), Array([10.,  1.], dtype=float32))
    """

def cumlogsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Running log-sum-exps: `y[i] = log(exp(x[0]) + ... + exp(x[i]))`.

    Entries of -inf carry no weight and get no gradient. Entries of +inf share the gradient.

    Args:
        x: The data.
        axis: The axes to scan along. Several are sorted and scanned as one, in row-major order,
            and None scans the whole array so.
        exclusive: Leave each element out of its own result, which starts at the identity.
        reverse: Scan from the last element to the first.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jaxops.cumlogsumexp([-jnp.inf, 1000.0, 0.0])
        Array([ -inf, 1000., 1000.], dtype=float32)
    """

def cumlogsumexp_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `cumlogsumexp`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `cumlogsumexp`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def cumprod(
    x: ArrayLike,
    axis: Axis = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Running products: `y[i] = x[0] * ... * x[i]`.

    A partial product that overflows or underflows does not spoil later ones. A zero factor gives
    exactly zero, in gradients too, even beside an infinity; NaN propagates.
    Narrow integers are multiplied as the default integer.

    Args:
        x: The data.
        axis: The axes to scan along. Several are sorted and scanned as one, in row-major order,
            and None scans the whole array so.
        exclusive: Leave each element out of its own result, which starts at the identity.
        reverse: Scan from the last element to the first.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jaxops.cumprod([2.0, 0.0, 4.0])
        Array([2., 0., 0.], dtype=float32)
        >>> jaxops.cumprod_bp([2.0, 0.0, 4.0], [1.0, 1.0, 1.0])
        Array([ 1., 10.,  0.], dtype=float32)
    """

def cumprod_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `cumprod`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `cumprod`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def cumsum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Running sums: `y[i] = x[0] + ... + x[i]`.

    Half types are summed in float32 or wider, and narrow integers as the default integer.

    Args:
        x: The data.
        axis: The axes to scan along. Several are sorted and scanned as one, in row-major order,
            and None scans the whole array so.
        exclusive: Leave each element out of its own result, which starts at the identity.
        reverse: Scan from the last element to the first.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jaxops.cumsum([1e9, 3.0, 5.0], exclusive=True, reverse=True)
        Array([8., 5., 0.], dtype=float32)
    """

def cumsum_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `cumsum`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `cumsum`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def gather(data: ArrayLike, ids: ArrayLike, *, implementation: Implementation = None) -> Array:
    """`data[ids]`, with zeros for an id out of range, which a negative one is.

    Its gradient is `segment_sum`, so a row that is read many times does not stall in a half type.

    Args:
        data: A row for each node, along axis 0.
        ids: Integers of any shape.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(*ids.shape, *data.shape[1:])`.

    Example:
        >>> jaxops.gather([10.0, 20.0], [1, 1, -1, 0])
        Array([20., 20.,  0., 10.], dtype=float32)
    """

def gather_bp(
    data: ArrayLike, ids: ArrayLike, grad: ArrayLike, *, implementation: Implementation = None
) -> Array:
    """The backward op of `gather`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `gather`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def gather_dot(
    x: ArrayLike,
    y: ArrayLike,
    x_ids: ArrayLike,
    y_ids: ArrayLike,
    *,
    implementation: Implementation = None,
) -> Array:
    """A score for each edge and head: `sum(x[x_ids] * y[y_ids], axis=-1)`.

    The native kernels never hold an array of edges by features, in either direction. Products that
    overflow may still cancel.

    Args:
        x, y: Tables with rows of one shape, such as `(width,)` or `(heads, width)`. Their float
            types may differ, and the result is promoted.
        x_ids, y_ids: The row of each table that an edge reads. An edge with either id out of range
            gives 0.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(*x_ids.shape, *x.shape[1:-1])`.

    Example:
        >>> jaxops.gather_dot([[1.0, 2.0]], [[3.0, 4.0], [1.0, 0.0]], [0, 0, -1], [0, 1, 1])
        Array([11.,  1.,  0.], dtype=float32)
    """

def gather_dot_bp(
    x: ArrayLike,
    y: ArrayLike,
    x_ids: ArrayLike,
    y_ids: ArrayLike,
    grad: ArrayLike,
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """The backward op of `gather_dot`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `gather_dot`.
    Integer data is refused.

    Returns:
        The gradients of `x` and `y`, each with the shape and the dtype of its input.
    """

def gather_segment_reduce(
    data: ArrayLike,
    source_ids: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    reduction: ReductionName = "sum",
    weights: ArrayLike | None = None,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Message passing: the segment sum, mean, max or min of `data[source_ids] * weights`.

    The native kernels never hold an array of edges by features, in either direction. Edges that
    tie for an extreme share its gradient.

    Args:
        data: A row for each node, along axis 0.
        source_ids: The row of `data` that each edge reads.
        segment_ids: The segment that each edge writes to. An edge with either id out of range is
            dropped, whatever its weight.
        num_segments: None for the largest of `segment_ids` plus one, which needs concrete ids.
        reduction: "sum", "mean", "max" or "min", each as the segment op of that name.
        weights: A factor for each edge, or for each edge and head: its shape is that of the ids,
            and may go on with the first axes of a row. Or it has the rank of the gathered rows, and
            broadcasts to them. It has a gradient.
        fill_value: For "max" and "min", a scalar for the empty segments, as in `segment_max`.
        indices_are_sorted: A hint about `segment_ids`, as for `segment_sum`.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[1:])`.

    Example:
        >>> jaxops.gather_segment_reduce([1.0, 10.0], [0, 1, 1], [0, 0, 1], weights=[1.0, 2.0, 3.0])
        Array([21., 30.], dtype=float32)
    """

def gather_segment_reduce_bp(
    data: ArrayLike,
    source_ids: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    reduction: ReductionName = "sum",
    weights: ArrayLike | None = None,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Any:
    """The backward op of `gather_segment_reduce`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `gather_segment_reduce`.
    Integer data is refused.

    Returns:
        The gradient of `data`, or if `weights` is given, the pair of their gradients. Each has the
        shape of its input.
    """

def global_norm(tree: Any, *, implementation: Implementation = None) -> Array:
    """The L2 norm of all the leaves together, even where their squares overflow or underflow.

    A zero norm has zero gradient.

    Args:
        tree: A pytree of arrays. A float0 leaf, which `jax.grad` gives for an integer, is left out.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        A real array of shape `()`, with the precision that the leaves' dtypes promote to.

    Example:
        >>> jaxops.global_norm({"w": jnp.array([3.0]), "b": jnp.array(4.0, jnp.bfloat16)})
        Array(5., dtype=float32)
    """

def has_native_kernels(platform: str = "cpu") -> bool:
    """Whether the kernels for `platform` are loaded.

    Without them, ops run their portable path. The first call starts JAX's backends, as
    `jax.devices()` does.

    Args:
        platform: A name as from `jax.default_backend()`, such as "cpu" or "gpu". "cuda" means
            "gpu".

    Returns:
        A Python bool. It is False for any other platform, such as "tpu", since those have no
        kernels.
    """

def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    b: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    temperature: float = 1.0,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> Any:
    """The cross-entropy of the logits `x @ w + b`, which it never holds all at once.

    For each token, with `s` for `label_smoothing`:

        z    = soft_cap * tanh((x @ w + b) / soft_cap) / temperature
        lse  = logsumexp(z)
        loss = lse - (1 - s) * z[label] - s * mean(z) + z_loss * lse**2

    The logits and the sums are float32 or wider, and a confident token keeps its small loss and
    gradient. If `x` and `w` have one half type, the matmuls are in that type, and the gradient of
    the logits is rounded to it. They honour the `jax.default_matmul_precision` at the call.

    With its gradient, a mean or a sum takes three matmuls, as the dense form does. It takes a
    fourth under `reduction="none"`, under a `vmap` that shares `w`, or if a statistic has a
    gradient. So pass the whole batch, and give `weights` where you would multiply each loss.

    Args:
        x: The tokens' features, of shape `(..., features)`.
        w: A matrix of shape `(features, classes)`. Pass a tied table as `table.T`.
        labels: Each token's class, of shape `(...)`. A negative one is padding, and takes no time.
            One that is too large is refused, or gives NaN if it or its weight is traced.
        b: A bias for each class, or None. `-inf` rules a class out, as if it were not there. It
            stays out under a cap, and gets none of the smoothing.
        weights: A factor for each token's loss, with the shape of `labels`, or None. A token of
            zero weight adds nothing, even if its label is ruled out or too large. With a label that
            is too large, its statistics are those of padding.
        reduction: "none" for each token's loss times its weight, "sum" for their sum, or "mean"
            for that over the total magnitude of the real tokens' weights. With no weight, the mean
            is zero.
        label_smoothing: From 0 to 1: the share of the target that is spread over all the classes.
        z_loss: 0 or more: the factor of a penalty on the squared log-sum-exp of the logits.
        soft_cap: If given, the logits `z` become `soft_cap * tanh(z / soft_cap)`.
        temperature: A positive number that divides the logits, after the bias and the cap.
        return_stats: Whether to return each token's `TokenStats` too, from the same pass.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        A scalar, or under `reduction="none"` an array with the shape of `labels`. It is float32, or
        float64 if an argument is. With `return_stats`, the pair of that and a `TokenStats`.

    Example:
        >>> x, w = jnp.bfloat16([[1.0], [jnp.nan]]), jnp.bfloat16([[30.0, 10.0]])
        >>> f"{jaxops.linear_cross_entropy(x, w, [0, -1]):.4g}"  # exp(-20)
        '2.061e-09'
    """

def linear_cross_entropy_bp(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    grad: ArrayLike,
    *,
    b: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    temperature: float = 1.0,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
    """The backward op of `linear_cross_entropy`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `linear_cross_entropy`.
    Integer data is refused.

    Returns:
        The gradients of `x` and `w`, then of `b` and `weights` if they are given. Each has the
        shape and the dtype of its input. They are those of the loss alone, whatever `return_stats`.
    """

def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    axis: int = 0,
    *,
    reverse: bool = False,
    initial: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`h[t] = a[t] * h[t-1] + b[t]`, for every `t` along `axis`.

    A zero gate is a hard reset, whatever the state held. The state is kept in float32 or wider.
    Any of the arrays may be complex, and the op then has the range of plain floats.

    Args:
        a: The gates, which broadcast to `b`.
        b: The inputs.
        axis: The axis of time.
        reverse: Run from the last step to the first, so that `h[t]` follows from `h[t+1]`.
        initial: The state before the first step, which broadcasts to `b` without `axis`. None
            is zero.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        The states `h`, with the shape of `b` and the promotion of all the dtypes.

    Example:
        >>> jaxops.linear_recurrence([0.5, 0.5, 0.0, 0.5], [jnp.inf, 1.0, 2.0, 1.0])
        Array([inf, inf,  2.,  2.], dtype=float32)
    """

def linear_recurrence_bp(
    a: ArrayLike,
    b: ArrayLike,
    grad: ArrayLike,
    axis: int = 0,
    *,
    reverse: bool = False,
    initial: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
    """The backward op of `linear_recurrence`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `linear_recurrence`.
    Integer data is refused.

    Returns:
        The gradients of `a` and `b`, then that of `initial` if it is given. Each has the shape of
        its input, before broadcasting.
    """

def reduce_dot(
    x: ArrayLike,
    y: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`sum(x * y)` over `axis`.

    Half types are multiplied and summed in float32 or wider, and products that overflow may still
    cancel. Integers stay integers, widened as by `jnp.sum`.

    Args:
        x, y: Arrays of one shape. Their float types may differ, and the result is promoted.
        axis: The axes to sum over. None is all of them, and an empty sequence is none.
        keepdims: Keep the summed axes, with size 1.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_dot(jnp.float16([300, 300, 2]), jnp.float16([300, -300, 4]))
        Array(8., dtype=float16)
    """

def reduce_dot_bp(
    x: ArrayLike,
    y: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """The backward op of `reduce_dot`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_dot`.
    Integer data is refused.

    Returns:
        The gradients of `x` and `y`, each with the shape and the dtype of its input.
    """

def reduce_logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`log(sum(exp(x)))` over `axis`.

    A slice of only -inf gives -inf and zero gradient. Entries of +inf share the gradient.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_logsumexp_bp([-1e9, -1e9, -jnp.inf], 1.0)
        Array([0.5, 0.5, 0. ], dtype=float32)
    """

def reduce_logsumexp_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_logsumexp`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_logsumexp`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The largest of `x` over `axis`; -inf over no elements. Exact ties share the gradient.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_max_bp([2.0, 1.0, 2.0], 1.0)
        Array([0.5, 0. , 0.5], dtype=float32)
    """

def reduce_max_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_max`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_max`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Averages `x` over `axis`. The mean of no elements is NaN.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_mean([1.0, jnp.nan, 3.0], where=[True, False, True])
        Array(2., dtype=float32)
    """

def reduce_mean_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_mean`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_mean`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_min(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The smallest of `x` over `axis`; +inf over no elements. Exact ties share the gradient.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_min([[2, 1], [3, 4]], axis=1)
        Array([1, 3], dtype=int32)
    """

def reduce_min_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_min`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_min`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_norm1(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`sum(abs(x))` over `axis`. A zero entry gets zero gradient.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_norm1([3.0, -4.0])
        Array(7., dtype=float32)
    """

def reduce_norm1_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_norm1`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_norm1`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_norm2(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`sqrt(sum(x**2))` over `axis`, even where the squares overflow or underflow.

    A zero norm has zero gradient, so the Hessian of its square is zero there too. For the square,
    use `reduce_sqnorm`.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_norm2(jnp.array([210, -280], jnp.float16))
        Array(350., dtype=float16)
    """

def reduce_norm2_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_norm2`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_norm2`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_norm_max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`max(abs(x))` over `axis`. Exact ties share the gradient, and a zero norm has none.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_norm_max_bp([3.0, -4.0, 4.0], 1.0)
        Array([ 0. , -0.5,  0.5], dtype=float32)
    """

def reduce_norm_max_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_norm_max`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_norm_max`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_prod(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Multiplies `x` over `axis`.

    Partial products cannot overflow or underflow. A zero factor gives exactly zero, in gradients
    too, even beside an infinity; NaN propagates. Integers stay integers.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_prod_bp([0.0, 2.0, 3.0], 1.0)
        Array([6., 0., 0.], dtype=float32)
    """

def reduce_prod_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_prod`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_prod`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_sqnorm(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`sum(x**2)` over `axis`.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_sqnorm([3.0, -4.0])
        Array(25., dtype=float32)
    """

def reduce_sqnorm_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_sqnorm`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_sqnorm`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_stdev(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    ddof: int = 0,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The square root of `reduce_variance`, even where the variance overflows.

    Equal values have a deviation of exactly zero, and zero gradient.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        ddof: The divisor is `n - ddof`. A slice of no more than `ddof` elements gives NaN.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_stdev_bp([0.1, 0.1, 0.1], 1.0)
        Array([0., 0., 0.], dtype=float32)
    """

def reduce_stdev_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    ddof: int = 0,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_stdev`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_stdev`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Sums `x` over `axis`.

    Half types are summed in float32 or wider. Integers stay integers, widened as by `jnp.sum`.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_sum([3e38, 3e38, -3e38])
        Array(3.e+38, dtype=float32)
    """

def reduce_sum_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_sum`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_sum`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def reduce_variance(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    ddof: int = 0,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`sum((x - mean(x))**2) / (n - ddof)` over `axis`, without cancellation.

    Args:
        x: The data.
        axis: The axes to reduce. None is all of them, and an empty sequence is none.
        keepdims: Keep the reduced axes, with size 1.
        ddof: The divisor is `n - ddof`. A slice of no more than `ddof` elements gives NaN.
        where: A mask of booleans or integers that broadcasts to `x`. Where it is zero, even a NaN
            has no effect, is not counted, and gets zero gradient.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `x`, without the axes in `axis`, or with size 1 along them under
        `keepdims`.

    Example:
        >>> jaxops.reduce_variance([1e6, 1e6 + 1, 1e6 + 2], ddof=1)
        Array(1., dtype=float32)
    """

def reduce_variance_bp(
    x: ArrayLike,
    grad: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    ddof: int = 0,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `reduce_variance`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `reduce_variance`.
    Integer data is refused.

    Returns:
        The gradient of `x`, with its shape.
    """

def segment_argmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The int32 row of each segment's first maximum, or first NaN; -1 for an empty segment.

    Args:
        data, segment_ids, num_segments: As for `segment_sum`. Where the ids have several axes,
            rows are numbered in row-major order.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_argmax([2.0, 5.0, 5.0], [0, 0, 0], 2)
        Array([ 1, -1], dtype=int32)
    """

def segment_argmin(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The int32 row of each segment's first minimum, or first NaN; -1 for an empty segment.

    Args:
        data, segment_ids, num_segments: As for `segment_sum`. Where the ids have several axes,
            rows are numbered in row-major order.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_argmin([2.0, 5.0, 1.0], [0, 0, 1])
        Array([0, 2], dtype=int32)
    """

def segment_cumlogsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`cumlogsumexp` within each run of equal ids, such as the risk sets of each stratum.

    Args:
        data: Rows along axis 0.
        segment_ids: An integer for each row. The scan restarts wherever it differs from the row
            before; nothing crosses there, not even inf or NaN. No id is out of range. Ids with
            several axes cover the leading axes of `data`.
        axis: The one axis of `segment_ids` to scan along, so that its others are sequences of their
            own. It may be None only for ids with one axis.
        exclusive: Leave each row out of its own result, so that each run starts at the identity.
        reverse: Scan each run from its last row to its first.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `data`.

    Example:
        >>> jaxops.segment_cumlogsumexp([500.0, 0.0, -500.0], [0, 0, 1])
        Array([ 500.,  500., -500.], dtype=float32)
    """

def segment_cumlogsumexp_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_cumlogsumexp`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_cumlogsumexp`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_cumprod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`cumprod` within each run of equal ids, such as the transmittance along packed rays.

    Args:
        data: Rows along axis 0.
        segment_ids: An integer for each row. The scan restarts wherever it differs from the row
            before; nothing crosses there, not even inf or NaN. No id is out of range. Ids with
            several axes cover the leading axes of `data`.
        axis: The one axis of `segment_ids` to scan along, so that its others are sequences of their
            own. It may be None only for ids with one axis.
        exclusive: Leave each row out of its own result, so that each run starts at the identity.
        reverse: Scan each run from its last row to its first.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `data`.

    Example:
        >>> jaxops.segment_cumprod([0.5, 0.5, 0.5, 0.25, 0.5], [7, 7, 7, 2, 2], exclusive=True)
        Array([1.  , 0.5 , 0.25, 1.  , 0.25], dtype=float32)
    """

def segment_cumprod_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_cumprod`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_cumprod`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_cumsum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`cumsum` within each run of equal ids.

    Args:
        data: Rows along axis 0.
        segment_ids: An integer for each row. The scan restarts wherever it differs from the row
            before; nothing crosses there, not even inf or NaN. No id is out of range. Ids with
            several axes cover the leading axes of `data`.
        axis: The one axis of `segment_ids` to scan along, so that its others are sequences of their
            own. It may be None only for ids with one axis.
        exclusive: Leave each row out of its own result, so that each run starts at the identity.
        reverse: Scan each run from its last row to its first.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `data`.

    Example:
        >>> jaxops.segment_cumsum([jnp.inf, 1.0, 1.0], [0, 1, 1])
        Array([inf,  1.,  2.], dtype=float32)
    """

def segment_cumsum_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    *,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_cumsum`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_cumsum`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_log_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The logarithm of `segment_softmax`, even where that underflows.

    A dropped row gives -inf. So does a segment of only -inf, with zero gradient.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `data`.

    Example:
        >>> jaxops.segment_log_softmax([0.0, -200.0, 5.0], [0, 0, 1])
        Array([   0., -200.,    0.], dtype=float32)
    """

def segment_log_softmax_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_log_softmax`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_log_softmax`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`log(sum(exp(rows)))` of each segment.

    A segment that is empty or all -inf gives -inf and zero gradient.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_logsumexp([-jnp.inf, 200.0, -200.0], [0, 2, 2])
        Array([-inf, -inf, 200.], dtype=float32)
    """

def segment_logsumexp_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_logsumexp`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_logsumexp`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The largest of each segment. Exact ties share the gradient.

    A segment of -inf is not empty. A segment that holds NaN gives NaN, in its gradient too.

    Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        fill_value: A scalar for the empty segments. None is the dtype's lowest finite value for a
            maximum, and its highest for a minimum.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_max([4.0, -1.0, 5.0], [0, 2, 0], fill_value=0.0)
        Array([ 5.,  0., -1.], dtype=float32)
    """

def segment_max_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_max`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_max`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Averages the rows of each segment. An empty segment gives 0.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_mean([1.0, 2.0, 4.0], [1, 0, 1], 3)
        Array([2. , 2.5, 0. ], dtype=float32)
    """

def segment_mean_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_mean`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_mean`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The smallest of each segment. Exact ties share the gradient.

    A segment of +inf is not empty. A segment that holds NaN gives NaN, in its gradient too.

    Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        fill_value: A scalar for the empty segments. None is the dtype's lowest finite value for a
            maximum, and its highest for a minimum.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_min_bp([4.0, 4.0, 5.0], [0, 0, 0], [1.0])
        Array([0.5, 0.5, 0. ], dtype=float32)
    """

def segment_min_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_min`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_min`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Multiplies the rows of each segment, as `reduce_prod` does. An empty segment gives 1.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_prod_bp([0.0, 2.0, 3.0], [0, 0, 0], [1.0])
        Array([6., 0., 0.], dtype=float32)
    """

def segment_prod_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_prod`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_prod`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The softmax over the rows of each segment, for each column.

    A dropped row gives 0. A segment of only -inf gives zeros, and zero gradient.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array with the shape of `data`.

    Example:
        >>> jaxops.segment_softmax([500.0, -500.0, 500.0, 9.0], [0, 1, 0, -1])
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """

def segment_softmax_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_softmax`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_softmax`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_stdev(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The standard deviation of each segment. Equal rows give exactly zero, and zero gradient.

    Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        ddof: The divisor is `n - ddof`. A segment of no more than `ddof` rows gives 0.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_stdev_bp([7.0, 1.0, 3.0], [0, 1, 1], [1.0, 1.0])
        Array([ 0. , -0.5,  0.5], dtype=float32)
    """

def segment_stdev_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_stdev`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_stdev`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Sums the rows of each segment. An empty segment gives 0.

    Long segments do not drift, and a sum may overflow on the way. Narrow integers are added as the
    default integer.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_sum([1.0, 2.0, jnp.nan, 4.0], [1, 0, -1, 1], 3)
        Array([2., 5., 0.], dtype=float32)
    """

def segment_sum_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_sum`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_sum`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def segment_variance(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The variance of each segment, without cancellation.

    Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        ddof: The divisor is `n - ddof`. A segment of no more than `ddof` rows gives 0.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_variance([4096.0, 4097.0, 7.0], [0, 0, 1])
        Array([0.25, 0.  ], dtype=float32)
    """

def segment_variance_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `segment_variance`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `segment_variance`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def selective_scan(
    x: ArrayLike,
    delta: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    return_state: bool = False,
    implementation: Implementation = None,
) -> Any:
    """The state-space scan of Mamba (Gu and Dao, 2023), for every step `t`:

        h[t] = exp(delta[t, :, None] * a) * h[t-1] + (delta[t] * x[t])[:, None] * b[t]
        y[t] = h[t] @ c[t]

    It never holds the states of all steps: the backward pass computes them again from checkpoints.
    It has the range of plain floats.

    Mamba-2, gated linear attention and DeltaNet are better served by a matmul form, which moves
    far fewer bytes. The `jax-linear-attention` package has those.

    Args:
        x, delta: The inputs and the step sizes, `(..., time, channels)`.
        a: The rates, `(channels, states)`. A state decays where they are negative.
        b, c: What writes to the states and what reads them, `(..., time, states)`.
        segment_ids: An integer for each step, `(..., time)`. The state restarts from zero wherever
            it differs from the last real step's; nothing crosses there, not even inf or NaN. A
            negative id is padding, whatever its step holds: its output and gradients are zero, and
            the state passes through.
        initial: The state before the first step, which broadcasts to `(..., channels, states)`.
            None is zero.
        return_state: Also return the last state.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        `y`, with the shape and the dtype of `x`. With `return_state`, the pair of that and the last
        state, which has the shape `(..., channels, states)` and is float32 or wider.

    Example:
        >>> x = ones = jnp.ones((3, 1))
        >>> jaxops.selective_scan(x, ones, [[0.0]], ones, ones, segment_ids=[0, 0, 1])[:, 0]
        Array([1., 2., 1.], dtype=float32)
    """

def selective_scan_bp(
    x: ArrayLike,
    delta: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    grad: Any,
    *,
    segment_ids: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    return_state: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
    """The backward op of `selective_scan`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `selective_scan`.
    Integer data is refused.

    Returns:
        The gradients of `x`, `delta`, `a`, `b` and `c`, then that of `initial` if it is given. Each
        has the shape of its input. With `return_state`, `grad` is a pair, as the output is.
    """

def unsorted_segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`segment_max`, under its ND4J and TensorFlow name.

    The largest of each segment. Exact ties share the gradient.

    A segment of -inf is not empty. A segment that holds NaN gives NaN, in its gradient too.

    Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        fill_value: A scalar for the empty segments. None is the dtype's lowest finite value for a
            maximum, and its highest for a minimum.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_max([4.0, -1.0, 5.0], [0, 2, 0], fill_value=0.0)
        Array([ 5.,  0., -1.], dtype=float32)
    """

def unsorted_segment_max_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `unsorted_segment_max`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `unsorted_segment_max`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def unsorted_segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`segment_mean`, under its ND4J and TensorFlow name.

    Averages the rows of each segment. An empty segment gives 0.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_mean([1.0, 2.0, 4.0], [1, 0, 1], 3)
        Array([2. , 2.5, 0. ], dtype=float32)
    """

def unsorted_segment_mean_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `unsorted_segment_mean`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `unsorted_segment_mean`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def unsorted_segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`segment_min`, under its ND4J and TensorFlow name.

    The smallest of each segment. Exact ties share the gradient.

    A segment of +inf is not empty. A segment that holds NaN gives NaN, in its gradient too.

    Args:
        data, segment_ids, num_segments, indices_are_sorted: As for `segment_sum`.
        fill_value: A scalar for the empty segments. None is the dtype's lowest finite value for a
            maximum, and its highest for a minimum.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_min_bp([4.0, 4.0, 5.0], [0, 0, 0], [1.0])
        Array([0.5, 0.5, 0. ], dtype=float32)
    """

def unsorted_segment_min_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `unsorted_segment_min`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `unsorted_segment_min`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def unsorted_segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`segment_prod`, under its ND4J and TensorFlow name.

    Multiplies the rows of each segment, as `reduce_prod` does. An empty segment gives 1.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_prod_bp([0.0, 2.0, 3.0], [0, 0, 0], [1.0])
        Array([6., 0., 0.], dtype=float32)
    """

def unsorted_segment_prod_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `unsorted_segment_prod`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `unsorted_segment_prod`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def unsorted_segment_sqrt_n(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Each segment's sum over the square root of its size. An empty segment gives 0.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.unsorted_segment_sqrt_n([1.0, 1.0, 1.0, 1.0], [0, 0, 0, 0])
        Array([2.], dtype=float32)
    """

def unsorted_segment_sqrt_n_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `unsorted_segment_sqrt_n`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `unsorted_segment_sqrt_n`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def unsorted_segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`segment_sum`, under its ND4J and TensorFlow name.

    Sums the rows of each segment. An empty segment gives 0.

    Long segments do not drift, and a sum may overflow on the way. Narrow integers are added as the
    default integer.

    Args:
        data: The rows: what is left of its shape after that of `segment_ids` is the shape of one.
        segment_ids: An integer for each row, in any order. Its shape is a prefix of `data`'s. An
            id outside `[0, num_segments)` drops its row, whatever that holds.
        num_segments: None for the largest id plus one, which needs concrete ids.
        indices_are_sorted: A hint that spares a GPU a sort. A false one costs only time.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`.

    Example:
        >>> jaxops.segment_sum([1.0, 2.0, jnp.nan, 4.0], [1, 0, -1, 1], 3)
        Array([2., 5., 0.], dtype=float32)
    """

def unsorted_segment_sum_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The backward op of `unsorted_segment_sum`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `unsorted_segment_sum`.
    Integer data is refused.

    Returns:
        The gradient of `data`, with its shape.
    """

def xw_plus_b(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The dense layer `x @ w + b`.

    Half types accumulate in float32, in the gradient of `b` too. Both directions use the
    `jax.default_matmul_precision` that is in force at the call.

    Args:
        x: A vector, a matrix, or a matrix with leading batch axes.
        w: A matrix of shape `(inputs, outputs)`, with the float type of `x`.
        b: A vector with one entry for each output, with the float type of `x`, or None for no bias.
        transpose_a: `x` is a matrix given as `(inputs, batch)`.
        transpose_b: `w` is given as `(outputs, inputs)`.
        implementation: None for the fastest path that applies, "xla" for the portable one, or
            "native" for this device's kernel, which raises NotImplementedError if there is none.

    Returns:
        An array of shape `(..., outputs)`, where `...` are the batch axes of `x`.

    Example:
        >>> jaxops.xw_plus_b([1.0, 2.0], [[1.0, 0.0], [10.0, 1.0]], [0.5, 0.5])
        Array([21.5,  2.5], dtype=float32)
    """

def xw_plus_b_bp(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    grad: ArrayLike | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, Array, Any]:
    """The backward op of `xw_plus_b`: what `jax.vjp` gives for the cotangent `grad`.

    `grad` has the shape of the output, and the other arguments are those of `xw_plus_b`.
    Integer data is refused.

    Returns:
        The gradients of `x`, `w` and `b`, with their shapes. That of no bias is None.
    """

@type_check_only
class ClippedStep:
    """The function that `clipped_grad` returns."""

    def __call__(self, params: Any, *batch: Any, where: ArrayLike | None = None) -> Any:
        """A `ClippedGrad` for the examples that `where` keeps. With `has_aux`, that and `aux`."""

    def explain(self, params: Any, *batch: Any, where: ArrayLike | None = None) -> str:
        """A table with a line for each parameter. It computes nothing.

        Each line says whether the examples' gradients are `factored`, `formed` or `zero`, and how
        much memory they take. A formed one says why. The table ends with the microbatch size that
        a call takes on JAX's default device. Arrays may be `jax.ShapeDtypeStruct`s.
        """

    @property
    def sensitivity(self) -> Any:
        """The most that adding or removing one example can move `grads`, in Euclidean norm.

        It is `clip_value`, or for a tree of bounds the root of the sum of their squares. It is a
        float, or an array if a bound is traced.
        """
