"""One Euclidean norm over all the leaves of a pytree."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxops._core.arguments import Arguments, ArrayLike, Operand, compute_dtype, promoted_dtype
from jaxops._core.binding import Gradients, Results
from jaxops._core.op import Implementation, Op, Request
from jaxops._core.sharding import Spec
from jaxops._numerics.floats import reciprocal_or_zero, round_toward_zero
from jaxops._numerics.groups import Slices
from jaxops._numerics.norms import Parts, directions, scaled_norm
from jaxops._ops.clip.api import Clipping, checked_bound

Tree = TypeVar("Tree")


def _checked_leaves(check: Arguments, tree: Any) -> list[Operand]:
    """The leaves as floats. An empty tree gets an empty leaf, so that its norm is zero."""
    named = jax.tree.leaves_with_path(tree)
    leaves = [check.floats(f"tree{jax.tree_util.keystr(path)}", leaf) for path, leaf in named]
    return leaves or [np.zeros(0, np.float32)]


def _parts(leaves: Sequence[Array]) -> Parts:
    dtype = compute_dtype(promoted_dtype(*leaves))
    return [(Slices(x.shape, tuple(range(x.ndim))), x.astype(dtype)) for x in leaves]


class GlobalNorm(Op[None]):
    def __call__(self, tree: Any, *, implementation: Implementation = None) -> Array:
        """Args:
        tree: A pytree of arrays. The result has the promotion of their dtypes.
        """
        return self.run(Request(None, (_checked_leaves(self.arguments(), tree),)), implementation)

    def forward(self, options: None, leaves: list[Array]) -> Results:
        scale, root = scaled_norm(_parts(leaves))
        return (scale * root).astype(promoted_dtype(*leaves)), scale, root

    def backward(
        self, options: None, grad: Array, saved: Sequence[Array], leaves: list[Array]
    ) -> Gradients:
        scaled, root = directions(_parts(leaves), *saved)
        return [[x * reciprocal_or_zero(root) * grad.astype(x.dtype) for x in scaled]]

    def output_spec(self, options: None, leaves: list[Spec]) -> Spec:
        return ()


class ClipByGlobalNorm(Op[None]):
    def __call__(
        self, tree: Tree, clip_value: ArrayLike, *, implementation: Implementation = None
    ) -> Tree:
        """Args:
        tree: A pytree of arrays. Each leaf keeps its shape and its float type.
        clip_value: A scalar from 0 to inf. It may be traced, and `jax.grad` gives it a gradient.
        """
        check, structure = self.arguments(), jax.tree.structure(tree)
        leaves = _checked_leaves(check, tree)
        bound = checked_bound(check, clip_value, promoted_dtype(*leaves))
        clipped = self.run(Request(None, (leaves, bound)), implementation)
        return jax.tree.unflatten(structure, clipped[: len(jax.tree.leaves(tree))])

    def forward(self, options: None, leaves: list[Array], bound: Array) -> Results:
        clipped = Clipping(_parts(leaves), bound).outputs()
        return [[round_toward_zero(y, x.dtype) for y, x in zip(clipped, leaves, strict=True)]]

    def backward(
        self,
        options: None,
        grad: list[Array],
        saved: Sequence[Array],
        leaves: list[Array],
        bound: Array,
    ) -> Gradients:
        return Clipping(_parts(leaves), bound).gradients([g.astype(bound.dtype) for g in grad])


global_norm = GlobalNorm(
    "global_norm",
    """The L2 norm of all the leaves together, even where their squares overflow or underflow.

    A zero norm has zero gradient.

    Example:
        >>> jaxops.global_norm({"w": jnp.array([3.0]), "b": jnp.array(4.0, jnp.bfloat16)})
        Array(5., dtype=float32)
    """,
)

clip_by_global_norm = ClipByGlobalNorm(
    "clip_by_global_norm",
    """`clip_by_norm`, with all the leaves of a pytree as one slice.

    For Optax, use `optax.stateless(lambda updates, _: clip_by_global_norm(updates, 1.0))`. To clip
    each example's gradient, `jax.vmap` it.

    Example:
        >>> jaxops.clip_by_global_norm({"w": jnp.array([6.0]), "b": jnp.array(8.0)}, 5.0)
        {'b': Array(4., dtype=float32), 'w': Array([3.], dtype=float32)}
    """,
)
