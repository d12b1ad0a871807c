"""Runs a traced gradient, and notes which of its results can be left as factors.

Every equation runs, and XLA drops those whose results go unused. An array has a factored form only
if the rule of its own equation gives one, so whatever is not understood is simply formed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxops._core.dtypes import is_float
from jaxops._core.paths import Paths
from jaxops._ops.per_example.collectives import collective_axes
from jaxops._ops.per_example.terms import Convolution, Factored, Lookup, Product


class Value(NamedTuple):
    array: Array
    factored: Factored | None = None

    @property
    def is_zero(self) -> bool:
        return self.factored is not None and not self.factored.terms

    def cheapest(self) -> Array | Factored:
        return self.factored if self.factored and self.factored.is_cheaper() else self.array


def with_factors(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with a `Value` for each array."""
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
    _refuse_collectives(jaxpr)
    values = _run(jaxpr, [Value(x) for x in jax.tree.leaves(args)])
    return jax.tree.unflatten(jax.tree.structure(results), values)


def _refuse_collectives(closed: ClosedJaxpr) -> None:
    if axes := collective_axes(closed.jaxpr):
        raise ValueError(
            f"clipped_grad: the loss or its gradient has a collective over the axis "
            f"{', '.join(sorted(map(repr, axes)))}, which mixes the examples of several devices or "
            f"splits one's gradient among them, so the bound would not hold. Shard under jax.jit "
            f"in place of shard_map, or move the collective out of the loss"
        )


def _run(closed: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = closed.jaxpr
    given = [*map(Value, closed.consts), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        is_zero = not jnp.ndim(atom.val) and is_float(atom.aval) and atom.val == 0
        return Value(atom.val, Factored.of(()) if is_zero else None)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        with eqn.ctx.manager:
            body = _body(eqn, operands)
            results = _run(body, operands) if body else _run_equation(closed, eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _body(eqn: JaxprEqn, operands: Sequence[Value]) -> ClosedJaxpr | None:
    """What a call runs, if running that in its place changes nothing."""
    if eqn.primitive.name == "jit":
        return eqn.params["jaxpr"]
    paths = eqn.params.get("paths")
    if isinstance(paths, Paths) and (paths.transparent or paths.name == "gather_bp"):
        return jax.make_jaxpr(paths.portable)(*(x.array for x in operands))
    return None


def _run_equation(closed: ClosedJaxpr, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    given = {
        v: x.array for v, x in zip(eqn.invars, operands, strict=True) if not isinstance(v, Literal)
    }
    alone = closed.jaxpr.replace(
        constvars=[], invars=list(given), outvars=eqn.outvars, eqns=[eqn], effects=eqn.effects
    )
    results = jaxpr_as_fun(ClosedJaxpr(alone, []))(*given.values())
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or len(results) != 1 or not is_float(results[0]):
        return list(map(Value, results))
    return [Value(results[0], rule(results[0].shape, *operands, **eqn.params))]


Shape = tuple[int, ...]


def _unchanged(shape: Shape, /, x: Value, *_: Value, **__: Any) -> Factored | None:
    return x.factored


def _reshaped(shape: Shape, /, x: Value, *_: Value, **__: Any) -> Factored | None:
    """For an equation that keeps its operand's elements in order, if it keeps their number."""
    if x.is_zero:
        return Factored.of(shape)
    if x.factored is None or math.prod(shape) != x.array.size:
        return None
    return x.factored.rearranged(shape, tuple(range(len(shape))))


def _reshape(shape: Shape, x: Value, *, dimensions: Any, **_: Any) -> Factored | None:
    return _reshaped(shape, x) if dimensions is None else None


def _broadcast(
    shape: Shape, /, x: Value, *, broadcast_dimensions: Shape, **_: Any
) -> Factored | None:
    """One that repeats nothing may still put the axes in another order."""
    order = tuple(map(int, np.argsort(broadcast_dimensions)))
    if x.factored is None or x.is_zero:
        return _reshaped(shape, x)
    return _reshaped(shape, Value(x.array, x.factored.rearranged(x.array.shape, order)))


def _transpose(shape: Shape, x: Value, *, permutation: Shape) -> Factored | None:
    return x.factored and x.factored.rearranged(x.array.shape, tuple(permutation))


def _add(shape: Shape, x: Value, y: Value, **_: Any) -> Factored | None:
    if x.is_zero and y.is_zero:
        return Factored.of(shape)
    if any(not each.is_zero and jnp.shape(each.array) != shape for each in (x, y)):
        return None
    return x.factored and y.factored and x.factored.plus(y.factored)


def _subtract(shape: Shape, x: Value, y: Value, **_: Any) -> Factored | None:
    return _add(shape, x, y) if y.is_zero else None


def _dot(shape: Shape, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Factored | None:
    if not all(is_float(jax.typeof(each.array)) for each in (x, y)):
        return None
    contracted, shared = ((tuple(map(int, a)), tuple(map(int, b))) for a, b in dimension_numbers)
    return Factored.of(
        shape, Product(jnp.asarray(x.array), jnp.asarray(y.array), contracted, shared)
    )


def _convolve(shape: Shape, image: Value, grad: Value, **params: Any) -> Factored | None:
    is_grouped = params["feature_group_count"] != 1 or params["batch_group_count"] != 1
    if is_grouped or not is_float(image.array):
        return None
    pads = zip(params["padding"], params["lhs_dilation"], strict=True)
    term = Convolution(
        image.array,
        grad.array,
        params["dimension_numbers"],
        tuple((low, high, dilation - 1) for (low, high), dilation in pads),
        tuple(params["window_strides"]),
        tuple(params["rhs_dilation"]),
    )
    return Factored.of(shape, term)


def _scatter_add(
    shape: Shape,
    table: Value,
    indices: Value,
    rows: Value,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> Factored | None:
    numbers, modes = dimension_numbers, lax.GatherScatterMode
    is_known = mode in (modes.CLIP, modes.FILL_OR_DROP, modes.PROMISE_IN_BOUNDS)
    if table.factored is None or numbers.operand_batching_dims or not is_known:
        return None
    sizes = (jnp.shape(rows.array)[axis] for axis in numbers.update_window_dims)
    window = [1 if a in numbers.inserted_window_dims else next(sizes) for a in range(len(shape))]
    partial = [axis for axis, size in enumerate(shape) if window[axis] != size]
    indexed = tuple(map(int, numbers.scatter_dims_to_operand_dims))
    if len(partial) != 1 or window[partial[0]] != 1 or partial[0] not in indexed:
        return None
    row_axes = tuple(map(int, numbers.update_window_dims))
    term = Lookup(
        indices.array,
        jnp.asarray(rows.array),
        partial[0],
        shape,
        indexed,
        row_axes,
        mode == modes.CLIP,
    )
    return table.factored.plus(Factored.of(shape, term))


def _update_slice(shape: Shape, table: Value, row: Value, *starts: Value) -> Factored | None:
    """The gradient of a lookup of one id."""
    if not (table.is_zero and starts):
        return None
    indices, axes = Value(jnp.stack([start.array for start in starts])), tuple(range(len(shape)))
    numbers, mode = lax.ScatterDimensionNumbers(axes, (), axes), lax.GatherScatterMode.CLIP
    return _scatter_add(shape, table, indices, row, dimension_numbers=numbers, mode=mode)


# By the name of the primitive: (the result's shape, operands, parameters) -> its factored form.
_RULES: dict[str, Callable[..., Factored | None]] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _update_slice,
    "add": _add,
    "add_any": _add,
    "sub": _subtract,
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    **dict.fromkeys(["reduce_sum", "squeeze"], _reshaped),
    **dict.fromkeys(
        ["convert_element_type", "copy", "pvary", "reshard", "sharding_constraint"], _unchanged
    ),
}
