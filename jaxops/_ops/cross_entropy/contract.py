"""The operands are `w`, `x`, `labels`, `b` or None, and `weights` or None.

`w` comes first because it is what the examples of a `vmap` share. With statistics, the output is a
list: the loss, the three that have derivatives, and the two digits of the prediction.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import Dtypes, compute_dtype
from jaxops._core.sharding import Spec
from jaxops._ops.cross_entropy.chunks import Sharding
from jaxops._ops.cross_entropy.logits import Loss, Summary

W, B = 0, 3  # among the operands
# An op's outputs are floats, so a prediction comes as two digits to this base.
DIGIT = 4096


class CrossEntropyOptions(NamedTuple):
    reduction: str
    loss: Loss
    sharding: Sharding
    matmul_dtype: np.dtype
    precision: Any
    dtypes: Dtypes  # of `x`, `w`, and then `b` and `weights` if they are given
    has_stats: bool = False

    @property
    def dtype(self) -> np.dtype:
        """Of the logits and the result."""
        return compute_dtype(self.dtypes.promoted)


def saved_gradients(options: CrossEntropyOptions, w: Any, labels: Any, b: Any) -> list[str]:
    """Where `grad` is a scalar, the forward pass takes the gradients while it has the logits.

    Of the gradients of `w` and of the logits, it saves the smaller: a loop stacks what is saved.
    """
    if options.reduction == "none":
        return []
    sizes = math.prod(labels.shape), w.shape[0]
    are_few = not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[0] < sizes[1]
    return ["dx", "dlogits" if are_few else "dw", *["db"] * (b is not None)]


def logits_gradient_dtype(options: CrossEntropyOptions) -> np.dtype:
    """As it is saved. Float16 has too little range."""
    return options.dtype if options.matmul_dtype == np.float16 else options.matmul_dtype


class CrossEntropyContract(Contract[CrossEntropyOptions]):
    tables = (W, B)
    sums_tables_together = True
    gradient_residuals = MappingProxyType({"dw": W, "dlogits": W, "db": B})
    skips_unused_outputs = True

    def output_type(self, options: CrossEntropyOptions, *operands: Any) -> Any:
        each = ArrayType(operands[2].shape, options.dtype)
        loss = each if options.reduction == "none" else ArrayType((), options.dtype)
        return [loss, *[each] * 5] if options.has_stats else loss

    def residual_types(
        self, options: CrossEntropyOptions, *operands: Any
    ) -> Mapping[str, ArrayType]:
        w, x, labels, b, _ = operands
        likes = dict.fromkeys(Summary._fields, labels) | {"dx": x, "dw": w, "db": b}
        types = {k: ArrayType(v.shape, options.dtype) for k, v in likes.items() if v is not None}
        types["dlogits"] = ArrayType(labels.shape + w.shape[1:], logits_gradient_dtype(options))
        names = [*Summary._fields, *saved_gradients(options, w, labels, b)]
        return {name: types[name] for name in names}

    def output_spec(self, options: CrossEntropyOptions, *specs: Any) -> Any:
        loss = _of_tokens(*specs) if options.reduction == "none" else ()
        return [loss, *[_of_tokens(*specs)] * 5] if options.has_stats else loss

    def residual_specs(self, options: CrossEntropyOptions, *specs: Any) -> Mapping[str, Spec]:
        w, x, _, b, _ = specs
        tokens = _of_tokens(*specs)
        is_taken = set(jax.tree.leaves(w[1])) & set(jax.tree.leaves(tokens))
        gradients = {"dx": x, "dw": w, "db": b, "dlogits": (*tokens, None if is_taken else w[1])}
        return dict.fromkeys(Summary._fields, tokens) | gradients


def _of_tokens(w: Spec, x: Spec, labels: Spec, *_: Any) -> Spec:
    return x[:-1] if any(x[:-1]) else labels
