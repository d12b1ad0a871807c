"""The two JAX primitives behind every op.

`apply` is a function with a rule of its own for derivatives. `apply_linear` is one of those
derivatives: a linear map that knows its transposes. Both stay opaque until lowering, when the
platform is known and either that platform's kernel or the portable path takes their place.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxops._core.batching import register_batcher
from jaxops._core.dtypes import is_inexact
from jaxops._core.forms import Form, derivative_along, pick, put
from jaxops._core.paths import (
    BatchAxes,
    Paths,
    choose_path,
    count_devices,
    is_better_fused,
    rounding,
)
from jaxops._core.producers import is_transposed_matrix
from jaxops._core.recomputing import computed_once, may_round_anew
from jaxops._core.spares import with_spares_taken
from jaxops._core.target import Target, tracing_for
from jaxops._core.taylor import register_taylor_series

# (arguments, results, tangents) -> the results' tangents. None stands for a zero.
Derivative = Callable[[list[Array], list[Array], list[Array | None]], list[Array | None]]

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_WIDE_TYPES = ("int64", "float64", "complex128")


def apply(paths: Paths, derivative: Derivative, *args: Array) -> list[Array]:
    return _apply_p.bind(*args, paths=paths, derivative=derivative)


def apply_linear(form: Form, fixed: Sequence[Array], slots: Mapping[int, Sequence[Array]]) -> Any:
    """The open slot of `form`, from the arrays of the others."""
    given = (x for index in form.given for x in slots[index])
    return _linear_p.bind(*fixed, *given, paths=form.paths, form=form)


def checkable(results: Iterable[Array]) -> list[Array]:
    """`checkify` looks for NaN only after JAX's own arithmetic. XLA removes this difference."""
    # A zero of another type would make newer JAX take a complex array apart.
    return [x - np.zeros((), x.dtype) if is_inexact(x) else x for x in results]


def lower_paths(ctx: mlir.LoweringRuleContext, *args: Any, paths: Paths, **_: Any) -> Any:
    """This step is not cached, so it sees what made the arguments. The rest is."""
    if paths.follows_producers:
        ctx, args = with_spares_taken(ctx, args)
    known = {
        "is_transposed": paths.follows_producers
        and is_transposed_matrix(args[0], ctx.module_context),
        "types": tuple(ctx.avals_out),
        "is_fused": is_better_fused(paths, ctx, args),
        "unsteady": tuple(may_round_anew(x, ctx.module_context) for x in args[: paths.n_reread]),
    }
    chosen = functools.partial(_lowered_p.bind, paths=paths, **known)
    return mlir.lower_fun(chosen, multiple_results=True)(ctx, *args)


def _lower_for_platform(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    platform: str | None,
    paths: Paths,
    is_fused: bool,
    is_transposed: bool,
    unsteady: Sequence[bool],
    **_: Any,
) -> Any:
    function, is_partitioned = (
        (paths.portable, False) if is_fused else choose_path(paths, ctx, platform)
    )
    target = Target(
        platform,
        is_differentiated=False,
        is_partitioned=is_partitioned,
        devices=count_devices(ctx.module_context),
        is_exported=ctx.module_context.lowering_parameters.for_export,
        is_transposed=is_transposed,
    )
    # A kernel reads its operands from memory.
    unsteady = unsteady if function is paths.portable else ()
    # The caller's `enable_x64` may have ended, and float32 is accumulated in float64 without it.
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    accumulates = target.is_cpu_or_gpu and any(map(is_inexact, avals))
    needs_x64 = accumulates or any(aval.dtype.name.endswith(_WIDE_TYPES) for aval in avals)

    def traced(*arrays: Array) -> Sequence[Array]:
        with tracing_for(target), jax.enable_x64(needs_x64):
            pairs = itertools.zip_longest(arrays, unsteady)
            steady = (computed_once(x) if is_unsteady else x for x, is_unsteady in pairs)
            return rounding(function, ctx.avals_out)(*steady)

    return mlir.lower_fun(traced, multiple_results=True)(ctx, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, params: Any, *args: Array) -> list[Array]:
    return primitive.bind(*args, **dict(params))


def _evaluate(primitive: Primitive, *args: Array, paths: Paths, **params: Any) -> list[Array]:
    # Compiled even when run eagerly, so that debug_nans sees results, not masked values.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(primitive, (("paths", paths), *params.items()), *args)
    if jax.debug_nans.value and any(jnp.isnan(result).any() for result in results):
        raise FloatingPointError(f"invalid value (nan) encountered in {paths.name}")
    return results


def _result_types(*types: Any, paths: Paths, **_: Any) -> Any:
    return jax.make_jaxpr(paths.outline)(*types).out_avals


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_evaluate, primitive))
    primitive.def_abstract_eval(_result_types)
    register_taylor_series(primitive)
    mlir.register_lowering(primitive, lower_paths, cacheable=False)
    return primitive


def _batch_first(args: Sequence[Array], axes: BatchAxes) -> tuple[list[Array], list[int | None]]:
    moved = [x if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(args, axes, strict=True)]
    return moved, [None if at is None else 0 for at in axes]


def _is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _apply_jvp(
    args: Sequence[Array], tangents: Sequence[Any], *, paths: Paths, derivative: Derivative
) -> tuple[list[Array], list[Any]]:
    results = list(paths.portable(*args)) if paths.transparent else apply(paths, derivative, *args)
    moved = derivative(list(args), results, [t if _is_nonzero(t) else None for t in tangents])
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, moved, strict=True)
    ]


def _apply_transpose(
    cotangents: Sequence[Any], *args: Any, paths: Paths, derivative: Derivative
) -> list[Array | None]:
    """Serve `jax.linear_transpose` of an op that is linear, such as a sum."""
    linear = [ad.is_undefined_primal(arg) for arg in args]
    if not any(map(set(pick(range(len(args)), linear)).issubset, paths.linear_in)):
        raise NotImplementedError(
            f"{paths.name}: jax.linear_transpose needs an op that is linear in the transposed "
            f"arguments, and this one is not; use jax.vjp"
        )
    used = [_is_nonzero(cotangent) for cotangent in cotangents]
    origin = [ad.zeros_like_aval(arg.aval) for arg in pick(args, linear)]
    _, pull = jax.vjp(
        lambda *xs: pick(apply(paths, derivative, *put(args, linear, xs)), used), *origin
    )
    return put([None] * len(args), linear, pull(pick(cotangents, used)))


@functools.lru_cache(maxsize=1024)
def _batched(paths: Paths, derivative: Derivative, axes: BatchAxes) -> tuple[Paths, Derivative]:
    return paths.vmap(axes), jax.vmap(derivative, (list(axes), 0, list(axes)))


def _apply_batch(
    args: Sequence[Array], axes: BatchAxes, *, paths: Paths, derivative: Derivative
) -> tuple[list[Array], list[int]]:
    args, axes = _batch_first(args, axes)
    results = apply(*_batched(paths, derivative, tuple(axes)), *args)
    return results, [0] * len(results)


def _linear_jvp(
    args: Sequence[Array], tangents: Sequence[Any], *, paths: Paths, form: Form
) -> tuple[list[Array], list[Array]]:
    (fixed, slots), (of_fixed, of_slots) = form.split(args), form.split(tangents)
    terms = [
        apply_linear(form, fixed, slots | {index: list(map(ad.instantiate_zeros, moved))})
        for index, moved in of_slots.items()
        if any(map(_is_nonzero, moved))
    ]
    of_operands = of_fixed[: len(form.rules.operand_types) - form.rules.n_forgotten]
    if any(moves := list(map(_is_nonzero, of_operands))):
        direction = pick(of_operands, moves)
        if paths.transparent:
            terms.append(derivative_along(paths.portable, moves)(*args, *direction))
        else:
            more = slots | {len(form.slots): direction}
            terms.append(apply_linear(form.differentiated(moves), fixed, more))
    results = apply_linear(form, fixed, slots)
    terms = terms or [[jnp.zeros_like(result) for result in results]]
    return results, [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _linear_transpose(
    cotangents: Sequence[Any], *args: Any, paths: Paths, form: Form
) -> list[Array | None]:
    fixed, slots = form.split(args)
    linear = [index for index, xs in slots.items() if any(map(ad.is_undefined_primal, xs))]
    if len(linear) != 1 or any(map(ad.is_undefined_primal, fixed)):
        raise NotImplementedError(
            f"{paths.name}: jax.linear_transpose applies to its grad alone; use jax.vjp"
        )
    given = slots | {form.open: list(map(ad.instantiate_zeros, cotangents))}
    transposed = form.opened(linear[0], [not _is_nonzero(each) for each in cotangents])
    results = checkable(apply_linear(transposed, fixed, given))
    wanted = pick(results, map(ad.is_undefined_primal, slots[linear[0]]))
    return put([None] * len(args), map(ad.is_undefined_primal, args), wanted)


def _linear_batch(
    args: Sequence[Array], axes: BatchAxes, *, paths: Paths, form: Form
) -> tuple[Sequence[Array], list[int]]:
    args, axes = _batch_first(args, axes)
    if paths.transparent and any(None in each for each in form.split(axes)[1].values()):
        # A shared weight: transposed in the open, its gradient is one contraction over the batch.
        batched = form.unrounded().paths.vmap(axes).portable
        results = rounding(batched, form.slots[form.open].types)(*args)
    else:
        shared = form.vmap(axes).shared_tables
        args, axes = (form.rules.without_saved_gradients(xs, shared) for xs in (args, axes))
        results = apply_linear(form.vmap(axes), *form.split(args))
    return results, [0] * len(results)


_lowered_p = Primitive("jaxops_lowered")  # it is bound only during lowering
_lowered_p.multiple_results = True
_lowered_p.def_abstract_eval(lambda *_, types, **__: list(types))
for _platform in (None, *_PLATFORMS):  # None is any other
    mlir.register_lowering(
        _lowered_p, functools.partial(_lower_for_platform, platform=_platform), _platform
    )

_apply_p = _define("jaxops_apply")
ad.primitive_jvps[_apply_p] = _apply_jvp
ad.primitive_transposes[_apply_p] = _apply_transpose
register_batcher(_apply_p, _apply_batch)

_linear_p = _define("jaxops_linear")
ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
register_batcher(_linear_p, _linear_batch)
