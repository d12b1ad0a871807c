"""Joins an op's back ends to the primitives, for one set of options and operand types."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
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
)
from jaxops._core.dtypes import is_inexact
from jaxops._core.paths import Function, KernelPath, Paths
from jaxops._core.primitives import (
    apply,
    apply_linear,
    checkable,
    pick,
    put,
)
from jaxops._core.sharding import Shards, Spec, shard_shape, spec_of, vary_alike, with_result_specs
from jaxops._core.target import Target, current_target, tracing_for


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
        self.linear_in = tuple(
            frozenset(present.index(position) for position in positions if position in present)
            for positions in contract.linear_operands(options)
        )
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
        self.output_specs = self.output_tree.flatten_up_to(
            contract.output_spec(options, *self.operand_tree.unflatten(self.operand_specs))
        )
        first = self.output_types[0]
        self.residual_types = contract.residual_types(options, *types) if is_inexact(first) else {}
        self.residual_specs = [
            self.output_specs[0] if type_.shape == first.shape else (None,) * type_.ndim
            for type_ in self.residual_types.values()
        ]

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

        paths = self._paths(self.name, types, shards.results, flat, shards)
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
        push = self._push(live, [ArrayType(x.shape, x.dtype) for x in grads])
        gradients = checkable(apply_linear(self._pull(live), push, fixed, grads))
        return self.operand_tree.unflatten(put([None] * len(leaves), live, gradients))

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
        push = self._push(live, self.output_types)
        moved = apply_linear(push, self._pull(live), fixed, pick(tangents, live))
        return [*moved, *[None] * len(residuals)]

    def _split(self, args: Sequence[Array]) -> tuple[Any, Residuals, Sequence[Array]]:
        """The arguments of a linear map: the operands, the residuals, and its linear input."""
        args = [*_zeros(_of_shard(self.operand_types, self.shard_specs)[: self.n_forgotten]), *args]
        n_operands = len(self.operand_types)
        n_fixed = n_operands + len(self.residual_types)
        operands = self.operand_tree.unflatten(args[:n_operands])
        return operands, self._by_name(args[n_operands:n_fixed]), args[n_fixed:]

    def _pull(self, live: list[bool]) -> Paths:
        """The bp op: from the output's cotangent to those of the `live` operands."""
        name = f"{self.name}_bp"
        types = pick(self.operand_types, live)
        arguments = [
            *self.shard_specs[self.n_forgotten :],
            *self.residual_specs,
            *self.output_specs,
        ]
        shards = Shards(arguments, pick(self.shard_specs, live))

        def flat(backend: Backend[Any]) -> Function:
            def pull(*args: Array) -> list[Array]:
                operands, residuals, grads = self._split(args)
                with jax.named_scope(name):
                    grad = self.output_tree.unflatten(grads)
                    result = backend.backward(self.options, grad, residuals, *operands)
                    gradients = pick(self.operand_tree.flatten_up_to(tuple(result)), live)
                    return _typed(gradients, _of_shard(types, shards.results))

            return pull

        def summing(backend: Backend[Any]) -> Function:
            def pull(*args: Array, rank: int) -> list[Array]:
                operands, residuals, (grad,) = self._split(args)
                assert backend.shared_gradient
                with jax.named_scope(name):
                    gradient = backend.shared_gradient(
                        self.options, rank, grad, residuals, *operands
                    )
                    return _typed([gradient], _of_shard(types, shards.results)[:1])

            return pull

        specs = pick(self.operand_specs, live)
        paths = self._paths(name, types, specs, flat, shards)
        if not (live[0] and self.portable.shared_gradient):
            return paths
        of_shared = self._paths(name, types[:1], specs[:1], summing, shards)
        return dataclasses.replace(paths, of_shared=of_shared, n_shared=1 - self.n_forgotten)

    def _push(self, live: list[bool], types: Sequence[ArrayType]) -> Paths:
        """The bp op's transpose: from the `live` operands' tangents to the output's, in `types`."""

        def push(*args: Array) -> Sequence[Array]:
            operands, _, tangents = self._split(args)
            every = self.operand_tree.unflatten(put([None] * len(live), live, tangents))
            if (moved := self.portable.tangent(self.options, every, *operands)) is not None:
                return _typed(jax.tree.leaves(moved), types)
            pull = functools.partial(self._pull(live).portable, *args[: -len(tangents)])
            grads = vary_alike(_zeros(types), args)
            with tracing_for(Target(current_target().platform, is_differentiated=True)):
                return jax.linear_transpose(pull, *grads)(list(tangents))

        name = f"{self.name}_jvp"
        return self._paths(name, types, self.output_specs, lambda _: push, None)

    def _paths(
        self,
        name: str,
        types: Sequence[ArrayType],
        specs: Sequence[Spec],
        function_of: Callable[[Backend[Any]], Function],
        shards: Shards | None,
    ) -> Paths:
        """With no `shards`, there is only the portable path."""
        kernels = self.kernels if shards else {}
        return Paths(
            name,
            outline=with_result_specs(lambda *_, **__: _zeros(types), specs),
            portable=with_result_specs(function_of(self.portable), specs),
            kernels={
                platform: KernelPath(
                    with_result_specs(function_of(kernel), specs),
                    kernel.load_failure,
                    shards if self.can_shard else None,
                    platform in self.partitioning,
                )
                for platform, kernel in kernels.items()
            },
            kernel_required=self.kernel_required,
            transparent=self.portable.transparent,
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
