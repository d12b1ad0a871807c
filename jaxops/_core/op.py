"""The base class of every op: a `jax.custom_vjp` that also has forward mode."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, NoReturn, Self, TypeVar, cast

import jax
from jax import Array, lax

from jaxops._core.arguments import Arguments, Operand
from jaxops._core.backends import Definition, Options
from jaxops._core.binding import Binding
from jaxops._core.dtypes import compute_dtype, is_complex, is_inexact
from jaxops._core.forms import pick, put
from jaxops._core.pairs import from_pairs, to_pairs
from jaxops._core.paths import native_refusal
from jaxops._core.pinning import pinned
from jaxops._core.sharding import is_refused, vary_alike, without_deferred_sums

Implementation = Literal["xla", "native"] | None
Method = TypeVar("Method", bound=Callable[..., Any])

# Inlines a `jit` as it is traced. Where JAX has this name, True would wait until it is lowered.
_EARLY: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)

_IMPLEMENTATION_DOC = """\
implementation: None for the fastest path that applies, "xla" for the portable one, or
    "native" for this device's kernel, which raises NotImplementedError if there is none."""


class Request(NamedTuple, Generic[Options]):
    """A call whose arguments have been checked."""

    options: Options  # hashable
    operands: tuple[Operand | list[Operand] | None, ...]


class Op(jax.custom_vjp, Generic[Options]):
    """The public face of an op.

    A subclass serves the ops that share a signature. It names their `definition`, and defines
    `__call__` and `bp`, which check their arguments and hand a `Request` to `run` and `run_bp`.
    """

    definition: Definition[Options]
    returns = ""  # the result and its shape, for the docstring of a public op
    takes_complex = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for method, suffix in (("__call__", ""), ("bp", "_bp")):
            if method in vars(cls):
                setattr(cls, method, _naming_the_op(vars(cls)[method], suffix))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Under jax_custom_vjp3, custom_vjp.__new__ would return another class.
        return object.__new__(cls)

    def __init__(self, name: str, doc: str) -> None:
        def fun(static: tuple[Options, Implementation], *operands: Any) -> Any:
            return fwd(static, *operands)[0]

        def bind(static: tuple[Options, Implementation], operands: Any) -> Binding:
            return Binding(name, self.definition, *static, operands)

        def fwd(static: tuple[Options, Implementation], *operands: Any) -> Any:
            operands = _typed_alike(operands)
            output, residuals = bind(static, operands).forward(operands)
            return output, (operands, residuals)

        def bwd(static: tuple[Options, Implementation], saved: Any, grad: Any) -> Any:
            operands, residuals = saved
            return bind(static, operands).backward(operands, residuals, grad)

        def run(static: tuple[Options, Implementation], *operands: Any) -> Any:
            operands = jax.tree.map(functools.partial(without_deferred_sums, name), operands)
            if not _has_complex(operands):
                return fun(static, *operands)
            return self.on_complex(
                lambda options, *xs: fun((options, static[1]), *xs), static[0], *operands
            )

        def bp(static: tuple[Options, Implementation], grads: Any, *operands: Any) -> Any:
            whole = functools.partial(without_deferred_sums, f"{name}_bp")
            grads, *alike = _typed_alike(jax.tree.map(whole, (grads, *operands)))
            if _has_complex(alike):
                output, pull = jax.vjp(functools.partial(run, static), *alike)
                gradients = pull(_checked_grad(f"{name}_bp", grads, output))
                return [x if x is not None and is_inexact(x) else None for x in gradients]
            output, saved = fwd(static, *alike)
            return bwd(static, saved, _checked_grad(f"{name}_bp", grads, output))

        fun.__name__, run.__name__, bp.__name__ = name, name, f"{name}_bp"
        super().__init__(fun, nondiff_argnums=(0,))
        super().defvjp(fwd, bwd)
        # custom_vjp.__call__ refuses forward mode. The primitive inside `fun` carries the same
        # backward rule, so calls go straight to it.
        self._run, self._run_bp = (
            [jax.jit(function, static_argnums=0, inline=inline) for inline in (False, _EARLY)]
            for function in (run, bp)
        )

        del self.__dict__["__wrapped__"]
        self.name = self.__name__ = self.__qualname__ = name
        self.__module__ = "jaxops"
        self.__signature__ = _bare_signature(self.__call__)
        self.description = inspect.cleandoc(doc)
        self.__doc__ = _documentation(self.description, self.__call__, self.returns)

    def run(self, request: Request[Options], implementation: Implementation) -> Any:
        self._check_implementation(self.name, request, implementation)
        with jax.disable_jit(False):
            return self._run[self._inlines(request, implementation)](
                (request.options, implementation), *self._pinned(request, is_differentiated=False)
            )

    def run_bp(self, request: Request[Options], grad: Any, implementation: Implementation) -> Any:
        return self.run_bp_on_outputs(request, [grad], implementation)

    def run_bp_on_outputs(
        self, request: Request[Options], grads: Sequence[Any], implementation: Implementation
    ) -> Any:
        check = Arguments(f"{self.name}_bp", takes_complex=self.takes_complex)
        grads = [check.floats("grad", grad) for grad in grads]
        self._check_implementation(check.op, request, implementation)
        with jax.disable_jit(False):
            return self._run_bp[self._inlines(request, implementation)](
                (request.options, implementation),
                grads,
                *self._pinned(request, is_differentiated=True),
            )

    def _inlines(self, request: Request[Options], implementation: Implementation) -> bool:
        """An inner `jit` would hide what made the operands, which can decide the path."""
        portable, options = self.definition.portable, request.options
        may_fuse = portable.fusion(options) and not implementation
        is_decisive = bool(may_fuse or portable.rereading_rules(options))
        is_decisive |= portable.follows_producers
        return is_decisive and any(map(_is_abstract, jax.tree.leaves(request.operands)))

    def _pinned(self, request: Request[Options], is_differentiated: bool) -> Any:
        """The operands, for an op whose rules must agree on their last bits."""
        if not self.definition.contract.compares_with_residuals(request.options):
            return request.operands
        # The derivative of any one of them reads them all.
        leaves, tree = jax.tree.flatten(request.operands)
        chosen = [_is_abstract(x) and is_inexact(x) and not is_refused(x) for x in leaves]
        whole = [without_deferred_sums(self.name, x) for x in pick(leaves, chosen)]
        return jax.tree.unflatten(tree, put(leaves, chosen, pinned(whole, is_differentiated)))

    def on_complex(self, run: Callable[..., Any], options: Options, *operands: Any) -> Any:
        """The op on complex data, given `run(options, *operands)` for the data that its rules take.

        By default the first operand goes through as pairs, and so does the output come back.
        """
        data, *others = operands
        return jax.tree.map(from_pairs, run(options, jax.tree.map(to_pairs, data), *others), data)

    def arguments(self, bp: bool = False) -> Arguments:
        return Arguments(f"{self.name}_bp" if bp else self.name, bp, self.takes_complex)

    def _check_implementation(
        self, name: str, request: Request[Options], implementation: Implementation
    ) -> None:
        is_named = isinstance(implementation, str) and implementation in ("xla", "native")
        if implementation is not None and not is_named:
            raise ValueError(
                f"{name}: implementation must be None, 'xla' or 'native', got {implementation!r}"
            )
        if implementation != "native":
            return
        kernels = self.definition.kernels_for(*request, implementation)
        if not kernels:
            dtype = jax.tree.leaves(request.operands)[0].dtype
            raise native_refusal(name, f"has no kernel for this op on {dtype} with these options")
        if all(kernel.load_failure() for kernel in kernels.values()):
            failure = next(iter(kernels.values())).load_failure()
            raise native_refusal(name, f"needs the kernels, which did not load: {failure}")

    def defvjp(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused: every caller shares the op, so its rules cannot change."""
        raise TypeError(
            f"{self.name}: its rules cannot be replaced; wrap it in a jax.custom_vjp of your own"
        )

    # Newer versions of JAX have these too.
    defvjp_with_logs = defvjp_with_accums = defremat = defremat_with_logs = defvjp

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # A descriptor is a routine to `help()`, which then shows the signature.
        return self

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<jaxops.{self.name}>"


def public_bp(method: Method) -> Method:
    """Turn an op's `bp` method into a function that is documented and pickled as `<op>_bp`."""
    name = cast(Any, method).__self__.name

    @functools.wraps(method)
    def bp(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    bp.__name__ = bp.__qualname__ = f"{name}_bp"
    bp.__module__ = "jaxops"
    cast(Any, bp).__signature__ = _bare_signature(method)
    bp.__doc__ = (
        f"The backward op of `{name}`: what `jax.vjp` gives for the cotangent `grad`.\n\n"
        f"`grad` has the shape of the output, and the other arguments are those of `{name}`.\n"
        f"Integer data is refused.\n\n{_returns_section(method.__doc__ or '')}"
    )
    return cast(Method, bp)


def with_bare_signature(function: Method) -> Method:
    cast(Any, function).__signature__ = _bare_signature(function)
    return function


def _bare_signature(method: Callable[..., Any]) -> inspect.Signature:
    """Without the annotations, whose long unions would bury it in `help()`."""
    parameters = inspect.signature(method).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _naming_the_op(method: Callable[..., Any], suffix: str) -> Callable[..., Any]:
    """Where arguments do not fit the signature, Python's own error would name the op's class."""

    @functools.wraps(method)
    def call(op: Op[Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(op, *args, **kwargs)
        except TypeError:
            name, signature = op.name + suffix, _bare_signature(functools.partial(method, op))
            try:
                signature.bind(*args, **kwargs)
            except TypeError as mismatch:
                raise TypeError(f"{name}: {mismatch}; call {name}{signature}") from None
            raise

    return call


def _returns_section(text: str) -> str:
    return "Returns:\n" + textwrap.indent(textwrap.fill(" ".join(text.split()), 92), "    ")


def _documentation(own: str, call: Callable[..., Any], returns: str) -> str:
    """An op's own text, with its family's arguments and result set before the example."""
    text, heading, example = own.partition("\n\nExample:")
    arguments = inspect.cleandoc(call.__doc__ or "").removeprefix("Args:\n")
    arguments = textwrap.indent(f"{arguments}\n{_IMPLEMENTATION_DOC}", "    ")
    return f"{text}\n\nArgs:\n{arguments}\n\n{_returns_section(returns)}{heading}{example}"


def _is_abstract(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None


def _has_complex(operands: Any) -> bool:
    return any(map(is_complex, jax.tree.leaves(operands)))


def _checked_grad(name: str, grads: Sequence[Array], output: Any) -> Any:
    """`grads`, in the structure of `output`."""

    def checked(grad: Array, like: Array) -> Array:
        Arguments(name).require_shape("grad", grad, like.shape, "the output")
        if is_complex(grad) and not is_complex(like):
            raise TypeError(f"{name}: grad must be real, as the output is, got {grad.dtype}")
        # A half type would round a grad of another type, such as a Python scalar.
        return grad if grad.dtype == like.dtype else grad.astype(compute_dtype(like.dtype))

    return jax.tree.map(checked, jax.tree.unflatten(jax.tree.structure(output), grads), output)


def _typed_alike(operands: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    strong = [lax.convert_element_type(leaf, leaf.dtype) for leaf in leaves]
    return jax.tree.unflatten(tree, vary_alike(strong))
