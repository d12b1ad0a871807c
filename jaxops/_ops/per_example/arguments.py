"""Checks the arguments of `clipped_grad`, and of the function that it returns."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxops._core.arguments import Arguments, Operand
from jaxops._core.dtypes import is_float
from jaxops._ops.per_example.statics import Static

check = Arguments("clipped_grad", refuses_integers=True, takes_complex=True)


def checked_bounds(clip_value: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, bound: check.bound(f"clip_value{keystr(path)}", bound),
        clip_value,
        is_leaf=lambda node: node is None and clip_value is None,
    )


def checked_in_axes(in_axes: Any) -> tuple[bool, ...] | None:
    """For each argument, whether it holds the examples. None stands for all of them."""
    is_sequence = isinstance(in_axes, tuple | list)
    for axis in in_axes if is_sequence else [in_axes]:
        is_zero = isinstance(axis, int | np.integer) and not isinstance(axis, bool) and axis == 0
        if not (is_zero or (is_sequence and axis is None)):
            raise ValueError(
                f"{check.op}: in_axes must be 0, or a tuple with 0 or None for each argument after "
                f"params, got {in_axes!r}"
            )
    if is_sequence and all(axis is None for axis in in_axes):
        raise ValueError(f"{check.op}: in_axes must have a 0 for the examples, got {in_axes!r}")
    return tuple(axis is not None for axis in in_axes) if is_sequence else None


def checked_microbatch_size(size: Any) -> int | None:
    if size is None:
        return None
    if (count := check.integer("microbatch_size", size, "None or an integer")) < 1:
        raise ValueError(f"{check.op}: microbatch_size must be 1 or more, got {count}")
    return count


def checked_parameters(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: check.floats(f"params{keystr(path)}", x), params)


def groups_of(bounds: Any, params: Any) -> tuple[int, ...]:
    """For each parameter, the place of its bound among the leaves of `bounds`."""
    structure: Any = jax.tree.structure(bounds)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError:
        raise ValueError(
            f"{check.op}: clip_value must be a scalar, or a prefix of params with a scalar for "
            f"each subtree, got {structure} for {jax.tree.structure(params)}"
        ) from None
    return tuple(group for group, tree in enumerate(subtrees) for _ in jax.tree.leaves(tree))


class Batch(NamedTuple):
    """The arguments after `params`. Each is in one of these, and is None in the other."""

    examples: tuple[Any, ...]
    shared: tuple[Any, ...]

    @classmethod
    def checked(cls, given: tuple[Any, ...], is_mapped: tuple[bool, ...] | None) -> Self:
        is_mapped = is_mapped or (True,) * len(given)
        if len(is_mapped) != len(given):
            raise ValueError(
                f"{check.op}: in_axes must have an entry for each argument after params, got "
                f"{len(is_mapped)} for {len(given)}"
            )
        examples, shared = (
            tuple(x if flag == wanted else None for x, flag in zip(given, is_mapped, strict=True))
            for wanted in (True, False)
        )
        return cls(_checked_examples(examples), jax.tree.map_with_path(_checked_shared, shared))

    @property
    def size(self) -> int:
        return jax.tree.leaves(self.examples)[0].shape[0]

    def arguments(self) -> tuple[Any, ...]:
        """For the loss, once `examples` holds one example."""
        merged = (y if x is None else x for x, y in zip(*self, strict=True))

        def is_static(node: Any) -> bool:
            return isinstance(node, Static)

        return jax.tree.map(lambda x: x.value if is_static(x) else x, (*merged,), is_leaf=is_static)


def _checked_array(name: str, leaf: Any) -> Operand:
    if isinstance(
        leaf, Array
    ):  # keys are the loss's own affair, as are booleans and complex numbers
        return leaf
    if np.iscomplexobj(leaf):
        return np.asarray(leaf)
    array = Arguments(check.op).array(name, leaf)
    return array if array.dtype == bool else Arguments(check.op).numbers(name, leaf)


def _checked_shared(path: Any, leaf: Any) -> Any:
    if isinstance(leaf, Array | np.ndarray | np.generic):
        return _checked_array(f"batch{keystr(path)}", leaf)
    return leaf if isinstance(leaf, float | complex) else Static.of(leaf)


def _is_list_of_numbers(node: Any) -> bool:
    is_number = (isinstance(leaf, int | float | np.number) for leaf in jax.tree.leaves(node))
    return isinstance(node, list) and all(is_number)


def _checked_examples(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    sizes = {}

    def checked(path: Any, leaf: Any) -> Operand:
        name = f"batch{keystr(path)}"
        array = _checked_array(name, leaf)
        if not array.ndim:
            raise ValueError(
                f"{check.op}: {name} must have the examples along axis 0, got a scalar; if all "
                f"examples share it, give it None in in_axes"
            )
        sizes[name] = array.shape[0]
        return array

    batch = jax.tree.map_with_path(checked, batch, is_leaf=_is_list_of_numbers)
    if len(set(sizes.values())) != 1:
        given = ", ".join(f"{size} in {name}" for name, size in sizes.items()) or "no array"
        raise ValueError(
            f"{check.op}: the arrays of the batch must have one length along axis 0, got {given}"
        )
    return batch


def checked_flags(where: Any, examples: int) -> Operand | None:
    if where is None:
        return None
    flags = check.mask("where", where)
    check.require_shape("where", flags, (examples,), "a flag for each example")
    return flags


def checked_loss(result: Any, has_aux: bool) -> tuple[Array, Any]:
    """What the loss returned, as a scalar and the `aux`, if it has one."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        given = "an array" if isinstance(result, Array) else type(result).__name__
        raise TypeError(f"{check.op}: with has_aux, loss must return (scalar, aux), got {given}")
    value, aux = result if has_aux else (result, None)
    if not isinstance(value, Array | np.ndarray | np.number | float | int):
        hint = "; for (scalar, aux), pass has_aux=True" * (is_pair and not has_aux)
        raise TypeError(f"{check.op}: loss must return a scalar, got {type(value).__name__}{hint}")
    value = jnp.asarray(value)
    if value.ndim:
        raise ValueError(
            f"{check.op}: loss must return a scalar for one example, got shape {value.shape}"
        )
    if not is_float(value):
        raise TypeError(f"{check.op}: loss must return a floating-point scalar, got {value.dtype}")
    return value, aux
