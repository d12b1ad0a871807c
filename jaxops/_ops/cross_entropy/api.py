"""The public cross-entropy of an output layer."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxops._core.arguments import Arguments, ArrayLike, Operand, as_int32_ids
from jaxops._core.backends import Definition
from jaxops._core.dtypes import promoted_dtype
from jaxops._core.op import Implementation, Op, Request, public_bp
from jaxops._core.sharding import without_deferred_sums
from jaxops._ops.cross_entropy.chunks import Sharding
from jaxops._ops.cross_entropy.contract import DIGIT, CrossEntropyContract, CrossEntropyOptions
from jaxops._ops.cross_entropy.logits import Loss
from jaxops._ops.cross_entropy.xla import PortableCrossEntropy

Reduction = Literal["mean", "sum", "none"]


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


TokenStats.__module__ = "jaxops"  # so that it pickles by a name that lasts
jax.export.register_namedtuple_serialization(TokenStats, serialized_name="jaxops.TokenStats")


class LinearCrossEntropy(Op[CrossEntropyOptions]):
    returns = (
        'A scalar, or under `reduction="none"` an array with the shape of `labels`. It is float32, '
        "or float64 if an argument is. With `return_stats`, the pair of that and a `TokenStats`."
    )
    definition = Definition(CrossEntropyContract(), PortableCrossEntropy())

    def __call__(
        self,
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
        """Args:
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
        """
        check = self.arguments()
        loss = _checked_loss(check, label_smoothing, z_loss, soft_cap, temperature)
        options, operands = _request(check, x, w, labels, b, weights, reduction, loss)
        options = options._replace(has_stats=check.flag("return_stats", return_stats))
        result = self.run(Request(options, operands), implementation)
        if not options.has_stats:
            return result
        value, log_probs, entropy, logsumexp, *digits = result
        high, low = (digit.astype(np.int32) for digit in digits)
        return value, TokenStats(log_probs, entropy, logsumexp, high * DIGIT + low)

    def bp(
        self,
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
        """The gradients of `x` and `w`, then of `b` and `weights` if they are given. Each has the
        shape and the dtype of its input. They are those of the loss alone, whatever `return_stats`.
        """
        check = self.arguments(bp=True)
        check.flag("return_stats", return_stats)
        loss = _checked_loss(check, label_smoothing, z_loss, soft_cap, temperature)
        request = _request(check, x, w, labels, b, weights, reduction, loss)
        dw, dx, *others = jax.tree.leaves(self.run_bp(request, grad, implementation))
        return request.options.dtypes.of_gradients([dx, dw, *others])


def _checked_loss(
    check: Arguments, label_smoothing: Any, z_loss: Any, soft_cap: Any, temperature: Any
) -> Loss:
    loss = Loss(
        check.real("label_smoothing", label_smoothing),
        check.real("z_loss", z_loss),
        None if soft_cap is None else check.real("soft_cap", soft_cap),
        check.real("temperature", temperature),
    )
    if not 0 <= loss.label_smoothing <= 1:
        raise ValueError(f"{check.op}: label_smoothing must be from 0 to 1, got {label_smoothing}")
    if not 0 <= loss.z_loss < math.inf:
        raise ValueError(f"{check.op}: z_loss must be finite and 0 or more, got {z_loss}")
    if loss.soft_cap is not None and not 0 < loss.soft_cap < math.inf:
        raise ValueError(
            f"{check.op}: soft_cap must be finite and above 0, or None, got {soft_cap}"
        )
    if not 1e-37 <= loss.temperature <= 1e37:  # so that float32 holds it and its inverse
        raise ValueError(
            f"{check.op}: temperature must be positive, from 1e-37 to 1e37, got {temperature}"
        )
    return loss


def _is_known(x: Operand | None) -> bool:
    return not isinstance(x, Tracer) and getattr(x, "is_fully_addressable", True)


def _checked_labels(
    check: Arguments, labels: Operand, weights: Operand | None, classes: int
) -> Operand:
    """As int32. One that is too large stays so, and becomes padding only if it has no weight."""
    narrow = as_int32_ids(labels)
    if _is_known(labels) and not jax.export.is_symbolic_dim(classes):
        known = np.asarray(labels)
        is_large = known >= classes
        if not is_large.any():
            return narrow
        if _is_known(weights):
            refused = known[is_large & (weights is None or np.asarray(weights) != 0)]
            if refused.size:
                raise ValueError(
                    f"{check.op}: labels must be below the {classes} classes of w, or negative "
                    f"for padding, got {refused.max()}"
                )
    narrow = jnp.where((labels >= 0) & (narrow < 0), np.iinfo(np.int32).max, narrow)
    if weights is None:
        return narrow
    has_no_weight = without_deferred_sums(check.op, jnp.asarray(weights)) == 0
    return jnp.where((narrow >= classes) & has_no_weight, -1, narrow)


def _request(
    check: Arguments,
    features: ArrayLike,
    matrix: ArrayLike,
    targets: ArrayLike,
    bias: ArrayLike | None,
    token_weights: ArrayLike | None,
    reduction: Reduction,
    loss: Loss,
) -> Request[CrossEntropyOptions]:
    if not (isinstance(reduction, str) and reduction in ("mean", "sum", "none")):
        raise ValueError(
            f"{check.op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}"
        )
    optional = {k: v for k, v in {"b": bias, "weights": token_weights}.items() if v is not None}
    (x, w, *others), dtypes = check.floats_together(x=features, w=matrix, **optional)
    b, weights = map(dict(zip(optional, others, strict=True)).get, ("b", "weights"))
    if w.ndim != 2:
        raise ValueError(f"{check.op}: w must be a matrix, got shape {w.shape}")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"{check.op}: x must be (..., features) and w (features, classes), got {x.shape} and "
            f"{w.shape}{'; pass w.T' * (x.shape[-1:] == w.shape[1:])}"
        )
    labels = check.ids("labels", targets)
    check.require_shape("labels", labels, x.shape[:-1], "x without its last axis")
    if b is not None:
        check.require_shape("b", b, w.shape[1:], "one row of w")
    if weights is not None:
        check.require_shape("weights", weights, labels.shape, "labels")
    labels = _checked_labels(check, labels, weights, w.shape[1])
    # Captured now: the precision context may have ended by the backward pass.
    precision = jax.default_matmul_precision.value or lax.Precision.DEFAULT
    options = CrossEntropyOptions(
        reduction, loss, Sharding.of(x, w), promoted_dtype(x, w), precision, dtypes
    )
    return Request(options, (w, x, labels, b, weights))


linear_cross_entropy = LinearCrossEntropy(
    "linear_cross_entropy",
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

    Example:
        >>> x, w = jnp.bfloat16([[1.0], [jnp.nan]]), jnp.bfloat16([[30.0, 10.0]])
        >>> f"{jaxops.linear_cross_entropy(x, w, [0, -1]):.4g}"  # exp(-20)
        '2.061e-09'
    """,
)
linear_cross_entropy_bp = public_bp(linear_cross_entropy.bp)
