"""Joins an op's rules to the primitives, for one set of options and operand types."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.arguments import is_float
from jaxops._core.primitives import Function, Paths, apply, apply_linear, pick, put
from jaxops._core.sharding import Spec, spec_of, vary_alike, with_result_specs

if TYPE_CHECKING:
    from jaxops._core.op import Op

Results = Sequence[Any]  # the output, an array or a list of them, then the saved arrays
Gradients = Sequence[Any]  # as the operands, with None for those that have no gradient


class Binding:
    """The op as functions of flat lists of arrays. It holds types, and no array."""

    operand_tree: Any
    output_tree: Any

    def __init__(
        self, op: "Op[Any]", options: Any, implementation: str | None, operands: Sequence[Any]
    ) -> None:
        self.op, self.options = op, options
        has_kernel = op.kernel_applies(options, operands)
        self.native_required = implementation == "native"
        self.may_use_kernel = self.native_required or (
            implementation is None and has_kernel and op.prefers_kernel(options, *operands)
        )
        self.n_forgotten = int(op.forgets_data)

        leaves, self.operand_tree = jax.tree.flatten(tuple(operands))
        self.operand_types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        self.operand_specs = [spec_of(leaf) for leaf in leaves]

        # The kernel's call gives the same types as the portable rule, and is quicker to trace.
        rule = op.native_forward if has_kernel else op.forward
        output, *saved = jax.eval_shape(
            functools.partial(rule, options), *self.operand_tree.unflatten(self.operand_types)
        )
        self.output_types, self.output_tree = jax.tree.flatten(output)
        self.output_specs = self.output_tree.flatten_up_to(
            op.output_spec(options, *self.operand_tree.unflatten(self.operand_specs))
        )
        self.saved_types = saved
        first = self.output_types[0]
        self.saved_specs = [self.output_specs[0] if s.shape == first.shape else () for s in saved]

    def forward(self, operands: Sequence[Any]) -> Results:
        def flat(rule: Callable[..., Results]) -> Function:
            return lambda *xs: jax.tree.leaves(rule(self.options, *self.operand_tree.unflatten(xs)))

        paths = self._paths(
            self.op.name,
            self.output_types + self.saved_types,
            self.output_specs + self.saved_specs,
            flat(self.op.forward),
            flat(self.op.native_forward),
        )
        results = apply(paths, self._derivative, *jax.tree.leaves(operands))
        n_outputs = len(self.output_types)
        return self.output_tree.unflatten(results[:n_outputs]), *results[n_outputs:]

    def backward(self, operands: Sequence[Any], saved: Sequence[Array], grad: Any) -> Gradients:
        leaves = jax.tree.leaves(operands)
        live = [is_float(leaf) for leaf in leaves]
        grads = with_result_specs(lambda *xs: xs, self.output_specs)(*jax.tree.leaves(grad))
        fixed = [*leaves[self.n_forgotten :], *saved]
        gradients = apply_linear(self._pull(live), self._push(live), fixed, grads)
        return self.operand_tree.unflatten(put([None] * len(leaves), live, gradients))

    def _derivative(
        self, operands: list[Array], results: list[Array], tangents: list[Array | None]
    ) -> list[Array | None]:
        live = [tangent is not None for tangent in tangents]
        if not any(live) or not is_float(results[0]):
            return [None] * len(results)
        saved = results[len(self.output_types) :]
        fixed = [*operands[self.n_forgotten :], *saved]
        moved = apply_linear(self._push(live), self._pull(live), fixed, pick(tangents, live))
        return [*moved, *[None] * len(saved)]

    def _split(self, args: Sequence[Array]) -> tuple[Any, Sequence[Array], Sequence[Array]]:
        """The arguments of a linear map: the operands, the saved arrays, and its linear input."""
        args = [*_zeros(self.operand_types[: self.n_forgotten]), *args]
        n_operands = len(self.operand_types)
        n_fixed = n_operands + len(self.saved_types)
        operands = self.operand_tree.unflatten(args[:n_operands])
        return operands, args[n_operands:n_fixed], args[n_fixed:]

    def _pull(self, live: list[bool]) -> Paths:
        """The bp op: from the output's cotangent to those of the `live` operands."""
        name = f"{self.op.name}_bp"
        types = pick(self.operand_types, live)

        def flat(rule: Callable[..., Gradients]) -> Function:
            def pull(*args: Array) -> list[Array]:
                operands, saved, grads = self._split(args)
                with jax.named_scope(name):
                    result = rule(self.options, self.output_tree.unflatten(grads), saved, *operands)
                    gradients = pick(self.operand_tree.flatten_up_to(tuple(result)), live)
                    return [g.astype(t.dtype) for g, t in zip(gradients, types, strict=True)]

            return pull

        specs = pick(self.operand_specs, live)
        return self._paths(
            name, types, specs, flat(self.op.backward), flat(self.op.native_backward)
        )

    def _push(self, live: list[bool]) -> Paths:
        """The bp op's transpose: from the tangents of the `live` operands to the output's."""

        def push(*args: Array) -> Sequence[Array]:
            operands, _, tangents = self._split(args)
            if self.op.tangent is not None:
                every = self.operand_tree.unflatten(put([None] * len(live), live, tangents))
                moved = self.op.tangent(self.options, every, *operands)
                return [moved.astype(self.output_types[0].dtype)]
            pull = functools.partial(self._pull(live).portable, *args[: -len(tangents)])
            grads = vary_alike(_zeros(self.output_types), args)
            return jax.linear_transpose(pull, *grads)(list(tangents))

        return self._paths(f"{self.op.name}_jvp", self.output_types, self.output_specs, push)

    def _paths(
        self,
        name: str,
        types: Sequence[jax.ShapeDtypeStruct],
        specs: Sequence[Spec],
        portable: Function,
        native: Function | None = None,
    ) -> Paths:
        return Paths(
            name,
            outline=with_result_specs(lambda *_: _zeros(types), specs),
            portable=with_result_specs(portable, specs),
            native=with_result_specs(native, specs) if native and self.may_use_kernel else None,
            native_required=self.native_required,
            transparent=self.op.transparent,
        )


def _zeros(types: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    return [jnp.zeros(type_.shape, type_.dtype) for type_ in types]
