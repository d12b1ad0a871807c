"""The public function for per-example clipping."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arguments import ArrayLike, cast
from jaxops._core.backends import ArrayType, Definition
from jaxops._core.dtypes import compute_dtype, is_complex, promoted_dtype, real_dtype
from jaxops._core.op import Op, Request, with_bare_signature
from jaxops._core.pairs import from_pairs, to_pairs
from jaxops._core.sharding import spec_of, vary_alike, without_deferred_sums
from jaxops._ops.per_example import arguments
from jaxops._ops.per_example.arguments import Batch, check
from jaxops._ops.per_example.clipping.contract import ClippedSumContract, ClippedSumOptions
from jaxops._ops.per_example.clipping.xla import PortableClippedSum
from jaxops._ops.per_example.factoring import explain
from jaxops._ops.per_example.factoring.interpreter import Program
from jaxops._ops.per_example.factoring.layouts import Layout, settled
from jaxops._ops.per_example.factoring.primitives import Value
from jaxops._ops.per_example.microbatches import Microbatches
from jaxops._ops.per_example.work import Work
from jaxops._ops.reduce.api import reduce_norm2

_SEED = np.int32(1)  # the cotangent of a loss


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


ClippedGrad.__module__ = "jaxops"  # so that it pickles by a name that lasts
jax.export.register_namedtuple_serialization(ClippedGrad, serialized_name="jaxops.ClippedGrad")


class _ClippedSum(Op[ClippedSumOptions]):
    definition = Definition(ClippedSumContract(), PortableClippedSum())

    def __call__(self, request: Request[ClippedSumOptions]) -> list[Array]:
        return self.run(request, None)


_clipped_sum = _ClippedSum("clipped_grad", "The sum of the clipped gradients, and their norms.")


@with_bare_signature
def clipped_grad(
    loss: Callable[..., Any],
    clip_value: Any,
    *,
    has_aux: bool = False,
    in_axes: int | Sequence[int | None] = 0,
    microbatch_size: int | None = None,
) -> "ClippedStep":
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
    if not callable(loss):
        raise TypeError(f"{check.op}: loss must be a function, got {type(loss).__name__}")
    size = arguments.checked_microbatch_size(microbatch_size)
    return ClippedStep(
        _Model(loss, check.flag("has_aux", has_aux), size),
        arguments.checked_bounds(clip_value),
        arguments.checked_in_axes(in_axes),
    )


clipped_grad.__module__ = "jaxops"


class ClippedStep:
    """The function that `clipped_grad` returns."""

    def __init__(self, model: "_Model", bounds: Any, is_mapped: tuple[bool, ...] | None) -> None:
        self._model, self._bounds, self._is_mapped = model, bounds, is_mapped
        # Compiled even when it is called eagerly, or the gradients that go unused would be formed.
        self._run = jax.jit(model.clipped_grad)
        self.__name__ = check.op

    def __call__(self, params: Any, *batch: Any, where: ArrayLike | None = None) -> Any:
        """A `ClippedGrad` for the examples that `where` keeps. With `has_aux`, that and `aux`."""
        params, checked = (
            arguments.checked_parameters(params),
            Batch.checked(batch, self._is_mapped),
        )
        flags = arguments.checked_flags(where, checked.size)
        dtype = compute_dtype(promoted_dtype(np.zeros(0, np.float32), *jax.tree.leaves(params)))
        bounds = jax.tree.map(lambda bound: cast(bound, real_dtype(dtype)), self._bounds)
        with jax.disable_jit(False):
            return self._run(params, checked, bounds, flags)

    @property
    def sensitivity(self) -> Any:
        """The most that adding or removing one example can move `grads`, in Euclidean norm.

        It is `clip_value`, or for a tree of bounds the root of the sum of their squares. It is a
        float, or an array if a bound is traced.
        """
        bounds = jax.tree.leaves(self._bounds)
        if not any(isinstance(bound, jax.core.Tracer) for bound in bounds):
            return math.hypot(*map(float, bounds))
        return reduce_norm2(
            jnp.stack(
                [cast(bound, promoted_dtype(np.zeros(0, np.float32), *bounds)) for bound in bounds]
            )
        )

    def explain(self, params: Any, *batch: Any, where: ArrayLike | None = None) -> str:
        """A table with a line for each parameter. It computes nothing.

        Each line says whether the examples' gradients are `factored`, `formed` or `zero`, and how
        much memory they take. A formed one says why. The table ends with the microbatch size that
        a call takes on JAX's default device. Arrays may be `jax.ShapeDtypeStruct`s.
        """
        given, structure = jax.tree.flatten((params, batch))
        types = [x for x in given if isinstance(x, ArrayType)]
        tables = []

        def trace(*arrays: Array) -> None:
            traced = iter(arrays)
            leaves = (next(traced) if isinstance(x, ArrayType) else x for x in given)
            params, batch = jax.tree.unflatten(structure, leaves)
            checked = arguments.checked_parameters(params), Batch.checked(batch, self._is_mapped)
            arguments.groups_of(self._bounds, params)
            jax.eval_shape(lambda *xs: tables.append(self._model.explain(*xs)), *checked)

        jax.eval_shape(trace, *types)
        return tables[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Model:
    loss: Callable[..., Any]
    has_aux: bool
    microbatch_size: int | None

    def clipped_grad(self, params: Any, batch: Batch, bounds: Any, where: Array | None) -> Any:
        groups = arguments.groups_of(bounds, params)
        params, batch, leaves = _prepared(params, batch)
        each_bound, structure = jax.tree.flatten(bounds)
        stacked = jnp.stack(each_bound or [np.float32(0)])
        types = tuple(ArrayType(leaf.shape, compute_dtype(leaf.dtype)) for leaf in leaves)

        program = self._traced(params, leaves, batch)
        of_one = functools.partial(_of_one, program, leaves, batch.shared)

        def step(examples: Any, where: Array) -> tuple[list[Array], Any]:
            losses, aux, layouts = _over_examples(of_one, examples)
            arrays, tree = jax.tree.flatten(layouts)
            options = ClippedSumOptions(
                tree, groups, types, tuple(map(spec_of, leaves)), spec_of(losses)
            )
            *sums, norms = _clipped_sum(Request(options, (arrays, stacked, where)))
            return sums, (norms, losses, aux)

        flags = jnp.ones(batch.size, bool) if where is None else where

        def run(microbatches: Microbatches) -> tuple[Any, Any]:
            zeros = [jnp.zeros_like(x, t.dtype) for x, t in zip(leaves, types, strict=True)]
            zeros = vary_alike(zeros, [*leaves, stacked, flags])
            return microbatches.run(step, zeros, batch.examples, flags)

        # The device is not known until the program is compiled.
        on_cpu, elsewhere = (self._microbatches(program, batch, each) for each in ("cpu", "gpu"))
        if on_cpu == elsewhere:
            sums, (norms, losses, aux) = run(on_cpu)
        else:
            ways = {"cpu": lambda: run(on_cpu), "default": lambda: run(elsewhere)}
            sums, (norms, losses, aux) = lax.platform_dependent(**ways)
        # JAX's gradient of a complex number is the conjugate of that of its parts.
        grads = _like(params, sums)
        grads = jax.tree.map(lambda x: x.conj() if is_complex(x) else x, grads)
        each_norm = jax.tree.unflatten(structure, jnp.unstack(norms, axis=1)[: len(each_bound)])
        result = ClippedGrad(grads, each_norm, losses)
        return (result, aux) if self.has_aux else result

    def explain(self, params: Any, batch: Batch) -> str:
        params, batch, leaves = _prepared(params, batch)
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
        program = self._traced(params, leaves, batch)
        size, tables = self._microbatches(program, batch, jax.default_backend()).size, []

        def of_one(*example: Array) -> None:
            tables.append(
                explain.table(paths, _of_one(program, leaves, batch.shared, example)[2], size)
            )

        pairs = zip(program.closed.in_avals, program.roles, strict=True)
        jax.make_jaxpr(of_one)(*(type_ for type_, role in pairs if role == "example"))
        return tables[0]

    def _microbatches(self, program: Program, batch: Batch, platform: str) -> Microbatches:
        work = None if self.microbatch_size else Work.of(program)
        return Microbatches.of(
            jax.tree.leaves(batch.examples), self.microbatch_size, work, platform
        )

    def _traced(self, params: Any, leaves: list[Array], batch: Batch) -> Program:
        """One example's loss, its `aux`, and its gradient in each of the `leaves`."""

        def loss_and_gradients(cotangent: Array, weights: Any, example: Any) -> Any:
            def loss(leaves: list[Array]) -> tuple[Array, Any]:
                joined = _like(params, leaves)
                result = self.loss(joined, *Batch(example, weights[1]).arguments())
                return arguments.checked_loss(result, self.has_aux)

            value, pull, aux = jax.vjp(loss, weights[0], has_aux=True)
            (seed,) = vary_alike([lax.convert_element_type(cotangent, value.dtype)], [value])
            return (value, aux), pull(seed)[0]

        def trace(example: Any) -> None:
            programs.append(Program.of(loss_and_gradients, _SEED, (leaves, batch.shared), example))

        programs: list[Program] = []
        jax.vmap(trace)(batch.examples)  # which only gives it the types of one example
        return programs[0]


def _of_one(
    program: Program, leaves: list[Array], shared: Any, example: Any
) -> tuple[Array, Any, list[Layout]]:
    outputs, gradients = program.with_layouts(_SEED, (leaves, shared), example)
    value, aux = jax.tree.map(lambda x: x.array, outputs, is_leaf=lambda x: isinstance(x, Value))
    pairs = zip(gradients, leaves, strict=True)
    return value, aux, [settled(x.laid_out(), leaf.dtype) for x, leaf in pairs]


def _over_examples(function: Callable[[Any], Any], examples: Any) -> Any:
    """`vmap`, which one example does without: not every function has it."""
    if jax.tree.leaves(examples)[0].shape[0] != 1:
        return jax.vmap(function)(examples)
    result = function(jax.tree.map(lambda x: lax.squeeze(x, [0]), examples))
    return jax.tree.map(lambda x: lax.expand_dims(x, [0]), result)


def _prepared(params: Any, batch: Batch) -> tuple[Any, Batch, list[Array]]:
    """With the real arrays in which gradients are taken."""
    params, batch = jax.tree.map(
        functools.partial(without_deferred_sums, check.op), (params, batch)
    )
    # Under `shard_map`, the gradient of a replicated parameter would be summed over the devices.
    leaves = vary_alike(list(map(to_pairs, jax.tree.leaves(params))), jax.tree.leaves(batch))
    return params, batch, leaves


def _like(params: Any, leaves: list[Array]) -> Any:
    """From real arrays to the structure and the complex numbers of `params`."""
    return jax.tree.map(from_pairs, jax.tree.unflatten(jax.tree.structure(params), leaves), params)
