"""The base class of every op: a `jax.custom_vjp` that also has forward mode."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, NoReturn, Self, TypeVar, cast

import jax
from jax import lax

from jaxops._core.arguments import Arguments, Operand
from jaxops._core.backends import Definition, Options
from jaxops._core.binding import Binding
from jaxops._core.dtypes import compute_dtype
from jaxops._core.paths import native_refusal
from jaxops._core.sharding import vary_alike

Implementation = Literal["xla", "native"] | None
Method = TypeVar("Method", bound=Callable[..., Any])

_IMPLEMENTATION_DOC = """\
implementation: None for the fastest path that applies, "xla" for the portable one, or
    "native" for the C++ CPU kernel, which raises NotImplementedError if there is none."""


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

        def bp(static: tuple[Options, Implementation], grad: Any, *operands: Any) -> Any:
            grad, *alike = _typed_alike((grad, *operands))
            output, saved = fwd(static, *alike)
            Arguments(f"{name}_bp").require_shape("grad", grad, output.shape, "the output")
            if grad.dtype != output.dtype:  # such as a Python scalar, which a half type would round
                grad = grad.astype(compute_dtype(output.dtype))
            return bwd(static, saved, grad)

        fun.__name__, bp.__name__ = name, f"{name}_bp"
        super().__init__(fun, nondiff_argnums=(0,))
        super().defvjp(fwd, bwd)
        # custom_vjp.__call__ refuses forward mode. The primitive inside `fun` carries the same
        # backward rule, so calls go straight to it.
        self._run, self._run_bp = jax.jit(fun, static_argnums=0), jax.jit(bp, static_argnums=0)

        del self.__dict__["__wrapped__"]
        self.name = self.__name__ = self.__qualname__ = name
        self.__module__ = "jaxops"
        self.__signature__ = _bare_signature(self.__call__)
        self.description = inspect.cleandoc(doc)
        self.__doc__ = _documentation(self.description, self.__call__)

    def run(self, request: Request[Options], implementation: Implementation) -> Any:
        self._check_implementation(self.name, request, implementation)
        with jax.disable_jit(False):
            return self._run((request.options, implementation), *request.operands)

    def run_bp(self, request: Request[Options], grad: Any, implementation: Implementation) -> Any:
        name = f"{self.name}_bp"
        grad = Arguments(name).floats("grad", grad)
        self._check_implementation(name, request, implementation)
        with jax.disable_jit(False):
            return self._run_bp((request.options, implementation), grad, *request.operands)

    def arguments(self, bp: bool = False) -> Arguments:
        return Arguments(f"{self.name}_bp", refuses_integers=True) if bp else Arguments(self.name)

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
        failures = [kernel.load_failure() for kernel in kernels.values()]
        if all(failures):
            raise native_refusal(name, f"needs the kernels, which did not load: {failures[0]}")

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
        f"Integer data is refused.\n\n{inspect.getdoc(method)}"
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


def _documentation(own: str, call: Callable[..., Any]) -> str:
    """An op's own text, with its family's arguments set before the example."""
    text, heading, example = own.partition("\n\nExample:")
    arguments = inspect.cleandoc(call.__doc__ or "").removeprefix("Args:\n")
    arguments = textwrap.indent(f"{arguments}\n{_IMPLEMENTATION_DOC}", "    ")
    return f"{text}\n\nArgs:\n{arguments}{heading}{example}"


def _typed_alike(operands: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    strong = [lax.convert_element_type(leaf, leaf.dtype) for leaf in leaves]
    return jax.tree.unflatten(tree, vary_alike(strong))
