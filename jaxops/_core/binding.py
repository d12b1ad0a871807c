"""Joins an op's back ends to the primitives, for one set of options and operand types."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import (
    ArrayType,
    Backend,
    Definition,
    Gradients,
    Residuals,
    Results,
    Rule,
)
from jaxops._core.dtypes import is_inexact, upcast_as_stored
from jaxops._core.forms import Form, Live, derivative_along, pick, put, substituting, widened
from jaxops._core.paths import Function, KernelPath, Paths, rounding
from jaxops._core.primitives import apply, apply_linear, checkable
from jaxops._core.sharding import (
    Shards,
    Spec,
    lacking_axes,
    shard_shape,
    spec_of,
    vary_alike,
    with_result_specs,
)
from jaxops._core.target import differentiating

_SUFFIXES = {"forward": "", "backward": "_bp", "tangent": "_jvp"}


class Binding:
    """The op as functions of flat lists of arrays. It holds types, and no array."""

    operand_tree: Any
    output_tree: Any

    def __init__(
        self,
        name: str,
        definition: Definition[Any],
        options: Any,
        implementation: str | None,
        operands: Sequence[Any],
    ) -> None:
        self.name, self.options, self.portable = name, options, definition.portable
        self.kernels = definition.kernels_for(options, operands, implementation)
        self.kernel_required = implementation == "native"
        contract = definition.contract
        self.partitioning = [p for p, k in self.kernels.items() if k.partitions(options, *operands)]
        self.n_forgotten = int(contract.is_linear(options))

        leaves, self.operand_tree = jax.tree.flatten(tuple(operands))
        self.operand_types = [ArrayType(leaf.shape, leaf.dtype) for leaf in leaves]
        # Only an operand that is one array can be linear, and those before it are too, or None.
        present = [position for position, x in enumerate(operands) if x is not None]
        self.table_positions = {present.index(at): at for at in contract.tables if at in present}
        self.tables = tuple(self.table_positions)
        self.sums_tables_together = contract.sums_tables_together
        self.skips_unused_outputs = contract.skips_unused_outputs
        self.linear_in = tuple(
            frozenset(present.index(position) for position in positions if position in present)
            for positions in contract.linear_operands(options)
        )
        floats = [frozenset([place]) for place, x in enumerate(leaves) if is_inexact(x)]
        self.is_bilinear = len(floats) == 2 and self.linear_in == tuple(floats)
        self.operand_specs = [spec_of(leaf) for leaf in leaves]

        shard_specs = contract.shard_specs(options, *operands)
        self.can_shard = shard_specs is not None
        self.shard_specs = self.operand_specs
        if shard_specs is not None:
            pairs = zip(operands, shard_specs, strict=True)
            self.shard_specs = [spec or (None,) * x.ndim for x, spec in pairs if x is not None]

        types = self.operand_tree.unflatten(self.operand_types)
        self.output_types, self.output_tree = jax.tree.flatten(
            contract.output_type(options, *types)
        )
        specs = self.operand_tree.unflatten(self.operand_specs)
        self.output_specs = self.output_tree.flatten_up_to(contract.output_spec(options, *specs))
        first = self.output_types[0]
        self.residual_types = contract.residual_types(options, *types) if is_inexact(first) else {}
        named = contract.residual_specs(options, *specs)
        self.residual_specs = [
            named.get(name, self.output_specs[0] if x.shape == first.shape else (None,) * x.ndim)
            for name, x in self.residual_types.items()
        ]
        self.saved_for = {
            name: present.index(table)
            for name, table in contract.gradient_residuals.items()
            if name in self.residual_types
        }

    def forward(self, operands: Sequence[Any]) -> Results:
        types = [*self.output_types, *self.residual_types.values()]
        shards = Shards(self.shard_specs, self.output_specs + self.residual_specs)

        def flat(backend: Backend[Any]) -> Function:
            def forward(*args: Array) -> list[Array]:
                output, residuals = backend.forward(
                    self.options, *self.operand_tree.unflatten(args)
                )
                return _typed(
                    [*jax.tree.leaves(output), *self._in_order(residuals)],
                    _of_shard(types, shards.results),
                )

            return forward

        paths = self._paths("forward", types, shards.results, flat, shards)
        paths = dataclasses.replace(paths, linear_in=self.linear_in)
        results = apply(paths, self._derivative, *jax.tree.leaves(operands))
        n_outputs = len(self.output_types)
        output = self.output_tree.unflatten(checkable(results[:n_outputs]))
        return output, self._by_name(results[n_outputs:])

    def backward(self, operands: Sequence[Any], residuals: Residuals, grad: Any) -> Gradients:
        leaves = jax.tree.leaves(operands)
        live = [is_inexact(leaf) for leaf in leaves]
        grads = with_result_specs(lambda *xs: xs, self.output_specs)(*jax.tree.leaves(grad))
        fixed = [*leaves[self.n_forgotten :], *self._in_order(residuals)]
        form = Form.first_order(self, [ArrayType(x.shape, x.dtype) for x in grads], live, True)
        gradients = checkable(apply_linear(form, fixed, {0: grads}))
        return self.operand_tree.unflatten(put([None] * len(leaves), live, gradients))

    def without_saved_gradients(self, args: Sequence[Any], tables: Collection[int]) -> list[Any]:
        """The arguments of a linear map, with each of `tables` in place of what is saved for it."""
        args, first = list(args), len(self.operand_types) - self.n_forgotten
        for place, name in enumerate(self.residual_types, first):
            if self.saved_for.get(name) in tables:
                args[place] = args[self.saved_for[name] - self.n_forgotten]
        return args

    def _in_order(self, residuals: Residuals) -> list[Array]:
        return [residuals[name] for name in self.residual_types]

    def _by_name(self, residuals: Sequence[Array]) -> Residuals:
        return dict(zip(self.residual_types, residuals, strict=True))

    def _derivative(
        self, operands: list[Array], results: list[Array], tangents: list[Array | None]
    ) -> list[Array | None]:
        live = [tangent is not None for tangent in tangents]
        if not any(live) or not is_inexact(results[0]):
            return [None] * len(results)
        residuals = results[len(self.output_types) :]
        fixed = [*operands[self.n_forgotten :], *residuals]
        fixed = self.without_saved_gradients(fixed, [t for t in self.tables if not live[t]])
        form = Form.first_order(self, self.output_types, live, False)
        moved = apply_linear(form, fixed, {1: pick(tangents, live)})
        return [*moved, *[None] * len(residuals)]

    def _split(self, args: Sequence[Array]) -> tuple[Any, Residuals, Sequence[Array]]:
        """The arguments of a linear map: the operands, the residuals, and its linear input."""
        args = [*_zeros(_of_shard(self.operand_types, self.shard_specs)[: self.n_forgotten]), *args]
        n_operands = len(self.operand_types)
        n_fixed = n_operands + len(self.residual_types)
        operands = self.operand_tree.unflatten(args[:n_operands])
        return operands, self._by_name(args[n_operands:n_fixed]), args[n_fixed:]

    def pull(self, live: Live, directions: Sequence[Live], is_wide: Live, unused: Live) -> Paths:
        """The bp op: from the output's cotangent to those of the `live` operands."""

        def gradients(backend: Backend[Any], *args: Any) -> Sequence[Array]:
            result = backend.backward(self.options, *args)
            return pick(self.operand_tree.flatten_up_to(tuple(result)), live)

        return self._pull(gradients, live, directions, is_wide, unused)

    def shared_pull(
        self, tables: Sequence[int], directions: Sequence[Live], is_wide: Live, unused: Live
    ) -> Paths:
        """Some results of `pull`, summed over the `rank` leading axes of the other arrays."""

        def gradients(backend: Backend[Any], *args: Any, rank: int) -> Sequence[Array]:
            positions = [self.table_positions[table] for table in tables]
            return backend.shared_gradients(self.options, positions, rank, *args)

        live = tuple(place in tables for place in range(len(self.operand_types)))
        return self._pull(gradients, live, directions, is_wide, unused)

    def _pull(
        self,
        gradients: Callable[..., Sequence[Array]],
        live: Live,
        directions: Sequence[Live],
        is_wide: Sequence[bool],
        unused: Live,
    ) -> Paths:
        """A result that `is_wide` will be added to others, so it is not rounded to a half type."""
        arguments = self._argument_specs(self.output_specs, directions)
        shards = Shards(arguments, pick(self.shard_specs, live))
        pairs = zip(is_wide, shards.results, strict=True)
        is_wide = [wide or bool(lacking_axes(spec, arguments)) for wide, spec in pairs]
        types = widened(pick(self.operand_types, live), is_wide)
        is_upcast = put([False] * len(live), live, is_wide)
        remains = pick(self._remaining(directions), live)

        def flat(backend: Backend[Any]) -> Function:
            def pull(*args: Array, **options: Any) -> list[Array]:
                operands, residuals, grads = self._split(args)
                leaves = jax.tree.leaves(operands)
                leaves = put(leaves, is_upcast, map(upcast_as_stored, pick(leaves, is_upcast)))
                grads = put(grads, unused, [None] * sum(unused)) if unused else grads
                arrays = self.output_tree.unflatten(grads), residuals
                due = _of_shard(types, shards.results)
                with jax.named_scope(f"{self.name}_bp"):
                    result = gradients(
                        backend, *arrays, *self.operand_tree.unflatten(leaves), **options
                    )
                    result = _typed(result, due)
                return [
                    x if kept else jnp.zeros_like(x)
                    for x, kept in zip(result, remains, strict=True)
                ]

            return self._along(pull, directions)

        specs = pick(self.operand_specs, live)
        return self._paths("backward", types, specs, flat, shards, directions)

    def push(self, directions: Sequence[Live], types: Sequence[ArrayType]) -> Paths:
        """The bp op's transpose: from the first direction to the output's tangent, in `types`."""
        live, *others = directions
        shards = Shards(self._argument_specs([], directions), self.output_specs)
        remains = self._remaining(others)

        def push(backend: Backend[Any], *args: Array) -> Sequence[Array]:
            operands, _, tangents = self._split(args)
            due = _of_shard(types, shards.results)
            given = put([None] * len(live), live, tangents)
            given = [x if kept else None for x, kept in zip(given, remains, strict=True)]
            if all(x is None for x in given):
                return _zeros(due)
            every = self.operand_tree.unflatten(given)
            if (moved := backend.tangent(self.options, every, *operands)) is not None:
                return _typed(jax.tree.leaves(moved), due)
            pull = rounding(self.pull(live, [], (False,) * len(tangents), ()).portable, tangents)
            grads = vary_alike(_zeros(types), args)
            with differentiating():
                at_operands = functools.partial(pull, *args[: -len(tangents)])
                return jax.linear_transpose(at_operands, *grads)(list(tangents))

        def flat(backend: Backend[Any]) -> Function:
            return self._along(functools.partial(push, backend), others)

        return self._paths("tangent", types, self.output_specs, flat, shards, others)

    def _argument_specs(self, of_grads: Sequence[Spec], directions: Sequence[Live]) -> list[Spec]:
        fixed = [*self.shard_specs[self.n_forgotten :], *self.residual_specs, *of_grads]
        return fixed + [spec for live in directions for spec in pick(self.shard_specs, live)]

    def _substitutes(self, directions: Sequence[Live]) -> bool:
        """A bilinear op's second derivative is its first, with the direction for the operands."""
        return self.is_bilinear and len(directions) == 1

    def _remaining(self, directions: Sequence[Live]) -> list[bool]:
        """For each operand, whether its term can outlast a derivative along `directions`."""
        if not self._substitutes(directions):
            return [True] * len(self.operand_types)
        # By the product rule, the gradient of one factor changes only if the other factor moves.
        (moving,) = directions
        return [any(moving[:place] + moving[place + 1 :]) for place in range(len(moving))]

    def _along(self, function: Function, directions: Sequence[Live]) -> Function:
        moves = (live[self.n_forgotten :] for live in directions)
        step = substituting if self._substitutes(directions) else derivative_along
        return functools.reduce(step, moves, function)

    def _paths(
        self,
        rule: Rule,
        types: Sequence[ArrayType],
        specs: Sequence[Spec],
        function_of: Callable[[Backend[Any]], Function],
        shards: Shards,
        directions: Sequence[Live] = (),
    ) -> Paths:
        """A `rule` that JAX must differentiate along `directions` has only the portable path."""
        is_differentiated = bool(directions) and not self._substitutes(directions)
        rereads = rule in self.portable.rereading_rules(self.options)
        return Paths(
            self.name + _SUFFIXES[rule],
            outline=with_result_specs(lambda *_, **__: _zeros(types), specs),
            portable=with_result_specs(function_of(self.portable), specs),
            kernels={
                platform: KernelPath(
                    with_result_specs(function_of(kernel), specs),
                    kernel.load_failure,
                    shards if self.can_shard else None,
                    platform in self.partitioning,
                )
                for platform, kernel in self.kernels.items()
                if rule in kernel.rules(self.options) and not is_differentiated
            },
            kernel_required=self.kernel_required,
            transparent=self.portable.transparent,
            fusion=self.portable.fusion(self.options),
            follows_producers=self.portable.follows_producers,
            n_reread=len(self.operand_types) if rereads else 0,
        )


def _of_shard(types: Sequence[ArrayType], specs: Sequence[Spec]) -> list[ArrayType]:
    pairs = zip(types, specs, strict=True)
    return [ArrayType(shard_shape(type_.shape, spec), type_.dtype) for type_, spec in pairs]


def _zeros(types: Sequence[ArrayType]) -> list[Array]:
    return [jnp.zeros(type_.shape, type_.dtype) for type_ in types]


def _typed(arrays: Sequence[Array], types: Sequence[ArrayType]) -> list[Array]:
    """What a back end returned, in the dtypes that are due."""
    shapes, due = ([x.shape for x in xs] for xs in (arrays, types))
    if shapes != due:
        raise TypeError(f"a back end returned shapes {shapes}, where its contract has {due}")
    return [x.astype(type_.dtype) for x, type_ in zip(arrays, types, strict=True)]
